import { setTimeout as sleep } from 'node:timers/promises';
import { aboutTask, RedisFullError, SheafError } from '../batch/errors.js';
import type { Broker } from '../store/broker.js';
import type { Values } from '../store/contract.js';
import { toRuns } from '../store/runs.js';
import { readSnapshot } from '../store/snapshot.js';
import { type Arrival, type Rules, type TaskPolicy, toArrival } from './arrival.js';
import { readMessage } from './message.js';
import { deliver, deliverWhenFull } from './scripts.js';
import type { TaskClock } from './task-clock.js';
import type { Chunk, Receipt, Room, Source } from './transport.js';

// Celery's queues and Sheaf's tasks are usually on different servers, so a message cannot be moved atomically. Instead:
//
// 1. A source reads a *chunk* of messages. Celery's broker keeps them until step 3.
// 2. The worker delivers to each task its *portion* of the chunk. The same script sets the task's *mark* for the chunk,
//    which counts the messages that the task has, so a second delivery adds nothing. RabbitMQ may redeliver a message
//    in another chunk, so there the task also records each message's fingerprint.
// 3. The source acknowledges the chunk.
// 4. Once the chunk cannot come again, the source *retires* its marks and fingerprints, which has them deleted.
//
// A worker that froze during step 2 could wake up and deliver the chunk after step 4. So each delivery has a deadline,
// after which Redis refuses it, and marks and fingerprints are kept until every deadline has passed.

/** The task whose dead letters hold the messages that name none. */
const UNREADABLE = 'celery.unreadable';

// A small compressed message can be a large request, so a chunk is decoded and delivered in parts. That limits
// the memory that it takes, and how long it blocks the event loop.
const PART_LENGTH = 4_000_000;
const PART_MS = 100;
const WAIT_FOR_ROOM_MS = 100;

type Delivery = Values<typeof deliver.args>;

/** What a hand-over needs from its worker. */
export interface HandOverContext {
  readonly broker: Broker;
  readonly rules: Rules;
  readonly clock: TaskClock;
  /** The task of this name, if the app defines or declares it. */
  defined(name: string): TaskPolicy | undefined;
  /** Called after a task was given a rejected message, whose caller must now be told. */
  onRejected(name: string): void;
}

/** One task's messages in a chunk. Every worker divides a chunk in the same way, so they can share the task's mark. */
interface Portion {
  readonly name: string;
  readonly policy: TaskPolicy | undefined;
  /** How many of them the task has already. */
  from: number;
  pending: Arrival[];
  /** The fingerprints that Redis has asked about. Renewing the deadline is the check that it asks for. */
  readonly checked: string[];
}

/** Delivers one chunk to its tasks. */
export class HandOver {
  /** Whether the last round of deliveries got nothing in, because of `maxWaiting`. */
  waitsForRoom = false;
  readonly #portions = new Map<string, Portion>();
  readonly #rooms = new Map<string, Room>();
  #deadlineMs: number;

  constructor(
    private readonly context: HandOverContext,
    private readonly source: Source,
    private readonly chunk: Chunk,
  ) {
    this.#deadlineMs = chunk.deadlineMs;
  }

