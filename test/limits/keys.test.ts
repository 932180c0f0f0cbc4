import { describe, expect, test } from 'vitest';
import { HELD, HOUR_MS, MINUTE_MS, shiftClock, sorted, startTask } from '../support/engine.js';
import { gate, keysOf, makeApp, range, sendAll, useRedis } from '../support/harness.js';
import { caller, keyNamed } from '../support/stage.js';
import { busiest } from './support.js';

const redis = useRedis();

const BY_VALUE = { groupBy: ({ args }) => args[0] };
const times = (count, ...keys) => keys.flatMap((key) => Array(count).fill(key));

describe('keyLimit', () => {
  test('three keys that are each limited to 2 a second all start at once, and none exceeds its own', async () => {
    const { task, batches } = await startTask(redis, { ...BY_VALUE, flushEvery: 2, keyLimit: { requests: '2/s' } });
    await (await sendAll(task, times(4, 'a', 'b', 'c'))).get();
    expect(
      batches
        .slice(0, 3)
        .map(({ key }) => key)
        .sort(),
    ).toEqual(['a', 'b', 'c']);
    for (const name of 'abc') expect(busiest(batches.filter(({ key }) => key === name))).toBe(2);
  });

  test('a tenth key with room gets its whole rate while nine are at their limits', async () => {
    const { task, values } = await startTask(redis, { ...BY_VALUE, flushEvery: 5, keyLimit: { requests: '10/h' } });
    await task.setKeyLimit(9, { requests: '500/h' });
    await sendAll(task, times(600, ...range(10)));
    await expect.poll(() => task.status()).toMatchObject({ waiting: 5_410, restingKeys: { count: 10 }, resting: null });
    await expect.poll(() => values().filter((key) => key === 9).length).toBe(500);
    expect((await task.status()).restingKeys.first[0]).toEqual({
      key: '0',
      reason: 'keyLimit',
      until: expect.any(Date),
    });
  });

  test('an override applies at once, shrinks batches to fit, and ends with null', async () => {
    const { task, sizes } = await startTask(redis, { ...BY_VALUE, flushEvery: 5, keyLimit: { requests: '12/h' } });
    await caller(redis).setKeyLimit('a', { requests: '2/h' });
    await sendAll(task, times(30, 'a'));
    await expect.poll(() => task.status()).toMatchObject({ waiting: 28, restingKeys: { count: 1 } });
    await task.setKeyLimit('a', null);
    await expect.poll(sizes, { timeout: 3_000 }).toEqual([2, 5, 5]);
  });

  test("holds beside the task's rate, and counts splits", async () => {
    const options = {
      ...BY_VALUE,
      flushEvery: 2,
      splitOnError: true,
      keyLimit: { batches: '3/h' },
      rateLimit: { batches: '5/h' },
    };
    const { task, batches } = await startTask(redis, options, (requests, { key }) => {
      if (key === 'bad' && requests.length > 1) throw new Error('too many');
    });
    await sendAll(task, times(2, 'bad')).then((group) => group.get());
    await sendAll(task, times(8, 'bad', 'good'));
    await expect.poll(() => task.status()).toMatchObject({ rateLimited: true, waiting: 12, running: 0 });
    expect(batches.map(({ key }) => key)).toEqual([...times(3, 'bad'), ...times(2, 'good')]);
  });

  test('a split that waits for its key lets the other keys have its slot', async () => {
    const options = { ...BY_VALUE, flushEvery: 4, splitOnError: true, keyLimit: { requests: '4/h' } };
    const { task, values } = await startTask(
      redis,
      options,
      (_, { key }) => key === 'bad' && Promise.reject(new Error('no')),
      { concurrency: 1 },
    );
    await sendAll(task, times(4, 'bad'));
    await expect.poll(values).toEqual(times(4, 'bad'));
    expect(await (await sendAll(task, times(4, 'good'))).get()).toHaveLength(4);
  });

  test.each([
    ['an override', (task) => task.setKeyLimit('a', { requests: '100/h' })],
    ['a deploy', () => shiftClock(redis, MINUTE_MS)],
  ])('a split that has given up keeps no turn after %s has raised it', async (how, raise) => {
    const options = { ...BY_VALUE, flushEvery: 4, flushInterval: 0.05, splitOnError: true };
    const fail = () => Promise.reject(new Error('no'));
    const old = await startTask(redis, { ...options, keyLimit: { requests: '4/h' } }, fail);
    await sendAll(old.task, times(4, 'a'));
    await expect.poll(old.values).toHaveLength(4);
    await old.worker.stop();
    await raise(old.task);
    const { values } = await startTask(redis, {
      ...options,
      keyLimit: { requests: how === 'a deploy' ? '100/h' : '4/h' },
    });
    await expect.poll(values, { timeout: 5_000 }).toHaveLength(4);
  });

  test('a deploy that raises it ends the rests of its keys', async () => {
    const old = await startTask(redis, { ...BY_VALUE, flushEvery: 1, keyLimit: { requests: '1/d' } });
    await sendAll(old.task, times(2, ...range(600)));
    await expect.poll(() => old.task.status()).toMatchObject({ waiting: 600, restingKeys: { count: 600 } });
    await old.worker.stop();
    const { values } = await startTask(redis, { ...BY_VALUE, flushEvery: 1, keyLimit: { requests: '2/d' } });
    await expect.poll(() => sorted(values())).toEqual(range(600));
  });

  test('a key that has gone quiet leaves nothing behind', async () => {
    const options = { ...BY_VALUE, flushEvery: 1, ignoreResult: true, keyLimit: { requests: '1/m' } };
    const { task, values } = await startTask(redis, options);
    await sendAll(task, times(2, ...range(50)));
    await expect.poll(() => task.status()).toMatchObject({ restingKeys: { count: 50 } });
    await shiftClock(redis, HOUR_MS);
    await expect.poll(() => values().length).toBe(100);
    await shiftClock(redis, 2 * HOUR_MS);
    await expect
      .poll(async () => (await keysOf(redis, 'task')).filter((key) => /^(meter|buffer|rests)/.test(key)))
      .toEqual([]);
  });
});

