import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { numbered } from '../celery/support.js';
import { gate, keysOf, makeApp, range, sendAll, startWorker, testPrefix, useRedis } from '../support/harness.js';
import { ownProxy, ownRedis } from '../support/servers.js';
import { appModule, project, run, start } from './support.js';

const redis = useRedis();

const HELPERS = `import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
const say = (message) => console.log(JSON.stringify({ message }));
const untilOpened = async () => { say('held'); while (!existsSync('open')) await sleep(10); };
const LAZY = { flushEvery: 10, flushInterval: 3600 };`;

const moduleWith = (options) => `import { App } from 'sheaf';
export const app = new App(${JSON.stringify({ prefix: testPrefix(), ...options })});`;

function startBurst(tasks, flags = [], { server = redis, options = {} } = {}) {
  const cwd = project({ 'tasks.js': `${moduleWith(options)}\n${HELPERS}\n${tasks}` });
  const worker = start(server, ['-A', 'tasks.js', 'worker', '--burst', ...flags], { cwd });
  const batchesOf = (task) => worker.logged('batch').filter((batch) => batch.task === task);
  return Object.assign(worker, {
    batchesOf,
    sizesOf: (task) => batchesOf(task).map(({ size }) => size),
    open: () => writeFileSync(join(cwd, 'open'), ''),
    /** Expects a clean end, and gives what the burst says that it left. */
    async left() {
      expect(await worker.ended).toMatchObject({ code: 0, stderr: '' });
      return worker.logged('drained')[0].left;
    },
  });
}

const named = (name = 'task') => makeApp(redis).taskNamed(name);
const descending = (numbers) => numbers.toSorted((a, b) => b - a);

describe.each([
  ['one process', [], 1_000],
  // A supervisor that is stopping kills a blocked child after 4 s.
  ['two processes', ['--processes', '2'], 5_000],
])('a burst in %s', (_, flags, blockMs) => {
  test('runs full batches, flushes the rest, leaves what is delayed, and exits', async () => {
    await sendAll(named(), range(25));
    await sendAll(named(), range(2), { countdown: 3600 });
    const burst = startBurst(`app.batches('task', LAZY, () => {});`, flags);
    expect(await burst.left()).toEqual([{ task: 'task', waiting: 0, delayed: 2 }]);
    expect(descending(burst.sizesOf('task'))).toEqual([10, 10, 5]);
    expect(await named().status()).toMatchObject({ waiting: 0, running: 0, delayed: 2, workers: [] });
  });

  test('follows retries with no delay, requests from handlers and a callback to their end', async () => {
    await named('fan-out').delay();
    const burst = startBurst(
      `const report = app.batches('report', LAZY, ([request]) => say('reported ' + request.args[0].succeeded));
      const row = app.batches('row', { ...LAZY, groupBy: ({ args }) => args[0] % 3 }, (requests) => {
        for (const request of requests) if (request.retries < 2) request.retry({ countdown: 0 });
      });
      app.task('fan-out', {}, async () => {
        await sleep(600);
        const rows = row.campaign('rows', { onEnd: { task: report } });
        await rows.add([...Array(12).keys()], (n) => ({ args: [n] }));
        await rows.seal();
      });`,
      flags,
    );
    expect(await burst.left()).toEqual([]);
    expect(burst.logged('reported')).toEqual([{ message: 'reported 12' }]);
  });

  test("waits for its own batch past --shutdown-timeout, and not for another worker's", async () => {
    const held = gate();
    const other = makeApp(redis);
    const task = other.task('task', {}, () => held.opened);
    await startWorker(other, { concurrency: 1 });
    await task.delay();
    await expect.poll(async () => (await task.stats()).running).toBe(1);
    const own = await task.delay();
    const blocks = `app.task('task', {}, () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ${blockMs}));`;
    expect(await startBurst(blocks, [...flags, '--shutdown-timeout', '0']).left()).toEqual([]);
    expect(await own.get()).toBe('timed-out');
    expect(await task.stats()).toMatchObject({ running: 1, dead: 0 });
    held.open();
  });

  test("empties Celery's queue", async () => {
    await redis.client.lpush(`celery-${testPrefix()}`, numbered(5_005));
    const celery = { broker: redis.url, backend: redis.url, queues: [`celery-${testPrefix()}`] };
    const tasks = `app.batches('echo', { flushEvery: 1000, flushInterval: 3600 }, () => {});`;
    const burst = startBurst(tasks, flags, { options: { celery } });
    expect(await burst.left()).toEqual([]);
    expect(burst.sizesOf('echo').reduce((sum, size) => sum + size)).toBe(5_005);
    expect(await redis.client.llen(`celery-${testPrefix()}`)).toBe(0);
    expect(await keysOf(redis, 'echo')).not.toContain('outbox');
  });
});

