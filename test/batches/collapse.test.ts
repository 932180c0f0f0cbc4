import { App, NoOutcomeError, RevokedError, SupersededError } from 'sheaf';
import { describe, expect, test } from 'vitest';
import { BUFFERS, decline, HELD, HOUR_MS, MINUTE_MS, shiftClock, sorted, startTask } from '../support/engine.js';
import { gate, keysOf, makeApp, range, sendAll, useRedis } from '../support/harness.js';
import { caller, keyNamed, makeProxy, outcomes, startWitness } from '../support/stage.js';

const redis = useRedis();

const update = (task, value, options = {}) => task.applyAsync([value], { collapseKey: 'document', ...options });

describe.each(BUFFERS)('collapseKey, %s', (_, keys) => {
  test('5,000 updates to 500 documents make 500 writes of the latest, in full batches and in their places', async () => {
    const task = caller(redis);
    const group = await task.delayMany(range(5_000), (value) => ({ args: [value], collapseKey: value % 500 }));
    expect(await task.stats()).toMatchObject({ waiting: 500 });
    const { values, sizes } = await startTask(redis, { ...keys, flushEvery: 100 }, undefined, { concurrency: 1 });
    const [first] = await group.settled();
    expect([first.state, first.error instanceof SupersededError, first.error instanceof RevokedError]).toEqual([
      'REVOKED',
      true,
      true,
    ]);
    expect(values()).toEqual(range(500, 4_500));
    expect(sizes()).toEqual(Array(5).fill(100));
  });

  test('the latest keeps the age of the first, so a document that never rests is still written', async () => {
    const { task, batches } = await startTask(redis, { ...keys, flushEvery: 10, flushInterval: 3_000 });
    await update(task, 1);
    await shiftClock(redis, HOUR_MS / 2);
    await update(task, 2, { expires: 2_700 + 86_400 });
    await shiftClock(redis, HOUR_MS);
    await expect.poll(() => batches).toMatchObject([{ values: [2], trigger: 'interval' }]);
  });

  test('version 1 never runs again once version 2 arrives during its wait for a retry', async () => {
    const handler = ([request]) => request.args[0] === 1 && request.retry();
    const { task, values } = await startTask(redis, { ...keys, flushEvery: 1, retryDelay: 600 }, handler);
    const first = await update(task, 1);
    await expect.poll(() => first.state()).toBe('RETRY');
    await (await update(task, 2)).get();
    await expect(first.get()).rejects.toThrow(SupersededError);
    expect(await task.stats()).toMatchObject({ delayed: 0 });
    expect(values()).toEqual([1, 2]);
  });

  test.each([
    ['resolve', 'SUCCESS'],
    ['retry', 'REVOKED'],
    ['release', 'REVOKED'],
    ['reject', 'FAILURE'],
  ])('a running request is not stopped, and after %s it never runs again', async (outcome, state) => {
    const busy = gate();
    const handler = ([request]) => request.args[0] === 1 && busy.opened.then(() => request[outcome]());
    const { task, values } = await startTask(redis, { ...keys, flushEvery: 1, retryDelay: 0 }, handler);
    const first = await update(task, 1);
    await expect.poll(values).toEqual([1]);
    await (await update(task, 2)).get();
    busy.open();
    await expect.poll(() => first.state()).toBe(state);
    expect(await task.deadLetters.retry('all')).toMatchObject({ retried: 0 });
    expect(values()).toEqual([1, 2]);
  });

  test('a reminder that is moved runs once, at the new time, which a change of its text keeps', async () => {
    const { task, values } = await startTask(redis, { ...keys, flushEvery: 1 });
    await update(task, 'at ten', { countdown: 600 });
    const moved = await update(task, 'at thirty', { countdown: 1_800 });
    const { dueAt } = await moved.peek();
    const reworded = await update(task, 'reworded');
    await shiftClock(redis, 20 * MINUTE_MS);
    expect(await reworded.peek()).toEqual({ state: 'PENDING', stage: 'delayed', dueAt });
    await shiftClock(redis, HOUR_MS);
    await reworded.get();
    await update(task, 'later', { countdown: 600 });
    await (await update(task, 'now', { countdown: 0 })).get();
    expect(values()).toEqual(['reworded', 'now']);
  });

  test('with busy workers, every document ends at its latest version, and none goes back', async () => {
    const written = new Map();
    const options = { ...keys, flushEvery: 20, flushInterval: 0.01, exclusive: true };
    const handler = (requests) => {
      for (const { args } of requests) written.set(args[0] % 50, [...(written.get(args[0] % 50) ?? []), args[0]]);
    };
    const { task } = await startTask(redis, options, handler);
    await startTask(redis, options, handler);
    for (const from of range(100)) {
      await task.delayMany(range(30, 30 * from), (value) => ({ args: [value], collapseKey: value % 50 }));
    }
    await expect.poll(() => task.stats()).toMatchObject({ waiting: 0, running: 0 });
    expect(sorted([...written.values()].map((versions) => versions.at(-1)))).toEqual(range(50, 2_950));
    for (const versions of written.values()) expect(versions).toEqual(sorted(versions));
  });
});

