import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { makeApp, testPrefix, useRedis } from '../support/harness.js';
import { appModule, project, start, startWorkerCommand } from './support.js';

const redis = useRedis();

const SAY = `import { setTimeout as sleep } from 'node:timers/promises';
const say = (message) => console.log(JSON.stringify({ message, pid: process.pid }));`;
const BAD_LISTENER = `app.task('task', {}, () => {});
app.on('batchStart', function badListener() { throw new Error('boom'); });`;

async function stop(worker) {
  worker.child.kill('SIGTERM');
  return (await worker.ended).code;
}

describe.each([
  ['one process', []],
  ['a child process', ['--processes', '1']],
])('in %s', (_, flags) => {
  const startOn = (body, options) => startWorkerCommand(redis, project({ 'tasks.js': body }), flags, options);

  test("the app's listeners fire, and its onClose() functions are awaited after the last batch", async () => {
    const worker = await startOn(
      appModule(`${SAY}
      const stopping = new Promise((resolve) => process.on('SIGTERM', resolve));
      app.task('task', {}, () => stopping.then(() => sleep(100)));
      for (const event of ['batchStart', 'requestSuccess']) app.on(event, () => say('heard ' + event));
      for (const name of ['first', 'second']) app.onClose(() => sleep(100).then(() => say('closed ' + name)));`),
      { detached: true },
    );
    await makeApp(redis).sendTask('task');
    await worker.until('heard');
    process.kill(-worker.child.pid, 'SIGTERM');
    expect((await worker.ended).code).toBe(0);
    const [{ pid }] = worker.logged('heard');
    const said = worker.records().filter((record) => record.pid === pid && !record.level);
    expect(said.map(({ message }) => message)).toEqual([
      'heard batchStart',
      'heard requestSuccess',
      'closed second',
      'closed first',
    ]);
    expect(worker.records().at(-1).message).toBe('stopped');
  });

  test('an onClose() function that fails is logged with its stack, and fails the command', async () => {
    const worker = await startOn(
      appModule(`let hasRun = false;
      app.task('task', {}, () => { hasRun = true; });
      app.onClose(function closePool() { if (hasRun) throw new Error('the pool is stuck'); });`),
    );
    await (await makeApp(redis).sendTask('task')).get();
    expect(await stop(worker)).toBe(1);
    expect(worker.logged('onClose')).toMatchObject([
      { level: 'error', error: { message: 'the pool is stuck', stack: expect.stringContaining('closePool') } },
    ]);
  });

  test('an onClose() function that never ends does not keep a burst alive', async () => {
    const body = `let hasRun = false;
      app.task('task', {}, () => { hasRun = true; });
      app.onClose(() => hasRun && new Promise(() => {}));`;
    await makeApp(redis).sendTask('task');
    const args = ['-A', 'tasks.js', 'worker', '--burst', '--shutdown-timeout', '2', ...flags];
    const worker = start(redis, args, { cwd: project({ 'tasks.js': appModule(body) }) });
    expect((await worker.ended).code).toBe(1);
    expect(worker.logged('gave up closing the app after 4')).toMatchObject([{ level: 'error' }]);
  });

  test("the command's log has no password from an error", async () => {
    const body = `const fail = () => { throw new Error('tried redis://:hunter2@cache and postgres://app:hunter2@db'); };
      app.task('task', {}, fail);
      app.on('batchEnd', () => void setImmediate(fail)).onClose(fail);`;
    await makeApp(redis).sendTask('task');
    const args = ['-A', 'tasks.js', 'worker', '--burst', '--loglevel', 'debug', ...flags];
    const worker = start(redis, args, { cwd: project({ 'tasks.js': appModule(body) }) });
    const { stdout, stderr } = await worker.ended;
    for (const line of ['batch', 'request', 'uncaught', 'onClose']) {
      expect(worker.logged(line)[0].error.message).toBe('tried redis://***@cache and postgres://***@db');
    }
    expect(stdout + stderr).not.toContain('hunter2');
  });

  test("the app's pino logger stays in place, and gets the stack", async () => {
    const cwd = project({
      'tasks.js': `import pino from 'pino';
        import { App } from 'sheaf';
        const logger = pino(pino.destination({ dest: 'own.log', sync: true }));
        export const app = new App({ prefix: '${testPrefix()}', logger });
        ${BAD_LISTENER}`,
    });
    const worker = await startWorkerCommand(redis, cwd, flags);
    await (await makeApp(redis).sendTask('task')).get();
    await stop(worker);
    expect(JSON.parse(readFileSync(join(cwd, 'own.log'), 'utf8'))).toMatchObject({
      level: 50,
      msg: expect.stringContaining('boom'),
      err: { stack: expect.stringContaining('badListener') },
    });
    expect(worker.stdout).not.toContain('boom');
  });

  const FAULTS = `${BAD_LISTENER}\napp.task('broken', {}, function badHandler() { throw new Error('bang'); });`;
  async function causeFaults() {
    const app = makeApp(redis);
    await (await app.sendTask('task')).get();
    await expect((await app.sendTask('broken')).get()).rejects.toThrow('bang');
  }

  test("the command's log has the stacks of a listener and of a handler, as JSON", async () => {
    const worker = await startOn(appModule(FAULTS));
    await causeFaults();
    await stop(worker);
    expect(worker.logged('a listener')[0].error.stack).toContain('badListener');
    expect(worker.records().filter(({ error }) => error?.message === 'bang')).toMatchObject([
      { message: 'batch', error: { stack: expect.stringContaining('badHandler') } },
    ]);
  });

  test("the command's log has them on a terminal too", async () => {
    const terminal = 'Object.assign(process.stdout, { isTTY: true, hasColors: () => false });';
    const cwd = project({ 'tasks.js': appModule(FAULTS), 'terminal.cjs': terminal });
    const env = { NODE_OPTIONS: '--require ./terminal.cjs' };
    const worker = start(redis, ['-A', 'tasks.js', 'worker', ...flags], { cwd, env });
    await causeFaults();
    await stop(worker);
    expect(worker.stdout).toMatch(/error a listener .*\nError: boom\n +at .*badListener/);
    expect(worker.stdout).toMatch(/error broken: .*\nError: bang\n +at .*badHandler/);
  });
});

test('onClose() functions run when the worker cannot start, and the exit code still gives the reason', async () => {
  const cwd = project({
    'tasks.js': appModule(`${SAY}\napp.task('task', {}, () => {}); app.onClose(() => say('closed'));`),
  });
  const worker = start(redis, ['-A', 'tasks.js', 'worker', '--tasks', 'misspelt'], { cwd });
  expect((await worker.ended).code).toBe(2);
  expect(worker.logged('closed')).toHaveLength(1);
});
