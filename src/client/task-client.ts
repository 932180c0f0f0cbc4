import { anything, checkOptions, checkValue, is } from '../batch/check.js';
import type { Definition } from '../batch/definition.js';
import { aboutTask, OptionError } from '../batch/errors.js';
import { groupKey } from '../batch/group.js';
import type { Logger } from '../batch/logger.js';
import { bufferOfKey } from '../batch/outcome.js';
import { checkOverride, type RateOptions } from '../batch/rates.js';
import { validateArgs } from '../batch/schema.js';
import { captureTrace } from '../batch/tracing.js';
import type { Broker } from '../store/broker.js';
import { setKeyLimit, steer } from '../store/scripts.js';
import { readSnapshot } from '../store/snapshot.js';
import type { TaskStore } from '../store/task-store.js';
import { type Call, CallEncoder, type CallOptions, looksGenerated, requestId } from './call.js';
import { Campaign, type CampaignOptions, type CampaignPage, listCampaigns } from './campaign.js';
import { DeadLetters } from './dead-letters.js';
import type { RecordedCall, RecordTransport } from './local/record.js';
import type { AppMiddleware } from './middleware.js';
import type { PendingCalls } from './pending-calls.js';
import { queueFull } from './producer.js';
import { AsyncResult, type GroupResult } from './results.js';
import { groupTally, sendMany } from './send-many.js';
import {
  type Backlog,
  backlog,
  type HistoryPoint,
  history,
  stats,
  status,
  type TaskStats,
  type TaskStatus,
  workerOf,
} from './status.js';
import { endThrottle, forget, purge } from './steering.js';
import type { Transport } from './transport.js';
import { overriding, type ResultSource } from './wait.js';

/** What a task needs from its app. */
export interface TaskContext {
  /** An app that is eager or records has none. */
  readonly broker: Broker | undefined;
  readonly transport: Transport;
  /** The same transport, if the app records. */
  readonly recorder: RecordTransport | undefined;
  readonly timezone: string;
  readonly resultExpiresMs: number;
  readonly logger: Logger;
  readonly pending: PendingCalls;
  readonly middleware: AppMiddleware;
  /** Called when the task is given its handler. */
  onHandler(): void;
}

/** Limits a call to one key of `groupBy`. */
export interface KeyOptions {
  key?: string | number;
}

const historyMinutes = is<number>(
  'a whole number from 1 to 60',
  (value) => Number.isInteger(value) && Number(value) >= 1 && Number(value) <= 60,
);

/** The methods for calling, inspecting and steering a task. Every task has them, even one from `app.taskNamed()`. */
export class TaskClient<Args extends unknown[] = unknown[], Value = unknown> {
  readonly #context: TaskContext;
  readonly #definition: Definition | undefined;
  readonly #encoder: CallEncoder;
  readonly #source: ResultSource;

