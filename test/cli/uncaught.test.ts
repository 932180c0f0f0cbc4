import { closeSync, openSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, onTestFinished, test } from 'vitest';
import { makeApp, range, sendAll, useRedis } from '../support/harness.js';
import { appModule, project, start, startWorkerCommand } from './support.js';

const redis = useRedis();

const TASKS = `import { EventEmitter } from 'node:events';
import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
const say = (message) => console.log(JSON.stringify({ message, pid: process.pid }));
const until = async (file) => { while (!existsSync(file)) await sleep(10); };
const later = (value) => void setTimeout(() => { throw value; });
const faults = {
  rejection: () => void Promise.reject(new Error('stray')),
  timer: () => later(new Error('stray')),
  emitter: () => void setImmediate(() => new EventEmitter().emit('error', new Error('stray'))),
  several() {
    for (const name of ['first', 'second']) void Promise.reject(new Error(name));
    later(new Error('third'));
  },
  odd() {
    const circular = Object.create(null);
    circular.self = circular;
    const unreadable = Object.defineProperty(new Error(), 'message', { get() { throw new Error('no'); } });
    for (const value of [null, 'text', circular, unreadable]) later(value);
  },
  endless() {
    let count = 0;
    setInterval(() => {
      if (++count === 150) say('thrown often');
      throw new Error('stray');
    });
  },
  password: () => later(new Error('cannot reach redis://user:secret@127.0.0.1')),
};
app.task('faulty', {}, (name) => faults[name]());
app.task('pid', {}, () => process.pid);
app.batches('held', { flushEvery: 5, flushInterval: 600 }, async (requests) => {
  say('holding');
  await until('go');
  if (requests[0].args[0] === 'faulty') {
    faults.rejection();
    await until('end');
  }
});`;

/** Starts a worker that is running a batch of five, until `create('go')`. */
async function busyWorker(flags = [], values = range(5)) {
  const cwd = project({ 'tasks.js': appModule(TASKS) });
  const worker = await startWorkerCommand(redis, cwd, flags);
  const app = makeApp(redis);
  const running = await sendAll(app.taskNamed('held'), values);
  await worker.until('holding');
  return { worker, app, running, create: (name) => writeFileSync(join(cwd, name), '') };
}

const startWith = (code, flags = [], options = {}) =>
  start(redis, ['-A', 'tasks.js', 'worker', ...flags], {
    cwd: project({ 'tasks.js': appModule(`${TASKS}\n${code}`) }),
    ...options,
  });
const errorsOf = (worker) => worker.records().filter(({ level }) => level === 'error');

test.each([
  ['an unhandled rejection', 'rejection', 'unhandled rejection: Error: stray'],
  ['an exception in a timer', 'timer', 'uncaught exception: Error: stray'],
  ['an error event with no listener', 'emitter', 'uncaught exception: Error: stray'],
])('after %s, the running batch is stored, no other is taken, and the exit code is 1', async (_, fault, message) => {
  const { worker, app, running, create } = await busyWorker();
  await app.sendTask('faulty', [fault]);
  await worker.until('stopping');
  await sendAll(app.taskNamed('held'), range(5));
  create('go');

  expect(await worker.ended).toMatchObject({ code: 1, stderr: '' });
  expect(errorsOf(worker)).toMatchObject([{ message, error: { stack: expect.stringContaining('tasks.js') } }]);
  expect(await running.progress()).toMatchObject({ succeeded: 5 });
  expect(await app.taskNamed('held').stats()).toMatchObject({ waiting: 5, running: 0, dead: 0 });
});

test.each([
  ['several errors in a row', 'several', ['first', 'second', 'third']],
  ['values that are not ordinary errors', 'odd', ['null', 'text', 'Circular', 'cannot be read']],
])('%s are each logged, and do not cut the running batch short', async (_, fault, texts) => {
  const { worker, app, running, create } = await busyWorker();
  await app.sendTask('faulty', [fault]);
  await worker.until(texts.at(-1));
  create('go');

  expect((await worker.ended).code).toBe(1);
  expect(errorsOf(worker)).toMatchObject(texts.map((text) => ({ message: expect.stringContaining(text) })));
  expect(await running.progress()).toMatchObject({ succeeded: 5 });
});

test('a timer that throws for ever is logged 100 times', async () => {
  const { worker, app, running, create } = await busyWorker();
  await app.sendTask('faulty', ['endless']);
  await worker.until('thrown often');
  create('go');

  expect((await worker.ended).code).toBe(1);
  expect(errorsOf(worker)).toHaveLength(100);
  expect(await running.progress()).toMatchObject({ succeeded: 5 });
});

