import { makeApp, recorder, startWorker } from '../support/harness.js';

/** The most that started in any one window. */
export function busiest(batches, windowMs = 1000, weigh = (batch) => batch.values.length) {
  const inWindow = (from) => batches.filter(({ atMs }) => atMs >= from && atMs < from + windowMs);
  return Math.max(...batches.map(({ atMs }) => inWindow(atMs).reduce((sum, batch) => sum + weigh(batch), 0)));
}

/**
 * Starts workers whose tasks share the limit "provider". It gives the first app's tasks by name, and one record of all
 * their batches.
 */
export async function serveShared(redis, limitOptions, tasks, { workers = 1, inner, ...workerOptions } = {}) {
  const seen = recorder(inner);
  const served = [];
  while (served.length < workers) {
    const app = makeApp(redis);
    const limit = app.limit('provider', limitOptions);
    const defined = Object.entries(tasks).map(([name, options]) => [
      name,
      app.batches(name, { rateLimit: limit, ...options }, seen.handler),
    ]);
    served.push({ app, limit, ...Object.fromEntries(defined), worker: await startWorker(app, workerOptions) });
  }
  return { ...served[0], ...seen };
}