  /** @internal */
  constructor(
    context: TaskContext,
    /** The task's name, which callers and workers must share. */
    readonly name: string,
    definition?: Definition,
  ) {
    this.#context = context;
    this.#definition = definition;
    this.#encoder = new CallEncoder(name, definition, context.timezone);
    this.#source = {
      taskName: name,
      where: aboutTask(name),
      transport: context.transport,
      pending: context.pending,
      ignoreResult: definition?.ignoreResult,
      wereAccepted: true,
    };
  }

  /** Sends a request, and resolves once Redis has it. */
  delay(...args: Args): Promise<AsyncResult<Value>> {
    return this.applyAsync(args);
  }

  /** Sends a request with options, and resolves once Redis has it. */
  applyAsync(args: Args, options?: CallOptions): Promise<AsyncResult<Value>> {
    const { middleware, pending } = this.#context;
    if (!middleware.send) return this.#send(args, options);
    const to = { task: this.name, encoder: this.#encoder };
    return pending.trackOpenEnded(middleware.sendThrough(to, args, options, (...call) => this.#send(...call)));
  }

  async #send(args: unknown[], options: CallOptions | undefined): Promise<AsyncResult<Value>> {
    const request = this.#encoder.encode(args, options, captureTrace());
    const schema = this.#definition?.schema;
    if (schema) await this.#context.pending.trackOpenEnded(validateArgs(schema, args, this.#source.where));
    const { handled, duplicates } = await this.#context.transport.send([request], this.#definition?.maxWaiting);
    if (handled === 0) throw queueFull(this.#source.where);
    return new AsyncResult(overriding(this.#source, request.ignoreResult), request.id, duplicates.length > 0);
  }

  /**
   * Sends a request for each value, in order and in bulk, and waits whenever the task is at `maxWaiting`.
   * If it fails, the error's `sent` is the `GroupResult` of the first values, which Redis has. A bad value stops it
   * there: all before it are sent.
   */
  delayMany<Item>(
    values: Iterable<Item> | AsyncIterable<Item>,
    toCall: (value: Item, index: number) => Call<Args>,
  ): Promise<GroupResult<Value>> {
    const { middleware } = this.#context;
    const sender = { source: this.#source, encoder: this.#encoder, task: this.#definition, middleware };
    return this.#context.pending.trackOpenEnded(sendMany(sender, values, toCall, groupTally<Value>(this.#source)));
  }

  /** Validates a call as `applyAsync()` would, without sending it. */
  async check(args: Args, options?: CallOptions): Promise<void> {
    this.#encoder.encode(args, options);
    if (this.#definition?.schema) await validateArgs(this.#definition.schema, args, this.#source.where);
  }

  /** With `record: true`: the calls that wait for `app.drain()`, oldest first. */
  get recorded(): RecordedCall<Args>[] {
    const { recorder } = this.#context;
    if (!recorder) throw new OptionError(`${this.#source.where}: recorded needs new App({ record: true }).`);
    return recorder.recorded as RecordedCall<Args>[];
  }

  /** The handle on a request, from its id. */
  result(id: string): AsyncResult<Value> {
    checkValue(this.#source.where, 'id', id, requestId);
    return new AsyncResult({ ...this.#source, wereAccepted: looksGenerated(id) }, id);
  }

  /** Counts the task's requests. */
  async stats(): Promise<TaskStats> {
    return this.#operate('stats()', stats);
  }

  /** Gives what `stats()` does, and the task's flush rule, workers and throughput over the last minute. */
  async status(): Promise<TaskStatus> {
    return this.#operate('status()', status);
  }

  /** What is waiting: how much at each priority, and the largest and the oldest keys. */
  async backlog(): Promise<Backlog> {
    return this.#operate('backlog()', backlog);
  }

  /** The id of the worker that is running a request, or null if none is. It searches the batches that are running. */
  async workerOf(id: string): Promise<string | null> {
    checkValue(this.#source.where, 'id', id, requestId);
    return this.#operate('workerOf()', (store) => workerOf(store, id));
  }

  /** What the task did in each ten seconds of the last `minutes`, oldest first. An hour is kept. */
  async history(minutes = 60): Promise<HistoryPoint[]> {
    checkValue(this.#source.where, 'minutes', minutes, historyMinutes);
    return this.#operate('history()', (store) => history(store, minutes));
  }

  /** Flushes the requests that are waiting now, or only those of one `key`. It does not wait for them to run. */
  async flush(options: KeyOptions = {}): Promise<void> {
    const buffer = this.#bufferIn('flush()', options);
    const { broker, recorder } = this.#context;
    // An eager app has neither, and nothing waiting.
    if (broker) await this.#steer('flush', buffer);
    else await recorder?.flush(buffer);
  }

  /** Stops every worker from starting batches. Running ones finish, and requests are still accepted. */
  async pause(): Promise<void> {
    await this.#steer('pause');
    // A task may be paused before its first call, and an operator must be able to find it.
    await this.#operate('pause()', (_, broker) => broker.listTask(this.name));
  }

  /** Undoes `pause()`. */
  async resume(): Promise<void> {
    await this.#steer('resume');
  }

  /** Revokes every request that is waiting or delayed now, or only those of one `key`, and gives their number. */
  async purge(options: KeyOptions = {}): Promise<number> {
    const buffer = this.#bufferIn('purge()', options);
    if (this.#context.recorder) return this.#context.recorder.purge(buffer);
    const rule = this.#definition && { ignoreResult: this.#definition.ignoreResult };
    return this.#operate('purge()', (store, broker) => purge(broker, store, { rule, buffer }), buffer);
  }

  /**
   * Removes the task from Redis, so ids that it has used can be used again. It rejects if the task still has a worker,
   * or has requests, dead letters, saved schedules or unfinished campaigns.
   */
  async forget(): Promise<void> {
    await this.#operate('forget()', (store, broker) => forget(broker, store));
  }

  /** Ends a handler's `throttle()` early: for one `key`, or else for the task and the limits that it shares. */
  async endThrottle(options: KeyOptions = {}): Promise<void> {
    const buffer = this.#bufferIn('endThrottle()', options);
    await this.#operate('endThrottle()', (store, broker) => endThrottle(broker, store, buffer), buffer);
  }

  /** Overrides `keyLimit` for one key. The override stays in Redis until you pass `null` as `rates`. */
  async setKeyLimit(key: string | number, rates: RateOptions | null): Promise<void> {
    const where = `${this.#source.where}: setKeyLimit()`;
    const buffer = bufferOfKey(checkValue(where, 'the key', key, groupKey));
    const args = { buffer, rates: JSON.stringify(checkOverride(where, rates)) };
    await this.#operate('setKeyLimit()', (store) => store.run(setKeyLimit, args, { replicated: true }), buffer);
  }

  /** A handle on one of the task's campaigns. It does no I/O: the first `add()` or `seal()` creates the campaign. */
  campaign(name: string, options: CampaignOptions = {}): Campaign<Args, Value> {
    return new Campaign(this.#context, this.#source, this.#definition, name, options);
  }

  /**
   * Lists the task's campaigns, newest first, in pages of `limit` (default 100). With `active: true`, it lists only
   * those that have not ended.
   */
  campaigns(options: { limit?: number; cursor?: string; active?: boolean } = {}): Promise<CampaignPage> {
    return listCampaigns(this.#source, options);
  }

  /** The task's failed requests. */
  get deadLetters(): DeadLetters<Args> {
    return new DeadLetters(this.#broker('deadLetters').store(this.name), this.#source.where, this.#context.pending);
  }

  async #steer(action: 'flush' | 'pause' | 'resume', buffer?: string): Promise<void> {
    await this.#operate(`${action}()`, (store) => store.run(steer, { action, buffer }, { replicated: true }), buffer);
  }

  #bufferIn(use: string, options: unknown): string | undefined {
    const where = `${this.#source.where}: ${use}`;
    checkOptions(where, options, { key: anything });
    // A key that is undefined by mistake must not stand for every key.
    if (!Object.hasOwn(options as object, 'key')) return undefined;
    return bufferOfKey(checkValue(where, 'key', (options as KeyOptions).key, groupKey));
  }

  /** @param buffer That of a key, if the operation is on one. A task that has no keys then refuses it. */
  #operate<T>(use: string, operation: (store: TaskStore, broker: Broker) => Promise<T>, buffer?: string): Promise<T> {
    const broker = this.#broker(use);
    const store = broker.store(this.name);
    const onKey = async (): Promise<T> => {
      const isKeyed = this.#definition
        ? this.#definition.groupBy !== undefined
        : (await readSnapshot(store)).rule?.keyed;
      if (isKeyed === false)
        throw new OptionError(`${this.#source.where}: ${use} names a key, and the task has no groupBy.`);
      return operation(store, broker);
    };
    return this.#context.pending.track(buffer === undefined ? operation(store, broker) : onKey());
  }

  #broker(use: string): Broker {
    const { broker } = this.#context;
    if (!broker) throw new OptionError(`${this.#source.where}: ${use} needs Redis, and this app is eager or records.`);
    return broker;
  }
}
