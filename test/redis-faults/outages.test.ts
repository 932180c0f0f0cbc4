import { ConnectError } from 'sheaf';
import { describe, expect, test } from 'vitest';
import { gate, range, sendAll, testPrefix } from '../support/harness.js';
import { ownProxy, ownRedis } from '../support/servers.js';
import { appAt, runProgram, serveDoubles, startTraffic } from './support.js';

const AOF = ['--appendonly', 'yes'];

const listeners = (redis) => redis.client.pubsub('CHANNELS', `${testPrefix()}:{*`);
const subscriberIds = async (redis) => (await redis.client.client('LIST', 'TYPE', 'PUBSUB')).match(/^id=\d+/gm) ?? [];

/** A worker whose one batch is running, and a `get()` that waits for it. */
async function withBatchRunning(url) {
  const end = gate();
  const served = await serveDoubles(appAt(url), { before: () => end.opened, flushEvery: 3, flushInterval: 3_600 });
  const waiting = (await sendAll(served.task, [1, 2, 3])).get();
  await expect.poll(served.seen.values).toHaveLength(3);
  return { ...served, waiting, end };
}

describe('cut connections', () => {
  test('lose and double nothing under traffic', async () => {
    const proxy = await ownProxy(await ownRedis());
    const { task, seen } = await serveDoubles(appAt(proxy.url));
    const traffic = startTraffic(task);
    for (const _ of range(8)) {
      await traffic.flows();
      proxy.cut();
    }
    await traffic.finish(seen);
  });

  test('do not stop the flush timer', async () => {
    const proxy = await ownProxy(await ownRedis());
    const { task, seen } = await serveDoubles(appAt(proxy.url), { flushInterval: 1 });
    const group = await sendAll(task, [1, 2, 3]);
    proxy.cut();
    expect(await group.get()).toEqual([2, 4, 6]);
    expect(seen.batches).toMatchObject([{ values: [1, 2, 3], trigger: 'interval' }]);
  });

  test('are subscribed again', async () => {
    const redis = await ownRedis();
    const { waiting, end } = await withBatchRunning(redis.url);
    await expect.poll(() => listeners(redis)).toHaveLength(2);
    expect(await redis.client.client('KILL', 'TYPE', 'PUBSUB')).toBe(1);
    await expect.poll(() => listeners(redis)).toHaveLength(2);
    end.open();
    expect(await waiting).toEqual([2, 4, 6]);
  });
});

test("silent connections are replaced, the subscriber's too, and what waited on them goes on", async () => {
  const redis = await ownRedis();
  const proxy = await ownProxy(redis);
  const { task, waiting, end } = await withBatchRunning(proxy.url);
  await expect.poll(() => listeners(redis)).toHaveLength(2);
  const [oldSubscriber] = await subscriberIds(redis);
  proxy.silence();
  proxy.restore();
  end.open();
  const later = await sendAll(task, [4, 5, 6]);
  expect([await waiting, await later.get()].flat()).toEqual([2, 4, 6, 8, 10, 12]);
  await expect.poll(async () => (await subscriberIds(redis)).filter((id) => id !== oldSubscriber)).toHaveLength(1);
});

describe('a batch ends while Redis is down', () => {
  test.each([
    ['with persistence', AOF],
    ['without persistence', []],
  ])('its outcomes are written after a restart %s, and work goes on', async (_, args) => {
    const redis = await ownRedis(args);
    const { task, seen, worker, waiting, end } = await withBatchRunning(redis.url);
    await redis.kill();
    end.open();
    await expect.poll(() => worker.isHealthy).toBe(false);
    await redis.start();
    expect(await waiting).toEqual([2, 4, 6]);
    expect(await (await sendAll(task, [4, 5, 6])).get()).toEqual([8, 10, 12]);
    expect(seen.values()).toEqual(range(6, 1));
    await expect.poll(() => worker.isHealthy).toBe(true);
  });
});

test('restarts with persistence lose and double nothing under traffic', async () => {
  const redis = await ownRedis(AOF);
  const { task, seen } = await serveDoubles(appAt(redis.url));
  const traffic = startTraffic(task);
  for (const signal of ['SIGKILL', 'SIGTERM', 'SIGKILL']) {
    await traffic.flows();
    await redis.kill(signal);
    await redis.start();
  }
  await traffic.flows();
  await traffic.finish(seen);
});

test('a call waits while Redis loads its data', async () => {
  const redis = await ownRedis(['--key-load-delay', 5_000, '--loading-process-events-interval-bytes', 1_024]);
  const app = appAt(redis.url);
  await redis.client.mset(range(200).flatMap((index) => [index, crypto.getRandomValues(Buffer.alloc(200))]));
  await redis.client.save();
  await redis.kill();
  await Promise.all([redis.start(), app.sendTask('task')]);
  expect((await app.taskNamed('task').stats()).waiting).toBe(1);
});

test('after FLUSHALL a running batch still gets its results, and the task is served and listed again', async () => {
  const redis = await ownRedis();
  const { task, waiting, end } = await withBatchRunning(redis.url);
  await redis.client.flushall();
  end.open();
  expect(await waiting).toEqual([2, 4, 6]);
  expect(await (await sendAll(task, [4, 5, 6])).get()).toEqual([8, 10, 12]);
  await expect.poll(() => appAt(redis.url).taskNames()).toEqual(['task']);
});

test('SCRIPT FLUSH loses and doubles nothing under traffic', async () => {
  const redis = await ownRedis();
  const app = appAt(redis.url);
  const { task, seen } = await serveDoubles(app);
  const traffic = startTraffic(task);
  for (const _ of range(5)) {
    await traffic.flows();
    await redis.client.script('FLUSH');
  }
  await traffic.finish(seen);
  expect(app.logged).toEqual([]);
});

describe('with Redis down', () => {
  test('start() rejects at once, and works once Redis is there', async () => {
    const redis = await ownRedis();
    await redis.kill();
    const app = appAt(redis.url, { sendTimeout: 3_600 });
    const task = app.task('task', {}, () => 'done');
    const worker = app.worker();
    const message = `no Redis answers at 127.0.0.1:${redis.port}. Start one, or set SHEAF_BROKER_URL.`;
    await expect(worker.start()).rejects.toThrow(new ConnectError(message));
    await redis.start();
    const result = await task.delay();
    await worker.start();
    expect(await result.get()).toBe('done');
  });

  test('the time-out of get() says so', async () => {
    const redis = await ownRedis();
    const result = await appAt(redis.url).sendTask('task');
    await redis.kill();
    await expect(result.get({ timeout: 0.1 })).rejects.toThrow(/has not ended.*does not answer/);
  });

  test.each(['SIGKILL', 'SIGSTOP'])('by %s, close() returns and the process exits', async (signal) => {
    const redis = await ownRedis();
    const run = await runProgram(`
      const app = new App({ broker: '${redis.url}', sendTimeout: 1, logger: { warn() {}, error() {} } });
      const started = new EventTarget();
      const task = app.task('task', {}, () => {
        process.kill(${redis.child.pid}, '${signal}');
        started.dispatchEvent(new Event('start'));
      });
      const waiting = (await task.delay()).get().catch((error) => error.name);
      const running = new Promise((resolve) => started.addEventListener('start', resolve));
      await Promise.all([running, app.worker({ shutdownTimeout: 0.2 }).start().catch(() => {})]);
      const sending = task.delay().catch((error) => error.name);
      await app.close();
      console.log(await waiting, await sending);`);
    expect(run).toEqual({ exitCode: 0, output: 'ClosedError SendError' });
  });
});
