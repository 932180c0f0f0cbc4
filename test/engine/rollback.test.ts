import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, test } from 'vitest';
import { poll } from '../../dist/store/scripts.js';
import {
  BUFFERS,
  decline,
  drain,
  HOUR_MS,
  ONE_KEY,
  shiftClock,
  sorted,
  startTask,
  untilEmpty,
} from '../support/engine.js';
import { gate, keysOf, makeApp, range, recorder, sendAll, startWorker } from '../support/harness.js';
import { runScript } from '../support/scripts.js';
import { ownSentinel } from '../support/sentinel.js';
import { ownProxy, ownRedis } from '../support/servers.js';
import { caller, EMPTY, echo, outcomes } from '../support/stage.js';

// Of 23 requests, these options run 20, and leave 3 until they are flushed.
const BY_FIVES = { flushEvery: 5, flushInterval: 3_600 };

/** Kills Redis and starts it again, which takes it back to its last snapshot. */
async function crash(redis) {
  // A worker that missed the reply to a settlement would store it again, and its requests would not be lost.
  await redis.client.ping();
  await redis.kill();
  await redis.start();
}

const lossLines = ({ app }) => app.logged.filter((line) => line.includes('Redis lost writes'));

/** Takes a snapshot in which the task is paused with 23 requests, and then lets 20 of them run. */
async function runPastSnapshot(task, snapshot, optionsOf = () => ({})) {
  await task.pause();
  await task.delayMany(range(23), (value) => ({ args: [value], ...optionsOf(value) }));
  await snapshot();
  await task.resume();
  await expect.poll(() => task.stats()).toMatchObject({ ...EMPTY, waiting: 3 });
}

async function runTheRest(task) {
  await task.resume();
  await drain(task);
}

/** Checks that the dead letters are those of these values, and that each says that it may have run. */
async function expectLost(task, values) {
  const { items } = await task.deadLetters.list();
  expect(sorted(items.map(({ args }) => args[0]))).toEqual(values);
  expect(items).toMatchObject(values.map(() => ({ mayHaveRun: true, error: { name: 'WorkerLostError' } })));
}

