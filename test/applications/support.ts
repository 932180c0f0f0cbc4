import { makeApp, startWorker } from '../support/harness.js';

/** The ways in which an app can run its handlers. */
export const MODES = ['redis', 'eager', 'record'];

/** An app of one mode. `finish()` gives the results of some calls, after doing what the mode needs to run them. */
export function appIn(mode, redis) {
  const app = makeApp(redis, mode === 'redis' ? {} : { [mode]: true });
  let worker: Promise<unknown> | undefined;
  async function finish(...results) {
    if (mode === 'record') await app.drain();
    if (mode === 'redis') worker ??= startWorker(app);
    await worker;
    await Promise.allSettled(results.map((result) => result.get()));
    return Promise.all(results.map((result) => result.peek()));
  }
  return { app, finish };
}

export const toCall = (value) => ({ args: [value] });
