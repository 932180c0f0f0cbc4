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
  /** Unknown for a task that is known only by name. */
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

/** The source for requests whose call set `ignoreResult`, or did not. */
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
  const { where, transport } = source;
  const { timeout, signal } = checkOptions(`${where}: get()`, options, CHECKS);
  await requireResults(source);
  signal?.throwIfAborted();
  const awaited = [...new Set(ids)];
  const results = new Map<string, Result>();
  if (awaited.length === 0) return results;

  const cleanups: (() => void)[] = [];
  try {
    return await new Promise((resolve, reject) => {
      const onEnd = (id: string, result: Result): void => {
        results.set(id, result);
        if (failFast && result.error) reject(result.error);
        else if (results.size === awaited.length) resolve(results);
      };
      const onAbort = (): void => reject(signal?.reason);
      const onTimeout = async (seconds: number): Promise<void> => {
        const id = awaited.find((id) => !results.has(id)) as string;
        // A result that is already on its way arrives first, so even `timeout: 0` finds one that is there.
        const reason = await transport.explainWait(id);
        reject(new TimeoutError(`${where}: request ${id} has not ended after ${seconds} s. ${reason}`));
      };
      const endLoan = slotLender.getStore()?.lend(source.taskName);
      if (endLoan) cleanups.push(endLoan);
      cleanups.push(transport.watch(awaited, { wereAccepted: source.wereAccepted, onEnd, onError: reject }));
      if (signal) {
        signal.addEventListener('abort', onAbort);
        cleanups.push(() => signal.removeEventListener('abort', onAbort));
      }
      if (timeout !== undefined) {
        const timer = setTimeout(onTimeout, timeout, timeout / 1000);
        cleanups.push(() => clearTimeout(timer));
      }
    });
  } finally {
    for (const cleanup of cleanups) cleanup();
  }
}
