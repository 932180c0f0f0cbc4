import { setTimeout as sleep } from 'node:timers/promises';
import { App } from 'sheaf';
import { expect, test } from 'vitest';
import { HOUR_MS, shiftClock, sorted, startTask } from '../support/engine.js';
import { makeApp, range, sendAll, serve, startWorker, useRedis } from '../support/harness.js';
import { echo } from '../support/stage.js';
import { serveShared } from './support.js';

const redis = useRedis();

test('five refusals with a Retry-After make five rounds of calls, and no dead letter', async () => {
  const refusedAtMs = [];
  const sent = [];
  const handler = async (requests, batch) => {
    await sleep(5);
    if (Date.now() - (refusedAtMs[0] ?? Date.now()) >= 1_400) return sent.push(...requests.map(({ args }) => args[0]));
    refusedAtMs.push(Date.now());
    await batch.throttle(0.3);
  };
  const task = await serve(redis, { flushEvery: 10, maxRetries: 0 }, handler, 2, { concurrency: 4 });
  await (await sendAll(task, range(2_000))).get();
  expect(sorted(sent)).toEqual(range(2_000));
  expect(refusedAtMs.length).toBeLessThanOrEqual(5 * 8);
});

test('it hands back only the open requests, in their place and with their retries, and says why it rests', async () => {
  const retries = [];
  const handler = (requests, { throttle }) => {
    retries.push(...requests.map((request) => request.retries));
    if (requests[0].args[0] !== 0) return;
    requests[0].resolve();
    // It need not be awaited.
    void throttle(600);
  };
  const { task, batches } = await startTask(redis, { flushEvery: 3 }, handler, { concurrency: 1 });
  await sendAll(task, range(7));
  await expect.poll(() => task.status()).toMatchObject({ waiting: 6, paused: false, resting: { reason: 'throttle' } });
  expect((await task.status()).resting.until - Date.now()).toBeGreaterThan(500_000);
  await shiftClock(redis, HOUR_MS);
  await expect.poll(() => batches.map(({ values }) => values)).toEqual([range(3), range(3, 1), range(3, 4)]);
  expect(retries).toEqual(Array(9).fill(0));
});

test('a task that is paused during a throttle stays paused, and a resume does not end the rest', async () => {
  const { task, sizes } = await startTask(redis, { flushEvery: 1 }, (_, batch) => batch.throttle(600));
  await task.delay();
  await expect.poll(() => task.status()).toMatchObject({ waiting: 1, resting: { reason: 'throttle' } });
  await task.pause();
  await task.resume();
  expect((await task.status()).resting).not.toBeNull();
  await task.pause();
  await shiftClock(redis, HOUR_MS);
  expect(await task.status()).toMatchObject({ paused: true, waiting: 1, resting: null });
  expect(sizes()).toEqual([1]);
});

test('a throttled key that its limit holds for longer is shown as at its limit', async () => {
  const options = { flushEvery: 1, groupBy: () => 'host', keyLimit: { requests: '1/h' } };
  const { task } = await startTask(redis, options, (_, batch) => batch.throttle(60, { key: true }));
  await task.delay('refused');
  await expect
    .poll(async () => (await task.status()).restingKeys.first)
    .toMatchObject([{ key: 'host', reason: 'keyLimit' }]);
});

test('when one host of several refuses, only its key rests', async () => {
  let isBusy = true;
  const handler = (_, batch) => isBusy && batch.key === 'busy' && batch.throttle(600, { key: true });
  const { task, values } = await startTask(redis, { flushEvery: 1, groupBy: ({ args }) => args[0] }, handler);
  const refused = await task.delay('busy');
  await expect
    .poll(async () => (await task.status()).restingKeys.first)
    .toMatchObject([{ key: 'busy', reason: 'throttle' }]);
  await task.delay('busy');
  await (await sendAll(task, ['a', 'b'])).get();
  expect(values().sort()).toEqual(['a', 'b', 'busy']);
  isBusy = false;
  await shiftClock(redis, HOUR_MS);
  await refused.get();
});

