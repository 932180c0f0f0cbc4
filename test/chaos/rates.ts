import type { RateOptions } from 'sheaf';

/** The shared limit, the tasks that are on it, and the share of each window that only `high` requests may use. */
export const SHARED = { name: 'provider', tasks: ['mail', 'reset'], reserve: 0.2 };
/** The task that has a `keyLimit`. */
export const KEY_LIMITED = 'webhook';
/** The keys of every task with `groupBy`. */
export const KEYS = ['key0', 'key1', 'key2', 'key3', 'key4'];

/** How many requests a second the code allows: on the shared limit, and for each key. */
export interface Speeds {
  readonly shared: number;
  readonly perKey: number;
}

/** The windows of a limit with this speed. The long one holds less than three short ones, so each binds at times. */
export function windowsOf(perSecond: number): { count: number; seconds: number }[] {
  return [
    { count: perSecond, seconds: 1 },
    { count: Math.ceil(2.5 * perSecond), seconds: 3 },
  ];
}

/** The same windows, as an option. */
export function ratesOf(perSecond: number): RateOptions {
  return { requests: windowsOf(perSecond).map(({ count, seconds }) => `${count}/${seconds}s` as const) };
}
