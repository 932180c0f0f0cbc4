import { setTimeout as sleep } from 'node:timers/promises';
import type { Channel, ConsumeMessage } from 'amqplib';
import type { Link } from './link.js';

const QUIET_MS = 150;
const LONGEST_DRAIN_MS = 1_000;
const DRAIN_POLL_MS = 5;
const FLOWING_MS = 500;

/**
 * A channel that reads one queue. When it closes, RabbitMQ takes back what was not acknowledged, and the owner of the
 * consumer opens another.
 */
export class Consumer {
  /** What has come, oldest first. The owner removes what it has dealt with. */
  readonly inbox: ConsumeMessage[] = [];
  isOpen = true;
  /** How many unacknowledged messages RabbitMQ may send. It is 0 while it sends none. */
  prefetch = 0;
  #tag: string | undefined;
  /** When it last started, or a message came or was acknowledged. */
  #activeAtMs = -Infinity;

  private constructor(
    readonly channel: Channel,
    private readonly wake: () => void,
  ) {
    // A quorum queue may still deliver after it has confirmed a cancel. amqplib's own listener would then close the
    // channel.
    channel.removeAllListeners('delivery').on('delivery', (message) => this.#receive(message));
    channel.on('close', () => {
      this.isOpen = false;
      this.inbox.length = 0;
      // If it had not started yet, the owner gets an error instead, and must wait before it tries again.
      if (this.prefetch > 0) wake();
    });
  }

  /** @param wake Called when a message has come, or the channel has closed. */
  static async open(link: Link, wake: () => void): Promise<Consumer> {
    return new Consumer(await link.channel(), wake);
  }

  /** Whether it was active a moment ago, so that more messages are probably on their way. */
  get isFlowing(): boolean {
    return this.prefetch > 0 && performance.now() < this.#activeAtMs + FLOWING_MS;
  }

  /** Starts the flow of messages. It must be new or paused. */
  async start(queue: string, prefetch: number): Promise<void> {
    // The prefetch is this consumer's own. A quorum queue refuses a prefetch for the whole channel.
    await this.channel.prefetch(prefetch, false);
    this.#tag = (await this.channel.consume(queue, (message) => this.#receive(message))).consumerTag;
    this.prefetch = prefetch;
    this.#activeAtMs = performance.now();
  }

  /** Stops the flow. What has come can still be acknowledged, so nothing is redelivered. */
  async pause(): Promise<void> {
    const tag = this.#tag;
    if (!tag) return;
    await this.#drain();
    this.#tag = undefined;
    this.prefetch = 0;
    await this.channel.cancel(tag);
    // The last deliveries come before this reply.
    await this.ping();
  }

  /** Acknowledges the first messages of the inbox, and gives them. */
  ack(count: number): ConsumeMessage[] {
    const done = this.inbox.splice(0, count);
    const last = done.at(-1);
    if (last) this.channel.ack(last, true);
    this.#activeAtMs = performance.now();
    return done;
  }

  /** Resolves if the channel is open at RabbitMQ's end too. The call changes nothing for a consumer that has started. */
  async ping(): Promise<void> {
    await this.channel.prefetch(1, false);
  }

  /**
   * A quorum queue takes back what is on its way when a consumer is cancelled, and counts that as a redelivery. So this
   * waits until the prefetch is used up, or nothing more is coming.
   */
  async #drain(): Promise<void> {
    const givesUpAtMs = performance.now() + LONGEST_DRAIN_MS;
    while (
      this.inbox.length < this.prefetch &&
      performance.now() < Math.min(this.#activeAtMs + QUIET_MS, givesUpAtMs)
    ) {
      await sleep(DRAIN_POLL_MS);
    }
  }

  #receive(message: ConsumeMessage | null): void {
    this.#activeAtMs = performance.now();
    // RabbitMQ has cancelled the consumer: the queue was deleted, its node went down, or an acknowledgement was late.
    if (!message) this.channel.close().catch(() => {});
    else if (this.inbox.push(message) === 1) this.wake();
  }
}
