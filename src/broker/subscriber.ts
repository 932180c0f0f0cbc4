import type { Redis } from 'ioredis';
import type { Address } from './address.js';
import { anyServer, type Client } from './client.js';
import { Connection } from './connection.js';

/** Hears one channel. It is called with no message whenever messages may have been missed. */
export type Listener = (message?: string) => void;

const PROBE_MS = 5_000;

/** The one connection on which an app hears notifications. They are hints: every listener also polls, slowly. */
export class Subscriber {
  readonly #connection: Connection;
  readonly #listeners = new Map<string, Set<Listener>>();
  /** Where the subscriptions are. Any node of a Cluster hears all of its messages. */
  #server: Redis | undefined;
  #mayHaveMissed = false;
  #isRenewing = false;
  #prober: NodeJS.Timeout | undefined;

  constructor(address: Address, timeoutMs: number) {
    this.#connection = new Connection(address, { timeoutMs }).on('ready', () => this.#mayHaveMissed && this.#renew());
  }

  moveTo(address: Address): void {
    this.#connection.moveTo(address);
  }

  /** Adds a listener to a channel. Even if this rejects, the subscription is retried until `forget()`. */
  async listen(channel: string, listener: Listener): Promise<void> {
    this.#listeners.set(channel, (this.#listeners.get(channel) ?? new Set<Listener>()).add(listener));
    // A dead connection is noticed only when a command gets no reply, so one is sent now and then.
    this.#prober ??= setInterval(() => this.#renew(), PROBE_MS).unref();
    await this.#connection.request((client) => this.#serverIn(client).subscribe(channel));
    listener();
  }

  /** Forgets one listener of a channel, or all. */
  forget(channel: string, listener?: Listener): void {
    const listeners = this.#listeners.get(channel);
    if (listener) listeners?.delete(listener);
    if (listener && listeners?.size) return;
    this.#listeners.delete(channel);
    this.#server?.unsubscribe(channel).catch(() => {});
  }

  close(): void {
    clearInterval(this.#prober);
    this.#connection.close();
  }

  // Sheaf picks a node itself, since ioredis's subscriber for a Cluster hides its socket, and reconnects with no pause.
  #serverIn(client: Client): Redis {
    if (this.#server) return this.#server;
    const server = anyServer(client);
    const hear = (channel: string, message: string): void => {
      for (const listener of this.#listeners.get(channel) ?? []) listener(message);
    };
    this.#server = server.on('message', hear).once('close', () => {
      server.off('message', hear);
      this.#server = undefined;
      this.#mayHaveMissed = true;
      void this.#renew();
    });
    return server;
  }

  /** Subscribes to every channel again. If it fails, the next probe or connection tries once more. */
  async #renew(): Promise<void> {
    if (this.#isRenewing || this.#listeners.size === 0) return;
    this.#isRenewing = true;
    try {
      await this.#connection.request((client) => this.#serverIn(client).subscribe(...this.#listeners.keys()));
    } catch {
      this.#mayHaveMissed = true;
      return;
    } finally {
      this.#isRenewing = false;
    }
    if (this.#mayHaveMissed)
      for (const listener of [...this.#listeners.values()].flatMap((all) => [...all])) listener();
    this.#mayHaveMissed = false;
  }
}
