import { expect } from 'vitest';
import { keysOf, makeApp, range, startWorker } from '../support/harness.js';
import { caller } from '../support/stage.js';

export { BUFFERS, decline, HELD, sorted, startTask } from '../support/engine.js';

export const toCall = (value) => ({ args: [value] });
export const withId = (value) => ({ args: [value], id: String(value) });

/** The option that has a campaign call the task named "report". */
export const REPORTS = { onEnd: { task: 'report' } };

/** Serves the task named "report". `endings()` gives all that it has been sent so far, once it has run them. */
export async function startReports(redis) {
  const calls = [];
  const app = makeApp(redis);
  const task = app.task('report', {}, (...args) => void calls.push(args));
  await startWorker(app);
  const endings = async () => {
    await (await task.applyAsync(['last'], { priority: 'low' })).get();
    return calls.map(([ending]) => ending).filter((ending) => ending !== 'last');
  };
  return { task, calls, endings };
}

/** A campaign's results, in the order of their ids. */
export async function resultsOf(campaign) {
  const results = [];
  for await (const result of campaign.results()) results.push(result);
  return results.sort((one, other) => one.id.localeCompare(other.id, 'en', { numeric: true }));
}

/** The counts of a campaign that has nothing pending. */
export const ended = (succeeded, failed = 0, revoked = 0) => ({
  total: succeeded + failed + revoked,
  pending: 0,
  succeeded,
  failed,
  revoked,
});

/** A sealed campaign of the values from 0, which reports when it ends. */
export async function sealed(server, count) {
  const task = caller(server);
  const spring = task.campaign('spring', REPORTS);
  await spring.add(range(count), withId);
  await spring.seal();
  return { task, spring };
}

/** The endings that were reported, once the outbox has none left to deliver. */
export async function delivered(reports, server) {
  await expect.poll(() => keysOf(server, 'task')).not.toContain('callbacks');
  return reports.endings();
}

/** Each request's value if it has succeeded, and otherwise its error's name. */
export const outcomesOf = async (campaign) =>
  (await resultsOf(campaign)).map(({ value, error }) => error?.name ?? value);
