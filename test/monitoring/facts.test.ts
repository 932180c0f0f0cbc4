// What the dashboard, `sheaf status` and the metrics all read.
import { registerMetrics } from 'sheaf/metrics';
import { describe, expect, test } from 'vitest';
import { ask, run } from '../cli/support.js';
import { HELD, shiftClock, startTask } from '../support/engine.js';
import { gate, keysOf, makeApp, range, sendAll, serve, startWorker, useRedis } from '../support/harness.js';
import { samplesOf } from './support.js';

const redis = useRedis();

const BY_FIRST_ARGUMENT = { groupBy: ({ args }) => args[0] };
const add = (campaign, values) => campaign.add(values, (value) => ({ args: [value] }));
const peakOf = async (task) => Math.max(...(await task.history(1)).map((point) => point.waiting ?? 0));

describe("a point of history has the backlog's peak", () => {
  test.each([
    ['without keys', {}],
    ['under keys', { groupBy: ({ args }) => args[0] % 5 }],
  ])('when it drains at once, %s', async (_, options) => {
    await sendAll(makeApp(redis).taskNamed('task'), range(4_000));
    const { task, values } = await startTask(redis, { flushEvery: 100, flushInterval: 0.01, ...options });
    await expect.poll(() => values().length).toBe(4_000);
    expect(await peakOf(task)).toBe(4_000);
  });

  test.each([
    ['purged', (task) => task.purge()],
    ['cancelled', (task) => task.campaign('spring').cancel()],
  ])('when it is %s', async (_, drop) => {
    const task = makeApp(redis).taskNamed('task');
    await add(task.campaign('spring'), range(300));
    await drop(task);
    expect(await peakOf(task)).toBe(300);
  });
});

describe('backlog()', () => {
  test('counts by priority, in paused campaigns too, and what has fallen due with no worker', async () => {
    const task = makeApp(redis).taskNamed('task');
    await sendAll(task, range(2), { priority: 'high' });
    await sendAll(task, range(3));
    await sendAll(task, range(4), { priority: 'high', countdown: 60 });
    await add(task.campaign('spring', { priority: 'low' }), range(5));
    await task.campaign('spring').pause();
    expect(await task.backlog()).toEqual({
      priorities: { high: 2, normal: 3, low: 5 },
      largestKeys: [],
      oldestKeys: [],
    });

    await shiftClock(redis, 61_000);
    expect((await task.backlog()).priorities).toEqual({ high: 6, normal: 3, low: 5 });
  });

  test.each([
    [{ high: 0, normal: 0, low: 3 }],
    [{ high: 0, normal: 3, low: 0 }],
    [{ high: 2, normal: 3, low: 0 }],
    [{ high: 0, normal: 3, low: 4 }],
  ])('counts what a worker is partitioning at its priority: %j', async (priorities) => {
    const caller = makeApp(redis).taskNamed('task');
    for (const [priority, count] of Object.entries(priorities)) await sendAll(caller, range(count), { priority });
    const [started, slow] = [gate(), gate()];
    const validate = async (value) => {
      started.open();
      await slow.opened;
      return { value };
    };
    const schema = [{ '~standard': { version: 1, vendor: 'test', validate } }];
    await startTask(redis, { ...HELD, ...BY_FIRST_ARGUMENT, schema });
    await started.opened;

    const backlog = await caller.backlog();
    slow.open();
    expect(backlog).toMatchObject({ priorities, largestKeys: [] });
  });

  test.each([
    ['without keys', {}],
    ['under keys', BY_FIRST_ARGUMENT],
  ])('has an oldest request that is not of a paused campaign, %s', async (_, options) => {
    const { app, task } = await startTask(redis, { ...HELD, ...options });
    const spring = task.campaign('spring');
    await add(spring, ['a', 'b']);
    await spring.add(['a'], (value) => ({ args: [value], countdown: 60 }));
    await expect.poll(() => task.status()).toMatchObject({ keys: options.groupBy ? 2 : 0 });
    await spring.pause();
    await shiftClock(redis, 600_000);
    expect(await task.stats()).toMatchObject({ waiting: 3, oldestWaiting: null });
    expect(await registerMetrics(app, { backlog: 'all' }).metrics()).toMatch(/oldest_waiting_seconds{task="task"} 0\n/);
    await task.delay('a');
    expect((await task.stats()).oldestWaiting).toSatisfy((seconds) => seconds !== null && seconds < 300);
    await spring.resume();
    expect((await task.stats()).oldestWaiting).toBeGreaterThanOrEqual(600);
  });

  test('finds the largest and the oldest keys, whatever their priority and whether they rest', async () => {
    const task = await serve(redis, { ...HELD, ...BY_FIRST_ARGUMENT }, (_, batch) =>
      batch.throttle(600, { key: true }),
    );
    await task.applyAsync(['oldest'], { priority: 'low' });
    await shiftClock(redis, 5_000);
    await sendAll(task, Array(7).fill('resting'));
    await task.flush({ key: 'resting' });
    await sendAll(task, Array(5).fill('urgent'), { priority: 'high' });
    await sendAll(task, [...range(30), ...range(30)]);
    await expect.poll(() => task.status()).toMatchObject({ keys: 33, running: 0, restingKeys: { count: 1 } });

    const { priorities, largestKeys, oldestKeys } = await task.backlog();
    expect(priorities).toEqual({ high: 5, normal: 67, low: 1 });
    expect(largestKeys.map(({ waiting }) => waiting)).toEqual([7, 5, ...Array(8).fill(2)]);
    expect(largestKeys.slice(0, 2)).toMatchObject([
      { key: 'resting', restingUntil: expect.any(Date) },
      { key: 'urgent', priority: 'high', restingUntil: null },
    ]);
    expect(oldestKeys[0]).toMatchObject({ key: 'oldest', waiting: 1, priority: 'low' });
    expect(oldestKeys[0].oldestWaiting).toBeGreaterThanOrEqual(5);
  });
});

