import { ClosedError, ConnectError, SendError } from 'sheaf';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { range, sendAll, useRedis } from '../support/harness.js';
import { ownProxy, ownRedis } from '../support/servers.js';
import { appAt, failureOf, serveDoubles } from './support.js';

const redis = useRedis();
const QUICK = { sendTimeout: 1 };

/** A caller that is connected through a proxy. `stored()` runs what Redis has, and gives the values. */
async function caller(options = {}, server = redis.server) {
  const proxy = await ownProxy(server);
  const app = appAt(proxy.url, options);
  await app.connect();
  const stored = async () => {
    const { task, seen } = await serveDoubles(appAt(server.url));
    await expect.poll(() => task.stats()).toMatchObject({ waiting: 0, running: 0 });
    return seen.values();
  };
  return { proxy, app, task: app.taskNamed('task'), stored };
}

/** Takes Redis away, and waits until the app has noticed. */
async function takeAway(proxy, app) {
  proxy.refuse();
  await vi.waitFor(() => expect(app.connect()).rejects.toThrow(ConnectError), 20_000);
}

describe('a lost reply', () => {
  test('adds nothing, and its request is not called a duplicate of itself', async () => {
    const { proxy, task, stored } = await caller();
    const dropped = proxy.dropReply('enqueue-runs');
    const results = await Promise.all([task.delay(1), task.applyAsync([2], { id: 'two' })]);
    await dropped;
    expect(results.map((result) => result.duplicate)).toEqual([false, false]);
    expect(await stored()).toEqual([1, 2]);
  });

  test('in the middle of delayMany() keeps the count and the order', async () => {
    const { proxy, task, stored } = await caller();
    const dropped = proxy.dropReply(({ name, args }) => name === 'enqueue-runs' && args.join().includes('[1500]'));
    expect((await sendAll(task, range(2_500))).accepted).toBe(2_500);
    await dropped;
    expect(await stored()).toEqual(range(2_500));
  });

  test('whose call arrives after later ones adds nothing', async () => {
    const { proxy, task, stored } = await caller();
    const [holding, first] = [proxy.holdBack('enqueue'), task.delay(1)];
    const held = await holding;
    proxy.cut();
    await first;
    await task.delay(2);
    await held.deliver();
    expect(await stored()).toEqual([1, 2]);
  });

  test('and then a refusal is reported as maybe stored', async () => {
    const server = await ownRedis();
    const { proxy, task, stored } = await caller({}, server);
    const [holding, failing] = [proxy.holdBack('enqueue'), failureOf(task.delay(1))];
    const held = await holding;
    await server.client.config('SET', 'maxmemory', 1);
    proxy.cut();
    const error = await failing;
    expect(error).toMatchObject({ name: 'SendError', mayBeStored: true, message: expect.stringMatching(/is full/) });
    await server.client.config('SET', 'maxmemory', 0);
    await held.deliver();
    await error.resend();
    expect(await stored()).toEqual([1]);
  });
});

