import { setImmediate as nextTurn } from 'node:timers/promises';
import { App, ClosedError, EncodeError, Retry, SchemaError, SupersededError } from 'sheaf';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { z } from 'zod';
import { gate, makeApp, range, recorder, sendAll, startWorker, useRedis } from '../support/harness.js';
import { appIn, MODES, toCall } from './support.js';

const redis = useRedis();

function stage(options = {}, inner = undefined) {
  const app = new App({ record: true });
  onTestFinished(() => app.close());
  const { handler, batches, values } = recorder(inner);
  const task = app.batches('task', options, handler);
  return { app, task, values, batches: () => batches.map(({ trigger, values }) => `${trigger} ${values}`) };
}

describe('recording', () => {
  test('keeps copies of the calls with their options, and runs nothing', async () => {
    const { task, values } = stage({ priority: 'low' });
    const [user, eta] = [{ name: 'ada' }, new Date(Date.now() + 60_000)];
    const { id } = await task.delay(user);
    user.name = 'changed';
    await task.applyAsync([2], { id: 'own', kwargs: { a: 1 }, headers: { b: 2 }, countdown: 1.5, expires: 9 });
    await task.applyAsync([3], { eta, collapseKey: 7, priority: 'high' });
    await task.campaign('spring', { priority: 'normal' }).add([4], toCall);

    expect(await task.applyAsync([5], { id: 'own' })).toMatchObject({ duplicate: true });
    expect(task.recorded[0]).toEqual({ id, args: [{ name: 'ada' }], kwargs: {}, headers: {}, priority: 'low' });
    expect(task.recorded.slice(1)).toMatchObject([
      { id: 'own', kwargs: { a: 1 }, headers: { b: 2 }, countdown: 1.5, expires: 9 },
      { eta, collapseKey: '7', priority: 'high' },
      { args: [4], campaign: 'spring', priority: 'normal' },
    ]);
    expect(await task.result('own').peek()).toMatchObject({ state: 'PENDING', stage: 'delayed' });
    expect(values()).toEqual([]);
  });

  test('refuses what a real call would', async () => {
    const { task } = stage({ schema: [z.number()] });
    await expect(task.delay('one')).rejects.toThrow(SchemaError);
    await expect(task.delay(new Map())).rejects.toThrow(EncodeError);
    expect(task.recorded).toEqual([]);
  });

  test('revoke() and purge() take calls off the list', async () => {
    const { app, task, values } = stage({ groupBy: ({ args }) => args[0] % 2 });
    const { results } = await sendAll(task, range(5));
    await task.applyAsync([5], { countdown: 60 });

    expect([await results[0].revoke(), await task.purge({ key: 1 })]).toEqual([true, 3]);
    expect(task.recorded.map(({ args }) => args[0])).toEqual([2, 4]);
    expect(await task.purge()).toBe(2);
    await app.drain();
    expect(values()).toEqual([]);
  });

  test('get() waits for a drain, says so, and ends with the app', async () => {
    const { app, task } = stage();
    const result = await task.delay();
    const waiting = result.get().catch((error) => error);
    await expect(result.get({ timeout: 0 })).rejects.toThrow('app.drain()');
    await app.close();
    expect(await waiting).toBeInstanceOf(ClosedError);
    await expect(task.delay()).rejects.toThrow(ClosedError);
    await expect(app.drain()).rejects.toThrow(ClosedError);
  });

  test('what needs the other mode says so', async () => {
    const eager = new App({ eager: true });
    expect(() => new App({ eager: true, record: true })).toThrow('not both');
    expect(() => eager.taskNamed('task').recorded).toThrow('needs new App({ record: true })');
    await expect(eager.drain()).rejects.toThrow('needs new App({ record: true })');
    expect(() => stage().app.worker()).toThrow('needs Redis');
  });
});

