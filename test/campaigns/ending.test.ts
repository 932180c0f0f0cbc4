import { CampaignError, TimeoutError } from 'sheaf';
import { describe, expect, test } from 'vitest';
import { HOUR_MS, shiftClock } from '../support/engine.js';
import { gate, keysOf, makeApp, range, useRedis } from '../support/harness.js';
import { caller, echo } from '../support/stage.js';
import {
  BUFFERS,
  decline,
  ended,
  HELD,
  REPORTS,
  resultsOf,
  startReports,
  startTask,
  toCall,
  withId,
} from './support.js';

const redis = useRedis();

describe.each(BUFFERS)('%s', (_, keys) => {
  test('a seal makes the last, short batch due, and the ending has the counts', async () => {
    const { task, sizes } = await startTask(redis, { ...keys, flushEvery: 10, flushInterval: 600 });
    const reports = await startReports(redis);
    const spring = task.campaign('spring', { onEnd: { task: reports.task, args: ['owner', new Date(0)] } });
    expect(await spring.add(range(25), toCall)).toEqual({ accepted: 25, duplicates: 0 });
    await expect.poll(() => spring.progress()).toMatchObject({ state: 'open', pending: 5 });
    await spring.seal();
    const ending = { task: 'task', name: 'spring', round: 1, state: 'finished', paused: false, ...ended(25) };
    expect(await spring.wait()).toEqual(ending);
    expect(await spring.progress()).toEqual({ state: 'finished', paused: false, ...ended(25) });
    expect(sizes()).toEqual([10, 10, 5]);
    await expect.poll(() => reports.calls).toEqual([[ending, 'owner', new Date(0)]]);
  });

  test('3 of 103 fail for good, and once they are replayed a second round calls back', async () => {
    let isBroken = true;
    const { task } = await startTask(redis, { ...keys, flushInterval: 0.01 }, (requests) =>
      decline(requests.filter(({ args }) => isBroken && args[0] >= 100)),
    );
    const reports = await startReports(redis);
    const spring = task.campaign('spring', REPORTS);
    await spring.add(range(103), toCall);
    await spring.seal();
    expect(await spring.wait()).toMatchObject({ state: 'finished', round: 1, ...ended(100, 3) });
    isBroken = false;
    expect(await task.deadLetters.retry({ campaign: 'spring' })).toEqual({ retried: 3, skipped: 0 });
    expect(await spring.wait()).toMatchObject({ state: 'finished', round: 2, ...ended(103) });
    await expect.poll(reports.endings).toMatchObject([ended(100, 3), { round: 2, ...ended(103) }]);
  });

  test('counts are exact through retries, releases, splits, expiry, revokes and purges', async () => {
    const released = new Set();
    const options = { ...keys, flushEvery: 20, flushInterval: 0.02, retryDelay: 0, splitOnError: true };
    const { task } = await startTask(redis, options, (requests) => {
      if (requests.some(({ args }) => args[0] === 3)) throw new Error('a bad row');
      for (const request of requests) {
        const [value] = request.args;
        if (value % 5 === 0 && request.retries < 2) request.retry();
        if (value % 7 === 1 && !released.has(value) && released.add(value)) request.release();
      }
    });
    const spring = task.campaign('spring');
    await spring.add(range(50), (value) => (value % 2 ? withId(value) : toCall(value)));
    await spring.add(range(4, 50), (value) => ({ args: [value], expires: new Date(0) }));
    await spring.add(range(6, 60), (value) => ({ ...withId(value), countdown: 600 }));
    await spring.seal();
    await expect.poll(() => spring.progress()).toMatchObject({ pending: 6, succeeded: 49, failed: 1, revoked: 4 });
    expect(await task.result('spring/60').revoke()).toBe(true);
    expect(await task.purge()).toBe(5);
    expect(await spring.progress()).toMatchObject({ state: 'finished', ...ended(49, 1, 10) });
  });
});