describe('collapseKey', () => {
  test('a request that replaces one of another key runs under its own', async () => {
    const { task, batches } = await startTask(redis, { ...HELD, groupBy: ({ args }) => args[0] });
    await update(task, 'old tenant');
    await expect.poll(() => task.status()).toMatchObject({ keys: 1 });
    await update(task, 'new tenant');
    await task.flush();
    await expect.poll(() => batches).toMatchObject([{ key: 'new tenant', values: ['new tenant'] }]);
  });

  test('a dead letter is replayed only while it is the latest', async () => {
    const { task, values } = await startTask(redis, { flushEvery: 1 }, decline);
    await (await update(task, 1)).get().catch(() => {});
    expect(await task.deadLetters.retry('all')).toEqual({ retried: 1, skipped: 0 });
    await expect.poll(() => task.stats()).toMatchObject({ dead: 1 });
    await update(task, 2);
    await expect.poll(() => task.stats()).toMatchObject({ dead: 2 });
    expect(await task.deadLetters.retry('all')).toEqual({ retried: 1, skipped: 1 });
    await expect.poll(() => task.stats()).toMatchObject({ dead: 2 });
    await task.deadLetters.remove('all');
    expect(values()).toEqual([1, 1, 2, 2]);
    expect(await keysOf(redis, 'task')).not.toContain('collapses');
  });

  test('a replacement is accepted at maxWaiting, and a duplicate id replaces nothing', async () => {
    const task = makeApp(redis).batches('task', { flushEvery: 1, maxWaiting: 1 });
    await update(task, 1, { id: 'first' });
    const refused = expect(update(task, 3, { collapseKey: 'other' })).rejects.toThrow('maxWaiting');
    const second = await update(task, 2);
    await refused;
    expect((await update(task, 4, { id: 'first' })).duplicate).toBe(true);
    expect(await second.peek()).toMatchObject({ stage: 'waiting' });
  });

  test('it works across campaigns and priorities, and a replaced request counts as revoked', async () => {
    const task = caller(redis);
    await task.delay('plain');
    await task.campaign('spring').add([1], (value) => ({ args: [value], collapseKey: 'document' }));
    await task.campaign('spring').seal();
    await update(task, 'urgent', { priority: 'high' });
    expect(await task.campaign('spring').progress()).toMatchObject({ state: 'finished', revoked: 1 });
    const { values } = await startTask(redis, { flushEvery: 2 });
    await expect.poll(values).toEqual(['urgent', 'plain']);
  });

  test('with ignoreResult and no worker, updates leave nothing that grows', async () => {
    const task = makeApp(redis).batches('task', { ignoreResult: true });
    const sizes = async () => {
      await task.delayMany(range(3_000), (value) => ({ args: [value], collapseKey: value % 10 }));
      const lengths = [
        redis.client.zcard(keyNamed('parked')),
        ...['places', 'collapses'].map((key) => redis.client.hlen(keyNamed(key))),
      ];
      return [await Promise.all(lengths), (await keysOf(redis, 'task')).filter((key) => !key.startsWith('history'))];
    };
    const first = await sizes();
    expect(first[0]).toEqual([10, 10, 10]);
    expect(await sizes()).toEqual(first);
  });
});

