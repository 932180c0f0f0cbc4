// The recipes of docs/deployment.md. No platform runs them here, so this does with each what its platform would.
import { execFile } from 'node:child_process';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';
import { appModule, project, start } from '../cli/support.js';
import { makeApp, useRedis } from '../support/harness.js';

const redis = useRedis();
const root = join(import.meta.dirname, '../..');
const page = readFileSync(join(root, 'docs/deployment.md'), 'utf8');
const block = (language) => new RegExp(`^\`\`\`${language}\\n(.*?)^\`\`\`$`, 'ms').exec(page)[1];
const setting = (language, name) => new RegExp(`^ *${name}[=: ] ?(.*)`, 'm').exec(block(language))[1];

const RECIPES = {
  systemd: { command: setting('ini', 'ExecStart').split(' '), grace: setting('ini', 'TimeoutStopSec') },
  Docker: { command: JSON.parse(setting('dockerfile', 'CMD')), grace: /--stop-timeout (\d+)/.exec(page)[1] },
  Kubernetes: {
    command: ['command', 'args'].flatMap((name) => JSON.parse(setting('yaml', name))),
    grace: setting('yaml', 'terminationGracePeriodSeconds'),
    probe: /path: ([/\w]+)/.exec(block('yaml'))[1],
  },
};
// A test listens on a free port, and on loopback only.
const FOR_TESTS = { 9464: '0', '0.0.0.0': '127.0.0.1' };

const TASKS = `import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
app.onClose(() => console.log('{"message":"closed"}'));
app.task('task', {}, async () => {
  console.log('{"message":"held"}');
  while (!existsSync('open')) await sleep(10);
  return 'done';
});`;

test.each(Object.keys(RECIPES))('the worker of the recipe for %s finishes its batch after SIGTERM', async (name) => {
  const { command, grace, probe } = RECIPES[name];
  const [program, ...args] = command.map((word) => FOR_TESTS[word] ?? word);
  expect(program).toMatch(/node_modules\/\.bin\/sheaf$/);
  const cwd = project({ 'dist/tasks.js': appModule(TASKS) });
  const { stdout: help } = await start(redis, ['worker', '--help']).ended;
  expect(Number(grace)).toBeGreaterThan(Number(/--shutdown-timeout.*?default:\s+(\d+)/s.exec(help)[1]) + 5);

  const worker = start(redis, args, { cwd });
  await worker.until('ready');
  const statusOfProbe = async () => (await fetch(new URL(probe, worker.logged('starting')[0].metricsUrl))).status;
  if (probe) await expect.poll(statusOfProbe).toBe(200);
  const result = await makeApp(redis).sendTask('task');
  await worker.until('held');
  worker.child.kill('SIGTERM');
  await worker.until('stopping');
  if (probe) expect(await statusOfProbe()).toBe(503);
  writeFileSync(join(cwd, 'open'), '');
  expect(await worker.ended).toMatchObject({ code: 0, stderr: '' });
  expect(worker.logged('closed')).not.toEqual([]);
  expect(await result.get()).toBe('done');
});

test('the serverless function makes one request of an event that is delivered twice', async () => {
  const invoke = `import { handler } from './function.ts';
    for (const _ of [1, 2]) console.log((await handler({ requestId: 'event-1', email: 'ada@example.com' })).id);
    process.exit();`;
  const cwd = project({ 'function.ts': block('ts'), 'invoke.ts': invoke });
  const env = { ...process.env, SHEAF_BROKER_URL: redis.url };
  const { stdout } = await promisify(execFile)(join(root, 'node_modules/.bin/jiti'), ['invoke.ts'], { cwd, env });
  expect(stdout).toBe('event-1\nevent-1\n');
  expect(await makeApp(redis, { prefix: 'sheaf' }).taskNamed('welcome').stats()).toMatchObject({ waiting: 1 });
});
