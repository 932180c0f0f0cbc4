import { type Envelope, IN_CAMPAIGN } from '../batch/envelope.js';
import { EncodeError, WorkerLostError } from '../batch/errors.js';
import { groupByKey } from '../batch/group.js';
import type { Logger } from '../batch/logger.js';
import { expired, failure, isSuspect, lost, moved, type Outcome, RELEASED } from '../batch/outcome.js';
import { BatchRun, type Flushed, type RunHost } from '../batch/run.js';
import { NUMBER_GAP } from '../store/settlement.js';
import { ownerOf, type Take } from '../store/take.js';
import { type Permit, permit, type Spending } from './limits.js';
import type { Membership } from './membership.js';
import { describeBatch, runBatch } from './run-batch.js';
import { CALL_COST, type QueuedSettlement } from './settler.js';
import type { Slot } from './slots.js';

/** A take in a worker's hands. It is run, partitioned, handed back or recovered, until each request has its outcome. */
export class OpenTake implements RunHost {
  readonly logger: Logger;
  /** Called once all its outcomes are stored. */
  onClosed: (() => void) | undefined;
  /** What its one batch has spent, if any limit counts it. */
  spending: Spending | undefined;
  /** What allows the next call of its handler. */
  #permit: Permit | undefined;
  #settlement: QueuedSettlement | undefined;
  #alone: number | undefined;
  #isLost = false;

  /** @param isRecovery It is another worker's take, or one that this worker no longer knows. */
  constructor(
    readonly membership: Membership,
    readonly take: Take,
    private readonly isRecovery = false,
  ) {
    this.logger = membership.worker.broker.settings.logger;
  }

  /**
   * Starts its batches, using up a slot from `slots` for each.
   * @param askedAtMs When the take was sent, on the `performance` clock.
   */
  run(slots: Slot[], askedAtMs: number): void {
    const { task, limits, worker } = this.membership;
    const { quickestMs } = worker.trips;
    this.#permit = this.spending && permit(this.spending, askedAtMs, quickestMs);
    const runs: BatchRun[] = [];
    for (const { id, key, trigger, envelopes: taken } of this.take.batches) {
      const envelopes = this.#screen(taken);
      if (this.spending) limits.settle(this.spending, key, taken.length, envelopes);
      if (envelopes.length > 0)
        runs.push(new BatchRun(task, { id, key: task.groupBy && key, trigger, envelopes }, this));
    }
    let left = runs.length;
    if (left === 0) void this.#close();
    for (const run of runs) {
      const slot = slots.pop();
      void runBatch(this, run, askedAtMs + quickestMs, () => {
        // The slot does not wait for the write, which overlaps the next take.
        slot?.();
        return --left === 0 ? this.#close() : this.write();
      });
    }
  }

