import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { freePort } from '../../scripts/redis-server.js';
import { makeApp, range, sendAll, testPrefix, useRedis } from '../support/harness.js';
import { appModule, project, start, startWorkerCommand } from './support.js';

const redis = useRedis();

const ECHO = `app.batches('echo', { flushEvery: 9, flushInterval: 600 }, (requests) => {
  for (const request of requests) request.resolve(requests.map(({ args }) => args[0]));
});`;
const HELD = `import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
app.batches('held', { flushEvery: 5, flushInterval: 600 }, async () => {
  console.log('{"message":"holding"}');
  while (!existsSync('go')) await sleep(10);
});`;

test('three worker processes turn 18 requests, sent one by one, into two batches of 9 in order', async () => {
  const dir = project({ 'tasks.js': appModule(ECHO) });
  const workers = await Promise.all(range(3).map(() => startWorkerCommand(redis, dir)));
  const task = makeApp(redis).taskNamed('echo');
  const results = [];
  for (const value of range(18)) results.push(await task.delay(value));

  const seen = await Promise.all(results.map((result) => result.get()));
  expect(seen).toEqual(range(18).map((value) => range(9, value < 9 ? 0 : 9)));
  for (const { child } of workers) child.kill('SIGINT');
  for (const { ended } of workers) expect(await ended).toMatchObject({ code: 0, stderr: '' });
  const line = { level: 'info', task: 'echo', size: 9, trigger: 'count', succeeded: 9, failed: 0 };
  expect(workers.flatMap((worker) => worker.logged('batch'))).toMatchObject([line, line]);
});

describe('loading', () => {
  const task = `app.task('double', {}, (x) => x * 2);`;
  const esm = () => appModule(task);
  const typed = () => appModule(`import { two } from '@/two.js';\napp.task('double', {}, (x: number) => x * two);`);
  const commonJs = (exporting) => () =>
    `const app = new (require('sheaf').App)({ prefix: '${testPrefix()}' });\n${task}\n${exporting}`;

  test.each([
    ['.ts with path aliases in an ESM project', 'module', 'tasks.ts', typed],
    ['.ts with path aliases in a CommonJS project', 'commonjs', 'tasks.ts', typed],
    ['.js in an ESM project', 'module', 'tasks.js', esm],
    ['.js in a CommonJS project', 'commonjs', 'tasks.js', commonJs('module.exports = { queue: app };')],
    ['.cjs that is the app itself', 'module', 'tasks.cjs', commonJs('module.exports = app;')],
  ])('runs %s', async (_, type, file, source) => {
    const files = {
      [file]: source(),
      'lib/two.ts': 'export const two: number = 2;',
      'tsconfig.json': JSON.stringify({ compilerOptions: { paths: { '@/*': ['./lib/*'] } } }),
    };
    const worker = start(redis, ['-A', file, 'worker'], { cwd: project(files, { type }) });
    await worker.until('ready');
    expect(await (await makeApp(redis).sendTask('double', [21])).get()).toBe(42);
  });

  test('two modules can import the default of one CommonJS package', async () => {
    const files = {
      'tasks.ts': appModule(
        `import one from './old.cjs';\nimport { other } from './other.js';\napp.task('sum', {}, () => one() + other);`,
      ),
      'other.ts': `import one from './old.cjs';\nexport const other: number = one();`,
      'old.cjs': 'module.exports = () => 1;',
    };
    await start(redis, ['-A', 'tasks.ts', 'worker'], { cwd: project(files) }).until('ready');
    expect(await (await makeApp(redis).sendTask('sum')).get()).toBe(2);
  });
});

test("the flags reach the worker, and -b wins over the app's own broker", async () => {
  const source = appModule(
    `${ECHO}\napp.task('bad', {}, () => { throw new Error('no'); });\napp.task('other', {}, () => {});`,
  );
  const dir = project({ 'tasks.js': source.replace('{ prefix', `{ broker: 'unix:///nowhere/redis.sock', prefix`) });
  const flags = ['-b', redis.url, '--tasks', 'echo,bad', '--concurrency', '3'];
  const worker = await startWorkerCommand(redis, dir, flags);
  const app = makeApp(redis);
  await app.sendTask('bad');
  await worker.until('batch');

  const tasks = [{ name: 'echo', flushEvery: 9, flushInterval: 600 }, { name: 'bad' }];
  expect(worker.logged('starting')).toMatchObject([{ concurrency: 3, tasks }]);
  expect(worker.logged('batch')).toMatchObject([{ level: 'error', task: 'bad', failed: 1, error: { message: 'no' } }]);
});

