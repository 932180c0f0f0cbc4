import { App, OptionError } from 'sheaf';
import { describe, expect, onTestFinished, test } from 'vitest';
import { setClock } from '../support/clock.js';
import {
  baseOf,
  gate,
  makeApp,
  range,
  recorder,
  sendAll,
  startWorker,
  testPrefix,
  useRedis,
} from '../support/harness.js';
import { makeProxy } from '../support/stage.js';
import { busiest, serveShared } from './support.js';

const redis = useRedis();

const TWO_TASKS = { a: { flushEvery: 10 }, b: { flushEvery: 10 } };
const fill = (task, count) => sendAll(task, Array(count).fill(task.name));
const countOf = (values, name) => values.filter((value) => value === name).length;

/** Moves on the clocks of the limit "provider" and of some tasks, which a Cluster would have on different nodes. */
async function shiftClocks(shiftMs, ...tasks) {
  await setClock(redis.client, `${testPrefix()}:limit:{provider}:`, shiftMs);
  for (const name of tasks) await setClock(redis.client, baseOf(name), shiftMs);
}

test('two tasks on three workers fill 14 a second and a daily count, exceed neither, and take turns', async () => {
  const { a, b, limit, batches, values } = await serveShared(redis, { requests: ['14/s', '60/d'] }, TWO_TASKS, {
    workers: 3,
  });
  await Promise.all([fill(a, 100), fill(b, 100)]);
  await expect.poll(async () => (await limit.status()).windows[1].used).toBe(60);
  await expect.poll(() => values().length).toBe(60);
  expect(busiest(batches)).toBe(14);
  expect(Math.abs(countOf(values(), 'a') - 30)).toBeLessThanOrEqual(10);
  await expect.poll(async () => (await b.status()).resting?.until - Date.now()).toBeGreaterThan(80_000_000);
  expect(await b.status()).toMatchObject({ rateLimited: true, resting: { reason: 'rateLimit', limit: 'provider' } });
  expect(await limit.status()).toMatchObject({
    windows: [{ rate: '14/s' }, { of: 'requests', rate: '60/d', count: 60, freeAt: expect.any(Date) }],
    waiting: ['a', 'b'],
  });
});

test("waiting high requests of one task go before another's backlog", async () => {
  const tasks = { newsletter: { flushEvery: 5 }, reset: { flushEvery: 5, priority: 'high' } };
  const { newsletter, reset, values } = await serveShared(redis, { requests: '10/2s' }, tasks);
  await fill(newsletter, 100);
  await expect.poll(() => newsletter.status()).toMatchObject({ rateLimited: true });
  await (await fill(reset, 20)).get();
  expect(values().join(' ')).toMatch(/^(newsletter ){10,20}reset( reset){19}/);
});

test.each([
  ['without keys', {}],
  ['under keys', { groupBy: ({ args }) => args[0], flushInterval: 0.05 }],
])('only high requests use the reserve, and they wait for no others in their task, %s', async (_, keys) => {
  const { a, values } = await serveShared(redis, { requests: '20/h', reserve: 0.1 }, { a: { flushEvery: 6, ...keys } });
  await fill(a, 100);
  await expect.poll(() => a.status()).toMatchObject({ rateLimited: true, waiting: 82 });
  for (const name of ['first', 'second', 'third']) await a.applyAsync([name], { priority: 'high' });
  await expect.poll(() => a.status()).toMatchObject({ rateLimited: true, waiting: 83, running: 0 });
  expect(values().slice(18).sort()).toEqual(['first', 'second']);
});

test('a task obeys its own rates and each limit that it shares, and wastes none of the looser ones', async () => {
  const app = makeApp(redis);
  const [wide, narrow] = [app.limit('a wide', { requests: '100/h' }), app.limit('narrow', { requests: '7/h' })];
  const seen = recorder();
  const task = app.batches('task', { flushEvery: 5, rateLimit: [narrow, { batches: '50/h' }, wide] }, seen.handler);
  await startWorker(app);
  await sendAll(task, range(30));
  await expect.poll(() => task.status()).toMatchObject({ waiting: 23, running: 0, resting: { limit: 'narrow' } });
  // The two batches run side by side, and either may start first.
  expect(seen.sizes().sort()).toEqual([2, 5]);
  await expect.poll(async () => (await wide.status()).windows[0].used).toBe(7);
});

test('a task that needs two busy limits is not starved by those that need one', async () => {
  const app = makeApp(redis);
  const [one, other] = [app.limit('one', { requests: '4/s' }), app.limit('other', { requests: '4/2s' })];
  const define = (name, rateLimit) => app.batches(name, { flushEvery: 2, rateLimit }, () => {});
  const [first, second, both] = [define('first', one), define('second', other), define('both', [one, other])];
  await startWorker(app);
  await Promise.all([fill(first, 1_000), fill(second, 1_000)]);
  await expect.poll(() => second.status()).toMatchObject({ rateLimited: true });
  expect(await (await fill(both, 4)).get({ timeout: 30 })).toHaveLength(4);
});

test('a backlog of large batches is not starved by a trickle of urgent requests', async () => {
  const tasks = { newsletter: { flushEvery: 10 }, reset: { flushEvery: 1, priority: 'high' } };
  const { newsletter, reset, values } = await serveShared(redis, { requests: '14/s', reserve: 0.1 }, tasks);
  const trickle = setInterval(() => reset.delay('reset').catch(() => {}), 170);
  onTestFinished(() => clearInterval(trickle));
  await expect.poll(() => values().length).toBeGreaterThan(6);
  await fill(newsletter, 100);
  await expect.poll(() => countOf(values(), 'newsletter')).toBeGreaterThanOrEqual(20);
});