describe('workerOf()', () => {
  test('names the worker of each running request, also among more text than one step reads', async () => {
    const busy = gate();
    const options = { flushEvery: 1, flushBytes: 5_000_000 };
    const stages = [];
    for (const id of ['1', '11', '111']) {
      const stage = await startTask(redis, options, () => busy.opened, { concurrency: 1 });
      await stage.task.applyAsync(['x'.repeat(2_500_000)], { id });
      await expect.poll(() => stage.batches).toHaveLength(1);
      stages.push(stage);
    }
    const [{ task }] = stages;
    await task.applyAsync([], { id: 'waiting' });

    const found = await Promise.all(['1', '11', '111', 'waiting', 'unknown'].map((id) => task.workerOf(id)));
    busy.open();
    expect(found).toEqual([...stages.map(({ worker }) => worker.id), null, null]);
  });

  test('names the worker of a retry, while the batch of its first try still runs', async () => {
    const busy = gate();
    const handler = ([first]) => {
      if (first.retries === 0) first.retry({ countdown: 0 });
      return busy.opened;
    };
    const options = { flushEvery: 2, flushInterval: 0.05 };
    const one = await startTask(redis, options, handler, { concurrency: 1 });
    const { ids } = await sendAll(one.task, range(2));
    await expect.poll(() => one.batches).toHaveLength(1);
    const other = await startTask(redis, options, handler, { concurrency: 1 });
    await expect.poll(() => other.batches).toHaveLength(1);

    const found = await Promise.all(ids.map((id) => one.task.workerOf(id)));
    busy.open();
    expect(found).toEqual([other.worker.id, one.worker.id]);
  });
});

