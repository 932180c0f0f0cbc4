import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { makeApp, sendAll, useRedis } from '../support/harness.js';
import { appModule, project, start, startWorkerCommand } from './support.js';

const redis = useRedis();

const TASKS = `import { setTimeout as sleep } from 'node:timers/promises';
const say = (message) => console.log(JSON.stringify({ message, pid: process.pid }));
const block = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
app.task('pid', {}, () => process.pid);
app.task('crash', {}, () => process.exit(7));
app.task('block', {}, async (ms) => { await sleep(50); say('blocking'); block(ms ?? Infinity); });
app.task('sleep', {}, (ms) => { say('sleeping'); return sleep(ms); });
app.task('limited-block', { timeLimit: 0.1 }, async () => { await sleep(1); block(Infinity); });
app.task('limited-hang', { timeLimit: 0.1 }, () => new Promise(() => {}));
app.task('limited-wait', { timeLimit: 1 }, function () {
  say('waiting');
  return new Promise((resolve) => this.signal.addEventListener('abort', resolve));
});`;

const supervise = (count, flags = [], options = {}) =>
  startWorkerCommand(
    redis,
    project({ 'tasks.js': appModule(TASKS) }),
    ['--processes', String(count), ...flags],
    options,
  );

// A child's clock and its checks go five times as fast, in its watchdog thread too. So 5 s of grace last 1 s.
const FAST_CLOCK = `const [{ uptime }, every] = [process, setInterval];
process.uptime = () => uptime() * 5;
globalThis.setInterval = (run, ms) => every(run, ms === 250 ? 50 : ms);`;

function superviseFast(flags = []) {
  const preload = join(project({ 'fast.cjs': FAST_CLOCK }), 'fast.cjs');
  return supervise(1, flags, { env: { NODE_OPTIONS: `--require "${preload}"` } });
}

const pidsOf = async (app) => (await app.taskNamed('pid').status()).workers.map(({ pid }) => pid);

// An orphan that nobody has reaped still has a pid, but is not running.
function isRunning(pid) {
  try {
    return !execFileSync('ps', ['-o', 'stat=', '-p', String(pid)], { encoding: 'utf8' }).includes('Z');
  } catch {
    return false;
  }
}

test('Ctrl-C, which reaches every process, lets the running batch finish and leaves no child', async () => {
  const supervisor = await supervise(2, [], { detached: true });
  const app = makeApp(redis);
  const pids = await pidsOf(app);
  expect(pids.filter(isRunning)).toHaveLength(2);
  const running = await app.sendTask('sleep', [500]);
  await supervisor.until('sleeping');

  process.kill(-supervisor.child.pid, 'SIGINT');
  expect(await supervisor.ended).toMatchObject({ code: 0, stderr: '' });
  expect(await running.state()).toBe('SUCCESS');
  expect(supervisor.logged('batch')).toMatchObject([{ task: 'sleep', pid: supervisor.logged('sleeping')[0].pid }]);
  expect(pids.filter(isRunning)).toEqual([]);
});

test('a child that dies is replaced, after a longer wait each time', async () => {
  const app = makeApp(redis);
  // The first dies on a backlog, as soon as it starts.
  await app.sendTask('crash');
  const supervisor = await supervise(1);
  await supervisor.until('exited with code 7');
  await app.sendTask('crash');
  await supervisor.until('exited with code 7', 2);
  expect(isRunning(await (await app.sendTask('pid')).get())).toBe(true);
  expect(supervisor.logged('exited').map(({ restartIn }) => restartIn)).toEqual([0.25, 0.5]);
});

test('a child that cannot start gives one line and a non-zero exit', async () => {
  const cwd = project({ 'tasks.js': appModule(`${TASKS}\nif (process.send) throw new Error('port taken');`) });
  const ended = await start(redis, ['-A', 'tasks.js', 'worker', '--processes', '2'], { cwd }).ended;
  expect(ended).toMatchObject({
    code: 2,
    stderr: expect.stringMatching(/^sheaf: cannot load tasks.js: port taken.*\n$/),
  });
});

test('a child that blocks its event loop well past a timeLimit is killed, and its request is kept', async () => {
  const supervisor = await superviseFast(['--lease', '1']);
  const app = makeApp(redis);
  const stuck = await app.sendTask('limited-block');
  await supervisor.until('task "limited-block" was stuck well past its timeLimit');
  await expect(stuck.get()).rejects.toMatchObject({ name: 'WorkerLostError' });
});

test('a handler that ignores its signal costs its process, but only after the other batches have finished', async () => {
  const supervisor = await superviseFast();
  const app = makeApp(redis);
  const [neighbour] = await Promise.all([app.sendTask('sleep', [2_000]), app.sendTask('limited-hang')]);
  await supervisor.until('task "limited-hang" was stuck well past its timeLimit');
  expect(await neighbour.state()).toBe('SUCCESS');
});

test("a handler with no limit may block for longer than its neighbour's limit", async () => {
  const supervisor = await superviseFast();
  const app = makeApp(redis);
  const pids = await pidsOf(app);
  await app.sendTask('limited-wait');
  await supervisor.until('waiting');
  expect(await (await sendAll(app.taskNamed('block'), [2_500])).settled()).toEqual([{ state: 'SUCCESS' }]);
  expect([await (await app.sendTask('pid')).get()]).toEqual(pids);
});

test.each([
  ['is killed', 'SIGKILL', null],
  ['reaches its shutdown deadline', 'SIGTERM', 0],
])('no child, even a blocked one, outlives a supervisor that %s', async (_, signal, code) => {
  const supervisor = await supervise(2, ['--shutdown-timeout', '0']);
  const app = makeApp(redis);
  const pids = await pidsOf(app);
  onTestFinished(() => {
    for (const pid of pids.filter(isRunning)) process.kill(pid, 'SIGKILL');
  });
  await app.sendTask('block');
  await supervisor.until('blocking');
  expect(pids.filter(isRunning)).toHaveLength(2);
  supervisor.child.kill(signal);
  await expect.poll(() => pids.filter(isRunning), { interval: 100 }).toEqual([]);
  expect((await supervisor.ended).code).toBe(code);
});
