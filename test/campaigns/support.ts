import { makeApp, startWorker } from '../support/harness.js';

export { BUFFERS, decline, HELD, sorted, startTask } from '../engine/support.js';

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
