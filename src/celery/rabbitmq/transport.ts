import { deferred } from '../../batch/deferred.js';
import { SheafError } from '../../batch/errors.js';
import { Pump } from '../../batch/pump.js';
import type { ServiceContext } from '../../worker/worker.js';
import type { RabbitAddress } from '../address.js';
import type { CelerySettings } from '../options.js';
import type { Received, Sending, Source, SourceContext, Transport } from '../transport.js';
import { Consumer } from './consumer.js';
import { Delivery } from './delivery.js';
import { Gate } from './gate.js';
import { fromBroker, isForbidden, Link, reasonOf } from './link.js';
import { Publisher } from './publisher.js';
import { RabbitQueue } from './queue.js';

// What AMQP allows.
const MOST_NAME_BYTES = 255;
const BROADCAST_PREFETCH = 100;

/** Celery's broker on RabbitMQ. */
export class RabbitTransport implements Transport {
  cannotSend: string | undefined;
  readonly #reading: Link;
  /** When RabbitMQ is short of memory it blocks connections that publish. That must not hold up acknowledgements. */
  readonly #writing: Link;
  readonly #publisher: Publisher;
  #gate: Gate | undefined;
  #listener: Pump | undefined;

  constructor(
    address: RabbitAddress,
    private readonly settings: CelerySettings,
    private readonly context: ServiceContext,
  ) {
    const { sendTimeoutMs } = context.broker.settings;
    this.#reading = new Link(address, `sheaf ${context.workerId} reads`, sendTimeoutMs);
    this.#writing = new Link(address, `sheaf ${context.workerId} writes`, sendTimeoutMs);
    this.#publisher = new Publisher(this.#writing);
  }

  get isBusy(): boolean {
    return this.#gate?.isBusy ?? false;
  }

  async start(): Promise<void> {
    await this.#reading.connect();
    const name = `${this.context.broker.settings.prefix}.steps.${this.settings.queues[0]}`;
    this.#gate = new Gate(this.#reading, name, this.context);
    // The gate reports any other failure itself, and tries again.
    this.cannotSend = await this.#gate.open().catch(() => undefined);
    if (!this.cannotSend) return;
    this.context.broker.settings.logger.warn(
      `Celery's broker: this worker rejects calls in a chain or a chord, or with a link. ${this.cannotSend}.`,
    );
  }

  source(queue: string, context: SourceContext): Source {
    return new RabbitQueue(this.#reading, queue, context);
  }

  listen(onBroadcast: (received: Received) => void): Promise<void> {
    const tried = deferred();
    let consumer: Consumer | undefined;
    const step = async (isStopping: boolean): Promise<number> => {
      if (isStopping) return Infinity;
      if (!consumer?.isOpen) consumer = await this.#subscribe().finally(tried.resolve);
      for (const message of consumer.ack(consumer.inbox.length)) onBroadcast(new Delivery(message));
      return Infinity;
    };
    const explain = (error: unknown): never =>
      fromBroker(isForbidden(error) ? new Error(`revokes cannot be heard: ${reasonOf(error)}.`) : error);
    this.#listener = new Pump((isStopping) => step(isStopping).catch(explain), this.context.onError);
    return tried.promise;
  }

  /** RabbitMQ serves the highest priority first. */
  placeOf(priority: number): number {
    return -priority;
  }

  async reply(replies: readonly Sending[]): Promise<void> {
    const refusals = await this.#publisher.publish(replies, ({ queue }) => ({ exchange: '', queue })).catch(fromBroker);
    for (const [{ correlationId }, reason] of refusals) {
      this.context.onError(new SheafError(`the result of Celery's call ${correlationId} was not sent: ${reason}.`));
    }
  }

  async send(steps: readonly Sending[]): Promise<Map<Sending, string>> {
    const gate = this.#gate as Gate;
    try {
      const refusal = await gate.open();
      if (refusal) return new Map(steps.map((step) => [step, refusal]));
      const queues = new Map<string, string | undefined>();
      for (const { queue } of steps) if (!queues.has(queue)) queues.set(queue, await this.#findQueue(queue));
      const refusals = await this.#publisher.publish(
        steps.filter(({ queue }) => queues.get(queue)),
        ({ name, queue }) => ({
          exchange: gate.name,
          queue: queues.get(queue) as string,
          options: { persistent: true, messageId: Gate.label(name) },
        }),
      );
      for (const step of steps) {
        if (!queues.get(step.queue)) refusals.set(step, `RabbitMQ has no queue "${step.queue}". Check celery.routes`);
      }
      return refusals;
    } catch (error) {
      return fromBroker(error);
    }
  }

  async stop(): Promise<void> {
    await Promise.all([this.#gate?.stop(), this.#listener?.stop()]);
    await Promise.all([this.#reading.stop(), this.#writing.stop()]);
  }

  close(): void {
    this.#reading.close();
    this.#writing.close();
  }

  async #subscribe(): Promise<Consumer> {
    const consumer = await Consumer.open(this.#reading, () => this.#listener?.wake());
    const exchange = `${this.settings.controlExchange}.pidbox`;
    // Celery has no setting that changes how this exchange is declared.
    await consumer.channel.assertExchange(exchange, 'fanout', { durable: false });
    const { queue } = await consumer.channel.assertQueue('', { exclusive: true, autoDelete: true, durable: false });
    await consumer.channel.bindQueue(queue, exchange, '');
    await consumer.start(queue, BROADCAST_PREFETCH);
    return consumer;
  }

  /**
   * Gives an existing queue for the steps that are routed to `queue`, or nothing. A step for a missing queue would stay
   * in the gate, and hold up those behind it. One of Sheaf's own queues is missing until a Python caller has sent to it,
   * and any other of Sheaf's queues can then take its place.
   */
  async #findQueue(queue: string): Promise<string | undefined> {
    const { queues } = this.settings;
    for (const name of new Set([queue, ...(queues.includes(queue) ? queues : [])])) {
      if (Buffer.byteLength(name) <= MOST_NAME_BYTES && (await this.#reading.hasQueue(name))) return name;
    }
    return undefined;
  }
}
