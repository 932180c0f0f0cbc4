import { setTimeout as sleep } from 'node:timers/promises';
import { deferred } from '../batch/deferred.js';
import type { Definition } from '../batch/definition.js';
import { readCampaignName } from '../batch/envelope.js';
import { OptionError } from '../batch/errors.js';
import { validateArgs } from '../batch/schema.js';
import { captureTrace } from '../batch/tracing.js';
import { type CampaignSpec, refusalError } from '../store/campaigns.js';
import type { Call, CallEncoder, CallOptions, Prepared } from './call.js';
import type { AppMiddleware, SentCall } from './middleware.js';
import { CALL_COUNT, CALL_LENGTH } from './producer.js';
import { GroupResult } from './results.js';
import { overriding, type ResultSource, slotLender } from './wait.js';

/** The parts of a task that sending needs. */
interface Sender {
  readonly source: ResultSource;
  readonly encoder: CallEncoder;
  readonly task: Definition | undefined;
  readonly campaign?: CampaignSpec;
  readonly middleware: AppMiddleware;
}

/** Keeps what a caller is to be told of the requests that it sent. */
export interface Tally<Result> {
  /** Called in order with the requests that Redis has dealt with, and the positions of the duplicates among them. */
  add(requests: readonly Prepared[], duplicates: readonly number[]): void;
  result(): Result;
}

/** Makes the `GroupResult` of a `delayMany()`. */
export function groupTally<Value>(source: ResultSource): Tally<GroupResult<Value>> {
  const ids: string[] = [];
  const duplicateAt = new Set<number>();
  const overrides = new Set<boolean | undefined>();
  return {
    add(requests, duplicates) {
      for (const at of duplicates) duplicateAt.add(ids.length + at);
      for (const { id, ignoreResult } of requests) {
        ids.push(id);
        overrides.add(ignoreResult);
      }
    },
    result() {
      // A group has results only if each of its requests does.
      const ignoreResult = overrides.has(true) || (overrides.has(undefined) ? undefined : false);
      return new GroupResult(overriding(source, ignoreResult), ids, duplicateAt);
    },
  };
}

/** Does the work of `delayMany()` and of a campaign's `add()`. */
export async function sendMany<Item, Result>(
  sender: Sender,
  values: Iterable<Item> | AsyncIterable<Item>,
  toCall: (value: Item, index: number) => Call,
  tally: Tally<Result>,
): Promise<Result> {
  const { source, encoder, task, campaign, middleware } = sender;
  const wrapped = middleware.send && new WrappedSend(sender, tally);
  const bulk = wrapped ? wrapped.bulk : new BulkSend(sender, tally);

  const trace = captureTrace();
  let index = 0;
  const queue = (request: Prepared): Promise<void> | undefined => (bulk.add(request) ? bulk.flush() : undefined);
  /** It gives a promise only if the next value must wait, since an `await` for each would cost a fifth of the time. */
  const add = (value: Item): Promise<void> | undefined => {
    const call = typeof toCall === 'function' ? toCall(value, index++) : undefined;
    if (!Array.isArray(call?.args)) {
      const [method, example] = [campaign ? 'add()' : 'delayMany()', '(value) => ({ args: [value] })'];
      throw new OptionError(`${source.where}: ${method} needs a function that gives each call, as in ${example}.`);
    }
    if (wrapped) return wrapped.add(call);
    const request = encoder.encode(call.args, optionsOf(call), trace);
    return task?.schema
      ? validateArgs(task.schema, call.args, source.where).then(() => queue(request))
      : queue(request);
  };

  const addAll = async (): Promise<void> => {
    if (Array.isArray(values)) {
      for (const value of values) {
        const waiting = add(typeof value?.then === 'function' ? await value : value);
        if (waiting) await waiting;
      }
    } else {
      for await (const value of values) {
        const waiting = add(value);
        if (waiting) await waiting;
      }
    }
    // Adding nothing still creates a campaign, and keeps it from being abandoned.
    if (campaign && index === 0) await bulk.send([]);
  };

  try {
    // What came before a bad value is sent, since a stream cannot give it again.
    await addAll().finally(() => (wrapped ?? bulk).finish());
  } catch (error) {
    if (error instanceof Error) Reflect.defineProperty(error, 'sent', { value: tally.result(), configurable: true });
    throw error;
  }
  return tally.result();
}

function optionsOf(call: Call): CallOptions | undefined {
  for (const name in call) {
    if (name === 'args') continue;
    const { args: _args, ...options } = call;
    return options;
  }
  return undefined;
}

const LONGEST_FULL_WAIT_MS = 250;

/** Sends a long run of requests in order. One call is in flight while the next fills, so memory stays flat. */
class BulkSend {
  #filling: Prepared[] = [];
  #fillingLength = 0;
  #inFlight: Promise<void> = Promise.resolve();
  #hasFailed = false;
  #nudge: NodeJS.Immediate | undefined;

  constructor(
    private readonly sender: Sender,
    private readonly tally: Pick<Tally<unknown>, 'add'>,
    private readonly onFailure?: (error: unknown) => void,
  ) {}

