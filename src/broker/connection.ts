import { EventEmitter } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { types } from 'node:util';
import { Cluster } from 'ioredis';
import { deferred } from '../batch/deferred.js';
import { ClosedError, ConnectError, OptionError } from '../batch/errors.js';
import type { Address } from './address.js';
import { anyTlsFailure, type Client, createClient, type Patience, retryDelayMs } from './client.js';
import { type Deadline, Deadlines, EXPIRED, FOREVER } from './deadlines.js';
import {
  explainHandshake,
  explainRefusal,
  isFromRedis,
  isPassing,
  leavesDoubt,
  NoReplyError,
  noAnswer,
  TlsError,
} from './faults.js';

/** How a `Connection` behaves. */
export interface ConnectionOptions {
  /** How long a request waits for Redis, unless it brings a deadline. */
  timeoutMs: number;
  /** How long a socket may owe a reply before it is replaced. By default, that follows from `timeoutMs`. */
  silenceMs?: number;
  /** Runs on connecting, until it has passed once. What it throws is given to every request. */
  check?: (client: Client) => Promise<void>;
}

/** How one request treats a lost reply. */
export interface RequestOptions {
  deadline?: Deadline;
  /** Rejects with `NoReplyError` instead of resending what may have run, for a command that must not run twice. */
  once?: boolean;
}

const SILENCE_MS = 5_000;
// Redis is silent for up to a second while it waits for replicas.
const SHORTEST_SILENCE_MS = 1_500;

/** One link to Redis. It connects on first use, and carries each request through outages until its deadline. */
export class Connection extends EventEmitter<{ ready: [Client] }> {
  readonly deadlines = new Deadlines();
  #address: Address;
  #client: Client | undefined;
  #isReady = false;
  #isChecked = false;
  #isClosed = false;
  /** Why the last attempt to connect failed. A `ConnectError` means that waiting will not help. */
  #fault: Error | undefined;
  /** Requests that wait for the next attempt to connect to end. */
  readonly #waiting = new Set<() => void>();

  constructor(
    address: Address,
    private readonly options: ConnectionOptions,
  ) {
    super();
    this.#address = address;
  }

  get address(): Address {
    return this.#address;
  }