test('there is no callback before the seal, though workers finish all that was added', async () => {
  const { task } = await startTask(redis, { flushEvery: 1 });
  const reports = await startReports(redis);
  const spring = task.campaign('spring', REPORTS);
  for (const value of range(3)) {
    await spring.add([value], toCall);
    await expect.poll(() => spring.progress()).toMatchObject({ state: 'open', ...ended(value + 1) });
  }
  expect(await reports.endings()).toEqual([]);
  await Promise.all([spring.seal(), spring.seal()]);
  await expect.poll(reports.endings).toMatchObject([ended(3)]);
});

test('the callback waits for a request that waits for its retry', async () => {
  const { task } = await startTask(redis, { retryDelay: 600 }, ([first]) => first.retries === 0 && first.retry());
  const reports = await startReports(redis);
  const spring = task.campaign('spring', REPORTS);
  await spring.add(range(3), toCall);
  await spring.seal();
  await expect.poll(() => spring.progress()).toMatchObject({ state: 'sealed', pending: 1, succeeded: 2 });
  expect(await reports.endings()).toEqual([]);
  await shiftClock(redis, HOUR_MS);
  await expect.poll(reports.endings).toMatchObject([ended(3)]);
});

test('an empty campaign ends when it is sealed, and calls back though its task has no worker', async () => {
  const reports = await startReports(redis);
  await caller(redis).campaign('empty', REPORTS).seal();
  expect(await reports.endings()).toMatchObject([{ name: 'empty', state: 'finished', ...ended(0) }]);
});

test.each([
  ['a revoke', (task) => task.result('spring/1').revoke()],
  ['a purge', (task) => task.purge()],
  ['a cancel', (task) => task.campaign('spring').cancel()],
])('%s that ends a campaign calls back though its task has no worker', async (_, end) => {
  const [task, reports] = [caller(redis), await startReports(redis)];
  const spring = task.campaign('spring', REPORTS);
  await spring.add([1], withId);
  await spring.seal();
  await end(task);
  expect(await reports.endings()).toMatchObject([ended(0, 0, 1)]);
});

test('a replay of many steps is one round, however quick the workers are', async () => {
  let isBroken = true;
  const { task } = await startTask(redis, { flushEvery: 50, flushInterval: 0 }, (all) => isBroken && decline(all));
  const reports = await startReports(redis);
  const spring = task.campaign('spring', REPORTS);
  const others = task.campaign('others');
  for (const value of range(4)) {
    await spring.add([value], toCall);
    await others.add(range(600), toCall);
    await expect.poll(() => task.stats()).toMatchObject({ dead: 601 * (value + 1) });
  }
  await spring.seal();
  isBroken = false;
  await task.deadLetters.retry('all');
  expect(await spring.wait()).toMatchObject({ round: 2, ...ended(4) });
  await expect.poll(reports.endings).toMatchObject([{ round: 1 }, { round: 2 }]);
});

test('a seal flushes no key that the campaign is not in', async () => {
  const { task, values } = await startTask(redis, { ...HELD, groupBy: ({ args }) => args[0][0] });
  await task.delayMany(['a outside', 'b outside'], toCall);
  const spring = task.campaign('spring');
  await spring.add(['a inside', 'c inside'], toCall);
  await spring.seal();
  await spring.wait();
  expect(values().sort()).toEqual(['a inside', 'a outside', 'c inside']);
  expect(await task.stats()).toMatchObject({ waiting: 1 });
});

test('a seal reaches more keys than one step does', async () => {
  const { task, sizes } = await startTask(redis, { ...HELD, groupBy: ({ args }) => String(args[0] % 900) });
  const spring = task.campaign('spring');
  await spring.add(range(2_700), toCall);
  await expect.poll(() => task.status()).toMatchObject({ keys: 900 });
  await spring.seal();
  expect(await spring.wait()).toMatchObject(ended(2_700));
  expect(sizes()).toEqual(Array(900).fill(3));
});

