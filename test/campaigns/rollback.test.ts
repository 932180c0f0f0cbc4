import { once } from 'node:events';
import { describe, expect, test } from 'vitest';
import { HOUR_MS, shiftClock, untilCalled, untilEmpty } from '../support/engine.js';
import { gate, makeApp, range } from '../support/harness.js';
import { ownProxy, ownRedis } from '../support/servers.js';
import { caller, echo } from '../support/stage.js';
import {
  BUFFERS,
  delivered,
  ended,
  outcomesOf,
  REPORTS,
  sealed,
  sorted,
  startReports,
  startTask,
  toCall,
  withId,
} from './support.js';

describe.each(BUFFERS)('after Redis restarts from a snapshot, %s', (_, keys) => {
  const BY_FIVES = { ...keys, flushEvery: 5, flushInterval: 3_600 };

  async function crash(server) {
    await server.kill();
    await server.start();
  }

  test('what had run is counted as failed, the rest runs, and the campaign calls back', async () => {
    const server = await ownRedis();
    const spring = caller(server).campaign('spring', REPORTS);
    await spring.add(range(23), withId);
    await server.client.save();
    const { values } = await startTask(server, BY_FIVES, echo);
    await expect.poll(() => spring.progress()).toMatchObject({ succeeded: 20 });
    await crash(server);
    await spring.seal();
    const ending = await spring.wait({ timeout: 20 });
    expect(ending).toMatchObject({ state: 'finished', ...ended(3, 20) });
    expect(await outcomesOf(spring)).toEqual([...Array(20).fill('WorkerLostError'), 20, 21, 22]);
    expect(sorted(values())).toEqual(range(23));
    expect(await delivered(await startReports(server), server)).toEqual([ending]);
  });

  test.each([
    ['added before', true],
    ['added after', false],
  ])('a running batch that was %s the snapshot is counted once, in the total too', async (_, isInSnapshot) => {
    const server = await ownRedis();
    const spring = caller(server).campaign('spring');
    await spring.add(isInSnapshot ? range(5) : [], withId);
    await server.client.save();
    if (!isInSnapshot) await spring.add(range(5), withId);
    const busy = gate();
    const { task, values } = await startTask(server, BY_FIVES, async (requests) => {
      if (requests[0].args[0] === 0) await busy.opened;
      echo(requests);
    });
    await expect.poll(values).toEqual(range(5));
    await crash(server);
    await spring.add(range(5, 5), withId);
    await expect.poll(() => spring.progress()).toMatchObject({ succeeded: 5 });
    busy.open();
    await expect.poll(() => spring.progress()).toMatchObject({ state: 'open', ...ended(10) });
    expect(await outcomesOf(spring)).toEqual(range(10));
    await untilEmpty(task);
    expect(sorted(values())).toEqual(range(10));
  });

  test('a running replay that Redis lost opens its round again', async () => {
    const server = await ownRedis();
    const held = gate();
    const { task, worker, values } = await startTask(server, { ...keys, flushEvery: 1 }, async ([request]) => {
      if (values().length === 1) return request.reject(new RangeError());
      await held.opened;
      request.retry({ countdown: 3_600 });
    });
    const spring = task.campaign('spring');
    await spring.add([0], withId);
    await spring.seal();
    await spring.wait();
    await server.client.save();
    await task.deadLetters.retry({ campaign: 'spring' });
    await expect.poll(values).toEqual([0, 0]);
    await crash(server);
    await Promise.all([once(worker, 'batchEnd'), held.open()]);
    expect(await spring.progress()).toMatchObject({ state: 'sealed', pending: 1 });
    await spring.cancel();
    expect(await spring.wait()).toMatchObject({ state: 'cancelled', round: 2, ...ended(0, 0, 1) });
  });

  describe('a running batch whose whole campaign was lost', () => {
    /** Of the batch's five requests, one fails, two succeed and two are retried. Their retry succeeds once it may. */
    async function loseCampaign({ countdown = 3_600, before = async (_) => {} } = {}) {
      const server = await ownRedis();
      await before(server);
      const [first, second] = [gate(), gate()];
      const started = await startTask(server, { ...BY_FIVES, flushInterval: 0.05 }, async (requests) => {
        await (requests[0].retries === 0 ? first : second).opened;
        for (const request of requests) {
          const [value] = request.args;
          if (value === 0) request.reject(new RangeError());
          else if ([3, 4].includes(value) && request.retries === 0) request.retry({ countdown });
          else request.resolve(value);
        }
      });
      await server.client.save();
      const spring = started.task.campaign('spring', { ...REPORTS, priority: 'low' });
      await spring.add(range(5), withId);
      await expect.poll(started.values).toEqual(range(5));
      await crash(server);
      const endBatch = () => Promise.all([once(started.worker, 'batchEnd'), first.open()]);
      return { ...started, server, spring, endBatch, second };
    }

    test.each([
      ['brings it back', async () => {}],
      ['joins it if it has been made again', (spring) => spring.add([], withId)],
    ])('%s, and a repeated add() makes it whole', async (_, meanwhile) => {
      const { server, task, values, spring, endBatch, second } = await loseCampaign();
      await meanwhile(spring);
      await endBatch();
      expect(await spring.progress()).toMatchObject({ state: 'open', total: 5, succeeded: 2, failed: 1, pending: 2 });
      expect(await task.deadLetters.groups({ campaign: 'spring' })).toMatchObject([{ count: 1 }]);

      expect(await spring.add(range(7), withId)).toEqual({ accepted: 2, duplicates: 5 });
      await expect(task.campaign('spring', { priority: 'high' }).seal()).rejects.toThrow('another priority');
      await spring.seal();
      second.open();
      await shiftClock(server, HOUR_MS);
      const ending = await spring.wait({ timeout: 20 });
      expect(ending).toMatchObject({ state: 'finished', ...ended(6, 1) });
      expect(sorted(values())).toEqual([0, 1, 2, 3, 3, 4, 4, 5, 6]);
      expect(await delivered(await startReports(server), server)).toEqual([ending]);
    });

    test('makes wait() say so, and a cancel reaches its retries and calls back', async () => {
      const { server, spring, endBatch } = await loseCampaign();
      await endBatch();
      await expect(spring.wait()).rejects.toThrow('campaign "spring" was lost when Redis went back in time');
      await spring.cancel();
      const ending = await spring.wait();
      expect(ending).toMatchObject({ state: 'cancelled', ...ended(2, 1, 2) });
      expect(await delivered(await startReports(server), server)).toEqual([ending]);
    });

    test('opens a round if a seal has ended it meanwhile', async () => {
      const { server, spring, endBatch, second } = await loseCampaign();
      await spring.seal();
      await endBatch();
      expect(await spring.progress()).toMatchObject({ state: 'sealed', total: 5, pending: 2 });
      second.open();
      await shiftClock(server, HOUR_MS);
      await spring.wait({ timeout: 20 });
      const endings = await delivered(await startReports(server), server);
      expect(endings).toMatchObject([ended(0), { round: 2, ...ended(4, 1) }]);
    });

    test.each([
      ['failed', (request) => request.reject(new RangeError())],
      ['was lost', () => new Promise(() => {})],
    ])('counts a request whose id %s in an earlier campaign of that name', async (_, end) => {
      const before = async (server) => {
        const old = await startTask(server, BY_FIVES, ([request]) => end(request), { shutdownTimeout: 0.1 });
        await old.task.campaign('spring').add([1], withId);
        await old.task.campaign('spring').seal();
        await expect.poll(old.values).toEqual([1]);
        await old.worker.stop();
        await old.task.campaign('spring').wait();
        await shiftClock(server, 25 * HOUR_MS);
      };
      const { task, spring, endBatch } = await loseCampaign({ before });
      await endBatch();
      expect(await spring.progress()).toMatchObject({ total: 5, succeeded: 2, failed: 1, pending: 2 });
      expect(await task.deadLetters.retry({ campaign: 'spring' })).toEqual({ retried: 1, skipped: 0 });
      await expect.poll(() => task.stats()).toMatchObject({ dead: 2 });
    });

    test('brings it back again if Redis goes back once more', async () => {
      const { server, worker, values, spring, endBatch, second } = await loseCampaign({ countdown: 0 });
      await endBatch();
      await expect.poll(values).toHaveLength(7);
      await crash(server);
      await Promise.all([once(worker, 'batchEnd'), second.open()]);
      expect(await spring.add([3, 4], withId)).toEqual({ accepted: 0, duplicates: 2 });
      expect(await spring.progress()).toMatchObject(ended(2));
    });
  });

  test('an add() whose reply was lost, and that is sent again after its requests have run, counts once', async () => {
    const server = await ownRedis();
    const proxy = await ownProxy(server);
    const busy = gate();
    const { task, values } = await startTask(server, BY_FIVES, async (requests) => {
      await busy.opened;
      for (const request of requests.slice(3)) request.retry({ countdown: 3_600 });
    });
    const spring = task.campaign('spring');
    await spring.add([], toCall);
    await server.client.save();
    const sender = makeApp(proxy, { sendTimeout: 60 }).taskNamed('task');
    const dropped = proxy.dropReply('campaign-add', 'refuse');
    const adding = sender.campaign('spring').add(range(7), toCall);
    await dropped;
    await expect.poll(values).toEqual(range(5));
    await crash(server);
    busy.open();
    await expect.poll(() => spring.progress()).toMatchObject({ total: 5, succeeded: 3, pending: 2 });

    proxy.restore();
    expect(await adding).toEqual({ accepted: 7, duplicates: 0 });
    expect(await spring.progress()).toMatchObject({ total: 7, succeeded: 3 });
    expect(await task.stats()).toMatchObject({ delayed: 2 });
  });

  test('an ending that was lost happens again, and nothing runs twice', async () => {
    const server = await ownRedis();
    const reports = await startReports(server);
    const { spring } = await sealed(server, 5);
    await server.client.save();
    const { values } = await startTask(server, BY_FIVES, echo);
    await spring.wait();
    expect(await delivered(reports, server)).toMatchObject([ended(5)]);
    await crash(server);
    await spring.wait({ timeout: 20 });
    expect(await delivered(reports, server)).toMatchObject([ended(5), { round: 1, ...ended(0, 5) }]);
    expect(values()).toEqual(range(5));
  });

  // At each poll a worker learns a time before which all requests have ended, and its report covers all of those.
  describe('old requests that newer ones overtook are not mistaken for ones that ran', () => {
    test('in a paused campaign', async () => {
      const server = await ownRedis();
      const proxy = await ownProxy(server);
      const task = caller(server);
      const [old, recent] = [task.campaign('old'), task.campaign('recent')];
      await old.add(range(3), toCall);
      const { values } = await startTask(proxy, BY_FIVES, echo);
      await expect.poll(() => task.status()).toMatchObject({ keys: keys.groupBy ? 1 : 0 });
      await old.pause();
      await old.add([3, 4], toCall);
      await recent.add([], toCall);
      await recent.pause();
      await recent.add(range(5, 5), toCall);
      await server.client.save();
      await recent.resume();
      await expect.poll(() => recent.progress()).toMatchObject(ended(5));
      await untilCalled(proxy, 'poll', 2);
      await crash(server);

      for (const campaign of [old, recent]) await Promise.all([campaign.resume(), campaign.seal()]);
      expect(await old.wait({ timeout: 20 })).toMatchObject(ended(5));
      expect(await recent.wait({ timeout: 20 })).toMatchObject(ended(0, 5));
      expect(sorted(values())).toEqual(range(10));
    });

    test('at a low priority', async () => {
      const server = await ownRedis();
      const proxy = await ownProxy(server);
      const task = caller(server);
      const [old, urgent] = [task.campaign('old', { priority: 'low' }), task.campaign('urgent', { priority: 'high' })];
      await old.add(range(3), toCall);
      await urgent.add(range(5, 3), toCall);
      await server.client.save();
      const { values } = await startTask(proxy, BY_FIVES, echo);
      await expect.poll(() => urgent.progress()).toMatchObject(ended(5));
      await untilCalled(proxy, 'poll', 2);
      expect(values()).toEqual(range(5, 3));
      await crash(server);

      await Promise.all([old.seal(), urgent.seal()]);
      expect(await old.wait({ timeout: 20 })).toMatchObject(ended(3));
      expect(await urgent.wait({ timeout: 20 })).toMatchObject(ended(0, 5));
      expect(sorted(values())).toEqual(range(8));
    });
  });
});
