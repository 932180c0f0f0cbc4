import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import { type Deferred, deferred } from '../batch/deferred.js';
import { ClosedError } from '../batch/errors.js';
import { Copies } from '../store/rollback.js';
import { type Settlement, storeSettlements } from '../store/settlement.js';
import type { Membership } from './membership.js';

/** A settlement that waits its turn. Outcomes are added to it until it is full or sent. */
export interface QueuedSettlement extends Settlement {
  /** Gives the error that stopped it, if one did. */
  readonly written: Deferred<Error | undefined>;
  /** Called if Redis says that the take's lease ran out. */
  readonly onLost: () => void;
  cost: number;
  isSent: boolean;
}

const CHECKPOINT_MS = 50;
const RETRY_MS = 1_000;
const MOST_QUEUED = 8;

/** One call may cost this much, which keeps it to about 10 ms of Redis's time. A plain success costs 1. */
export const CALL_COST = 5_000;

/** Writes one task's outcomes to Redis, in order. Those that come while a call is in flight share the next. */
export class Settler {
  readonly #queue: QueuedSettlement[] = [];
  #last: Promise<unknown> = Promise.resolve();
  #isWriting = false;
  #timer: NodeJS.Timeout | undefined;

  constructor(private readonly membership: Membership) {}

  /** Outcomes are piling up, so taking more would let the worker's memory grow. */
  get isBehind(): boolean {
    return this.#queue.length > MOST_QUEUED;
  }

  /** Resolves once all outcomes so far are written. */
  async drain(): Promise<void> {
    this.write();
    await this.#last;
  }

  /** Starts writing. */
  write(): void {
    if (!this.#isWriting && this.#queue.length > 0) void this.#writeAll();
  }

  /** Queues a settlement with no outcomes yet. It is written shortly even if nobody asks. */
  open(start: Pick<QueuedSettlement, 'take' | 'number' | 'isRecovery' | 'alone' | 'onLost'>): QueuedSettlement {
    const { take, number, isRecovery, alone, onLost } = start;
    const written = deferred<Error | undefined>();
    const settlement: QueuedSettlement = {
      take,
      number,
      isRecovery,
      alone,
      onLost,
      written,
      envelopes: [],
      outcomes: [],
      started: [],
      isTracked: this.membership.task.trackStarted,
      counts: {},
      closes: false,
      cost: 0,
      isSent: false,
    };
    this.#queue.push(settlement);
    this.#last = written.promise;
    this.#timer ??= setTimeout(() => {
      this.#timer = undefined;
      this.write();
    }, CHECKPOINT_MS);
    return settlement;
  }

  async #writeAll(): Promise<void> {
    this.#isWriting = true;
    for (let previous: Promise<void> | undefined; this.#queue.length > 0; ) {
      // Batches that end together share a call. It follows the next take, which Redis then need not keep waiting.
      await nextTurn();
      const settlements = this.#nextCall();
      const current = this.#write(settlements, previous);
      // A take that is partitioned makes several calls, which may apply in any order. Each is encoded while Redis
      // applies the one before.
      const overlaps = this.#queue[0]?.take.isPartition && settlements.every(({ take }) => take.isPartition);
      await (overlaps ? previous : current);
      previous = current;
    }
    this.#isWriting = false;
  }

  async #write(settlements: readonly QueuedSettlement[], previous: Promise<void> | undefined): Promise<void> {
    const { task, worker } = this.membership;
    const error = await this.#send(settlements, previous);
    await previous;
    for (const settlement of settlements) {
      if (!error) worker.events.settled(task.name, settlement);
      settlement.written.resolve(error);
    }
  }

  #nextCall(): QueuedSettlement[] {
    let count = 0;
    let cost = 0;
    for (const settlement of this.#queue) {
      cost += settlement.cost;
      if (cost > CALL_COST && count > 0) break;
      settlement.isSent = true;
      count++;
    }
    return this.#queue.splice(0, count);
  }

  /** Outcomes are kept through any outage or refusal. Only closing the app gives them up. */
  async #send(
    settlements: readonly QueuedSettlement[],
    previous: Promise<void> | undefined,
  ): Promise<ClosedError | undefined> {
    const { membership } = this;
    const copies = new Copies();
    for (;;) {
      try {
        const { lost, hasCallback, progress } = await storeSettlements(membership.store, settlements, previous, copies);
        membership.reporter.noteProgress(progress);
        if (hasCallback) membership.tend();
        for (const settlement of settlements) if (lost.includes(settlement)) settlement.onLost();
        return undefined;
      } catch (error) {
        if (error instanceof ClosedError) {
          this.#warnOfLoss(settlements);
          return error;
        }
        membership.worker.events.error(error);
        await sleep(RETRY_MS, undefined, { ref: false });
      }
    }
  }

  #warnOfLoss(settlements: readonly Settlement[]): void {
    const { task, worker } = this.membership;
    const count = settlements.reduce((sum, { outcomes }) => sum + outcomes.length, 0);
    if (count === 0) return;
    worker.broker.settings.logger.warn(
      `${task.where}: the app closed before Redis had the outcomes of ${count} requests. ` +
        'They are treated as if this worker had died.',
      { task: task.name },
    );
  }
}
