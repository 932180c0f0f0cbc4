import { checkOptions, checkValue, flag } from './check.js';
import type { Definition } from './definition.js';
import type { Envelope } from './envelope.js';
import { OptionError, recordError, TimeLimitError, WorkerLostError } from './errors.js';
import { groupByKey } from './group.js';
import { HandlerCall, type Report } from './handler-call.js';
import type { Logger } from './logger.js';
import { failure, isSuspect, lost, moved, type Outcome, RELEASED, type RetryCause, retry } from './outcome.js';
import { type Batch, isRetry, type Trigger } from './request.js';
import { type FailedCall, Split } from './split.js';
import { duration } from './time.js';

/** What a run needs from the world, so that it does no I/O itself. */
export interface RunHost {
  readonly logger: Logger;
  readonly report: Report;
  /** Resolves once the outcomes reported so far are stored. */
  checkpoint(): Promise<void>;
  /** Some limit counts the calls of the handler. */
  readonly isLimited: boolean;
  /** The limits counted the next call too long ago for it to start now. */
  readonly isLate: boolean;
  /**
   * Waits until the limits allow one more call of the handler, on these requests.
   * @param isLate The call has been counted, and is to be counted anew.
   */
  pace(envelopes: readonly Envelope[], signal: AbortSignal, isLate?: boolean): Promise<void>;
  /** Called just before the handler, with the number of requests that the call was counted for. */
  noteStart(count: number): void;
  /** Rests the task, or one key. */
  throttle(restMs: number, key: string | undefined): Promise<void>;
  /** Runs `work` so that, should the process die meanwhile, the blame falls on this request alone. */
  isolate(envelope: Envelope, work: () => Promise<void>, flushed: Flushed): Promise<void>;
}

/** The requests of one flush. */
export interface Flushed {
  readonly id: string;
  readonly key: string | undefined;
  readonly trigger: Trigger;
  readonly envelopes: readonly Envelope[];
}

/** Runs one batch, and reports exactly one outcome for each of its requests. */
export class BatchRun {
  /** What the handler last returned. */
  returned: unknown;
  /** The first error that the handler threw, or the time limit's. */
  failed: { error: unknown } | undefined;
  /** The first request that failed. */
  firstFailure: { error: unknown } | undefined;
  readonly counts = { success: 0, failure: 0, retry: 0, release: 0, revoked: 0 };

  readonly #batch: Batch;
  // Most handlers never look at the signal, and making one costs more than a plain task's whole run.
  #controller: AbortController | undefined;
  #call: HandlerCall | undefined;
  #split: Split | undefined;
  #timer: NodeJS.Timeout | undefined;
  #timedOut: TimeLimitError | undefined;
  /** Once the handler has called `throttle()`: resolves when that is done. */
  #throttling: Promise<unknown> | undefined;
  readonly #jitter = Math.random();

  constructor(
    private readonly task: Definition,
    readonly flushed: Flushed,
    private readonly host: RunHost,
  ) {
    this.#batch = new BatchView(flushed, this);
  }

  get signal(): AbortSignal {
    this.#controller ??= new AbortController();
    return this.#controller.signal;
  }

  /** Asks the handler to stop. Parts of the batch that have not started are handed back. */
  abort(reason: unknown): void {
    this.#controller ??= new AbortController();
    this.#controller.abort(reason);
  }

