// Sets the starts that handlers noted against the rates that were in force, and against the rests that they asked for.
import type { Evidence } from './accounts.js';
import { type Journal, mayBeUndoneBy, meets, type Span } from './journal.js';
import type { RateChange } from './operator.js';
import { KEY_LIMITED, KEYS, SHARED, windowsOf } from './rates.js';

/** How full the windows of one kind of limit were. One window of each length ends at each start. */
export interface Use {
  windows: number;
  /** Those that held nine tenths of their count, or more. */
  nearlyFull: number;
  /** The fullest, as a percentage of its count. */
  busiestPercent: number;
}

/** How the limits held. */
export interface LimitAccounts {
  sharedUse: Use;
  /** The same for the requests that are not `high`, against what the reserve leaves them. */
  ordinaryUse: Use;
  keyUse: Use;
  exceededWindows: string[];
  rateChanges: number;
  /** Starts that a freeze may have kept from the log, and that count from when it began. */
  frozenStarts: number;
  throttles: number;
  /** Batches that were asked for while their task, or their key, was to rest. */
  restlessBatches: string[];
}

/** A call of a handler. Its span ends at the log line, and is longer than a moment only if a freeze came first. */
type Start = Journal['started'][number] & Span & { askedAtMs: number };

/** One count that a limit keeps. */
interface Meter {
  readonly name: string;
  /** In the order of their ends. */
  readonly starts: readonly Start[];
  /** Requests a second in the code, and the operator's changes to that. */
  readonly perSecond: number;
  readonly changes: readonly RateChange[];
  /** Only the requests that are not `high` count, against what the reserve leaves. */
  readonly isOrdinary?: boolean;
}

/** Checks every window of the shared limit and of each key, and every rest. */
export function settleLimits(evidence: Evidence): LimitAccounts {
  const { journal, operator, speeds } = evidence;
  const starts = readStarts(evidence);
  const changesOf = (key?: string): RateChange[] => operator.rateChanges.filter((change) => change.key === key);
  const shared: Meter = {
    name: SHARED.name,
    starts: starts.filter(({ task }) => SHARED.tasks.includes(task)),
    perSecond: speeds.shared,
    changes: changesOf(),
  };
  const ordinary = { ...shared, name: `${SHARED.name} below high`, isOrdinary: true };
  const ofKeys = KEYS.map((key) => ({
    name: key,
    starts: starts.filter((start) => start.task === KEY_LIMITED && start.key === key),
    perSecond: speeds.perKey,
    changes: changesOf(key),
  }));

  const exceededWindows: string[] = [];
  const useOf = (...meters: Meter[]): Use => {
    const windows = meters.flatMap((meter) => measureWindows(meter, evidence));
    exceededWindows.push(...windows.filter(({ share }) => share > 1).map(({ text }) => text));
    return {
      windows: windows.length,
      nearlyFull: windows.filter(({ share }) => share >= 0.9).length,
      busiestPercent: Math.ceil(100 * windows.reduce((most, { share }) => Math.max(most, share), 0)),
    };
  };
  return {
    sharedUse: useOf(shared),
    ordinaryUse: useOf(ordinary),
    keyUse: useOf(...ofKeys),
    exceededWindows,
    rateChanges: operator.rateChanges.length,
    frozenStarts: starts.filter(({ fromMs, toMs }) => fromMs < toMs).length,
    throttles: journal.throttled.length,
    restlessBatches: findRestless(starts, evidence),
  };
}

/**
 * A process that is frozen just after its last look at the clock starts the batch when it thaws, however late that is.
 * That can only be the first start after the thaw, and of a batch that was asked for before the freeze.
 */
function readStarts({ journal, takes, freezes }: Evidence): Start[] {
  const starts = journal.started
    .map((start) => ({
      ...start,
      fromMs: start.atMs,
      toMs: start.atMs,
      askedAtMs: takes.askedAtMs(start.task, start.batch),
    }))
    .sort((a, b) => a.atMs - b.atMs);
  for (const freeze of freezes) {
    const first = starts.find(({ pid, atMs }) => pid === freeze.pid && atMs > freeze.toMs);
    if (first && first.askedAtMs < freeze.toMs) first.fromMs = freeze.fromMs;
  }
  return starts;
}

