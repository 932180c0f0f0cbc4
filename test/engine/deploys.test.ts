import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, test } from 'vitest';
import { BUFFERS, ONE_KEY, sorted, startTask, untilEmpty } from '../support/engine.js';
import { baseOf, gate, makeApp, range, sendAll, startWorker, useRedis } from '../support/harness.js';
import { spawnWorker } from '../support/processes.js';
import { caller, EMPTY, echo, lost, outcomes } from '../support/stage.js';

const redis = useRedis();

describe('a key that is full and has a retry due when its worker stops', () => {
  const keyed = { groupBy: ({ args }) => args[0][0], exclusive: true };

  test.each([
    ['flushEvery is raised', { ...keyed, flushEvery: 10 }],
    ['flushEvery is lowered', { ...keyed, flushEvery: 1 }],
    ['flushEvery is removed', { ...keyed, flushEvery: Infinity }],
    ['exclusive is removed', { ...keyed, flushEvery: 10, exclusive: false }],
    ['groupBy is removed', { flushEvery: 10, exclusive: true }],
  ])('still runs after %s', async (_, after) => {
    const busy = gate();
    const retryFirst = async ([first]) => {
      await busy.opened;
      first.retry({ countdown: 0.01 });
    };
    const old = await startTask(redis, { ...keyed, flushEvery: 2 }, retryFirst, { shutdownTimeout: 20 });
    const task = caller(redis);
    await sendAll(task, ['a1', 'a2']);
    await expect.poll(old.values).toEqual(['a1', 'a2']);
    await sendAll(task, ['a3', 'a4']);
    await expect.poll(() => task.status()).toMatchObject({ keys: 1, waiting: 2, running: 2 });
    // The key is then due by its age as well as by its count.
    await expect.poll(async () => (await task.stats()).oldestWaiting).toBeGreaterThan(0.1);
    const stopping = old.worker.stop();
    busy.open();
    await stopping;
    await expect.poll(() => task.stats()).toMatchObject({ ...EMPTY, waiting: 3 });

    const next = await startTask(redis, { flushInterval: 0.1, ...after }, echo);
    await untilEmpty(task);
    for (const value of ['b1', 'a5']) expect(await (await task.delay(value)).get({ timeout: 10 })).toBe(value);
    expect(next.values().sort()).toEqual(['a1', 'a3', 'a4', 'a5', 'b1']);
  });
});

test('keys that a lower flushBytes makes full are flushed after the deploy, however many there are', async () => {
  const options = { groupBy: ({ args }) => args[0] % 1_500, flushEvery: 10, flushInterval: 3_600 };
  const old = await startTask(redis, options, echo);
  const task = caller(redis);
  // Three hundred of the keys get a third request.
  await sendAll(task, range(3_300, 3_000));
  await expect.poll(() => redis.client.zcard(`${baseOf('task')}parked`)).toBe(3_300);
  await old.worker.stop();
  const requestBytes = '0123456789abcdef0123.00\t\t[3000]\n'.length;

  const some = await startTask(redis, { ...options, flushBytes: 3 * requestBytes }, echo);
  await expect.poll(some.sizes).toEqual(Array(300).fill(3));
  await some.worker.stop();
  const rest = await startTask(redis, { ...options, flushBytes: 2 * requestBytes }, echo);
  await untilEmpty(task);
  expect(rest.sizes()).toEqual(Array(1_200).fill(2));
});

