import { expect, onTestFinished, test } from 'vitest';
import { HOUR_MS, shiftClock, startTask } from '../support/engine.js';
import { makeApp, range, recorder, sendAll, serve, startWorker, useRedis } from '../support/harness.js';
import { keyNamed, makeProxy } from '../support/stage.js';
import { busiest } from './support.js';

const redis = useRedis();

test('four workers under 20 a minute start 20 in all', async () => {
  const seen = recorder();
  const task = await serve(redis, { flushEvery: 1, rateLimit: { requests: '20/m' } }, seen.handler, 4);
  await sendAll(task, range(100));
  await expect.poll(() => task.status()).toMatchObject({ rateLimited: true, running: 0 });
  expect(seen.values()).toHaveLength(20);
});

test.each([10, 30, 60, 100])(
  'with batches of %i, four workers fill each window and never exceed it',
  async (flushEvery) => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery, rateLimit: { requests: '100/s' } }, seen.handler, 4);
    await sendAll(task, range(1000));
    await expect.poll(() => seen.values().length).toBeGreaterThanOrEqual(300);
    expect(busiest(seen.batches)).toBe(100);
    // Whole batches, and one short one for each window where they leave a gap.
    expect(new Set(seen.sizes())).toEqual(new Set([flushEvery, 100 % flushEvery || flushEvery]));
    expect(seen.sizes().filter((size) => size < flushEvery).length).toBeLessThanOrEqual(3);
  },
);

test('there is no burst at the edge of a window', async () => {
  const seen = recorder();
  const task = await serve(redis, { flushEvery: 1, rateLimit: { requests: '10/s' } }, seen.handler, 2);
  await task.delay('opens the window');
  await (await sendAll(task, range(20), { countdown: 0.9 })).get();
  expect(busiest(seen.batches)).toBe(10);
});

test('limits on requests and on batches both hold, under keys too', async () => {
  const seen = recorder();
  const options = {
    flushEvery: 5,
    flushInterval: 0,
    groupBy: ({ args }) => args[0] % 8,
    rateLimit: { requests: '50/s', batches: '4/s' },
  };
  await (await sendAll(await serve(redis, options, seen.handler, 2), range(40))).get();
  expect(busiest(seen.batches, 1000, () => 1)).toBe(4);
});

test('splits count against the limit', async () => {
  const seen = recorder(
    (requests) => requests.some(({ args }) => args[0] === 0) && Promise.reject(new Error('bad row')),
  );
  const task = await serve(redis, { flushEvery: 4, splitOnError: true, rateLimit: { batches: '3/s' } }, seen.handler);
  await (await sendAll(task, range(12))).settled();
  expect(seen.batches).toHaveLength(7);
  expect(busiest(seen.batches, 1000, () => 1)).toBe(3);
});

test('requests that expired or were revoked spend none of the limit', async () => {
  const seen = recorder();
  const task = await serve(redis, { flushEvery: 2, rateLimit: { requests: '4/h', batches: '3/h' } }, seen.handler);
  await task.pause();
  await sendAll(task, range(21), { expires: 0 });
  await sendAll(task, range(11, 100));
  await task.resume();
  await expect.poll(() => seen.values()).toEqual([100, 101, 102]);
  expect(await task.stats()).toMatchObject({ waiting: 8 });
});

test('a batch that starts late is counted once, from when it starts', async () => {
  const task = await serve(redis, { flushEvery: 1, trackStarted: true, rateLimit: { requests: '1/h' } }, () => {});
  // Every turn of the event loop now takes longer than the margin.
  const stall = setInterval(() => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 60), 1);
  onTestFinished(() => clearInterval(stall));
  const { results } = await sendAll(task, range(2));
  await results[0].get({ timeout: 20 });
  expect(await task.status()).toMatchObject({ rateLimited: true, waiting: 1 });
});

test.each(['its own', 'a shared'])('a call that %s limit allows too late is counted again', async (kind) => {
  const proxy = await makeProxy(redis);
  const app = makeApp(proxy);
  const rates = { batches: '2/s' };
  const rateLimit = kind === 'a shared' ? app.limit('provider', rates) : rates;
  const seen = recorder((requests) => requests.length > 1 && Promise.reject(new Error('bad row')));
  const task = app.batches('task', { flushEvery: 2, splitOnError: true, rateLimit }, seen.handler);
  await startWorker(app, { concurrency: 1 });
  // The process stands still while Redis allows the first part of a split.
  void proxy.next('pace').then(() => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 400));
  await (await sendAll(task, range(4))).get({ timeout: 20 });
  expect(busiest(seen.batches, 1000, () => 1)).toBe(2);
});

test('every rate of a list holds, and each window slides', async () => {
  const { task, values } = await startTask(redis, { flushEvery: 1, rateLimit: { requests: ['3/8m', '5/d'] } });
  await sendAll(task, range(20));
  for (const [hours, count, restHours] of [
    [0, 3, 0],
    [1, 5, 23],
    [26, 8, 0],
  ]) {
    await shiftClock(redis, hours * HOUR_MS);
    await expect.poll(() => task.status()).toMatchObject({ rateLimited: true, waiting: 20 - count, running: 0 });
    const { resting } = await task.status();
    expect(resting).toMatchObject({ reason: 'rateLimit', limit: null });
    expect(Math.round((resting.until - Date.now()) / HOUR_MS - hours)).toBe(restHours);
    expect(values()).toEqual(range(count));
  }
});

test("a day's window takes bounded memory, whatever its count", async () => {
  const { task } = await startTask(redis, { flushEvery: 1, rateLimit: { requests: '1000000/d' } });
  for (const step of range(300)) {
    await shiftClock(redis, step * 280_000);
    await (await sendAll(task, range(3))).get();
  }
  expect(await redis.client.strlen(keyNamed('meter'))).toBeLessThan(1_500);
});

test("a short batch uses what is left of a day's window, where a whole one would wait for tomorrow", async () => {
  const { task, sizes } = await startTask(redis, {
    flushEvery: 100,
    flushInterval: 0,
    rateLimit: { requests: '100/d' },
  });
  await (await task.delay()).get();
  await sendAll(task, range(150));
  await expect.poll(sizes).toEqual([1, 99]);
});

test('batches that flushBytes cuts short still fill the window', async () => {
  const { task, values } = await startTask(redis, {
    flushEvery: 100,
    flushBytes: 1_300,
    rateLimit: { requests: '100/h' },
  });
  await sendAll(task, Array(300).fill('x'.repeat(100)));
  await expect.poll(() => values().length).toBeGreaterThanOrEqual(90);
});
