import { ConnectError, RedisFullError } from '../batch/errors.js';
import type { Address } from '../broker/address.js';
import type { Client } from '../broker/client.js';
import { Connection } from '../broker/connection.js';
import { CELERY_NEEDS, checkServers } from '../broker/server-check.js';
import type { BrokerSettings } from '../store/broker.js';
import { decode, encode, type Fields, type Script, type Values } from '../store/contract.js';
import { locate, sourceOf } from '../store/source.js';
import { tryWriting } from './scripts.js';

/** A connection to Celery's broker or backend on Redis. Its errors say which, to tell it from Sheaf's own Redis. */
export class CeleryServer {
  readonly #connection: Connection;

  constructor(
    private readonly option: 'broker' | 'backend',
    address: Address,
    { sendTimeoutMs, logger }: BrokerSettings,
  ) {
    // `true` skips the check of the eviction policy, which is up to those who run Celery's servers.
    const check = (client: Client): Promise<void> =>
      checkServers(client, address.label, true, logger, CELERY_NEEDS[option]);
    this.#connection = new Connection(address, { timeoutMs: sendTimeoutMs, check });
  }

  /** Connects now, and rejects at once if the server is away or unfit. */
  connect(): Promise<void> {
    return this.#explain(this.#connection.connect());
  }

  /** Runs a script that is safe to run twice. Text in the lists of its reply comes as bytes. */
  async run<Args extends Fields, Reply extends Fields, Keys extends Fields>(
    script: Script<Args, Reply, Keys>,
    keys: Values<Keys>,
    args: Values<Args>,
  ): Promise<Values<Reply>> {
    const names = encode(script.keys ?? {}, keys, []);
    const words = encode(script.args, args, [sourceOf(script), names.length, ...names]);
    const replying = this.request((client) => client.callBuffer('eval', words));
    const reply = await replying.catch((error) => Promise.reject(locate(error, script)));
    return decode(script.reply, reply);
  }

  /** Runs a command that is safe to run twice. */
  request<T>(command: (client: Client) => Promise<T>): Promise<T> {
    return this.#explain(this.#connection.request(command));
  }

  /**
   * Whether it has reached `maxmemory`.
   * @param absent A key that does not exist, and that the app's user may write.
   */
  isFull(absent: string): Promise<boolean> {
    return this.run(tryWriting, { absent }, {}).then(
      () => false,
      (error) => error instanceof RedisFullError,
    );
  }

  close(): void {
    this.#connection.close();
  }

  async #explain<T>(work: Promise<T>): Promise<T> {
    try {
      return await work;
    } catch (error) {
      if (error instanceof ConnectError || error instanceof RedisFullError) {
        const message = `Celery's ${this.option}: ${error.message.replace('SHEAF_BROKER_URL', `celery.${this.option}`)}`;
        throw error instanceof ConnectError ? new ConnectError(message) : new RedisFullError(message);
      }
      throw error;
    }
  }
}