describe('after Redis restarts from a snapshot', () => {
  test.each([
    ['requests without keys', {}, () => ({})],
    ['requests under a key', ONE_KEY, () => ({})],
    ['delayed requests', {}, () => ({ countdown: 0.05 })],
    ['delayed requests under a key', ONE_KEY, () => ({ countdown: 0.05 })],
    ['requests with their own ids', {}, (value) => ({ id: `row-${value}` })],
    ['requests with ignoreResult', { ignoreResult: true }, () => ({})],
  ])('%s that had run become dead letters, the rest run, and one error says so', async (_, options, optionsOf) => {
    const redis = await ownRedis();
    const errors = [];
    const logger = { warn() {}, error: (line) => errors.push(line) };
    const { task, values } = await startTask(redis, { ...BY_FIVES, ...options }, echo, { app: { logger } });
    await runPastSnapshot(task, () => redis.client.save(), optionsOf);
    await crash(redis);
    await runTheRest(task);
    expect(sorted(values())).toEqual(range(23));
    await expectLost(task, range(20));
    expect(errors.filter((line) => line.includes('Redis lost writes'))).toHaveLength(1);
  });

  test.each([
    ['in a stream', () => ({})],
    ['delayed', () => ({ countdown: 0.05 })],
  ])('revoke() gives false for a request that had run, and true for one that had not: %s', async (_, optionsOf) => {
    const redis = await ownRedis();
    const { task, values } = await startTask(redis, BY_FIVES);
    await runPastSnapshot(
      task,
      () => redis.client.save(),
      (value) => ({ id: `row-${value}`, ...optionsOf() }),
    );
    await crash(redis);
    const revoke = (value) => task.result(`row-${value}`).revoke();
    expect(await Promise.all([revoke(3), revoke(21)])).toEqual([false, true]);
    await runTheRest(task);
    expect(sorted(values())).toEqual([...range(21), 22]);
    await expectLost(task, range(20));
  });

  test.each([
    ['a purge', {}, (task) => task.purge()],
    ['a purge under a key', ONE_KEY, (task) => task.purge()],
    ['a cancel', {}, (task) => task.campaign('spring').cancel()],
  ])('%s revokes only the requests that had not run', async (_, options, end) => {
    const redis = await ownRedis();
    const { task, values } = await startTask(redis, { ...BY_FIVES, ...options });
    const spring = task.campaign('spring');
    await task.pause();
    await spring.add(range(23), (value) => ({ args: [value] }));
    await redis.client.save();
    await task.resume();
    await expect.poll(() => task.stats()).toMatchObject({ ...EMPTY, waiting: 3 });
    await crash(redis);
    await end(task);
    expect(await spring.progress()).toMatchObject({ pending: 0, failed: 20, revoked: 3 });
    expect(values()).toHaveLength(20);
    await expectLost(task, range(20));
  });

  test('a running request that Redis lost still replaces the earlier one with its collapse key', async () => {
    const redis = await ownRedis();
    const held = gate();
    const { task, values } = await startTask(redis, { flushEvery: 1 }, async ([request]) => {
      await held.opened;
      if (request.retries === 0) request.retry({ countdown: 0 });
    });
    const earlier = await task.applyAsync(['earlier'], { collapseKey: 'page', countdown: 3_600 });
    await redis.client.save();
    const later = await task.applyAsync(['later'], { collapseKey: 'page', countdown: 0.01 });
    await expect.poll(values).toEqual(['later']);
    await crash(redis);
    held.open();
    await expect.poll(() => later.state()).toMatch(/SUCCESS|REVOKED/);
    expect(await later.state()).toBe('SUCCESS');
    expect(await earlier.peek()).toMatchObject({ state: 'REVOKED', error: { name: 'SupersededError' } });
  });

  test.each([
    ['failed', (request) => request.reject(new RangeError())],
    ['was lost', () => new Promise(() => {})],
  ])('a running request that Redis lost is not mistaken for an earlier one with its id, which %s', async (_, end) => {
    const redis = await ownRedis();
    const old = await startTask(redis, { flushEvery: 1 }, ([request]) => end(request), { shutdownTimeout: 0.1 });
    await old.task.applyAsync(['earlier'], { id: 'mine' });
    await expect.poll(old.values).toEqual(['earlier']);
    await old.worker.stop();
    await shiftClock(redis, 25 * HOUR_MS);
    const held = gate();
    const { task, values } = await startTask(redis, { flushEvery: 1 }, async ([request]) => {
      await held.opened;
      request.retry({ countdown: 3_600 });
    });
    await redis.client.save();
    const later = await task.applyAsync(['later'], { id: 'mine', collapseKey: 'page' });
    await expect.poll(values).toEqual(['later']);
    await crash(redis);
    held.open();
    await expect.poll(() => later.peek()).toMatchObject({ state: 'RETRY', stage: 'delayed' });
    expect(await task.deadLetters.retry('all', { includeMayHaveRun: true })).toEqual({ retried: 0, skipped: 1 });
  });

  test('requests that were already filed under several keys do not run twice', async () => {
    const redis = await ownRedis();
    const { task, values } = await startTask(redis, { ...BY_FIVES, groupBy: ({ args }) => args[0] % 3 });
    await sendAll(task, range(12));
    await expect.poll(() => task.status()).toMatchObject({ keys: 3 });
    await redis.client.save();
    // This fills the second key only, so the workers have not taken the requests in the order of their sending.
    await (await task.delay(13)).get();
    await crash(redis);
    await drain(task);
    expect(sorted(values())).toEqual([...range(12), 13]);
    await expectLost(task, [1, 4, 7, 10]);
  });

  test('a plain task does not run twice, though the snapshot is older than its worker', async () => {
    const redis = await ownRedis();
    const app = makeApp(redis);
    const ran = [];
    const task = app.task('task', {}, (value) => void ran.push(value));
    const group = await sendAll(task, range(10));
    await redis.client.save();
    await startWorker(app, { lease: 2 });
    await group.get();
    await crash(redis);
    await untilEmpty(task);
    expect(sorted(ran)).toEqual(range(10));
    await expectLost(task, range(10));
  });

  describe.each(BUFFERS)('%s', (_, buffer) => {
    test.each([
      ['the first attempt', 0],
      ['the retry', 1],
    ])('no attempt runs twice when the snapshot holds %s', async (_, savedAttempt) => {
      const redis = await ownRedis();
      const attempts = [];
      const { task } = await startTask(redis, { flushEvery: 1, ...buffer }, async ([request]) => {
        attempts.push(request.retries);
        if (attempts.length <= 2) await task.pause();
        if (request.retries === 0) request.retry({ countdown: 0.01 });
      });
      await task.pause();
      await task.delay(1);
      for (const attempt of [0, 1]) {
        if (attempt === savedAttempt) await redis.client.save();
        await task.resume();
        await expect.poll(() => task.stats()).toMatchObject({ paused: true, running: 0 });
      }
      await crash(redis);
      await runTheRest(task);
      expect(attempts).toEqual([0, 1]);
      await expectLost(task, [1]);
    });

    test('requests that are sent afterwards are not mistaken for lost ones that had run', async () => {
      const redis = await ownRedis();
      const staged = await startTask(redis, { ...BY_FIVES, ...buffer }, echo);
      await (await sendAll(staged.task, range(5))).get();
      await redis.client.save();
      await (await sendAll(staged.task, range(10, 5))).get();
      await crash(redis);
      const group = await sendAll(caller(redis), range(10, 15));
      expect(await group.get({ timeout: 20 })).toEqual(range(10, 15));
      expect(sorted(staged.values())).toEqual(range(25));
      expect(await staged.task.stats()).toMatchObject(EMPTY);
      expect(lossLines(staged)).toHaveLength(1);
    });

    test.each([
      ['before', true],
      ['after', false],
    ])('a running batch that was taken %s the snapshot runs once, and its outcomes count', async (_, isInSnapshot) => {
      const redis = await ownRedis();
      const task = caller(redis);
      const group = await sendAll(task, range(5));
      await redis.client.save();
      const busy = gate();
      const { values } = await startTask(redis, { ...BY_FIVES, ...buffer }, async (requests) => {
        if (requests[0].args[0] === 0) await busy.opened;
        echo(requests);
      });
      await expect.poll(values).toEqual(range(5));
      if (isInSnapshot) await redis.client.save();
      await crash(redis);
      await (await sendAll(task, range(5, 5))).get({ timeout: 20 });
      busy.open();
      await expect.poll(() => outcomes(group)).toEqual(range(5));
      expect(sorted(values())).toEqual(range(10));
      await expect.poll(() => task.stats()).toMatchObject(EMPTY);
    });
  });

  test('a batch that the snapshot shows as running, and that has ended since, does not run again', async () => {
    const redis = await ownRedis();
    const { task, values } = await startTask(redis, BY_FIVES, () => redis.client.save());
    await (await sendAll(task, range(5))).get();
    await crash(redis);
    await untilEmpty(task);
    expect(values()).toEqual(range(5));
    await expectLost(task, range(5));
  });

  test('a replayed request does not run twice, and a replay skips its new letter', async () => {
    const redis = await ownRedis();
    let handler = decline;
    const { task, values } = await startTask(redis, { flushEvery: 1 }, (requests) => handler(requests));
    await (await sendAll(task, [1])).settled();
    handler = echo;
    await task.pause();
    await task.deadLetters.retry('all');
    await redis.client.save();
    await runTheRest(task);
    await crash(redis);
    await runTheRest(task);
    expect(values()).toEqual([1, 1]);
    expect(await task.deadLetters.retry('all')).toEqual({ retried: 0, skipped: 1 });
  });

  test('nothing runs twice on three workers, and each that had run a batch says so once', async () => {
    const redis = await ownRedis();
    const allBusy = gate();
    let started = 0;
    const handler = () => (++started >= 3 ? allBusy.open() : allBusy.opened);
    const workers = await Promise.all(range(3).map(() => startTask(redis, BY_FIVES, handler, { concurrency: 1 })));
    const task = caller(redis);
    await runPastSnapshot(task, () => redis.client.save());
    await crash(redis);
    await runTheRest(task);
    expect(sorted(workers.flatMap(({ values }) => values()))).toEqual(range(23));
    await expectLost(task, range(20));
    await expect.poll(() => workers.map((worker) => lossLines(worker).length)).toEqual([1, 1, 1]);
  });

  test.each(BUFFERS)('a new worker that arrives first waits to hear what the old one ran, %s', async (_, buffer) => {
    const redis = await ownRedis();
    const [oldRoute, newRoute] = [await ownProxy(redis), await ownProxy(redis)];
    const old = await startTask(oldRoute, { ...BY_FIVES, ...buffer }, echo, { lease: 8 });
    const task = caller(redis);
    await runPastSnapshot(task, () => redis.client.save());
    // An outcome whose reply is still on its way would be stored again.
    await old.task.stats();
    oldRoute.refuse();
    await crash(redis);
    await task.resume();
    const firstTake = newRoute.next('take');
    const fresh = await startTask(newRoute, { ...BY_FIVES, ...buffer }, echo, { lease: 8 });
    await firstTake;
    oldRoute.restore();
    await drain(task);
    expect(sorted([...old.values(), ...fresh.values()])).toEqual(range(23));
    await expectLost(task, range(20));
    expect(lossLines(fresh)).toEqual([]);
  });

  test('a second restart from the same snapshot runs nothing twice either', async () => {
    const redis = await ownRedis();
    const staged = await startTask(redis, BY_FIVES);
    await runPastSnapshot(staged.task, () => redis.client.save());
    for (const _ of range(2)) {
      await crash(redis);
      await runTheRest(staged.task);
    }
    expect(sorted(staged.values())).toEqual(range(23));
    await expectLost(staged.task, range(23));
    expect(lossLines(staged)).toHaveLength(2);
  });

  test('a schedule goes on, and repeats no tick', async () => {
    const redis = await ownRedis();
    const app = makeApp(redis);
    const ticks = [];
    app.batches('task', { flushEvery: 1 }, ([{ headers }]) => void ticks.push(headers.scheduledAt.getTime()));
    app.schedule('often', { task: 'task', every: 0.1 });
    await startWorker(app, { lease: 2 });
    const untilMoreTicks = () => {
      const sinceMs = Date.now();
      return expect.poll(() => ticks.filter((atMs) => atMs > sinceMs).length).toBeGreaterThanOrEqual(3);
    };
    await untilMoreTicks();
    await redis.client.save();
    await untilMoreTicks();
    await crash(redis);
    await untilMoreTicks();
    expect(ticks).toEqual([...new Set(ticks)]);
  });

  test('a task with acksLate runs its requests again, and has no dead letter', async () => {
    const redis = await ownRedis();
    const staged = await startTask(redis, { ...BY_FIVES, acksLate: true });
    await runPastSnapshot(staged.task, () => redis.client.save());
    await crash(redis);
    await runTheRest(staged.task);
    expect(sorted(staged.values())).toEqual(sorted([...range(20), ...range(23)]));
    expect(await staged.task.stats()).toMatchObject(EMPTY);
    expect(lossLines(staged)).toHaveLength(1);
  });

  test('a worker logs one line for each task that lost writes, and none for the others', async () => {
    const redis = await ownRedis();
    const app = makeApp(redis);
    const tasks = ['mail', 'bill', 'idle'].map((name) => app.batches(name, BY_FIVES, echo));
    await startWorker(app, { lease: 2 });
    for (const task of tasks) await task.delay(1);
    await drain(tasks[2]);
    await redis.client.save();
    for (const task of tasks.slice(0, 2)) await drain(task);
    await crash(redis);
    for (const task of tasks) await task.delay(2);
    for (const task of tasks) await drain(task);
    const named = lossLines({ app }).map((line) => /"(mail|bill|idle)"/.exec(line)?.[1]);
    expect(named.sort()).toEqual(['bill', 'mail']);
  });
});

