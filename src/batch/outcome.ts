import { checkSize, encodeValue, MAX_ENCODED_BYTES } from './codec.js';
import type { Definition } from './definition.js';
import type { Attempt, Envelope } from './envelope.js';
import { MaxRetriesError, RevokedError, WorkerLostError } from './errors.js';

/** What became of one request. */
export type Outcome =
  | Success
  | Failure
  | { kind: 'retry'; error: unknown; delayMs: number }
  /** Back to its place in its buffer, or on to the `buffer` of its key. */
  | { kind: 'release'; changes?: Attempt; buffer?: string }
  | { kind: 'revoked'; error: RevokedError };

interface Success {
  kind: 'success';
  value: unknown;
  /** The value as it was when the handler gave it, or why it cannot be stored. Absent if nothing is to be stored. */
  encoded?: string | Error;
}

interface Failure {
  kind: 'failure';
  error: unknown;
  mayHaveRun: boolean;
  /** The worker was presumed dead. Its true outcome replaces this one if it turns up. */
  provisional?: boolean;
}

/** Why a request is retried, and the wait if the handler chose one. */
export interface RetryCause {
  error: unknown;
  countdownMs?: number;
}

const MAX_BACKOFF_MS = 600_000;
const MAX_DEATHS_ALONE = 3;

/** Success with no value. */
export const DONE: Outcome = { kind: 'success', value: undefined };

/** Sends a request on to the buffer of a key. */
export function moved(key: string): Outcome {
  return { kind: 'release', buffer: bufferOfKey(key) };
}

/** The name of a key's buffer. */
export function bufferOfKey(key: string): string {
  return JSON.stringify(key);
}

/** Handed back untouched. */
export const RELEASED: Outcome = { kind: 'release' };

/** Whether a request's result is stored. */
export function keepsResult(task: Pick<Definition, 'ignoreResult'>, envelope: Envelope): boolean {
  return !(envelope.ignoreResult ?? task.ignoreResult);
}

/** Success with a value. One that cannot be encoded is still a success, since the work was done. */
export function success(task: Definition, envelope: Envelope, value: unknown): Outcome {
  if (value === undefined) return DONE;
  if (!keepsResult(task, envelope) && !envelope.isRelayed) return { kind: 'success', value };
  const subject = `${task.where}: result`;
  try {
    const encoded = encodeValue(value, subject, envelope.isRelayed);
    checkSize(encoded, MAX_ENCODED_BYTES, subject);
    return { kind: 'success', value, encoded };
  } catch (error) {
    return { kind: 'success', value, encoded: error as Error };
  }
}

/** A failure, which is kept as a dead letter. */
export function failure(error: unknown, mayHaveRun = false): Outcome {
  return { kind: 'failure', error, mayHaveRun };
}

/** The end of a request whose `expires` passed before it ran. */
export function expired(): Outcome {
  return { kind: 'revoked', error: new RevokedError('the request expired') };
}

/**
 * A retry, or a failure once the retries are spent.
 * @param jitter From 0 to 1. The requests of a batch share it, so that they come back as a batch.
 */
export function retry(
  task: Definition,
  envelope: Envelope,
  { error, countdownMs }: RetryCause,
  jitter: number,
): Outcome {
  if (envelope.retries >= task.maxRetries) {
    return failure(
      error ?? new MaxRetriesError(`${task.where}: no retries are left (maxRetries: ${task.maxRetries}).`),
    );
  }
  return { kind: 'retry', error, delayMs: countdownMs ?? retryDelayMs(task, envelope.retries, jitter) };
}

/**
 * The outcome of an open request whose worker is gone.
 * @param task The options that the request was taken with.
 * @param ranAlone The request was running by itself, so it may be what killed the worker.
 */
export function lost(
  task: Pick<Definition, 'acksLate' | 'where'>,
  envelope: Envelope,
  error: WorkerLostError,
  ranAlone: boolean,
): Outcome {
  if (!task.acksLate) return { kind: 'failure', error, mayHaveRun: true, provisional: true };
  const losses = (envelope.attempt.losses ?? 0) + 1;
  const strikes = (envelope.attempt.strikes ?? 0) + Number(ranAlone);
  if (strikes < MAX_DEATHS_ALONE) return { kind: 'release', changes: { losses, strikes } };
  const verdict = `${task.where}: ${strikes} workers died while running this request alone, so it is not run again.`;
  return { kind: 'failure', error: new WorkerLostError(verdict), mayHaveRun: true, provisional: true };
}

/** One lost worker is bad luck. A request that has seen two may be the cause, and runs alone to find out. */
export function isSuspect(envelope: Envelope): boolean {
  return (envelope.attempt.losses ?? 0) >= 2;
}

function retryDelayMs(task: Definition, retries: number, jitter: number): number {
  if (!task.retryBackoff) return task.retryDelayMs;
  const capMs = Math.max(MAX_BACKOFF_MS, task.retryDelayMs);
  const jittered = task.retryDelayMs * 2 ** Math.min(retries, 32) * (1 + jitter / 4);
  return Math.round(Math.min(jittered, capMs));
}