describe('campaigns', () => {
  test('the active ones are listed apart, and a replay makes one active again', async () => {
    const task = await serve(redis, HELD, () => Promise.reject(new Error('boom')));
    for (const name of ['old', 'failed', 'new']) await add(task.campaign(name), name === 'failed' ? [1] : []);
    await task.campaign('failed').seal();
    await task.campaign('failed').wait();
    const names = async (options) => (await task.campaigns({ active: true, ...options })).items.map(({ name }) => name);
    expect(await names()).toEqual(['new', 'old']);
    expect(await names({ cursor: (await task.campaigns({ active: true, limit: 1 })).cursor })).toEqual(['old']);
    expect((await task.status()).campaigns).toEqual({ total: 3, active: 2 });

    await task.deadLetters.retry('all');
    expect(await names()).toEqual(['new', 'failed', 'old']);
  });

  test('the pace is that of the last minute, and leaves out a pause', async () => {
    // The lease outlasts the jumps of the clock.
    const task = await serve(redis, HELD, () => {}, 1, { lease: 7_200 });
    const spring = task.campaign('spring');
    await spring.add(range(600), () => ({ args: [], countdown: 86_400 }));
    expect(await spring.status()).toMatchObject({ throughput: 0, timeLeft: null });
    const runAt = async (seconds, count) => {
      await shiftClock(redis, seconds * 1000);
      await add(spring, range(count));
      await task.flush();
      await expect.poll(() => spring.progress()).toMatchObject({ pending: 600 });
    };
    await runAt(0, 5_000);
    for (const seconds of [100, 200, 300]) await runAt(seconds, 100);
    // Two runs of 100 lie between the older mark, at 200 s, and now.
    await shiftClock(redis, 400_000);
    const { throughput, timeLeft } = await spring.status();
    expect([throughput, timeLeft / 600]).toEqual([expect.closeTo(1, 1), expect.closeTo(1, 1)]);

    await spring.pause();
    expect(await spring.status()).toMatchObject({ throughput: 0, timeLeft: null });
    await shiftClock(redis, 4_000_000);
    await spring.resume();
    await runAt(4_020, 200);
    expect((await spring.status()).throughput).toBeGreaterThan(8);
  });

  test.each([
    ['is paused', (task) => task.pause()],
    ['has no worker', (task) => task.worker.stop()],
    ['rests for long', (task) => sendAll(task, Array(10).fill('throttle'), { priority: 'high' })],
  ])('there is no time left, in the metrics either, while the task %s', async (_, holdUp) => {
    const task = await serve(redis, { ...HELD, flushEvery: 10 }, ([first], batch) => {
      if (first.args[0] === 'throttle') batch.throttle(600);
    });
    const spring = task.campaign('spring');
    const registry = registerMetrics(makeApp(redis), { backlog: 'all' });
    await add(spring, range(15));
    await expect.poll(() => registry.metrics()).toContain('sheaf_campaign_seconds_left{');

    await holdUp(task);
    await expect.poll(() => spring.status()).toMatchObject({ pending: 5, throughput: 0, timeLeft: null });
    expect(await registry.metrics()).not.toContain('sheaf_campaign_seconds_left{');
  });
});

test('schedules() with a limit gives the next to run', async () => {
  const app = makeApp(redis);
  app.task('task', {}, () => {});
  await startWorker(app);
  for (const year of range(5, 1)) await app.saveSchedule(`every ${year}`, { task: 'task', every: 1e7 * year });
  await expect.poll(() => app.schedules({ limit: 2 })).toEqual((await app.schedules()).slice(0, 2));
});

test('`sheaf status` and the metrics give campaigns, priorities, keys, limits and skipped ticks', async () => {
  const app = makeApp(redis);
  const rateLimit = [app.limit('provider', { requests: '40/h' }), { requests: '20/h' }];
  const task = app.batches('task', { ...HELD, ...BY_FIRST_ARGUMENT, flushEvery: 20, rateLimit }, () => {});
  app.schedule('often', { task, args: ['tick'], every: 1, overlap: 'skip' });
  const worker = await startWorker(app);
  for (const index of range(15)) await add(task.campaign(`c${index}`, { priority: 'low' }), ['ada']);
  await add(task.campaign('c14'), ['bob', 'bob']);
  await task.flush({ key: 'bob' });
  await expect.poll(async () => (await task.status()).skippedTicks).toBeGreaterThan(0);
  await expect.poll(() => task.campaign('c14').progress()).toMatchObject({ succeeded: 2 });
  await worker.stop();

  const { stdout } = await run(redis, ['status', 'task']);
  for (const line of [
    /^c14 +task +2 of 3 +0 +0 +- +open$/m,
    /^and 5 more campaigns of task$/m,
    /^provider +40 requests\/h +2 /m,
    /^task task +20 requests\/h +2 /m,
    /^Waiting by priority: 0 high, 1 normal, 15 low$/m,
    /^Its schedules have skipped \d+ ticks?$/m,
    /^LARGEST KEY.*\nada +15 /m,
  ]) {
    expect(stdout).toMatch(line);
  }
  expect(await ask(redis, ['status'])).toMatchObject([{ priorities: { low: 15 }, activeCampaigns: { length: 10 } }]);

  const samples = samplesOf(await registerMetrics(makeApp(redis), { backlog: 'all' }).metrics());
  expect(samples).toMatchObject({
    'sheaf_waiting{task="task",priority="low"}': 15,
    'sheaf_keys{task="task",state="waiting"}': 2,
    'sheaf_largest_key_requests{task="task"}': 15,
    'sheaf_skipped_ticks{task="task"}': (await task.status()).skippedTicks,
    'sheaf_active_campaigns{task="task"}': 15,
    'sheaf_campaign_requests{task="task",campaign="c14",state="succeeded"}': 2,
    'sheaf_task_limit_used_ratio{task="task",of="requests",rate="20/h"}': 0.1,
    'sheaf_shared_limit_used_ratio{limit="provider",of="requests",rate="40/h"}': 0.05,
  });
  expect(Object.keys(samples).filter((name) => name.startsWith('sheaf_campaign_requests'))).toHaveLength(40);
});

