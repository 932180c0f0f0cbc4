import type { ConfirmChannel, Options } from 'amqplib';
import type { Sending } from '../transport.js';
import { toTable } from './delivery.js';
import { isUnacceptable, type Link, reasonOf } from './link.js';

// What RabbitMQ 4 takes by default.
const MOST_BODY_BYTES = 16 * 1024 * 1024;
const AS_JSON = { contentType: 'application/json', contentEncoding: 'utf-8' };

/** Says how a message is published. */
type Route = (message: Sending) => { exchange: string; queue: string; options?: Options.Publish };

/** A channel, and why RabbitMQ closed it. */
interface Outlet {
  readonly channel: ConfirmChannel;
  closedBy?: unknown;
}

/** Publishes messages, and waits until RabbitMQ has confirmed them. */
export class Publisher {
  #shared: Promise<Outlet> | undefined;

  constructor(private readonly link: Link) {}

  /** Gives the messages that RabbitMQ can never take, each with the reason. Any other may be published twice. */
  async publish(messages: readonly Sending[], route: Route): Promise<Map<Sending, string>> {
    try {
      return await publishOn(await this.#openShared(), messages, route);
    } catch (error) {
      if (!isUnacceptable(error)) throw error;
      return this.#publishEach(messages, route);
    }
  }

  /** RabbitMQ refuses a message by closing the channel, and does not say which it was. So this tries one at a time. */
  async #publishEach(messages: readonly Sending[], route: Route): Promise<Map<Sending, string>> {
    const refusals = new Map<Sending, string>();
    let outlet: Outlet | undefined;
    try {
      for (const message of messages) {
        outlet ??= await this.#open();
        try {
          for (const [, reason] of await publishOn(outlet, [message], route)) refusals.set(message, reason);
        } catch (error) {
          if (!isUnacceptable(error)) throw error;
          refusals.set(message, cannotTake(error));
          outlet = undefined;
        }
      }
      return refusals;
    } finally {
      await outlet?.channel.close().catch(() => {});
    }
  }

  #openShared(): Promise<Outlet> {
    const forget = (): void => {
      this.#shared = undefined;
    };
    if (!this.#shared) {
      this.#shared = this.#open();
      this.#shared.then(({ channel }) => channel.once('close', forget), forget);
    }
    return this.#shared;
  }

  async #open(): Promise<Outlet> {
    const outlet: Outlet = { channel: await this.link.confirmChannel() };
    outlet.channel.on('error', (error) => {
      outlet.closedBy = error;
    });
    return outlet;
  }
}

async function publishOn(outlet: Outlet, messages: readonly Sending[], route: Route): Promise<Map<Sending, string>> {
  const refusals = new Map<Sending, string>();
  for (const message of messages) {
    const { correlationId, replyTo, priority, headers } = message;
    const { exchange, queue, options } = route(message);
    const body = Buffer.from(message.body);
    const properties = { ...AS_JSON, correlationId, replyTo, priority, headers: toTable(headers), ...options };
    try {
      if (body.length > MOST_BODY_BYTES) throw new RangeError('it is over 16 MiB');
      outlet.channel.publish(exchange, queue, body, properties);
    } catch (error) {
      // This error means that the channel is closed. Any other is about the message, such as headers that are too large.
      if ((error as Error).name === 'IllegalOperationError') throw error;
      refusals.set(message, cannotTake(error));
    }
  }
  await outlet.channel.waitForConfirms().catch((error) => Promise.reject(outlet.closedBy ?? error));
  return refusals;
}

function cannotTake(error: unknown): string {
  return `RabbitMQ cannot take its message (${reasonOf(error)})`;
}
