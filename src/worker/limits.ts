import { setTimeout as sleep } from 'node:timers/promises';
import type { Definition } from '../batch/definition.js';
import type { Envelope } from '../batch/envelope.js';
import { SheafError } from '../batch/errors.js';
import { bufferOfKey } from '../batch/outcome.js';
import { HIGH } from '../batch/priority.js';
import type { LimitDefinition } from '../batch/rates.js';
import { FOREVER } from '../broker/deadlines.js';
import { NoReplyError } from '../broker/faults.js';
import { askAgain } from '../client/steering.js';
import { slotLender } from '../client/wait.js';
import type { Broker } from '../store/broker.js';
import { RATE_MARGIN_MS } from '../store/format.js';
import { giveBack, PACING, recountShared, reserve, type Share, type Spent, steerLimit } from '../store/limits.js';
import { type Grant, pace, recount, refund, throttle, type Wants } from '../store/scripts.js';
import type { RunOptions, TaskStore } from '../store/task-store.js';

/** What a batch has spent: of each shared limit, and when, of the task's and its key's rates. */
export interface Spending {
  shared: Map<LimitDefinition, Spent>;
  ownAtMs?: number;
}

/** The spending that allows one call of a handler. Its times are on the `performance` clock. */
export interface Permit extends Spending {
  askedAtMs: number;
  /** A call that has not started by then must ask again. */
  endsAtMs: number;
}

/** The answer of a task's shared limits. Unless it has a count, it has spent nothing. */
export interface Reservation extends Spending {
  grant: Grant;
}

/** A worker's quickest answer from Redis. A call is not late for the time that every answer takes. */
export interface Trips {
  quickestMs: number;
}

const PATIENTLY = { deadline: FOREVER, replicated: true };
// A rate may be raised meanwhile.
const LONGEST_SLEEP_MS = 5_000;
// After so many late answers in a row, the limit's node is taken to be further away than the others.
const MOST_LATE_ANSWERS = 8;
const NOTHING: Share = { count: 0, urgent: 0 };
const UNSPENT: Spent = { ...NOTHING, atMs: 0 };

/**
 * A worker's dealings with the limits of one task. The task's own rates are counted by its take. A shared limit may be
 * on another node, so it is reserved before the take, and what the take did not use is given back after.
 */
export class Limits {
  constructor(
    private readonly task: Definition,
    private readonly broker: Broker,
    private readonly store: TaskStore,
    private readonly rule: string,
    private readonly trips: Trips,
  ) {}

  /** Stores the definitions of the shared limits, so that they can be shown and set without the code. */
  async define(): Promise<void> {
    for (const definition of this.task.sharedLimits) {
      await this.broker.limitStore(definition.name).run(steerLimit, { action: 'define', definition });
      await this.broker.listLimit(definition.name);
    }
  }

  /**
   * Reserves as much of a batch as every shared limit allows now.
   * @param taken For a batch that is taken already: what it has spent and is to spend anew.
   */
  async reserve(wants: Wants, taken?: Spending): Promise<Reservation> {
    const shared = new Map<LimitDefinition, Spent>();
    const asker = this.task.name + (taken ? PACING : '');
    let { count, urgent } = wants;
    for (const definition of this.task.sharedLimits) {
      const store = this.broker.limitStore(definition.name);
      const args = { ...wants, definition, task: asker, count, urgent, isExact: taken !== undefined };
      const replaced = taken?.shared.get(definition);
      taken?.shared.delete(definition);
      const reply = await replacing(replaced, (replaces, options) =>
        store.run(reserve, { ...args, replaces }, options),
      );
      ({ count, urgent } = reply);
      if (count > 0) {
        shared.set(definition, { count, urgent, atMs: reply.atMs });
        continue;
      }
      const { waitMs, isThrottled } = reply;
      await this.#giveBack(shared, NOTHING, asker, waitMs);
      return {
        shared: new Map(),
        grant: { count, urgent, asked: wants, waitMs, isThrottled, refusedBy: definition.name },
      };
    }
    return { shared, grant: { count, urgent, asked: wants } };
  }

  /** Gives back what was spent on `taken` requests, apart from those that are `kept` to run. */
  settle(spending: Spending, key: string | undefined, taken: number, kept: readonly Envelope[]): void {
    void this.#giveBack(spending.shared, shareOf(kept), this.task.name);
    if (spending.ownAtMs === undefined || kept.length === taken) return;
    const args = {
      rule: this.rule,
      buffer: bufferIf(key),
      startAtMs: spending.ownAtMs,
      spent: taken,
      kept: kept.length,
    };
    this.store.run(refund, args, { once: true }).catch(() => {});
  }

  /**
   * Waits until every limit allows one more call of the handler, and counts it.
   * @param late What the call was counted with, if it starts too long after that.
   */
  async pace(
    key: string | undefined,
    envelopes: readonly Envelope[],
    signal: AbortSignal,
    late?: Spending,
  ): Promise<Permit> {
    const taken: Spending = late ?? { shared: new Map() };
    try {
      return await this.#waitForRoom(key, shareOf(envelopes), signal, taken, late !== undefined);
    } catch (error) {
      // The call will not be made, so nobody must wait behind it, or for what it has spent.
      this.settle(taken, key, envelopes.length, []);
      const places = this.task.sharedLimits.map((limit) =>
        this.#release(limit, this.task.name + PACING, UNSPENT, NOTHING),
      );
      void Promise.allSettled(places);
      throw error;
    }
  }

