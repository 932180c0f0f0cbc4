import { describe, expect, test } from 'vitest';
import { HOUR_MS, shiftClock } from '../support/engine.js';
import { gate, makeApp, range, sendAll, useRedis } from '../support/harness.js';
import { caller } from '../support/stage.js';
import { BUFFERS, decline, HELD, startTask, toCall } from './support.js';

const redis = useRedis();

const ONE_AT_A_TIME = { concurrency: 1 };

describe.each(BUFFERS)('%s', (_, keys) => {
  test('a batch is filled from the highest priority first, and in order within each', async () => {
    const task = caller(redis);
    await sendAll(task, ['low 1', 'low 2'], { priority: 'low' });
    await sendAll(task, ['normal 1', 'normal 2']);
    await sendAll(task, ['high 1', 'high 2'], { priority: 'high' });
    const { batches } = await startTask(redis, { ...keys, flushEvery: 3 }, undefined, ONE_AT_A_TIME);
    await expect
      .poll(() => batches.map(({ values }) => values))
      .toEqual([
        ['high 1', 'high 2', 'normal 1'],
        ['normal 2', 'low 1', 'low 2'],
      ]);
  });

  test('an urgent request does not flush a buffer that is not due', async () => {
    const { task, batches } = await startTask(redis, { ...keys, flushEvery: 2, flushInterval: 600 });
    await task.applyAsync(['urgent'], { priority: 'high' });
    await expect.poll(async () => (await task.status()).flushIn ?? 0).toBeGreaterThan(500);
    await task.delay('other');
    await expect.poll(() => batches).toMatchObject([{ values: ['urgent', 'other'], trigger: 'count' }]);
  });

  test('campaigns and the requests outside any take turns', async () => {
    const task = caller(redis);
    await task.campaign('a').add(Array(60).fill('a'), toCall);
    await task.campaign('b').add(Array(60).fill('b'), toCall);
    await sendAll(task, Array(60).fill('-'));
    const { values } = await startTask(redis, { ...keys, flushEvery: 10 }, undefined, ONE_AT_A_TIME);
    await expect.poll(() => values().length).toBe(180);
    for (const round of range(6)) {
      const turns = values().slice(30 * round, 30 * round + 30);
      expect(turns.sort().join('')).toBe('-'.repeat(10) + 'a'.repeat(10) + 'b'.repeat(10));
    }
  });

  test('a thousand campaigns of three requests make thirty batches of a hundred', async () => {
    const task = caller(redis);
    for (const name of range(1_000)) {
      await task.campaign(`c${name}`).add(range(3), toCall);
      if (name % 2) await task.campaign(`c${name}`).seal();
    }
    const { sizes } = await startTask(redis, { ...keys, flushEvery: 100 });
    await expect.poll(sizes).toEqual(Array(30).fill(100));
  });

  test('retries, releases, replays and delayed requests keep their priority', async () => {
    const first = await startTask(
      redis,
      { ...keys, flushEvery: 3, retryDelay: 600 },
      async ([retry, release, fail]) => {
        await first.task.pause();
        retry.retry();
        release.release();
        decline([fail]);
      },
    );
    const { task } = first;
    await sendAll(task, ['retried', 'released', 'replayed'], { priority: 'high' });
    await expect.poll(() => task.stats()).toMatchObject({ waiting: 1, delayed: 1, dead: 1 });
    await first.worker.stop();
    await sendAll(task, range(4));
    await task.applyAsync(['delayed'], { priority: 'high', countdown: 60 });
    await task.deadLetters.retry('all');
    await shiftClock(redis, HOUR_MS);
    await task.resume();
    const { batches } = await startTask(redis, { ...keys, flushEvery: 4 }, undefined, ONE_AT_A_TIME);
    await expect
      .poll(() => batches.map(({ values }) => values))
      .toEqual([['released', 'replayed', 'delayed', 'retried'], range(4)]);
  });

  test('a batch of several lanes stays within flushBytes', async () => {
    const task = caller(redis);
    for (const name of 'abc') await task.campaign(name).add(Array(3).fill(name.repeat(1_000)), toCall);
    const { sizes } = await startTask(redis, { ...keys, ...HELD, flushBytes: 4_500 }, undefined, ONE_AT_A_TIME);
    await expect.poll(sizes).toEqual([4, 4]);
  });
});

describe.each([
  ['without keys', {}],
  ['among 50 busy tenants', { groupBy: ({ args }) => (args[0] === 'reset' ? 49 : args[0] % 50) }],
  ['under a key of its own', { groupBy: ({ args }) => (args[0] === 'reset' ? 'own' : args[0] % 50), flushInterval: 0 }],
])('a password reset behind a large newsletter, %s', (_, options) => {
  test.each([
    ['', {}],
    [' at the rate limit', { rateLimit: { batches: '2/h' } }],
  ])('is first in the next batch%s', async (_, limit) => {
    await caller(redis).campaign('newsletter').add(range(40_000), toCall);
    const busy = gate();
    const handler = async () => {
      await busy.opened;
      if (batches.length === 2) await task.pause();
    };
    const { task, batches } = await startTask(redis, { flushEvery: 10, ...options, ...limit }, handler, ONE_AT_A_TIME);
    await expect.poll(() => batches.length).toBe(1);
    await task.applyAsync(['reset'], { priority: 'high' });
    busy.open();
    await expect.poll(() => batches[1]?.values[0]).toBeDefined();
    expect(batches[1].values[0]).toBe('reset');
  });
});

test("a call's priority comes before its campaign's, and that before the task's", async () => {
  const task = makeApp(redis).batches('task', { priority: 'low' });
  await task.delay('by the task');
  await task.campaign('plain').add(['by the task, in a campaign'], toCall);
  await task.campaign('urgent', { priority: 'normal' }).add(['by its campaign'], toCall);
  await task.campaign('urgent').add(['by its call'], (value) => ({ args: [value], priority: 'high' }));
  const { values } = await startTask(redis, { flushEvery: 4 });
  await expect.poll(values).toEqual(['by its call', 'by its campaign', 'by the task', 'by the task, in a campaign']);
});

test("a caller that knows only the name gets the default of the task's workers", async () => {
  const { values } = await startTask(redis, { flushEvery: 2, priority: 'high' });
  await caller(redis).applyAsync(['normal'], { priority: 'normal' });
  await caller(redis).delay('default');
  await expect.poll(values).toEqual(['default', 'normal']);
});

test('an unknown priority is refused wherever it is given', async () => {
  const app = makeApp(redis);
  const message = 'priority must be "high", "normal" or "low", not 1.';
  expect(() => app.task('other', { priority: 1 })).toThrow(message);
  expect(() => app.taskNamed('task').campaign('spring', { priority: 1 })).toThrow(message);
  await expect(app.sendTask('task', [], { priority: 1 })).rejects.toThrow(message);
});