describe('one key', () => {
  test('is flushed alone, with what has not reached it yet, and not what comes later', async () => {
    const task = caller(redis);
    await sendAll(task, times(3, 'a', 'b'));
    await task.flush({ key: 'a' });
    const { batches } = await startTask(redis, { ...BY_VALUE, ...HELD });
    await expect.poll(() => batches).toMatchObject([{ values: times(3, 'a'), trigger: 'manual' }]);
    await task.delay('a');
    await task.flush({ key: 'b' });
    await expect.poll(() => task.stats()).toMatchObject({ waiting: 1, running: 0 });
    expect(batches.map(({ key }) => key)).toEqual(['a', 'b']);
  });

  test('is purged alone, in every campaign and priority, with what was on its way to it', async () => {
    const { task, values } = await startTask(redis, { ...BY_VALUE, ...HELD });
    await task.campaign('spring').add(times(1_500, 7, 70), (value) => ({ args: [value] }));
    const urgent = await sendAll(task, times(3_000, 7, 70), { priority: 'high' });
    expect(await task.purge({ key: 7 })).toBe(4_500);
    await expect(urgent.results[0].get()).rejects.toThrow('purged');
    expect(await task.campaign('spring').progress()).toMatchObject({ revoked: 1_500, pending: 1_500 });
    await task.delay(7);
    await task.flush();
    await expect.poll(() => task.stats()).toMatchObject({ waiting: 0, running: 0 });
    expect(sorted(values())).toEqual([7, ...times(4_500, 70)]);
  });

  test('that is purged never runs what was delayed then', async () => {
    const { task, values } = await startTask(redis, { ...BY_VALUE, flushEvery: 1 });
    const delayed = await sendAll(task, ['a', 'b'], { countdown: 1_800 });
    await task.purge({ key: 'a' });
    await task.applyAsync(['a'], { countdown: 1_800 });
    await shiftClock(redis, HOUR_MS);
    expect((await delayed.settled()).map(({ state }) => state)).toEqual(['REVOKED', 'SUCCESS']);
    await expect.poll(() => values().sort()).toEqual(['a', 'b']);
  });

  test('that is purged while every slot stays busy is counted for 15 seconds, and never runs', async () => {
    const busy = gate();
    const options = { ...BY_VALUE, flushEvery: 1 };
    const { task, values } = await startTask(redis, options, () => busy.opened, { concurrency: 1, lease: 600 });
    await task.delay('busy');
    await expect.poll(values).toEqual(['busy']);
    const result = await task.delay('a');
    const purging = task.purge({ key: 'a' });
    await expect.poll(() => redis.client.exists(keyNamed('key-marks'))).toBe(1);
    await shiftClock(redis, 16_000);
    expect(await purging).toBe(0);
    busy.open();
    await expect(result.get()).rejects.toThrow('purged');
    expect(values()).toEqual(['busy']);
  });

  test('that is purged takes no request of another key with it, though that had replaced one of its own', async () => {
    const { task, values } = await startTask(redis, { ...BY_VALUE, ...HELD });
    await task.applyAsync(['old'], { collapseKey: 'document' });
    await expect.poll(() => task.status()).toMatchObject({ keys: 1 });
    await task.applyAsync(['new'], { collapseKey: 'document' });
    expect(await task.purge({ key: 'old' })).toBe(0);
    await task.flush();
    await expect.poll(values).toEqual(['new']);
  });

  test('that is flushed or purged leaves no mark for long, while others go on being flushed', async () => {
    const { task } = await startTask(redis, { ...BY_VALUE, ...HELD });
    for (const key of range(20)) await (key % 2 ? task.flush({ key }) : task.purge({ key }));
    await shiftClock(redis, HOUR_MS);
    await expect
      .poll(() => task.flush({ key: 'busy' }).then(() => redis.client.hlen(keyNamed('key-marks'))))
      .toBeLessThanOrEqual(1);
  });

  test('must be a key, of a task that has keys', async () => {
    const { task } = await startTask(redis, HELD);
    await task.delay();
    await expect(task.purge({ key: undefined })).rejects.toThrow('key must be text of at most 1024 characters');
    await expect(task.purge({ kye: 'a' })).rejects.toThrow('Did you mean "key"?');
    await expect(task.flush({ key: 'a' })).rejects.toThrow('the task has no groupBy');
    await expect(makeApp(redis).taskNamed('task').purge({ key: 'a' })).rejects.toThrow('the task has no groupBy');
    expect(await task.stats()).toMatchObject({ waiting: 1 });
  });
});
