import { AsyncLocalStorage } from 'node:async_hooks';
import { checkOptions, is } from '../batch/check.js';
import { OptionError, TimeoutError } from '../batch/errors.js';
import { duration, MAX_TIMER_MS, type Seconds } from '../batch/time.js';
import type { Result } from '../store/results.js';
import type { PendingCalls } from './pending-calls.js';
import type { Transport } from './transport.js';

/** How long to wait for a result. By default there is no limit. */
export interface WaitOptions {
  /** Rejects with `TimeoutError` after this long. */
  timeout?: Seconds;
  /** Rejects with the signal's reason when it is aborted. */
  signal?: AbortSignal;
}

/** Where the results of some requests are found. */
export interface ResultSource {
  readonly taskName: string;
  /** The start of every message about the task. */
  readonly where: string;
  readonly transport: Transport;
  readonly pending: PendingCalls;
  /** Undefined if the task is not defined in this process. */
  readonly ignoreResult: boolean | undefined;
  /** Redis is known to have accepted the requests, so one that it does not know has ended. */
  readonly wereAccepted: boolean;
}

/**
 * Set while a worker's handler runs. A handler that waits for another task lends that task its slot, and
 * calls what `lend` gave when the wait is over. Otherwise parents could hold every slot that their children need.
 */
export const slotLender = new AsyncLocalStorage<{ lend(taskName: string): (() => void) | undefined }>();

const CHECKS = {
  timeout: duration(0, MAX_TIMER_MS),
  signal: is<AbortSignal>('an AbortSignal', (value) => value instanceof AbortSignal),
};

/** Applies a call's own `ignoreResult`, if it gave one, in place of the task's. */
export function overriding(source: ResultSource, ignoreResult: boolean | undefined): ResultSource {
  return ignoreResult === undefined ? source : { ...source, ignoreResult };
}

/** Refuses to wait for results that will never be stored. */
export async function requireResults({ where, transport, ignoreResult }: ResultSource): Promise<void> {
  if (ignoreResult ?? (await transport.ignoresResults())) {
    throw new OptionError(`${where}: no result is stored, because of ignoreResult.`);
  }
}

/**
 * Waits until each of the requests has ended, and gives their results by id.
 * @param failFast Rejects with the first error among them.
 */
export async function waitForResults(
  source: ResultSource,
  ids: readonly string[],
  options: WaitOptions,
  failFast: boolean,
): Promise<Map<string, Result>> {
  const { where, transport, wereAccepted } = source;
  await requireResults(source);
  const awaited = [...new Set(ids)];
  const results = new Map<string, Result>();
  return waitUntil(source, options, `${where}: get()`, {
    start(resolve, reject) {
      if (awaited.length === 0) {
        resolve(results);
        return () => {};
      }
      const onEnd = (id: string, result: Result): void => {
        results.set(id, result);
        if (failFast && result.error) reject(result.error);
        else if (results.size === awaited.length) resolve(results);
      };
      return transport.watch(awaited, { wereAccepted, onEnd, onError: reject });
    },
    async explain(seconds) {
      const id = awaited.find((id) => !results.has(id)) as string;
      return `${where}: request ${id} has not ended after ${seconds} s. ${await transport.explainWait(id)}`;
    },
  });
}

/** Something to wait for. */
interface Awaited<Value> {
  /** Starts waiting, and gives a function that stops it. */
  start(resolve: (value: Value) => void, reject: (error: unknown) => void): () => void;
  /** Gives the message for a time-out. It asks Redis, so with `timeout: 0` a stored result still arrives first. */
  explain(seconds: number): Promise<string>;
}

/** Waits for work of a task, under a caller's options. A handler that waits lends that task its slot. */
export async function waitUntil<Value>(
  { taskName }: ResultSource,
  options: WaitOptions,
  where: string,
  awaited: Awaited<Value>,
): Promise<Value> {
  const { timeout, signal } = checkOptions(where, options, CHECKS);
  signal?.throwIfAborted();
  const cleanups: (() => void)[] = [];
  try {
    return await new Promise((resolve, reject) => {
      const endLoan = slotLender.getStore()?.lend(taskName);
      if (endLoan) cleanups.push(endLoan);
      cleanups.push(awaited.start(resolve, reject));
      if (signal) {
        const onAbort = (): void => reject(signal.reason);
        signal.addEventListener('abort', onAbort);
        cleanups.push(() => signal.removeEventListener('abort', onAbort));
      }
      if (timeout !== undefined) {
        const timer = setTimeout(async () => reject(new TimeoutError(await awaited.explain(timeout / 1000))), timeout);
        cleanups.push(() => clearTimeout(timer));
      }
    });
  } finally {
    for (const cleanup of cleanups) cleanup();
  }
}
