import { OptionError } from '../batch/errors.js';
import {
  aboutLimit,
  checkOverride,
  DEFINITION,
  type LimitDefinition,
  type Rate,
  type RateOptions,
  type SharedLimit,
  spellWindow,
} from '../batch/rates.js';
import type { Broker } from '../store/broker.js';
import { type StoredWindow, steerLimit } from '../store/limits.js';
import type { PendingCalls } from './pending-calls.js';
import { changeLimit, tasksOf } from './steering.js';

/** How much of one window of a limit is used. */
export interface WindowStatus {
  of: 'requests' | 'batches';
  rate: Rate;
  /** The most requests or batches that may start in the window. `used` is how many have started. */
  count: number;
  used: number;
  /** When `used` next falls, or null if it is 0. */
  freeAt: Date | null;
}

/** @internal */
export function toWindowStatus(json: string, nowMs: number): WindowStatus {
  const { of, rate, used, freeInMs }: StoredWindow = JSON.parse(json);
  const freeAt = freeInMs === undefined ? null : new Date(nowMs + freeInMs);
  return { of, rate: spellWindow(rate), count: rate.count, used, freeAt };
}

/** Where a shared limit stands. */
export interface LimitStatus {
  name: string;
  windows: WindowStatus[];
  reserve: number;
  /** Some of its rates come from `set()`. */
  overridden: boolean;
  /** When the rest that a `throttle()` asked for ends, or null if there is none. */
  throttledUntil: Date | null;
  /** The tasks that have a batch waiting for it. */
  waiting: string[];
}

/** A limit that tasks share, across all workers and Cluster slots. Give it to a task as its `rateLimit`. */
export class Limit implements SharedLimit {
  /** @internal */
  readonly [DEFINITION]: LimitDefinition | undefined;
  readonly #broker: Broker | undefined;
  readonly #pending: PendingCalls;

  /** @internal */
  constructor(
    broker: Broker | undefined,
    pending: PendingCalls,
    readonly name: string,
    definition?: LimitDefinition,
  ) {
    this[DEFINITION] = definition;
    this.#broker = broker;
    this.#pending = pending;
  }

  /**
   * Overrides the code's rates on every worker, until you pass `null`. A list for `requests` or `batches` replaces the
   * code's whole list, so repeat every rate that should still hold.
   */
  async set(rates: RateOptions | null): Promise<void> {
    const override = checkOverride(`${aboutLimit(this.name)}: set()`, rates);
    await this.#operate('set()', async (broker) => {
      await changeLimit(broker, this.name, { action: 'override', definition: this[DEFINITION], rates: override });
      await broker.listLimit(this.name);
    });
  }

  /** What is used of each window, and when more is free. */
  async status(): Promise<LimitStatus> {
    const { nowMs, windows, reserve, isOverridden, restMs, waiting } = await this.#operate('status()', (broker) =>
      broker.limitStore(this.name).run(steerLimit, { action: 'read', definition: this[DEFINITION] }),
    );
    return {
      name: this.name,
      windows: windows.map((json) => toWindowStatus(json, nowMs)),
      reserve,
      overridden: isOverridden,
      throttledUntil: restMs === undefined ? null : new Date(nowMs + restMs),
      waiting: tasksOf(waiting),
    };
  }

  #operate<T>(use: string, operation: (broker: Broker) => Promise<T>): Promise<T> {
    if (!this.#broker)
      throw new OptionError(`${aboutLimit(this.name)}: ${use} needs Redis, and this app is eager or records.`);
    return this.#pending.track(operation(this.#broker));
  }
}
