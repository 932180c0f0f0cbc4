import { inspect, types } from 'node:util';

/** The base of every error that Sheaf raises. */
export class SheafError extends Error {
  override name = 'SheafError';
}

/** An option is unknown, misspelt, out of range, or at odds with another. */
export class OptionError extends SheafError {
  override name = 'OptionError';
}

/** A value cannot be stored as it is. The message names its path. */
export class EncodeError extends SheafError {
  override name = 'EncodeError';
}

/** What Redis holds for a request cannot be read. */
export class DecodeError extends SheafError {
  override name = 'DecodeError';
}

/** Arguments or a result do not match the task's schema. */
export class SchemaError extends SheafError {
  override name = 'SchemaError';
}

/** Redis does not answer, refuses the connection, or is not fit to hold a queue. */
export class ConnectError extends SheafError {
  override name = 'ConnectError';
}

/** Redis has reached `maxmemory`. Nothing was stored. */
export class RedisFullError extends SheafError {
  override name = 'RedisFullError';
}

/** A task's data was written by a newer Sheaf. It is left as it is. */
export class FormatError extends SheafError {
  override name = 'FormatError';
}

/** The app was used after `close()`, or closed during the call. */
export class ClosedError extends SheafError {
  override name = 'ClosedError';
}

/** The task already has `maxWaiting` requests. Nothing was stored. */
export class QueueFullError extends SheafError {
  override name = 'QueueFullError';
}

/** A campaign is unknown, is sealed, exists with other options, or cannot take an id. */
export class CampaignError extends SheafError {
  override name = 'CampaignError';
}

/** `get()` or `wait()` reached its `timeout`. The work goes on. */
export class TimeoutError extends SheafError {
  override name = 'TimeoutError';
}

/** The request has ended, and its result is no longer stored. */
export class ResultExpiredError extends SheafError {
  override name = 'ResultExpiredError';
}

/** The request was revoked, purged or cancelled, or expired before it ran. */
export class RevokedError extends SheafError {
  override name = 'RevokedError';
}

/** A later request with the same `collapseKey` replaced this one. */
export class SupersededError extends RevokedError {
  override name = 'SupersededError';
}

/** The task has `requireOutcome`, and its handler returned with the request still open. */
export class NoOutcomeError extends SheafError {
  override name = 'NoOutcomeError';
}

/** The handler outran the task's `timeLimit`. */
export class TimeLimitError extends SheafError {
  override name = 'TimeLimitError';
}

/** The worker that held the request died, or reached its shutdown deadline. */
export class WorkerLostError extends SheafError {
  override name = 'WorkerLostError';
}

/** The handler asked for a retry after `maxRetries` were used up, and gave no error of its own. */
export class MaxRetriesError extends SheafError {
  override name = 'MaxRetriesError';
}

/**
 * Makes `instanceof` on each of these classes accept the errors of the same class in another copy of the library. They
 * are given by name, because a minifier changes a class's own.
 */
export function recogniseAcrossCopies(classes: Record<string, { prototype: Error }>): void {
  for (const [name, errorClass] of Object.entries(classes)) {
    const brand = Symbol.for(`sheaf.${name}`);
    Object.defineProperty(errorClass.prototype, brand, { value: true });
    Object.defineProperty(errorClass, Symbol.hasInstance, {
      value(this: unknown, value: unknown): boolean {
        // A subclass inherits this method, and must not accept every error of its parent.
        if (this !== errorClass) return Function.prototype[Symbol.hasInstance].call(this, value);
        return typeof value === 'object' && value !== null && brand in value;
      },
    });
  }
}

recogniseAcrossCopies({
  CampaignError,
  ClosedError,
  ConnectError,
  DecodeError,
  EncodeError,
  FormatError,
  MaxRetriesError,
  NoOutcomeError,
  OptionError,
  QueueFullError,
  RedisFullError,
  ResultExpiredError,
  RevokedError,
  SchemaError,
  SheafError,
  SupersededError,
  TimeLimitError,
  TimeoutError,
  WorkerLostError,
});

/** An error as it is stored. */
export interface ErrorRecord {
  name: string;
  message: string;
  stack?: string;
  /** The error's `code`, where it is text or a number. */
  code?: string | number;
}

// An error may quote a whole batch, and each request may have an error of its own.
const MAX_MESSAGE_LENGTH = 2_000;
const MAX_STACK_LENGTH = 6_000;
const MAX_CAUSES = 3;

/** Turns anything that can be thrown into a record. It never throws. */
export function recordError(thrown: unknown): ErrorRecord {
  try {
    if (!isErrorLike(thrown)) {
      const message = typeof thrown === 'string' ? thrown : inspect(thrown, { breakLength: Infinity });
      return { name: 'Error', message: cut(message, MAX_MESSAGE_LENGTH) };
    }
    const record: ErrorRecord = {
      name: cut(String(thrown.name ?? 'Error'), 200),
      message: cut(String(thrown.message), MAX_MESSAGE_LENGTH),
    };
    if (typeof thrown.stack === 'string') record.stack = cut(stackWithCauses(thrown), MAX_STACK_LENGTH);
    if (typeof thrown.code === 'string') record.code = cut(thrown.code, 200);
    if (typeof thrown.code === 'number') record.code = thrown.code;
    return record;
  } catch {
    return { name: 'Error', message: 'a value was thrown that cannot be read' };
  }
}

const OWN_ERRORS = new Map<string, new (message: string) => Error>(
  [
    DecodeError,
    EncodeError,
    MaxRetriesError,
    NoOutcomeError,
    OptionError,
    ResultExpiredError,
    RevokedError,
    SchemaError,
    SheafError,
    SupersededError,
    TimeLimitError,
    WorkerLostError,
  ].map((errorClass) => [new errorClass().name, errorClass]),
);

/** Rebuilds a stored error. Sheaf's own get their class back. */
export function reviveError(record: ErrorRecord): Error {
  const errorClass = OWN_ERRORS.get(record.name) ?? Error;
  return Object.assign(new errorClass(record.message), record);
}

/** Whether a value is an `Error` of any realm. Under Jest, those of Node's own modules fail `instanceof Error`. */
function isError(value: unknown): value is Error {
  return value instanceof Error || types.isNativeError(value);
}

/** What was thrown, as an `Error`. */
export function asError(thrown: unknown): Error {
  return isError(thrown) ? thrown : reviveError(recordError(thrown));
}

/** The start of every message about one task. */
export function aboutTask(name: string): string {
  return `task ${JSON.stringify(name)}`;
}

type ErrorLike = Partial<Error> & { code?: unknown };

function isErrorLike(value: unknown): value is ErrorLike {
  return types.isNativeError(value) || typeof (value as ErrorLike | null | undefined)?.message === 'string';
}

function stackWithCauses(error: ErrorLike): string {
  const stacks = [error.stack];
  for (let cause = error.cause; isErrorLike(cause) && stacks.length <= MAX_CAUSES; cause = cause.cause) {
    stacks.push(cause.stack ?? cause.message);
  }
  return stacks.join('\nCaused by: ');
}

function cut(text: string, length: number): string {
  return text.length > length ? `${text.slice(0, length)}…` : text;
}