  /** Gives nothing if the chunk was left to another worker. */
  async run(): Promise<Receipt | undefined> {
    const { id, messages } = this.chunk;
    let part = openPart();
    for (const [index, received] of messages.entries()) {
      if (part.length > PART_LENGTH || performance.now() > part.endsAtMs) {
        if (!(await this.#deliverPending()) || !(await this.#renew())) return undefined;
        part = openPart();
      }
      const message = readMessage(received);
      const name = message.task ?? UNREADABLE;
      const portion = this.#portions.get(name) ?? (await this.#openPortion(name));
      const spareId = message.id ?? `${id}-${index}`;
      const arrival = toArrival({ received, message, spareId }, portion.policy, this.context.rules);
      portion.pending.push(arrival);
      part.length += arrival.line.length;
    }
    return (await this.#deliverPending()) ? { tasks: [...this.#portions.keys()], rooms: this.#rooms } : undefined;
  }

  async #openPortion(name: string): Promise<Portion> {
    const { broker, defined } = this.context;
    // During a deploy, another worker may serve a task that this one has not heard of.
    const policy = defined(name) ?? (await readSnapshot(broker.store(name))).rule;
    const portion = { name, policy, from: 0, pending: [], checked: [] };
    this.#portions.set(name, portion);
    return portion;
  }

  /** Gives false if the chunk was left to another worker. */
  async #deliverPending(): Promise<boolean> {
    for (;;) {
      const portions = [...this.#portions.values()].filter((portion) => portion.pending.length > 0);
      const countPending = (): number => portions.reduce((sum, { pending }) => sum + pending.length, 0);
      const before = countPending();
      const wantsRoom = await Promise.all(portions.map((portion) => this.#deliverPortion(portion)));
      this.waitsForRoom = wantsRoom.includes(true) && countPending() === before;
      if (countPending() === 0) return true;
      if (wantsRoom.includes(true)) await sleep(WAIT_FOR_ROOM_MS);
      if (!(await this.#renew())) return false;
    }
  }

  /** Gives true if `maxWaiting` kept some of it out. */
  async #deliverPortion(portion: Portion): Promise<boolean> {
    const { broker, clock, onRejected } = this.context;
    const { name, policy, from, pending: arrivals } = portion;
    const maxWaiting = policy?.maxWaiting;
    const delivery = {
      chunk: this.chunk.id,
      deadlineMs: this.#deadlineMs,
      from,
      maxWaiting,
      overfills: !this.source.canHold,
      resultMs: broker.settings.resultExpiresMs,
      checked: portion.checked.join(' '),
      runs: packRuns(arrivals),
    };
    const [{ count, nowMs, room, toCheck, isRedisFull }] = await Promise.all([
      this.#send(name, delivery),
      // Operators must be able to find its requests and dead letters, even if no worker has ever served it.
      broker.listTask(name),
    ]);
    clock.follow(nowMs);
    if (nowMs > this.#deadlineMs) return false;
    if (isRedisFull || room !== undefined) this.#rooms.set(name, { maxWaiting, left: isRedisFull ? 0 : (room ?? 0) });
    if (toCheck) portion.checked.push(toCheck);
    if (count < from) {
      throw new SheafError(`${aboutTask(name)}: Redis lost some Celery messages that it had, so they are sent again.`);
    }
    portion.pending = arrivals.slice(count - from);
    portion.from += arrivals.length - portion.pending.length;
    if (arrivals.some((arrival) => arrival.rejection)) onRejected(name);
    return room === 0 && portion.pending.length > 0;
  }

  async #send(name: string, delivery: Delivery): Promise<Values<typeof deliver.reply> & { isRedisFull?: true }> {
    const { broker } = this.context;
    try {
      return await broker.store(name).run(deliver, delivery, { replicated: true });
    } catch (error) {
      if (!(error instanceof RedisFullError && (await this.source.mustMoveOn()))) throw error;
      return { ...(await broker.store(name).run(deliverWhenFull, delivery, { replicated: true })), isRedisFull: true };
    }
  }

  async #renew(): Promise<boolean> {
    const deadlineMs = await this.source.renew(this.chunk);
    this.#deadlineMs = deadlineMs ?? 0;
    return deadlineMs !== undefined;
  }
}

function openPart(): { length: number; endsAtMs: number } {
  return { length: 0, endsAtMs: performance.now() + PART_MS };
}

/** Packs requests into runs. A rejected message is a run by itself. */
function packRuns(arrivals: readonly Arrival[]): Delivery['runs'] {
  const runs: Delivery['runs'][number][] = [];
  let from = 0;
  for (const [at, { line, rejection, caller }] of arrivals.entries()) {
    if (!rejection) continue;
    const error = { json: JSON.stringify(rejection.error), group: rejection.label };
    runs.push(...toRuns(arrivals.slice(from, at)), { count: 1, lines: line, rejection: { error, caller } });
    from = at + 1;
  }
  runs.push(...toRuns(arrivals.slice(from)));
  if (arrivals[0]?.fingerprint === undefined) return runs;
  const fingerprints = arrivals.map(({ fingerprint }) => fingerprint);
  return runs.map((run) => ({ ...run, fingerprints: fingerprints.splice(0, run.count).join(' ') }));
}
