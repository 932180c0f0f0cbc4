import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { makeApp, range, sendAll, useRedis } from '../support/harness.js';
import { appModule, ask, project, run, startWorkerCommand } from './support.js';

const redis = useRedis();

const TASKS = `import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
app.task('other', {}, () => {});
app.batches('held', { flushEvery: 3, flushInterval: 600 }, async () => {
  while (!existsSync('go')) await sleep(10);
});`;

test.each([
  ['one process', [], 1],
  ['two processes', ['--processes', '2'], 2],
])('status and the health check name the stuck batches of %s, until they end', async (_, flags, count) => {
  const cwd = project({ 'tasks.js': appModule(TASKS) });
  const worker = await startWorkerCommand(redis, cwd, ['-c', '1', '--lease', '1', '--metrics-port', '0', ...flags]);
  const health = () => fetch(new URL('/healthz', worker.logged('starting')[0].metricsUrl));
  const healthText = async () => (await health()).text();
  const task = makeApp(redis).taskNamed('held');
  const stuckCount = async () => (await task.status()).workers.flatMap(({ stuck }) => stuck).length;
  await sendAll(task, range(3 * count));

  const line = 'stuck: batch \\S+ of task "held", 3 requests, running for [\\d.]+ m?s\\n';
  await expect.poll(healthText).toMatch(new RegExp(`^ok\\n(${line}){${count}}$`));
  expect((await health()).status).toBe(200);
  await expect.poll(stuckCount).toBe(count);
  const [{ workers }] = await ask(redis, ['status', 'held']);
  expect(workers).toMatchObject(
    range(count).map(() => ({ stuck: [{ task: 'held', size: 3, seconds: expect.any(Number) }] })),
  );
  const { stdout } = await run(redis, ['status']);
  const [tasks, batches] = stdout.trim().split('\n\n');
  expect(tasks).toMatch(new RegExp(`^held .* ${count} workers? stuck$`, 'm'));
  const rows = batches
    .split('\n')
    .slice(1)
    .map((row) => row.split(/ {2,}/));
  const expected = workers.map(({ id, stuck }) => [stuck[0].id, 'held', '3', expect.stringMatching(/s$/), id]);
  expect(rows).toHaveLength(count);
  expect(rows).toEqual(expect.arrayContaining(expected));

  writeFileSync(join(cwd, 'go'), '');
  await expect.poll(healthText).toBe('ok\n');
  await expect.poll(stuckCount).toBe(0);
  expect((await run(redis, ['status'])).stdout).not.toMatch(/stuck/i);
});