test('after a failover to a replica that lags, nothing runs twice', async () => {
  const { broker, master, masterPort } = await ownSentinel(1);
  const staged = await startTask(master, BY_FIVES, echo, { app: { broker, sendTimeout: 40 } });
  await runPastSnapshot(staged.task, async () => {
    // WAIT covers all that came before this connection's own last write.
    await master.client.set('mark', '');
    await master.client.wait(1, 0);
    await master.client.acl('SETUSER', 'default', '-psync', '-sync');
    await master.client.client('KILL', 'TYPE', 'replica');
  });
  await master.kill();
  await expect.poll(masterPort).not.toBe(master.port);
  await runTheRest(staged.task);
  expect(sorted(staged.values())).toEqual(range(23));
  await expectLost(staged.task, range(20));
  expect(lossLines(staged)).toHaveLength(1);
});

test.each([
  ['its append-only file', ['--appendonly', 'yes', '--appendfsync', 'always'], () => {}],
  ['a snapshot of its last moment', [], (redis) => redis.client.save()],
])('a restart from %s loses nothing, and makes no dead letter and no line about lost writes', async (_, args, save) => {
  const redis = await ownRedis(args);
  const app = makeApp(redis);
  const busy = gate();
  const stages = BUFFERS.map(([, buffer], index) => {
    const seen = recorder(([first]) => first.args[0] === 15 && busy.opened);
    return { seen, task: app.batches(`task${index}`, { ...BY_FIVES, ...buffer }, seen.handler) };
  });
  await startWorker(app, { lease: 2 });
  for (const { task, seen } of stages) {
    await sendAll(task, range(23));
    await expect.poll(seen.values).toHaveLength(20);
    await expect.poll(() => task.stats()).toMatchObject({ waiting: 3, running: 5 });
  }
  await save(redis);
  await crash(redis);
  busy.open();
  for (const { task, seen } of stages) {
    await drain(task);
    expect(sorted(seen.values())).toEqual(range(23));
    expect(await task.stats()).toMatchObject(EMPTY);
  }
  expect(lossLines({ app })).toEqual([]);
});