describe('a drain makes the batches that a worker makes', () => {
  const add = (task, name, values, options = {}) => task.campaign(name, options).add(values, toCall);
  const byParity = ({ args }) => args[0] % 2;

  test.each([
    ['by count, then by age', { flushEvery: 3 }, (task) => sendAll(task, range(7))],
    ['by size', { flushEvery: 100, flushBytes: 100 }, (task) => sendAll(task, range(8))],
    ['when quiet', { flushQuiet: 0.05, flushInterval: 600 }, (task) => sendAll(task, range(3))],
    ['for a flush', { flushInterval: 600 }, (task) => sendAll(task, range(3)).then(() => task.flush())],
    [
      'for keys, in turns',
      { flushEvery: 2, flushInterval: 600, groupBy: byParity },
      (task) => sendAll(task, [0, 2, 4, 6, 1, 3, 5, 7, 9, 11]),
    ],
    [
      'by priority',
      { flushEvery: 3 },
      async (task) => {
        for (const [at, priority] of ['low', 'normal', 'high'].entries())
          await sendAll(task, range(2, 10 * at), { priority });
      },
    ],
    [
      'for campaigns, in turns',
      { flushEvery: 2, flushInterval: 600 },
      async (task) => {
        await add(task, 'large', range(6));
        await add(task, 'small', range(3, 10));
        await add(task, 'urgent', range(2, 20), { priority: 'high' });
        await task.campaign('small').seal();
      },
    ],
    [
      'with requests outside a campaign first, and a resumed campaign last',
      { flushEvery: 2 },
      async (task) => {
        await add(task, 'resumed', range(4));
        await add(task, 'other', range(4, 10));
        await sendAll(task, range(4, 20));
        await task.campaign('resumed').pause();
        await task.campaign('resumed').resume();
      },
    ],
    [
      'for full keys, the smallest first, and equal ones by name',
      { flushEvery: 2, flushInterval: 600, groupBy: ({ args }) => args[0][0] },
      (task) => sendAll(task, ['a1', 'a2', 'a3', 'a4', 'c1', 'c2', 'b1', 'b2']),
    ],
    [
      'for full keys before flushed ones',
      { flushEvery: 2, flushInterval: 600, groupBy: ({ args }) => args[0][0] },
      (task) => sendAll(task, ['a1', 'b1', 'b2']).then(() => task.flush({ key: 'a' })),
    ],
    [
      'for the campaigns in a key, in the order in which they began',
      { flushEvery: 2, flushInterval: 600, groupBy: byParity },
      async (task) => {
        await add(task, 'first', [0, 2]);
        await add(task, 'second', [11, 13]);
        await add(task, 'first', [1, 3]);
      },
    ],
    [
      'with collapse keys',
      { flushEvery: 3 },
      (task) => task.delayMany([1, 2, 11, 3, 4, 21], (value) => ({ args: [value], collapseKey: value % 10 })),
    ],
  ])('%s', async (_, given, send) => {
    const options = { flushInterval: 0.1, ...given };
    const recorded = stage(options);
    await send(recorded.task);
    await recorded.app.drain();

    const [app, real] = [makeApp(redis), recorder()];
    await send(app.batches('task', options, real.handler));
    await startWorker(app, { concurrency: 1 });
    await expect.poll(real.values).toHaveLength(recorded.values().length);

    expect(recorded.batches()).toEqual(real.batches.map(({ trigger, values }) => `${trigger} ${values}`));
    expect(await app.taskNamed('task').stats()).toMatchObject({ waiting: 0 });
  });
});