test('requests that expired spend none of it, and splits do', async () => {
  const inner = (requests) => requests.some(({ args }) => args[0] === 0) && Promise.reject(new Error('bad row'));
  const { a, limit } = await serveShared(
    redis,
    { requests: '100/h' },
    { a: { flushEvery: 4, splitOnError: true } },
    { inner },
  );
  await (await sendAll(a, range(40), { expires: 0 })).settled();
  await (await sendAll(a, range(4))).settled();
  await expect.poll(async () => (await limit.status()).windows[0].used).toBe(4 + 2 + 1 + 1 + 2);
});

test.each(['limit-reserve', 'take'])('a lost reply to %s may waste allowance, and exceeds none', async (script) => {
  const proxy = await makeProxy(redis);
  const { a, values } = await serveShared(proxy, { requests: '30/h' }, TWO_TASKS);
  await a.pause();
  await fill(a, 100);
  const dropped = proxy.dropReply(script);
  await a.resume();
  await dropped;
  await expect.poll(() => a.status()).toMatchObject({ rateLimited: true, running: 0 });
  expect([20, 30]).toContain(values().length);
});

test('a worker whose slots are all busy does not hold the limit up for another', async () => {
  const busy = gate();
  const slow = await serveShared(
    redis,
    { requests: '1000/h' },
    { a: { flushEvery: 10, priority: 'high' } },
    { inner: () => busy.opened, concurrency: 1 },
  );
  await fill(slow.a, 100);
  await expect.poll(slow.sizes).toEqual([10]);
  const { b } = await serveShared(redis, { requests: '1000/h' }, { b: { flushEvery: 10 } });
  expect(await (await fill(b, 500)).get()).toHaveLength(500);
  busy.open();
});

describe('set()', () => {
  test('overrides the rates at once, from any process, shrinks batches to fit, and ends with null', async () => {
    const { a, sizes } = await serveShared(redis, { requests: '20/h' }, TWO_TASKS);
    const limit = makeApp(redis).limitNamed('provider');
    await limit.set({ requests: '3/h' });
    await fill(a, 100);
    await expect.poll(() => a.status()).toMatchObject({ rateLimited: true, waiting: 97 });
    expect(await limit.status()).toMatchObject({ overridden: true, windows: [{ rate: '3/h', used: 3 }] });
    await limit.set(null);
    await expect.poll(() => a.status(), { timeout: 3_000 }).toMatchObject({ rateLimited: true, waiting: 80 });
    await expect.poll(sizes).toEqual([3, 10, 7]);
    expect(await makeApp(redis).limitNames()).toEqual(['provider']);
  });

  test('does not free the reserve', async () => {
    const { a, limit, values } = await serveShared(redis, { requests: '40/d', reserve: 0.5 }, TWO_TASKS);
    await limit.set({ requests: '100/s' });
    await (await fill(a, 10)).get();
    await shiftClocks(60_000, 'a');
    await (await fill(a, 10)).get();
    await limit.set(null);
    await fill(a, 10);
    await expect.poll(() => a.status()).toMatchObject({ rateLimited: true, waiting: 10 });
    expect(values()).toHaveLength(20);
  });

  test("forgets nothing that the code's longer window counts", async () => {
    const { a, limit, values } = await serveShared(redis, { requests: '30/d' }, TWO_TASKS);
    await limit.set({ requests: '100/s' });
    await (await fill(a, 20)).get();
    await shiftClocks(60_000, 'a');
    await (await fill(a, 10)).get();
    await limit.set(null);
    await fill(a, 10);
    await expect.poll(() => a.status()).toMatchObject({ rateLimited: true, waiting: 10 });
    expect(values()).toHaveLength(30);
  });
});

test.each([
  [(app) => app.limit('', { requests: '1/s' }), 'the name must be text'],
  [(app) => app.limit('a', {}), 'give requests or batches'],
  [(app) => app.limit('a', { requests: [] }), 'a list of 1 to 8'],
  [(app) => app.limit('a', { requests: ['1/s', 5] }), 'a list in which each is a whole count and a unit'],
  [(app) => app.limit('a', { requests: '1/400d' }), 'up to 366 days'],
  [(app) => app.limit('a', { requests: '1/0s' }), 'a whole count and a unit'],
  [(app) => app.limit('a', { requests: '1/s', reserve: 10 }), 'reserve must be a number from 0 to below 1'],
  [(app) => [1, 2].map(() => app.limit('a', { requests: '1/s' })), 'is already defined'],
  [(app) => app.task('task', { rateLimit: app.limitNamed('a') }), 'has no rates here'],
  [(app) => app.task('task', { rateLimit: 'provider' }), 'like { requests: "100/s" }'],
  [(app) => app.task('task', { keyLimit: { requests: '1/s' } }), 'it needs groupBy'],
  [(app) => app.limitNamed('a').set({}), 'or null to end the override'],
  [(app) => app.limitNamed('a').set(undefined), 'like { requests: "100/s" }'],
])('a bad limit is refused, with the reason (%#)', async (act, message) => {
  const failing = async () => act(new App({ eager: true }));
  await expect(failing()).rejects.toThrow(OptionError);
  await expect(failing()).rejects.toThrow(message);
});
