import { hash, randomBytes } from 'node:crypto';
import type { ConsumeMessage } from 'amqplib';
import { Pump } from '../../batch/pump.js';
import type { ServiceContext } from '../../worker/worker.js';
import { SENT_MS } from '../transport.js';
import { Consumer } from './consumer.js';
import { fromBroker, isForbidden, isUnacceptable, type Link, reasonOf } from './link.js';

const PREFETCH = 100;

// A rejected message goes to the queue that its routing key names, and stays here until that queue has it.
const ARGUMENTS = {
  'x-queue-type': 'quorum',
  'x-dead-letter-exchange': '',
  'x-dead-letter-strategy': 'at-least-once',
  'x-overflow': 'reject-publish',
};

/**
 * Lets each step of a workflow through to Celery once. A worker that dies while it publishes cannot know whether
 * RabbitMQ has the message, so another publishes it again, and Python would run both.
 *
 * So a step is first published to a queue of Sheaf's own, the *gate*, and each copy has a random token. A worker that
 * reads a copy records its token in Redis, unless the step has one already. It rejects the copy with the recorded token,
 * which makes RabbitMQ dead-letter it into its real queue, and it drops any other copy. If the worker dies before it
 * rejects, the copy stays in the gate with the same token, and the next worker lets it through.
 */
export class Gate {
  readonly #pump: Pump;
  #consumer: Consumer | undefined;
  #opening: Promise<void> | undefined;

  /** @param name The name of both its exchange and its queue. */
  constructor(
    private readonly link: Link,
    readonly name: string,
    private readonly context: ServiceContext,
  ) {
    this.#pump = new Pump((isStopping) => this.#step(isStopping).catch(fromBroker), context.onError);
  }

  get isBusy(): boolean {
    return (this.#consumer?.inbox.length ?? 0) > 0;
  }

  /** The `messageId` for a new copy of a step. */
  static label(name: string): string {
    return `${hash('sha1', name, 'base64url')} ${randomBytes(6).toString('base64url')}`;
  }

  /** Declares the gate and starts to read it. If RabbitMQ refuses, it gives what the user must change. */
  async open(): Promise<string | undefined> {
    if (this.#consumer?.isOpen) return undefined;
    this.#opening ??= this.#declare().finally(() => {
      this.#opening = undefined;
    });
    try {
      await this.#opening;
      return undefined;
    } catch (error) {
      if (!(isForbidden(error) || isUnacceptable(error))) throw error;
      return `RabbitMQ must let Sheaf declare and use "${this.name}" (${reasonOf(error)})`;
    }
  }

  /** Lets through what is waiting. */
  stop(): Promise<void> {
    return this.#pump.stop();
  }

  async #declare(): Promise<void> {
    const consumer = await Consumer.open(this.link, () => this.#pump.wake());
    await consumer.channel.assertExchange(this.name, 'fanout', { durable: true });
    await consumer.channel.assertQueue(this.name, { durable: true, arguments: ARGUMENTS });
    await consumer.channel.bindQueue(this.name, this.name, '');
    await consumer.start(this.name, PREFETCH);
    this.#consumer = consumer;
    // A message may have come, and woken the pump, before `#consumer` was set.
    this.#pump.wake();
  }

  async #step(isStopping: boolean): Promise<number> {
    if (isStopping && !this.#consumer?.isOpen) return Infinity;
    const refusal = await this.open();
    if (refusal) return Infinity;
    const { channel, inbox } = this.#consumer as Consumer;
    const isWaiting = isStopping && (await channel.checkQueue(this.name)).messageCount > 0;
    if (inbox.length === 0) return isWaiting ? 0 : Infinity;
    const copies = [...inbox];
    const areFirst = await Promise.all(copies.map((copy) => this.#isFirst(copy)));
    for (const [at, copy] of copies.entries()) {
      if (areFirst[at]) channel.reject(copy, false);
      else channel.ack(copy);
    }
    inbox.splice(0, copies.length);
    return 0;
  }

  async #isFirst({ properties }: ConsumeMessage): Promise<boolean> {
    const { connection, settings } = this.context.broker;
    const [name, token = ''] = String(properties.messageId).split(' ');
    const key = `${settings.prefix}:celery:sent:${name}`;
    const first = await connection.request((client) => client.set(key, token, 'PX', SENT_MS, 'NX', 'GET'));
    return (first ?? token) === token;
  }
}
