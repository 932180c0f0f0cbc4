import onDemand from '../batch/on-demand.cjs';

/** When a schedule ticks: by a cron expression in a time zone, or at every multiple of a period since 1970. */
export type Timetable = { cron: string; timezone: string } | { everyMs: number; timezone: string };

// A wall time is what a zone's clocks show, read as if it were UTC. cron-parser is given only wall times, because it
// skips and repeats ticks where clocks change by other than an hour, or not on the hour.

/** The first wall time after another that matches the cron expression. */
type NextMatch = (wallMs: number) => number;

/** How far a zone's clocks are ahead of UTC at a moment, in milliseconds. */
type OffsetAt = (atMs: number) => number;

const MINUTE_MS = 60_000;
// No zone changes its clocks by more than this, or twice within two of these.
const DAY_MS = 86_400_000;

/**
 * The first tick after a time. Throws if the cron expression is bad.
 * @param seed Fixes what `H` stands for, so that all workers agree.
 */
export function nextTick(timetable: Timetable, afterMs: number, seed: string): number {
  if ('everyMs' in timetable) return (Math.floor(afterMs / timetable.everyMs) + 1) * timetable.everyMs;
  const expression = onDemand.cronParser().CronExpressionParser.parse(timetable.cron, { tz: 'UTC', hashSeed: seed });
  const nextMatch: NextMatch = (wallMs) => {
    expression.reset(new Date(wallMs));
    return expression.next().getTime();
  };
  const zone = onDemand.luxon().Info.normalizeZone(timetable.timezone);
  const offsetAt: OffsetAt = (atMs) => Math.round(zone.offset(atMs) * MINUTE_MS);
  const next = expression.fields.hour.values.length === 24 ? nextOfEveryHour : nextOfSetHours;
  return next(Math.floor(afterMs), nextMatch, offsetAt);
}

/** The last tick up to `nowMs`, given a tick that is no later than that. */
export function lastTick(timetable: Timetable, tickMs: number, nowMs: number, seed: string): number {
  let [lastMs, boundMs] = [tickMs, nowMs];
  // A search by halves, since there may be millions of ticks in between. No tick lies after `boundMs`, up to `nowMs`.
  while (nextTick(timetable, lastMs, seed) <= boundMs) {
    const middleMs = Math.floor((lastMs + boundMs) / 2);
    const laterMs = nextTick(timetable, middleMs, seed);
    if (laterMs <= boundMs) lastMs = laterMs;
    else boundMs = middleMs;
  }
  return lastMs;
}

/** For an expression that matches every hour. It ticks whenever the clocks show a match, also in a repeated hour. */
function nextOfEveryHour(afterMs: number, nextMatch: NextMatch, offsetAt: OffsetAt): number {
  for (let fromMs = afterMs; ; ) {
    const offsetMs = offsetAt(fromMs + 1);
    const tickMs = nextMatch(fromMs + offsetMs) - offsetMs;
    const changeMs = changeWithin(fromMs + 1, Math.min(tickMs, fromMs + DAY_MS), offsetAt);
    if (changeMs !== undefined) fromMs = changeMs - 1;
    else if (tickMs <= fromMs + DAY_MS) return tickMs;
    // A change of the clocks that is far from any match can neither make a tick nor take one away.
    else fromMs = Math.max(fromMs + DAY_MS, tickMs - 2 * DAY_MS);
  }
}

/** For an expression with set hours. It ticks when the clocks first reach a match, even if they jump over it. */
function nextOfSetHours(afterMs: number, nextMatch: NextMatch, offsetAt: OffsetAt): number {
  // If the clocks have just gone back, they have already reached a later time than they show.
  const lastChangeMs = changeWithin(afterMs - DAY_MS, afterMs, offsetAt);
  const reachedMs = lastChangeMs === undefined ? -Infinity : lastChangeMs - 1 + offsetAt(lastChangeMs - 1);
  const wallMs = nextMatch(Math.max(reachedMs, afterMs + offsetAt(afterMs)));

  const byOldOffsetMs = wallMs - offsetAt(wallMs - DAY_MS);
  const changeMs = changeWithin(wallMs - DAY_MS, byOldOffsetMs, offsetAt);
  return changeMs === undefined ? byOldOffsetMs : Math.max(changeMs, wallMs - offsetAt(changeMs));
}

/** The first moment with a new offset, if the clocks change after `fromMs` and no later than `toMs`. */
function changeWithin(fromMs: number, toMs: number, offsetAt: OffsetAt): number | undefined {
  const oldOffsetMs = offsetAt(fromMs);
  if (offsetAt(toMs) === oldOffsetMs) return undefined;
  let [oldMs, newMs] = [fromMs, toMs];
  while (newMs - oldMs > 1) {
    const middleMs = Math.floor((oldMs + newMs) / 2);
    if (offsetAt(middleMs) === oldOffsetMs) oldMs = middleMs;
    else newMs = middleMs;
  }
  return newMs;
}