test('with nothing to do it exits at once', async () => {
  const burst = startBurst(`app.batches('task', LAZY, () => {});`);
  expect(await burst.left()).toEqual([]);
  expect(burst.records().map(({ message }) => message)).toEqual(['starting', 'ready', 'drained', 'stopped']);
});

test('a failed request does not fail the burst, and a retry with a delay is left for the next', async () => {
  await sendAll(named(), range(2));
  const burst = startBurst(`app.batches('task', LAZY, ([a, b]) => { a.reject('no'); b.retry({ countdown: 600 }); });`);
  expect(await burst.left()).toEqual([{ task: 'task', waiting: 0, delayed: 1 }]);
  expect(await named().stats()).toMatchObject({ dead: 1 });
});

test('a handler that waits for the result of a short batch gets it', async () => {
  const result = await named('outer').delay();
  const burst = startBurst(`const inner = app.batches('inner', LAZY, ([request]) => request.resolve(7));
    app.task('outer', {}, async () => (await inner.delay()).get());`);
  await burst.left();
  expect(await result.get()).toBe(7);
});

test('it leaves a paused task, a paused campaign and the tasks that it does not serve', async () => {
  for (const name of ['paused', 'unserved', 'mixed']) await sendAll(named(name), range(3));
  await named('paused').pause();
  const campaign = named('mixed').campaign('later');
  await campaign.add(range(4), (n) => ({ args: [n] }));
  await campaign.pause();
  const tasks = `for (const name of ['paused', 'unserved', 'mixed']) app.batches(name, LAZY, () => {});`;
  const burst = startBurst(tasks, ['--tasks', 'paused,mixed']);
  expect(await burst.left()).toEqual([
    { task: 'mixed', waiting: 4, delayed: 0, heldBy: 'campaignPause' },
    { task: 'paused', waiting: 3, delayed: 0, heldBy: 'pause' },
  ]);
  expect(burst.logged('batch')).toMatchObject([{ task: 'mixed', size: 3 }]);
  expect(await named('unserved').stats()).toMatchObject({ waiting: 3 });
});

test('it keeps to a rate, and leaves what waits for a quota or a long throttle', async () => {
  for (const name of ['rate', 'quota', 'shared', 'keys', 'throttled']) await sendAll(named(name), range(25));
  const burst = startBurst(`app.batches('rate', { ...LAZY, rateLimit: { requests: '10/s' } }, () => {});
    app.batches('quota', { ...LAZY, rateLimit: { requests: '20/d' } }, () => {});
    app.batches('shared', { ...LAZY, rateLimit: app.limit('provider', { requests: '10/d' }) }, () => {});
    app.batches('keys', { ...LAZY, groupBy: ({ args }) => Number(args[0] < 3), keyLimit: { requests: '10/d' } }, () => {});
    app.batches('throttled', LAZY, (_, batch) => batch.throttle(3600));`);
  expect(await burst.left()).toMatchObject([
    { task: 'keys', waiting: 12, heldBy: 'keyLimit' },
    { task: 'quota', waiting: 5, heldBy: 'rateLimit' },
    { task: 'shared', waiting: 15, heldBy: 'rateLimit' },
    { task: 'throttled', waiting: 25, heldBy: 'throttle' },
  ]);
  expect(burst.sizesOf('rate')).toEqual([10, 10, 5]);
});

