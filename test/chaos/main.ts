// `npm run chaos`. It exits with 1 if a promise was broken.
import { Command, InvalidArgumentError } from 'commander';
import type { Use } from './limit-accounts.js';
import { type Plan, type Report, runChaos } from './run.js';

function wholeNumber(text: string): number {
  if (!/^\d{1,9}$/.test(text)) throw new InvalidArgumentError('Give a whole number.');
  return Number(text);
}

const { json, ...plan } = new Command('npm run chaos --')
  .description(
    'Runs requests through crashes, deploys, steering and network faults on a private Redis, and accounts for each.',
  )
  .option('--seed <number>', 'fixes the draw of faults and requests', wholeNumber, 1)
  .option('--requests <count>', 'how many requests to send', wholeNumber, 20_000)
  .option('--faults <count>', 'the least number of faults', wholeNumber, 30)
  .option('--acks-late', 'run every task at least once, instead of at most once', false)
  .option('--snapshots', 'restart Redis from snapshots while the workers live', false)
  .option('--json', 'print the report as JSON', false)
  .parse()
  .opts<Plan & { json: boolean }>();

const someOf = (lines: string[]): string => lines.slice(0, 5).join('; ');

function rowsOfUse(label: string, { windows, nearlyFull, busiestPercent }: Use): [string, number][] {
  return [
    [label, windows],
    ['  at least 90% full', nearlyFull],
    ['  the busiest, in % of its count', busiestPercent],
  ];
}

/** The promises that a run broke. */
function breaches(report: Report): string[] {
  const checks: [isBroken: boolean, what: string][] = [
    [report.accepted !== plan.requests, 'not every request was accepted'],
    [report.unaccounted > 0, `requests are unaccounted for: ${report.examples.join('; ')}`],
    [report.stuck.length > 0, `tasks are stuck: ${report.stuck.join('; ')}`],
    [!plan.acksLate && report.duplicates > 0, `requests ran twice: ${someOf(report.duplicated)}`],
    [plan.acksLate && report.lost > 0, 'requests were lost despite acksLate'],
    [report.idsAcceptedTwice > 0, 'own ids were accepted twice'],
    [report.purgeMiscount > 0, `the counts that purges gave are off by ${report.purgeMiscount}`],
    [report.overlaps.length > 0, `exclusive batches overlapped: ${[...new Set(report.overlaps)].join(', ')}`],
    [report.undoneCheckpoints > 0, 'checkpoints were undone'],
    [report.miscounted.length > 0, `campaigns are miscounted: ${someOf(report.miscounted)}`],
    [report.wrongCallbacks.length > 0, `callbacks are wrong: ${someOf(report.wrongCallbacks)}`],
    [report.forbiddenBatches.length > 0, `stopped campaigns were taken: ${someOf(report.forbiddenBatches)}`],
    [report.exceededWindows.length > 0, `limits were exceeded: ${someOf(report.exceededWindows)}`],
    [report.restlessBatches.length > 0, `batches were taken during a rest: ${someOf(report.restlessBatches)}`],
    [report.staleStarts.length > 0, `replaced versions started: ${someOf(report.staleStarts)}`],
    [report.idleSchedules.length > 0, `schedules never ran: ${someOf(report.idleSchedules)}`],
    [report.duplicateTicks > 0, 'ticks ran twice'],
    [report.skippedTicks > 0, 'ticks were skipped with no fault'],
    [plan.snapshots && report.lostWritesLines === 0, 'no worker logged that Redis lost writes'],
    [!plan.snapshots && report.lostWritesLines > 0, 'a worker logged that Redis lost writes, and it had lost none'],
    [report.discrepancies.length > 0, `the audit found: ${someOf(report.discrepancies)}`],
    [report.crashes.length > 0, `workers ended by themselves: ${report.crashes.join(', ')}`],
    [report.refusals.length > 0, `commands were refused: ${report.refusals.join('; ')}`],
  ];
  return checks.filter(([isBroken]) => isBroken).map(([, what]) => what);
}

// Exiting, rather than dying of the signal, takes the private Redis and the workers along.
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => process.exit(1));

const startedAtMs = performance.now();
const report = await runChaos(plan);
const seconds = Math.round((performance.now() - startedAtMs) / 1000);
const broken = breaches(report);
const faultCount = Object.values(report.faults).reduce((sum, count) => sum + count, 0);

if (json) {
  console.log(JSON.stringify({ plan, ...report, faultCount, seconds, broken }));
} else {
  const rows: [label: string, count: number][] = [
    ['faults', faultCount],
    ...Object.entries(report.faults)
      .sort()
      .map(([name, count]): [string, number] => [`  ${name}`, count]),
    ['accepted', report.accepted],
    ['  succeeded', report.succeeded],
    ['    after a replay', report.replayed],
    ['  revoked', report.revoked],
    ['    by a purge', report.purged],
    ['    in a cancelled campaign', report.cancelled],
    ['    replaced by a later version', report.superseded],
    ['  failed, and then cancelled', report.rejected],
    ['  dead letters that may have run', report.lost],
    ['    that never ran', report.lostUnseen],
    ['  sent after a snapshot, and gone', report.vanished],
    ['  unaccounted', report.unaccounted],
    [plan.acksLate ? 'duplicates (allowed)' : 'duplicates', report.duplicates],
    ['own ids accepted twice', report.idsAcceptedTwice],
    ['exclusive batches overlapping', report.overlaps.length],
    ['  more, past a lease (allowed)', report.excusedOverlaps],
    ['checkpoints undone', report.undoneCheckpoints],
    ['campaigns', report.campaigns],
    ['  paused for a while', report.pausedCampaigns],
    ['  cancelled', report.cancelledCampaigns],
    ['  further rounds, after replays', report.laterRounds],
    ['  changed after their callback', report.correctedCampaigns],
    ['  miscounted', report.miscounted.length],
    ['  batches past a pause or a cancel', report.forbiddenBatches.length],
    ['callbacks', report.callbacks],
    ['  missing, repeated or wrong', report.wrongCallbacks.length],
    ...rowsOfUse('windows of the shared limit', report.sharedUse),
    ...rowsOfUse('the same, less its reserve', report.ordinaryUse),
    ...rowsOfUse('windows of keys', report.keyUse),
    ['windows exceeded', report.exceededWindows.length],
    ['starts across a freeze (allowed)', report.frozenStarts],
    ['changes of rates', report.rateChanges],
    ['throttles', report.throttles],
    ['  batches taken during a rest', report.restlessBatches.length],
    ['requests with a collapse key', report.versions],
    ['  started after being replaced', report.staleStarts.length],
    ['calls resent after SendError', report.sendErrors],
    ['steering calls', report.steeringCalls],
    ['  with an unknown effect', report.unansweredCalls],
    ['schedule ticks', report.ticks],
    ['  duplicates', report.duplicateTicks],
    ['  skipped with no fault', report.skippedTicks],
    ["  dropped by overlap: 'skip'", report.droppedTicks],
    ['log lines on lost writes', report.lostWritesLines],
    ['audits', report.audits],
    ['  discrepancies', report.discrepancies.length],
  ];
  const mode = `${plan.acksLate ? 'acksLate' : 'at most once'}${plan.snapshots ? ', snapshots only' : ''}`;
  console.log(`seed ${plan.seed}, ${mode}, ${seconds} s`);
  for (const [label, count] of rows) console.log(label.padEnd(36) + count.toLocaleString('en').padStart(10));
  console.log(broken.length === 0 ? 'PASSED' : broken.map((what) => `FAILED: ${what}`).join('\n'));
}
process.exitCode = broken.length === 0 ? 0 : 1;
