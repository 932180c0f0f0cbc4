import type { Definition } from '../batch/definition.js';
import { Envelope, readySince } from '../batch/envelope.js';
import { OptionError } from '../batch/errors.js';
import type { HandlerCall } from '../batch/handler-call.js';
import { runBatchMiddleware } from '../batch/middleware.js';
import type { Batch, Request, RequestData } from '../batch/request.js';
import type { Result } from '../store/results.js';
import { ruleOf } from '../store/rule.js';
import { CallEncoder } from './call.js';
import { runHere, toResult } from './local/run-here.js';
import { type FlushRule, toFlushRule } from './status.js';
import { TaskClient, type TaskContext } from './task-client.js';

/**
 * Runs a batch. Requests that it leaves open succeed when it returns, and fail when it throws. What it returns is not
 * their result, so a task with a result type must return nothing.
 */
export type BatchHandler<Args extends unknown[] = unknown[], Value = unknown> = (
  requests: Request<Args, Value>[],
  batch: Batch,
) => unknown extends Value ? unknown : void | Promise<void>;

/** The `this` of a plain task's function. */
export interface TaskThis<Args extends unknown[] = unknown[]> {
  readonly request: RequestData<Args>;
  /** Aborted at the time limit, or near the shutdown deadline. */
  readonly signal: AbortSignal;
  /** Requeues the request and holds the task back, as `batch.throttle()` does. The return value is then ignored. */
  throttle: Batch['throttle'];
}

/** Runs one request of a plain task, and returns its result. */
export type TaskFunction<Args extends unknown[] = unknown[], Value = unknown> = (
  this: TaskThis<Args>,
  ...args: Args
) => Value | Promise<Value>;

type Handler = NonNullable<Definition['handler']>;
type WrappedHandler = NonNullable<Definition['wrappedHandler']>;

/** A task that is defined in this process, and not just known by name. `Batches` and `Task` extend it. */
export class DefinedTask<Args extends unknown[] = unknown[], Value = unknown> extends TaskClient<Args, Value> {
  readonly #context: TaskContext;
  readonly #definition: Definition;

  /** @internal */
  constructor(context: TaskContext, definition: Definition) {
    super(context, definition.name, definition);
    this.#context = context;
    this.#definition = definition;
  }

  /** How the task is flushed and limited. */
  get rule(): FlushRule {
    return toFlushRule(ruleOf(this.#definition));
  }

  /** The task's `timeLimit` in seconds, if it has one. */
  get timeLimit(): number | undefined {
    return this.#definition.timeLimitMs && this.#definition.timeLimitMs / 1000;
  }

  /** Runs the handler here on one batch (one for each key, with `groupBy`), with no Redis and no retries. */
  async runBatch(argLists: readonly Args[]): Promise<Result<Value>[]> {
    const encoder = new CallEncoder(this.name, this.#definition, this.#context.timezone);
    const envelopes = argLists.map((args) => new Envelope(encoder.encode(args).line, readySince(Date.now())));
    const outcomes = await runHere(this.#definition, envelopes, this.#context.logger);
    return outcomes.map(toResult) as Result<Value>[];
  }

  /**
   * @param wrapped Does the work of `handler` when the app has batch middleware.
   * @internal
   */
  protected setHandler(given: unknown, handler: Handler, wrapped: WrappedHandler): this {
    const { where } = this.#definition;
    if (typeof given !== 'function') throw new OptionError(`${where}: the handler must be a function.`);
    if (this.#definition.handler) throw new OptionError(`${where} already has a handler.`);
    this.#definition.handler = handler;
    this.#context.middleware.whenWrapping(() => {
      this.#definition.wrappedHandler = wrapped;
    });
    this.#context.onHandler();
    return this;
  }

  /** @internal */
  protected throughMiddleware(call: HandlerCall, batch: Batch, handler: Handler): Promise<unknown> {
    return runBatchMiddleware(this.#context.middleware.batch, this.#definition.where, call, batch, handler);
  }
}

/**
 * A task whose handler takes an array of requests. `Received` and `Given` are the arguments and the result on the
 * handler's side, which differ from the caller's where a schema transforms them.
 */
export class Batches<
  Args extends unknown[] = unknown[],
  Value = unknown,
  Received extends unknown[] = Args,
  Given = Value,
> extends DefinedTask<Args, Value> {
  /** Gives a declared task its handler. Only a worker's module needs to. */
  handle(handler: BatchHandler<Received, Given>): this {
    const bare = handler as Handler;
    return this.setHandler(handler, bare, (call, batch) => this.throughMiddleware(call, batch, bare));
  }
}

/** A task whose function takes the arguments of one request. */
export class Task<
  Args extends unknown[] = unknown[],
  Value = unknown,
  Received extends unknown[] = Args,
  Given = Value,
> extends DefinedTask<Args, Value> {
  /** Gives a declared task its function. Only a worker's module needs to. */
  handle(fn: TaskFunction<Received, Given>): this {
    const bare: Handler = async (requests, batch) => {
      const request = requests[0] as Request;
      const value = await (fn as TaskFunction).apply(new PlainThis(request, batch), request.args);
      request.resolve(value);
      return value;
    };
    // The request is resolved only after the middleware, which may still fail it, as when a commit fails.
    return this.setHandler(fn, bare, async (call, batch) => {
      const request = call.requests[0] as Request;
      const apply = (): unknown => (fn as TaskFunction).apply(new PlainThis(request, batch), request.args);
      const value = await this.throughMiddleware(call, batch, apply);
      request.resolve(value);
      return value;
    });
  }

  /** Runs the function here on each list of arguments in turn, with no Redis and no retries. */
  override async runBatch(argLists: readonly Args[]): Promise<Result<Value>[]> {
    const results = [];
    for (const args of argLists) results.push(...(await super.runBatch([args])));
    return results;
  }
}

class PlainThis implements TaskThis {
  readonly #batch: Batch;

  constructor(
    readonly request: RequestData,
    batch: Batch,
  ) {
    this.#batch = batch;
  }

  get signal(): AbortSignal {
    return this.#batch.signal;
  }

  get throttle(): Batch['throttle'] {
    return this.#batch.throttle;
  }
}
