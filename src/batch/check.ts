import { inspect, types } from 'node:util';
import { closest, distance } from 'fastest-levenshtein';
import { OptionError } from './errors.js';

/** Reads one option. For a bad value it calls `refuse` with what the option must be. */
export type Check<T> = (value: unknown, refuse: (expected: string) => never) => T;

/** What `checkOptions` gives for a table of checks. */
export type Checked<Checks> = { [Name in keyof Checks]?: Checks[Name] extends Check<infer T> ? T : never };

/**
 * Reads an options object by a table of checks, and refuses names that are not in the table.
 * @param where The start of each message, such as `task "send-email"`.
 * @param hints What to say about names that are known from elsewhere.
 */
export function checkOptions<Checks extends Record<string, Check<unknown>>>(
  where: string,
  options: unknown,
  checks: Checks,
  hints: Record<string, string> = {},
): Checked<Checks> {
  if (typeof options !== 'object' || options === null || Array.isArray(options)) {
    // Text is not quoted, since it may be a URL with a password.
    const given = typeof options === 'string' ? 'text' : describe(options);
    throw new OptionError(`${where}: options must be an object, not ${given}.`);
  }
  const checked: Record<string, unknown> = {};
  for (const name of Object.keys(options)) {
    const value = (options as Record<string, unknown>)[name];
    const check = Object.hasOwn(checks, name) ? checks[name] : undefined;
    if (!check) {
      const hint = Object.hasOwn(hints, name) ? hints[name] : suggest(name, Object.keys(checks));
      throw new OptionError(`${where}: unknown option "${name}". ${hint ?? listOptions(checks)}`);
    }
    if (value !== undefined) checked[name] = checkValue(where, name, value, check);
  }
  return checked as Checked<Checks>;
}

/** Reads one value, or throws an `OptionError` that says what it must be. */
export function checkValue<T>(where: string, name: string, value: unknown, check: Check<T>): T {
  return check(value, (expected) => {
    throw new OptionError(`${where}: ${name} must be ${expected}, not ${describe(value)}.`);
  });
}

/** "Did you mean …?" for the nearest of `known`, if one is near. */
export function suggest(name: string, known: readonly string[]): string | undefined {
  if (known.length === 0) return undefined;
  const folded = known.map(fold);
  const nearest = closest(fold(name), folded);
  const isNear = distance(fold(name), nearest) <= Math.max(2, nearest.length / 3);
  const match = isNear ? nearest : folded.find((other) => other.length > 3 && fold(name).startsWith(other));
  return match && `Did you mean ${JSON.stringify(known[folded.indexOf(match)])}?`;
}

/** Accepts the values that pass `test`. */
export function is<T>(expected: string, test: (value: unknown) => boolean): Check<T> {
  return (value, refuse) => (test(value) ? (value as T) : refuse(expected));
}

/** Accepts whole numbers from `least` up. */
export function wholeNumber(least: number): Check<number> {
  return is(`a whole number of ${least} or more`, (value) => Number.isSafeInteger(value) && Number(value) >= least);
}

/** Accepts the length of a page of a list. */
export const pageSize = is<number>(
  'a whole number from 1 to 1000',
  (value) => Number.isInteger(value) && Number(value) >= 1 && Number(value) <= 1000,
);

/** Accepts text that is safe in a key, a stored line and a log. */
export function label(maxLength: number): Check<string> {
  return is(
    `text of 1 to ${maxLength} characters, with no control characters`,
    (value) => typeof value === 'string' && value.length <= maxLength && /^[^\p{Cc}\p{Cs}]+$/u.test(value),
  );
}

/** Accepts `true` and `false`. */
export const flag = is<boolean>('true or false', (value) => typeof value === 'boolean');

/** Accepts an object that is no array. */
export const record = is<Record<string, unknown>>(
  'an object',
  (value) => typeof value === 'object' && value !== null && !Array.isArray(value),
);

/** Accepts any value, for an option that is checked elsewhere. */
export const anything: Check<unknown> = (value) => value;

function fold(name: string): string {
  return name.toLowerCase().replace(/[-_]/g, '');
}

function listOptions(checks: object): string {
  return `The options are ${Object.keys(checks).join(', ')}.`;
}

function describe(value: unknown): string {
  // An object is not spelt out, since it may hold a password.
  if (typeof value === 'object' && value !== null && !types.isDate(value)) {
    return Array.isArray(value) ? 'this array' : 'this object';
  }
  return inspect(value, { maxStringLength: 60 });
}