describe('what a worker ran before Redis went back does not run again', () => {
  async function runAndCrash(redis, options = {}) {
    const route = await ownProxy(redis);
    const old = await startTask(route, BY_FIVES, echo, options);
    await runPastSnapshot(old.task, () => redis.client.save());
    route.refuse();
    await crash(redis);
    return { old, route };
  }

  test('when that worker is stopping as Redis comes back', async () => {
    const redis = await ownRedis();
    const { old, route } = await runAndCrash(redis);
    const stopped = old.worker.stop();
    await expect.poll(() => old.worker.isHealthy).toBe(false);
    route.restore();
    await stopped;
    const fresh = await startTask(redis, BY_FIVES, echo);
    await runTheRest(fresh.task);
    expect(sorted(fresh.values())).toEqual(range(3, 20));
    expect(lossLines(old)).toHaveLength(1);
  });

  test('when the next worker has acksLate', async () => {
    const redis = await ownRedis();
    const { old, route } = await runAndCrash(redis);
    route.restore();
    await expect.poll(() => lossLines(old)).toHaveLength(1);
    await old.worker.stop();
    const fresh = await startTask(redis, { ...BY_FIVES, acksLate: true }, echo);
    await runTheRest(fresh.task);
    expect(sorted(fresh.values())).toEqual(range(3, 20));
    await expectLost(fresh.task, range(20));
  });
});

