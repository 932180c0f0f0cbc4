// Requests that are delayed together are stored in packs of ten. None of that may show.
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { auditTask } from '../support/audit.js';
import { drain, HELD, HOUR_MS, ONE_KEY, shiftClock, startTask } from '../support/engine.js';
import { baseOf, makeApp, range, recorder, sendAll, startWorker, useRedis } from '../support/harness.js';

const redis = useRedis();

const sends = fc.record({
  count: fc.oneof(fc.integer({ min: 1, max: 9 }), fc.integer({ min: 10, max: 65 })),
  hours: fc.integer({ min: 1, max: 4 }),
  hasOwnIds: fc.boolean(),
});
const plans = fc.record({
  sent: fc.array(sends, { minLength: 1, maxLength: 4 }),
  revokes: fc.array(fc.nat(), { maxLength: 3 }),
  flushEvery: fc.constantFrom(1, 7, 10, 25, 1_000),
  flushBytes: fc.constantFrom(1_024, 1_000_000),
  priority: fc.constantFrom('normal', 'high'),
  isKeyed: fc.boolean(),
});

test.each(fc.sample(plans, { seed: 7, numRuns: 16 }))(
  'delayed requests are counted, revoked, run in order and purged, however they were sent: plan %#',
  async ({ sent, revokes, isKeyed, ...options }) => {
    const app = makeApp(redis);
    const seen = recorder();
    const task = app.batches('task', { ...HELD, ...options, ...(isKeyed && ONE_KEY) }, seen.handler);
    let pending = [];
    for (const { count, hours, hasOwnIds } of sent) {
      const { results } = await task.delayMany(range(count, pending.length), (value) => ({
        args: [value],
        countdown: hours * 3_600,
        id: hasOwnIds ? `row-${value}` : undefined,
      }));
      pending.push(...results.map((result, at) => ({ result, hours, value: pending.length + at })));
    }
    for (const revoked of new Set(revokes.map((pick) => pending[pick % pending.length]))) {
      expect(await revoked.result.revoke()).toBe(true);
      pending = pending.filter((request) => request !== revoked);
    }

    await shiftClock(redis, 2.5 * HOUR_MS);
    const due = pending.filter(({ hours }) => hours <= 2).sort((a, b) => a.hours - b.hours);
    const later = pending.filter(({ hours }) => hours > 2);
    expect(await task.stats()).toMatchObject({ waiting: due.length, delayed: later.length });
    const stages = await Promise.all(pending.map(async ({ result }) => (await result.peek()).stage));
    expect(stages).toEqual(pending.map(({ hours }) => (hours <= 2 ? 'waiting' : 'delayed')));
    expect(await auditTask(redis.client, baseOf('task'))).toEqual([]);

    await startWorker(app, { concurrency: 1 });
    await drain(task);
    expect(seen.values()).toEqual(due.map(({ value }) => value));
    if (options.flushBytes > 1_024) expect(seen.sizes().length).toBe(Math.ceil(due.length / options.flushEvery));
    expect(await auditTask(redis.client, baseOf('task'))).toEqual([]);

    expect(await task.purge()).toBe(later.length);
    const states = await Promise.all(pending.map(({ result }) => result.state()));
    expect(states).toEqual(pending.map(({ hours }) => (hours <= 2 ? 'SUCCESS' : 'REVOKED')));
  },
);

test.each([
  [3, 1],
  [4, 2],
  [28, 2],
  [29, 3],
  [48, 3],
  [49, 25],
])('with flushEvery %i, the next flush is when that many have fallen due', async (flushEvery, hours) => {
  const { task } = await startTask(redis, { ...HELD, flushEvery });
  for (const [at, count] of [3, 25, 20].entries()) await sendAll(task, range(count), { countdown: (at + 1) * 3_600 });
  expect((await task.status()).flushIn / 3_600).toBeCloseTo(hours, 1);
});

test('a step back of the clock does not run packed requests before their eta', async () => {
  const { task, values } = await startTask(redis, { flushEvery: 5 });
  await shiftClock(redis, 2 * HOUR_MS);
  await sendAll(task, range(25), { eta: new Date(Date.now() + 3 * HOUR_MS) });
  await shiftClock(redis, 0);
  await task.flush();
  await shiftClock(redis, 2 * HOUR_MS);
  expect(await task.stats()).toMatchObject({ waiting: 0, delayed: 25, running: 0 });
  await shiftClock(redis, 4 * HOUR_MS);
  await expect.poll(values).toEqual(range(25));
});

test('with no worker, the first stats() counts what has fallen due in a thousand campaigns', async () => {
  const task = makeApp(redis).taskNamed('task');
  const call = () => ({ args: [], countdown: 3_600 });
  await Promise.all(range(1_000).map((number) => task.campaign(`campaign ${number}`).add([1, 2], call)));
  await shiftClock(redis, 2 * HOUR_MS);
  expect(await task.stats()).toMatchObject({ waiting: 2_000, delayed: 0 });
});
