import { describe, expect, test } from 'vitest';
import { steerCampaign } from '../../dist/store/scripts.js';
import { HOUR_MS, shiftClock } from '../support/engine.js';
import { gate, range, useRedis } from '../support/harness.js';
import { runScript } from '../support/scripts.js';
import { caller, keyNamed } from '../support/stage.js';
import { BUFFERS, decline, ended, HELD, resultsOf, sorted, startTask, toCall, withId } from './support.js';

const redis = useRedis();

const MANY_KEYS = { groupBy: ({ args }) => Math.abs(args[0]) % 700 };
const negative = (count) => range(count, 1).map((value) => -value);

describe.each([...BUFFERS, ['under many keys', MANY_KEYS]])('%s', (_, keys) => {
  /** A worker that is held in its first batch, with two campaigns waiting: one of positive and one of negative values. */
  async function stage(count, options = {}) {
    const busy = gate();
    const rule = { ...keys, flushEvery: 10, flushInterval: 0.05, ...options };
    const run = await startTask(redis, rule, () => busy.opened, { concurrency: 1 });
    await run.task.delay(0);
    await expect.poll(run.values).toEqual([0]);
    const [stopped, other] = [run.task.campaign('stopped'), run.task.campaign('other')];
    await stopped.add(range(count, 1), toCall);
    await other.add(negative(50), toCall);
    await other.seal();
    return { ...run, stopped, other, open: busy.open };
  }

  test('a pause keeps a campaign out of every new batch, and a resume brings it back', async () => {
    const { task, stopped, other, open, values } = await stage(2_000);
    await stopped.pause();
    await stopped.add(range(100, 2_001), toCall);
    await stopped.seal();
    open();
    await other.wait();
    expect(values().filter((value) => value > 0)).toEqual([]);
    expect(await stopped.progress()).toMatchObject({ state: 'sealed', paused: true, pending: 2_100 });
    expect(await task.stats()).toMatchObject({ waiting: 2_100, paused: false });
    await stopped.resume();
    expect(await stopped.wait()).toMatchObject({ state: 'finished', ...ended(2_100) });
    expect(sorted(values().filter((value) => value > 0))).toEqual(range(2_100, 1));
  });

  test('no new batch holds any of a cancelled campaign, and it spends no rate limit', async () => {
    const { stopped, other, open, values } = await stage(5_000, { rateLimit: { requests: '51/h' } });
    await stopped.add(range(10), (value) => ({ args: [value], countdown: 600, priority: 'high' }));
    await stopped.cancel();
    open();
    expect(await stopped.wait()).toMatchObject({ state: 'cancelled', ...ended(0, 0, 5_010) });
    expect(await other.wait()).toMatchObject(ended(50));
    expect(sorted(values())).toEqual(range(51, -50));
  });
});

describe.each(BUFFERS)('%s', (_, keys) => {
  test('a cancel lets a running batch finish, and revokes what that retries or releases', async () => {
    const busy = gate();
    const { task, values } = await startTask(redis, { ...keys, flushEvery: 4, retryDelay: 0 }, async (requests) => {
      await busy.opened;
      requests[1].retry();
      requests[2].release();
      decline([requests[3]]);
    });
    const spring = task.campaign('spring');
    await spring.add(range(5), withId);
    await expect.poll(values).toEqual(range(4));
    await spring.cancel();
    await expect.poll(() => spring.progress()).toMatchObject({ state: 'sealed', pending: 4, revoked: 1 });
    busy.open();
    expect(await spring.wait()).toMatchObject({ state: 'cancelled', ...ended(1, 1, 3) });
    expect((await resultsOf(spring)).map(({ state }) => state[0]).join('')).toBe('SRRFR');
    await expect(task.result('spring/4').get()).rejects.toThrow('cancelled with its campaign');
    expect(await task.deadLetters.retry('all')).toEqual({ retried: 0, skipped: 1 });
    await expect(spring.add([9], withId)).rejects.toThrow('was cancelled');
  });

  test('a paused campaign does not make the buffer due', async () => {
    const { task, batches } = await startTask(redis, { ...keys, flushEvery: 3, flushInterval: 600 });
    const spring = task.campaign('spring');
    await spring.add([1, 2], toCall);
    await spring.pause();
    await task.delayMany([3, 4, 5], toCall);
    await expect.poll(() => batches).toMatchObject([{ values: [3, 4, 5] }]);
  });

  test('requests that fall due under a pause count as waiting, and run after it', async () => {
    const { task, values } = await startTask(redis, { ...keys, flushEvery: 3 });
    const spring = task.campaign('spring');
    await spring.add(range(3), (value) => ({ args: [value], countdown: 600 }));
    await spring.pause();
    expect(await task.stats()).toMatchObject({ waiting: 0, delayed: 3 });
    await shiftClock(redis, HOUR_MS);
    expect(await task.stats()).toMatchObject({ waiting: 3, delayed: 0 });
    await spring.resume();
    await expect.poll(values).toEqual(range(3));
  });
});

