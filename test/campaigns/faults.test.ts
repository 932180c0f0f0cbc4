import { CampaignError } from 'sheaf';
import { describe, expect, test } from 'vitest';
import { setClock } from '../support/clock.js';
import { HOUR_MS, shiftClock, untilEmpty } from '../support/engine.js';
import { baseOf, gate, keysOf, range, useRedis } from '../support/harness.js';
import { spawnWorker } from '../support/processes.js';
import { caller, echo, makeProxy, startWitness } from '../support/stage.js';
import { delivered, ended, outcomesOf, REPORTS, sealed, sorted, startReports, toCall } from './support.js';

const redis = useRedis();

/** Far longer than the default `resultExpires`. */
const MONTH_MS = 30 * 24 * HOUR_MS;

/** For the tasks of spawned workers, whose options cannot hold a function. */
const KEYINGS = [
  ['without keys', false],
  ['under a key', true],
];
const keysIf = (isKeyed) => (isKeyed ? { groupBy: () => 'key' } : {});

describe.each(KEYINGS)('%s', (_, isKeyed) => {
  /** Lets a worker run 10 requests in fives. It dies in the last batch, once 2 of that are checkpointed. */
  async function dieInLastBatch(options) {
    const reports = await startReports(redis);
    const { spring } = await sealed(redis, 10);
    const setup = ({ app, given: [options, isKeyed], tell, die }) =>
      app.batches('task', { ...options, groupBy: isKeyed ? () => 'key' : undefined }, async (requests, batch) => {
        for (const { args } of requests) tell(args[0]);
        for (const request of requests) if (request.args[0] < 7) request.resolve(request.args[0]);
        await batch.checkpoint();
        if (requests[0].args[0] > 0) die();
      });
    const victim = spawnWorker(redis, setup, { given: [options, isKeyed], lease: 0.5, concurrency: 1 });
    await victim.exited;
    expect(await spring.progress()).toMatchObject({ state: 'sealed', succeeded: 7, pending: 3 });
    const other = await startWitness(redis, { ...options, ...keysIf(isKeyed) }, echo);
    await spring.wait({ timeout: 20 });
    return { spring, reports, runs: [...victim.told, ...other.values()] };
  }

  test('a campaign whose worker dies on the last batch ends with those requests failed', async () => {
    const { spring, reports, runs } = await dieInLastBatch({ flushEvery: 5 });
    expect(runs).toEqual(range(10));
    expect(await outcomesOf(spring)).toEqual([...range(7), ...Array(3).fill('WorkerLostError')]);
    expect(await delivered(reports, redis)).toMatchObject([{ state: 'finished', round: 1, ...ended(7, 3) }]);
  });

  test('with acksLate, requests that run twice after a death are counted once', async () => {
    const { spring, reports, runs } = await dieInLastBatch({ flushEvery: 5, flushInterval: 600, acksLate: true });
    expect(runs).toEqual([...range(10), 7, 8, 9]);
    expect(await outcomesOf(spring)).toEqual(range(10));
    expect(await delivered(reports, redis)).toMatchObject([{ state: 'finished', round: 1, ...ended(10) }]);
  });

  test('a worker that is killed as it settles the last request leaves one callback', async () => {
    const proxy = await makeProxy(redis);
    const reports = await startReports(redis);
    await sealed(redis, 3);
    const setup = ({ app, given, tell, cue }) =>
      app.batches('task', { groupBy: given ? () => 'key' : undefined }, async () => {
        tell('started');
        await cue();
      });
    const victim = spawnWorker(proxy, setup, { given: isKeyed, lease: 0.5 });
    await expect.poll(() => victim.told).toEqual(['started']);
    const holding = proxy.holdBack('settle');
    victim.cue();
    const settle = await holding;
    await victim.kill();
    await settle.deliver();
    expect(await keysOf(redis, 'task')).toContain('callbacks');
    expect(await reports.endings()).toEqual([]);

    await startWitness(redis, keysIf(isKeyed));
    expect(await delivered(reports, redis)).toMatchObject([{ state: 'finished', round: 1, ...ended(3) }]);
  });

  describe('a worker that was frozen past its lease', () => {
    /**
     * Freezes a worker in a campaign's only batch, and has another end the campaign. Once it is back, it resolves 0 and
     * 1, rejects 2, retries 3 and releases 4.
     */
    async function freezeInBatch({ options = {}, whileRunning = undefined, inner = echo } = {}) {
      const reports = await startReports(redis);
      const { task, spring } = await sealed(redis, 5);
      const setup = ({ app, given: [options, isKeyed], tell, cue }) =>
        app.batches('task', { ...options, groupBy: isKeyed ? () => 'key' : undefined }, async (requests, batch) => {
          tell('started');
          await cue();
          for (const request of requests.slice(0, 2)) request.resolve('late');
          requests[2].reject(new RangeError('bad'));
          requests[3].retry({ countdown: 0 });
          requests[4].release();
          await batch.checkpoint();
          tell('stored');
          await cue();
        });
      const owner = spawnWorker(redis, setup, { given: [options, isKeyed], lease: 0.5, concurrency: 1 });
      await expect.poll(() => owner.told).toEqual(['started']);
      owner.freeze();
      await whileRunning?.(spring);
      const other = await startWitness(redis, { ...options, ...keysIf(isKeyed), flushEvery: 1 }, inner);
      const ending = await spring.wait({ timeout: 20 });
      expect(await delivered(reports, redis)).toEqual([ending]);
      const comeBack = async () => {
        owner.thaw();
        owner.cue();
        await expect.poll(() => owner.told).toContain('stored');
      };
      return { task, spring, reports, other, ending, comeBack };
    }

    test('corrects the counts with its late outcomes, and calls nothing', async () => {
      const busy = gate();
      const inner = (requests) => busy.opened.then(() => echo(requests));
      const { task, spring, reports, other, ending, comeBack } = await freezeInBatch({ inner });
      expect(ending).toMatchObject({ state: 'finished', round: 1, ...ended(0, 5) });
      await comeBack();
      expect(await spring.progress()).toMatchObject({ state: 'finished', ...ended(2, 1), total: 5, pending: 2 });

      busy.open();
      await untilEmpty(task);
      expect(await spring.wait()).toEqual({ ...ending, ...ended(4, 1) });
      expect(await outcomesOf(spring)).toEqual(['late', 'late', 'RangeError', 3, 4]);
      expect(sorted(other.values())).toEqual([3, 4]);
      expect(await delivered(reports, redis)).toEqual([ending]);
    });

    test('has its late retry and release revoked if the campaign was cancelled', async () => {
      const whileRunning = (spring) => spring.cancel();
      const { task, spring, reports, other, ending, comeBack } = await freezeInBatch({ whileRunning });
      expect(ending).toMatchObject({ state: 'cancelled', round: 1, ...ended(0, 5) });
      await comeBack();
      expect(await spring.wait()).toEqual({ ...ending, ...ended(2, 1, 2) });
      expect(await outcomesOf(spring)).toEqual(['late', 'late', 'RangeError', 'RevokedError', 'RevokedError']);
      await untilEmpty(task);
      expect(other.values()).toEqual([]);
      expect(await delivered(reports, redis)).toEqual([ending]);
    });

    test.each([
      ['has expired', async () => []],
      ['has expired, and another has its name', (again) => again.add([], toCall).then(() => [ended(0)])],
    ])('runs its late retry and release outside a campaign that %s', async (_, reuseName) => {
      const { task, spring, reports, other, ending, comeBack } = await freezeInBatch();
      await shiftClock(redis, MONTH_MS);
      await expect(spring.progress()).rejects.toThrow(CampaignError);
      const campaigns = await reuseName(spring);
      await comeBack();
      await untilEmpty(task);
      expect(sorted(other.values())).toEqual([3, 4]);
      expect((await task.deadLetters.list()).items).toMatchObject([{ args: [2], mayHaveRun: false }]);
      expect((await task.campaigns()).items).toMatchObject(campaigns);
      expect(await delivered(reports, redis)).toEqual([ending]);
    });

    test('changes no count with acksLate, though every request ran twice', async () => {
      const { task, spring, reports, other, ending, comeBack } = await freezeInBatch({ options: { acksLate: true } });
      expect(ending).toMatchObject({ state: 'finished', round: 1, ...ended(5) });
      await comeBack();
      await untilEmpty(task);
      expect(sorted(other.values())).toEqual(range(5));
      expect(await spring.wait()).toEqual(ending);
      expect(await outcomesOf(spring)).toEqual(range(5));
      expect(await delivered(reports, redis)).toEqual([ending]);
    });
  });
});

