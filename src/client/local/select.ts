// Which buffer gives the next batch, for an app that records. It follows store/lua/select.lua.
import type { Definition } from '../../batch/definition.js';
import { bufferOfKey } from '../../batch/outcome.js';
import { HIGH, LOW, NORMAL } from '../../batch/priority.js';
import type { Trigger } from '../../batch/request.js';
import { Line, LocalBuffer, type Queued } from './buffer.js';
import type { LocalCampaign } from './campaigns.js';

/** The requests of each key of `groupBy`. */
export type Groups = [key: string | undefined, Queued[]][];

/** A batch that is due. */
export interface Selected {
  readonly buffer: LocalBuffer;
  readonly trigger: Trigger;
  readonly batch: Queued[];
}

/** The keys of one priority. Each key that is due when a round starts gives one batch, so no key starves another. */
interface Rounds {
  /** The keys that have requests of this priority, and some that no longer do. */
  readonly keys: Set<LocalBuffer>;
  /** The keys that are yet to have their turn in this round, the next last. */
  turns: LocalBuffer[];
}

/** Holds one task's waiting requests, and gives them out in the batches that a worker would take. */
export class Selector {
  readonly #delayed = new Line();
  /** The task's own buffer. With `groupBy`, requests wait here only until they are partitioned. */
  readonly #own = new LocalBuffer(undefined);
  readonly #ofKeys = new Map<string | undefined, LocalBuffer>();
  /** By rank, the most urgent first. */
  readonly #rounds = new Map<number, Rounds>([HIGH, NORMAL, LOW].map((rank) => [rank, { keys: new Set(), turns: [] }]));
  #flushes = 0;

  constructor(
    private readonly clock: { readonly nowMs: number },
    private readonly group: (task: Definition, requests: readonly Queued[]) => Promise<Groups>,
  ) {}

  add(queued: Queued): void {
    if (queued.readyAtMs > this.clock.nowMs) this.#delayed.add(queued);
    else this.#own.add(queued, this.clock.nowMs);
  }

  /** A campaign that is resumed has the last turn in every buffer. */
  resume(campaign: LocalCampaign): void {
    for (const buffer of this.#buffers()) buffer.sendToBack(campaign);
  }

  /** Makes the requests that are ready now due: in the buffers that `isChosen` accepts, or in all. */
  async flush(task: Definition | undefined, isChosen?: (buffer: LocalBuffer) => boolean): Promise<void> {
    await this.#catchUp(task);
    const number = ++this.#flushes;
    for (const buffer of this.#buffers()) {
      if (!isChosen) buffer.flushWithTask();
      else if (isChosen(buffer)) buffer.flushAlone(number);
    }
  }

  /** Takes the next batch out of its buffer, if one is due. The caller lowers the buffer's `running` when it ends. */
  async take(task: Definition): Promise<Selected | undefined> {
    await this.#catchUp(task);
    const buffer = task.groupBy ? this.#nextKey(task) : this.#own;
    const due = buffer?.due(task);
    if (!buffer || !due || due.atMs > this.clock.nowMs) {
      for (const [key, { isIdle }] of this.#ofKeys) if (isIdle) this.#ofKeys.delete(key);
      return undefined;
    }
    const batch = buffer.take(task);
    for (const { request } of batch) request.stage = 'running';
    buffer.running++;
    return { buffer, trigger: due.trigger, batch };
  }

  /** When `take()` may next give a batch. */
  nextDueAtMs(task: Definition): number {
    if (task.groupBy && !this.#own.isIdle) return this.clock.nowMs;
    const readyAtMs = this.#delayed.items[0]?.readyAtMs ?? Infinity;
    return this.#buffers().reduce((atMs, buffer) => Math.min(atMs, buffer.due(task).atMs), readyAtMs);
  }

  #buffers(): LocalBuffer[] {
    return [this.#own, ...this.#ofKeys.values()];
  }

  /** Moves each request that has become ready to its buffer. */
  async #catchUp(task: Definition | undefined): Promise<void> {
    const { nowMs } = this.clock;
    for (const queued of this.#delayed.take(this.#delayed.countReadyBy(nowMs))) this.#own.add(queued, nowMs);
    if (!task?.groupBy || this.#own.isIdle) return;
    for (const [key, ofKey] of await this.group(task, this.#own.takeAll())) {
      const buffer = this.#ofKeys.get(key) ?? new LocalBuffer(key);
      this.#ofKeys.set(key, buffer);
      for (const queued of ofKey.filter(({ request }) => request.stage === 'waiting')) {
        buffer.add(queued, nowMs);
        this.#rounds.get(queued.rank)?.keys.add(buffer);
      }
    }
  }

  /** The key whose turn it is, at the highest priority that has one due. A key that is no longer due loses its turn. */
  #nextKey(task: Definition): LocalBuffer | undefined {
    const { nowMs } = this.clock;
    for (const [rank, rounds] of this.#rounds) {
      const isDue = (buffer: LocalBuffer): boolean => buffer.rank === rank && buffer.due(task).atMs <= nowMs;
      rounds.turns.length = rounds.turns.findLastIndex(isDue) + 1;
      if (rounds.turns.length === 0) {
        for (const buffer of rounds.keys) if (!buffer.hasRank(rank)) rounds.keys.delete(buffer);
        rounds.turns = inOrderOfTurns([...rounds.keys].filter(isDue), task, nowMs).reverse();
      }
      if (rounds.turns.length > 0) return rounds.turns.pop();
    }
    return undefined;
  }
}

/** Orders the keys of a round by their places. Redis orders keys that share a place by name. */
function inOrderOfTurns(buffers: LocalBuffer[], task: Definition, nowMs: number): LocalBuffer[] {
  const nameOf = ({ key = '' }: LocalBuffer): Buffer => Buffer.from(bufferOfKey(key));
  return buffers
    .map((buffer) => ({ buffer, place: buffer.placeInRound(task, nowMs), name: nameOf(buffer) }))
    .sort(
      ({ place: a, name }, { place: b, name: other }) =>
        a[0] - b[0] || a[1] - b[1] || a[2] - b[2] || name.compare(other),
    )
    .map(({ buffer }) => buffer);
}
