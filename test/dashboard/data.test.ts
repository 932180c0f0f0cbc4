import { expect, test } from 'vitest';
import { shiftClock } from '../support/engine.js';
import { makeApp, range, sendAll, serve, startWorker, testPrefix, useRedis } from '../support/harness.js';
import { ownProxy } from '../support/servers.js';
import { http, post, startDashboard, withDeadLetters, withSupersededLetter } from './support.js';

const redis = useRedis();

const read = async (url, path) => (await http(url, `api/${path}`)).body;
const find = async (url, id) => (await read(url, `request?id=${id}`)).requests;

test('the overview has the counts of each task, each worker once, and the schedules', async () => {
  const app = makeApp(redis);
  const first = app.batches('first', { flushEvery: 10, flushInterval: 600 }, () => {});
  app.task('second', {}, () => {});
  app.schedule('yearly', { flush: first, cron: '0 0 1 1 *' });
  await startWorker(app);
  await sendAll(first, range(3));
  await first.applyAsync([], { countdown: 600 });
  const url = await startDashboard(redis);

  await expect
    .poll(() => read(url, 'overview'))
    .toMatchObject({
      tasks: [
        { name: 'first', waiting: 3, delayed: 1, workers: 1, rule: { flushEvery: 10 } },
        { name: 'second', waiting: 0 },
      ],
      workers: [{ pid: process.pid, tasks: ['first', 'second'] }],
      schedules: { items: [{ name: 'yearly', task: 'first', action: 'flush' }], hasMore: false },
    });
});

test('history gives outcomes per second, batch sizes and triggers', async () => {
  const task = await serve(redis, { flushEvery: 10, flushInterval: 600 }, () => {});
  const group = await sendAll(task, range(25));
  await expect.poll(async () => (await task.stats()).waiting).toBe(5);
  await task.flush();
  await group.get();
  const url = await startDashboard(redis);
  const history = () => read(url, 'history?task=task&minutes=5');

  expect((await history()).triggers).toEqual({ count: 2, interval: 0, bytes: 0, quiet: 0, manual: 1 });
  // A point is charted once its ten seconds are over.
  await shiftClock(redis, 10_000);
  await expect
    .poll(async () => (await history()).succeeded.reduce((sum, rate) => sum + rate * 10, 0), { interval: 250 })
    .toBeCloseTo(25);
  expect(Math.max(...(await history()).batchSize)).toBeGreaterThanOrEqual(25 / 3);
});

test('values that JSON lacks are spelt as they were sent', async () => {
  const value = { big: 2n ** 70n, at: new Date(0), bytes: Uint8Array.of(1, 2), none: undefined, text: '1n' };
  const task = await withDeadLetters(redis, [value]);
  const url = await startDashboard(redis);
  const [{ id }] = (await task.deadLetters.list()).items;
  const { fields } = await read(url, `letter?task=task&id=${id}`);

  expect(fields[0].text.replace(/\s+/g, ' ')).toBe(
    "[ { big: 1180591620717411303424n, at: 1970-01-01T00:00:00.000Z, bytes: Uint8Array(2) [ 1, 2 ], none: undefined, text: '1n' } ]",
  );
});

test.each([
  ['text', () => 'x'.repeat(3_000_000)],
  ['bytes', () => new Uint8Array(2_000_000)],
  ['a list', () => range(300_000)],
  ['an object', () => Object.fromEntries(range(50_000).map((key) => [`key${key}`, key]))],
])('a huge value is cut, and says so: %s', async (_kind, make) => {
  await withDeadLetters(redis, [make()]);
  const url = await startDashboard(redis);
  const { letters } = await read(url, 'letters?task=task');
  const { fields } = await read(url, `letter?task=task&id=${letters[0].id}`);

  expect(letters[0].preview.length).toBeLessThan(200);
  expect(fields[0].text.length).toBeLessThan(21_000);
  expect(fields[0].text).toMatch(/\.\.\. \d+ more/);
});

test('removing a group leaves the other groups', async () => {
  await withDeadLetters(redis, ['a&b', 'a&b', 'c'], (value) => new Error(value));
  const url = await startDashboard(redis);
  const { body } = await post(url, `api/remove?${new URLSearchParams({ task: 'task', group: 'Error: a&b' })}`);

  expect(body).toEqual({ removed: 2 });
  expect(await read(url, 'groups?task=task')).toEqual([{ group: 'Error: c', count: 1 }]);
});

