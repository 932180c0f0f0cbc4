import { anything, checkOptions } from './check.js';
import type { Contents, Envelope } from './envelope.js';
import { recogniseAcrossCopies, SheafError } from './errors.js';
import type { HandlerCall } from './handler-call.js';
import { duration, type Seconds } from './time.js';

/** A request's data, without the methods that give it an outcome. */
export interface RequestData<Args extends unknown[] = unknown[]> {
  /** The id that its caller's `AsyncResult` has. */
  readonly id: string;
  /** The name of its task. */
  readonly name: string;
  /** The name of its campaign, if it is in one. */
  readonly campaign: string | undefined;
  readonly args: Args;
  readonly kwargs: Record<string, unknown>;
  readonly headers: Record<string, unknown>;
  /** How many retries came before this attempt. */
  readonly retries: number;
  /** When it was sent. */
  readonly enqueuedAt: Date;
}

/** One call of a task, as its handler sees it. Only the first outcome that you give it counts. */
export interface Request<Args extends unknown[] = unknown[], Result = unknown> extends RequestData<Args> {
  /** Ends it as SUCCESS, with a value for its caller. */
  resolve(...value: undefined extends Result ? [value?: Result] : [value: Result]): void;
  /** Ends it as FAILURE, and keeps it as a dead letter. */
  reject(error: unknown): void;
  /** Runs it again later, or fails it if its retries are spent. */
  retry(options?: RetryOptions): void;
  /** Hands it back to its place in the buffer, without spending a retry. */
  release(): void;
}

/** Why and when to try again. */
export interface RetryOptions {
  /** The failure to record if no retries are left. */
  error?: unknown;
  /** The wait, in place of the task's `retryDelay` and backoff. */
  countdown?: Seconds;
}

/** Why a buffer was flushed. */
export type Trigger = 'count' | 'interval' | 'bytes' | 'quiet' | 'manual';

/** The batch that a handler is running. */
export interface Batch {
  readonly id: string;
  /** What `groupBy` gave for these requests. */
  readonly key: string | undefined;
  readonly trigger: Trigger;
  /** Aborted at the time limit, near the shutdown deadline, or when the worker finds that it lost its lease. */
  readonly signal: AbortSignal;
  /** Resolves once the outcomes given so far are in Redis. */
  checkpoint(): Promise<void>;
  /**
   * Puts the open requests back in their places in the buffer, without using a retry. For this many seconds, no worker
   * starts a batch of this task, or of any task that shares a limit with it.
   */
  throttle(seconds: Seconds, options?: ThrottleOptions): Promise<void>;
}

/** The options of `throttle()`. */
export interface ThrottleOptions {
  /** Holds back only this batch's `groupBy` key, and not the whole task. Default: false. */
  key?: boolean;
}

const RETRY_CHECKS = { error: anything, countdown: duration() };

/** Throw it from a handler to retry every open request. */
export class Retry extends SheafError {
  override name = 'Retry';
  /** @internal */
  readonly countdownMs: number | undefined;

  constructor(options: RetryOptions = {}) {
    const { error, countdown } = checkOptions('Retry', options, RETRY_CHECKS);
    super('the handler asked for a retry', { cause: error });
    this.countdownMs = countdown;
  }
}

recogniseAcrossCopies({ Retry });

/** Recognises a `Retry`, even one from another copy of the library. */
export function isRetry(thrown: unknown): thrown is Retry {
  return thrown instanceof Retry;
}

/** A request in the hands of one call of a handler. */
export class OpenRequest implements Request {
  readonly id: string;
  args: unknown[];
  readonly #envelope: Envelope;
  readonly #contents: Contents;
  readonly #call: HandlerCall;
  #isOpen = true;

  /** Throws if the stored line is damaged. */
  constructor(envelope: Envelope, call: HandlerCall) {
    this.#envelope = envelope;
    this.#call = call;
    this.#contents = envelope.open();
    this.id = envelope.id;
    this.args = this.#contents.args;
  }

  /** Closes a request, and gives its envelope if it was still open. It is static to stay out of handlers' sight. */
  static close(request: OpenRequest): Envelope | undefined {
    if (!request.#isOpen) return undefined;
    request.#isOpen = false;
    return request.#envelope;
  }

  get name(): string {
    return this.#call.name;
  }

  get campaign(): string | undefined {
    return this.#envelope.campaign;
  }

  get kwargs(): Record<string, unknown> {
    this.#contents.kwargs ??= {};
    return this.#contents.kwargs;
  }

  get headers(): Record<string, unknown> {
    this.#contents.headers ??= {};
    return this.#contents.headers;
  }

  get retries(): number {
    return this.#envelope.retries;
  }

  get enqueuedAt(): Date {
    return this.#envelope.enqueuedAt;
  }

  resolve(value?: unknown): void {
    this.#call.resolve(this, value);
  }

  reject(error: unknown): void {
    this.#call.reject(this, error);
  }

  retry(options: RetryOptions = {}): void {
    const { error, countdown } = checkOptions('request.retry()', options, RETRY_CHECKS);
    this.#call.retry(this, error, countdown);
  }

  release(): void {
    this.#call.release(this);
  }
}