test("Celery's messages that wait for room in a paused task do not hold it up", async () => {
  await named('echo').pause();
  await redis.client.lpush(`celery-${testPrefix()}`, numbered(30));
  const celery = { broker: redis.url, queues: [`celery-${testPrefix()}`] };
  const burst = startBurst(`app.batches('echo', { ...LAZY, maxWaiting: 10 }, () => {});`, [], { options: { celery } });
  expect(await burst.left()).toMatchObject([{ task: 'echo', waiting: 10, heldBy: 'pause' }]);
});

test('it recovers the batch of a burst that was killed', async () => {
  const result = await named().delay();
  const options = `{ acksLate: true }`;
  const killed = startBurst(`app.task('task', ${options}, untilOpened);`, ['--lease', '1']);
  await killed.until('held');
  killed.child.kill('SIGKILL');
  await expect.poll(async () => (await named().status()).workers).toEqual([]);
  expect(await startBurst(`app.task('task', ${options}, () => 'again');`, ['--lease', '4']).left()).toEqual([]);
  expect(await result.peek()).toMatchObject({ state: 'SUCCESS', value: 'again' });
});

test('it delivers and runs a callback that another process left unsent', async () => {
  const proxy = await ownProxy(redis.server);
  const caller = makeApp(proxy, { sendTimeout: 0.5 }).taskNamed('task');
  const held = proxy.holdBack('outbox-page');
  const sealing = caller.campaign('empty', { onEnd: { task: 'report' } }).seal();
  await held;
  proxy.refuse();
  await sealing;
  const burst = startBurst(`app.batches('task', LAZY, () => {}); app.batches('report', LAZY, () => {});`);
  await burst.left();
  expect(burst.sizesOf('report')).toEqual([1]);
});

test('it fires the tick of a saved schedule that came due while no worker ran', async () => {
  const app = makeApp(redis);
  await app.saveSchedule('often', { task: 'task', every: 1 });
  const [{ nextRun }] = await app.schedules();
  await expect.poll(() => Date.now()).toBeGreaterThan(nextRun.getTime());
  const burst = startBurst(`app.batches('task', LAZY, () => {});`);
  await burst.left();
  expect(burst.sizesOf('task')).not.toEqual([]);
});

test('SIGTERM lets the running batch finish, and the exit code says that the burst was cut short', async () => {
  await sendAll(named(), range(3));
  const burst = startBurst(`app.task('task', {}, untilOpened);`, ['--concurrency', '1']);
  await burst.until('held');
  burst.child.kill('SIGTERM');
  await burst.until('stopping');
  burst.open();
  expect(await burst.ended).toMatchObject({ code: 143 });
  expect(await named().stats()).toMatchObject({ waiting: 2, running: 0, dead: 0 });
});

test('it exits with 3 when Redis stays away', async () => {
  const server = await ownRedis();
  await makeApp(server).sendTask('task');
  const setting = { server, options: { sendTimeout: 0.5 } };
  const burst = startBurst(`app.task('task', {}, untilOpened);`, ['--shutdown-timeout', '0.2'], setting);
  await burst.until('held');
  await server.kill();
  expect(await burst.ended).toMatchObject({ code: 3, stderr: expect.stringMatching(/^sheaf: no Redis answers/) });
});

test('--burst and --watch are refused together', async () => {
  const cwd = project({ 'tasks.js': appModule('') });
  expect(await run(redis, ['-A', 'tasks.js', 'worker', '--burst', '--watch'], { cwd })).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('cannot be used with'),
  });
});
