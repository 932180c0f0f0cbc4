import { setTimeout as sleep } from 'node:timers/promises';
import type { Definition } from '../batch/definition.js';
import { OptionError } from '../batch/errors.js';
import { validateArgs } from '../batch/schema.js';
import { captureTrace } from '../batch/tracing.js';
import type { Outgoing } from '../store/runs.js';
import type { Call, CallEncoder, CallOptions } from './call.js';
import { CALL_COUNT, CALL_LENGTH } from './producer.js';
import { GroupResult } from './results.js';
import { overriding, type ResultSource, slotLender } from './wait.js';

/** The parts of a task that sending needs. */
interface Sender {
  readonly source: ResultSource;
  readonly encoder: CallEncoder;
  readonly task: Definition | undefined;
}

/** Does the work of `delayMany()`. */
export async function sendMany<Item, Value>(
  { source, encoder, task }: Sender,
  values: Iterable<Item> | AsyncIterable<Item>,
  toCall: (value: Item, index: number) => Call,
): Promise<GroupResult<Value>> {
  const bulk = new BulkSend(source, task?.maxWaiting);
  const overrides = new Set<boolean | undefined>();

  const addAll = async (): Promise<void> => {
    const trace = captureTrace();
    let index = 0;
    for await (const value of values) {
      const call = typeof toCall === 'function' ? toCall(value, index++) : undefined;
      if (!Array.isArray(call?.args)) {
        const example = '(value) => ({ args: [value] })';
        throw new OptionError(`${source.where}: delayMany() needs a function that gives each call, as in ${example}.`);
      }
      const request = encoder.encode(call.args, optionsOf(call), trace);
      if (task?.schema) await validateArgs(task.schema, call.args, source.where);
      overrides.add(request.ignoreResult);
      if (bulk.add(request)) await bulk.flush();
    }
  };

  const group = (): GroupResult<Value> => {
    // A group has results only if each of its requests does.
    const ignoreResult = overrides.has(true) || (overrides.has(undefined) ? undefined : false);
    return new GroupResult(overriding(source, ignoreResult), bulk.ids, bulk.duplicateAt);
  };

  try {
    // What came before a bad value is sent, since a stream cannot give it again.
    await addAll().finally(() => bulk.finish());
  } catch (error) {
    if (error instanceof Error) Reflect.defineProperty(error, 'sent', { value: group(), configurable: true });
    throw error;
  }
  return group();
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
  /** The ids that Redis has dealt with so far. */
  readonly ids: string[] = [];
  /** The positions of the duplicates among them. */
  readonly duplicateAt = new Set<number>();
  #filling: Outgoing[] = [];
  #fillingLength = 0;
  #inFlight: Promise<void> = Promise.resolve();
  #hasFailed = false;
  #nudge: NodeJS.Immediate | undefined;

  constructor(
    private readonly source: ResultSource,
    private readonly maxWaiting: number | undefined,
  ) {}

  /** Adds a request. If this gives true, await `flush()` before adding more. */
  add(request: Outgoing): boolean {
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
    this.#inFlight = this.#send(this.#filling);
    this.#inFlight.catch(() => {
      this.#hasFailed = true;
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

  async #send(requests: readonly Outgoing[]): Promise<void> {
    for (let rest = requests, waitMs = 5; ; ) {
      const { handled, duplicates } = await this.source.transport.send(rest, this.maxWaiting);
      for (const at of duplicates) this.duplicateAt.add(this.ids.length + at);
      for (const { id } of rest.slice(0, handled)) this.ids.push(id);
      if (handled === rest.length) return;
      // The backlog is at `maxWaiting`.
      rest = rest.slice(handled);
      waitMs = handled > 0 ? 5 : Math.min(waitMs * 2, LONGEST_FULL_WAIT_MS);
      const endLoan = slotLender.getStore()?.lend(this.source.taskName);
      await sleep(waitMs).finally(endLoan);
    }
  }
}