describe('a drain', () => {
  test('skips to each countdown, eta and interval, with no timer', async () => {
    const { app, task, batches } = stage({ flushInterval: 30 });
    const eta = new Date(Date.now() + 86_400_000);
    await task.applyAsync(['tomorrow'], { eta });
    await task.applyAsync(['minute'], { countdown: 60 });
    await task.applyAsync(['soon'], { countdown: 20 });
    await task.delay('now');
    await task.applyAsync(['stale'], { expires: 10 });
    await task.applyAsync(['also tomorrow'], { eta });
    vi.useFakeTimers();
    onTestFinished(() => vi.useRealTimers());

    expect(await app.drain()).toEqual({ batches: 3, succeeded: 5, failed: 0, revoked: 1 });

    expect(batches()).toEqual(['interval now,soon', 'interval minute', 'interval tomorrow,also tomorrow']);
    expect(task.recorded).toEqual([]);
  });

  test('retries a batch together until its retries are spent, and a release spends none', async () => {
    let runs = 0;
    const { app, task, batches } = stage({ flushEvery: 3, maxRetries: 1 }, (requests) => {
      if (++runs === 1) return requests.map((request) => request.release());
      if (runs === 2) requests[0].resolve('sent');
      throw new Retry({ error: new TypeError('down') });
    });
    const group = await sendAll(task, range(3));

    expect(await app.drain()).toEqual({ batches: 3, succeeded: 1, failed: 2, revoked: 0 });

    expect(batches()).toEqual(['count 0,1,2', 'count 0,1,2', 'interval 1,2']);
    const failure = { state: 'FAILURE', error: { name: 'TypeError' } };
    expect(await group.settled()).toMatchObject([{ value: 'sent' }, failure, failure]);
  });

  test('does not retry a request that was replaced while it ran', async () => {
    const { app, task, values } = stage({}, async ([request]) => {
      if (request.args[0] === 'new') return;
      await task.applyAsync(['new'], { collapseKey: 1 });
      request.retry();
    });
    const old = await task.applyAsync(['old'], { collapseKey: 1 });
    await app.drain();
    expect(values()).toEqual(['old', 'new']);
    await expect(old.get()).rejects.toThrow(SupersededError);
  });

  test('fails alone a request for which groupBy throws, and flushes one key', async () => {
    const { app, task, batches } = stage({ groupBy: ({ args }) => args[0].toUpperCase() });
    await sendAll(task, ['a', null, 'b']);
    await task.flush({ key: 'B' });
    await app.drain();
    expect(batches()).toEqual(['manual b', 'interval a']);
    expect(task.recorded).toEqual([]);
  });

  test('runs a pipeline of campaigns and their callbacks to its end', async () => {
    const { app, task: save, batches } = stage({ flushEvery: 100 });
    const report = app.task('report', {});
    const saving = save.campaign('day', { onEnd: { task: report, args: ['boss'] } });
    const fetch = app.task('fetch', {}, (shop) => saving.add([`${shop}1`, `${shop}2`], toCall));
    const fetching = fetch.campaign('day', { onEnd: { task: app.task('seal', {}, () => saving.seal()) } });
    await fetching.add(['a', 'b'], toCall);
    await fetching.seal();
    expect(await fetching.progress()).toMatchObject({ state: 'sealed', pending: 2 });

    await app.drain();

    expect(batches()).toEqual(['manual a1,a2,b1,b2']);
    expect(report.recorded).toMatchObject([{ args: [{ name: 'day', state: 'finished', succeeded: 4 }, 'boss'] }]);
  });

  test('leaves a paused campaign until it is resumed, and runs nothing of a cancelled one', async () => {
    const { app, task, values } = stage();
    const [paused, cancelled] = ['paused', 'cancelled'].map((name) => task.campaign(name));
    for (const campaign of [paused, cancelled]) await campaign.add([campaign.name], toCall);
    await paused.pause();
    await cancelled.cancel();

    await app.drain();
    expect([values(), task.recorded.length]).toEqual([[], 1]);
    await paused.resume();
    await app.drain();

    expect(values()).toEqual(['paused']);
    expect(await cancelled.wait()).toMatchObject({ state: 'cancelled', revoked: 1 });
  });

  test('runs the children that a handler waits for, and keeps an exclusive task to one batch', async () => {
    const { app, task: child } = stage({}, (requests) => requests.map((one) => one.resolve(one.args[0] * 2)));
    const steps = [];
    const parent = app.task('parent', { exclusive: true }, async (value) => {
      steps.push(value);
      steps.push(await (await child.delay(value)).get());
    });
    await sendAll(parent, [1, 10]);
    await Promise.all([app.drain(), app.drain()]);
    expect(steps).toEqual([1, 2, 10, 20]);
  });

  test('ends even if a handler never lets go', async () => {
    const { app, task } = stage({}, ([request]) => request.release());
    const nested = await app.task('nested', {}, () => app.drain()).delay();
    const released = await task.delay();
    await app.drain();
    await expect(released.get()).rejects.toThrow('handed back 1000 times');
    await expect(nested.get()).rejects.toThrow('would wait for itself');

    const poll = app.task('poll', {}, () => void poll.applyAsync([], { countdown: 60 }));
    await poll.delay();
    await expect(app.drain()).rejects.toThrow('gave up at task "poll"');
  });

  test('fails a batch at its time limit, and goes on without its handler', async () => {
    const { app, task } = stage({ flushEvery: 1, timeLimit: 0.02 }, ([{ args }]) => args[0] && new Promise(() => {}));
    const stuck = await task.delay(1);
    await task.delay(0);
    expect(await app.drain()).toEqual({ batches: 2, succeeded: 1, failed: 1, revoked: 0 });
    await expect(stuck.get()).rejects.toMatchObject({ name: 'TimeLimitError' });
  });

  test('starts no batch of an exclusive task until a handler that ran past its time limit has returned', async () => {
    const late = gate();
    const options = { flushEvery: 1, timeLimit: 0.02, exclusive: true };
    const { app, task, values } = stage(options, ([{ args }]) => args[0] && late.opened);
    const stuck = await task.delay(1);
    await task.delay(0);
    const draining = app.drain();
    await expect(stuck.get()).rejects.toMatchObject({ name: 'TimeLimitError' });
    await nextTurn();
    expect(values()).toEqual([1]);
    late.open();
    expect(await draining).toMatchObject({ succeeded: 1, failed: 1 });
  });

  test('revokes a request whose expiry has passed since an earlier call', async () => {
    const { app, task, values } = stage({ flushEvery: 1 });
    await task.applyAsync([1], { eta: new Date(Date.now() + 60_000) });
    const expires = new Date(Date.now() + 5);
    await expect.poll(() => Date.now()).toBeGreaterThan(Number(expires));
    await task.applyAsync([2], { expires });
    expect(await app.drain()).toMatchObject({ revoked: 1 });
    expect(values()).toEqual([1]);
  });

  test('copes with many keys and many countdowns', async () => {
    const { app, task } = stage({ groupBy: ({ args }) => args[0] });
    await sendAll(task, range(10_000));
    await app.task('plain', {}, () => {}).delayMany(range(10_000), (countdown) => ({ args: [], countdown }));
    expect(await app.drain()).toMatchObject({ batches: 20_000, succeeded: 20_000 });
  });
});

