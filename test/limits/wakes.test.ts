// The slow poll and the heartbeat make up for a missed wake within seconds, so these tests turn both off.
import { Worker as Thread } from 'node:worker_threads';
import { beforeEach, expect, test, vi } from 'vitest';
import { gate, makeApp, range, sendAll, startWorker, useRedis } from '../support/harness.js';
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
