import { expect, test } from 'vitest';
import { gate, makeApp, recorder, serve, startWorker, useRedis } from '../support/harness.js';
import { appModule, ask, project, rowsOf, run } from './support.js';

const redis = useRedis();
const NEVER = { flushEvery: 10, flushInterval: 600 };
const add = (...args) => ['schedules', 'add', ...args];

test('a saved schedule sends its arguments as they were typed, until it is removed', async () => {
  const seen = [];
  const task = await serve(redis, { flushEvery: 1 }, (requests) => void seen.push(...requests));
  const flags = ['--kwargs', '{"k":[]}', '--every', '0.1'];
  const saved = await ask(redis, add('poll', 'task', '-1', '"two"', '9007199254740993', ...flags));
  expect(saved).toMatchObject({ name: 'poll', task: 'task', action: 'call', every: 0.1, stored: true });
  await expect.poll(() => seen.length).toBeGreaterThan(0);
  expect([seen[0].args, seen[0].kwargs]).toEqual([[-1, 'two', 9007199254740993n], { k: [] }]);

  const unconfirmed = await run(redis, ['schedules', 'remove', 'poll']);
  expect(unconfirmed).toMatchObject({ code: 2, stderr: expect.stringContaining('--yes') });
  expect(await task.app.schedules()).toHaveLength(1);
  expect(await ask(redis, ['schedules', 'remove', 'poll', '--yes'])).toEqual({ name: 'poll', removed: true });
  expect((await run(redis, ['schedules'])).stdout).toBe('No schedules.\n');
});

test('--flush flushes the task', async () => {
  const seen = recorder();
  const task = await serve(redis, NEVER, seen.handler);
  await task.delay(1);
  await ask(redis, add('sweep', 'task', '--flush', '--every', '0.1'));
  await expect.poll(() => seen.batches).toMatchObject([{ values: [1], trigger: 'manual' }]);
});

test("--priority puts a tick's request before those that were waiting", async () => {
  const seen = recorder();
  const task = await serve(redis, { flushEvery: 1 }, seen.handler, 1, { concurrency: 1 });
  await task.pause();
  await task.delay('earlier');
  await ask(redis, add('poll', 'task', '"tick"', '--every', '0.1', '--priority', 'high', '--overlap', 'skip'));
  await expect.poll(() => task.stats()).toMatchObject({ waiting: 2 });
  await task.resume();
  await expect.poll(() => seen.values()[0]).toBe('tick');
});

test('--expires revokes the requests of ticks that do not start in time', async () => {
  const seen = recorder();
  const task = await serve(redis, { flushEvery: 1_000, flushInterval: 0.3 }, seen.handler);
  const revoked = gate();
  task.worker.on('requestRevoked', revoked.open);
  await ask(redis, add('poll', 'task', '--every', '0.5', '--expires', '0.05'));
  await revoked.opened;
  expect(seen.batches).toEqual([]);
});

test('adding under the same name replaces the schedule, and says that no worker will fire it', async () => {
  await ask(redis, add('report', 'task', '--every', '60'));
  expect(await run(redis, add('report', 'task', '--cron', '0 9 * * *', '--timezone', 'Asia/Tokyo'))).toEqual({
    code: 0,
    stdout: expect.stringMatching(/^Saved schedule "report". It next runs at \S+T00:00:00Z.\n$/),
    stderr: expect.stringContaining('has no worker'),
  });
  expect(await ask(redis, ['schedules', 'list'])).toMatchObject([{ cron: '0 9 * * *', timezone: 'Asia/Tokyo' }]);
});

test('the list tells saved schedules from those in code, and shows skips', async () => {
  const app = makeApp(redis);
  app.schedule('poll', { task: app.batches('task', NEVER, () => {}), cron: '0 3 1 1 *' });
  await startWorker(app);
  await expect.poll(() => app.schedules()).toHaveLength(1);
  expect(await run(redis, ['schedules', 'remove', 'poll', '--yes'])).toMatchObject({
    code: 2,
    stderr: expect.stringContaining("is in your workers' code"),
  });

  expect((await run(redis, add('poll', 'task', '--every', '0.1', '--overlap', 'skip'))).stderr).toContain('Both fire');
  await expect.poll(async () => (await app.schedules())[0].skipped).toBeGreaterThan(0);
  expect(rowsOf((await run(redis, ['schedules'])).stdout)).toMatchObject([
    { SCHEDULE: 'poll', SOURCE: 'saved', SKIPPED: expect.stringMatching(/^[1-9]\d*, last at \S+Z$/) },
    { SCHEDULE: 'poll', SOURCE: 'code', SKIPPED: '-' },
  ]);
});

test('a wrong command line changes nothing', async () => {
  const app = makeApp(redis);
  await app.saveSchedule('nightly', { task: 'send-email', every: 600 });
  const cwd = project({
    'tasks.js': appModule(`import { z } from 'zod';\napp.task('send-email', { schema: [z.number()] });`),
  });
  for (const [args, message] of [
    [add('new', 'send-emial', '--every', '60'), 'Did you mean "send-email"?'],
    [add('new', 'send-email'), 'give --cron or --every'],
    [add('new', 'send-email', '--every', '60', '--cron', '* * * * *'), 'cannot be used with'],
    [add('new', 'send-email', '--cron', '61 * * * *'), 'is not valid'],
    [add('new', 'send-email', '1', '--flush', '--every', '60'), '--flush takes no arguments'],
    [add('new', 'send-email', '--flush', '--overlap', 'skip', '--every', '60'), 'cannot be used with'],
    [['-A', 'tasks.js', ...add('new', 'send-email', '"one"', '--every', '60')], 'args[0]'],
    [['schedules', 'remove', 'nigthly', '--yes'], 'Did you mean "nightly"?'],
  ]) {
    expect(await run(redis, args, { cwd })).toEqual({ code: 2, stdout: '', stderr: expect.stringContaining(message) });
  }
  expect(await app.schedules()).toMatchObject([{ name: 'nightly' }]);
});
