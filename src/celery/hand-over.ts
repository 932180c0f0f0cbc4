import { setTimeout as sleep } from 'node:timers/promises';
import { aboutTask, RedisFullError, SheafError } from '../batch/errors.js';
import type { Broker } from '../store/broker.js';
import type { Values } from '../store/contract.js';
import { toRuns } from '../store/runs.js';
import { readSnapshot } from '../store/snapshot.js';
import { type Arrival, type TaskPolicy, toArrival } from './arrival.js';
import { readMessage } from './message.js';
import type { CeleryQueue, Chunk } from './queue.js';
import { deliver, deliverWhenFull } from './scripts.js';

// Celery's lists and Sheaf's tasks may be on different servers, so no one step can move a message. Instead:
//
// 1. A *chunk* of messages is moved aside on Celery's broker. It stays there, for any worker to find, until step 3.
// 2. Each task is delivered its portion. In the same step its *mark* for the chunk counts what it has, so a second
//    delivery adds nothing. Marks do not expire, however long all workers are down.
// 3. The chunk is dropped, and noted as spent.
// 4. Its marks are retired, and then the note is dropped.
//
// A worker that froze with the chunk in hand could still deliver it after step 4. So a delivery needs a *permit*, a
// time after which Redis refuses it. Permits are recorded with the chunk, and the marks expire after the last of them.

/** The task whose dead letters hold the messages that name none. */
const UNREADABLE = 'celery.unreadable';

// A small compressed message can be a large request, so a chunk is decoded and delivered in parts, which bounds
// both the memory that it takes and how long it blocks the event loop.
const PART_LENGTH = 4_000_000;
const PART_MS = 100;
const WAIT_FOR_ROOM_MS = 100;

type Delivery = Values<typeof deliver.args>;

/** What a hand-over needs from its worker. */
export interface HandOverContext {
  readonly broker: Broker;
  readonly queue: CeleryQueue;
  readonly permits: Permits;
  readonly hasBackend: boolean;
  /** The task of this name, if the app defines or declares it. */
  defined(name: string): TaskPolicy | undefined;
  /** Called for a task that may have been given outcomes to relay. */
  onRejected(name: string): void;
  isStopping(): boolean;
  /** Told after each round of deliveries whether `maxWaiting` kept all that is left out. */
  onRound(wasFull: boolean): void;
}

/** One task's messages in a chunk. They depend on the messages alone, so every worker counts them alike. */
interface Portion {
  readonly name: string;
  readonly policy: TaskPolicy | undefined;
  /** How many come before `pending`. */
  from: number;
  pending: Arrival[];
}

/** Delivers one chunk to its tasks. */
export class HandOver {
  readonly #portions = new Map<string, Portion>();

  constructor(
    private readonly context: HandOverContext,
    private readonly chunk: Chunk,
    private permitMs: number,
  ) {}