describe('a batch that runs while Redis goes back', () => {
  test.each([
    ['a retry', (request) => request.retry({ countdown: 0 })],
    ['a replay', (request) => request.reject(new Error('no'))],
  ])('has its outcome stored, though Redis has forgotten that it is %s', async (kind, fail) => {
    const redis = await ownRedis();
    const held = gate();
    const staged = await startTask(redis, { flushEvery: 1 }, ([request]) =>
      staged.batches.length === 1 ? fail(request) : held.opened.then(() => request.resolve('done')),
    );
    const { task } = staged;
    await task.pause();
    const result = await task.delay(1);
    if (kind === 'a retry') await redis.client.save();
    await task.resume();
    if (kind === 'a replay') {
      await expect(result.get()).rejects.toThrow('no');
      await redis.client.save();
      await task.deadLetters.retry('all');
    }
    await expect.poll(staged.sizes).toEqual([1, 1]);
    await crash(redis);
    held.open();
    await expect.poll(() => result.peek()).toEqual({ state: 'SUCCESS', value: 'done' });
    expect(await task.stats()).toMatchObject(EMPTY);
  });

  test.each([
    ['at most once', {}],
    ['with acksLate', { acksLate: true }],
  ])('has its outcomes stored, though Redis shows its requests in an earlier batch, %s', async (_, options) => {
    const redis = await ownRedis();
    const [first, second] = [gate(), gate()];
    const { task, sizes } = await startTask(redis, { ...options, flushEvery: 2 }, async (requests) => {
      await (requests[0].retries === 0 ? first : second).opened;
      if (requests[0].retries > 0) return echo(requests);
      for (const request of requests) request.retry({ countdown: 0 });
    });
    const group = await sendAll(task, range(2));
    await expect.poll(sizes).toEqual([2]);
    await redis.client.save();
    first.open();
    await expect.poll(sizes).toEqual([2, 2]);
    await crash(redis);
    second.open();
    expect(await group.get()).toEqual(range(2));
    expect(await task.stats()).toMatchObject(EMPTY);
    expect(sizes()).toEqual([2, 2]);
  });

  test('has its outcome stored, though Redis shows its request being partitioned', async () => {
    const redis = await ownRedis();
    const held = gate();
    const groupBy = () => {
      void redis.client.save();
      return 'key';
    };
    const { task, sizes } = await startTask(redis, { flushEvery: 1, groupBy }, (requests) =>
      held.opened.then(() => echo(requests)),
    );
    const result = await task.delay(1);
    await expect.poll(sizes).toEqual([1]);
    await crash(redis);
    held.open();
    expect(await result.get()).toBe(1);
    expect(await task.stats()).toMatchObject(EMPTY);
  });

  test.each(['waiting', 'running'])(
    'is not retried after a revoke, though Redis shows it %s before a retry',
    async (stage) => {
      const redis = await ownRedis();
      const [first, second] = [gate(), gate()];
      const { task, sizes } = await startTask(redis, { flushEvery: 1 }, async ([request]) => {
        await (request.retries === 0 ? first : second).opened;
        if (request.retries < 2) request.retry({ countdown: 0 });
      });
      await task.pause();
      const result = await task.delay(1);
      if (stage === 'waiting') await redis.client.save();
      await task.resume();
      await expect.poll(sizes).toEqual([1]);
      if (stage === 'running') await redis.client.save();
      first.open();
      await expect.poll(sizes).toEqual([1, 1]);
      await crash(redis);
      expect(await result.revoke()).toBe(false);
      await task.resume();
      second.open();
      await expect(result.get()).rejects.toMatchObject({ name: 'RevokedError' });
      expect(sizes()).toEqual([1, 1]);
    },
  );

  test('does not free requests that another worker started before its own was heard', async () => {
    const redis = await ownRedis();
    const route = await ownProxy(redis);
    const group = await sendAll(caller(redis), range(2));
    await redis.client.save();
    const [first, second] = [gate(), gate()];
    const late = await startTask(route, { flushEvery: 2 }, async (requests) => {
      await first.opened;
      if (late.batches.length === 1) for (const request of requests) request.release();
    });
    await expect.poll(late.sizes).toEqual([2]);
    route.refuse();
    await crash(redis);
    const other = await startTask(redis, { flushEvery: 2 }, (requests) => second.opened.then(() => echo(requests)));
    await expect.poll(other.sizes).toEqual([2]);
    route.restore();
    await expect.poll(() => lossLines(late)).toHaveLength(1);
    await Promise.all([once(late.worker, 'batchEnd'), first.open()]);
    second.open();
    expect(await group.get()).toEqual(range(2));
    expect([late.sizes(), other.sizes()]).toEqual([[2], [2]]);
  });

  test('keeps its exclusive lock, and holds up no other key', async () => {
    const redis = await ownRedis();
    const held = gate();
    const options = { flushEvery: 1, exclusive: true, groupBy: ({ args }) => args[0][0] };
    const { task, values } = await startTask(redis, options, ([{ args }]) => args[0] === 'a1' && held.opened);
    await redis.client.save();
    await task.delay('a1');
    await expect.poll(values).toEqual(['a1']);
    await crash(redis);
    const { results } = await sendAll(task, ['a2', 'b1']);
    await results[1].get();
    expect(values()).toEqual(['a1', 'b1']);
    held.open();
    await results[0].get();
    await untilEmpty(task);
  });
});

