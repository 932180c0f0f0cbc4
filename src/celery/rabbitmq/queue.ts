import { randomBytes } from 'node:crypto';
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { ConsumeMessage } from 'amqplib';
import { retireSeen } from '../scripts.js';
import type { Chunk, Receipt, Source, SourceContext } from '../transport.js';
import { Consumer } from './consumer.js';
import { Delivery } from './delivery.js';
import { fromBroker, isMissing, type Link } from './link.js';
import { Prefetch, ROOM_CHECK_MS } from './prefetch.js';

const CHUNK_COUNT = 500;
const CHUNK_BYTES = 1_000_000;
const DEADLINE_MS = 10_000;
// RabbitMQ does not confirm an acknowledgement. If the channel is still open this much later, the acknowledgement is
// taken to be on RabbitMQ's disk, and the chunk's fingerprints are no longer needed.
const SETTLED_MS = 30_000;
// A worker that stops cannot wait for that, so it has its last fingerprints kept for longer.
const SETTLED_AFTER_STOP_MS = 3_600_000;
const RETIRE_EVERY_MS = 1_000;
const RETIRE_COUNT = 10;
const MISSING_QUEUE_MS = 1_000;

/** A chunk that was acknowledged, and whose fingerprints are yet to be retired. */
interface Acked {
  readonly id: string;
  readonly tasks: readonly string[];
  readonly atMs: number;
}

/** The state that belongs to one channel, and ends with it. */
interface Session {
  readonly consumer: Consumer;
  readonly acked: Acked[];
  /** The chunk that was read and not yet acknowledged. Its messages are the first in the inbox. */
  inHand?: Omit<Chunk, 'deadlineMs'> | undefined;
  /** DEADLINE_MS after the channel was last known to be open. Until that moment no other worker had its messages. */
  deadlineMs: number;
}

/**
 * One of Celery's queues on RabbitMQ. Sheaf never declares it, since a declaration that differs from Celery's would
 * make every caller fail.
 */
export class RabbitQueue implements Source {
  readonly canHold = false;
  #session: Session | undefined;
  readonly #prefetch: Prefetch;
  #hasWarned = false;

  constructor(
    private readonly link: Link,
    private readonly name: string,
    private readonly context: SourceContext,
  ) {
    this.#prefetch = new Prefetch(context);
  }

  get waitsForRoom(): boolean {
    return this.#prefetch.room === 0;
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
      // This lets messages that are already in the socket join the chunk.
      await nextTurn();
      if (session.consumer.inbox.length > 0) return await this.#takeChunk(session);
      if (this.waitsForRoom) return ROOM_CHECK_MS;
      return session.acked.length > 0 ? RETIRE_EVERY_MS : Infinity;
    } catch (error) {
      return isMissing(error) ? this.#awaitQueue() : fromBroker(error);
    }
  }

  async renew(): Promise<number | undefined> {
    const session = this.#session as Session;
    return this.#renewDeadline(session).catch(() => undefined);
  }

  async mustMoveOn(): Promise<boolean> {
    return true;
  }

  async ack({ id, messages }: Chunk, { tasks, rooms }: Receipt): Promise<void> {
    const session = this.#session as Session;
    const { consumer } = session;
    if (!consumer.isOpen) return;
    this.#prefetch.note(consumer.inbox.slice(0, messages.length), rooms);
    try {
      // RabbitMQ answers an acknowledgement with more messages, so the flow must stop first if they might not fit.
      if (consumer.prefetch > this.#prefetch.room) await consumer.pause();
      if (!consumer.isOpen) return;
      consumer.ack(messages.length);
      session.inHand = undefined;
      session.acked.push({ id, tasks, atMs: performance.now() });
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
    // This fails while Sheaf's Redis is away, when any messages that were read could not be stored.
    await this.context.broker.taskNames();
    this.#session = { consumer: await Consumer.open(this.link, this.context.wake), acked: [], deadlineMs: 0 };
    return this.#session;
  }

  /** Starts or stops the flow of messages, or changes its prefetch. */
  async #regulate(consumer: Consumer, isStopping: boolean): Promise<void> {
    if (isStopping) return consumer.pause();
    await this.#prefetch.checkRooms();
    if (this.#prefetch.allows(consumer.prefetch)) return;
    await consumer.pause();
    // The messages in the inbox use up room too, so the next consumer starts only once they are stored.
    if (consumer.inbox.length === 0 && !this.waitsForRoom) await consumer.start(this.name, this.#prefetch.wanted);
  }

  async #takeChunk(session: Session): Promise<Chunk> {
    session.inHand ??= { id: randomBytes(9).toString('base64url'), messages: firstOf(session.consumer.inbox) };
    const isFresh = session.deadlineMs > this.context.clock.after(DEADLINE_MS / 2);
    return { ...session.inHand, deadlineMs: isFresh ? session.deadlineMs : await this.#renewDeadline(session) };
  }

  async #renewDeadline(session: Session): Promise<number> {
    const deadlineMs = this.context.clock.after(DEADLINE_MS);
    await session.consumer.ping();
    session.deadlineMs = deadlineMs;
    return deadlineMs;
  }

  /** Retires the chunks that were acknowledged SETTLED_MS ago, if the channel is still open. */
  async #retireSettled(session: Session): Promise<void> {
    const { acked } = session;
    const settledBy = performance.now() - SETTLED_MS;
    if (!(acked[0] && acked[0].atMs < settledBy - RETIRE_EVERY_MS)) return;
    const count = acked.findLastIndex(({ atMs }) => atMs <= settledBy) + 1;
    await this.#renewDeadline(session);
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
