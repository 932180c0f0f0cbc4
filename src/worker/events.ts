import type { EventEmitter } from 'node:events';
import { types } from 'node:util';
import { outsideCaller } from '../batch/async-context.js';
import { checkValue, is, suggest } from '../batch/check.js';
import type { Envelope } from '../batch/envelope.js';
import { aboutTask, asError, ClosedError, OptionError, recordError } from '../batch/errors.js';
import type { Logger } from '../batch/logger.js';
import { isRetry, type Trigger } from '../batch/request.js';
import type { Settlement } from '../store/settlement.js';
import type { Worker } from './worker.js';

/** What every event about a batch says of that batch. */
export interface BatchEvent {
  task: string;
  id: string;
  key: string | undefined;
  trigger: Trigger;
  /** How many requests it holds. */
  size: number;
  /** How many seconds its oldest request had been ready. */
  waited: number;
}

/** A batch whose outcomes are all in Redis. */
export interface BatchEndEvent extends BatchEvent {
  /** How many seconds the handler took. */
  duration: number;
  succeeded: number;
  failed: number;
  retried: number;
  released: number;
  /** What the handler threw, or else the error of the first request that failed. */
  error?: Error;
}

/** A request whose outcome is in Redis. */
export interface RequestEvent {
  task: string;
  id: string;
  /** Empty if the request could not be read. */
  readonly args: unknown[];
  /** How many retries came before this attempt. */
  retries: number;
  /** How many seconds it had been ready when it was taken. */
  waited: number;
}

/** What a worker emits. Each batch has `batchStart`, then `batchSuccess` or `batchFailure`, then `batchEnd`. */
export interface WorkerEvents {
  batchStart: [BatchEvent];
  /** With `acksLate`: a request that was held by two workers that died is now run alone, with a fresh time limit. */
  batchIsolate: [BatchEvent];
  /** The handler returned `value`. */
  batchSuccess: [BatchEvent & { value: unknown }];
  /** The handler threw, or returned after its time limit. */
  batchFailure: [BatchEvent & { error: Error }];
  batchEnd: [BatchEndEvent];
  requestSuccess: [RequestEvent & { value: unknown }];
  requestFailure: [RequestEvent & { error: Error; mayHaveRun: boolean }];
  requestRetry: [RequestEvent & { error: Error | undefined; countdown: number }];
  requestRevoked: [RequestEvent & { error: Error }];
  /** A fault of the worker's own, such as a Redis that is away. The worker carries on. */
  error: [Error];
}

const REQUEST_EVENTS = ['requestSuccess', 'requestFailure', 'requestRetry', 'requestRevoked'] as const;
const BATCH_EVENTS = ['batchStart', 'batchIsolate', 'batchSuccess', 'batchFailure', 'batchEnd'] as const;
const EVENT_NAMES: readonly (keyof WorkerEvents)[] = [...BATCH_EVENTS, ...REQUEST_EVENTS, 'error'];

/** Hears one kind of event. Its `this` is the worker. */
export type Listener<Name extends keyof WorkerEvents> = (this: Worker, event: WorkerEvents[Name][0]) => unknown;

/** The listeners of `app.on()`, which hear every worker of the app. */
export class AppListeners {
  // A list is replaced and never changed, so a listener may remove itself while the list is being called.
  readonly #byName = new Map<string, readonly Listener<never>[]>(EVENT_NAMES.map((name) => [name, []]));

  of(name: keyof WorkerEvents): readonly Listener<never>[] {
    return this.#byName.get(name) ?? [];
  }

  add(name: keyof WorkerEvents, listener: Listener<never>): void {
    this.#check('app.on()', name, listener);
    this.#byName.set(name, [...this.of(name), listener]);
  }

  /** A listener that was added twice must be removed twice, as with an `EventEmitter`. */
  remove(name: keyof WorkerEvents, listener: Listener<never>): void {
    this.#check('app.off()', name, listener);
    const at = this.of(name).lastIndexOf(listener);
    if (at >= 0) this.#byName.set(name, this.of(name).toSpliced(at, 1));
  }

  #check(where: string, name: string, listener: unknown): void {
    if (!this.#byName.has(name)) {
      const hint = suggest(String(name), EVENT_NAMES) ?? `The events are ${EVENT_NAMES.join(', ')}.`;
      throw new OptionError(`${where}: unknown event "${String(name)}". ${hint}`);
    }
    checkValue(
      where,
      'the listener',
      listener,
      is('a function', (value) => typeof value === 'function'),
    );
  }
}

