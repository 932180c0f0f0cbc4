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
  readonly #limitStores = new Map<string, TaskStore>();

  constructor(
    address: Address,
    readonly settings: BrokerSettings,
  ) {
    const { sendTimeoutMs, allowEviction, logger } = settings;
    this.connection = new Connection(address, {
      timeoutMs: sendTimeoutMs,
      check: (client) => checkServers(client, this.address.label, allowEviction, logger, sheafNeeds(settings)),
    });
    // Each worker of the app listens to it.
    this.connection.setMaxListeners(0);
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

  limitStore(name: string): TaskStore {
    const store = this.#limitStores.get(name) ?? new TaskStore(this.connection, this.settings, name, 'limit:');
    this.#limitStores.set(name, store);
    return store;
  }

  /** The tasks that were ever called, served or paused. They are listed so that nobody has to scan the database. */
  taskNames(): Promise<string[]> {
    return this.#names('tasks');
  }

  /** The shared limits that were ever served or set. */
  limitNames(): Promise<string[]> {
    return this.#names('limits');
  }

  listTask(name: string): Promise<void> {
    return this.#list('tasks', name);
  }

  async unlistTask(name: string): Promise<void> {
    await this.connection.request((client) => client.srem(`${this.settings.prefix}:tasks`, name));
  }

  listLimit(name: string): Promise<void> {
    return this.#list('limits', name);
  }

  close(): void {
    this.subscriber.close();
    this.connection.close();
  }

  #names(kind: 'tasks' | 'limits'): Promise<string[]> {
    return this.connection.request((client) => client.smembers(`${this.settings.prefix}:${kind}`));
  }

  /** It never rejects: the lists are for display, and a full Redis must still drain. */
  async #list(kind: 'tasks' | 'limits', name: string): Promise<void> {
    const [key, deadline] = [`${this.settings.prefix}:${kind}`, this.connection.deadlines.in(LISTING_MS)];
    await this.connection.request((client) => client.sadd(key, name), { deadline }).catch(() => {});
  }
}
