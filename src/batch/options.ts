import type { Priority } from './priority.js';
import type { RateOptions, SharedLimit } from './rates.js';
import type { RequestData } from './request.js';
import type { Schema } from './schema.js';
import type { Seconds } from './time.js';

/** The options of a plain task. A batch task has these too. */
export interface TaskOptions<Args extends unknown[] = unknown[]> {
  /**
   * Gives each request's key. Each key has a buffer of its own. It runs in the worker, and if it throws, only that
   * request fails.
   */
  groupBy?: (request: RequestData<Args>) => string;
  /** Runs one batch at a time across all workers, or one for each key with `groupBy`. Default: false. */
  exclusive?: boolean;
  /** Limits how fast requests or batches start, across all workers. Give rates, an `app.limit()`, or a list. */
  rateLimit?: RateOptions | SharedLimit | readonly (RateOptions | SharedLimit)[];
  /** A rate limit that applies to each key of `groupBy` separately. A key at its limit does not delay the others. */
  keyLimit?: RateOptions;
  /** Runs open requests again after their worker dies, so a request may run twice. Default: false. */
  acksLate?: boolean;
  /** Retries allowed after the first attempt. Default: 3. */
  maxRetries?: number;
  /** The wait before the first retry. Default: 10. */
  retryDelay?: Seconds;
  /** Doubles the wait for each retry, with jitter, to 600 seconds at most. Default: true. */
  retryBackoff?: boolean;
  /** Retries open requests when the handler throws. Give a function to choose which errors. Default: false. */
  autoRetry?: boolean | ((error: unknown) => boolean);
  /** Aborts the batch's signal after this long, and fails its open requests with `TimeLimitError`. */
  timeLimit?: Seconds;
  /** Stores no results, which is faster and saves memory. Dead letters are still kept. Default: false. */
  ignoreResult?: boolean;
  /** Reports STARTED while a request runs, at the cost of a round trip before each batch. Default: false. */
  trackStarted?: boolean;
  /** The backlog, delayed requests included, at which `delay()` rejects and `delayMany()` waits. */
  maxWaiting?: number;
  /** The priority of its calls and campaigns that give none. Default: `'normal'`. */
  priority?: Priority;
  /** Fails a request that the handler returns without giving an outcome. Otherwise it succeeds. Default: false. */
  requireOutcome?: boolean;
  /** A Standard Schema for each argument, checked when a request is sent and when it is run. */
  schema?: readonly Schema[];
  /** A Standard Schema for the result. With it, a request that the handler leaves open fails. */
  resultSchema?: Schema;
}

/** The options of a batch task. */
export interface BatchesOptions<Args extends unknown[] = unknown[]> extends TaskOptions<Args> {
  /** The count that flushes the buffer, and the largest batch. `Infinity` for none. Default: 10. */
  flushEvery?: number;
  /** The longest that the oldest request waits for its batch to fill. Default: 30. */
  flushInterval?: Seconds;
  /** Flushes a buffer once nothing has arrived in it for this long. `flushInterval` is still the longest wait. */
  flushQuiet?: Seconds;
  /** The encoded size that flushes the buffer, and that no batch exceeds. Default: 16 MiB. At most 64 MiB. */
  flushBytes?: number;
  /** For an all-or-nothing handler: when it throws, calls it with each half until the bad requests fail alone. */
  splitOnError?: boolean | ((error: unknown) => boolean);
}
