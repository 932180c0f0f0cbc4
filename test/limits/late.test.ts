// A limit counts a call when the handler starts, whatever holds that call up after its take.
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, onTestFinished, test } from 'vitest';
import { makeApp, range, recorder, sendAll, startWorker, useRedis } from '../support/harness.js';
import { caller, makeProxy } from '../support/stage.js';
import { busiest } from './support.js';

const redis = useRedis();

const standStill = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);

/** A way to Redis on which each reply takes `delayMs` longer. */
async function makeSlowWay(delayMs) {
  const way = { delayMs, url: '' };
  const listener = createServer({ noDelay: true }, (client) => {
    const server = connect({ port: redis.server.port, host: '127.0.0.1', noDelay: true });
    let passed = Promise.resolve();
    server.on('data', (bytes) => {
      passed = Promise.all([passed, way.delayMs && sleep(way.delayMs)]).then(() => client.write(bytes));
    });
    client.on('close', () => server.destroy()).pipe(server);
    for (const socket of [client, server]) socket.on('error', () => {});
  });
  await once(listener.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void listener.close());
  return Object.assign(way, { url: `redis://127.0.0.1:${listener.address().port}` });
}

describe.each(['its own', 'a shared'])('%s limit holds', (kind) => {
  function define(app, options, inner = undefined) {
    const rateLimit = kind === 'a shared' ? app.limit('provider', { requests: '1/s' }) : { requests: '1/s' };
    const seen = recorder(inner);
    app.batches('task', { flushEvery: 1, rateLimit, ...options }, seen.handler);
    return seen;
  }

  async function expectOneASecond(seen) {
    await (await sendAll(caller(redis), range(2))).get({ timeout: 30 });
    expect(seen.values().sort()).toEqual(range(2));
    expect(busiest(seen.batches)).toBe(1);
  }

  test('if a schema is slow, and the wait spends none of the time limit', async () => {
    let calls = 0;
    const validate = (value) => sleep(calls++ === 0 ? 1_200 : 0, { value });
    const app = makeApp(redis);
    const seen = define(app, { schema: [{ '~standard': { version: 1, vendor: 'test', validate } }], timeLimit: 1.8 });
    await startWorker(app);
    await expectOneASecond(seen);
  });

  test('if a listener blocks before the handler', async () => {
    const app = makeApp(redis);
    const seen = define(app, {});
    (await startWorker(app)).once('batchStart', () => standStill(400));
    await expectOneASecond(seen);
  });

  test.each([
    ['from the start', 150],
    ['for a while', 0],
  ])('if every reply is late %s, and then none is', async (_, firstDelayMs) => {
    const way = await makeSlowWay(firstDelayMs);
    const app = makeApp(way);
    const seen = define(app, {}, () => {
      way.delayMs = 0;
    });
    await startWorker(app);
    way.delayMs = 150;
    await expectOneASecond(seen);
  });
});

test('a take whose reply is read too late to be trusted is counted once', async () => {
  await caller(redis).delay('only');
  const proxy = await makeProxy(redis);
  const app = makeApp(proxy);
  const seen = recorder();
  const task = app.batches('task', { flushEvery: 1, rateLimit: { requests: '5/h' } }, seen.handler);
  void proxy.next('take').then(() => standStill(600));
  await startWorker(app);
  await expect.poll(seen.values).toEqual(['only']);
  expect((await task.status()).windows).toMatchObject([{ used: 1 }]);
});