/** Starts a worker, and a patient caller behind a proxy, and takes a snapshot in which Redis knows both. */
async function snapshotWithCaller(options) {
  const redis = await ownRedis();
  const proxy = await ownProxy(redis);
  const worker = await startTask(redis, options);
  const task = makeApp(proxy, { sendTimeout: 60 }).taskNamed('task');
  await task.applyAsync(['tomorrow'], { countdown: 86_400 });
  await redis.client.save();
  return { redis, proxy, worker, task };
}

test.each(['waiting', 'running'])(
  'a retry that another worker ran does not run again when it is sent again, with the first try %s in the snapshot',
  async (stage) => {
    const redis = await ownRedis();
    const held = gate();
    const retryOnce = async ([request]) => {
      await held.opened;
      if (request.retries === 0) request.retry({ countdown: 0.2 });
    };
    const routes = [await ownProxy(redis), await ownProxy(redis)];
    const workers = await Promise.all(routes.map((route) => startTask(route, { flushEvery: 1 }, retryOnce)));
    const runs = () => workers.map(({ batches }) => batches.length);
    const task = caller(redis);
    await task.pause();
    const result = await task.delay(1);
    if (stage === 'waiting') await redis.client.save();
    await task.resume();
    await expect.poll(runs).toContain(1);
    if (stage === 'running') await redis.client.save();
    const route = routes[runs().indexOf(1)];
    await Promise.all([route.dropReply('settle', 'refuse'), held.open()]);
    await result.get();
    await crash(redis);
    route.restore();
    await task.resume();
    await expect.poll(() => task.stats()).toMatchObject({ ...EMPTY, dead: 1 });
    await expectLost(task, [1]);
    expect(runs()).toEqual([1, 1]);
  },
);

