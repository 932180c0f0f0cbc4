// One buffer in memory and its flush rule, for an app that records. It follows store/lua/buffers.lua and select.lua.
import type { Definition } from '../../batch/definition.js';
import { NORMAL } from '../../batch/priority.js';
import type { Trigger } from '../../batch/request.js';
import { LARGEST_BATCH } from '../../store/format.js';
import type { LocalCampaign } from './campaigns.js';
import type { LocalRequest } from './transport.js';

/** A request that waits for a drain. Times are on the recording's clock. */
export interface Queued {
  readonly request: LocalRequest;
  readonly rank: number;
  readonly expiresAtMs: number;
  /** 0 if the test sent it, 1 if the handler of such a request did, and so on. */
  readonly depth: number;
  readyAtMs: number;
  /** The same, except that a retry keeps the time of its first attempt. */
  ageFromMs: number;
  /** The number of the call that sent it. The clock stands still between calls, so this tells which is older. */
  sentIn: number;
  /** Orders the requests that are ready at the same time. */
  serial: number;
  /** Set once it has been flushed by hand: with its whole task, or with its buffer alone. */
  flushedWith: 'task' | 'buffer' | undefined;
  /** The list that it is in. */
  line?: Line;
}

/** Requests in order of readiness. */
export class Line {
  readonly items: Queued[] = [];