test('every task on a shared limit rests', async () => {
  const inner = ([request], batch) => request.name === 'a' && batch.throttle(600);
  const { a, b, limit, values } = await serveShared(
    redis,
    { requests: '100/s' },
    { a: { flushEvery: 1 }, b: { flushEvery: 1 } },
    { inner },
  );
  await a.delay('a');
  await expect.poll(async () => (await limit.status()).throttledUntil).not.toBeNull();
  await b.delay('b');
  await expect.poll(() => b.status()).toMatchObject({ waiting: 1, resting: { reason: 'throttle', limit: 'provider' } });
  expect(values()).toEqual(['a']);
});

test.each([
  ['a task and its shared limit', {}, {}],
  ['a key', { key: true }, { key: 'key' }],
])('an operator can end the rest of %s', async (_, scope, ended) => {
  const inner = (_, batch) => batches.length === 1 && batch.throttle(86_400, scope);
  const { a, batches } = await serveShared(
    redis,
    { requests: '100/s' },
    { a: { flushEvery: 1, groupBy: () => 'key' } },
    { inner },
  );
  const request = await a.delay();
  await expect.poll(async () => [batches.length, (await a.stats()).running]).toEqual([1, 0]);
  await makeApp(redis).taskNamed('a').endThrottle(ended);
  await request.get({ timeout: 4 });
});

test('a plain task has it too, and what the function then returns is ignored', async () => {
  for (const app of [makeApp(redis), new App({ eager: true })]) {
    let calls = 0;
    const task = app.task('task', {}, async function () {
      if (++calls < 3) await this.throttle(0.01);
      return calls;
    });
    if (app.logged) await startWorker(app);
    expect(await (await task.delay()).get()).toBe(3);
  }
});

test('the parts of a split that have not run are handed back too', async () => {
  const handler = (requests, batch) => (requests.length === 4 ? Promise.reject(new Error('bad')) : batch.throttle(600));
  const { task, sizes } = await startTask(redis, { flushEvery: 4, splitOnError: true }, handler);
  await sendAll(task, range(4));
  await expect.poll(() => task.status()).toMatchObject({ waiting: 4, dead: 0, resting: { reason: 'throttle' } });
  expect(sizes()).toEqual([4, 2]);
});

test.each([
  [[Number.NaN], 'the wait must be a number of seconds'],
  [[1, { key: true }], 'key: true needs a task with groupBy'],
])('a bad call throws in the handler, and leaves its requests open (%#)', async (args, message) => {
  const task = new App({ eager: true }).batches('task', {}, (requests, batch) => {
    expect(() => batch.throttle(...args)).toThrow(message);
    echo(requests);
  });
  expect(await task.runBatch([[1]])).toEqual([{ state: 'SUCCESS', value: 1 }]);
});

test.each([
  ['a throttle', {}, (_, batch) => batch.throttle(600)],
  ['its own rate', { rateLimit: { requests: '1/h' } }],
  ['the limit of a key', { groupBy: () => 'key', keyLimit: { requests: '1/h' } }],
  ['a shared limit', undefined],
])('a task that rests for %s makes no calls but the slow ones of an idle worker', async (_, options, inner) => {
  const { a } = await serveShared(
    redis,
    { requests: '1/h' },
    { a: { flushEvery: 1, ...(options && { rateLimit: undefined, ...options }) } },
    { inner, lease: 600 },
  );
  await sendAll(a, range(5));
  await expect
    .poll(async () => a.status().then(({ resting, restingKeys }) => Boolean(resting || restingKeys.count)))
    .toBe(true);
  await redis.client.config('RESETSTAT');
  await sleep(1_000);
  const [, calls = 0] = /cmdstat_evalsha:calls=(\d+)/.exec(await redis.client.info('commandstats')) ?? [];
  expect(Number(calls)).toBeLessThanOrEqual(8);
});
