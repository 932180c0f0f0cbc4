import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, test } from 'vitest';
import { gate, range, sendAll, useRedis } from '../support/harness.js';
import { spawnWorker } from '../support/processes.js';
import { caller, EMPTY, echo, keyNamed, lost, makeProxy, outcomes, startWitness } from '../support/stage.js';

const redis = useRedis();

describe('a busy worker keeps its batch', () => {
  test('while its handler blocks the event loop for two leases', async () => {
    const group = await sendAll(caller(redis), range(10));
    const setup = ({ app, tell, cue, block }) =>
      app.batches('task', { flushEvery: 10 }, async () => {
        tell('started');
        await cue();
        block(4_000);
      });
    const owner = spawnWorker(redis, setup, { lease: 2 });
    await expect.poll(() => owner.told).toEqual(['started']);
    const other = await startWitness(redis, { flushEvery: 10 });
    owner.cue();
    await group.settled();
    expect(await group.progress()).toMatchObject({ succeeded: 10 });
    expect(other.failures).toEqual([]);
  });

  test('when the event loop blocks with the take in flight', async () => {
    const proxy = await makeProxy(redis);
    const group = await sendAll(caller(redis), range(10));
    const holding = proxy.holdBack('take');
    const setup = ({ app, tell, cue, block }) => {
      app.batches('task', { flushEvery: 10 }, () => tell('ran'));
      cue().then(() => [tell('blocking'), block(5_000), tell('back')]);
    };
    const owner = spawnWorker(proxy, setup, { lease: 2 });
    const take = await holding;
    owner.cue();
    await expect.poll(() => owner.told).toContain('blocking');
    await take.deliver();
    const other = await startWitness(redis, { flushEvery: 10 });
    await expect.poll(() => owner.told).toContain('back');
    proxy.cut();
    await expect.poll(() => group.progress()).toMatchObject({ succeeded: 10 });
    expect(other.failures).toEqual([]);
    await expect.poll(() => owner.told).toEqual(['blocking', 'back', 'ran']);
  });
});

test('the first worker back after Redis was away for longer than the lease declares nobody dead', async () => {
  const [ownerProxy, firstProxy] = [await makeProxy(redis), await makeProxy(redis)];
  const task = caller(redis);
  const group = await sendAll(task, range(10));
  const busy = gate();
  const owner = await startWitness(ownerProxy, { flushEvery: 10 }, () => busy.opened, { lease: 4 });
  await expect.poll(owner.sizes).toEqual([10]);
  const first = await startWitness(firstProxy, { flushEvery: 10 }, undefined, { lease: 4 });

  // The hardest case: the owner is already suspect when the outage reaches the other worker.
  ownerProxy.refuse();
  await expect.poll(() => redis.client.hexists(keyNamed(`worker:${owner.worker.id}`), 'suspectedAt')).toBe(1);
  firstProxy.refuse();
  await sleep(4_200);
  const workerIds = async () => (await task.status()).workers.map(({ id }) => id);
  firstProxy.restore();
  await expect.poll(workerIds).toEqual([first.worker.id]);
  expect(await redis.client.exists(keyNamed(`worker:${owner.worker.id}`))).toBe(1);
  ownerProxy.restore();
  await expect.poll(workerIds).toHaveLength(2);

  busy.open();
  await group.get();
  expect([...first.failures, ...owner.failures]).toEqual([]);
});

describe('a worker that was frozen past its lease', () => {
  async function freezeInHandler(options) {
    const task = caller(redis);
    const group = await sendAll(task, range(5));
    const setup = ({ app, given, tell, cue }) =>
      app.batches('task', given, async (requests, { signal, checkpoint }) => {
        signal.addEventListener('abort', () => tell(signal.reason.name));
        tell('started');
        await cue();
        requests[0].reject(new RangeError('bad'));
        requests[1].retry({ countdown: 0 });
        for (const request of requests.slice(2)) request.resolve('late');
        await checkpoint();
        tell('stored');
      });
    const owner = spawnWorker(redis, setup, { given: options, lease: 0.5, concurrency: 1 });
    await expect.poll(() => owner.told).toEqual(['started']);
    owner.freeze();
    const other = await startWitness(redis, { ...options, flushEvery: 1 }, echo);
    await group.settled({ timeout: 20 });
    return { task, group, owner, other };
  }

  test('replaces WorkerLostError with its true outcomes, except for what was replayed', async () => {
    const { task, group, owner, other } = await freezeInHandler({ flushEvery: 5 });
    expect(await outcomes(group)).toEqual(lost(5));
    await task.deadLetters.retry([group.ids[4]], { includeMayHaveRun: true });
    await group.results[4].get();

    owner.thaw();
    owner.cue();
    await expect.poll(() => outcomes(group)).toEqual(['RangeError', 1, 'late', 'late', 4]);
    expect(other.values()).toEqual([4, 1]);
    expect((await task.deadLetters.list()).items).toMatchObject([{ args: [0], mayHaveRun: false }]);
    await expect.poll(() => task.stats()).toMatchObject({ ...EMPTY, dead: 1 });
  });

  test('changes nothing with acksLate, since its requests were handed out again', async () => {
    const { task, group, owner, other } = await freezeInHandler({ flushEvery: 5, acksLate: true });
    owner.thaw();
    owner.cue();
    await expect.poll(() => owner.told).toContain('stored');
    expect(await outcomes(group)).toEqual(range(5));
    expect(other.values()).toEqual(range(5));
    expect(await task.stats()).toMatchObject(EMPTY);
  });

  test('aborts the signal of a handler that has stored nothing', async () => {
    const { owner } = await freezeInHandler({ flushEvery: 5, acksLate: true });
    owner.thaw();
    await expect.poll(() => owner.told).toEqual(['started', 'WorkerLostError']);
  });
});

test('a batch that runs for several leases, and past the slow poll, is left alone', async () => {
  const group = await sendAll(caller(redis), range(3));
  const proxy = await makeProxy(redis);
  const audited = proxy.next('poll');
  const handler = (requests) => audited.then(() => sleep(1_000)).then(() => echo(requests));
  const owner = await startWitness(proxy, { flushEvery: 3 }, handler);
  expect(await group.get()).toEqual(range(3));
  expect(owner.failures).toEqual([]);
});
