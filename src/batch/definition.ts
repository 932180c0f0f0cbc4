import { anything, type Check, type Checked, checkOptions, checkValue, flag, is, wholeNumber } from './check.js';
import { aboutTask, OptionError } from './errors.js';
import type { HandlerCall } from './handler-call.js';
import { priorityRank } from './priority.js';
import { checkRateLimit, checkRates, type LimitDefinition, type Rates } from './rates.js';
import type { Batch, Request, RequestData } from './request.js';
import { isSchema, type Schema } from './schema.js';
import { duration, MAX_TIMER_MS } from './time.js';

type ErrorTest = boolean | ((error: unknown) => boolean);

/** A task's options once checked, with defaults filled in, and its handler if this process has it. */
export interface Definition {
  readonly name: string;
  /** The start of every message about this task. */
  readonly where: string;
  readonly flushEvery: number;
  readonly flushIntervalMs: number;
  readonly flushQuietMs: number | undefined;
  readonly flushBytes: number;
  readonly groupBy: ((request: RequestData) => unknown) | undefined;
  readonly exclusive: boolean;
  readonly rates: Rates | undefined;
  readonly keyRates: Rates | undefined;
  readonly sharedLimits: readonly LimitDefinition[];
  readonly requireOutcome: boolean;
  readonly acksLate: boolean;
  readonly maxRetries: number;
  readonly retryDelayMs: number;
  readonly retryBackoff: boolean;
  readonly autoRetry: ErrorTest;
  readonly splitOnError: ErrorTest;
  readonly timeLimitMs: number | undefined;
  readonly ignoreResult: boolean;
  readonly trackStarted: boolean;
  readonly maxWaiting: number | undefined;
  /** The rank of its priority, if it was given one. */
  readonly rank: number | undefined;
  readonly schema: readonly Schema[] | undefined;
  readonly resultSchema: Schema | undefined;
  handler?: (requests: Request[], batch: Batch) => unknown;
  /** Takes the place of `handler` once the app has batch middleware. */
  wrappedHandler?: (call: HandlerCall, batch: Batch) => unknown;
}

const MIB = 1024 * 1024;

const isFunction = (value: unknown): boolean => typeof value === 'function';
const errorTest = is<ErrorTest>(
  'true, false or a function',
  (value) => typeof value === 'boolean' || isFunction(value),
);

const orInfinity = (check: Check<number>): Check<number> => {
  return (value, refuse) =>
    value === Infinity ? value : check(value, (expected) => refuse(`${expected}, or Infinity`));
};

const TASK_CHECKS = {
  groupBy: is<Definition['groupBy']>('a function', isFunction),
  exclusive: flag,
  rateLimit: anything,
  keyLimit: anything,
  requireOutcome: flag,
  acksLate: flag,
  maxRetries: orInfinity(wholeNumber(0)),
  retryDelay: duration(),
  retryBackoff: flag,
  autoRetry: errorTest,
  timeLimit: duration(1, MAX_TIMER_MS),
  ignoreResult: flag,
  trackStarted: flag,
  maxWaiting: wholeNumber(1),
  priority: priorityRank,
  schema: is<Schema[]>(
    'a list with a Standard Schema for each argument, such as [z.string()]',
    (value) => Array.isArray(value) && value.every(isSchema),
  ),
  resultSchema: is<Schema>('a Standard Schema', isSchema),
};

const BATCH_CHECKS = {
  flushEvery: orInfinity(wholeNumber(1)),
  flushInterval: duration(),
  flushQuiet: duration(1),
  flushBytes: is<number>(
    'a whole number of bytes, from 1 to 64 MiB',
    (value) => Number.isInteger(value) && Number(value) >= 1 && Number(value) <= 64 * MIB,
  ),
  splitOnError: errorTest,
};

const BATCH_ONLY_HINTS = Object.fromEntries(
  Object.keys(BATCH_CHECKS).map((name) => [name, 'A plain task runs each request alone. Use app.batches().']),
);

/** Checks a task's name. Any text will do, since it is escaped in keys. */
export function checkTaskName(name: unknown): string {
  const isName = typeof name === 'string' && name.length > 0 && name.length <= 256 && !/\p{Cs}/u.test(name);
  return checkValue(
    'task',
    'the name',
    name,
    is('text of 1 to 256 characters', () => isName),
  );
}

/** Checks the options of a batch task. */
export function defineBatches(name: string, options: unknown): Definition {
  return define(name, checkOptions(aboutTask(name), options, { ...BATCH_CHECKS, ...TASK_CHECKS }));
}

/** Checks the options of a plain task, which is a batch task that flushes at every request. */
export function defineTask(name: string, options: unknown): Definition {
  const checked = checkOptions(aboutTask(name), options, TASK_CHECKS, BATCH_ONLY_HINTS);
  return define(name, { ...checked, flushEvery: 1, flushInterval: 0 });
}

function define(name: string, options: Checked<typeof BATCH_CHECKS & typeof TASK_CHECKS>): Definition {
  const where = aboutTask(name);
  const flushEvery = options.flushEvery ?? 10;
  const { rates, sharedLimits } = checkRateLimit(where, options.rateLimit);
  const keyRates = options.keyLimit === undefined ? undefined : checkRates(where, 'keyLimit', options.keyLimit);
  if (keyRates && !options.groupBy) throw new OptionError(`${where}: keyLimit is for each key, so it needs groupBy.`);
  const lowestRate = Math.min(...(rates?.requests ?? []).map(({ count }) => count));
  const caps = { 'rateLimit.requests': lowestRate, maxWaiting: options.maxWaiting };
  for (const [option, cap = Infinity] of Object.entries(caps)) {
    if (flushEvery <= cap) continue;
    throw new OptionError(
      `${where}: flushEvery (${flushEvery}) is above ${option} (${cap}), so no batch could fill. Lower flushEvery.`,
    );
  }
  return {
    name,
    where,
    flushEvery,
    flushIntervalMs: options.flushInterval ?? 30_000,
    flushQuietMs: options.flushQuiet,
    flushBytes: options.flushBytes ?? 16 * MIB,
    groupBy: options.groupBy,
    exclusive: options.exclusive ?? false,
    rates,
    keyRates,
    sharedLimits,
    requireOutcome: options.requireOutcome ?? false,
    acksLate: options.acksLate ?? false,
    maxRetries: options.maxRetries ?? 3,
    retryDelayMs: options.retryDelay ?? 10_000,
    retryBackoff: options.retryBackoff ?? true,
    autoRetry: options.autoRetry ?? false,
    splitOnError: options.splitOnError ?? false,
    timeLimitMs: options.timeLimit,
    ignoreResult: options.ignoreResult ?? false,
    trackStarted: options.trackStarted ?? false,
    maxWaiting: options.maxWaiting,
    rank: options.priority,
    schema: options.schema,
    resultSchema: options.resultSchema,
  };
}
