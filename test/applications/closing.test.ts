import { setImmediate as nextTurn } from 'node:timers/promises';
import { App, ClosedError } from 'sheaf';
import { expect, test, vi } from 'vitest';
import { gate, makeApp, startWorker, testPrefix, useRedis } from '../support/harness.js';
import { toCall } from './support.js';

const redis = useRedis();

test('the functions are awaited one by one once the running batch has ended, the last added first', async () => {
  const app = makeApp(redis);
  const [started, steps] = [gate(), []];
  const task = app.task('task', {}, async () => {
    started.open();
    await expect.poll(() => worker.isHealthy).toBe(false);
    steps.push('handler');
  });
  app.onClose(() => steps.push('database'));
  app.onClose(() => nextTurn().then(() => steps.push('cache')));
  const worker = await startWorker(app, { shutdownTimeout: 30 });
  await task.delay();
  await started.opened;

  await app.close();

  expect(steps).toEqual(['handler', 'cache', 'database']);
});

test('a bulk send that is under way ends before its source is closed', async () => {
  const app = makeApp(redis);
  const steps = [];
  async function* rows() {
    for (const row of [1, 2, 3]) yield await nextTurn(row);
    steps.push('read');
  }
  app.onClose(() => steps.push('closed'));
  const sending = app.task('task', {}).delayMany(rows(), toCall);

  await app.close();

  expect([steps, (await sending).accepted]).toEqual([['read', 'closed'], 3]);
});

test('calls from a function are stored, even if it does not await them and middleware is slow', async () => {
  const app = makeApp(redis).use({ send: (_, next) => nextTurn().then(() => next()) });
  const task = app.task('task', {});
  app.onClose(() => void task.delay('not awaited')).onClose(() => task.delay('awaited'));

  await app.close();

  expect(await makeApp(redis).taskNamed('task').stats()).toMatchObject({ waiting: 2 });
});

test('a running handler and a function may still save and remove schedules, but not start a worker', async () => {
  const app = makeApp(redis);
  const [started, closing] = [gate(), gate()];
  const task = app.task('task', {}, async () => {
    started.open();
    await closing.opened;
    for (const name of ['kept', 'removed']) await app.saveSchedule(name, { task: 'other', every: 600 });
  });
  app.onClose(() => app.removeSchedule('removed'));
  app.onClose(() => expect(() => app.worker()).toThrow(ClosedError));
  await startWorker(app, { shutdownTimeout: 30 });
  await task.delay();
  await started.opened;

  const closed = app.close();
  closing.open();
  await closed;

  expect(await makeApp(redis).schedules()).toMatchObject([{ name: 'kept' }]);
  await expect(app.schedules()).rejects.toThrow(ClosedError);
});

test('a function that fails stops no other, and close() rejects once the app is closed', async () => {
  const app = new App({ broker: redis.url, prefix: testPrefix() });
  const [error, other] = [new Error('no database'), vi.fn()];
  app.onClose(other).onClose(() => Promise.reject(error));

  await expect(app.close()).rejects.toBe(error);

  await expect(app.close()).rejects.toBe(error);
  expect(other).toHaveBeenCalledOnce();
  await expect(app.sendTask('task')).rejects.toThrow(ClosedError);
});

test('several failures are all reported', async () => {
  const app = new App({ eager: true });
  const errors = [new Error('cache'), new Error('database')];
  for (const error of errors.toReversed()) app.onClose(() => Promise.reject(error));
  await expect(app.close()).rejects.toMatchObject({ errors, message: expect.stringContaining('cache; database') });
});

test('a second close() waits for the first, unless a function makes it', async () => {
  const app = new App({ eager: true });
  const [entered, leave, steps] = [gate(), gate(), []];
  app.onClose(async () => {
    await nextTurn();
    await app.close();
    entered.open();
    await leave.opened;
    steps.push('function');
  });
  void app.close();
  await entered.opened;
  const second = app.close().then(() => steps.push('second close'));
  await nextTurn();
  leave.open();

  await second;

  expect(steps).toEqual(['function', 'second close']);
});

test('a function may be added while the app closes, and is refused afterwards', async () => {
  const app = new App({ eager: true });
  const late = vi.fn();
  expect(() => app.onClose(Promise.resolve())).toThrow('must be a function');
  await app.onClose(() => app.onClose(late)).close();
  expect(late).toHaveBeenCalledOnce();
  expect(() => app.onClose(late)).toThrow(ClosedError);
});