  /** Gives the tasks that the chunk went to, or nothing if it was left to another worker. */
  async run(): Promise<string[] | undefined> {
    const { id, messages } = this.chunk;
    let part = openPart();
    for (const [index, bytes] of messages.entries()) {
      if (part.length > PART_LENGTH || performance.now() > part.endsAtMs) {
        if (!(await this.#deliverPending()) || !(await this.#renew())) return undefined;
        part = openPart();
      }
      const message = readMessage(bytes);
      const name = message.task ?? UNREADABLE;
      const portion = this.#portions.get(name) ?? (await this.#openPortion(name));
      const arrival = toArrival({ bytes, message, spareId: `${id}-${index}` }, portion.policy, this.context.hasBackend);
      portion.pending.push(arrival);
      part.length += arrival.line.length;
    }
    return (await this.#deliverPending()) ? [...this.#portions.keys()] : undefined;
  }

  async #openPortion(name: string): Promise<Portion> {
    const { broker, defined } = this.context;
    // During a deploy, another worker may serve a task that this one has not heard of.
    const policy = defined(name) ?? (await readSnapshot(broker.store(name))).rule;
    const portion = { name, policy, from: 0, pending: [] };
    this.#portions.set(name, portion);
    return portion;
  }

  async #deliverPending(): Promise<boolean> {
    for (;;) {
      const portions = [...this.#portions.values()].filter((portion) => portion.pending.length > 0);
      const countPending = (): number => portions.reduce((sum, { pending }) => sum + pending.length, 0);
      const before = countPending();
      const wantsRoom = await Promise.all(portions.map((portion) => this.#deliverPortion(portion)));
      this.context.onRound(wantsRoom.includes(true) && countPending() === before);
      if (countPending() === 0) return true;
      if (wantsRoom.includes(true)) await sleep(WAIT_FOR_ROOM_MS);
      if (!(await this.#renew())) return false;
    }
  }

  /** Gives true if `maxWaiting` may have kept some of it out. */
  async #deliverPortion(portion: Portion): Promise<boolean> {
    const { broker, permits, onRejected } = this.context;
    const { name, policy, from, pending: arrivals } = portion;
    const maxWaiting = policy?.maxWaiting;
    const [{ count, nowMs }] = await Promise.all([
      this.#send(name, { chunk: this.chunk.id, permitMs: this.permitMs, from, maxWaiting, runs: packRuns(arrivals) }),
      // No worker may ever have served it, and its requests and dead letters must still be found.
      broker.listTask(name),
    ]);
    permits.noteClock(nowMs);
    if (nowMs > this.permitMs) return false;
    if (count < from) {
      throw new SheafError(`${aboutTask(name)}: Redis lost some Celery messages that it had, so they are sent again.`);
    }
    portion.pending = arrivals.slice(count - from);
    portion.from += arrivals.length - portion.pending.length;
    if (arrivals.some((arrival) => arrival.rejection)) onRejected(name);
    return maxWaiting !== undefined && portion.pending.length > 0;
  }

  async #send(name: string, delivery: Delivery): Promise<Values<typeof deliver.reply>> {
    const { broker, queue } = this.context;
    try {
      return await broker.store(name).run(deliver, delivery, { replicated: true });
    } catch (error) {
      // If both are full they are as a rule one server, which only moving on can free: a request is far smaller than
      // its message. Otherwise the messages wait where they are.
      if (!(error instanceof RedisFullError && (await queue.isServerFull()))) throw error;
      return broker.store(name).run(deliverWhenFull, delivery, { replicated: true });
    }
  }

  async #renew(): Promise<boolean> {
    const { queue, permits, isStopping } = this.context;
    if (isStopping()) return false;
    this.permitMs = permits.next();
    return queue.renew(this.chunk.id, this.permitMs);
  }
}

function openPart(): { length: number; endsAtMs: number } {
  return { length: 0, endsAtMs: performance.now() + PART_MS };
}

/** Packs requests into runs. A rejected message is a run by itself. */
function packRuns(arrivals: readonly Arrival[]): Delivery['runs'] {
  const runs: Delivery['runs'][number][] = [];
  let from = 0;
  for (const [at, { line, rejection, callers = [] }] of arrivals.entries()) {
    if (!rejection) continue;
    const error = { json: JSON.stringify(rejection.error), group: rejection.label };
    runs.push(...toRuns(arrivals.slice(from, at)), { count: 1, lines: line, rejection: { error, callers } });
    from = at + 1;
  }
  return [...runs, ...toRuns(arrivals.slice(from))];
}

/** Gives the times until which a worker may deliver a chunk. They are on the clock of Sheaf's tasks. */
export class Permits {
  #offsetMs = 0;

  constructor(private readonly lengthMs: number) {}

  next(): number {
    return Date.now() + this.#offsetMs + this.lengthMs;
  }

  /** Follows Redis's clock. Any permit is safe, but one that has already run out gets nothing delivered. */
  noteClock(redisNowMs: number): void {
    this.#offsetMs = redisNowMs - Date.now();
  }
}
