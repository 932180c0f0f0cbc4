import { randomBytes } from 'node:crypto';
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { ConsumeMessage } from 'amqplib';
import { RedisFullError } from '../../batch/errors.js';
import { findRoom, retireSeen } from '../scripts.js';
import type { Chunk, Receipt, Source, SourceContext } from '../transport.js';
import { Consumer } from './consumer.js';
import { Delivery } from './delivery.js';
import { fromBroker, isMissing, type Link } from './link.js';

const [CHUNK_COUNT, CHUNK_BYTES] = [500, 1_000_000];
// RabbitMQ limits only the count of what it sends ahead, so the prefetch starts low and follows the size of messages.
const [FIRST_PREFETCH, MOST_PREFETCH, PREFETCH_BYTES] = [16, 2_000, 32_000_000];
const PERMIT_MS = 10_000;
// RabbitMQ confirms no acknowledgement. One is taken to be on its disk once the channel has outlived it by this long.
const SETTLED_MS = 30_000;
// A worker that stops cannot wait to see that.
const SETTLED_AFTER_STOP_MS = 3_600_000;
const [RETIRE_EVERY_MS, RETIRE_COUNT] = [1_000, 10];
const [MISSING_QUEUE_MS, ROOM_MS] = [1_000, 100];

/** A chunk that was acknowledged, and whose fingerprints are yet to be retired. */
interface Acked {
  readonly id: string;
  readonly tasks: readonly string[];
  readonly atMs: number;
}

/** What is true only while one channel is open. */
interface Session {
  readonly consumer: Consumer;
  readonly acked: Acked[];
  /** The chunk that was read and not yet acknowledged. Its messages are the first in the inbox. */
  inHand?: Omit<Chunk, 'permitMs'> | undefined;
  /** The channel was seen to be open when this permit began, so no other worker had its messages before then. */
  permitMs: number;
}

/**
 * One of Celery's queues on RabbitMQ. Sheaf never declares it, since a declaration that differs from Celery's would
 * make every caller fail. Nor does it hold or return a message for lack of room, which would count as a redelivery. It
 * admits what it has, and asks for no more until there is room.
 */
export class RabbitQueue implements Source {
  readonly canHold = false;
  #session: Session | undefined;
  /** The tasks that have no room, each with its `maxWaiting`. */
  readonly #full = new Map<string, number | undefined>();
  /** About the size of the largest message of late, or 0 before the first. */
  #largestBytes = 0;
  #hasWarned = false;

  constructor(
    private readonly link: Link,
    private readonly name: string,
    private readonly context: SourceContext,
  ) {}

  get waitsForRoom(): boolean {
    return this.#full.size > 0;
  }

  get expectsMore(): boolean {
    return this.#session?.consumer.isFlowing ?? false;
  }

