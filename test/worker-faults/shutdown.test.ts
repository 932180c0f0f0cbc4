import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, test } from 'vitest';
import { gate, keysOf, range, sendAll, useRedis } from '../support/harness.js';
import { spawnWorker } from '../support/processes.js';
import { caller, EMPTY, echo, lost, makeProxy, outcomes, startWitness } from '../support/stage.js';

const redis = useRedis();

/** Sends `count` requests, and gives them with a worker whose handler has started on the first batch. */
async function running(server, count, options, handler, workerOptions) {
  const task = caller(redis);
  const group = await sendAll(task, range(count));
  const owner = await startWitness(server, options, handler, workerOptions);
  await expect.poll(() => owner.batches).toHaveLength(1);
  return { task, group, owner };
}

test('stop() lets the running batch finish, and the 4 buffered keep their place and their age', async () => {
  const busy = gate();
  const handler = async (requests) => {
    await busy.opened;
    // Long enough for a stop() that did not wait to be over.
    await sleep(500);
    echo(requests);
  };
  const { task, group, owner } = await running(redis, 14, { flushEvery: 10 }, handler, { shutdownTimeout: 30 });
  const before = await task.stats();
  const stopping = owner.worker.stop();
  await task.flush();
  busy.open();
  await stopping;
  expect(await outcomes(group)).toEqual([...range(10), ...Array(4).fill('PENDING')]);
  expect((await task.stats()).oldestWaiting).toBeGreaterThanOrEqual(before.oldestWaiting);
  expect(
    (await keysOf(redis, 'task')).filter((key) => /^(worker|take|open-takes|lost-takes|lease|idle)/.test(key)),
  ).toEqual([]);

  const next = await startWitness(redis, { flushEvery: 10 });
  await expect.poll(next.values).toEqual(range(4, 10));
});

test('a take that is in flight at stop() is handed back unrun', async () => {
  const proxy = await makeProxy(redis);
  const task = caller(redis);
  await sendAll(task, range(10));
  const holding = proxy.holdBack('take');
  const owner = await startWitness(proxy, { flushEvery: 10 });
  await (await holding).deliver();
  const stopping = owner.worker.stop();
  proxy.cut();
  await stopping;
  expect(owner.values()).toEqual([]);
  expect(await task.stats()).toMatchObject({ ...EMPTY, waiting: 10 });
});

describe('the shutdown deadline', () => {
  test('is announced by the signal, in time for the handler to release the rest', async () => {
    let reason: Error;
    const handler = async ([first, ...rest], { signal }) => {
      first.resolve(0);
      await once(signal, 'abort');
      reason = signal.reason;
      for (const request of rest) request.release();
    };
    const { task, group, owner } = await running(redis, 3, { flushEvery: 3 }, handler, { shutdownTimeout: 2 });
    await owner.worker.stop();
    expect(reason.message).toMatch(/shutting down/);
    expect(await outcomes(group)).toEqual([0, 'PENDING', 'PENDING']);
    expect(await task.stats()).toMatchObject({ ...EMPTY, waiting: 2 });
  });

  const stuckUntil = (busy) => async (requests) => {
    requests[0].resolve(0);
    await busy.opened;
    echo(requests);
  };

  test('fails what is open, with no other worker, and a handler that ends later corrects that', async () => {
    const busy = gate();
    const { task, group, owner } = await running(redis, 3, { flushEvery: 3 }, stuckUntil(busy));
    await owner.worker.stop();
    expect(await outcomes(group)).toEqual([0, ...lost(2)]);
    expect((await task.deadLetters.list()).items).toMatchObject([{ mayHaveRun: true }, { mayHaveRun: true }]);

    busy.open();
    await expect.poll(() => outcomes(group)).toEqual(range(3));
    expect(await task.stats()).toMatchObject(EMPTY);
  });

  test('hands what is open back, with acksLate', async () => {
    const { task, owner } = await running(redis, 3, { flushEvery: 3, acksLate: true }, stuckUntil(gate()));
    await owner.worker.stop();
    expect(await task.stats()).toMatchObject({ ...EMPTY, waiting: 2 });
  });
});

describe('with Redis away', () => {
  async function endBatchInOutage(workerOptions) {
    const proxy = await makeProxy(redis);
    const busy = gate();
    const handler = (requests) => busy.opened.then(() => echo(requests));
    const staged = await running(proxy, 3, { flushEvery: 3 }, handler, workerOptions);
    proxy.refuse();
    busy.open();
    return { ...staged, proxy };
  }

  test('stop() stores the outcomes if Redis is back before the deadline', async () => {
    const { proxy, group, owner } = await endBatchInOutage({ shutdownTimeout: 30 });
    const closing = owner.app.close();
    await expect.poll(() => owner.worker.isHealthy).toBe(false);
    proxy.restore();
    await closing;
    expect(await outcomes(group)).toEqual(range(3));
  });

  test('close() gives up, says so, and leaves the batch to be recovered', async () => {
    const { group, owner } = await endBatchInOutage({ lease: 0.5 });
    await owner.app.close();
    await expect.poll(() => owner.app.logged.join()).toMatch(/closed before Redis had the outcomes of 3 requests/);
    await startWitness(redis, { flushEvery: 3 });
    await expect.poll(() => outcomes(group)).toEqual(lost(3));
  });

  test.each(['refuse', 'silence'])('the process exits by itself after close(): %s', async (fault) => {
    const proxy = await makeProxy(redis);
    await caller(redis).delay(0);
    const setup = ({ app, tell, forever }) => app.task('task', {}, () => tell('started') && forever);
    const owner = spawnWorker(proxy, setup, { shutdownTimeout: 0.2 });
    await expect.poll(() => owner.told).toEqual(['started']);
    proxy[fault]();
    expect(await owner.close()).toBe(0);
  });
});
