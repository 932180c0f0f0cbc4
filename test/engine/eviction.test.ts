import { describe, expect, test } from 'vitest';
import {
  BUFFERS,
  decline,
  drain,
  HELD,
  HOUR_MS,
  shiftClock,
  sorted,
  startTask,
  untilEmpty,
} from '../support/engine.js';
import { gate, range, sendAll, useRedis } from '../support/harness.js';
import { caller, EMPTY, echo, makeProxy } from '../support/stage.js';

const redis = useRedis(['--maxmemory-policy', 'volatile-lru']);

/** Makes Redis full until it has evicted every key that it may, which is every key with an expiry. */
async function evict() {
  await redis.client.set('cached page', '', 'EX', 3_600);
  await redis.client.config('SET', 'maxmemory', 1);
  await expect.poll(() => redis.client.info('keyspace')).not.toMatch(/expires=[1-9]/);
  await redis.client.config('SET', 'maxmemory', 0);
}

describe('after a full Redis has evicted all that it may', () => {
  test.each([{ requests: '5/h' }, { batches: '5/h' }])('a rate limit of %j is still spent', async (rateLimit) => {
    const options = { flushEvery: 1, rateLimit };
    const first = await startTask(redis, options);
    await (await sendAll(first.task, range(5))).get();
    await first.worker.stop();
    await evict();
    const next = await startTask(redis, options);
    await sendAll(next.task, range(5, 5));
    expect(await next.task.status()).toMatchObject({ rateLimited: true, waiting: 5 });
    expect(next.values()).toEqual([]);
  });

  test.each([
    ['succeeded', {}, echo],
    ['succeeded with ignoreResult', { ignoreResult: true }, echo],
    ['failed', {}, decline],
  ])('the own id of a request that %s is still taken', async (_, options, handler) => {
    const { task, values } = await startTask(redis, { flushEvery: 1, ...options }, handler);
    await task.applyAsync([1], { id: 'mine' });
    await untilEmpty(task);
    await evict();
    expect((await task.applyAsync([2], { id: 'mine' })).duplicate).toBe(true);
    expect(await task.delayMany([3], (value) => ({ args: [value], id: 'mine' }))).toMatchObject({ duplicates: 1 });
    expect(values()).toEqual([1]);
  });

  test('the own id of a request that was revoked or purged is still taken', async () => {
    const task = caller(redis);
    const send = () => task.delayMany(['revoked', 'purged'], (id) => ({ args: [], id, countdown: 600 }));
    await (await send()).results[0].revoke();
    await task.purge();
    await evict();
    expect(await send()).toMatchObject({ accepted: 0, duplicates: 2 });
  });

  test('a call whose reply was lost is not stored twice', async () => {
    const proxy = await makeProxy(redis);
    const dropping = proxy.dropReply('enqueue', 'refuse');
    const sending = sendAll(caller(proxy), range(3));
    await dropping;
    await evict();
    proxy.restore();
    await sending;
    expect(await caller(redis).stats()).toMatchObject({ waiting: 3 });
  });

  test.each(BUFFERS)('running, waiting, delayed and revoked requests end as they should, %s', async (_, buffer) => {
    const busy = gate();
    const handler = (requests) => busy.opened.then(() => echo(requests));
    const { task, values } = await startTask(redis, { ...HELD, exclusive: true, ...buffer }, handler);
    const running = await task.delay(0);
    await task.flush();
    await expect.poll(values).toEqual([0]);
    const rest = await task.delayMany([{}, { id: 'mine' }, { countdown: 600 }], (call, n) => ({
      args: [n + 1],
      ...call,
    }));
    await (await task.delay('revoked')).revoke();
    await evict();
    busy.open();
    expect(await running.get({ timeout: 10 })).toBe(0);
    await shiftClock(redis, HOUR_MS);
    await drain(task);
    expect(await rest.get({ timeout: 10 })).toEqual([1, 2, 3]);
    expect(sorted(values())).toEqual(range(4));
    expect(await task.stats()).toMatchObject(EMPTY);
  });

  test('a dead letter keeps its error, and nothing that has ended is pending', async () => {
    const { task } = await startTask(redis, { flushEvery: 2 }, ([bad]) => decline([bad]));
    const group = await sendAll(task, ['bad', 'good']);
    await group.settled();
    await evict();
    expect((await task.deadLetters.list()).items).toMatchObject([{ args: ['bad'], error: { message: 'declined' } }]);
    expect(await group.progress()).toMatchObject({ pending: 0, failed: 1 });
    expect((await group.settled({ timeout: 10 }))[1].state).toBeOneOf(['SUCCESS', 'EXPIRED']);
  });
});
