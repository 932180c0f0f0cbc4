// The slow poll and the heartbeat make up for a missed wake within seconds, so these tests turn both off.
import { Worker as Thread } from 'node:worker_threads';
import { beforeEach, expect, test, vi } from 'vitest';
import { range, sendAll, useRedis } from '../support/harness.js';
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
