import { Redis } from 'ioredis';
import { App } from 'sheaf';
import { afterAll, afterEach, beforeAll, expect, onTestFinished } from 'vitest';
import { startRedis } from '../../scripts/redis-server.js';
import { auditAll } from './audit.js';

/** Starts one Redis for the tests of a file, and audits each test's tasks. `redis.client` is a plain connection. */
export function useRedis(args = []) {
  const redis = { server: undefined, client: undefined, url: '' };
  beforeAll(async () => {
    redis.server = await startRedis(args);
    redis.url = redis.server.url;
    redis.client = new Redis(redis.url).on('error', () => {});
  });
  afterEach(async () => expect(await auditAll(redis.client, testPrefix())).toEqual([]));
  afterAll(async () => {
    redis.client.disconnect();
    await redis.server.stop();
  });
  return redis;
}

const prefixes = new Map();

/** A key prefix that every app of the running test shares, and no other test. */
export function testPrefix() {
  const name = expect.getState().currentTestName;
  if (!prefixes.has(name)) prefixes.set(name, `test${prefixes.size}`);
  return prefixes.get(name);
}

/** An app that is closed when the test ends. What it logs is in `app.logged`. */
export function makeApp(redis, options = {}) {
  const logged = [];
  const log = (message) => logged.push(message);
  const app = new App({ broker: redis.url, prefix: testPrefix(), logger: { warn: log, error: log }, ...options });
  onTestFinished(() => app.close());
  return Object.assign(app, { logged });
}

/** A started worker that does not hold up the end of the test. */
export async function startWorker(app, options = {}) {
  const worker = app.worker({ shutdownTimeout: 0.5, ...options });
  await worker.start();
  return worker;
}

/** Starts `count` workers for a task named "task", each with an app of its own, and gives the task of the first. */
export async function serve(redis, options, handler, count = 1, workerOptions = {}) {
  const apps = range(count).map(() => makeApp(redis));
  const tasks = apps.map((app) => app.batches('task', options, handler));
  const workers = await Promise.all(apps.map((app) => startWorker(app, workerOptions)));
  return Object.assign(tasks[0], { app: apps[0], worker: workers[0] });
}

/** A handler that notes each batch, and then runs `inner`. `values` has each request's first argument. */
export function recorder(inner = undefined) {
  const batches = [];
  const handler = (requests, batch) => {
    const values = requests.map((request) => request.args[0]);
    batches.push({ values, key: batch.key, trigger: batch.trigger, atMs: Date.now() });
    return inner?.(requests, batch);
  };
  return {
    handler,
    batches,
    values: () => batches.flatMap((batch) => batch.values),
    sizes: () => batches.map((batch) => batch.values.length),
  };
}

/** A promise that a test opens by hand. */
export function gate() {
  let open = () => {};
  const opened = new Promise((resolve) => {
    open = resolve;
  });
  return { opened, open };
}

export const range = (count, from = 0) => Array.from({ length: count }, (_, index) => from + index);

/** Sends one request for each value. */
export const sendAll = (task, values, options = {}) =>
  task.delayMany(values, (value) => ({ args: [value], ...options }));

/** The start of a task's keys. */
export const baseOf = (taskName) => `${testPrefix()}:{${taskName}}:`;

/** The names of a task's keys, without their common start. */
export async function keysOf(redis, taskName) {
  const base = baseOf(taskName);
  return (await redis.client.keys(`${base}*`)).map((key) => key.slice(base.length)).sort();
}