  /** Points the connection elsewhere, which is possible only before its first use. */
  moveTo(address: Address): void {
    if (this.#client) throw new OptionError('App: the broker cannot be changed once the app has used Redis.');
    this.#address = address;
  }

  get isReady(): boolean {
    return this.#isReady;
  }

  /** It has tried to connect, and is not connected. */
  get isAway(): boolean {
    return !this.#isReady && (this.#isChecked || this.#fault !== undefined);
  }

  /** Connects now, and rejects at the first failure instead of waiting for Redis to come. */
  async connect(): Promise<void> {
    if (this.#isReady) return;
    await this.#nextAttempt(this.deadlines.in(this.options.timeoutMs)).catch((error) => {
      if (error !== EXPIRED) throw error;
    });
    if (!this.#isReady) throw new ConnectError(noAnswer(this.address.label, this.#fault));
  }

  /** Runs a command, again if its reply is lost. It must be safe to run twice, unless `once` is set. */
  async request<T>(command: (client: Client) => Promise<T>, options: RequestOptions = {}): Promise<T> {
    const { deadline = this.deadlines.in(this.options.timeoutMs), once } = options;
    let mayHaveRun = false;
    let fault: Error | undefined;
    for (let attempt = 1; !this.deadlines.hasPassed(deadline); attempt++) {
      let isSent = false;
      try {
        while (!this.#isReady || !this.#client) await this.#nextAttempt(deadline);
        isSent = true;
        return await this.deadlines.race(command(this.#client), deadline);
      } catch (error) {
        mayHaveRun ||= isSent && leavesDoubt(error);
        if (error === EXPIRED) break;
        if (!isPassing(error)) throw this.#refusal(error, mayHaveRun);
        // ioredis's words for a dropped link tell a user nothing.
        fault = isFromRedis(error) ? error : tlsCauseOf(error);
        if (this.#client instanceof Cluster && this.#isReady) this.#client.refreshSlotsCache();
        if (once && mayHaveRun) break;
        // The clock of deadlines runs only during a race.
        await this.deadlines.race(sleep(retryDelayMs(attempt)), FOREVER);
      }
    }
    const { label } = this.address;
    const isSlow = this.#isReady && !fault;
    const reason = isSlow ? `Redis at ${label} did not confirm the call.` : noAnswer(label, fault ?? this.#fault);
    throw new NoReplyError(reason, mayHaveRun);
  }

  /** Drops the link. Requests that still wait reject with `ClosedError`. */
  close(): void {
    this.#isClosed = true;
    this.#client?.disconnect();
    this.#endAttempt(false);
  }

  async #nextAttempt(deadline: Deadline): Promise<void> {
    if (this.#isClosed) throw new ClosedError('the app is closed. Make a new App to use Redis again.');
    this.#client ??= this.#open();
    const { promise, resolve } = deferred();
    this.#waiting.add(resolve);
    await this.deadlines.race(promise, deadline).finally(() => this.#waiting.delete(resolve));
    if (this.#fault instanceof ConnectError) throw this.#fault;
  }

  #open(): Client {
    const client = createClient(this.address, patienceOf(this.options));
    const noteHandshake = (error: Error): void => {
      this.#fault = explainHandshake(error, this.address.label) ?? error;
    };
    const events: EventEmitter = client;
    events.on('error', (error: Error & { lastNodeError?: Error }) => {
      // A Cluster reports the telling error for a node first, and a vague one for itself after.
      if (!(client instanceof Cluster && this.#fault instanceof ConnectError))
        noteHandshake(error.lastNodeError ?? error);
      if (client.status !== 'connecting') return;
      // Sentinels that do not answer are tried again without any socket closing.
      if (error.message.startsWith('All sentinels')) this.#fault = anyTlsFailure(client) ?? this.#fault;
      this.#endAttempt(false);
    });
    events.on('node error', (error: Error) => {
      // While the Cluster is up, its check says what is wrong with it.
      if (client.status !== 'ready') noteHandshake(error);
    });
    events.on('close', () => {
      const isUnexplained = client instanceof Cluster && !this.#isReady && !(this.#fault instanceof ConnectError);
      if (isUnexplained) this.#fault = anyTlsFailure(client) ?? this.#fault;
      this.#endAttempt(false);
    });
    events.on('ready', () => this.#greet(client));
    return client;
  }

  async #greet(client: Client): Promise<void> {
    try {
      // Asked for a database that does not exist, ioredis carries on in database 0.
      const db = this.address.kind === 'server' && this.address.options.db;
      if (db) await client.select(db);
      if (!this.#isChecked) await this.options.check?.(client);
    } catch (error) {
      this.#fault = isPassing(error) ? (error as Error) : explainRefusal(error, this.address.label);
      this.#endAttempt(false);
      // The server may be put right, so look again in a while.
      const retry = (): unknown => client.status === 'ready' && !this.#isReady && this.#greet(client);
      // A Cluster client connects to a node again only when it reads the slots again.
      if (client instanceof Cluster && error instanceof TlsError) client.refreshSlotsCache();
      setTimeout(retry, 250).unref();
      return;
    }
    if (this.#isClosed || client.status !== 'ready') return;
    this.#isChecked = true;
    this.#fault = undefined;
    this.#endAttempt(true);
    this.emit('ready', client);
  }

  #refusal(error: unknown, mayHaveRun: boolean): Error {
    const refusal = explainRefusal(error, this.address.label);
    if (!mayHaveRun || refusal instanceof ClosedError) return refusal;
    // That a copy was refused says nothing of the command whose reply was lost.
    return new NoReplyError(`a reply was lost, and then: ${refusal.message}`, true);
  }

  #endAttempt(isReady: boolean): void {
    this.#isReady = isReady;
    for (const wake of this.#waiting) wake();
  }
}

/** A request that meets a dead socket, as in a function that has just thawed, keeps half its time for a new one. */
function patienceOf({ timeoutMs, silenceMs }: ConnectionOptions): Patience {
  if (silenceMs !== undefined) return { silenceMs, afterIdleMs: silenceMs };
  return { silenceMs: SILENCE_MS, afterIdleMs: Math.min(SILENCE_MS, Math.max(SHORTEST_SILENCE_MS, timeoutMs / 2)) };
}

function tlsCauseOf(error: unknown): TlsError | undefined {
  return types.isNativeError(error) && error.cause instanceof TlsError ? error.cause : undefined;
}