test('a look-up finds a dead letter whose result is gone', async () => {
  const task = await withDeadLetters(redis, ['a']);
  const [{ id }] = (await task.deadLetters.list()).items;
  await task.result(id).forget();
  const url = await startDashboard(redis);

  expect(await find(url, id)).toMatchObject([{ task: 'task', state: 'FAILURE', letter: { id } }]);
});

test('a look-up tells a waiting id from a delayed one and an unknown one', async () => {
  const task = makeApp(redis).taskNamed('task');
  const eta = new Date('2099-01-01T00:00:00Z');
  await task.applyAsync([], { id: 'waiting' });
  await task.applyAsync([], { id: 'delayed', eta });
  const url = await startDashboard(redis);

  const pending = { task: 'task', state: 'PENDING', fields: [] };
  expect(await find(url, 'waiting')).toEqual([{ ...pending, stage: 'waiting' }]);
  expect(await find(url, 'delayed')).toEqual([{ ...pending, stage: 'delayed', dueAt: eta.toISOString() }]);
  expect(await find(url, 'other')).toEqual([]);
});

test('a superseded letter never makes a look-up say FAILURE, even once the newer result is gone', async () => {
  const task = await withSupersededLetter(redis, 'invoice');
  const url = await startDashboard(redis);
  const supersededLetter = expect.objectContaining({ id: 'invoice', superseded: true });

  expect(await find(url, 'invoice')).toEqual([
    { task: 'task', state: 'SUCCESS', fields: [{ label: 'Result', text: "'done'" }], supersededLetter },
  ]);
  await task.result('invoice').forget();
  expect(await find(url, 'invoice')).toEqual([
    { task: 'task', state: 'PENDING', stage: 'unknown', fields: [], supersededLetter },
  ]);
});

test('a task in a newer format is named, and hides no other', async () => {
  const app = makeApp(redis);
  await Promise.all([app.sendTask('newer'), app.sendTask('usual')]);
  await redis.client.hset(`${testPrefix()}:{newer}:meta`, 'format', 999);
  const url = await startDashboard(redis);

  expect(await read(url, 'overview')).toMatchObject({
    tasks: [{ name: 'usual', waiting: 1 }],
    unreadable: [{ name: 'newer', reason: expect.stringContaining('Upgrade Sheaf') }],
  });
  expect(await find(url, 'unknown')).toEqual([]);
});

test('errors that differ only in a worker, an address or a long id are one group, whose name ends in a whole word', async () => {
  const workers = ['web-1-412-9f3a2b1c', 'api-east-88231-00112233', 'localhost-7-deadbeef'];
  const errorFor = (worker) =>
    new Error(`worker ${worker} lost ${worker}@example.com ${'and something more '.repeat(20)}`);
  await withDeadLetters(redis, workers, errorFor);

  expect(await read(await startDashboard(redis), 'groups?task=task')).toEqual([
    { count: 3, group: expect.stringMatching(/^Error: worker … lost … (and |something |more )+…$/) },
  ]);
});

test("a campaign's dead letters are replayed and removed apart from the task's others", async () => {
  const task = await withDeadLetters(redis, ['a'], (value) => new Error(value));
  await task.campaign('spring').add(['a', 'b', 'b'], (value) => ({ args: [value] }));
  await expect.poll(async () => (await task.stats()).dead).toBe(4);
  const url = await startDashboard(redis);
  task.mend();

  expect((await post(url, 'api/remove?task=task&campaign=spring&group=Error:+a')).body).toEqual({ removed: 1 });
  expect((await post(url, 'api/replay?task=task&campaign=spring')).body).toEqual({ retried: 2, skipped: 0 });
  expect(await read(url, 'groups?task=task')).toEqual([{ group: 'Error: a', count: 1 }]);
});

test('a download that Redis does not finish breaks off, and never looks whole', async () => {
  const task = makeApp(redis).taskNamed('task');
  await task.campaign('spring').add(range(2_000), (n) => ({ args: [], id: `row-${n}` }));
  await task.campaign('spring').cancel();
  const proxy = await ownProxy(redis.server);
  const url = await startDashboard(proxy, {}, { sendTimeout: 0.5 });
  const path = 'api/outcomes?task=task&campaign=spring';
  expect((await http(url, path)).body.trimEnd().split('\n')).toHaveLength(2_001);

  let pages = 0;
  proxy.dropReply(({ name }) => name === 'campaign-outcomes' && ++pages === 2, 'refuse');
  await expect(http(url, path)).rejects.toThrow('aborted');
});
