import type { Channel, ChannelModel, ConfirmChannel } from 'amqplib';
import { ClosedError, ConnectError, SheafError } from '../../batch/errors.js';
import onDemand from '../../batch/on-demand.cjs';
import type { RabbitAddress } from '../address.js';

const ACCESS_REFUSED = 403;
const NOT_FOUND = 404;
const PRECONDITION_FAILED = 406;

/** One connection to RabbitMQ. It opens on first use, and again on the first use after it was lost. */
export class Link {
  #connecting: Promise<ChannelModel> | undefined;
  /** Aborting it destroys the socket. */
  #socket = new AbortController();
  #isClosed = false;
  /** Which of the address's servers is next. */
  #turn = 0;

  /** @param name What RabbitMQ's tools show for the connection. */
  constructor(
    private readonly address: RabbitAddress,
    private readonly name: string,
    private readonly timeoutMs: number,
  ) {}

  connect(): Promise<ChannelModel> {
    this.#connecting ??= this.#tryEach().catch((error) => {
      this.#connecting = undefined;
      throw error;
    });
    return this.#connecting;
  }

  async channel(): Promise<Channel> {
    return quiet(await (await this.connect()).createChannel());
  }

  async confirmChannel(): Promise<ConfirmChannel> {
    return quiet(await (await this.connect()).createConfirmChannel());
  }

  /** Asks without declaring, on a channel of its own, since RabbitMQ answers "no" by closing the channel. */
  async hasQueue(queue: string): Promise<boolean> {
    const channel = await this.channel();
    try {
      await channel.checkQueue(queue);
    } catch (error) {
      // RabbitMQ gives the same code for a queue whose node is down, so only the message tells them apart.
      if (isMissing(error) && /no queue/.test((error as Error).message)) return false;
      throw error;
    }
    await channel.close();
    return true;
  }

  /** Closes the connection cleanly. `close` drops it at once. */
  async stop(): Promise<void> {
    this.#isClosed = true;
    await this.#connecting?.then((connection) => connection.close()).catch(() => {});
  }

  close(): void {
    this.#isClosed = true;
    this.#socket.abort();
  }

  async #tryEach(): Promise<ChannelModel> {
    const amqplib = onDemand.amqplib();
    if (!amqplib)
      throw new ConnectError("Celery's broker: RabbitMQ needs the package amqplib. Run `npm install amqplib`.");
    const { servers } = this.address;
    const faults: string[] = [];
    while (faults.length < servers.length) {
      if (this.#isClosed) throw new ClosedError("the worker has left Celery's broker.");
      const { label, options, tls } = servers[this.#turn] as RabbitAddress['servers'][number];
      this.#socket = new AbortController();
      const socket = { ...tls, noDelay: true, timeout: this.timeoutMs, signal: this.#socket.signal };
      try {
        const connection = await amqplib.connect(options, {
          ...socket,
          clientProperties: { connection_name: this.name },
        });
        return quiet(connection).on('close', () => {
          this.#connecting = undefined;
        });
      } catch (error) {
        faults.push(`RabbitMQ at ${label} cannot be used (${explain(error as NodeJS.ErrnoException)})`);
        this.#turn = (this.#turn + 1) % servers.length;
      }
    }
    throw new ConnectError(`Celery's broker: ${faults.join('; ')}. Check celery.broker.`);
  }
}

/** Whether RabbitMQ refused a call because what it names does not exist. */
export function isMissing(error: unknown): boolean {
  return (error as { code?: unknown }).code === NOT_FOUND;
}

/** Whether RabbitMQ refused a call because this user may not make it. */
export function isForbidden(error: unknown): boolean {
  return (error as { code?: unknown }).code === ACCESS_REFUSED;
}

/** Whether RabbitMQ refused a call for what was in it. */
export function isUnacceptable(error: unknown): boolean {
  return (error as { code?: unknown }).code === PRECONDITION_FAILED;
}

/** RabbitMQ's own words for a refusal, without amqplib's around them. */
export function reasonOf(error: unknown): string {
  return (error as Error).message.replace(/^.*? with message "[A-Z_]+ - (.*)"$/s, '$1');
}

/** Rethrows an error from amqplib as one that names Celery's broker. */
export function fromBroker(error: unknown): never {
  if (error instanceof SheafError) throw error;
  const { message } = error as Error;
  const isCut = /^(Channel|Connection) (ended|clos(ed|ing))(?! by server)/.test(message);
  throw new ConnectError(`Celery's broker: ${isCut ? 'the connection to RabbitMQ was lost.' : message}`);
}

/** Ignores `error` events. Each also rejects a call or closes the channel, and is handled there. */
function quiet<Emitter extends Channel | ChannelModel>(emitter: Emitter): Emitter {
  (emitter as NodeJS.EventEmitter).on('error', () => {});
  return emitter;
}

function explain({ message, code }: NodeJS.ErrnoException): string {
  if (message.includes('ConnectionOpenOk')) return 'the virtual host does not exist, or this user may not use it';
  if (message.includes('ACCESS_REFUSED')) return 'it refused the user or the password';
  return message || String(code);
}