test('500 accounts fan out to rows, and one report follows, which knows of the account that failed', async () => {
  const app = makeApp(redis);
  const reports = [];
  const report = app.task('report', {}, async (rowsEnding) => {
    reports.push({ rows: rowsEnding.succeeded, accounts: await accounts.campaign('tonight').progress() });
  });
  const rows = app.batches('rows', { flushEvery: 100 }, () => {});
  const sealRows = app.task('seal-rows', {}, ({ name }) => rows.campaign(name).seal());
  const accounts = app.task('accounts', {}, async function (account) {
    if (account === 7) throw new Error('no such account');
    await rows.campaign(this.request.campaign).add(range(3), (row) => withId(`${account}:${row}`));
  });
  await app.worker().start();
  await rows.campaign('tonight', { onEnd: { task: report } }).add([], toCall);
  const tonight = accounts.campaign('tonight', { onEnd: { task: sealRows } });
  await tonight.add(range(500), withId);
  await tonight.seal();
  await expect.poll(() => reports).toMatchObject([{ rows: 1_497, accounts: ended(499, 1) }]);
});

describe('a campaign that nobody seals', () => {
  test('runs what it holds, and then ends as abandoned and takes no more', async () => {
    const { task, sizes } = await startTask(redis, HELD);
    const reports = await startReports(redis);
    const spring = task.campaign('spring', { ...REPORTS, abandonAfter: 600 });
    await spring.add(range(3), withId);
    await shiftClock(redis, HOUR_MS);
    await expect.poll(reports.endings).toMatchObject([{ state: 'abandoned', ...ended(3) }]);
    expect(sizes()).toEqual([3]);
    await expect(spring.add([4], withId)).rejects.toThrow('was abandoned');
  });

  test('ends for a caller who waits, with no worker', async () => {
    const spring = caller(redis).campaign('spring', { abandonAfter: 0.2 });
    await spring.add([], toCall);
    expect(await spring.wait()).toMatchObject({ state: 'abandoned' });
  });

  test('stays open while someone adds to it', async () => {
    const spring = caller(redis).campaign('spring', { abandonAfter: 5_400 });
    for (const hours of range(3)) {
      await spring.add([], toCall);
      await shiftClock(redis, (hours + 1) * HOUR_MS);
    }
    expect(await spring.progress()).toMatchObject({ state: 'open' });
  });
});