describe('when its caller dies after the first step', () => {
  async function stage(action) {
    const run = await startTask(redis, { ...HELD, ...MANY_KEYS });
    await run.task.campaign('spring').add(range(2_100, 1), toCall);
    await run.task.delayMany(negative(700), toCall);
    await expect.poll(() => run.task.status()).toMatchObject({ keys: 700 });
    await expect.poll(() => run.task.stats()).toMatchObject({ waiting: 2_800 });
    await runScript(redis, steerCampaign, { action, campaign: { name: 'spring' } });
    await run.task.flush();
    await expect.poll(() => run.values().length).toBeGreaterThanOrEqual(700);
    return run;
  }

  test('a pause still holds under every key', async () => {
    const { values } = await stage('pause');
    expect(sorted(values())).toEqual(range(700, -700));
  });

  test('a cancel still holds under every key, and a worker completes it', async () => {
    const { task, values } = await stage('cancel');
    expect(await task.campaign('spring').wait()).toMatchObject({ state: 'cancelled', ...ended(0, 0, 2_100) });
    expect(sorted(values())).toEqual(range(700, -700));
  });
});

test('a purge reaches every campaign and priority, paused or not', async () => {
  const task = caller(redis);
  for (const name of range(300)) await task.campaign(`c${name}`).add(range(5), toCall);
  await task.campaign('c0').add(range(2_500), (value) => ({ args: [value], priority: value % 2 ? 'low' : 'high' }));
  await task.campaign('c1').pause();
  await task.delayMany(range(10), (value) => ({ args: [value], priority: 'low', countdown: value % 2 }));
  expect(await task.purge()).toBe(4_010);
  expect(await task.stats()).toMatchObject({ waiting: 0, delayed: 0 });
  expect(await task.campaign('c0').progress()).toMatchObject({ state: 'open', ...ended(0, 0, 2_505) });
});

test('steering a campaign that has ended changes nothing, and an unknown one is refused', async () => {
  const spring = caller(redis).campaign('spring');
  for (const action of ['pause', 'resume', 'cancel', 'progress', 'wait']) {
    await expect(spring[action]()).rejects.toThrow('task "task": campaign "spring" does not exist.');
  }
  await expect(resultsOf(spring)).rejects.toThrow('does not exist');
  await spring.seal();
  await spring.pause();
  await spring.cancel();
  expect(await spring.progress()).toEqual({ state: 'finished', paused: false, ...ended(0) });
});

test('a cancel keeps a few bytes for each request, and still gives each its result', async () => {
  const task = caller(redis);
  const spring = task.campaign('spring');
  await spring.add(range(5_000), toCall);
  await spring.cancel();
  const [key] = await redis.client.keys(keyNamed('outcomes:*'));
  expect(await redis.client.memory('USAGE', key, 'SAMPLES', 0)).toBeLessThan(5 * 5_000);
  const results = await resultsOf(spring);
  expect(new Set(results.map(({ state, error }) => `${state} ${error.name}`))).toEqual(
    new Set(['REVOKED RevokedError']),
  );
  expect(new Set(results.map(({ id }) => id)).size).toBe(5_000);
  await expect(task.result(results[1_234].id).get()).rejects.toThrow('cancelled with its campaign');
});