/** Emits a worker's events, so that no listener can harm a batch. */
export class Events {
  constructor(
    private readonly emitter: EventEmitter<WorkerEvents>,
    private readonly appListeners: AppListeners,
    private readonly logger: Logger,
  ) {}

  isHeard(name: keyof WorkerEvents): boolean {
    return this.emitter.listenerCount(name) > 0 || this.appListeners.of(name).length > 0;
  }

  emit<Name extends keyof WorkerEvents>(name: Name, event: WorkerEvents[Name][0]): void {
    for (const listener of (this.emitter as EventEmitter).rawListeners(name)) this.#call(name, listener, event);
    for (const listener of this.appListeners.of(name)) this.#call(name, listener, event);
  }

  /** Reports a fault of the worker's own. */
  readonly error = (thrown: unknown): void => {
    // What is cut short by closing the app is no fault.
    if (thrown instanceof ClosedError) return;
    const error = asError(thrown);
    if (this.isHeard('error')) this.emit('error', error);
    else this.logger.error(`${error.name}: ${error.message}`, { error });
  };

  /** Tells of a handler that threw or ran past its time limit. If nobody listens, it logs one line. */
  batchFailed(event: WorkerEvents['batchFailure'][0]): void {
    const { task, id, key, size, error } = event;
    // Whoever runs a worker and hears `batchEnd` has its error. On the app, that event is for counting, as in metrics.
    const isHeard = this.isHeard('batchFailure') || this.emitter.listenerCount('batchEnd') > 0;
    this.emit('batchFailure', event);
    if (isHeard || isRetry(error)) return;
    const { name, message } = recordError(error);
    const line = `${aboutTask(task)}: the handler failed on a batch of ${size}: ${name}: ${message}`;
    this.logger.error(line, { task, batch: id, ...(key !== undefined && { key }), size, error });
  }

  /** Emits an event for each outcome that has just been stored. */
  settled(task: string, settlement: Settlement): void {
    // One write stores the outcomes of several batches, and has the context of whichever handler set it off.
    if (REQUEST_EVENTS.some((name) => this.isHeard(name))) outsideCaller(() => this.#emitOutcomes(task, settlement));
  }

  #emitOutcomes(task: string, { take, envelopes, outcomes }: Settlement): void {
    for (const [position, outcome] of outcomes.entries()) {
      const request = new RequestView(task, envelopes[position] as Envelope, take.nowMs);
      if (outcome.kind === 'success') {
        this.emit('requestSuccess', Object.assign(request, { value: outcome.value }));
      } else if (outcome.kind === 'failure') {
        this.emit(
          'requestFailure',
          Object.assign(request, { error: asError(outcome.error), mayHaveRun: outcome.mayHaveRun }),
        );
      } else if (outcome.kind === 'retry') {
        const error = outcome.error === undefined ? undefined : asError(outcome.error);
        this.emit('requestRetry', Object.assign(request, { error, countdown: outcome.delayMs / 1000 }));
      } else if (outcome.kind === 'revoked') {
        this.emit('requestRevoked', Object.assign(request, { error: outcome.error }));
      }
    }
  }

  #call(name: string, listener: CallableFunction, event: unknown): void {
    try {
      const returned = Reflect.apply(listener, this.emitter, [event]);
      if (types.isPromise(returned)) returned.catch((error) => this.#logListener(name, error));
    } catch (error) {
      this.#logListener(name, error);
    }
  }

  #logListener(name: string, thrown: unknown): void {
    const error = asError(thrown);
    this.logger.error(`a listener for "${name}" threw ${error.name}: ${error.message}`, { error });
  }
}

class RequestView implements RequestEvent {
  readonly id: string;
  readonly retries: number;
  readonly waited: number;
  readonly #envelope: Envelope;

  constructor(
    readonly task: string,
    envelope: Envelope,
    takenAtMs: number,
  ) {
    this.#envelope = envelope;
    this.id = envelope.id;
    this.retries = envelope.retries;
    this.waited = Math.max(0, takenAtMs - envelope.origin.readyAtMs) / 1000;
  }

  // Most listeners only count, so the arguments are decoded on demand.
  get args(): unknown[] {
    try {
      return this.#envelope.open().args;
    } catch {
      return [];
    }
  }
}
