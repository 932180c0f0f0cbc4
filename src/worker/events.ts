import type { EventEmitter } from 'node:events';
import type { Envelope } from '../batch/envelope.js';
import { asError, ClosedError } from '../batch/errors.js';
import type { Logger } from '../batch/logger.js';
import type { Trigger } from '../batch/request.js';
import type { Settlement } from '../store/settlement.js';

/** A batch, as events tell of it. */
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
  /** With `acksLate`, a request that has seen two workers die now runs alone, with a fresh time limit. */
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

/** Emits a worker's events, so that no listener can harm a batch. */
export class Events {
  constructor(
    private readonly emitter: EventEmitter<WorkerEvents>,
    private readonly logger: Logger,
  ) {}

  isHeard(name: keyof WorkerEvents): boolean {
    return this.emitter.listenerCount(name) > 0;
  }

  emit<Name extends keyof WorkerEvents>(name: Name, event: WorkerEvents[Name][0]): void {
    for (const listener of (this.emitter as EventEmitter).rawListeners(name)) {
      try {
        const returned = listener.call(this.emitter, event);
        if (returned instanceof Promise) returned.catch((error) => this.#logListener(name, error));
      } catch (error) {
        this.#logListener(name, error);
      }
    }
  }

  /** Reports a fault of the worker's own. */
  readonly error = (thrown: unknown): void => {
    // What is cut short by closing the app is no fault.
    if (thrown instanceof ClosedError) return;
    const error = asError(thrown);
    if (this.isHeard('error')) this.emit('error', error);
    else this.logger.error(`${error.name}: ${error.message}`, { error });
  };

  /** Emits an event for each outcome that has just been stored. */
  settled(task: string, { take, envelopes, outcomes }: Settlement): void {
    if (!REQUEST_EVENTS.some((name) => this.isHeard(name))) return;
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
