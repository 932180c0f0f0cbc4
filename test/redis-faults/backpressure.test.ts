import { QueueFullError, RedisFullError } from 'sheaf';
import { describe, expect, test } from 'vitest';
import { gate, makeApp, range, recorder, sendAll, startWorker, useRedis } from '../support/harness.js';
import { ownRedis } from '../support/servers.js';
import { appAt, failureOf, serveDoubles } from './support.js';

describe('a full Redis', () => {
  test.each([
    ['a task', {}],
    ['a keyed task', { groupBy: ({ args }) => String(args[0] % 3) }],
  ])('refuses calls clearly, and a worker that starts then drains %s', async (_, options) => {
    const redis = await ownRedis(['--maxmemory', '8mb']);
    const app = appAt(redis.url);
    const padding = 'x'.repeat(2_000);
    const error = await failureOf(app.taskNamed('task').delayMany(range(10_000), (at) => ({ args: [at, padding] })));
    expect(error).toBeInstanceOf(RedisFullError);
    expect(error.message).toMatch(/is full.*resultExpires/);
    expect(error.sent.accepted).toBeGreaterThan(0);

    // However much drains, it stays full.
    await redis.client.config('SET', 'maxmemory', 1);
    const { task, seen } = await serveDoubles(app, { flushEvery: 100, ...options });
    expect(await error.sent.get()).toEqual(range(error.sent.accepted).map((value) => value * 2));
    expect(seen.values()).toHaveLength(error.sent.accepted);
    expect(app.logged).toEqual([]);
    await redis.client.config('SET', 'maxmemory', '8mb');
    expect(await (await task.delay(1)).get()).toBe(2);
  });

  test.each([[{}], [{ countdown: 5 }], [{ id: 'mine' }]])('stores nothing of a call with %j', async (options) => {
    const redis = await ownRedis(['--maxmemory', 1]);
    await expect(appAt(redis.url).sendTask('task', [], options)).rejects.toThrow(RedisFullError);
    expect(await redis.client.dbsize()).toBe(0);
  });

  test('still takes retries and dead letters, and lets an operator clear them', async () => {
    const redis = await ownRedis();
    const app = appAt(redis.url);
    const options = { autoRetry: true, maxRetries: 1, retryDelay: 0.01 };
    const task = app.task('task', options, () => Promise.reject(new Error('no')));
    const result = await task.delay();
    await task.applyAsync([], { countdown: 3_600 });
    await redis.client.config('SET', 'maxmemory', 1);
    await startWorker(app);
    await expect(result.get()).rejects.toThrow('no');
    expect(await task.stats()).toMatchObject({ dead: 1, delayed: 1 });
    await task.deadLetters.remove('all');
    await task.purge();
    expect(await task.stats()).toMatchObject({ dead: 0, delayed: 0 });
  });
});

describe('maxWaiting', () => {
  const redis = useRedis();
  const LIMITED = { maxWaiting: 5, flushEvery: 5, flushInterval: 0.01 };

  /** The task as its definer has it, or by name once a worker has served it. */
  const callers = {
    'the task': async () => makeApp(redis).batches('task', LIMITED),
    'only its name': async () => {
      await (await serveDoubles(makeApp(redis), LIMITED)).worker.stop();
      return makeApp(redis).taskNamed('task');
    },
  };

  describe.each(Object.keys(callers))('for a caller that has %s', (kind) => {
    test('refuses each delay() past it, and counts delayed requests', async () => {
      const task = await callers[kind]();
      await task.applyAsync([0], { countdown: 3_600 });
      const outcomes = await Promise.allSettled(range(6).map((value) => task.delay(value)));
      const refusal = expect.any(QueueFullError);
      expect(outcomes.map(({ reason }) => reason ?? 'stored')).toEqual([...Array(4).fill('stored'), refusal, refusal]);
      expect(await task.stats()).toMatchObject({ waiting: 4, delayed: 1 });
    });

    test('has delayMany() wait for room, and keep its order', async () => {
      const task = await callers[kind]();
      const sending = sendAll(task, range(40));
      await expect.poll(() => task.stats()).toMatchObject({ waiting: 5 });
      const backlogs = [];
      const before = async () => backlogs.push((await task.stats()).waiting);
      const { seen } = await serveDoubles(makeApp(redis), { ...LIMITED, before });
      await (await sending).get();
      expect(seen.values()).toEqual(range(40));
      expect(Math.max(...backlogs)).toBeLessThanOrEqual(5);
    });
  });

  test('never refuses a retry', async () => {
    const app = makeApp(redis);
    const filled = gate();
    const seen = recorder(async (requests) => {
      await filled.opened;
      for (const request of requests) request.retry({ countdown: 3_600 });
    });
    const task = app.batches('task', LIMITED, seen.handler);
    await sendAll(task, range(5));
    await startWorker(app, { concurrency: 1 });
    await sendAll(task, range(5));
    filled.open();
    await expect.poll(() => task.stats()).toMatchObject({ delayed: 10, dead: 0 });
  });

  test('close() ends a delayMany() that waits for room, and the error says what was sent', async () => {
    const app = makeApp(redis, { sendTimeout: 2 });
    const task = app.batches('task', LIMITED);
    const failing = failureOf(sendAll(task, range(8)));
    await expect.poll(() => task.stats()).toMatchObject({ waiting: 5 });
    await app.close();
    const error = await failing;
    expect([error.name, error.sent.accepted]).toEqual(['ClosedError', 5]);
  });

  test('calls of one turn that have own ids are refused, or known as duplicates, in one script', async () => {
    const own = await ownRedis();
    const task = makeApp(own).batches('task', { flushEvery: 1, maxWaiting: 2 });
    for (const id of ['id-1', 'id-70']) await task.applyAsync([], { id });
    await own.client.config('RESETSTAT');
    const ends = await Promise.allSettled(range(100).map((n) => task.applyAsync([], { id: `id-${n}` })));
    const expected = range(100).map((n) => n === 1 || n === 70 || 'QueueFullError');
    expect(ends.map(({ value, reason }) => value?.duplicate ?? reason.name)).toEqual(expected);
    expect(await own.client.info('commandstats')).toContain('cmdstat_evalsha:calls=1,');
  });
});
