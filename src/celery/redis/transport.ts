import { SheafError } from '../../batch/errors.js';
import type { Address } from '../../broker/address.js';
import { Subscriber } from '../../broker/subscriber.js';
import type { ServiceContext } from '../../worker/worker.js';
import type { CelerySettings } from '../options.js';
import { pushOnce } from '../scripts.js';
import { CeleryServer } from '../server.js';
import { type Received, SENT_MS, type Sending, type Source, type SourceContext, type Transport } from '../transport.js';
import { RedisQueue } from './queue.js';
import { Wrapped, wrap } from './wrapper.js';

const PRIORITIES = [1, 2, 3, 4, 5, 6, 7, 8, 9];
// kombu's own, and the one in Celery's routing guide.
const COMMON_SEPARATORS = ['\x06\x16', ':'];
// How long a reply is remembered as sent. It can be short, since a second copy of a reply does no harm.
const REPLY_MS = 60_000;

/** Celery's broker on Redis. A queue is a list for each step of priority. */
export class RedisTransport implements Transport {
  readonly isBusy = false;
  readonly cannotSend = undefined;
  readonly #server: CeleryServer;
  readonly #subscriber: Subscriber;
  /** The start of the keys that Sheaf keeps on Celery's broker. */
  readonly #base: string;
  readonly #resultMs: number;

  constructor(
    private readonly address: Address,
    private readonly settings: CelerySettings,
    { broker }: ServiceContext,
  ) {
    this.#server = new CeleryServer('broker', address, broker.settings);
    this.#subscriber = new Subscriber(address, broker.settings.sendTimeoutMs);
    this.#base = `${settings.keyPrefix}${broker.settings.prefix}:celery:`;
    this.#resultMs = broker.settings.resultExpiresMs;
  }

  start(): Promise<void> {
    return this.#server.connect();
  }

  source(queue: string, context: SourceContext): Source {
    const { keyPrefix, queues, sep } = this.settings;
    const read = new Set(queues.flatMap((name) => this.#listsOf(name)));
    const strayLists = [...new Set([sep, ...COMMON_SEPARATORS])]
      .flatMap((separator) => PRIORITIES.map((priority) => keyPrefix + queue + separator + priority))
      .filter((list) => !read.has(list));
    const [server, address, lists] = [this.#server, this.address, this.#listsOf(queue)];
    return new RedisQueue({ server, address, lists, strayLists, base: `${this.#base}${queue}:` }, context);
  }

  async listen(onBroadcast: (received: Received) => void): Promise<void> {
    const { keyPrefix, controlExchange } = this.settings;
    const db = (this.address.kind === 'server' && this.address.options.db) || 0;
    const channel = `${keyPrefix}/${db}.${controlExchange}.pidbox`;
    try {
      await this.#subscriber.listen(channel, (text) => text && onBroadcast(new Wrapped(Buffer.from(text))));
    } catch (error) {
      throw new SheafError(`Celery's broker: revokes on ${channel} cannot be heard: ${(error as Error).message}`);
    }
  }

  /** kombu rounds a priority down to a step, and serves the lowest step first. */
  placeOf(priority: number): number {
    const steps = this.settings.prioritySteps;
    return steps.findLast((step) => step <= Math.min(priority, 9)) ?? (steps[0] as number);
  }

  async reply(replies: readonly Sending[]): Promise<void> {
    // Nothing else removes the list of a caller that has gone.
    await this.#push(replies, { markMs: REPLY_MS, listMs: this.#resultMs });
  }

  send(steps: readonly Sending[]): Promise<Map<Sending, string>> {
    return this.#push(steps, { markMs: SENT_MS });
  }

  async stop(): Promise<void> {
    this.#subscriber.close();
  }

  close(): void {
    this.#subscriber.close();
    this.#server.close();
  }

  async #push(messages: readonly Sending[], lives: { markMs: number; listMs?: number }): Promise<Map<Sending, string>> {
    const listsAndMarks = messages.flatMap(({ name, queue, priority = 0 }) => [
      this.#listOf(queue, this.placeOf(priority)),
      `${this.#base}sent:${name}`,
    ]);
    const { refused } = await this.#server.run(pushOnce, { listsAndMarks }, { ...lives, messages: messages.map(wrap) });
    return new Map(
      refused.map((at) => [messages[at] as Sending, "its queue is a key on Celery's broker that is no list"]),
    );
  }

  #listsOf(queue: string): string[] {
    return this.settings.prioritySteps.map((step) => this.#listOf(queue, step));
  }

  #listOf(queue: string, step: number): string {
    const { keyPrefix, sep } = this.settings;
    return keyPrefix + queue + (step > 0 ? sep + step : '');
  }
}