  async read(isStopping: boolean): Promise<Chunk | number> {
    if (isStopping && !this.#session?.consumer.isOpen) return Infinity;
    try {
      const session = this.#session?.consumer.isOpen ? this.#session : await this.#open();
      await this.#regulate(session.consumer, isStopping);
      await this.#retireSettled(session);
      // What else the socket has brought joins the chunk.
      await nextTurn();
      if (session.consumer.inbox.length > 0) return await this.#takeChunk(session);
      if (this.waitsForRoom) return ROOM_MS;
      return session.acked.length > 0 ? RETIRE_EVERY_MS : Infinity;
    } catch (error) {
      return isMissing(error) ? this.#awaitQueue() : fromBroker(error);
    }
  }

  async renew(): Promise<number | undefined> {
    const session = this.#session as Session;
    return this.#renewPermit(session).catch(() => undefined);
  }

  async mustMoveOn(): Promise<boolean> {
    return true;
  }

  async ack({ id, messages }: Chunk, { tasks, full }: Receipt): Promise<void> {
    const session = this.#session as Session;
    const { consumer } = session;
    for (const [task, maxWaiting] of full) this.#full.set(task, maxWaiting);
    try {
      // An acknowledgement would make RabbitMQ send more.
      if (this.waitsForRoom) await consumer.pause();
      if (!consumer.isOpen) return;
      const done = consumer.ack(messages.length);
      session.inHand = undefined;
      session.acked.push({ id, tasks, atMs: performance.now() });
      this.#largestBytes = Math.max(this.#largestBytes * 0.9, 1, ...done.map(({ content }) => content.length));
    } catch (error) {
      fromBroker(error);
    }
  }

  async close(): Promise<void> {
    if (!this.#session?.consumer.isOpen) return;
    const { consumer, acked } = this.#session;
    try {
      await consumer.channel.close();
      await this.#retire(acked, SETTLED_AFTER_STOP_MS);
    } catch {
      // The fingerprints are then kept for longer.
    }
  }

  async #open(): Promise<Session> {
    // While Sheaf's Redis is away, new messages could only be held until RabbitMQ takes them back.
    await this.context.broker.taskNames();
    this.#session = { consumer: await Consumer.open(this.link, this.context.wake), acked: [], permitMs: 0 };
    return this.#session;
  }

  /** Starts or stops the flow of messages, and sets its prefetch. */
  async #regulate(consumer: Consumer, isStopping: boolean): Promise<void> {
    if (this.waitsForRoom && consumer.inbox.length === 0 && !isStopping) await this.#findRoom();
    if (this.waitsForRoom || isStopping) return consumer.pause();
    const fitting = this.#largestBytes === 0 ? FIRST_PREFETCH : Math.ceil(PREFETCH_BYTES / this.#largestBytes);
    const wanted = Math.min(fitting, MOST_PREFETCH, this.context.leastMaxWaiting());
    const isFarOff = wanted >= 2 * consumer.prefetch || wanted <= consumer.prefetch / 4;
    if (isFarOff) await consumer.start(this.name, wanted);
  }

  async #findRoom(): Promise<void> {
    for (const [task, maxWaiting] of this.#full) {
      try {
        if ((await this.context.broker.store(task).run(findRoom, { maxWaiting })).hasRoom) this.#full.delete(task);
      } catch (error) {
        if (!(error instanceof RedisFullError)) throw error;
      }
    }
  }

  async #takeChunk(session: Session): Promise<Chunk> {
    session.inHand ??= { id: randomBytes(9).toString('base64url'), messages: firstOf(session.consumer.inbox) };
    const isFresh = session.permitMs > this.context.permits.next(PERMIT_MS / 2);
    return { ...session.inHand, permitMs: isFresh ? session.permitMs : await this.#renewPermit(session) };
  }

  async #renewPermit(session: Session): Promise<number> {
    const permitMs = this.context.permits.next(PERMIT_MS);
    await session.consumer.ping();
    session.permitMs = permitMs;
    return permitMs;
  }

  async #retireSettled(session: Session): Promise<void> {
    const { acked } = session;
    const settledBy = performance.now() - SETTLED_MS;
    if (!(acked[0] && acked[0].atMs < settledBy - RETIRE_EVERY_MS)) return;
    const count = acked.findLastIndex(({ atMs }) => atMs <= settledBy) + 1;
    await this.#renewPermit(session);
    await this.#retire(acked.slice(0, count), 0);
    acked.splice(0, count);
  }

  async #retire(acked: readonly Acked[], inMs: number): Promise<void> {
    const calls: Promise<unknown>[] = [];
    for (const task of new Set(acked.flatMap(({ tasks }) => tasks))) {
      const ids = acked.filter(({ tasks }) => tasks.includes(task)).map(({ id }) => id);
      for (let from = 0; from < ids.length; from += RETIRE_COUNT) {
        const chunks = ids.slice(from, from + RETIRE_COUNT);
        calls.push(this.context.broker.store(task).run(retireSeen, { inMs, chunks }));
      }
    }
    await Promise.all(calls);
  }

  #awaitQueue(): number {
    if (!this.#hasWarned) {
      const name = JSON.stringify(this.name);
      this.context.broker.settings.logger.warn(
        `Celery's broker has no queue ${name} yet. Celery makes it at the first call.`,
      );
    }
    this.#hasWarned = true;
    return MISSING_QUEUE_MS;
  }
}

function firstOf(inbox: readonly ConsumeMessage[]): Delivery[] {
  const chunk: Delivery[] = [];
  let bytes = 0;
  for (const message of inbox) {
    bytes += message.content.length;
    if (chunk.push(new Delivery(message)) === CHUNK_COUNT || bytes >= CHUNK_BYTES) break;
  }
  return chunk;
}