  /** Sends each request on to the buffer of its key. */
  async partition(settled?: ReadonlySet<number>): Promise<unknown> {
    const envelopes = this.#screen(this.#openEnvelopes(settled));
    const moveOn = async (some: readonly Envelope[]): Promise<void> => {
      // One key after another, so that each settlement touches few lanes.
      for (const [key, ofKey] of await groupByKey(this.membership.task, some, this.report, this.logger)) {
        const outcome = moved(key);
        for (const envelope of ofKey) this.report(envelope, outcome);
      }
    };
    // `groupBy` can kill its process too, so each suspect goes alone, in its place among the others.
    let from = 0;
    for (const [at, envelope] of envelopes.entries()) {
      if (!isSuspect(envelope)) continue;
      if (at > from) await moveOn(envelopes.slice(from, at));
      await this.isolate(envelope, () => moveOn([envelope]));
      from = at + 1;
      // That is slow, so another worker may have finished the take meanwhile.
      if (this.#isLost) return this.#releaseAll(envelopes.slice(from));
    }
    await moveOn(envelopes.slice(from));
    return this.#close();
  }

  /** Puts requests that no handler has seen back in their place. */
  handBack(settled?: ReadonlySet<number>): Promise<unknown> {
    const envelopes = this.#openEnvelopes(settled);
    if (this.spending) this.membership.limits.settle(this.spending, this.take.batches[0]?.key, envelopes.length, []);
    return this.#releaseAll(envelopes);
  }

  /**
   * Ends the open requests of a worker that is gone, under the options that it took them with.
   * @param alone The index of the request that was running alone.
   */
  recover(settled: ReadonlySet<number>, alone: number | undefined): Promise<unknown> {
    const { where } = this.membership.task;
    const { id, isPartition, acksLate } = this.take;
    const error = new WorkerLostError(
      `${where}: worker ${ownerOf(id)} died, froze or reached its shutdown deadline while it held this request.`,
    );
    // This worker's stack would only mislead.
    error.stack = undefined;
    // No handler sees a take that is being partitioned, so it is always safe to hand out again.
    const options = { where, acksLate: acksLate || isPartition };
    for (const envelope of this.#openEnvelopes(settled)) {
      this.report(envelope, lost(options, envelope, error, envelope.index === alone));
    }
    return this.#close();
  }

  readonly report = (envelope: Envelope, outcome: Outcome): void => {
    const settlement = this.open();
    settlement.envelopes.push(envelope);
    settlement.outcomes.push(outcome);
    settlement.cost += costOf(envelope, outcome);
    if (outcome.kind === 'release' && !this.take.isPartition) this.membership.reporter.noteRelease(this.take, envelope);
  };

  /** The settlement that is being filled. Opening one also has Redis say, shortly, whether the take is lost. */
  open(): QueuedSettlement {
    const last = this.#settlement;
    if (last && !last.isSent && last.cost < CALL_COST) return last;
    const { take, isRecovery } = this;
    const number = (last?.number ?? 0) + NUMBER_GAP;
    this.#settlement = this.membership.settler.open({
      take,
      number,
      isRecovery,
      alone: this.#alone,
      onLost: this.#onLost,
    });
    return this.#settlement;
  }

  /** Stores the outcomes so far. It gives the error that stopped that, if one did, and never rejects. */
  write(): Promise<unknown> {
    this.membership.settler.write();
    return this.#settlement?.written.promise ?? Promise.resolve();
  }

  async checkpoint(): Promise<void> {
    const error = await this.write();
    if (error) throw error;
  }

  get isLimited(): boolean {
    return this.spending !== undefined;
  }

  get isLate(): boolean {
    return this.#permit !== undefined && performance.now() > this.#permit.endsAtMs;
  }

  async pace(envelopes: readonly Envelope[], signal: AbortSignal, isLate = false): Promise<void> {
    const late = isLate ? this.#permit : undefined;
    this.#permit = await this.membership.limits.pace(this.take.batches[0]?.key, envelopes, signal, late);
  }

  noteStart(count: number): void {
    if (this.#permit) this.membership.limits.noteStart(this.#permit, this.take.batches[0]?.key, count);
  }

  throttle(restMs: number, key: string | undefined): Promise<void> {
    return this.membership.limits.throttle(restMs, key);
  }

  isolate(suspect: Envelope, work: () => Promise<void>, flushed?: Flushed): Promise<void> {
    const { task, worker } = this.membership;
    const blame = (isBlamed: boolean): Promise<unknown> => {
      this.#alone = isBlamed ? suspect.index : undefined;
      this.open().alone = this.#alone;
      return this.write();
    };
    return worker.suspects.run(task.name, blame, () => {
      if (flushed) worker.events.emit('batchIsolate', describeBatch(this, flushed, {}));
      return work();
    });
  }

  readonly #onLost = (): void => {
    this.#isLost = true;
    const { task, running } = this.membership;
    const error = new WorkerLostError(`${task.where}: this worker lost its lease on the batch.`);
    for (const { take, run } of running) if (take === this) run.abort(error);
  };

  #openEnvelopes(settled: ReadonlySet<number> | undefined): Envelope[] {
    const envelopes = ([] as Envelope[]).concat(...this.take.batches.map((batch) => batch.envelopes));
    return settled ? envelopes.filter(({ index }) => !settled.has(index)) : envelopes;
  }

  /** Ends the requests that must not run, and gives the rest. */
  #screen(envelopes: readonly Envelope[]): Envelope[] {
    const { task, reporter } = this.membership;
    const { rolledBack } = reporter;
    const wallMs = this.take.nowMs - this.take.clockOffsetMs;
    const verdict = (envelope: Envelope): Outcome | undefined => {
      // Only a worker without `acksLate` reports what it ran, and a batch ends under the options that it was taken
      // with.
      if (rolledBack?.mayHaveRun(envelope))
        return lost({ where: task.where, acksLate: false }, envelope, rolledBack.error, false);
      if (envelope.hasExpired(wallMs)) return expired();
      // Redis hands over a request that is too large by itself. A retry is let off, as its history adds a few bytes.
      if (envelopes.length > 1 || envelope.attempt.firstReadyAtMs !== undefined) return undefined;
      const { line } = envelope;
      if (line.length * 3 < task.flushBytes || Buffer.byteLength(line) <= task.flushBytes) return undefined;
      return failure(new EncodeError(`${task.where}: the request is larger than flushBytes (${task.flushBytes}).`));
    };
    return envelopes.filter((envelope) => {
      const outcome = verdict(envelope);
      if (outcome) this.report(envelope, outcome);
      return !outcome;
    });
  }

  #releaseAll(envelopes: readonly Envelope[]): Promise<unknown> {
    for (const envelope of envelopes) this.report(envelope, RELEASED);
    return this.#close();
  }

  async #close(): Promise<unknown> {
    this.open().closes = true;
    const error = await this.write();
    if (!this.isRecovery) this.membership.forget(this.take.id);
    this.onClosed?.();
    return error;
  }
}

function costOf({ line, flags }: Envelope, outcome: Outcome): number {
  if (outcome.kind === 'success') {
    return (
      (flags === '' || flags === IN_CAMPAIGN ? 1 : 4) +
      (typeof outcome.encoded === 'string' ? outcome.encoded.length / 500 : 0)
    );
  }
  return (outcome.kind === 'release' ? 3 : 9) + line.length / 500;
}
