import { Console } from 'node:console';
import { Writable } from 'node:stream';
import pino from 'pino';
import { Retry } from 'sheaf';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import winston from 'winston';
import { makeApp, sendAll, startWorker, useRedis } from '../support/harness.js';

const redis = useRedis();

const toWinston = (stream) => winston.createLogger({ transports: [new winston.transports.Stream({ stream })] });
const LOGGERS = {
  pino: (stream) => pino(stream),
  'a child of pino': (stream) => pino(stream).child({ part: 'queue' }),
  winston: toWinston,
  'a child of winston': (stream) => toWinston(stream).child({ part: 'queue' }),
  console: (stream) => new Console(stream),
};

/** Runs one batch of three whose handler throws, and closes the app. */
async function failBatch(app, thrown, listen = (_worker) => {}) {
  const task = app.batches('task', { flushEvery: 3, splitOnError: true, maxRetries: 0 }, () => Promise.reject(thrown));
  listen(await startWorker(app));
  await (await sendAll(task, [1, 2, 3])).settled();
  await app.close();
  return app.logged;
}

describe.each(Object.entries(LOGGERS))('%s', (_, makeLogger) => {
  async function logOf(error) {
    const writes = [];
    const write = (chunk, _encoding, done) => done(null, writes.push(String(chunk)));
    await failBatch(makeApp(redis, { logger: makeLogger(new Writable({ write })) }), error);
    await expect.poll(() => writes).toHaveLength(1);
    return writes[0];
  }

  test('keeps the message and the stack, with its causes', async () => {
    const connect = () => new Error('refused');
    const fetchPage = () => new TypeError('no page at /caf%c3%a9%d0', { cause: connect() });

    const written = await logOf(fetchPage());

    expect(written).toContain('the handler failed on a batch of 3: TypeError: no page at /caf%c3%a9%d0');
    expect(written).toMatch(/at fetchPage .*Caused by: Error: refused.*at connect /s);
    expect(written).toMatch(/task"?: ?["']task/);
  });

  test('is given no password', async () => {
    const cause = new Error(`${'x'.repeat(1970)} amqp://user:hunter2-hunter2-hunter2@host`);
    const error = new Error('tried redis://:hunter2@cache:6379 and postgres://app:hunter2@db/shop', { cause });

    const written = await logOf(Object.assign(error, { command: { name: 'auth', args: ['hunter2'] } }));

    expect(written).toContain('tried redis://***@cache:6379 and postgres://***@db/shop');
    expect(written).not.toContain('hunter2');
  });
});

test('a password is hidden where a long message is cut, and an address without one is kept', async () => {
  const start = 'http://localhost:3000/@ada '.padEnd(1980, 'x');
  const [line] = await failBatch(makeApp(redis), `${start} amqp://user:hunter2-hunter2@host`);
  expect(line).toContain(`${start} amqp://***…`);
});

test('any other logger gets the message, and then the details with an Error', async () => {
  const error = vi.fn();
  await failBatch(makeApp(redis, { logger: { warn: error, error } }), new RangeError('too far'));
  expect(error.mock.calls).toEqual([
    [
      expect.stringContaining('too far'),
      { task: 'task', batch: expect.any(String), size: 3, error: expect.any(Error) },
    ],
  ]);
  expect(error.mock.calls[0][1].error.stack).toMatch(/^RangeError: too far\n/);
});

test.each([
  ['with no logger', undefined],
  ['if the logger throws', { warn() {}, error: () => expect.unreachable() }],
])('%s, a handler that throws writes one line to standard error', async (_, logger) => {
  const printed = vi.spyOn(console, 'error').mockImplementation(() => {});
  onTestFinished(() => printed.mockRestore());

  await failBatch(makeApp(redis, { logger }), new Error('first\n  second'));

  expect(printed.mock.calls).toEqual([['sheaf: task "task": the handler failed on a batch of 3: Error: first second']]);
});

test('nothing is logged for a failure that a listener hears, or for a Retry', async () => {
  const [error, ignore] = [new Error('heard'), () => {}];
  expect(await failBatch(makeApp(redis).on('batchFailure', ignore), error)).toEqual([]);
  expect(await failBatch(makeApp(redis), error, (worker) => worker.on('batchEnd', ignore))).toEqual([]);
  expect(await failBatch(makeApp(redis), new Retry())).toEqual([]);
});

test('an app that only counts its batches still logs a failure', async () => {
  const app = makeApp(redis).on('batchEnd', () => {});
  expect(await failBatch(app, new Error('counted'))).toHaveLength(1);
});

test.each([
  ['throws', () => JSON.parse('')],
  ['rejects', async () => JSON.parse('')],
])('the line of a logger that %s goes to standard error', async (_, error) => {
  const printed = vi.spyOn(console, 'error').mockImplementation(() => {});
  onTestFinished(() => printed.mockRestore());
  await failBatch(makeApp(redis, { logger: { warn: error, error } }), new RangeError('too far'));
  expect(printed.mock.calls).toEqual([[expect.stringContaining('too far')]]);
});
