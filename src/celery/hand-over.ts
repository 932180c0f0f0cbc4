import { setTimeout as sleep } from 'node:timers/promises';
import { aboutTask, RedisFullError, SheafError } from '../batch/errors.js';
import type { Broker } from '../store/broker.js';
import type { Values } from '../store/contract.js';
import { toRuns } from '../store/runs.js';
import { readSnapshot } from '../store/snapshot.js';
import { type Arrival, type Rules, type TaskPolicy, toArrival } from './arrival.js';
import { readMessage } from './message.js';
import { deliver, deliverWhenFull } from './scripts.js';
import type { Chunk, Receipt, Source } from './transport.js';

// Celery's queues and Sheaf's tasks are as a rule on different servers, so no one step can move a message. Instead:
//
// 1. A source reads a *chunk* of messages. Celery's broker keeps them until step 3.
// 2. Each task is delivered its portion. In the same step its *mark* for the chunk counts what it has, so a second
//    delivery adds nothing. RabbitMQ may redeliver a message in another chunk, so there the task also notes each
//    message's fingerprint.
// 3. The source acknowledges the chunk.
// 4. Once the chunk cannot come again, the source retires its marks and fingerprints.
//
// A worker that froze with the chunk in hand could still deliver it after step 4. So a delivery needs a *permit*, a
// time after which Redis refuses it, and a source retires nothing before the last permit has run out.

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
  readonly rules: Rules;
  readonly permits: Permits;
  /** The task of this name, if the app defines or declares it. */
  defined(name: string): TaskPolicy | undefined;
  /** Called for a task that may have been given outcomes to relay. */
  onRejected(name: string): void;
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
  /** In the last round of deliveries, `maxWaiting` kept out all that is left. */
  waitsForRoom = false;
  readonly #portions = new Map<string, Portion>();
  readonly #full = new Map<string, number | undefined>();
  #permitMs: number;

  constructor(
    private readonly context: HandOverContext,
    private readonly source: Source,
    private readonly chunk: Chunk,
  ) {
    this.#permitMs = chunk.permitMs;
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
    return (await this.#deliverPending()) ? { tasks: [...this.#portions.keys()], full: this.#full } : undefined;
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
      this.waitsForRoom = wantsRoom.includes(true) && countPending() === before;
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
    const delivery = {
      chunk: this.chunk.id,
      permitMs: this.#permitMs,
      from,
      maxWaiting,
      overfills: !this.source.canHold,
      resultMs: broker.settings.resultExpiresMs,
      runs: packRuns(arrivals),
    };
    const [{ count, nowMs, isFull }] = await Promise.all([
      this.#send(name, delivery),
      // No worker may ever have served it, and its requests and dead letters must still be found.
      broker.listTask(name),
    ]);
    permits.noteClock(nowMs);
    if (nowMs > this.#permitMs) return false;
    if (isFull) this.#full.set(name, maxWaiting);
    if (count < from) {
      throw new SheafError(`${aboutTask(name)}: Redis lost some Celery messages that it had, so they are sent again.`);
    }
    portion.pending = arrivals.slice(count - from);
    portion.from += arrivals.length - portion.pending.length;
    if (arrivals.some((arrival) => arrival.rejection)) onRejected(name);
    return maxWaiting !== undefined && portion.pending.length > 0;
  }

  async #send(name: string, delivery: Delivery): Promise<Values<typeof deliver.reply>> {
    const { broker } = this.context;
    try {
      return await broker.store(name).run(deliver, delivery, { replicated: true });
    } catch (error) {
      if (!(error instanceof RedisFullError && (await this.source.mustMoveOn()))) throw error;
      this.#full.set(name, delivery.maxWaiting);
      return broker.store(name).run(deliverWhenFull, delivery, { replicated: true });
    }
  }

  async #renew(): Promise<boolean> {
    const permitMs = await this.source.renew(this.chunk);
    this.#permitMs = permitMs ?? 0;
    return permitMs !== undefined;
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

/** Gives the times until which a worker may deliver a chunk. They are on the clock of Sheaf's tasks. */
export class Permits {
  #offsetMs = 0;

  /** A permit that lasts this long from now. */
  next(lengthMs: number): number {
    return Date.now() + this.#offsetMs + lengthMs;
  }

  /** Follows Redis's clock. Any permit is safe, but one that has already run out gets nothing delivered. */
  noteClock(redisNowMs: number): void {
    this.#offsetMs = redisNowMs - Date.now();
  }
}
