import { App, Batches, OptionError, Task } from 'sheaf';
import { expect, test } from 'vitest';

const eagerApp = () => new App({ eager: true });

test.each([
  [{ flush_every: 5 }, 'task "send": unknown option "flush_every". Did you mean "flushEvery"?'],
  [{ flushIntervall: 5 }, 'Did you mean "flushInterval"?'],
  [{ acks_late: true }, 'Did you mean "acksLate"?'],
  [{ urgency: 1 }, 'The options are flushEvery'],
  [{ flushEvery: 0 }, 'flushEvery must be a whole number of 1 or more, or Infinity, not 0'],
  [{ flushEvery: '10' }, "not '10'"],
  [{ flushInterval: -1 }, 'flushInterval must be a number of seconds or a luxon Duration'],
  [{ flushInterval: Number.NaN }, 'flushInterval must be'],
  [{ flushBytes: 65 * 2 ** 20 }, '64 MiB'],
  [{ rateLimit: '10/s' }, 'like { requests: "100/s" }'],
  [{ rateLimit: { requests: '10/w' } }, 'a whole count and a unit'],
  [{ rateLimit: { request: '10/s' } }, 'Did you mean "requests"?'],
  [{ flushEvery: 50, rateLimit: { requests: '20/s' } }, 'flushEvery (50) is above rateLimit.requests (20)'],
  [{ maxWaiting: 5 }, 'flushEvery (10) is above maxWaiting (5)'],
  [{ schema: [{}] }, 'a Standard Schema for each argument'],
  [() => {}, 'options must be an object'],
])('a bad task option is refused at definition (%j)', (options, message) => {
  expect(() => eagerApp().batches('send', options)).toThrow(OptionError);
  expect(() => eagerApp().batches('send', options)).toThrow(message);
});

test.each([
  [{ backend: 'redis://127.0.0.1/1' }, 'same atomic step'],
  [{ broker_url: 'redis://127.0.0.1' }, 'Did you mean "broker"?'],
  [{ timezone: 'Mars/Olympus' }, 'IANA time zone'],
  [{ prefix: '{app}' }, 'no braces'],
  [{ resultExpires: 0 }, 'resultExpires must be'],
  [{ logger: {} }, 'warn() and error()'],
])('a bad app option is refused (%j)', (options, message) => {
  expect(() => new App(options)).toThrow(message);
});

test.each([
  [{ count_down: 5 }, 'Did you mean "countdown"?'],
  [{ task_id: 'a' }, 'Did you mean "id"?'],
  [{ countdown: 5, eta: new Date() }, 'give countdown or eta, not both'],
  [{ countdown: Date.now() }, 'countdown must be a number of seconds'],
  [{ eta: 'tomorrow' }, 'eta must be a Date'],
  [{ eta: Date.now() }, 'eta must be a Date'],
  [{ id: 'a\tb' }, 'no control characters'],
  [{ id: 7 }, 'id must be text'],
  [{ kwargs: [] }, 'kwargs must be an object'],
])('a bad call option is refused (%j)', async (options, message) => {
  await expect(
    eagerApp()
      .batches('send', {}, () => {})
      .applyAsync([], options),
  ).rejects.toThrow(message);
});

test('a plain task refuses flush options, and says where they belong', () => {
  expect(() => eagerApp().task('add', { flushEvery: 5 })).toThrow('Use app.batches()');
});

test('a name is defined once, and has one handler', () => {
  const app = eagerApp();
  const task = app.batches('send', {});
  expect(task.handle(() => {})).toBeInstanceOf(Batches);
  expect(app.task('add', {})).toBeInstanceOf(Task);
  expect(app.taskNamed('send')).toBe(task);
  expect(() => app.task('send', {})).toThrow('already defined');
  expect(() => task.handle(() => {})).toThrow('already has a handler');
  expect(() => app.task('', {})).toThrow('the name must be text');
});