  add(queued: Queued): void {
    this.items.splice(this.#placeOf(queued.readyAtMs, queued.serial), 0, queued);
    queued.line = this;
  }

  remove(queued: Queued): void {
    this.items.splice(this.items.indexOf(queued, this.#placeOf(queued.readyAtMs, queued.serial)), 1);
    queued.line = undefined;
  }

  /** Removes the first `count`, and gives them. */
  take(count: number): Queued[] {
    const taken = this.items.splice(0, count);
    for (const queued of taken) queued.line = undefined;
    return taken;
  }

  countReadyBy(nowMs: number): number {
    return this.#placeOf(nowMs, Infinity);
  }

  #placeOf(readyAtMs: number, serial: number): number {
    let [low, high] = [0, this.items.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      const other = this.items[middle] as Queued;
      if (other.readyAtMs < readyAtMs || (other.readyAtMs === readyAtMs && other.serial < serial)) low = middle + 1;
      else high = middle;
    }
    return low;
  }
}

/** A buffer's requests of one priority and one campaign. */
class Lane extends Line {
  constructor(
    readonly rank: number,
    readonly campaign: LocalCampaign | undefined,
  ) {
    super();
  }
}

/** When a buffer is to be flushed if nothing more arrives, and why. */
interface Due {
  readonly atMs: number;
  readonly trigger: Trigger;
}

const NEVER: Due = { atMs: Infinity, trigger: 'interval' };

/** Where a key stands in a round, lowest first: the reason that it is due, and then two numbers within that reason. */
type Place = [reason: number, first: number, second: number];

/** The ready requests that may share a batch: those of a task, or of one of its keys. */
export class LocalBuffer {
  /** How many of its batches are running. */
  running = 0;
  /** The lane of normal priority and no campaign. It has the first turn, and keeps its place while it is empty. */
  readonly #plain = new Lane(NORMAL, undefined);
  /** In the order of their turns. */
  #lanes = [this.#plain];
  #arrivedAtMs = 0;
  #arrivedIn = 0;
  #flushNumber = 0;

  constructor(readonly key: string | undefined) {}

  get isIdle(): boolean {
    return this.running === 0 && !this.#lanes.some(hasAny);
  }

  /** The priority of its most urgent request that is not paused. */
  get rank(): number {
    return this.#openLanes()[0]?.rank ?? Infinity;
  }

  hasRank(rank: number): boolean {
    return this.#lanes.some((lane) => lane.rank === rank && hasAny(lane));
  }

  hasCampaign(campaign: LocalCampaign): boolean {
    return this.#lanes.some((lane) => lane.campaign === campaign && hasAny(lane));
  }

  add(queued: Queued, nowMs: number): void {
    const { rank, request } = queued;
    this.#lanes = this.#lanes.filter((lane) => lane === this.#plain || hasAny(lane));
    let lane = this.#lanes.find((lane) => lane.rank === rank && lane.campaign === request.campaign);
    if (!lane) {
      lane = new Lane(rank, request.campaign);
      this.#lanes.push(lane);
    }
    lane.add(queued);
    this.#arrivedAtMs = nowMs;
    this.#arrivedIn = Math.max(this.#arrivedIn, queued.sentIn);
  }

  sendToBack(campaign: LocalCampaign): void {
    for (const lane of this.#lanes.filter((lane) => lane.campaign === campaign)) this.#endTurn(lane);
  }

  flushWithTask(): void {
    for (const queued of requestsOf(this.#lanes)) queued.flushedWith = 'task';
  }

  /** @param number Rises with each flush of the task. */
  flushAlone(number: number): void {
    this.#flushNumber = number;
    for (const queued of requestsOf(this.#lanes)) queued.flushedWith ??= 'buffer';
  }

  due({ flushEvery, flushBytes, flushIntervalMs, flushQuietMs = Infinity, exclusive }: Definition): Due {
    const lanes = this.#openLanes();
    if (lanes.length === 0 || (exclusive && this.running > 0)) return NEVER;
    const count = countOf(lanes);
    if (count >= flushEvery) return { atMs: -Infinity, trigger: 'count' };
    let [bytes, ageFromMs, isFlushed] = [0, Infinity, false];
    for (const queued of requestsOf(lanes)) {
      bytes += sizeOf(queued);
      if (bytes >= flushBytes || count >= LARGEST_BATCH) return { atMs: -Infinity, trigger: 'bytes' };
      ageFromMs = Math.min(ageFromMs, queued.ageFromMs);
      isFlushed ||= queued.flushedWith !== undefined;
    }
    if (isFlushed) return { atMs: -Infinity, trigger: 'manual' };
    const [quietAtMs, agedAtMs] = [this.#arrivedAtMs + flushQuietMs, ageFromMs + flushIntervalMs];
    return quietAtMs < agedAtMs ? { atMs: quietAtMs, trigger: 'quiet' } : { atMs: agedAtMs, trigger: 'interval' };
  }

  /**
   * For a key that is due. A round starts with the keys that are due for their age, oldest first. Then come those that
   * are full by count and by size, smallest first; those that were flushed alone; and those that have gone quiet.
   */
  placeInRound(task: Definition, nowMs: number): Place {
    const lanes = this.#openLanes();
    // Reading a whole backlog for each round would be slow, and the oldest request is at or near the front of a lane.
    const front = lanes.flatMap(({ items }) => items.slice(0, task.flushEvery));
    const oldest = front.reduce((a, b) => ((b.ageFromMs - a.ageFromMs || b.sentIn - a.sentIn) < 0 ? b : a));
    const isAged = oldest.ageFromMs + task.flushIntervalMs <= nowMs || oldest.flushedWith === 'task';
    if (isAged || task.flushEvery === 1) return [0, oldest.ageFromMs, oldest.sentIn];
    const { trigger } = this.due(task);
    if (trigger === 'count') return [1, countOf(lanes), 0];
    if (trigger === 'bytes') return [2, front.reduce((bytes, queued) => bytes + sizeOf(queued), 0), 0];
    return trigger === 'manual' ? [3, this.#flushNumber, 0] : [4, this.#arrivedAtMs, this.#arrivedIn];
  }

  /** Fills a batch from the highest priority first. A lane gives all that fits, and goes to the back of its priority. */
  take({ flushEvery, flushBytes }: Definition): Queued[] {
    const most = Math.min(flushEvery, LARGEST_BATCH);
    const parts: Queued[][] = [];
    let [count, bytes] = [0, 0];
    for (const lane of this.#openLanes()) {
      const before = count;
      for (const queued of lane.items) {
        bytes += sizeOf(queued);
        if (count === most || (bytes > flushBytes && count > 0)) break;
        count++;
      }
      if (count === before) break;
      parts.push(lane.take(count - before));
      this.#endTurn(lane);
      if (hasAny(lane)) break;
    }
    return parts.flat();
  }

  /** Removes every request, those of paused campaigns included, and gives them lane by lane. */
  takeAll(): Queued[] {
    return this.#lanes.flatMap((lane) => lane.take(Infinity));
  }

  #endTurn(lane: Lane): void {
    this.#lanes = [...this.#lanes.filter((other) => other !== lane), lane];
  }

  /** The lanes that can give requests, the next first. */
  #openLanes(): Lane[] {
    return this.#lanes.filter((lane) => hasAny(lane) && !lane.campaign?.paused).sort((a, b) => a.rank - b.rank);
  }
}

function hasAny({ items }: Lane): boolean {
  return items.length > 0;
}

function countOf(lanes: readonly Lane[]): number {
  return lanes.reduce((sum, { items }) => sum + items.length, 0);
}

function requestsOf(lanes: readonly Lane[]): Queued[] {
  return lanes.flatMap(({ items }) => items);
}

/** In a batch, a request also takes a newline. */
function sizeOf({ request }: Queued): number {
  return Buffer.byteLength(request.envelope.line) + 1;
}