test('--loglevel warn prints nothing below it, from start to stop', async () => {
  const cwd = project({ 'tasks.js': appModule(`${ECHO}\napp.task('bad', {}, () => { throw new Error('no'); });`) });
  const worker = start(redis, ['-A', 'tasks.js', 'worker', '--loglevel', 'WARNING'], { cwd });
  const app = makeApp(redis);
  await (await sendAll(app.taskNamed('echo'), range(9))).get();
  await app.sendTask('bad');
  await worker.until('batch');
  worker.child.kill('SIGTERM');
  expect((await worker.ended).code).toBe(0);
  expect(worker.records()).toMatchObject([{ level: 'error', task: 'bad' }]);
});

test('on SIGTERM the running batch finishes, and 4 buffered requests keep their place and their age', async () => {
  const dir = project({ 'tasks.js': appModule(HELD) });
  const worker = await startWorkerCommand(redis, dir);
  const app = makeApp(redis);
  const task = app.taskNamed('held');
  const running = await sendAll(task, range(5));
  await worker.until('holding');
  await sendAll(task, range(4, 5));
  const sentAtMs = Date.now();

  worker.child.kill('SIGTERM');
  await worker.until('stopping');
  writeFileSync(join(dir, 'go'), '');
  expect((await worker.ended).code).toBe(0);
  expect(await running.progress()).toMatchObject({ succeeded: 5 });
  const waitedSeconds = (Date.now() - sentAtMs - 1) / 1000;
  const stats = await task.stats();
  expect(stats).toMatchObject({ waiting: 4, running: 0, dead: 0 });
  expect(stats.oldestWaiting).toBeGreaterThanOrEqual(waitedSeconds);

  await startWorkerCommand(redis, project({ 'tasks.js': appModule(ECHO.replace('echo', 'held')) }));
  expect(await (await sendAll(task, range(5, 9))).results[0].get()).toEqual(range(9, 5));
});

test('a signal while the module is still loading stops the worker cleanly', async () => {
  const slow = `console.log('{"message":"loading"}');\nawait new Promise(() => setInterval(() => {}, 1000));`;
  const worker = start(redis, ['-A', 'tasks.js', 'worker'], { cwd: project({ 'tasks.js': appModule(slow) }) });
  await worker.until('loading');
  worker.child.kill('SIGTERM');
  expect(await worker.ended).toMatchObject({ code: 0, stderr: '' });
});

test('a second signal ends the worker at once', async () => {
  const worker = await startWorkerCommand(redis, project({ 'tasks.js': appModule(HELD) }), [
    '--shutdown-timeout',
    '600',
  ]);
  await sendAll(makeApp(redis).taskNamed('held'), range(5));
  await worker.until('holding');
  await expect.poll(() => worker.child.kill('SIGINT') && null, { interval: 100 }).toBe(false);
  expect((await worker.ended).code).toBe(130);
});

test.each([
  ['no Redis', async () => ['-A', 'tasks.js', '-b', `redis://127.0.0.1:${await freePort()}`], 3, /no Redis answers/],
  ['a bad URL', () => ['-A', 'tasks.js', '-b', 'redis://:sec#ret@127.0.0.1'], 2, /URL is malformed/],
  ['a misspelt flag', () => ['-A', 'tasks.js', '--brokr=redis://:sec#ret@127.0.0.1'], 2, /unknown option/],
  ['no -A', () => [], 2, /sheaf -A tasks.ts worker/],
  ['a missing module', () => ['-A', 'nothing.ts'], 2, /no module at .*nothing.ts/],
  ['a module without an app', () => ['-A', 'empty.js'], 2, /empty.js exports no App/],
  ['a module that throws', () => ['-A', 'throws.ts'], 2, /cannot load throws.ts: two lines \(at throws.ts:2\)/],
  ['a misspelt task', () => ['-A', 'tasks.js', '--tasks', 'ecko'], 2, /Did you mean "echo"/],
])('%s gives one clear line and a non-zero exit', async (_, flags, code, message) => {
  const files = {
    'tasks.js': appModule(ECHO),
    'empty.js': 'export const x = 1;',
    'throws.ts': '\nthrow new Error("two\\nlines");',
  };
  const ended = await start(redis, ['worker', ...(await flags())], { cwd: project(files) }).ended;
  expect(ended).toEqual({ code, stdout: '', stderr: expect.stringMatching(/^sheaf: .*\n$/) });
  expect(ended.stderr).toMatch(message);
  expect(ended.stderr).not.toContain('sec#ret');
});