describe('with Redis away', () => {
  test('delay() rejects at sendTimeout as not stored, and the request never runs', async () => {
    const { proxy, app, task, stored } = await caller(QUICK);
    await takeAway(proxy, app);
    const startedAtMs = performance.now();
    const error = await failureOf(task.delay(1));
    expect(performance.now() - startedAtMs).toBeGreaterThan(900);
    expect(error).toBeInstanceOf(SendError);
    expect(error.mayBeStored).toBe(false);
    expect(error.message).toMatch(/^task "task": no Redis answers at 127.0.0.1:\d+.* was not stored\.$/);
    proxy.restore();
    await task.delay(2);
    expect(await stored()).toEqual([2]);
  });

  test('the error for a call that a replica refuses says why', async () => {
    const master = await ownRedis();
    const replica = await ownRedis(['--replicaof', '127.0.0.1', master.port]);
    const error = await failureOf(appAt(replica.url, QUICK).sendTask('task'));
    expect(error.message).toMatch(/is not ready \(READONLY/);
  });

  test('calls past the limit on memory are refused at once, and the others are stored when it is back', async () => {
    const { proxy, app, task } = await caller({ sendTimeout: 3_600 });
    await takeAway(proxy, app);
    const text = 'x'.repeat(1_000_000);
    const calls = range(70).map(() => task.delay(text));
    const outcomes = Promise.allSettled(calls);
    const error = await failureOf(calls.at(-1));
    expect(error).toMatchObject({ mayBeStored: false, message: expect.stringMatching(/too many calls are waiting/) });
    proxy.restore();
    expect((await outcomes).filter(({ status }) => status === 'fulfilled')).toHaveLength(64);
    expect((await task.stats()).waiting).toBe(64);
  });

  test('the limit on memory holds too while Redis is connected, but takes no writes', async () => {
    const server = await ownRedis(['--min-replicas-to-write', 1]);
    const task = appAt(server.url, { sendTimeout: 3_600 }).taskNamed('task');
    const text = 'x'.repeat(1_000_000);
    const errors = [];
    const call = (value) => task.delay(value).catch((error) => errors.push(error));
    for (const _ of range(65)) call(text);
    await expect.poll(() => call('') && String(errors)).toMatch(/too many calls are waiting/);
    await server.client.config('SET', 'min-replicas-to-write', 0);
  });

  test('close() returns while calls keep coming', async () => {
    const { proxy, app, task } = await caller(QUICK);
    await takeAway(proxy, app);
    const errors = [];
    const calling = setInterval(() => task.delay(1).catch((error) => errors.push(error)), 10);
    onTestFinished(() => clearInterval(calling));
    await expect.poll(() => errors.length).toBeGreaterThan(0);
    await app.close();
    expect(errors[0]).toBeInstanceOf(SendError);
    await expect(task.delay(1)).rejects.toThrow(ClosedError);
  });
});

describe('resend()', () => {
  test('adds nothing for requests that were stored, however often it is called', async () => {
    const { proxy, task, stored } = await caller(QUICK);
    void proxy.dropReply('enqueue', 'refuse');
    const errors = await Promise.all([1, 2].map((value) => failureOf(task.delay(value))));
    expect(errors[0]).toMatchObject({ mayBeStored: true, message: expect.stringMatching(/may have been stored/) });
    await expect(errors[0].resend()).rejects.toThrow(SendError);
    proxy.restore();
    await task.delay(3);
    await Promise.all([...errors, ...errors].map((error) => error.resend()));
    expect(await stored()).toEqual([1, 2, 3]);
    expect(await task.result(errors[1].ids[0]).get()).toBe(4);
  });

  test('stores a request that was not, and shuts out the call that is still on its way', async () => {
    const { proxy, task, stored } = await caller(QUICK);
    const [held, error] = await Promise.all([proxy.holdBack('enqueue'), failureOf(task.delay(1))]);
    expect(error.mayBeStored).toBe(true);
    proxy.cut();
    await Promise.all([error.resend(), error.resend()]);
    await held.deliver();
    expect(await stored()).toEqual([1]);
  });

  test('stores once when its own reply is lost, and the next try fails too', async () => {
    const { proxy, app, task, stored } = await caller(QUICK);
    await takeAway(proxy, app);
    const error = await failureOf(task.delay(1));
    proxy.restore();
    void proxy.dropReply('enqueue', 'refuse');
    expect(await failureOf(error.resend())).toMatchObject({ mayBeStored: true });
    expect(await failureOf(error.resend())).toMatchObject({ mayBeStored: true });
    proxy.restore();
    await error.resend();
    expect(await stored()).toEqual([1]);
  });

  test('refuses once Redis may have forgotten the call', async () => {
    const { proxy, task, stored } = await caller(QUICK);
    void proxy.dropReply('enqueue', 'refuse');
    const error = await failureOf(task.delay(1));
    proxy.restore();
    await redis.client.del(await redis.client.keys('*:receipt:*'));
    vi.setSystemTime(Date.now() + 3_600_000);
    await expect(error.resend().finally(vi.useRealTimers)).rejects.toThrow(/too late to resend/);
    expect(await stored()).toEqual([1]);
  });

  test('lets a failed delayMany() go on where it stopped', async () => {
    const { proxy, task, stored } = await caller(QUICK);
    const values = range(3_500);
    void proxy.dropReply(({ name, args }) => name === 'enqueue-runs' && args.join().includes('[1500]'), 'refuse');
    const error = await failureOf(sendAll(task, values));
    proxy.restore();
    await error.resend();
    await sendAll(task, values.slice(error.sent.accepted + error.ids.length));
    expect(await stored()).toEqual(values);
  });
});

test('a blocked event loop causes no time-out, and drops no connection', async () => {
  const server = await ownRedis();
  const { proxy, task } = await caller(QUICK, server);
  const links = async () => (await server.client.client('LIST')).match(/^id=\d+/gm);
  const before = await links();
  const [passing, sending] = [proxy.next('enqueue'), task.delay(1)];
  await passing;
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 6_000);
  await sending;
  expect(await links()).toEqual(before);
});
