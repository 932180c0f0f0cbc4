import { existsSync } from 'node:fs';
import { Worker as Thread } from 'node:worker_threads';
import { isPlain } from '../batch/codec.js';
import { ConnectError, OptionError } from '../batch/errors.js';
import { leaseThreadSource } from './lease-source.cjs';
import type { HeartbeatReply, LeasedTask, LeaseNews, LeaseOrders } from './lease-thread.js';

/** Who hears from the lease thread. */
export interface LeaseListener {
  onReply(task: string, reply: HeartbeatReply): void;
  onError(error: unknown): void;
}

// Sheaf sets these itself, so the thread loses nothing by not getting them.
const OVERRIDDEN = /Strategy$|^reconnectOnError$/;
// The build puts it beside the file that holds this module.
const THREAD_FILE = './lease-thread.cjs';
const RESTART_MS = 250;
const PULSE_MS = 120;

/** Runs the lease thread, and starts it again if it dies. */
export class Leases {
  /** Heartbeats are reaching Redis. */
  isHealthy = false;
  readonly #orders: LeaseOrders;
  #thread: Thread | undefined;
  #pulser: NodeJS.Timeout | undefined;
  #isStopped = false;

  constructor(
    orders: Omit<LeaseOrders, 'tasks' | 'pulse'>,
    private readonly listener: LeaseListener,
  ) {
    const pulse = new Int32Array(new SharedArrayBuffer(4));
    this.#orders = { ...orders, address: sendable(orders.address, ''), tasks: [], pulse };
  }

  add(task: LeasedTask): void {
    this.#orders.tasks.push(task);
    this.#thread?.postMessage(task);
  }

  /** Resolves after the first heartbeat. */
  start(): Promise<void> {
    this.#pulser ??= setInterval(() => Atomics.add(this.#orders.pulse, 0, 1), PULSE_MS).unref();
    return new Promise((resolve, reject) => {
      let onError = (error: unknown): void => reject(error);
      const thread = startThread(this.#orders);
      this.#thread = thread;
      thread.on('message', (news: LeaseNews) => {
        if (news.kind === 'reply') return this.listener.onReply(news.task, news.reply);
        this.isHealthy = !news.error;
        if (news.error) onError(new ConnectError(`leases are not being renewed: ${news.error.message}`));
        onError = this.listener.onError;
        resolve();
      });
      thread.on('error', (error) => onError(error));
      thread.on('exit', () => {
        this.isHealthy = false;
        setTimeout(() => this.#isStopped || this.start().catch(this.listener.onError), RESTART_MS).unref();
      });
    });
  }

  async stop(): Promise<void> {
    this.#isStopped = true;
    clearInterval(this.#pulser);
    await this.#thread?.terminate();
  }
}

/** Starts the thread from its file. A bundled program has no such file, and starts it from the text that it carries. */
function startThread(workerData: LeaseOrders): Thread {
  // The process's own flags, such as a loader, are not for this thread.
  const options = { workerData, execArgv: [] };
  // In a bundle, the URL may be empty.
  const file = import.meta.url && new URL(THREAD_FILE, import.meta.url);
  if (file && existsSync(file)) return new Thread(file, options);
  return new Thread(leaseThreadSource(), { ...options, eval: true });
}

/** Copies connection options for the thread, which cannot be sent functions or native objects. */
function sendable<T>(value: T, path: string): T {
  if (typeof value !== 'function' && (typeof value !== 'object' || value === null || ArrayBuffer.isView(value)))
    return value;
  if (Array.isArray(value)) return value.map((item) => sendable(item, path)) as T;
  if (!isPlain(value)) {
    throw new OptionError(
      `broker: a worker renews its leases on a thread, which cannot be sent "${path}". ` +
        'Use plain data instead, such as tls.servername, tls.ca or a natMap object.',
    );
  }
  const entries = Object.entries(value).filter(([name]) => !OVERRIDDEN.test(name));
  return Object.fromEntries(entries.map(([name, item]) => [name, sendable(item, name)])) as T;
}