test('a delayed call that Redis lost after a worker ran it does not run again, and what had not run does', async () => {
  const { redis, proxy, worker, task } = await snapshotWithCaller({ flushEvery: 1 });
  const dropped = proxy.dropReply('enqueue-runs', 'refuse');
  const sending = task.delayMany([2, 5], (countdown) => ({ args: [countdown], countdown }));
  await dropped;
  await expect.poll(() => worker.task.stats()).toMatchObject({ delayed: 2, waiting: 0, running: 0 });
  await crash(redis);
  proxy.restore();
  const group = await sending;
  // Any worker's housekeeping may come before the new copies are due.
  const sweep = () => runScript(redis, poll, { worker: 'another', lastNumber: 0, seenSerial: 0, held: [] });
  await expect.poll(() => sweep().then(() => group.progress())).toMatchObject({ pending: 0 });
  expect(worker.values()).toEqual([2, 5]);
  expect(await outcomes(group)).toEqual(['WorkerLostError', undefined]);
});

test('a call that Redis lost after a worker ran it does not run again, though its caller is the last to come back', async () => {
  const { redis, proxy, worker, task } = await snapshotWithCaller({ flushEvery: 1 });
  const dropped = proxy.dropReply('enqueue', 'refuse');
  const sending = task.delay('lost');
  await dropped;
  await expect.poll(() => worker.task.stats()).toMatchObject({ waiting: 0, running: 0 });
  await crash(redis);
  await (await worker.task.delay('meanwhile')).get();
  await runScript(redis, poll, { worker: 'another', lastNumber: 0, seenSerial: 0, held: [] });
  expect(await keysOf(redis, 'task')).not.toContain('reports');
  proxy.restore();
  await expect((await sending).get()).rejects.toMatchObject({ name: 'WorkerLostError' });
  await (await task.delay('later')).get();
  expect(worker.values()).toEqual(['lost', 'meanwhile', 'later']);
});

test('a call that Redis lost after a worker ran it does not run again, though its resend is slow to arrive', async () => {
  const { redis, proxy, worker, task } = await snapshotWithCaller({ flushEvery: 5, flushInterval: 0.05 });
  const dropped = proxy.dropReply('enqueue', 'refuse');
  const sending = sendAll(task, range(5));
  await dropped;
  await expect.poll(() => worker.task.stats()).toMatchObject({ waiting: 0, running: 0 });
  await redis.kill();
  await redis.start();
  const holding = proxy.holdBack('enqueue');
  proxy.restore();
  const resend = await holding;
  await sleep(1_500);
  await resend.deliver();
  proxy.cut();
  await (await sending).settled();
  expect(worker.values()).toEqual(range(5));
});

test('a worker that has yet to report is not told that the requests which Redis lost have ended', async () => {
  const redis = await ownRedis();
  await caller(redis).delay();
  const ask = (seenSerial) => runScript(redis, poll, { worker: 'another', lastNumber: 0, seenSerial, held: [] });
  expect((await ask(0)).endedBeforeMs).toBeGreaterThan(0);
  const lostSerial = (Date.now() + 60_000) * 1_000;
  expect((await ask(lostSerial)).endedBeforeMs).toBe(0);
});