describe('forget', () => {
  test('it leaves only what expires by itself, and a later call brings the task back', async () => {
    const options = { ...BY_FIRST_ARGUMENT, flushEvery: 1, keyLimit: { requests: '9/h' } };
    const task = await serve(redis, options, () => {});
    await (await task.applyAsync(['ada'], { id: 'own' })).get();
    await Promise.all(range(600).map((index) => task.campaign(`c${index}`).seal()));
    await task.setKeyLimit('ada', { requests: '1/h' });
    await task.worker.stop();
    await task.pause();

    expect(await run(redis, ['forget', 'task'])).toMatchObject({ code: 2, stderr: expect.stringContaining('--yes') });
    expect(await ask(redis, ['forget', 'task', '--yes'])).toEqual({ task: 'task', forgotten: true });
    const outsider = makeApp(redis);
    await outsider.taskNamed('task').status();
    expect(await outsider.taskNames()).toEqual([]);
    expect((await keysOf(redis, 'task')).filter((key) => !/^(result|history):/.test(key))).toEqual([]);

    expect((await task.applyAsync(['ada'], { id: 'own' })).duplicate).toBe(false);
    expect(await outsider.taskNames()).toEqual(['task']);
    expect(await task.stats()).toMatchObject({ waiting: 1, paused: false });
  });

  test('a call that races it is kept, and its task stays listed', async () => {
    const [operator, caller] = [makeApp(redis), makeApp(redis)];
    const names = range(30).map((index) => `task-${index}`);
    for (const [index, name] of names.entries()) {
      await caller.sendTask(name);
      await caller.taskNamed(name).purge();
      const forgetting = operator.taskNamed(name).forget();
      const calling = async () => {
        for (const _ of range(index % 6)) await redis.client.ping();
        await caller.sendTask(name);
      };
      await Promise.allSettled([forgetting, calling()]);
      expect((await caller.taskNamed(name).stats()).waiting).toBe(1);
    }
    expect((await makeApp(redis).taskNames()).sort()).toEqual(names.sort());
  });

  test.each([
    ['a worker serves it', (app) => startWorker(app)],
    ['requests that have not ended', (_, task) => task.applyAsync([], { countdown: 600 })],
    ['a campaign that has not ended', (_, task) => add(task.campaign('open'), [])],
    ['saved schedules', (app, task) => app.saveSchedule('daily', { task, every: 86_400 })],
    [
      'dead letters',
      async (app, task) => {
        const worker = await startWorker(app);
        await (await sendAll(task, [1])).settled();
        await worker.stop();
      },
    ],
  ])('it is refused, and the task stays listed: %s', async (reason, prepare) => {
    const app = makeApp(redis);
    const task = app.task('task', {}, () => Promise.reject(new Error('boom')));
    await prepare(app, task);
    await expect(task.forget()).rejects.toThrow(reason);
    expect(await makeApp(redis).taskNames()).toEqual(['task']);
  });
});