  /** Adds a request. If this gives true, await `flush()` before adding more. */
  add(request: Prepared): boolean {
    // A source that waits for its next value must not hold back the ones before.
    if (this.#filling.length === 0) this.#nudge ??= setImmediate(() => this.flush().catch(() => {}));
    this.#filling.push(request);
    this.#fillingLength += request.line.length;
    return this.#filling.length >= CALL_COUNT || this.#fillingLength >= CALL_LENGTH || this.#hasFailed;
  }

  /** Sends what has been added, once the call before it is done. Rejects if an earlier call failed. */
  async flush(): Promise<void> {
    // Another flush may have started a call meanwhile.
    let awaited: Promise<void>;
    do {
      awaited = this.#inFlight;
      await awaited;
    } while (awaited !== this.#inFlight);
    clearImmediate(this.#nudge);
    this.#nudge = undefined;
    if (this.#filling.length === 0) return;
    this.#inFlight = this.send(this.#filling);
    this.#inFlight.catch((error) => {
      this.#hasFailed = true;
      this.onFailure?.(error);
    });
    this.#filling = [];
    this.#fillingLength = 0;
    // The call leaves on the next tick, which a source that never waits would put off.
    await new Promise(process.nextTick);
  }

  /** Resolves once Redis has all that was added. */
  async finish(): Promise<void> {
    await this.flush();
    await this.#inFlight;
  }

  /** Makes one call, or more if the task is at `maxWaiting`. */
  async send(requests: readonly Prepared[]): Promise<void> {
    const { source, task, campaign } = this.sender;
    for (let rest = requests, waitMs = 5; ; ) {
      const { handled, duplicates, refusal } = await source.transport.send(rest, task?.maxWaiting, campaign);
      this.tally.add(rest.slice(0, handled), duplicates);
      if (campaign && refusal) throw refusalError(source.taskName, campaign.name, refusal, rest[handled]?.id);
      if (handled === rest.length) return;
      // The backlog is at `maxWaiting`.
      rest = rest.slice(handled);
      waitMs = handled > 0 ? 5 : Math.min(waitMs * 2, LONGEST_FULL_WAIT_MS);
      const endLoan = slotLender.getStore()?.lend(source.taskName);
      await sleep(waitMs).finally(endLoan);
    }
  }
}

// One call to Redis is in flight and another fills. The third is for middleware that is slow after `next()`.
const MOST_UNFINISHED = 3 * CALL_COUNT;

/**
 * Sends a long run of calls through middleware. A call starts once the one before it is queued, which keeps them in
 * order. Its `next()` resolves only when Redis has it, so many calls are inside their middleware at once.
 */
class WrappedSend {
  readonly bulk: BulkSend;
  /** The calls that are queued or in flight. */
  readonly #unanswered = new Map<Prepared, { resolve(sent: SentCall): void; reject(error: unknown): void }>();
  /** The calls whose middleware has not returned, oldest first. None of these promises rejects. */
  readonly #unfinished = new Set<Promise<void>>();
  #failure: { error: unknown } | undefined;
  #sendFailure: { error: unknown } | undefined;

  constructor(
    private readonly sender: Sender,
    tally: Tally<unknown>,
  ) {
    const add: Tally<unknown>['add'] = (requests, duplicates) => {
      tally.add(requests, duplicates);
      const duplicateAt = new Set(duplicates);
      for (const [at, request] of requests.entries()) {
        this.#unanswered.get(request)?.resolve({ id: request.id, duplicate: duplicateAt.has(at) });
        this.#unanswered.delete(request);
      }
    };
    this.bulk = new BulkSend(sender, { add }, (error) => {
      this.#sendFailure = { error };
      for (const { reject } of this.#unanswered.values()) reject(error);
      this.#unanswered.clear();
    });
  }

  /** Resolves when the next call may start. It rejects once the middleware of any call has failed. */
  async add(call: Call): Promise<void> {
    this.#throwFailure();
    const { source, encoder, task, campaign, middleware } = this.sender;
    const { promise: queued, resolve: onQueued } = deferred<boolean>();
    const deliver = async (args: unknown[], options: CallOptions): Promise<SentCall> => {
      const request = encoder.encode(args, options, captureTrace());
      if (task?.schema) await validateArgs(task.schema, args, source.where);
      if (this.#sendFailure) throw this.#sendFailure.error;
      onQueued(this.bulk.add(request));
      return new Promise((resolve, reject) => this.#unanswered.set(request, { resolve, reject }));
    };
    const end = (): void => {
      this.#unfinished.delete(finished);
      onQueued(false);
    };
    const to = { task: source.taskName, campaign: campaign && readCampaignName(campaign.name), encoder };
    const finished = middleware.sendThrough(to, call.args, optionsOf(call), deliver).then(end, (error) => {
      this.#failure ??= { error };
      end();
    });
    this.#unfinished.add(finished);
    // If Redis fails, the middleware hears of it, and what that then throws is the caller's error.
    if (await queued) await this.bulk.flush().catch(() => Promise.all(this.#unfinished));
    if (this.#unfinished.size >= MOST_UNFINISHED) await this.#unfinished.values().next().value;
    this.#throwFailure();
  }

  /** Resolves once Redis has all that was added, and all middleware has returned. */
  async finish(): Promise<void> {
    const sending = this.bulk.finish();
    await Promise.allSettled([sending, ...this.#unfinished]);
    this.#throwFailure();
    await sending;
  }

  #throwFailure(): void {
    if (this.#failure) throw this.#failure.error;
  }
}