test.each(['eager', 'record'])('%s: close() waits for a running handler before its functions', async (mode) => {
  const app = new App({ [mode]: true });
  const steps = [];
  let closing = Promise.resolve();
  const task = app
    .onClose(() => steps.push('closed'))
    .task('task', {}, async () => {
      await new Promise(setImmediate);
      closing = app.close();
      await new Promise(setImmediate);
      steps.push('handled');
    });
  await task.delay();
  if (mode === 'record') await app.drain();
  await closing;
  expect(steps).toEqual(['handled', 'closed']);
});

test.each(['redis', 'record'])('%s: an outcome reaches its caller while the handler goes on', async (mode) => {
  const { app, finish } = appIn(mode, redis);
  const task = app.batches('task', { flushEvery: 2 }, async ([first, second]) => {
    first.resolve('early');
    second.resolve(await task.result(first.id).get({ timeout: 10 }));
  });
  expect(await finish(await task.delay(), await task.delay())).toMatchObject([{ value: 'early' }, { value: 'early' }]);
});

test.each(['redis', 'record'])(
  '%s: ignoreResult leaves only failures, revokes and states in a campaign',
  async (mode) => {
    const { app, finish } = appIn(mode, redis);
    const task = app.task('task', { ignoreResult: true }, (value) => value ?? Promise.reject(new Error('no value')));
    const [succeeded, failed, revoked] = [await task.delay(1), await task.delay(), await task.delay(2)];
    const expired = await task.applyAsync([3], { expires: 0 });
    await task.campaign('one').add([4], (value) => ({ args: [value], id: 'own' }));
    await revoked.revoke();
    await finish();
    const peekAll = () =>
      Promise.all([succeeded, expired, failed, revoked, task.result('one/own')].map((one) => one.peek()));
    await expect
      .poll(async () => (await peekAll()).map(({ state, stage, value }) => value ?? stage ?? state))
      .toEqual(['unknown', 'unknown', 'FAILURE', 'REVOKED', 'SUCCESS']);
  },
);

test.each(['redis', 'record'])('%s: an outcome can be read after checkpoint()', async (mode) => {
  const { app, finish } = appIn(mode, redis);
  const task = app.batches('task', { flushEvery: 2 }, async ([first, second], { checkpoint }) => {
    first.resolve('early');
    await checkpoint();
    second.resolve((await task.result(first.id).peek()).value);
  });
  expect(await finish(await task.delay(), await task.delay())).toMatchObject([{ value: 'early' }, { value: 'early' }]);
});

describe.each(MODES)('%s', (mode) => {
  test('an id stays taken when its result is forgotten', async () => {
    const { app, finish } = appIn(mode, redis);
    const task = app.task('task', {}, () => 1);
    const result = await task.applyAsync([], { id: 'once' });
    await finish(result);
    await result.forget();
    expect(await task.applyAsync([], { id: 'once' })).toMatchObject({ duplicate: true });
  });

  test.each([true, false])("a call's ignoreResult: %s decides for a campaign's results too", async (ignoreResult) => {
    const { app, finish } = appIn(mode, redis);
    const campaign = app.task('task', { ignoreResult: !ignoreResult }, () => 1).campaign('one');
    await campaign.add([[]], (args) => ({ args, ignoreResult }));
    await campaign.seal();
    await finish();
    await campaign.wait();
    const values = [];
    for await (const { value } of campaign.results()) values.push(value);
    expect(values).toEqual([ignoreResult ? undefined : 1]);
  });
});
