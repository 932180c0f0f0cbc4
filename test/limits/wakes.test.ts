// The slow poll and the heartbeat make up for a missed wake within seconds, so these tests turn both off.
import { Worker as Thread } from 'node:worker_threads';
import { beforeEach, describe, expect, test, vi } from 'vitest';
import { setClock } from '../support/clock.js';
import { gate, makeApp, range, recorder, sendAll, startWorker, testPrefix, useRedis } from '../support/harness.js';
import { makeProxy } from '../support/stage.js';
import { serveShared } from './support.js';

const redis = useRedis();

const SLOW_POLL_MS = 5_000;

beforeEach(() => {
  const [{ setInterval }, { emit }] = [globalThis, Thread.prototype];
  vi.spyOn(globalThis, 'setInterval').mockImplementation((act, ms) =>
    setInterval(ms === SLOW_POLL_MS ? () => {} : act, ms),
  );
  vi.spyOn(Thread.prototype, 'emit').mockImplementation(function (event, news) {
    return !news?.reply?.shouldTake && emit.call(this, event, news);
  });
  return () => vi.restoreAllMocks();
});

test('a task does not wait behind the part of a split that has given up', async () => {
  const inner = (requests) => requests.length > 1 && Promise.reject(new Error('bad row'));
  const limitOptions = { requests: '5/h' };
  const { a, limit, worker } = await serveShared(
    redis,
    limitOptions,
    { a: { flushEvery: 4, splitOnError: true } },
    { inner },
  );
  const { b } = await serveShared(redis, limitOptions, { b: { flushEvery: 1 } });
  await sendAll(a, range(4));
  await expect.poll(async () => (await limit.status()).waiting).toEqual(['a']);
  const behind = await b.delay('fits');
  await expect.poll(async () => (await limit.status()).waiting).toEqual(['a', 'b']);
  await worker.stop();
  await behind.get();
  expect((await limit.status()).waiting).toEqual([]);
});

test('a request that arrives while a shared limit is asked holds up no key', async () => {
  const proxy = await makeProxy(redis);
  const tasks = { a: { flushEvery: 10, flushInterval: 0.05, groupBy: ({ args }) => args[0] } };
  const { values } = await serveShared(proxy, { requests: '100/h' }, tasks);
  const task = makeApp(redis).taskNamed('a');
  const second = proxy.next('limit-reserve').then(() => task.delay('second'));
  await task.delay('first');
  await (await second).get();
  expect(values()).toEqual(['first', 'second']);
});

test('a worker that must ask a shared limit again, and has lost its slot, wakes another', async () => {
  const proxy = await makeProxy(redis);
  const [limitOptions, tasks, busy] = [{ requests: '2/h', reserve: 0.5 }, { a: { flushEvery: 1 } }, gate()];
  const app = makeApp(proxy);
  app.batches('a', { ...tasks.a, rateLimit: app.limit('provider', limitOptions) }, () => {});
  app.task('long', {}, () => busy.opened);
  await startWorker(app, { concurrency: 1 });
  const caller = makeApp(redis);
  const [a, long] = [caller.taskNamed('a'), caller.taskNamed('long')];
  await (await a.delay('uses all but the reserve')).get();
  const otherProxy = await makeProxy(redis);
  const hasLooked = otherProxy.next('take');
  await serveShared(otherProxy, limitOptions, tasks);
  await hasLooked;

  void proxy.next('take').then(() => long.delay());
  const urgent = proxy.next('limit-reserve').then(() => a.applyAsync(['urgent'], { priority: 'high' }));
  await a.delay('is refused');
  await expect.poll(async () => (await urgent).peek()).toMatchObject({ state: 'SUCCESS' });
  busy.open();
});

describe.each([
  ['a shared limit', (app) => app.limit('provider', { requests: '100/h' })],
  ["the task's own limit", () => ({ requests: '100/h' })],
])('a batch that waits for %s', (_, limitOf) => {
  test.each([
    ['a pause', ({ campaign }) => campaign.pause()],
    ['a cancel', ({ campaign }) => campaign.cancel()],
    ['a revoke', ({ task }) => task.result('spring/a').revoke()],
    ['a purge', ({ task }) => task.purge().then(() => task.delay('sent later'))],
  ])('starts once %s has made it short enough', async (_, shrink) => {
    const app = makeApp(redis);
    const { handler, sizes } = recorder();
    const task = app.batches('a', { flushEvery: 98, flushInterval: 0, rateLimit: limitOf(app) }, handler);
    const campaign = task.campaign('spring');
    await startWorker(app);
    // Two requests fit once this first one has left the window, and a short batch before that would delay them.
    await (await task.delay('first')).get();
    for (const name of ['{a}', 'limit:{provider}']) await setClock(redis.client, `${testPrefix()}:${name}:`, 600_000);
    await task.pause();
    await sendAll(task, range(99));
    await campaign.add(['a'], (id) => ({ args: [id], id, priority: 'low' }));
    await task.resume();
    await expect.poll(() => task.status()).toMatchObject({ waiting: 2, running: 0, resting: expect.any(Object) });
    await shrink({ task, campaign });
    await expect.poll(sizes).toEqual([1, 98, 1]);
  });
});