describe('a callback is sent once', () => {
  /** Each step of a delivery: its script, and how many calls of that come before. */
  const STEPS = [
    ['reads the outbox', 'outbox-page', 0],
    ['sends the callback', 'call-back', 0],
    ['clears the outbox', 'outbox-page', 1],
  ];

  function nth(script, before) {
    let seen = 0;
    return ({ name }) => name === script && seen++ === before;
  }

  /** Kills a worker that has ended a campaign, while the proxy holds one step of its delivery. */
  async function killDeliverer(script, before) {
    const proxy = await makeProxy(redis);
    const reports = await startReports(redis);
    await sealed(redis, 3);
    const holding = proxy.holdBack(nth(script, before));
    const victim = spawnWorker(proxy, ({ app }) => app.batches('task', {}, () => {}), { lease: 0.5 });
    const step = await holding;
    await victim.kill();
    return { reports, step };
  }

  /** Lets the callback's result and its claim on its id expire, and the campaign too. */
  async function letAMonthPass() {
    await shiftClock(redis, MONTH_MS);
    await setClock(redis.client, baseOf('report'), MONTH_MS);
    await expect.poll(() => keysOf(redis, 'report')).not.toContain('claims');
    // Redis expires results by its own clock.
    await redis.client.del(await redis.client.keys(`${baseOf('report')}result:*`));
  }

  const ONE_ENDING = [{ name: 'spring', state: 'finished', round: 1, ...ended(3) }];

  describe.each(STEPS)('when the deliverer %s', (_, script, before) => {
    test('and dies before Redis gets that, though it arrives after another has delivered', async () => {
      const { reports, step } = await killDeliverer(script, before);
      await startWitness(redis, {});
      expect(await delivered(reports, redis)).toMatchObject(ONE_ENDING);
      await step.deliver();
      expect(await delivered(reports, redis)).toMatchObject(ONE_ENDING);
    });

    test('and dies before it has the reply', async () => {
      const { reports, step } = await killDeliverer(script, before);
      await step.deliver();
      await startWitness(redis, {});
      expect(await delivered(reports, redis)).toMatchObject(ONE_ENDING);
    });

    test('and loses the reply, as a worker', async () => {
      const proxy = await makeProxy(redis);
      const reports = await startReports(redis);
      await sealed(redis, 3);
      const dropped = proxy.dropReply(nth(script, before));
      await startWitness(proxy, {});
      await dropped;
      expect(await delivered(reports, redis)).toMatchObject(ONE_ENDING);
    });

    test('and loses the reply, as the caller whose cancel ended the campaign', async () => {
      const proxy = await makeProxy(redis);
      const reports = await startReports(redis);
      const spring = caller(proxy).campaign('spring', REPORTS);
      await spring.add(range(3), toCall);
      await Promise.all([proxy.dropReply(nth(script, before)), spring.cancel()]);
      expect(await delivered(reports, redis)).toMatchObject([{ state: 'cancelled', ...ended(0, 0, 3) }]);
    });
  });

  test('when the next worker repeats the delivery long after resultExpires', async () => {
    const { reports } = await killDeliverer('outbox-page', 1);
    expect(await reports.endings()).toMatchObject(ONE_ENDING);
    await letAMonthPass();
    const proxy = await makeProxy(redis);
    await Promise.all([proxy.next('call-back'), startWitness(proxy, {})]);
    expect(await delivered(reports, redis)).toMatchObject(ONE_ENDING);
  });

  test("when a dead deliverer's copy arrives long after resultExpires", async () => {
    const { reports, step } = await killDeliverer('call-back', 0);
    await startWitness(redis, {});
    expect(await delivered(reports, redis)).toMatchObject(ONE_ENDING);
    await letAMonthPass();
    await step.deliver();
    expect(await reports.endings()).toMatchObject(ONE_ENDING);
  });

  test("when a dead deliverer's word that it has delivered arrives while a later callback waits", async () => {
    const { reports, step } = await killDeliverer('outbox-page', 1);
    const proxy = await makeProxy(redis);
    await startWitness(proxy, {});
    expect(await delivered(reports, redis)).toMatchObject(ONE_ENDING);
    const holding = proxy.holdBack('call-back');
    const task = caller(redis);
    const summer = task.campaign('summer', REPORTS);
    await task.pause();
    await summer.add([1], toCall);
    await summer.seal();
    await task.resume();
    await holding;
    await step.deliver();
    expect(await keysOf(redis, 'task')).toContain('callbacks');
    proxy.cut();
    expect(await delivered(reports, redis)).toMatchObject([...ONE_ENDING, { name: 'summer', ...ended(1) }]);
  });
});
