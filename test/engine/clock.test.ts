import { describe, expect, test } from 'vitest';
import { BUFFERS, drain, HELD, HOUR_MS, MINUTE_MS, shiftClock, startTask, untilCalled } from '../support/engine.js';
import { gate, makeApp, range, sendAll, startWorker, useRedis } from '../support/harness.js';
import { spawnWorker } from '../support/processes.js';
import { caller, EMPTY, echo, lost, makeProxy, outcomes } from '../support/stage.js';

const redis = useRedis();

const SOON = { timeout: 10 };

/** Runs `action` while Redis's clock is an hour fast, and then corrects the clock. */
async function whileFast(action) {
  await shiftClock(redis, HOUR_MS);
  const value = await action();
  await shiftClock(redis, 0);
  return value;
}

const inMinutes = (minutes) => new Date(Date.now() + minutes * MINUTE_MS);

describe.each(BUFFERS)('after the clock was an hour fast, %s', (_, buffer) => {
  test('the interval flushes what was sent then, and what is sent since', async () => {
    const task = caller(redis);
    const early = await whileFast(() => task.delay(1));
    await startTask(redis, { flushInterval: 0.1, ...buffer }, echo);
    expect(await early.get(SOON)).toBe(1);
    expect(await (await task.delay(2)).get(SOON)).toBe(2);
  });

  test('flush() flushes what was sent then, and what is sent since', async () => {
    const { task } = await startTask(redis, { ...HELD, ...buffer }, echo);
    const early = await whileFast(() => task.delay(1));
    expect((await task.stats()).oldestWaiting).toSatisfy((seconds) => seconds >= 0 && seconds < 60);
    await task.flush();
    expect(await early.get(SOON)).toBe(1);
    const late = await task.delay(2);
    await task.flush();
    expect(await late.get(SOON)).toBe(2);
  });

  test('a flush() of that hour does not flush what is sent since', async () => {
    const { task } = await startTask(redis, { ...HELD, ...buffer });
    await whileFast(async () => {
      await task.delay(1);
      await drain(task);
    });
    await task.delay(2);
    await expect.poll(async () => (await task.status()).flushIn, { timeout: 5_000 }).toBeGreaterThan(80_000);
  });

  test('a request that is revoked, then or since, does not run', async () => {
    const task = caller(redis);
    const group = await whileFast(async () => {
      const sent = await sendAll(task, range(3));
      expect(await sent.results[0].revoke()).toBe(true);
      return sent;
    });
    expect(await group.results[1].revoke()).toBe(true);
    const { values } = await startTask(redis, { flushEvery: 1, ...buffer }, echo, { concurrency: 1 });
    await drain(task);
    expect(values()).toEqual([2]);
  });

  test('a countdown that began then takes as long as it said', async () => {
    const task = caller(redis);
    const [short, long] = await whileFast(() =>
      Promise.all([task.applyAsync([1], { countdown: 0.3 }), task.applyAsync([2], { countdown: 1_800 })]),
    );
    await startTask(redis, { flushEvery: 1, ...buffer }, echo);
    expect(await short.get(SOON)).toBe(1);
    expect(await task.stats()).toMatchObject({ waiting: 0, delayed: 1 });
    await shiftClock(redis, 31 * MINUTE_MS);
    expect(await long.get(SOON)).toBe(2);
  });

  test('a retry that was asked for then runs after its wait', async () => {
    const { task } = await startTask(redis, { flushEvery: 1, ...buffer }, async ([request]) => {
      if (request.retries > 0) return request.resolve('retried');
      await task.pause();
      request.retry({ countdown: 0.3 });
    });
    const result = await whileFast(async () => {
      const sent = await task.delay(1);
      await expect.poll(() => sent.state()).toBe('RETRY');
      return sent;
    });
    await task.resume();
    expect(await result.get(SOON)).toBe('retried');
  });

  test.each([
    ['before', (send) => send().then((sent) => whileFast(() => caller(redis).delay('other')).then(() => sent))],
    ['in', (send) => whileFast(send)],
    ['after', (send) => whileFast(() => caller(redis).delay('other')).then(send)],
  ])('an eta and an expiry time that were given %s that hour keep their times', async (_, around) => {
    const task = caller(redis);
    // A call with an eta that has passed is ready at once, so this one lies beyond the fast hour.
    const calls = [{ eta: inMinutes(90) }, { expires: inMinutes(30) }, { eta: inMinutes(90), expires: inMinutes(91) }];
    const group = await around(() => task.delayMany(calls, (options, index) => ({ args: [index], ...options })));
    await startTask(redis, { flushEvery: 1, ...buffer }, echo);
    expect(await group.results[1].get(SOON)).toBe(1);
    await shiftClock(redis, 89 * MINUTE_MS);
    await drain(task);
    expect(await task.stats()).toMatchObject({ delayed: 2 });
    await task.pause();
    await shiftClock(redis, 92 * MINUTE_MS);
    await task.resume();
    await group.settled(SOON);
    expect(await outcomes(group)).toEqual([0, 1, 'RevokedError']);
  });
});

