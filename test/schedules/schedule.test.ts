import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { DateTime } from 'luxon';
import { describe, expect, onTestFinished, test } from 'vitest';
import { nextTick } from '../../dist/schedule/timetable.js';
import { makeApp, range, recorder, sendAll, startWorker, testPrefix, useRedis } from '../support/harness.js';

const redis = useRedis();

describe('daylight saving', () => {
  /** The local times of the ticks on one day, each found from a moment after the last, as a worker finds them. */
  function ticksOn(day, cron, timezone = 'America/New_York') {
    const start = DateTime.fromISO(day, { zone: timezone });
    const ticks = [];
    for (let atMs = nextTick({ cron, timezone }, start - 1, ''); atMs < start.plus({ days: 1 }).startOf('day'); ) {
      ticks.push(DateTime.fromMillis(atMs, { zone: timezone }).toFormat('HH:mmZZ'));
      atMs = nextTick({ cron, timezone }, atMs + 7, '');
    }
    return ticks;
  }
  const [shortDay, longDay] = ['2027-03-14', '2027-11-07'];

  test('a daily job runs once on each of the two days, at its local time', () => {
    expect(ticksOn(shortDay, '0 9 * * *')).toEqual(['09:00-04:00']);
    expect(ticksOn(longDay, '0 9 * * *')).toEqual(['09:00-05:00']);
  });

  test('a time that the clock skips runs once, just after', () => {
    expect(ticksOn(shortDay, '30 2 * * *')).toEqual(['03:00-04:00']);
    expect(ticksOn(shortDay, '0,30 2,3 * * *')).toEqual(['03:00-04:00', '03:30-04:00']);
    expect(ticksOn('2027-09-05', '0 0 * * *', 'America/Santiago')).toEqual(['01:00-03:00']);
    expect(ticksOn('2027-10-03', '15 2 * * *', 'Australia/Lord_Howe')).toEqual(['02:30+11:00']);
  });

  test('a time that the clock repeats runs once', () => {
    expect(ticksOn(longDay, '30 1 * * *')).toEqual(['01:30-04:00']);
    expect(ticksOn('2027-10-31', '30 2 * * *', 'Europe/Paris')).toEqual(['02:30+02:00']);
  });

  test.each([
    ['0 * * * *', 1],
    ['30 * * * *', 1],
    ['*/15 * * * *', 4],
  ])('"%s" runs for 25 hours on the long day and 23 on the short', (cron, eachHour) => {
    expect(new Set(ticksOn(longDay, cron)).size).toBe(25 * eachHour);
    expect(new Set(ticksOn(shortDay, cron)).size).toBe(23 * eachHour);
  });
});

test('with three workers, one of them killed, each tick fires once', async () => {
  const source = `
    import { App } from 'sheaf';
    const app = new App({ broker: '${redis.url}', prefix: '${testPrefix()}' });
    app.task('other', {}, () => {});
    app.schedule('often', { task: 'task', args: [1], cron: '* * * * * *' });
    await app.worker().start();
    console.log('started');`;
  const children = range(3).map(() => spawn(process.execPath, ['--input-type=module', '-e', source]));
  onTestFinished(() => children.map((child) => child.kill('SIGKILL')));
  await Promise.all(children.map((child) => once(createInterface(child.stdout), 'line')));
  const ticks = [];
  const app = makeApp(redis);
  app.batches('task', { flushEvery: 1 }, ([{ headers }]) => void ticks.push(headers.scheduledAt.getTime()));
  await startWorker(app);
  await expect.poll(() => ticks.length).toBeGreaterThanOrEqual(2);
  children[0].kill('SIGKILL');
  const before = ticks.length;
  await expect.poll(() => ticks.length).toBeGreaterThanOrEqual(before + 3);
  expect(ticks).toEqual(range(ticks.length).map((n) => ticks[0] + n * 1000));
});

function appWith(schedules, handler = () => {}) {
  const app = makeApp(redis, { timezone: 'Europe/Paris' });
  const task = app.batches('task', { flushInterval: 3600 }, handler);
  for (const [name, options] of Object.entries(schedules)) app.schedule(name, options);
  return { app, task };
}

test('a schedule flushes a task on the clock', async () => {
  const seen = recorder();
  const { app, task } = appWith({ digest: { flush: 'task', every: 0.2 } }, seen.handler);
  const group = await sendAll(task, [1, 2]);
  await startWorker(app);
  await group.get();
  expect(seen.batches).toMatchObject([{ values: [1, 2], trigger: 'manual' }]);
});

test('ticks that were missed while no worker ran are made up by one run', async () => {
  const { app, task } = appWith({ often: { task: 'task', every: 0.1 } });
  await (await startWorker(app)).stop();
  const { waiting } = await task.stats();
  await sleep(1000);
  const restartedAtMs = Date.now();
  await (await startWorker(app)).stop();
  const ticksSince = Math.ceil((Date.now() - restartedAtMs) / 100);
  expect((await task.stats()).waiting - waiting).toSatisfy((runs) => runs >= 1 && runs <= 1 + ticksSince);
});

test('schedules are listed from Redis alone, and one that is removed from the code stops', async () => {
  const daily = { task: 'task', cron: '0 9 * * *' };
  const before = appWith({ daily, often: { task: 'task', every: 0.05 } });
  const worker = await startWorker(before.app, { lease: 0.5 });
  await expect
    .poll(() => makeApp(redis).schedules())
    .toMatchObject([
      { name: 'often', task: 'task', action: 'call', every: 0.05, lastRun: expect.any(Date) },
      { name: 'daily', cron: '0 9 * * *', timezone: 'Europe/Paris', lastRun: null },
    ]);
  await worker.stop();
  await before.task.purge();

  const { app, task } = appWith({ daily });
  await startWorker(app, { lease: 0.5 });
  await expect.poll(() => app.schedules()).toMatchObject([{ name: 'daily' }]);
  expect(DateTime.fromJSDate((await app.schedules())[0].nextRun, { zone: 'Europe/Paris' }).hour).toBe(9);
  expect(await task.stats()).toMatchObject({ waiting: 0 });
});

test.each([
  [{ task: 'task' }, 'give either cron or every'],
  [{ every: 1 }, 'give either task or flush'],
  [{ task: 'task', cron: '' }, 'five fields'],
  [{ task: 'task', cron: '0 25 * * *' }, 'is not valid'],
  [{ task: 'task', cron: '0 0 30 2 *' }, 'is not valid'],
  [{ task: 'task', every: 1, timezone: 'Paris' }, 'IANA time zone'],
  [{ task: 'task', every: 1, args: [new Set()] }, 'args[0] is a Set instance'],
  [{ task: 'task', evry: 1 }, 'Did you mean "every"?'],
])('a bad schedule is refused when it is defined (%j)', (options, message) => {
  expect(() => appWith({ bad: options })).toThrow(message);
});
