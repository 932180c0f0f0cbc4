import { type Check, checkOptions, checkValue, is, label } from './check.js';
import { OptionError } from './errors.js';

/** A count for a window of seconds, minutes, hours or days, such as `'14/s'`, `'100/10s'` or `'50000/d'`. */
export type Rate = `${number}/${'' | number}${'s' | 'm' | 'h' | 'd'}`;

/** The most requests and batches that may start. All the rates of a list hold, and every window slides. */
export interface RateOptions {
  requests?: Rate | readonly Rate[];
  batches?: Rate | readonly Rate[];
}

/** The options of a limit that tasks share. */
export interface LimitOptions extends RateOptions {
  /** The share of each window that only requests of high priority may use, from 0 to below 1. Default: 0. */
  reserve?: number;
}

/** A limit that tasks share, from `app.limit()`. */
export interface SharedLimit {
  readonly name: string;
  /** @internal */
  readonly [DEFINITION]?: LimitDefinition;
}

/** A rate once checked: at most `count` starts in any window of `windowMs`. */
export interface Window {
  count: number;
  windowMs: number;
}

/** `RateOptions` once checked. It has at least one of the two. */
export interface Rates {
  requests?: Window[];
  batches?: Window[];
}

/** A shared limit once checked. */
export interface LimitDefinition {
  readonly name: string;
  readonly rates: Rates;
  readonly reserve: number;
}

/** Under this, a shared limit has its definition. It is the same in every copy of the library. */
export const DEFINITION: unique symbol = Symbol.for('sheaf.LimitDefinition');

const UNITS_MS = { d: 86_400_000, h: 3_600_000, m: 60_000, s: 1_000 };
const LONGEST_WINDOW_MS = 366 * UNITS_MS.d;
const MOST_WINDOWS = 8;

const window: Check<Window> = (value, refuse) => {
  const match = typeof value === 'string' ? /^([1-9]\d{0,8})\/([1-9]\d{0,7})?([smhd])$/.exec(value) : null;
  const [, count, multiple = 1, unit] = match ?? [];
  const windowMs = Number(multiple) * UNITS_MS[unit as keyof typeof UNITS_MS];
  if (windowMs <= LONGEST_WINDOW_MS) return { count: Number(count), windowMs };
  return refuse('a whole count and a unit, for up to 366 days: "14/s", "100/10s", "500/h" or "50000/d"');
};

const windows: Check<Window[]> = (value, refuse) => {
  if (!Array.isArray(value)) return [window(value, refuse)];
  if (value.length === 0 || value.length > MOST_WINDOWS) return refuse(`a rate, or a list of 1 to ${MOST_WINDOWS}`);
  return value.map((item) => window(item, (expected) => refuse(`a list in which each is ${expected}`)));
};

const RATE_CHECKS = { requests: windows, batches: windows };
const RATE_HINTS = { reserve: 'Only a limit from app.limit() has a reserve.' };
const rateOptions = is(
  'like { requests: "100/s" }',
  (value) => typeof value === 'object' && value !== null && !(DEFINITION in value),
);
const share = is<number>('a number from 0 to below 1', (value) => typeof value === 'number' && value >= 0 && value < 1);

/** Accepts the name of a shared limit. */
export const limitName = label(200);

/** The start of every message about one shared limit. */
export function aboutLimit(name: string): string {
  return `limit ${JSON.stringify(name)}`;
}

/** Checks the option `name`, which gives rates. It gives nothing if there are none. */
export function checkRates(where: string, name: string, given: unknown): Rates | undefined {
  const rates = checkOptions(`${where}: ${name}`, checkValue(where, name, given, rateOptions), RATE_CHECKS, RATE_HINTS);
  return rates.requests || rates.batches ? rates : undefined;
}

/** Checks the rates that override those in the code. `null` ends the override. */
export function checkOverride(where: string, given: unknown): Rates | undefined {
  const rates = given === null ? undefined : checkRates(where, 'rates', given);
  if (given !== null && !rates)
    throw new OptionError(`${where}: give requests or batches, or null to end the override.`);
  return rates;
}

/** Checks a shared limit. */
export function defineLimit(name: unknown, options: unknown): LimitDefinition {
  const checkedName = checkValue('limit', 'the name', name, limitName);
  const where = aboutLimit(checkedName);
  const { reserve = 0, ...rates } = checkOptions(where, options, { ...RATE_CHECKS, reserve: share });
  if (!rates.requests && !rates.batches) throw new OptionError(`${where}: give requests or batches, or both.`);
  return { name: checkedName, rates, reserve };
}

/** Checks a task's `rateLimit`, and parts it into the task's own rates and the limits that it shares, in order. */
export function checkRateLimit(where: string, given: unknown): { rates?: Rates; sharedLimits: LimitDefinition[] } {
  const shared = new Map<string, LimitDefinition>();
  let rates: Rates | undefined;
  for (const part of given === undefined ? [] : [given].flat()) {
    if (typeof part === 'object' && part !== null && DEFINITION in part) {
      const { name, [DEFINITION]: definition } = part as SharedLimit;
      if (!definition) throw new OptionError(`${where}: ${aboutLimit(name)} has no rates here. Use app.limit().`);
      shared.set(name, definition);
      continue;
    }
    for (const [measure, more] of Object.entries(checkRates(where, 'rateLimit', part) ?? {})) {
      rates = { ...rates, [measure]: [...(rates?.[measure as keyof Rates] ?? []), ...more] };
    }
  }
  return { rates, sharedLimits: [...shared.values()].sort((one, other) => (one.name < other.name ? -1 : 1)) };
}

/** A rate as a user writes it. */
export function spellWindow({ count, windowMs }: Window): Rate {
  const [unit, unitMs] = Object.entries(UNITS_MS).find(([, unitMs]) => windowMs % unitMs === 0) as [string, number];
  return `${count}/${windowMs === unitMs ? '' : windowMs / unitMs}${unit}` as Rate;
}
