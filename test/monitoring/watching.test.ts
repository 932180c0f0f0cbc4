import { once } from 'node:events';
import { context, SpanKind, SpanStatusCode, trace } from '@opentelemetry/api';
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from '@opentelemetry/sdk-trace-node';
import { expect, onTestFinished, test } from 'vitest';
import { gate, makeApp, range, sendAll, serve, useRedis } from '../support/harness.js';

const redis = useRedis();

function listen(worker, names) {
  const heard = [];
  for (const name of names) worker.on(name, (event) => heard.push([name, event]));
  return heard;
}

test('there is an event for each batch and for each request', async () => {
  const task = await serve(redis, { flushEvery: 4 }, ([first, second, third]) => {
    first.resolve('value');
    second.reject(new Error('bad'));
    third.retry({ countdown: 60 });
    return 'returned';
  });
  const batchEvents = listen(task.worker, ['batchStart', 'batchSuccess', 'batchFailure', 'batchEnd']);
  const requestEvents = listen(task.worker, ['requestSuccess', 'requestFailure', 'requestRetry', 'requestRevoked']);
  const ended = once(task.worker, 'batchEnd');
  const { ids } = await task.delayMany(range(4), (n) => ({ args: [n], expires: n === 0 ? 0 : 60 }));
  await ended;
  expect(batchEvents).toMatchObject([
    ['batchStart', { task: 'task', size: 3, trigger: 'count' }],
    ['batchSuccess', { value: 'returned' }],
    ['batchEnd', { succeeded: 1, failed: 1, retried: 1, released: 0, error: { message: 'bad' } }],
  ]);
  expect(requestEvents).toMatchObject([
    ['requestRevoked', { id: ids[0] }],
    ['requestSuccess', { id: ids[1], value: 'value', args: [1] }],
    ['requestFailure', { id: ids[2], error: { message: 'bad' }, mayHaveRun: false }],
    ['requestRetry', { id: ids[3], countdown: 60 }],
  ]);
  expect(await task.stats()).toMatchObject({ running: 0, dead: 1, delayed: 1 });
});

test('a listener that throws or rejects harms no batch, and is logged', async () => {
  const task = await serve(redis, { flushEvery: 1 }, () => Promise.reject(new Error('in the handler')));
  task.worker.on('batchStart', () => expect.unreachable());
  task.worker.on('batchFailure', ({ error }) => Promise.reject(error));
  await expect((await task.delay()).get()).rejects.toThrow('in the handler');
  expect(task.app.logged).toEqual([expect.stringContaining('"batchStart"'), expect.stringContaining('"batchFailure"')]);
});

test('stats() counts requests in each state, and status() and history() what has run', async () => {
  const held = gate();
  const task = await serve(redis, { flushEvery: 10, flushInterval: 3600 }, (requests) => {
    if (requests[0].args[0] === 0) requests[0].reject('bad');
    else return held.opened;
  });
  expect(await task.stats()).toEqual({
    waiting: 0,
    delayed: 0,
    running: 0,
    dead: 0,
    oldestWaiting: null,
    paused: false,
  });
  await sendAll(task, range(23));
  await sendAll(task, range(2), { countdown: 3600 });
  await expect
    .poll(() => task.stats())
    .toEqual({ waiting: 3, delayed: 2, running: 10, dead: 1, oldestWaiting: expect.any(Number), paused: false });
  held.open();
  await task.flush();
  const outsider = makeApp(redis).taskNamed('task');
  await expect
    .poll(() => outsider.status())
    .toMatchObject({
      rule: { flushEvery: 10, flushInterval: 3600, keyed: false },
      meanBatchSize: 23 / 3,
      workers: [{ id: task.worker.id, pid: process.pid, concurrency: 8 }],
    });
  const points = await outsider.history();
  const sum = (count) => points.reduce((total, point) => total + count(point), 0);
  expect(points).toHaveLength(361);
  expect([
    sum((p) => p.succeeded),
    sum((p) => p.failed),
    sum((p) => p.triggers.count),
    sum((p) => p.triggers.manual),
  ]).toEqual([22, 1, 2, 1]);
});

function recordSpans() {
  const exporter = new InMemorySpanExporter();
  new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] }).register();
  onTestFinished(() => [trace, context].map((api) => api.disable()));
  return exporter;
}

class QuotaError extends Error {}

test.each([
  ['a success', undefined, () => {}],
  ['a built-in error', 'TypeError', () => Promise.reject(new TypeError('bad'))],
  ['a class that sets no name', 'QuotaError', () => Promise.reject(new QuotaError('bad'))],
  ['thrown text', '_OTHER', () => Promise.reject('bad')],
  ['a time limit', 'TimeLimitError', (_, batch) => once(batch.signal, 'abort')],
])('the span of one request has its id, and for %s the error.type %s', async (_, type, handler) => {
  const exporter = recordSpans();
  const task = await serve(redis, { flushEvery: 1, timeLimit: 0.3 }, handler);
  const ended = once(task.worker, 'batchEnd');
  const { id } = await task.delay();
  await ended;
  const [{ attributes }] = exporter.getFinishedSpans();
  expect([attributes['messaging.message.id'], attributes['error.type']]).toEqual([id, type]);
});

test("a batch's span links to the spans of its callers, and is the parent of the handler's", async () => {
  const exporter = recordSpans();
  const tracer = trace.getTracer('test');
  const task = await serve(redis, { flushEvery: 4 }, () => {
    tracer.startSpan('in the handler').end();
    throw new Error('boom');
  });
  const ended = once(task.worker, 'batchEnd');
  const inSpan = (call) => tracer.startActiveSpan('caller', (span) => call().then(() => span.spanContext().spanId));
  const single = await inSpan(() => task.delay(0));
  const bulk = await inSpan(() => sendAll(task, [1, 2]));
  await task.delay('outside any span');
  await ended;
  const [inner, batch] = exporter.getFinishedSpans();
  expect(batch).toMatchObject({
    name: 'process task',
    kind: SpanKind.CONSUMER,
    status: { code: SpanStatusCode.ERROR },
  });
  expect(batch.attributes).toEqual({
    'messaging.system': 'sheaf',
    'messaging.operation.name': 'process',
    'messaging.operation.type': 'process',
    'messaging.destination.name': 'task',
    'messaging.client.id': task.worker.id,
    'messaging.batch.message_count': 4,
    'server.address': '127.0.0.1',
    'server.port': redis.server.port,
    'error.type': 'Error',
    'sheaf.batch.id': expect.any(String),
    'sheaf.batch.trigger': 'count',
  });
  expect(batch.links.map((link) => link.context.spanId)).toEqual([single, bulk, bulk]);
  expect(inner.parentSpanContext.spanId).toBe(batch.spanContext().spanId);
});
