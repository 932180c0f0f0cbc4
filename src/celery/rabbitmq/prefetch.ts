import type { ConsumeMessage } from 'amqplib';
import { RedisFullError } from '../../batch/errors.js';
import { findRoom } from '../scripts.js';
import type { Room, SourceContext } from '../transport.js';

/** How often a worker asks Redis how much room its tasks have. */
export const ROOM_CHECK_MS = 100;

// RabbitMQ limits only the count of what it sends ahead, so the prefetch starts low and follows the size of messages.
const FIRST_COUNT = 16;
const MOST_COUNT = 2_000;
const MOST_BYTES = 32_000_000;

/**
 * Decides how many messages RabbitMQ may send ahead. A worker must store all that it is sent: to return a message, or
 * to hold it past `consumer_timeout`, counts as a redelivery, and a quorum queue drops a message after a number of
 * those. So the worker keeps to `maxWaiting` by asking for no more messages than its tasks have room for.
 */
export class Prefetch {
  /** Has only tasks that this queue has had messages for, so that no other task can hold up the queue. */
  readonly #rooms = new Map<string, Room>();
  #checkedAtMs = 0;
  /** About the size of the largest recent message. */
  #largestBytes = 1;
  #storedCount = 0;

  constructor(private readonly context: SourceContext) {}

  /** How many more requests the fullest task can take. */
  get room(): number {
    return Math.min(...Array.from(this.#rooms.values(), ({ left }) => left));
  }

  /** The prefetch for a new consumer. It is half the room, so that it need not change with each message. */
  get wanted(): number {
    const leastMaxWaiting = this.context.leastMaxWaiting();
    // Until a message has named its task, the worker cannot know whether there is room for it.
    const first = leastMaxWaiting === Infinity ? FIRST_COUNT : 1;
    const fitting = this.#storedCount < first ? first : Math.ceil(MOST_BYTES / this.#largestBytes);
    return Math.min(fitting, MOST_COUNT, leastMaxWaiting, Math.ceil(this.room / 2));
  }

  /** Whether a consumer may keep its prefetch. To change it, the worker must cancel the consumer and start another. */
  allows(count: number): boolean {
    const { wanted } = this;
    return count <= this.room && wanted < 2 * count && wanted > count / 4;
  }

  /** Learns from messages that Sheaf has just stored. */
  note(messages: readonly ConsumeMessage[], rooms: ReadonlyMap<string, Room>): void {
    this.#largestBytes = Math.max(this.#largestBytes * 0.9, 1, ...messages.map(({ content }) => content.length));
    this.#storedCount += messages.length;
    for (const [task, room] of rooms) this.#rooms.set(task, room);
  }

  /** Asks Redis for each task's room again, unless it did so a moment ago and there is some. */
  async checkRooms(): Promise<void> {
    if (this.room > 0 && performance.now() < this.#checkedAtMs + ROOM_CHECK_MS) return;
    this.#checkedAtMs = performance.now();
    await Promise.all(Array.from(this.#rooms, ([task, { maxWaiting }]) => this.#checkRoom(task, maxWaiting)));
  }

  async #checkRoom(task: string, maxWaiting: number | undefined): Promise<void> {
    try {
      const { room: left } = await this.context.broker.store(task).run(findRoom, { maxWaiting });
      if (left === undefined) this.#rooms.delete(task);
      else this.#rooms.set(task, { left, maxWaiting });
    } catch (error) {
      if (!(error instanceof RedisFullError)) throw error;
      this.#rooms.set(task, { left: 0, maxWaiting });
    }
  }
}
