import type { Redis } from 'ioredis';
import { type Client, serverOf } from '../broker/client.js';
import type { Connection, RequestOptions } from '../broker/connection.js';
import { FOREVER } from '../broker/deadlines.js';
import { waitForReplicas } from '../broker/replicas.js';
import { decode, encode, type Fields, type Script, type Values } from './contract.js';
import { KEYS } from './format.js';
import { migrate } from './scripts.js';
import { hashOf, locate, sourceOf } from './source.js';

/** How one script call is made. */
export interface RunOptions extends RequestOptions {
  /** Counts as done only once the app's `replicas` have it too. */
  replicated?: boolean;
}

/** The options of an app that concern what is stored. */
export interface StoreSettings {
  readonly prefix: string;
  readonly resultExpiresMs: number;
  readonly replicas: number;
}

/** The scripts that each socket has sent whole. */
const sentOn = new WeakMap<object, Set<Script>>();

/** The keys of one task in Redis, or of one shared limit. They share a hash tag, so a script may use them all on a Cluster. */
export class TaskStore {
  /** The start of each of the task's keys and channels. */
  readonly base: string;
  readonly #keys: readonly [string, string];
  /** The socket on which a script last succeeded. */
  #knownSocket: unknown;
  #migrating: Promise<void> | undefined;

  /** @param kind Keeps the keys of what is not a task apart from those of a task with the same name. */
  constructor(
    readonly connection: Connection,
    readonly settings: StoreSettings,
    readonly name: string,
    kind = '',
  ) {
    this.base = `${settings.prefix}:${kind}{${encodeURIComponent(name)}}:`;
    this.#keys = [this.base + KEYS.meta, this.base + KEYS.absent];
  }

  /**
   * Runs a script. If the task is stored in an older format, it is migrated first, however long that takes.
   * @param args They are read anew for each copy that is sent.
   */
  async run<Args extends Fields, Reply extends Fields>(
    script: Script<Args, Reply>,
    args: Values<Args>,
    options?: RunOptions,
  ): Promise<Values<Reply>> {
    const [meta, absent] = this.#keys;
    let socket: object | undefined;
    const call = (client: Client): Promise<unknown> => {
      // Left to a Cluster client, the call could follow a redirection, or be resent, to a socket that is unknown here.
      const server = serverOf(client, this.base);
      // The first try may have failed because Redis has dropped its scripts.
      const isKnown = socket === undefined && sentOn.get(server.stream)?.has(script);
      socket = server.stream;
      if (!isKnown && socket) sentOn.set(socket, (sentOn.get(socket) ?? new Set<Script>()).add(script));
      const lua = isKnown ? hashOf(script) : sourceOf(script);
      const isNew = socket === this.#knownSocket ? '' : '1';
      // Only a Cluster has a use for the key that is absent.
      const start = server === client ? [lua, '1', meta, isNew] : [lua, '2', meta, absent, isNew];
      const reply = server.call(isKnown ? 'evalsha' : 'eval', encode(script.args, args, start));
      return this.settings.replicas > 0 && options?.replicated ? this.#replicate(server, reply) : reply;
    };
    try {
      const reply = await this.connection.request(call, options);
      if (!script.migrates) this.#knownSocket = socket;
      return decode(script.reply, reply);
    } catch (error) {
      if (!(error as Error).message.includes('SHEAF_MIGRATE')) throw locate(error, script);
    }
    await this.migrate();
    return this.run(script, args, { ...options, deadline: options?.deadline === FOREVER ? FOREVER : undefined });
  }

  /** Moves all that is in an older format, apart from what living old workers hold. */
  migrate(): Promise<void> {
    const steps = async (): Promise<void> => {
      while (!(await this.run(migrate, { resultMs: this.settings.resultExpiresMs })).isCaughtUp);
    };
    this.#migrating ??= steps().finally(() => {
      this.#migrating = undefined;
    });
    return this.#migrating;
  }

  async #replicate(server: Redis, replying: Promise<unknown>): Promise<unknown> {
    const reply = await replying;
    await waitForReplicas(server, `${this.base}mark`, this.settings.replicas);
    return reply;
  }
}
