import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, test } from 'vitest';
import { HOUR_MS, shiftClock, startTask } from '../support/engine.js';
import { gate, keysOf, makeApp, range, startWorker, useRedis } from '../support/harness.js';

const redis = useRedis();

const EACH = { flushEvery: 1 };

/** Starts workers, and gives the `scheduledAt` of each request that they run. */
async function startTicks(count = 1) {
  const ticks = [];
  const handler = ([request]) => ticks.push(Number(request.headers.scheduledAt));
  const [first] = await Promise.all(range(count).map(() => startTask(redis, EACH, handler)));
  return { ...first, ticks };
}

test('ten processes that save one schedule as they boot make one schedule, with no tick lost or doubled', async () => {
  const { app, ticks } = await startTicks(3);
  for (const _ of range(10)) {
    await makeApp(redis).saveSchedule('report', { task: 'task', every: 0.5 });
    await sleep(130);
  }
  await expect.poll(() => ticks.length).toBeGreaterThanOrEqual(5);
  const first = Math.min(...ticks);
  expect(ticks.slice(0, 5).sort()).toEqual(range(5).map((step) => first + step * 500));
  expect(await app.schedules()).toMatchObject([{ name: 'report', stored: true, every: 0.5 }]);
});

test('it keeps its arguments as they were given, with its priority and its expiry', async () => {
  const args = [[], {}, new Date(0), 2n ** 70n, 0.1 + 0.2, 'tab\t"é😀', undefined];
  const app = makeApp(redis);
  await app.saveSchedule('report', { task: 'task', args, kwargs: { empty: [] }, every: 600, priority: 'high' });
  await app.saveSchedule('stale', { task: 'task', every: 600, expires: 0 });
  const seen = [];
  const { task } = await startTask(redis, { flushEvery: 3, flushInterval: 86_400 }, (requests) =>
    seen.push(...requests),
  );
  await task.delay('normal');
  await shiftClock(redis, HOUR_MS);
  await expect.poll(() => seen.map((request) => request.args)).toEqual([args, ['normal']]);
  expect([seen[0].kwargs, seen[0].headers.schedule]).toEqual([{ empty: [] }, 'report']);
});

test('it is apart from one in code with the same name, which neither saving nor removing touches', async () => {
  const { app, values } = await startTask(redis, EACH);
  app.schedule('report', { task: 'task', args: ['code'], every: 0.1 });
  await app.saveSchedule('report', { task: 'task', args: ['saved'], every: 0.1 });
  await expect.poll(() => new Set(values())).toEqual(new Set(['code', 'saved']));
  expect([await app.removeSchedule('report'), await app.removeSchedule('report')]).toEqual([true, false]);
  expect(await app.schedules()).toMatchObject([{ name: 'report', stored: false }]);
  expect((await keysOf(redis, 'task')).filter((key) => key.startsWith('saved'))).toEqual([]);
});

test('saving it with other options replaces it, also under another task', async () => {
  const { app, values } = await startTask(redis, EACH);
  await app.saveSchedule('report', { task: 'other', cron: '0 9 * * *', timezone: 'Asia/Tokyo' });
  await app.saveSchedule('report', { task: 'task', args: [1], every: 86_400 });
  await app.saveSchedule('report', { task: 'task', args: [2], every: 0.1 });
  await expect.poll(() => values()[0]).toBe(2);
  expect(await app.schedules()).toMatchObject([{ task: 'task', every: 0.1 }]);
});

test('calls that cross leave at most one schedule of a name, which can be removed', async () => {
  const app = makeApp(redis);
  const save = (task) => app.saveSchedule('report', { task, every: 600 });
  for (const cross of [() => app.removeSchedule('report'), () => save('other')]) {
    await Promise.all([save('task'), cross()]);
    expect((await app.schedules()).length).toBeLessThanOrEqual(1);
    await app.removeSchedule('report');
    expect(await app.schedules()).toEqual([]);
  }
});