describe('workers whose options differ', () => {
  const tenKeys = ({ args }) => args[0] % 10;

  /** Runs 600 requests, of which a third are retried, on a worker for each set of options. */
  async function runTogether(optionSets) {
    const running = new Set();
    const [attempts, overlaps] = [[], []];
    const handler = async (requests, { key }) => {
      if (running.has(key)) overlaps.push(key);
      running.add(key);
      await sleep(2 + (requests[0].args[0] % 10));
      for (const request of requests) {
        attempts.push(`${request.args[0]}:${request.retries}`);
        if (request.args[0] % 3 === 0 && request.retries === 0) request.retry({ countdown: 0.02 });
      }
      running.delete(key);
    };
    const workers = await Promise.all(
      optionSets.map((set) => startTask(redis, { flushInterval: 0.005, ...set }, handler, { concurrency: 2 })),
    );
    const task = caller(redis);
    for (const part of range(60)) {
      await sendAll(task, range(10, part * 10));
      // A small backlog keeps each key between the two counts that flush it.
      await expect.poll(() => attempts.length).toBeGreaterThanOrEqual(part * 13 - 50);
    }
    await untilEmpty(task);
    const expected = range(600).flatMap((value) => (value % 3 === 0 ? [`${value}:0`, `${value}:1`] : `${value}:0`));
    expect(attempts.sort()).toEqual(expected.sort());
    for (const [index, { sizes }] of workers.entries()) {
      expect(sizes().filter((size) => size < 1 || size > (optionSets[index].flushEvery ?? 10))).toEqual([]);
    }
    return { overlaps };
  }

  test.each([
    ['flushEvery', { groupBy: tenKeys, flushEvery: 3 }, { groupBy: tenKeys, flushEvery: 10 }],
    ['flushBytes', { groupBy: tenKeys, flushBytes: 300 }, { groupBy: tenKeys }],
    ['flushInterval', { groupBy: tenKeys, flushEvery: 3, flushInterval: 3_600 }, { groupBy: tenKeys }],
    ['flushEvery, without keys,', { flushEvery: 3 }, { flushEvery: 10 }],
  ])('in %s never run two exclusive batches of a buffer at once', async (_, ...optionSets) => {
    const { overlaps } = await runTogether(optionSets.map((set) => ({ ...set, exclusive: true })));
    expect(overlaps).toEqual([]);
  });

  test.each([
    ['having groupBy', { groupBy: tenKeys }, {}],
    ['their keys', { groupBy: tenKeys, flushEvery: 3 }, ONE_KEY],
    ['having exclusive', { groupBy: tenKeys, exclusive: true }, { groupBy: tenKeys, flushEvery: 3 }],
    ['having acksLate and a rate limit', { acksLate: true, rateLimit: { requests: '1000/s' } }, { flushEvery: 3 }],
  ])('in %s run every attempt once', async (_, ...optionSets) => {
    await runTogether(optionSets);
    expect(await caller(redis).stats()).toMatchObject(EMPTY);
  });
});

describe.each(BUFFERS)('a batch ends under the options that it was taken with, %s', (_, buffer) => {
  async function crashAndRecover(acksLateBefore, acksLateAfter) {
    const group = await sendAll(caller(redis), range(3));
    const setup = ({ app, given: [acksLate, isKeyed], die }) =>
      app.batches('task', { flushEvery: 3, acksLate, groupBy: isKeyed ? () => 'key' : undefined }, die);
    await spawnWorker(redis, setup, { given: [acksLateBefore, buffer === ONE_KEY], lease: 0.5 }).exited;
    const next = await startTask(redis, { flushEvery: 3, acksLate: acksLateAfter, ...buffer }, echo, { lease: 0.5 });
    await group.settled({ timeout: 20 });
    return { ...next, group };
  }

  test('an at-most-once batch becomes dead letters, though the worker that recovers it has acksLate', async () => {
    const { task, group, values } = await crashAndRecover(false, true);
    expect(await outcomes(group)).toEqual(lost(3));
    expect(values()).toEqual([]);
    expect((await task.deadLetters.list()).items).toMatchObject(Array(3).fill({ mayHaveRun: true }));
  });

  test('an acksLate batch runs again, though the worker that recovers it is at most once', async () => {
    const { group, values } = await crashAndRecover(true, false);
    expect(await outcomes(group)).toEqual(range(3));
    expect(sorted(values())).toEqual(range(3));
  });

  test('it stores results and frees its lock, though a worker with other options came meanwhile', async () => {
    const busy = gate();
    const options = { flushEvery: 1, exclusive: true, ...buffer };
    const { task, values } = await startTask(redis, options, (all) => busy.opened.then(() => echo(all)));
    const first = await task.delay(1);
    await expect.poll(values).toEqual([1]);
    await (await startTask(redis, { ignoreResult: true })).worker.stop();
    busy.open();
    expect(await first.get({ timeout: 10 })).toBe(1);
    expect(await (await task.delay(2)).get({ timeout: 10 })).toBe(2);
  });
});

test.each([
  ['two cron texts', { cron: '* * * * * *' }, { cron: '*/1 * * * * *' }],
  ['a cron text and a period', { cron: '* * * * * *' }, { every: 1 }],
  ['two zones', { cron: '* * * * * *' }, { cron: '* * * * * *', timezone: 'Asia/Tokyo' }],
])('workers that give a schedule as %s, both due each second, fire every tick once', async (_, ...timetables) => {
  const ticks = [];
  for (const timetable of timetables) {
    const app = makeApp(redis);
    app.batches('task', { flushEvery: 1 }, ([{ headers }]) => void ticks.push(headers.scheduledAt.getTime()));
    app.schedule('often', { task: 'task', ...timetable });
    await startWorker(app, { lease: 0.5 });
  }
  const from = ticks.length;
  await expect.poll(() => ticks.length).toBeGreaterThanOrEqual(from + 4);
  expect(ticks.slice(from, from + 4)).toEqual(range(4).map((n) => ticks[from] + n * 1_000));
});