describe.each(BUFFERS)('flushQuiet, %s', (_, keys) => {
  const options = { ...keys, flushEvery: 100, flushQuiet: 600, flushInterval: 3_000 };

  /** Sends a request every six minutes. */
  async function trickle(task, count, callOptions = undefined) {
    for (const value of range(count)) {
      await shiftClock(redis, value * 6 * MINUTE_MS);
      await task.applyAsync([value], callOptions);
    }
  }

  test('five events that follow each other closely make one batch', async () => {
    const { task, batches } = await startTask(redis, options);
    await trickle(task, 5);
    await expect.poll(async () => Math.round((await task.status()).flushIn / 60)).toBe(10);
    await shiftClock(redis, 35 * MINUTE_MS);
    await expect.poll(() => batches).toMatchObject([{ values: range(5), trigger: 'quiet' }]);
  });

  test('a stream that never goes quiet is flushed at flushInterval', async () => {
    const { task, batches } = await startTask(redis, options);
    await trickle(task, 9);
    await shiftClock(redis, 51 * MINUTE_MS);
    await expect.poll(() => batches).toMatchObject([{ values: range(9), trigger: 'interval' }]);
  });

  test('a request that replaces another counts as an arrival', async () => {
    const { task, batches } = await startTask(redis, options);
    await trickle(task, 5, { collapseKey: 'document' });
    await shiftClock(redis, 35 * MINUTE_MS);
    await expect.poll(() => batches).toMatchObject([{ values: [4], trigger: 'quiet' }]);
  });

  test("the worker's own timer ends the quiet period", async () => {
    const { task, batches } = await startTask(redis, { ...options, flushQuiet: 0.1 }, undefined, { lease: 600 });
    await (await sendAll(task, range(3))).get({ timeout: 4 });
    expect(batches).toMatchObject([{ trigger: 'quiet' }]);
  });
});

test('with flushQuiet, each key has a quiet period of its own', async () => {
  const { task, values } = await startTask(redis, { ...HELD, flushQuiet: 600, groupBy: ({ args }) => args[0] });
  await sendAll(task, ['calm', 'busy']);
  await shiftClock(redis, 6 * MINUTE_MS);
  await task.delay('busy');
  await shiftClock(redis, 12 * MINUTE_MS);
  await expect.poll(() => task.stats()).toMatchObject({ waiting: 2, running: 0 });
  expect(values()).toEqual(['calm']);
});

test('with requireOutcome, a request that the handler leaves open fails', async () => {
  const task = new App({ eager: true }).batches('task', { requireOutcome: true }, ([first]) => first.resolve());
  expect(await task.runBatch([[1], [2]])).toEqual([
    { state: 'SUCCESS' },
    { state: 'FAILURE', error: expect.any(NoOutcomeError) },
  ]);
});

test('a worker that comes back corrects the loss of requests that were replaced meanwhile, and retries none', async () => {
  const [proxy, back, task] = [await makeProxy(redis), gate(), caller(redis)];
  const send = (values) => task.delayMany(values, (value) => ({ args: [value], collapseKey: value % 2 }));
  const away = await startWitness(proxy, { flushEvery: 2 }, async ([first, second]) => {
    await back.opened;
    first.resolve('done');
    second.retry({ countdown: 0 });
  });
  const old = await send([0, 1]);
  await expect.poll(away.values).toEqual([0, 1]);
  proxy.refuse();
  const other = await startWitness(redis, { flushEvery: 2 });
  await expect.poll(() => task.stats()).toMatchObject({ dead: 2 });
  await (await send([2, 3])).get();
  proxy.restore();
  back.open();
  await expect.poll(() => outcomes(old)).toEqual(['done', 'SupersededError']);
  expect(await task.stats()).toMatchObject({ dead: 0, waiting: 0, delayed: 0, running: 0 });
  expect([away.values(), other.values()]).toEqual([range(2), range(2, 2)]);
});

test('a take whose reply was lost leaves no dead letter of a request that was replaced meanwhile', async () => {
  const [proxy, task] = [await makeProxy(redis), caller(redis)];
  await task.pause();
  const old = await task.delayMany([0], (value) => ({ args: [value], collapseKey: 'key' }));
  const away = await startWitness(proxy, { flushEvery: 1 });
  await expect.poll(() => redis.client.zcard(keyNamed('idle'))).toBe(1);
  const dropped = proxy.dropReply('take').then(() => proxy.refuse());
  await task.resume();
  await dropped;
  const other = await startWitness(redis, { flushEvery: 1 });
  await expect.poll(() => task.stats()).toMatchObject({ dead: 1 });
  await (await task.applyAsync([1], { collapseKey: 'key' })).get();
  proxy.restore();
  await expect.poll(() => outcomes(old)).toEqual(['SupersededError']);
  expect(await task.stats()).toMatchObject({ dead: 0 });
  expect([away.values(), other.values()]).toEqual([[], [1]]);
});