test('ticks that were missed make one run, and a step back of the clock stalls nothing', async () => {
  await makeApp(redis).saveSchedule('report', { task: 'task', every: 600 });
  await shiftClock(redis, 10 * HOUR_MS);
  const { ticks, app } = await startTicks();
  await expect.poll(() => ticks.length).toBe(1);
  await shiftClock(redis, 0);
  await app
    .taskNamed('task')
    .delay()
    .then((request) => request.get());
  await shiftClock(redis, HOUR_MS);
  await expect.poll(async () => (await app.schedules())[0].nextRun - Date.now()).toBeLessThan(2 * HOUR_MS);
  await shiftClock(redis, 2 * HOUR_MS);
  await expect.poll(() => ticks.filter(Boolean).length).toBe(2);
});

test('it can flush', async () => {
  const { app, task, batches } = await startTask(redis, { flushEvery: 10, flushInterval: 600 });
  await task.delay(1);
  await app.saveSchedule('digest', { flush: task, every: 0.1 });
  await expect.poll(() => batches).toMatchObject([{ values: [1], trigger: 'manual' }]);
});

test('schedules that are not due cost an idle worker no commands, however many there are', async () => {
  const { app } = await startTask(redis, EACH, undefined, { lease: 600 });
  await Promise.all(range(500).map((at) => app.saveSchedule(`report ${at}`, { task: 'task', cron: '0 0 29 2 *' })));
  const commandsInASecond = async () => {
    await redis.client.config('RESETSTAT');
    await sleep(1_000);
    return Number(/total_commands_processed:(\d+)/.exec(await redis.client.info('stats'))[1]);
  };
  await expect.poll(commandsInASecond).toBeLessThan(100);
  expect(await app.schedules()).toHaveLength(500);
});

describe.each([
  ['in code', (app, options) => app.schedule('report', options)],
  ['that is saved', (app, options) => app.saveSchedule('report', options)],
])('a schedule %s', (_, define) => {
  test("with overlap: 'skip' drops the ticks during a long run, and makes no burst after it", async () => {
    const busy = gate();
    const ticks = [];
    const { app } = await startTask(redis, EACH, ([request]) => ticks.push(request.headers.scheduledAt) && busy.opened);
    await define(app, { task: 'task', every: 0.2, overlap: 'skip' });
    await expect.poll(async () => (await app.schedules())[0]?.skipped).toBeGreaterThanOrEqual(4);
    expect(ticks).toHaveLength(1);
    const [{ lastSkip, overlap }] = await app.schedules();
    busy.open();
    await expect.poll(() => ticks.length).toBeGreaterThan(1);
    expect(Number(ticks[1])).toBeGreaterThan(Number(lastSkip) - 1);
    expect(overlap).toBe('skip');
  });

  test.each([
    ['runs if the last of them is recent', 0.5, { succeeded: 1, revoked: 0 }],
    ['expires if even the last is too old', 2, { succeeded: 0, revoked: 1 }],
  ])('with expires, the run for missed ticks %s', async (_, lateHours, expected) => {
    const DAY_MS = 24 * HOUR_MS;
    const app = makeApp(redis);
    const ended = { succeeded: 0, revoked: 0 };
    app.task('task', {}, () => void ended.succeeded++);
    app.on('requestRevoked', () => ended.revoked++);
    const midnightMs = Math.ceil(Date.now() / DAY_MS) * DAY_MS;
    const setClockTo = (atMs) => shiftClock(redis, atMs - Date.now());
    await setClockTo(midnightMs + HOUR_MS);
    await define(app, { task: 'task', cron: '0 0 * * *', expires: 3600 });
    await (await startWorker(app)).stop();

    await setClockTo(midnightMs + 5 * DAY_MS + lateHours * HOUR_MS);
    await startWorker(app);

    await expect.poll(() => ended).toEqual(expected);
  });

  test.each([
    [{ task: 'task', every: 1, overlap: 'never' }, 'overlap must be "allow" or "skip"'],
    [{ flush: 'task', every: 1, overlap: 'skip' }, 'a flush takes no overlap'],
    [{ task: 'task', every: 1, expires: 'soon' }, 'expires must be'],
    [{ task: 'task', every: 1, args: [() => {}] }, 'args[0]'],
  ])('with bad options is refused, and nothing is stored (%#)', async (options, message) => {
    const app = makeApp(redis);
    await expect(async () => define(app, options)).rejects.toThrow(message);
    expect(await app.schedules()).toEqual([]);
  });
});
