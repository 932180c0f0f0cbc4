import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { ONE_KEY, startTask, untilCalled, untilEmpty } from '../support/engine.js';
import { gate, makeApp, range, sendAll, startWorker, useRedis } from '../support/harness.js';
import { spawnWorker } from '../support/processes.js';
import { caller, EMPTY, echo, makeProxy } from '../support/stage.js';

const redis = useRedis();

describe('a healthy worker goes on with a keyed task, in order, while the worker that was partitioning its requests', () => {
  // The stalled worker's lease outlasts the test, so its end cannot be what frees the task.
  const STALLED = { lease: 600 };

  async function expectToGoOn() {
    const healthy = await startTask(redis, { flushEvery: 5, exclusive: true, ...ONE_KEY });
    await sendAll(caller(redis), range(5, 5));
    await expect.poll(healthy.values, { timeout: 10_000 }).toEqual(range(10));
    return healthy;
  }

  test('is blocked by the handler of another task', async () => {
    const setup = ({ app, tell, block }) => {
      let onPartition = () => {};
      app.task('blocker', {}, async () => {
        await new Promise((resolve) => {
          onPartition = resolve;
          tell('started');
        });
        tell('blocked');
        block(600_000);
      });
      const groupBy = () => {
        onPartition();
        return 'key';
      };
      app.batches('task', { flushEvery: 10, exclusive: true, groupBy }, () => {});
    };
    const stalled = spawnWorker(redis, setup, STALLED);
    await makeApp(redis).sendTask('blocker');
    await expect.poll(() => stalled.told).toEqual(['started']);
    await sendAll(caller(redis), range(5));
    await expect.poll(() => stalled.told).toEqual(['started', 'blocked']);
    await expectToGoOn();
  });

  test('is blocked by groupBy itself', async () => {
    await sendAll(caller(redis), range(5));
    const setup = ({ app, tell, block }) =>
      app.batches('task', { groupBy: () => tell('blocked') && block(600_000) }, () => {});
    const stalled = spawnWorker(redis, setup, STALLED);
    await expect.poll(() => stalled.told).toEqual(['blocked']);
    await expectToGoOn();
  });

  test('is frozen, and nothing runs twice when that one thaws', async () => {
    await sendAll(caller(redis), range(5));
    const setup = ({ app, tell }) => {
      const groupBy = ({ args }) => {
        if (args[0] === 0) tell('frozen') && process.kill(process.pid, 'SIGSTOP');
        return 'key';
      };
      app.batches('task', { flushEvery: 5, groupBy }, (all) => all.map(({ args }) => tell(args[0])));
    };
    const stalled = spawnWorker(redis, setup, STALLED);
    await expect.poll(() => stalled.told).toEqual(['frozen']);
    const { task, worker } = await expectToGoOn();
    await worker.stop();
    stalled.thaw();
    await (await sendAll(task, range(5, 10))).settled({ timeout: 20 });
    await stalled.close();
    expect(stalled.told).toEqual(['frozen', ...range(5, 10)]);
    expect(await task.stats()).toMatchObject(EMPTY);
  });
});

test('with acksLate, requests that two shutdowns cut off do not wait for such a request of another task', async () => {
  const never = gate().opened;
  async function startBoth(short) {
    const app = makeApp(redis);
    const started = [];
    const noting = (name, fn) => (value) => started.push(name) && fn(value);
    app.task(
      'long',
      { acksLate: true },
      noting('long', () => never),
    );
    app.task('short', { acksLate: true }, noting('short', short));
    return { started, worker: await startWorker(app, { concurrency: 8, shutdownTimeout: 0.1 }) };
  }
  const client = makeApp(redis);
  const short = client.taskNamed('short');
  await client.sendTask('long');
  const group = await sendAll(short, range(7));
  for (const _ of range(2)) {
    const { started, worker } = await startBoth(() => never);
    await expect.poll(() => started).toHaveLength(8);
    await worker.stop();
  }

  await short.pause();
  const { started } = await startBoth((value) => value);
  await expect.poll(() => started).toEqual(['long']);
  await short.resume();
  expect(await group.get({ timeout: 10 })).toEqual(range(7));
});

