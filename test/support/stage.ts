import { onTestFinished } from 'vitest';
import { makeApp, recorder, startWorker, testPrefix } from './harness.js';
import { startProxy } from './proxy.js';

/** A proxy to the file's Redis. Make it before the apps that use it, so that it stops after them. */
export async function makeProxy(redis) {
  const proxy = await startProxy(redis.server.port);
  onTestFinished(() => proxy.stop());
  return proxy;
}

/** The task named "task", as a caller sees it. */
export const caller = (redis) => makeApp(redis).taskNamed('task');

/**
 * Starts a worker in this process for the task named "task", and records what its handler sees. `failures` has the
 * name of each error that it stored, which for a lost request is that of the worker who recovered it.
 */
export async function startWitness(server, options, inner = undefined, workerOptions = {}) {
  const seen = recorder(inner);
  const app = makeApp(server, { sendTimeout: 60 });
  app.batches('task', options, seen.handler);
  const worker = await startWorker(app, { lease: 2, ...workerOptions });
  const failures = [];
  worker.on('requestFailure', ({ error }) => failures.push(error.name));
  return { ...seen, app, worker, failures };
}

/** A handler that gives each request its first argument as its result. */
export function echo(requests) {
  for (const request of requests) request.resolve(request.args[0]);
}

/** Each request's value if it has succeeded, its error's name if it has failed, and otherwise its state. */
export async function outcomes(group) {
  const results = await Promise.all(group.results.map((result) => result.peek()));
  return results.map(({ state, value, error }) => (state === 'SUCCESS' ? value : (error?.name ?? state)));
}

export const lost = (count) => Array(count).fill('WorkerLostError');

/** The stats of a task that holds nothing. */
export const EMPTY = { waiting: 0, delayed: 0, running: 0, dead: 0 };

/** The full name of one of the keys of the task named "task". */
export const keyNamed = (name) => `${testPrefix()}:{task}:${name}`;
