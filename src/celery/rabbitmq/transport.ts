import type { ConfirmChannel, Options } from 'amqplib';
import { deferred } from '../../batch/deferred.js';
import { Pump } from '../../batch/pump.js';
import type { ServiceContext } from '../../worker/worker.js';
import type { CelerySettings, RabbitAddress } from '../options.js';
import type { Received, Sending, Source, SourceContext, Transport } from '../transport.js';
import { Consumer } from './consumer.js';
import { Delivery, toTable } from './delivery.js';
import { Gate } from './gate.js';
import { fromBroker, Link } from './link.js';
import { RabbitQueue } from './queue.js';

// What RabbitMQ 4 takes by default, and what AMQP allows for a name.
const [MOST_BODY_BYTES, MOST_NAME_BYTES] = [16 * 1024 * 1024, 255];
const BROADCAST_PREFETCH = 100;
const AS_JSON = { contentType: 'application/json', contentEncoding: 'utf-8' };

/** Celery's broker on RabbitMQ. */
export class RabbitTransport implements Transport {
  readonly #reading: Link;
  /** RabbitMQ stops reading a connection that publishes while it is short of memory, so acknowledgements go by the other. */
  readonly #writing: Link;
  #publisher: Promise<ConfirmChannel> | undefined;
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
  }

  get isBusy(): boolean {
    return this.#gate?.isBusy ?? false;
  }

  async start(): Promise<void> {
    await this.#reading.connect();
    const name = `${this.context.broker.settings.prefix}.steps.${this.settings.queues[0]}`;
    this.#gate = new Gate(this.#reading, name, this.context);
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
    this.#listener = new Pump((isStopping) => step(isStopping).catch(fromBroker), this.context.onError);
    return tried.promise;
  }

  /** RabbitMQ serves the highest priority first. */
  placeOf(priority: number): number {
    return -priority;
  }

  async reply(replies: readonly Sending[]): Promise<void> {
    await this.#publish('', replies, () => ({})).catch(fromBroker);
  }

  async send(steps: readonly Sending[]): Promise<Map<Sending, string>> {
    const gate = this.#gate as Gate;
    try {
      const refusals = await this.#findUnroutable(steps);
      await gate.open();
      const sendable = steps.filter((step) => !refusals.has(step));
      const label = ({ name }: Sending): Options.Publish => ({ persistent: true, messageId: Gate.label(name) });
      return new Map([...refusals, ...(await this.#publish(gate.name, sendable, label))]);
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

  /** A step for a queue that does not exist would stay in the gate, and hold up those behind it. */
  async #findUnroutable(steps: readonly Sending[]): Promise<Map<Sending, string>> {
    const missing = new Set<string>();
    for (const queue of new Set(steps.map((step) => step.queue))) {
      if (Buffer.byteLength(queue) > MOST_NAME_BYTES || !(await this.#reading.hasQueue(queue))) missing.add(queue);
    }
    const unroutable = steps.filter(({ queue }) => missing.has(queue));
    return new Map(unroutable.map((step) => [step, `RabbitMQ has no queue "${step.queue}". Check celery.routes`]));
  }

  /** Resolves once RabbitMQ has confirmed them, and gives the reason for each that it could never take. */
  async #publish(
    exchange: string,
    messages: readonly Sending[],
    optionsFor: (message: Sending) => Options.Publish,
  ): Promise<Map<Sending, string>> {
    const channel = await this.#openPublisher();
    const refusals = new Map<Sending, string>();
    for (const message of messages) {
      const { queue, correlationId, replyTo, priority, headers } = message;
      const body = Buffer.from(message.body);
      const properties = { ...AS_JSON, correlationId, replyTo, priority, headers: toTable(headers) };
      try {
        if (body.length > MOST_BODY_BYTES) throw new RangeError('it is over 16 MiB');
        channel.publish(exchange, queue, body, { ...properties, ...optionsFor(message) });
      } catch (error) {
        // Any other error is about the message, such as headers that are too large.
        if ((error as Error).name === 'IllegalOperationError') throw error;
        refusals.set(message, `RabbitMQ cannot take its message (${(error as Error).message})`);
      }
    }
    await channel.waitForConfirms();
    return refusals;
  }

  #openPublisher(): Promise<ConfirmChannel> {
    const forget = (): void => {
      this.#publisher = undefined;
    };
    if (!this.#publisher) {
      this.#publisher = this.#writing.confirmChannel();
      this.#publisher.then((channel) => channel.once('close', forget), forget);
    }
    return this.#publisher;
  }
}