describe('parents that fill every slot and wait for their children finish', () => {
  test.each([
    ['get()', async (child, value) => (await child.delay(value)).get()],
    ['get() on a group', async (child, value) => (await (await sendAll(child, [value, 0])).get())[0]],
    ['settled()', async (child, value) => (await (await sendAll(child, [value])).settled())[0].value],
    ['get() on a delayed child', async (child, value) => (await child.applyAsync([value], { countdown: 0.05 })).get()],
    [
      'get() by id',
      async (child, value) => child.result((await child.applyAsync([value], { id: `c${value}` })).id).get(),
    ],
  ])('through %s', async (_, ask) => {
    const app = makeApp(redis);
    const child = app.task('child', {}, (value) => value * 2);
    const allStarted = gate();
    let started = 0;
    const parent = app.task('parent', {}, async (value) => {
      if (++started === 8) allStarted.open();
      await allStarted.opened;
      return ask(child, value);
    });
    const group = await sendAll(parent, range(20));
    await startWorker(app, { concurrency: 8 });
    expect(await group.get({ timeout: 10 })).toEqual(range(20).map((value) => value * 2));
  });

  test('when a batch calls a keyed batch task by name, which calls a third, on one slot', async () => {
    const app = makeApp(redis);
    const passTo = (name) => async (requests) => {
      const results = await Promise.all(requests.map(({ args }) => app.sendTask(name, args)));
      const values = await Promise.all(results.map((result) => result.get()));
      for (const [index, request] of requests.entries()) request.resolve(values[index]);
    };
    const parent = app.batches('parent', { flushEvery: 3 }, passTo('child'));
    app.batches('child', { flushEvery: 3, ...ONE_KEY }, passTo('grandchild'));
    app.batches('grandchild', { flushEvery: 3 }, echo);
    await startWorker(app, { concurrency: 1 });
    expect(await (await sendAll(parent, range(6))).get({ timeout: 10 })).toEqual(range(6));
  });

  test('when a task calls itself', async () => {
    const app = makeApp(redis);
    const factorial = app.task('factorial', {}, async (n) =>
      n < 2 ? 1 : n * (await (await factorial.delay(n - 1)).get()),
    );
    await startWorker(app, { concurrency: 2 });
    expect(await (await factorial.delay(5)).get({ timeout: 10 })).toBe(120);
  });

  test('and the worker keeps to its concurrency afterwards', async () => {
    const app = makeApp(redis);
    const child = app.task('child', {}, () => {});
    const parent = app.task('parent', {}, async () => (await child.delay()).get());
    let [running, mostRunning] = [0, 0];
    const probe = app.task('probe', {}, async () => {
      mostRunning = Math.max(mostRunning, ++running);
      await probe.stats();
      running--;
    });
    await startWorker(app, { concurrency: 2 });
    await (await sendAll(parent, range(6))).get({ timeout: 10 });
    await (await sendAll(probe, range(20))).get({ timeout: 10 });
    expect(mostRunning).toBeLessThanOrEqual(2);
  });
});

describe('handlers that do not return', () => {
  async function startHanging(server, count, options = {}) {
    const busy = gate();
    const staged = await startTask(server, { flushEvery: 3, ...options }, () => busy.opened, {
      concurrency: 2,
      lease: 0.5,
    });
    const ids = [];
    staged.worker.on('batchStart', ({ id }) => ids.push(id));
    await sendAll(staged.task, range(3 * count));
    await expect.poll(() => ids).toHaveLength(count);
    return { ...staged, ids, busy };
  }

  test.each([
    ['', {}],
    [', even past their timeLimit', { timeLimit: 0.1 }],
  ])('are named by the worker, its log and status() when they hold every slot%s', async (_, options) => {
    const { app, task, worker, ids, busy } = await startHanging(redis, 2, options);
    const stuckInStatus = async () => (await caller(redis).status()).workers[0].stuck;
    const batches = ids.map((id) => ({ task: 'task', id, size: 3, seconds: expect.toSatisfy((s) => s >= 0.5) }));
    await expect.poll(() => worker.stuck).toEqual(batches);
    await expect.poll(stuckInStatus).toEqual(batches);
    await expect.poll(() => app.logged.filter((line) => ids.every((id) => line.includes(id)))).not.toEqual([]);
    expect(worker.isHealthy).toBe(true);

    busy.open();
    await untilEmpty(task);
    await expect.poll(() => worker.stuck).toEqual([]);
    await expect.poll(stuckInStatus).toEqual([]);
  });

  test('are not called stuck while a slot is free', async () => {
    const proxy = await makeProxy(redis);
    const { app, task, worker } = await startHanging(proxy, 1);
    // A worker beats several times in each lease, so this is more than a lease.
    await untilCalled(proxy, 'heartbeat', 8);
    expect(worker.stuck).toEqual([]);
    expect((await task.status()).workers).toMatchObject([{ stuck: [] }]);
    expect(app.logged).toEqual([]);
  });
});

test('parents that fill every slot finish, though they wait for room under maxWaiting', async () => {
  const app = makeApp(redis);
  const child = app.batches('child', { flushEvery: 5, flushInterval: 0.01, maxWaiting: 5 }, () => {});
  const parent = app.task('parent', {}, async () => (await sendAll(child, range(20))).accepted);
  const parents = await sendAll(parent, range(2));
  await startWorker(app, { concurrency: 2 });
  expect(await parents.get()).toEqual([20, 20]);
});

test('a parent that holds all the memory for large batches lends it to its children', async () => {
  await sendAll(caller(redis), range(100_000));
  vi.stubEnv('NODE_OPTIONS', '--max-old-space-size=256');
  onTestFinished(() => vi.unstubAllEnvs());
  const worker = spawnWorker(redis, ({ app, tell }) => {
    const child = app.batches('child', { flushEvery: 100_000 }, () => {});
    app.batches('task', { flushEvery: 100_000 }, async (requests) => {
      const { ids } = await child.delayMany(requests, ({ args }) => ({ args }));
      await child.result(ids[0]).get();
      tell('done');
    });
  });
  await expect.poll(() => worker.told, { timeout: 50_000 }).toEqual(['done']);
  await worker.close();
});