  async #waitForRoom(
    key: string | undefined,
    share: Share,
    signal: AbortSignal,
    taken: Spending,
    isWhole: boolean,
  ): Promise<Permit> {
    const lateMs: number[] = [];
    for (;;) {
      const askedAtMs = performance.now();
      // It goes ahead of every batch that is not taken yet, or a backlog would always get there first.
      const { shared, grant } = await this.reserve({ ...share, rank: HIGH - 1, hasMore: false, atMs: 0 }, taken);
      let { waitMs } = grant;
      if (grant.count > 0) {
        const [args, replaced] = [{ rule: this.rule, buffer: bufferIf(key), count: share.count }, taken.ownAtMs];
        taken.ownAtMs = undefined;
        ({ waitMs, spentAtMs: taken.ownAtMs } = await replacing(replaced, (replacesAtMs, options) =>
          this.store.run(pace, { ...args, replacesAtMs }, options),
        ));
        if (waitMs === 0) {
          const tookMs = performance.now() - askedAtMs;
          const usualMs = lateMs.length < MOST_LATE_ANSWERS ? this.trips.quickestMs : Math.min(...lateMs);
          if (tookMs <= usualMs + RATE_MARGIN_MS) return permit({ shared, ownAtMs: taken.ownAtMs }, askedAtMs, usualMs);
          lateMs.push(tookMs);
          // The call would start too long after it was counted, so it is counted anew.
          taken.shared = shared;
          continue;
        }
        await this.#giveBack(shared, NOTHING, this.task.name + PACING, waitMs);
      }
      if (waitMs === undefined) throw new SheafError(`${this.task.where}: a rate is now below the size of this batch.`);
      // A whole batch can wait in Redis. The parts of a split cannot, so they let the task's other keys have their slot.
      if (isWhole && waitMs > LONGEST_SLEEP_MS)
        throw new SheafError(`${this.task.where}: the batch has lost its turn.`);
      const endLoan =
        key !== undefined && waitMs > LONGEST_SLEEP_MS ? slotLender.getStore()?.lend(this.task.name) : undefined;
      await sleep(Math.min(waitMs, LONGEST_SLEEP_MS), undefined, { signal }).finally(endLoan);
    }
  }

  /**
   * For a call that starts now. If its permit was slow to come, the limits count it from now instead. Otherwise a later
   * call whose permit comes quickly could start in the same window.
   */
  noteStart({ shared, ownAtMs, askedAtMs }: Permit, key: string | undefined, count: number): void {
    if (performance.now() - askedAtMs <= RATE_MARGIN_MS) return;
    const calls = Array.from(shared, ([{ name }, spent]) =>
      this.broker.limitStore(name).run(recountShared, { spent }, { once: true }),
    );
    if (ownAtMs !== undefined) {
      const args = { rule: this.rule, buffer: bufferIf(key), count, spentAtMs: ownAtMs };
      calls.push(this.store.run(recount, args, { once: true }));
    }
    void Promise.allSettled(calls);
  }

  /** Rests one key; or the task, and every task that shares a limit with it. */
  async throttle(restMs: number, key: string | undefined): Promise<void> {
    const limits = key === undefined ? this.task.sharedLimits : [];
    await Promise.all([
      this.store.run(throttle, { restMs, buffer: bufferIf(key) }, PATIENTLY),
      ...limits.map(({ name }) =>
        this.broker.limitStore(name).run(steerLimit, { action: 'throttle', restMs }, PATIENTLY),
      ),
    ]);
  }

  async #giveBack(shared: Spending['shared'], kept: Share, task: string, backInMs?: number): Promise<void> {
    const calls = Array.from(shared, async ([definition, spent]) => {
      if (spent.count === kept.count) return;
      shared.set(definition, { ...kept, atMs: spent.atMs });
      await this.#release(definition, task, spent, kept, backInMs);
    });
    await Promise.allSettled(calls);
  }

  // It is sent once, since a copy would give back too much. One that is lost costs only part of a window.
  async #release({ name }: LimitDefinition, task: string, spent: Spent, kept: Share, backInMs?: number): Promise<void> {
    const { waiting } = await this.broker
      .limitStore(name)
      .run(giveBack, { task, spent, kept, backInMs }, { once: true });
    // Two tasks that each give back what the other waits for would wake each other for ever.
    if (backInMs === undefined) await askAgain(this.broker, [this.task.name, ...waiting]);
  }
}

/** @param usualMs How long an answer from Redis takes if nothing holds it up. */
export function permit({ shared, ownAtMs }: Spending, askedAtMs: number, usualMs: number): Permit {
  return { shared, ownAtMs, askedAtMs, endsAtMs: askedAtMs + usualMs + RATE_MARGIN_MS };
}

/** Makes a call that also takes back an earlier spending. A copy must not do that again, so one goes without it. */
async function replacing<Replaced, Reply>(
  replaced: Replaced | undefined,
  call: (replaced: Replaced | undefined, options: RunOptions) => Promise<Reply>,
): Promise<Reply> {
  try {
    if (replaced !== undefined) return await call(replaced, { ...PATIENTLY, once: true });
  } catch (error) {
    if (!(error instanceof NoReplyError)) throw error;
  }
  return call(undefined, PATIENTLY);
}

function shareOf(envelopes: readonly Envelope[]): Share {
  return {
    count: envelopes.length,
    urgent: envelopes.filter(({ origin }) => origin.tag.startsWith(String(HIGH))).length,
  };
}

function bufferIf(key: string | undefined): string | undefined {
  return key === undefined ? undefined : bufferOfKey(key);
}
