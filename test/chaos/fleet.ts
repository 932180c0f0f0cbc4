import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import type { RedisProxy } from '../support/proxy.js';
import { nowMs, type Span } from './journal.js';
import type { Deploy } from './workload.js';

/** The script behind the `jiti` command, which runs a TypeScript file. */
export const JITI = join(createRequire(import.meta.url).resolve('jiti/package.json'), '../lib/jiti-cli.mjs');

/** What a worker process is started with. */
export interface WorkerOrders extends Deploy {
  broker: string;
  /** The journal's folder. */
  journal: string;
  leaseMs: number;
}

/** A place for one worker process, with its own way to Redis. */
export class Machine {
  /** When each process that was ended on purpose was signalled, by its id. Only these may lose requests. */
  readonly endedAtMs = new Map<number, number>();
  /** When a process was frozen or cut off. */
  readonly absences: (Span & { pid: number })[] = [];
  /** When a process was frozen: from just before it was stopped until just before it was continued. */
  readonly freezes: (Span & { pid: number })[] = [];
  /** The signal or exit code of each process that ended by itself. */
  readonly crashes: string[] = [];
  #child: ChildProcess | undefined;
  #frozenAtMs = 0;
  #exited: Promise<unknown> = Promise.resolve();

  constructor(
    readonly proxy: RedisProxy,
    private readonly orders: Omit<WorkerOrders, 'broker' | 'version'>,
  ) {
    // A frozen process would not notice that its parent is gone.
    process.on('exit', () => this.signal('SIGKILL'));
  }

  /** Resolves once the worker has started. */
  async start(version: Deploy['version']): Promise<void> {
    const orders: WorkerOrders = { ...this.orders, version, broker: this.proxy.url };
    const child = fork(JITI, [join(import.meta.dirname, 'worker.ts'), JSON.stringify(orders)], {
      stdio: ['ignore', 'ignore', 'inherit', 'ipc'],
    });
    this.#child = child;
    this.#exited = once(child, 'exit').then(
      ([code, signal]) => this.#child === child && this.crashes.push(String(signal ?? code)),
    );
    await Promise.race([once(child, 'message'), this.#exited]);
  }

  signal(signal: NodeJS.Signals): void {
    this.#child?.kill(signal);
  }

  freeze(): void {
    this.#frozenAtMs = nowMs();
    this.signal('SIGSTOP');
  }

  thaw(): void {
    this.freezes.push({ pid: this.#child?.pid ?? 0, fromMs: this.#frozenAtMs, toMs: nowMs() });
    this.signal('SIGCONT');
  }

  async stop(signal: 'SIGKILL' | 'SIGTERM'): Promise<void> {
    this.signal(signal);
    this.#child = undefined;
    await this.#exited;
  }

  /** Ends the process, and starts another in its place. */
  async replace(signal: 'SIGKILL' | 'SIGTERM', version: Deploy['version']): Promise<void> {
    this.endedAtMs.set(this.#child?.pid ?? 0, nowMs());
    await this.stop(signal);
    await this.start(version);
  }

  /** Notes that the process has been away from Redis since `fromMs`. */
  noteAbsence(fromMs: number): void {
    this.absences.push({ pid: this.#child?.pid ?? 0, fromMs, toMs: nowMs() });
  }
}