test('a worker whose log cannot be written exits', async () => {
  const readOnly = openSync(join(project({ log: '' }), 'log'), 'r');
  onTestFinished(() => closeSync(readOnly));
  expect((await startWith('', [], { stdio: ['pipe', readOnly, 'pipe'] }).ended).code).toBe(1);
});

test('a password in the error stays out of the log', async () => {
  await makeApp(redis).sendTask('faulty', ['password']);
  const { stdout } = await startWith('').ended;
  expect(stdout).toContain('cannot reach redis://***@127.0.0.1');
  expect(stdout).not.toContain('secret');
});

test('the first signal after an uncaught error still lets the running batch finish', async () => {
  const { worker, app, running, create } = await busyWorker();
  await app.sendTask('faulty', ['timer']);
  await worker.until('stopping');
  worker.child.kill('SIGTERM');
  create('go');

  expect((await worker.ended).code).toBe(1);
  expect(await running.progress()).toMatchObject({ succeeded: 5 });
});

test("a rejection that the module's own listener handles does not stop the worker", async () => {
  const worker = startWith(`process.on('unhandledRejection', () => say('handled'));`);
  const app = makeApp(redis);
  await app.sendTask('faulty', ['rejection']);
  await worker.until('handled');
  expect(await (await app.sendTask('pid')).get()).toBe(worker.child.pid);
  worker.child.kill('SIGTERM');
  expect((await worker.ended).code).toBe(0);
});

describe.each([
  ['one process', []],
  ['--processes', ['--processes', '1']],
])('with %s', (_, flags) => {
  test.each([
    ['that loads', 'faults.rejection();'],
    ['that never finishes loading', `faults.timer();\nawait until('never');`],
  ])('an error in a module %s ends the command before it takes a batch', async (_, code) => {
    const waiting = await makeApp(redis).sendTask('pid');
    const worker = startWith(code, flags);
    expect((await worker.ended).code).toBe(1);
    expect(worker.logged('Error: stray')).toHaveLength(1);
    expect(await waiting.state()).toBe('PENDING');
  });

  test('an error during a shutdown lets the batch finish, and makes the exit code 1', async () => {
    const { worker, running, create } = await busyWorker(flags, ['faulty', ...range(4)]);
    worker.child.kill('SIGTERM');
    await worker.until('stopping');
    create('go');
    await worker.until('unhandled rejection');
    create('end');

    expect((await worker.ended).code).toBe(1);
    expect(await running.progress()).toMatchObject({ succeeded: 5 });
  });
});

describe('under a supervisor', () => {
  test.each(['rejection', 'timer', 'several'])('a child finishes its batch and is replaced: %s', async (fault) => {
    const { worker, app, running, create } = await busyWorker(['--processes', '1']);
    const [{ pid }] = worker.logged('holding');
    await app.sendTask('faulty', [fault]);
    await worker.until(': Error: ');
    create('go');

    await worker.until(`worker process ${pid} exited with code 1 after an uncaught error`);
    expect(errorsOf(worker)[0]).toMatchObject({ pid, error: { stack: expect.stringContaining('tasks.js') } });
    expect(await running.progress()).toMatchObject({ succeeded: 5 });
    expect(await (await app.sendTask('pid')).get()).not.toBe(pid);
    worker.child.kill('SIGTERM');
    expect(await worker.ended).toMatchObject({ code: 0, stderr: '' });
  });

  test('a child that has an error as it loads at launch ends the command', async () => {
    const worker = startWith('if (process.send) faults.rejection();', ['--processes', '1']);
    expect(await worker.ended).toMatchObject({ code: 1, stderr: expect.stringContaining('after an uncaught error') });
    expect(worker.logged('unhandled rejection: Error: stray')).toHaveLength(1);
  });

  test("an error in the supervisor itself lets its children's batches finish", async () => {
    const cwd = project({ 'tasks.js': appModule(`${TASKS}\nif (!process.send) until('fail').then(faults.timer);`) });
    const worker = await startWorkerCommand(redis, cwd, ['--processes', '1']);
    const running = await sendAll(makeApp(redis).taskNamed('held'), range(5));
    await worker.until('holding');
    writeFileSync(join(cwd, 'fail'), '');
    await worker.until('stopping');
    writeFileSync(join(cwd, 'go'), '');

    expect((await worker.ended).code).toBe(1);
    expect(errorsOf(worker)).toMatchObject([{ pid: worker.child.pid }]);
    expect(await running.progress()).toMatchObject({ succeeded: 5 });
  });
});
