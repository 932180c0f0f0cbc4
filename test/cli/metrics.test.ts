import { registerMetrics } from 'sheaf/metrics';
import { expect, onTestFinished, test, vi } from 'vitest';
import { startRedis } from '../../scripts/redis-server.js';
import { samplesOf } from '../monitoring/support.js';
import { makeApp, range, sendAll } from '../support/harness.js';
import { ownRedis } from '../support/servers.js';
import { appModule, project, start, startWorkerCommand } from './support.js';

const TASK = `app.batches('task', { flushEvery: 5, flushInterval: 600 }, (requests) => requests[0].reject(new Error('no')));`;

async function setUp(flags) {
  const redis = await startRedis();
  onTestFinished(() => redis.stop());
  const cwd = project({ 'tasks.js': appModule(TASK) });
  const worker = await startWorkerCommand(redis, cwd, ['--metrics-port', '0', ...flags]);
  return { redis, cwd, url: new URL(worker.logged('starting')[0].metricsUrl) };
}

const scrape = async (url) => samplesOf(await (await fetch(url)).text());

test.each([
  ['one process', []],
  ['two processes', ['--processes', '2']],
])('the metrics of %s agree with the work, and health follows Redis', async (_, flags) => {
  const { redis, url } = await setUp(flags);
  const health = async () => (await fetch(new URL('/healthz', url))).status;
  expect(await scrape(url)).toMatchObject({ 'sheaf_batches_total{task="task",trigger="count"}': 0 });
  const app = makeApp(redis);
  await (await sendAll(app.taskNamed('task'), range(100))).settled();
  await sendAll(app.taskNamed('task'), range(3));
  await app.close();

  const counted = {
    'sheaf_requests_total{task="task",outcome="succeeded"}': 80,
    'sheaf_requests_total{task="task",outcome="failed"}': 20,
    'sheaf_batches_total{task="task",trigger="count"}': 20,
    'sheaf_batch_size_sum{task="task"}': 100,
    'sheaf_batch_wait_seconds_count{task="task"}': 20,
    'sheaf_batch_duration_seconds_count{task="task"}': 20,
  };
  const waiting = 'sheaf_backlog{task="task",state="waiting"}';
  await expect.poll(() => scrape(url)).toMatchObject({ ...counted, [waiting]: 3, sheaf_healthy: 1 });
  expect((await scrape(url))['sheaf_oldest_waiting_seconds{task="task"}']).toBeGreaterThan(0);
  expect(await health()).toBe(200);

  await redis.kill();
  await expect.poll(health).toBe(503);
  const withoutRedis = await scrape(url);
  expect(withoutRedis).toMatchObject({ ...counted, sheaf_healthy: 0 });
  expect(Object.keys(withoutRedis)).not.toContain(waiting);
  await redis.start();
  await expect.poll(health).toBe(200);
});

test('metrics bind to loopback, and a port that is taken gives one clear line', async () => {
  const { redis, cwd, url } = await setUp([]);
  expect(url.hostname).toBe('127.0.0.1');
  const second = await start(redis, ['-A', 'tasks.js', 'worker', '--metrics-port', url.port], { cwd }).ended;
  expect(second).toMatchObject({
    code: 2,
    stderr: expect.stringMatching(/^sheaf: cannot serve metrics: .*in use.*\n$/),
  });
});

test('a task that starts campaigns without end brings 50 names a day into the metrics', async () => {
  const app = makeApp(await ownRedis());
  const registry = registerMetrics(app, { backlog: 'all' });
  const named = async () => new Set((await registry.metrics()).match(/(?<=campaign=")[^"]+/g));
  const open = (name) =>
    app
      .taskNamed('task')
      .campaign(name)
      .add([1], () => ({ args: [] }));
  const seen = new Set();
  await open('long');
  for (const round of range(8)) {
    const campaigns = range(9, round * 9).map((at) => `order-${at}`);
    await Promise.all(campaigns.map(open));
    const names = await named();
    expect(names).toContain('long');
    for (const name of names) seen.add(name);
    await Promise.all(campaigns.map((name) => app.taskNamed('task').campaign(name).cancel()));
  }
  expect(seen.size).toBe(50);

  await open('tomorrow');
  expect(await named()).toEqual(new Set(['long']));
  vi.setSystemTime(Date.now() + 86_400_000);
  onTestFinished(() => void vi.useRealTimers());
  expect(await named()).toEqual(new Set(['long', 'tomorrow']));
});
