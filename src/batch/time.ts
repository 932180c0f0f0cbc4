import { types } from 'node:util';
import type { DateTime, Duration } from 'luxon';
import { type Check, is } from './check.js';
import onDemand from './on-demand.cjs';

/** A length of time: seconds, fractions allowed, or a luxon `Duration`. */
export type Seconds = number | Duration;

/** A moment: a `Date`, a luxon `DateTime`, or ISO text, which is in the app's time zone if it has no offset. */
export type Instant = Date | DateTime | string;

const DAY_MS = 86_400_000;

/** The longest wait that a Node.js timer can hold. */
export const MAX_TIMER_MS = 24 * DAY_MS;

// A hundred years keeps every stored time at thirteen digits, and catches a timestamp passed as a duration.
const MAX_DURATION_MS = 36_500 * DAY_MS;

/** Whether a value is meant as a duration, and not as an instant. */
export function isSeconds(value: unknown): value is Seconds {
  return typeof value === 'number' || isDuration(value);
}

/** Accepts a duration within bounds, and gives whole milliseconds. */
export function duration(leastMs = 0, mostMs = MAX_DURATION_MS): Check<number> {
  return (value, refuse) => {
    const ms = isDuration(value) ? value.toMillis() : typeof value === 'number' ? value * 1000 : Number.NaN;
    if (ms >= leastMs && ms <= mostMs) return Math.round(ms);
    return refuse(`a number of seconds or a luxon Duration, from ${leastMs / 1000} s to ${mostMs / DAY_MS} days`);
  };
}

/** Accepts an instant, and gives milliseconds since the epoch. */
export function instant(zone: string): Check<number> {
  return (value, refuse) => {
    const ms = instantMs(value, zone);
    if (ms <= Date.now() + MAX_DURATION_MS) return ms;
    return refuse('a Date, a luxon DateTime or ISO text such as "2030-01-31T09:00", within 100 years');
  };
}

/** Accepts the name of a time zone. */
export const timeZone = is<string>(
  'an IANA time zone such as "Europe/Paris"',
  (value) => typeof value === 'string' && (value === 'UTC' || onDemand.luxon().IANAZone.isValidZone(value)),
);

// luxon marks its objects in this way so that any copy of it can recognise them. Reading the marks needs no copy.
function isDuration(value: unknown): value is Duration {
  return (value as { isLuxonDuration?: unknown } | null | undefined)?.isLuxonDuration === true;
}

function isDateTime(value: unknown): value is DateTime {
  return (value as { isLuxonDateTime?: unknown } | null | undefined)?.isLuxonDateTime === true;
}

function instantMs(value: unknown, zone: string): number {
  if (types.isDate(value)) return value.getTime();
  if (isDateTime(value)) return value.toMillis();
  return typeof value === 'string' ? onDemand.luxon().DateTime.fromISO(value, { zone }).toMillis() : Number.NaN;
}