  /** For a handler that has outlasted its worker, whose time limit must not keep the process alive. */
  abandon(): void {
    clearTimeout(this.#timer);
  }

  /** Waits for the rate limit. If Redis cannot confirm it, the handler must not start, and its requests go back. */
  async pace(waiting: (signal: AbortSignal) => Promise<void>): Promise<void> {
    await waiting(this.signal).catch((error) => this.abort(error));
  }

  async checkpoint(): Promise<void> {
    await this.#call?.checks;
    await this.host.checkpoint();
  }

  /** The requests are handed back only once the rest has begun, or another worker would take them at once. */
  throttle(seconds: unknown, options: unknown = {}): Promise<void> {
    const where = `${this.task.where}: throttle()`;
    const restMs = checkValue(where, 'the wait', seconds, duration());
    const { key: isForKey } = checkOptions(where, options, { key: flag });
    if (isForKey && !this.task.groupBy) throw new OptionError(`${where}: key: true needs a task with groupBy.`);
    const open = this.#call?.withdraw() ?? [];
    const resting = this.host
      .throttle(restMs, isForKey ? this.flushed.key : undefined)
      .finally(() => this.#reportAll(open, RELEASED))
      .then(() => this.checkpoint());
    this.#throttling = Promise.allSettled([this.#throttling, resting]);
    return resting;
  }

  /** Resolves when the handler has really returned, however long after its time limit. It never rejects. */
  async run(): Promise<void> {
    let { envelopes } = this.flushed;
    if (this.task.groupBy && envelopes.some(({ collapses }) => collapses)) envelopes = await this.#regroup(envelopes);
    if (this.task.acksLate && envelopes.some(isSuspect)) {
      await this.#runWithSuspects(envelopes);
    } else {
      const failed = await this.#callHandler(envelopes);
      if (failed) await this.#splitOrGiveUp(failed, envelopes);
    }
    clearTimeout(this.#timer);
    if (this.#throttling) await this.#throttling;
  }

  /** A request that replaced another is in that one's buffer. Any that belongs under another key is sent on to it. */
  async #regroup(envelopes: readonly Envelope[]): Promise<Envelope[]> {
    const unsure = envelopes.filter(({ collapses }) => collapses);
    const strays = new Set(unsure);
    for (const [key, ofKey] of await groupByKey(this.task, unsure, this.#report, this.host.logger)) {
      if (key !== this.flushed.key) this.#reportAll(ofKey, moved(key));
      else for (const envelope of ofKey) strays.delete(envelope);
    }
    return envelopes.filter((envelope) => !strays.has(envelope));
  }

  async #runWithSuspects(envelopes: readonly Envelope[]): Promise<void> {
    const others = envelopes.filter((envelope) => !isSuspect(envelope));
    if (others.length > 0) await this.#runPart(others);
    for (const suspect of envelopes.filter(isSuspect)) {
      // Running one by one is not the handler's doing, so each run has the whole time limit.
      this.#resetTimer();
      if (this.#controller?.signal.aborted) this.#report(suspect, RELEASED);
      else await this.host.isolate(suspect, () => this.#runPart([suspect]), this.flushed);
    }
  }

  async #runPart(envelopes: readonly Envelope[]): Promise<void> {
    const failed = await this.#callHandler(envelopes);
    if (failed) await this.#splitOrGiveUp(failed, envelopes);
  }

  async #splitOrGiveUp(failed: FailedCall, envelopes: readonly Envelope[]): Promise<void> {
    if (envelopes.length === 1) return this.#giveUp(failed);
    this.#split = new Split(failed, { call: (part) => this.#callHandler(part), giveUp: (part) => this.#giveUp(part) });
    await this.#split.run();
  }

  /** Gives what the handler threw and left open, if splitting may help those requests or they stand alone. */
  async #callHandler(envelopes: readonly Envelope[]): Promise<FailedCall | undefined> {
    const { task, host } = this;
    // The take paid the rate limit for the first call only.
    if (this.#call && host.isLimited && !this.#throttling) await this.pace((signal) => host.pace(envelopes, signal));
    if (this.#controller?.signal.aborted || this.#throttling) {
      this.#reportAll(envelopes, this.#timedOut ? failure(this.#timedOut) : RELEASED);
      return undefined;
    }
    const call = new HandlerCall(task, envelopes, this.#report, host.logger, this.#jitter);
    this.#call = call;
    const isFirstTimed = !this.#timer;
    this.#startTimer();
    if (task.schema) await call.applySchema();
    if (call.requests.length === 0 || this.#timedOut) return undefined;
    // Nothing may be awaited between the last of these checks and the handler.
    while (host.isLate) if (!(await this.#countAnew(call, envelopes, isFirstTimed))) return undefined;
    host.noteStart(envelopes.length);
    let failed: FailedCall | undefined;
    try {
      if (!task.handler) throw new OptionError(`${task.where} has no handler in this process. Call handle() first.`);
      // The handler gets its own array, which it may sort or empty.
      this.returned = await (task.wrappedHandler
        ? task.wrappedHandler(call, this.#batch)
        : task.handler([...call.requests], this.#batch));
      this.#reportAll(call.end(), call.defaultOutcome);
    } catch (error) {
      this.failed ??= { error };
      failed = this.#afterThrow({ error, open: call.end() }, envelopes.length === 1, call.requests.length);
    }
    if (call.checks) await call.checks;
    return failed;
  }

  /** For a call that something has held up since it was counted. Gives false if its requests went back instead. */
  async #countAnew(call: HandlerCall, envelopes: readonly Envelope[], isFirstTimed: boolean): Promise<boolean> {
    if (isFirstTimed) this.#resetTimer();
    await this.pace((signal) => this.host.pace(envelopes, signal, true));
    if (this.signal.aborted) this.#reportAll(call.withdraw(), RELEASED);
    else this.#startTimer();
    return !this.signal.aborted;
  }

  #startTimer(): void {
    if (this.task.timeLimitMs) this.#timer ??= setTimeout(() => this.#timeOut(), this.task.timeLimitMs);
  }

  #resetTimer(): void {
    clearTimeout(this.#timer);
    this.#timer = undefined;
  }

  #afterThrow(failed: FailedCall, isAlone: boolean, callSize: number): FailedCall | undefined {
    const { task } = this;
    const { error, open } = failed;
    const reason = this.#controller?.signal.reason;
    if (isRetry(error)) {
      this.#retryAll(open, { error: error.cause, countdownMs: error.countdownMs });
    } else if (task.autoRetry !== true && this.#accepts('autoRetry', error)) {
      this.#retryAll(open, { error });
    } else if (reason instanceof WorkerLostError && task.autoRetry !== true) {
      // The handler was told to stop, and did so by throwing. Its work may be half done.
      for (const envelope of open) this.#report(envelope, lost(task, envelope, reason, false));
    } else if (isAlone || (callSize > 1 && this.#accepts('splitOnError', error))) {
      return failed;
    } else {
      this.#giveUp(failed);
    }
    return undefined;
  }

  #giveUp({ error, open }: FailedCall): void {
    if (this.task.autoRetry === true) this.#retryAll(open, { error });
    else this.#reportAll(open, failure(error));
  }

  #retryAll(open: readonly Envelope[], cause: RetryCause): void {
    for (const envelope of open) this.#report(envelope, retry(this.task, envelope, cause, this.#jitter));
  }

  #accepts(option: 'autoRetry' | 'splitOnError', error: unknown): boolean {
    const test = this.task[option];
    try {
      return typeof test === 'function' ? test(error) : test;
    } catch (thrown) {
      const message = `${this.task.where}: ${option} threw, which counts as false: ${recordError(thrown).message}`;
      this.host.logger.error(message, { task: this.task.name });
      return false;
    }
  }

  #timeOut(): void {
    const seconds = (this.task.timeLimitMs ?? 0) / 1000;
    const error = new TimeLimitError(`${this.task.where}: the handler ran past its timeLimit of ${seconds} s.`);
    this.#timedOut = error;
    this.failed = { error };
    this.#reportAll(this.#call?.withdraw() ?? [], failure(error, true));
    this.#reportAll(this.#split?.stop() ?? [], failure(error));
    this.abort(error);
  }

  readonly #report = (envelope: Envelope, outcome: Outcome): void => {
    this.counts[outcome.kind]++;
    if (outcome.kind === 'failure') this.firstFailure ??= outcome;
    this.host.report(envelope, outcome);
  };

  #reportAll(envelopes: readonly Envelope[], outcome: Outcome): void {
    for (const envelope of envelopes) this.#report(envelope, outcome);
  }
}

/** The part of a run that its handler sees. */
class BatchView implements Batch {
  readonly id: string;
  readonly key: string | undefined;
  readonly trigger: Trigger;
  readonly #run: BatchRun;

  constructor({ id, key, trigger }: Flushed, run: BatchRun) {
    this.id = id;
    this.key = key;
    this.trigger = trigger;
    this.#run = run;
  }

  get signal(): AbortSignal {
    return this.#run.signal;
  }

  // A property, so that a handler can take it apart: `(requests, { checkpoint }) => …`.
  readonly checkpoint = (): Promise<void> => this.#run.checkpoint();

  get throttle(): Batch['throttle'] {
    return (seconds, options) => this.#run.throttle(seconds, options);
  }
}