describe('when no worker ran in the hour that the clock was fast', () => {
  test('an eta or a countdown that the hour passed over is still to come', async () => {
    const task = caller(redis);
    const eta = inMinutes(30);
    const group = await task.delayMany([{ eta }, { countdown: 1_800 }], (options, n) => ({ args: [n], ...options }));
    const other = await whileFast(() => task.delay('other'));
    const { values } = await startTask(redis, { flushEvery: 1 }, echo);
    await other.get(SOON);
    await drain(task);
    expect(values()).toEqual(['other']);
    expect(await group.results[0].peek()).toMatchObject({ stage: 'delayed', dueAt: eta });
    await shiftClock(redis, 31 * MINUTE_MS);
    expect(await group.get(SOON)).toEqual([0, 1]);
  });

  test('a request that expires after a wait has not expired', async () => {
    const task = caller(redis);
    const result = await task.applyAsync([1], { expires: 1_800 });
    await whileFast(() => task.delay('other'));
    await startTask(redis, { flushEvery: 1 }, echo);
    expect(await result.get(SOON)).toBe(1);
  });
});

describe('leases', () => {
  test('a step forward and a step back take no batch from a living worker', async () => {
    const proxy = await makeProxy(redis);
    const busy = gate();
    const owner = await startTask(redis, { flushEvery: 1 }, (all) => busy.opened.then(() => echo(all)), { lease: 1 });
    const result = await owner.task.delay(1);
    await expect.poll(owner.values).toEqual([1]);
    await startTask(proxy, { flushEvery: 1 }, echo, { lease: 1 });
    for (const shiftMs of [HOUR_MS, 0]) {
      await shiftClock(redis, shiftMs);
      await untilCalled(proxy, 'heartbeat', 5);
      expect(await owner.task.stats()).toMatchObject({ ...EMPTY, running: 1 });
    }
    busy.open();
    expect(await result.get(SOON)).toBe(1);
  });

  test('a worker that died while the clock was fast is recovered after a lease, not after an hour', async () => {
    const group = await whileFast(async () => {
      const sent = await sendAll(caller(redis), range(2));
      await spawnWorker(redis, ({ app, die }) => app.batches('task', { flushEvery: 2 }, die), { lease: 0.5 }).exited;
      return sent;
    });
    await startTask(redis, { flushEvery: 2 }, echo, { lease: 0.5 });
    await group.settled(SOON);
    expect(await outcomes(group)).toEqual(lost(2));
  });
});

describe('a rate limit', () => {
  test.each(['requests', 'batches'])(
    'on %s that was spent while the clock was fast is free after its minute',
    async (unit) => {
      const { task } = await startTask(redis, { flushEvery: 1, rateLimit: { [unit]: '1/m' } }, echo);
      await whileFast(async () => (await task.delay(1)).get(SOON));
      const second = await task.delay(2);
      await shiftClock(redis, 2 * MINUTE_MS);
      expect(await second.get(SOON)).toBe(2);
    },
  );

  test.each([
    ['while the clock was fast', (spend) => whileFast(spend)],
    ['before the clock was fast', (spend) => spend().then(() => whileFast(() => caller(redis).flush()))],
  ])('of two in 90 minutes that was spent %s stays spent for those, and no longer', async (_, around) => {
    const { task, values } = await startTask(redis, { flushEvery: 1, rateLimit: { requests: '2/90m' } }, echo);
    await around(async () => (await sendAll(task, [1, 2])).get(SOON));
    const third = await task.delay(3);
    expect(await task.status()).toMatchObject({ rateLimited: true, waiting: 1 });
    expect(values()).toHaveLength(2);
    await shiftClock(redis, 91 * MINUTE_MS);
    expect(await third.get(SOON)).toBe(3);
  });
});

describe('a schedule', () => {
  async function startSchedule(server, timetable) {
    const app = makeApp(server);
    const ticks = [];
    app.batches('task', { flushEvery: 1 }, ([{ headers }]) => void ticks.push(headers.scheduledAt.getTime()));
    app.schedule('job', { task: 'task', ...timetable });
    await startWorker(app, { lease: 0.5 });
    return ticks;
  }

  test.each([{ every: 0.1 }, { cron: '* * * * * *' }])('of %j resumes after a step back', async (timetable) => {
    const ticks = await startSchedule(redis, timetable);
    await whileFast(() => expect.poll(() => ticks.at(-1)).toBeGreaterThan(inMinutes(59).getTime()));
    const before = ticks.length;
    await expect.poll(() => ticks.length, { timeout: 10_000 }).toBeGreaterThanOrEqual(before + 3);
    // One run makes up for the hour that the step forward passed over.
    expect(before).toBeLessThan(100);
  });

  test('that is daily does not fire again when its time comes a second time', async () => {
    const proxy = await makeProxy(redis);
    const due = new Date(inMinutes(30).setUTCSeconds(0, 0));
    const ticks = await startSchedule(proxy, { cron: `${due.getUTCMinutes()} ${due.getUTCHours()} * * *` });
    await whileFast(() => expect.poll(() => ticks).toHaveLength(1));
    await untilCalled(proxy, 'tick', 2);
    await shiftClock(redis, HOUR_MS);
    await untilCalled(proxy, 'tick', 2);
    await shiftClock(redis, 25 * HOUR_MS);
    await expect.poll(() => ticks).toEqual([due.getTime(), due.getTime() + 24 * HOUR_MS]);
  });
});