describe('ids and results', () => {
  const SHORT = { app: { resultExpires: 600 } };

  test('last for as long as the campaign runs, however long that is', async () => {
    const { task, values } = await startTask(redis, { flushEvery: 2 }, echo, SHORT);
    const spring = task.campaign('spring');
    await spring.add(range(2), withId);
    await expect.poll(() => spring.progress()).toMatchObject(ended(2));
    await shiftClock(redis, HOUR_MS);
    expect(await spring.add(range(4), withId)).toEqual({ accepted: 2, duplicates: 2 });
    await expect.poll(() => spring.progress()).toMatchObject(ended(4));
    expect(await task.result('spring/1').get()).toBe(1);
    expect(values()).toEqual(range(4));
  });

  test.each([
    ['finished', (spring) => spring.seal()],
    ['cancelled', (spring) => spring.cancel()],
  ])('go resultExpires after it has %s, which leaves no key and frees the name', async (_, end) => {
    const { task } = await startTask(redis, { ...HELD, groupBy: ({ args }) => args[0] % 3 }, echo, SHORT);
    const reports = await startReports(redis);
    const spring = task.campaign('spring', { ...REPORTS, priority: 'low' });
    await spring.add(range(20), (value) => (value % 2 ? withId(value) : toCall(value)));
    await end(spring);
    await spring.wait();
    await expect.poll(reports.endings).toHaveLength(1);
    await shiftClock(redis, HOUR_MS);
    const isOfTask = /^(meta|lane|leases|idle|expiries|(worker|receipt|history):.*)$/;
    await expect.poll(async () => (await keysOf(redis, 'task')).filter((key) => !isOfTask.test(key))).toEqual([]);
    await expect(spring.progress()).rejects.toThrow(CampaignError);
    expect(await task.result('spring/1').peek()).toMatchObject({ stage: 'unknown' });
    expect(await task.campaign('spring').add([1], withId)).toEqual({ accepted: 1, duplicates: 0 });
  });

  test('a letter outlives its campaign, and then runs outside any', async () => {
    let isBroken = true;
    const { task } = await startTask(redis, { flushEvery: 1 }, (all) => (isBroken ? decline(all) : echo(all)), SHORT);
    await task.campaign('spring').add([1], withId);
    await task.campaign('spring').seal();
    await task.campaign('spring').wait();
    await shiftClock(redis, HOUR_MS);
    isBroken = false;
    const next = task.campaign('spring');
    await next.add([], toCall);
    // The name now selects only the new campaign's letters.
    expect(await task.deadLetters.retry({ campaign: 'spring' })).toEqual({ retried: 0, skipped: 0 });
    expect(await task.deadLetters.retry(['spring/1'])).toEqual({ retried: 1, skipped: 0 });
    expect(await task.result('spring/1').get()).toBe(1);
    expect(await next.progress()).toMatchObject(ended(0));
    expect(await resultsOf(next)).toEqual([]);
    expect(await next.add([1], withId)).toEqual({ accepted: 1, duplicates: 0 });
  });

  test('a letter of a cancelled campaign is never replayed, even once the campaign has gone', async () => {
    const { task } = await startTask(redis, { flushEvery: 1 }, decline, SHORT);
    const spring = task.campaign('spring');
    await spring.add([1], withId);
    await expect.poll(() => spring.progress()).toMatchObject({ failed: 1 });
    await spring.cancel();
    await shiftClock(redis, HOUR_MS);
    await expect(spring.progress()).rejects.toThrow(CampaignError);
    expect(await task.deadLetters.retry('all')).toEqual({ retried: 0, skipped: 1 });
  });
});

describe('wait()', () => {
  test('sends the callback of an ending that another call caused, if the task has no worker', async () => {
    const reports = await startReports(redis);
    const spring = caller(redis).campaign('spring', { ...REPORTS, abandonAfter: 600 });
    await spring.add([], toCall);
    await shiftClock(redis, HOUR_MS);
    await expect(spring.add([1], toCall)).rejects.toThrow('was abandoned');
    await spring.wait();
    expect(await reports.endings()).toMatchObject([{ state: 'abandoned' }]);
  });

  test('says at its timeout why the campaign has not ended', async () => {
    const spring = caller(redis).campaign('spring');
    await spring.add(range(2), toCall);
    const waiting = spring.wait({ timeout: 0 });
    await expect(waiting).rejects.toThrow(TimeoutError);
    await expect(waiting).rejects.toThrow('It is not sealed, and 2 of its 2 requests are pending.');
  });

  test('follows its signal, and ends when the app is closed', async () => {
    const app = makeApp(redis);
    const spring = app.taskNamed('task').campaign('spring');
    await spring.add([1], toCall);
    await expect(spring.wait({ signal: AbortSignal.timeout(20) })).rejects.toThrow('aborted');
    const closed = expect(spring.wait()).rejects.toThrow('closed');
    await app.close();
    await closed;
  });

  test('in a handler lends its slot to the campaign', async () => {
    const app = makeApp(redis);
    const done = gate();
    const child = app.task('child', {}, () => {});
    const parent = app.task('parent', {}, async () => {
      await child.campaign('part').add(range(3), toCall);
      await child.campaign('part').seal();
      done.open(await child.campaign('part').wait());
    });
    await app.worker({ concurrency: 1 }).start();
    await parent.delay();
    expect(await done.opened).toMatchObject(ended(3));
  });
});
