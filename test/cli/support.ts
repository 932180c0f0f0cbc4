import { fork, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, mkdtempSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { expect, onTestFinished } from 'vitest';
import { testPrefix } from '../support/harness.js';

const root = join(import.meta.dirname, '../..');

/** Writes a project that has Sheaf, zod and pino installed, and gives its folder. */
export function project(files, packageJson = { type: 'module' }) {
  const dir = mkdtempSync(join(tmpdir(), 'sheaf-cli-'));
  onTestFinished(() => rmSync(dir, { recursive: true, force: true }));
  for (const [name, content] of Object.entries({ 'package.json': JSON.stringify(packageJson), ...files })) {
    mkdirSync(dirname(join(dir, name)), { recursive: true });
    writeFileSync(join(dir, name), content);
  }
  mkdirSync(join(dir, 'node_modules'));
  symlinkSync(root, join(dir, 'node_modules/sheaf'));
  for (const name of ['zod', 'pino']) symlinkSync(join(root, 'node_modules', name), join(dir, 'node_modules', name));
  return dir;
}

/** The text of a module that exports the running test's app, and then goes on with `body`. */
export const appModule = (body) =>
  `import { App } from 'sheaf';\nexport const app = new App({ prefix: '${testPrefix()}' });\n${body}`;

const withPrefix = (args) => (args.includes('-A') ? args : ['--prefix', testPrefix(), ...args]);

/** Starts the command in a process of its own, on the test's Redis and prefix. It is killed when the test ends. */
export function start(redis, args, { input, env, ...options } = {}) {
  const child = spawn(process.execPath, [join(root, 'dist/cli/main.js'), ...withPrefix(args)], {
    env: { ...process.env, SHEAF_BROKER_URL: redis.url, ...env },
    ...options,
  });
  const running = {
    child,
    stdout: '',
    stderr: '',
    /** The whole lines of standard output so far, read as JSON. */
    records: () =>
      running.stdout
        .split('\n')
        .slice(0, -1)
        .map((line) => JSON.parse(line)),
    logged: (message) => running.records().filter((record) => record.message.includes(message)),
    /** Waits until `count` lines of the log have this message. It fails if the command ends without them. */
    async until(message, count = 1) {
      const isOver = running.ended.then(() => true);
      while (running.logged(message).length < count) {
        if (await Promise.race([isOver, once(child.stdout, 'data').then(() => false)])) break;
      }
      expect(running.logged(message).length, running.stdout + running.stderr).toBeGreaterThanOrEqual(count);
    },
    ended: once(child, 'close').then(([code]) => ({ code, stdout: running.stdout, stderr: running.stderr })),
  };
  for (const name of ['stdout', 'stderr']) {
    child[name]?.setEncoding('utf8').on('data', (text) => {
      running[name] += text;
    });
  }
  child.stdin.on('error', () => {}).end(input);
  onTestFinished(() => void child.kill('SIGKILL'));
  return running;
}

/** The processes of host.js that are between commands. They end when the test file's process does. */
const idleHosts = [];

/**
 * Runs the command to its end, and gives its `code`, `stdout` and `stderr`. Commands share a process, which is many
 * times quicker. To test the process itself, as with signals, pipes, `env` or a worker, use `start`.
 */
export async function run(redis, args, { cwd = root, input = '', ...others } = {}) {
  if (Object.keys(others).length > 0) return start(redis, args, { cwd, input, ...others }).ended;
  const host =
    idleHosts.pop() ?? fork(new URL('./host.js', import.meta.url), { execArgv: [], serialization: 'advanced' });
  onTestFinished(() => void (idleHosts.includes(host) || host.kill('SIGKILL')));
  const ended = await new Promise((resolve, reject) => {
    host.removeAllListeners('exit').once('exit', (code) => reject(new Error(`the command's host exited with ${code}`)));
    host.once('message', resolve).send({ args: withPrefix(args), cwd, broker: redis.url, input });
  });
  idleHosts.push(host);
  return ended;
}

/**
 * Starts the command with its standard error posing as a terminal, so that it draws its progress bars.
 * `options.cwd` must be a `project`.
 */
export function startOnTerminal(redis, args, options) {
  const preload = join(options.cwd, 'terminal.cjs');
  writeFileSync(preload, 'Object.assign(process.stderr, { isTTY: true, columns: 120 });');
  return start(redis, args, { ...options, env: { NODE_OPTIONS: `--require "${preload}"` } });
}

/** Runs the command with --json, expects it to succeed, and gives its answer. */
export async function ask(redis, args, options = {}) {
  const { code, stdout, stderr } = await run(redis, [...args, '--json'], options);
  expect(code, stderr).toBe(0);
  return JSON.parse(stdout);
}

/** Starts `sheaf worker` on a project's tasks.js, and waits until it is ready. */
export async function startWorkerCommand(redis, cwd, flags = [], options = {}) {
  const worker = start(redis, ['-A', 'tasks.js', 'worker', ...flags], { cwd, ...options });
  await worker.until('ready');
  return worker;
}

/** The rows of a printed table, each with its cells under their titles. */
export function rowsOf(text) {
  const [titles, ...rows] = text
    .trim()
    .split('\n')
    .map((line) => line.split(/ {2,}/));
  return rows.map((cells) => Object.fromEntries(titles.map((title, at) => [title, cells[at]])));
}

/** A time as the command prints it. */
export const stamp = (date) => `${date.toISOString().slice(0, 19)}Z`;
