import { expect, test, vi } from 'vitest';
import { makeApp, startWorker, useRedis } from '../support/harness.js';

const redis = useRedis();

test('an app hears the workers that it has, and those that it makes later', async () => {
  const app = makeApp(redis);
  const [early, late] = ['early', 'late'].map((name) => app.task(name, {}, (value) => value));
  const first = await startWorker(app, { tasks: [early] });
  const heard = [];
  app.on('requestSuccess', function ({ task, value }) {
    heard.push([this.id, task, value]);
  });
  const second = await startWorker(app, { tasks: [late] });

  await (await early.delay(1)).get();
  await (await late.delay(2)).get();
  await app.close();

  expect(heard).toEqual([
    [first.id, 'early', 1],
    [second.id, 'late', 2],
  ]);
});

test('a listener that removes itself hears no more, and the next one misses nothing', async () => {
  const app = makeApp(redis);
  const task = app.task('task', {}, () => {});
  const once = vi.fn(() => app.off('batchStart', once));
  const always = vi.fn();
  app.on('batchStart', once).on('batchStart', always);
  await startWorker(app);

  for (const value of [1, 2]) await (await task.delay(value)).get();

  expect([once.mock.calls.length, always.mock.calls.length]).toEqual([1, 2]);
});

test('a listener that throws or rejects is logged, and harms no batch', async () => {
  const app = makeApp(redis);
  const task = app.task('task', {}, () => 'done');
  app.on('batchStart', () => {
    throw new Error('at once');
  });
  app.on('batchStart', () => Promise.reject(new Error('later')));
  await startWorker(app);

  expect(await (await task.delay()).get()).toBe('done');
  expect(app.logged).toEqual([
    'a listener for "batchStart" threw Error: at once',
    'a listener for "batchStart" threw Error: later',
  ]);
});

test('a misspelt event and a missing listener are refused', () => {
  const app = makeApp(redis);
  expect(() => app.on('batchFailed', () => {})).toThrow('unknown event "batchFailed". Did you mean "batchFailure"?');
  expect(() => app.on('batchEnd')).toThrow('the listener must be a function');
});

test.each([
  ['is used by an app with no logger', { logger: undefined }, [0, 1]],
  ["leaves an app's own logger in place", {}, [1, 0]],
])('a default logger %s', async (_, options, counts) => {
  const app = makeApp(redis, options);
  const error = vi.fn();
  app.configure({ defaultLogger: { warn: error, error } });
  const task = app.task('task', {}, () => {});
  app.on('batchStart', () => Promise.reject(new Error('logged')));
  await startWorker(app);

  await (await task.delay()).get();

  expect([app.logged.length, error.mock.calls.length]).toEqual(counts);
});
