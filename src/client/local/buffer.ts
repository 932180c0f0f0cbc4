// The flush rule in memory, for an app that records. It follows store/lua/select.lua and store/lua/buffers.lua.
import type { Definition } from '../../batch/definition.js';
import type { Trigger } from '../../batch/request.js';
import { LARGEST_BATCH } from '../../store/format.js';
import type { LocalCampaign } from './campaigns.js';
import type { LocalRequest } from './transport.js';

/** A request that waits for a drain. Times are on the recording's clock. */
export interface Queued {
  readonly request: LocalRequest;
  readonly rank: number;
  readonly expiresAtMs: number;
  /** How many batches in a row led to it, each sending a request of the next. */
  readonly depth: number;
  readyAtMs: number;
  /** Earlier than that for a retry, which keeps its age. */
  ageFromMs: number;
  /** Orders the requests that are ready at the same time. */
  serial: number;
  isFlushed: boolean;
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
export interface Due {
  readonly atMs: number;
  readonly trigger: Trigger;
}

const NEVER: Due = { atMs: Infinity, trigger: 'interval' };

/** The ready requests that may share a batch: those of a task, or of one of its keys. */
export class LocalBuffer {
  /** How many of its batches are running. */
  running = 0;
  /** In the order of their turns. */
  #lanes: Lane[] = [];
  #arrivedAtMs = 0;

  constructor(
    private readonly task: Definition,
    readonly key: string | undefined,
  ) {}

  get isIdle(): boolean {
    return this.running === 0 && this.#lanes.every(({ items }) => items.length === 0);
  }

  /** The priority of its most urgent request. */
  get rank(): number {
    return this.#openLanes()[0]?.rank ?? Infinity;
  }

  /** Every request, those of paused campaigns included. */
  get requests(): Queued[] {
    return this.#lanes.flatMap(({ items }) => items);
  }

  add(queued: Queued, nowMs: number): void {
    const { rank, request } = queued;
    let lane = this.#lanes.find((lane) => lane.rank === rank && lane.campaign === request.campaign);
    if (!lane) {
      lane = new Lane(rank, request.campaign);
      this.#lanes.push(lane);
    }
    lane.add(queued);
    this.#arrivedAtMs = nowMs;
  }

  due(): Due {
    const { flushEvery, flushBytes, flushIntervalMs, flushQuietMs = Infinity, exclusive } = this.task;
    const lanes = this.#openLanes();
    if (lanes.length === 0 || (exclusive && this.running > 0)) return NEVER;
    const count = lanes.reduce((sum, { items }) => sum + items.length, 0);
    if (count >= flushEvery) return { atMs: -Infinity, trigger: 'count' };
    let [bytes, ageFromMs, isFlushed] = [0, Infinity, false];
    for (const queued of lanes.flatMap(({ items }) => items)) {
      bytes += sizeOf(queued);
      if (bytes >= flushBytes || count >= LARGEST_BATCH) return { atMs: -Infinity, trigger: 'bytes' };
      ageFromMs = Math.min(ageFromMs, queued.ageFromMs);
      isFlushed ||= queued.isFlushed;
    }
    if (isFlushed) return { atMs: -Infinity, trigger: 'manual' };
    const [quietAtMs, agedAtMs] = [this.#arrivedAtMs + flushQuietMs, ageFromMs + flushIntervalMs];
    return quietAtMs < agedAtMs ? { atMs: quietAtMs, trigger: 'quiet' } : { atMs: agedAtMs, trigger: 'interval' };
  }

  /** Fills a batch from the highest priority first. A lane gives all that fits, and goes to the back of its priority. */
  take(): Queued[] {
    const most = Math.min(this.task.flushEvery, LARGEST_BATCH);
    const parts: Queued[][] = [];
    let [count, bytes] = [0, 0];
    for (const lane of this.#openLanes()) {
      const before = count;
      for (const queued of lane.items) {
        bytes += sizeOf(queued);
        if (count === most || (bytes > this.task.flushBytes && count > 0)) break;
        count++;
      }
      if (count === before) break;
      parts.push(lane.take(count - before));
      this.#lanes = [...this.#lanes.filter((other) => other !== lane), lane].filter(({ items }) => items.length > 0);
      if (lane.items.length > 0) break;
    }
    return parts.flat();
  }

  /** The lanes that can give requests, the next first. */
  #openLanes(): Lane[] {
    const open = this.#lanes.filter(({ items, campaign }) => items.length > 0 && !campaign?.paused);
    return open.sort((a, b) => a.rank - b.rank);
  }
}

/** In a batch, a request also takes a newline. */
function sizeOf({ request }: Queued): number {
  return Buffer.byteLength(request.envelope.line) + 1;
}
