import { expect } from 'vitest';
import { setClock } from './clock.js';
import { makeApp, range, recorder, startWorker } from './harness.js';
import { keyNamed } from './stage.js';

export const MINUTE_MS = 60_000;
export const HOUR_MS = 3_600_000;

/** Options under which nothing is flushed until the test asks for it. */
export const HELD = { flushEvery: Infinity, flushInterval: 86_400 };

export const ONE_KEY = { groupBy: () => 'key' };

/** A table for `test.each`: the options of a task with one buffer, and of a task with a buffer for each key. */
export const BUFFERS = [
  ['without keys', {}],
  ['under a key', ONE_KEY],
];

export const sorted = (values) => values.toSorted((a, b) => a - b);

/** Starts a worker for the batch task named "task", on an app of its own, and records what its handler sees. */
export async function startTask(server, options, inner = undefined, { app: appOptions = {}, ...workerOptions } = {}) {
  const seen = recorder(inner);
  const app = makeApp(server, appOptions);
  const task = app.batches('task', options, seen.handler);
  return { ...seen, app, task, worker: await startWorker(app, { lease: 2, ...workerOptions }) };
}

/** Sets the clock of the task named "task" to `shiftMs` past the true time. */
export const shiftClock = (redis, shiftMs) => setClock(redis.client, keyNamed(''), shiftMs);

/** Waits until no request of a task is waiting, delayed or running. */
export const untilEmpty = (task) =>
  expect.poll(() => task.stats()).toMatchObject({ waiting: 0, delayed: 0, running: 0 });

/** Flushes a task, and waits until no request of it is waiting or running. */
export async function drain(task) {
  await task.flush();
  await expect.poll(() => task.stats()).toMatchObject({ waiting: 0, running: 0 });
}

/** Resolves once the proxy has passed `count` more calls of a script. */
export async function untilCalled(proxy, script, count) {
  for (const _ of range(count)) await proxy.next(script);
}

/** A handler that rejects every request. */
export function decline(requests) {
  for (const request of requests) request.reject(new Error('declined'));
}