/** Measures the windows that end at each start. A start is in a window only if all of its span is. */
function measureWindows(meter: Meter, evidence: Evidence): { share: number; text: string }[] {
  const isCounted = (number: number): boolean => !(meter.isOrdinary && evidence.high.has(number));
  const changes = meter.changes.map((change) => ({ ...change, actsUntilMs: actsUntilMs(change, evidence) }));
  return meter.starts.flatMap((last, at) =>
    windowsOf(meter.perSecond).map(({ seconds }, index) => {
      const window = { fromMs: last.toMs - seconds * 1000, toMs: last.toMs };
      let first = at;
      while ((meter.starts[first - 1]?.toMs ?? 0) > window.fromMs) first--;
      const inside = meter.starts
        .slice(first, at + 1)
        .filter((start) => start.fromMs > window.fromMs && !isLostBy(last.toMs, start, evidence));
      const used = inside.flatMap(({ numbers }) => numbers).filter(isCounted).length;
      const whole = windowsOf(highestSpeedIn(window, meter.perSecond, changes, evidence))[index]?.count ?? 0;
      const count = meter.isOrdinary ? Math.max(Math.floor(whole * (1 - SHARED.reserve) + 1e-9), 1) : whole;
      const each = used > count ? inside.map((start) => describeStart(start, window)) : [];
      return {
        share: used / count,
        text: `${meter.name} had ${used} of ${count} in ${seconds} s (${each.join(', ')})`,
      };
    }),
  );
}

function describeStart({ numbers, atMs, askedAtMs }: Start, window: Span): string {
  return `${numbers.length} at ${Math.round(atMs - window.fromMs)} ms, taken ${Math.round(atMs - askedAtMs)} ms before`;
}

/** Whether Redis may by then have gone back to a snapshot from before a start was counted. */
function isLostBy(atMs: number, start: Start, evidence: Evidence): boolean {
  return mayBeUndoneBy(atMs, { fromMs: start.askedAtMs, toMs: start.toMs }, evidence.rollbacks);
}

/** A call that was answered may also have a copy that is delivered late. */
function actsUntilMs(change: Span, { lateSteering }: Evidence): number {
  return Math.max(change.toMs, ...lateSteering.filter((late) => meets(change, late)).map(({ toMs }) => toMs));
}

/** A speed may be in force from when it is asked for, until Redis has confirmed and kept one that surely came later. */
function highestSpeedIn(
  window: Span,
  perSecond: number,
  changes: readonly (RateChange & { actsUntilMs: number })[],
  evidence: Evidence,
): number {
  const confirmed = changes.filter(
    (change) => change.answer && change.toMs < window.fromMs && !mayBeUndoneBy(window.toMs, change, evidence.rollbacks),
  );
  const lastFromMs = confirmed.at(-1)?.fromMs;
  const speeds = changes
    .filter((change) => change.fromMs < window.toMs && change.actsUntilMs >= (lastFromMs ?? 0))
    .map((change) => change.perSecond ?? perSecond);
  return Math.max(lastFromMs === undefined ? perSecond : 0, ...speeds);
}

/** A rest begins at some time during `throttle()`, so it surely lasts from the end of that call until `untilMs`. */
function findRestless(starts: readonly Start[], evidence: Evidence): string[] {
  return evidence.journal.throttled.flatMap((rest) =>
    starts
      .filter(({ askedAtMs, atMs }) => askedAtMs > rest.toMs && atMs < rest.untilMs)
      .filter(({ task, key }) => task === rest.task && (rest.key === undefined || key === rest.key))
      .filter(({ atMs }) => !mayBeUndoneBy(atMs, rest, evidence.rollbacks))
      .map(({ task, batch }) => `${batch} of ${task}`),
  );
}
