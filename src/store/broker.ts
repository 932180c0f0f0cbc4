import type { Logger } from '../batch/logger.js';
import type { Address } from '../broker/address.js';
import { Connection } from '../broker/connection.js';
import { checkServers, sheafNeeds } from '../broker/server-check.js';
import { Subscriber } from '../broker/subscriber.js';
import { type StoreSettings, TaskStore } from './task-store.js';

/** The options of an app that concern Redis, once checked. */
export interface BrokerSettings extends StoreSettings {
  readonly sendTimeoutMs: number;
  readonly allowEviction: boolean;
  readonly logger: Logger;
}

// A call that is already stored waits for this.
const LISTING_MS = 1_000;

/** An app's way to Redis: one connection for commands, and one for notifications. Each opens on first use. */
export class Broker {
  readonly connection: Connection;
  readonly subscriber: Subscriber;
  readonly #stores = new Map<string, TaskStore>();

  constructor(
    address: Address,
    readonly settings: BrokerSettings,
  ) {
    const { sendTimeoutMs, allowEviction, logger } = settings;
    this.connection = new Connection(address, {
      timeoutMs: sendTimeoutMs,
      check: (client) => checkServers(client, this.address.label, allowEviction, logger, sheafNeeds(settings)),
    });
    this.subscriber = new Subscriber(address, sendTimeoutMs);
  }

  get address(): Address {
    return this.connection.address;
  }

  /** Points the broker at another Redis, before its first use. */
  moveTo(address: Address): void {
    this.connection.moveTo(address);
    this.subscriber.moveTo(address);
  }

  store(taskName: string): TaskStore {
    const store = this.#stores.get(taskName) ?? new TaskStore(this.connection, this.settings, taskName);
    this.#stores.set(taskName, store);
    return store;
  }

  /** The tasks that were ever called or served. They are listed so that nobody has to scan the database. */
  taskNames(): Promise<string[]> {
    return this.connection.request((client) => client.smembers(this.#namesKey));
  }

  /** Adds a task to the list. It never rejects: the list is for display, and a full Redis must still drain. */
  async listTask(name: string): Promise<void> {
    const deadline = this.connection.deadlines.in(LISTING_MS);
    await this.connection.request((client) => client.sadd(this.#namesKey, name), { deadline }).catch(() => {});
  }

  close(): void {
    this.subscriber.close();
    this.connection.close();
  }

  get #namesKey(): string {
    return `${this.settings.prefix}:tasks`;
  }
}
