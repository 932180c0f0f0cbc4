import { once } from 'node:events';
import { createRequire } from 'node:module';
import { Counter, Registry, register } from 'prom-client';
import { App, OptionError } from 'sheaf';
import { registerMetrics } from 'sheaf/metrics';
import { expect, onTestFinished, test } from 'vitest';
import { makeApp, range, sendAll, startWorker, useRedis } from '../support/harness.js';
import { ownProxy } from '../support/servers.js';
import { samplesOf } from './support.js';

const redis = useRedis();
const scrape = async (registry) => samplesOf(await registry.metrics());
const SUCCEEDED = 'sheaf_requests_total{task="task",outcome="succeeded"}';
const WAITING = 'sheaf_backlog{task="task",state="waiting"}';

/** Builds an app with a worker and metrics, and runs one batch of two through it. */
async function buildAndRun(options, { server = redis, add = registerMetrics } = {}) {
  const app = makeApp(server, { sendTimeout: 3 });
  const registry = add(app, options);
  const task = app.batches('task', { flushEvery: 2, flushInterval: 3600 }, () => {});
  const ended = once(await startWorker(app), 'batchEnd');
  await sendAll(task, range(2));
  await ended;
  return { app, registry, task };
}

test('every series of a task starts at 0, also for a task that is added later', async () => {
  const app = makeApp(redis);
  const worker = app.worker();
  const registry = registerMetrics(app);
  expect(await scrape(registry)).toEqual({ sheaf_healthy: 0 });
  app.task('task', {}, () => {});
  await worker.start();
  app.task('later', {}, () => {});
  await expect.poll(() => worker.tasks).toContain('later');

  const { sheaf_healthy, ...samples } = await scrape(registry);
  expect([sheaf_healthy, new Set(Object.values(samples))]).toEqual([1, new Set([0])]);
  for (const task of ['task', 'later']) {
    expect(Object.keys(samples)).toEqual(
      expect.arrayContaining([
        ...['count', 'interval', 'quiet', 'bytes', 'manual'].map(
          (trigger) => `sheaf_batches_total{task="${task}",trigger="${trigger}"}`,
        ),
        `sheaf_requests_total{task="${task}",outcome="failed"}`,
        `sheaf_batch_duration_seconds_count{task="${task}"}`,
      ]),
    );
  }
});

test("it counts the work of all the app's workers, and a handler's error is still logged", async () => {
  const app = makeApp(redis);
  const registry = registerMetrics(app);
  const task = app.batches('task', { flushEvery: 5, flushInterval: 3600 }, ([first, second]) => {
    first.reject(new Error('no'));
    second.retry({ countdown: 3600 });
  });
  const broken = app.task('broken', {}, () => Promise.reject(new Error('boom')));
  await Promise.all([startWorker(app), startWorker(app)]);
  await sendAll(task, range(53));
  await broken.delay();
  await expect
    .poll(() => scrape(registry))
    .toMatchObject({
      [SUCCEEDED]: 30,
      [WAITING]: 3,
      'sheaf_requests_total{task="task",outcome="failed"}': 10,
      'sheaf_requests_total{task="task",outcome="retried"}': 10,
      'sheaf_requests_total{task="broken",outcome="failed"}': 1,
      'sheaf_batches_total{task="task",trigger="count"}': 10,
      'sheaf_batch_size_sum{task="task"}': 50,
      'sheaf_backlog{task="task",state="delayed"}': 10,
    });
  expect(app.logged).toEqual([expect.stringContaining('boom')]);
});

test("the user's registry keeps its own metrics and labels, and the global one is left alone", async () => {
  const own = new Registry();
  own.setDefaultLabels({ service: 'web' });
  new Counter({ name: 'visits_total', help: 'Visits.', registers: [own] }).inc();
  expect((await buildAndRun({ registry: own })).registry).toBe(own);
  expect(await scrape(own)).toMatchObject({ 'visits_total{service="web"}': 1, 'sheaf_healthy{service="web"}': 1 });
  expect(register.getMetricsAsArray()).toEqual([]);
});

test('an OpenMetrics registry gets the same names', async () => {
  const { registry } = await buildAndRun({ registry: new Registry(Registry.OPENMETRICS_CONTENT_TYPE) });
  expect(await scrape(registry)).toMatchObject({ [SUCCEEDED]: 2 });
});

test('an app that is built again and again may use one registry, through any copy of Sheaf', async () => {
  onTestFinished(() => register.clear());
  const otherCopy = createRequire(import.meta.url)('../../dist/cjs/metrics.cjs').registerMetrics;
  for (const add of [registerMetrics, otherCopy])
    await (await buildAndRun({ registry: register }, { add })).app.close();
  const { app } = await buildAndRun({ registry: register });
  registerMetrics(app, { registry: register });
  await (await sendAll(app.taskNamed('task'), range(2))).settled();
  await expect.poll(() => scrape(register)).toMatchObject({ [SUCCEEDED]: 8, [WAITING]: 0, sheaf_healthy: 1 });

  await app.close();
  register.clear();
  await buildAndRun({ registry: register });
  expect(await scrape(register)).toMatchObject({ [SUCCEEDED]: 2 });
});

test("with backlog: 'all', a process with no worker reports every task's backlog, and no health", async () => {
  await sendAll(makeApp(redis).taskNamed('task'), range(3));
  expect(await scrape(registerMetrics(makeApp(redis)))).toEqual({});
  const samples = await scrape(registerMetrics(makeApp(redis), { backlog: 'all' }));
  expect(samples).toMatchObject({ [WAITING]: 3 });
  expect(samples).not.toHaveProperty('sheaf_healthy');
});

test('while Redis is silent, a scrape gives the counters and leaves the gauges out', async () => {
  const proxy = await ownProxy(redis.server);
  const { registry } = await buildAndRun({}, { server: proxy });
  expect(await scrape(registry)).toMatchObject({ [WAITING]: 0 });
  proxy.silence();
  const samples = await scrape(registry);
  proxy.restore();
  proxy.cut();
  expect(samples).toMatchObject({ [SUCCEEDED]: 2 });
  expect(Object.keys(samples)).not.toContain(WAITING);
});

test('an eager app has metrics with no values', async () => {
  const app = new App({ eager: true });
  app.task('task', {}, () => {});
  expect(await scrape(registerMetrics(app, { backlog: 'all' }))).toEqual({});
});

test.each([
  [{ registy: register }, /Did you mean "registry"/],
  [{ registry: {} }, /must be a Registry/],
  [{ backlog: true }, /'served' or 'all'/],
  [new Registry(), /such as \{ registry \}/],
])('wrong options are refused: %#', (options, message) => {
  const attempt = () => registerMetrics(makeApp(redis), options);
  expect(attempt).toThrow(OptionError);
  expect(attempt).toThrow(message);
});
