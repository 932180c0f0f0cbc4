import { type ChildProcess, fork } from 'node:child_process';
import { setTimeout as sleep } from 'node:timers/promises';
import { CommandError, EXIT } from '../exit.js';
import { span } from '../text.js';
import type { ChildMessage, ChildState, SupervisorMessage } from './child.js';
import { type Health, LEAVING_MS, type WorkerFlags } from './lifecycle.js';
import type { Reporter } from './reports.js';
import { KILL_REASON_FD } from './watchdog.js';

const FIRST_BACKOFF_MS = 250;
const LONGEST_BACKOFF_MS = 30_000;
// A process that lasts this long was not failing as it started, so its backoff begins afresh.
const STEADY_MS = 10_000;

/** How a child ended. */
interface ChildExit {
  reason: CommandError;
  pid: number | undefined;
  /** It had an uncaught error, or one of its `onClose()` functions failed. */
  hasFailed: boolean;
}

/** Keeps a number of worker processes running. */
export class Supervisor implements Health {
  /** In a burst, the ids of its children's workers, those that have died included. */
  readonly ids = new Set<string>();
  /** Each live child, and what it last said of itself. */
  readonly #children = new Map<ChildProcess, ChildState>();
  readonly #stopping = new AbortController();
  readonly #restartLoops: Promise<void>[] = [];

  constructor(
    private readonly count: number,
    private readonly flags: WorkerFlags,
    private readonly report: Reporter,
  ) {}

  /** One healthy child is enough, since the others are being replaced. */
  get isHealthy(): boolean {
    return !this.#stopping.signal.aborted && [...this.#children.values()].some((health) => health.isHealthy);
  }

  get isBusy(): boolean {
    return [...this.#children.values()].some((state) => state.isBusy);
  }

  /** The stuck batches of all children. */
  get stuck(): Health['stuck'] {
    return [...this.#children.values()].flatMap((health) => health.stuck);
  }

  /** Resolves once every child is ready. If a child fails before it is ready, this stops the others and rejects. */
  async start(): Promise<void> {
    process.on('exit', () => this.#killAll());
    const starts = Array.from({ length: this.count }, () => {
      return new Promise<void>((onReady, onFailed) => this.#restartLoops.push(this.#keepRunning(onReady, onFailed)));
    });
    await Promise.all(starts).catch(async (error) => {
      await this.stop();
      throw error;
    });
  }

  async stop(): Promise<void> {
    this.#stopping.abort();
    for (const child of this.#children.keys()) tell(child, { kind: 'stop' });
    // A child whose event loop is blocked cannot keep its own deadline.
    const killLate = (): void => {
      this.report({
        kind: 'log',
        level: 'error',
        message: 'killing the worker processes that missed the shutdown deadline.',
      });
      this.#killAll();
    };
    const killer = setTimeout(killLate, this.flags.shutdownTimeout * 1000 + LEAVING_MS);
    await Promise.all(this.#restartLoops);
    clearTimeout(killer);
  }

  /** Runs one child after another, until the supervisor stops. */
  async #keepRunning(onReady: () => void, onFailed: (error: Error) => void): Promise<void> {
    const { signal } = this.#stopping;
    let hasStarted = false;
    for (let backoffMs = FIRST_BACKOFF_MS; !signal.aborted; backoffMs = Math.min(backoffMs * 2, LONGEST_BACKOFF_MS)) {
      const forkedAtMs = performance.now();
      const { reason, pid, hasFailed } = await this.#runChild(() => {
        hasStarted = true;
        onReady();
      });
      if (signal.aborted) {
        // No other child takes this one's place, so the command fails as a single process would.
        if (hasFailed) process.exitCode ||= EXIT.failed;
        return;
      }
      if (!hasStarted) return onFailed(reason);
      if (performance.now() - forkedAtMs > STEADY_MS) backoffMs = FIRST_BACKOFF_MS;
      const message = `${reason.message} Another starts in ${span(backoffMs / 1000)}.`;
      this.report({ kind: 'log', level: 'error', message, details: { pid, restartIn: backoffMs / 1000 } });
      await sleep(backoffMs, undefined, { signal }).catch(() => {});
    }
  }

  /** Runs a child to its end, and gives the reason for that. */
  #runChild(onReady: () => void): Promise<ChildExit> {
    const child = fork(new URL('./child.js', import.meta.url), [String(process.pid)], {
      stdio: ['ignore', 'inherit', 'inherit', 'ipc', 'pipe'],
    });
    const { pid } = child;
    let failure: CommandError | undefined;
    let hadUncaught = false;
    this.#children.set(child, { isHealthy: false, isBusy: true, stuck: [] });
    child.on('message', (received: { sheaf?: string }) => {
      // The user's own code may send messages too, as it would to a process manager.
      if (typeof received?.sheaf !== 'string') return;
      const message = JSON.parse(received.sheaf) as ChildMessage;
      switch (message.kind) {
        case 'listening':
          return tell(child, this.#stopping.signal.aborted ? { kind: 'stop' } : { kind: 'start', flags: this.flags });
        case 'joining':
          return this.flags.burst && this.ids.add(message.workerId);
        case 'ready':
          return onReady();
        case 'state':
          return this.#children.has(child) && this.#children.set(child, message.state);
        case 'failed':
          failure = new CommandError(message.message, message.exitCode);
          return;
        case 'uncaught':
          hadUncaught = true;
          return this.report(message);
        default:
          return this.report(message);
      }
    });
    child.stdio?.[KILL_REASON_FD]?.on('data', (reason) => {
      failure = new CommandError(`worker process ${pid} was killed, because ${reason}.`, EXIT.failed);
    });
    child.on('error', (error) => {
      failure ??= new CommandError(`a worker process failed: ${error.message}.`, EXIT.failed);
    });
    return new Promise((resolve) => {
      child.on('close', (code, signal) => {
        this.#children.delete(child);
        const cause = hadUncaught ? ' after an uncaught error' : '';
        const how = signal ? `was killed by ${signal}` : `exited with code ${code}`;
        resolve({
          reason: failure ?? new CommandError(`worker process ${pid} ${how}${cause}.`, EXIT.failed),
          pid,
          hasFailed: hadUncaught || code === EXIT.failed,
        });
      });
    });
  }

  #killAll(): void {
    for (const child of this.#children.keys()) child.kill('SIGKILL');
  }
}

function tell(child: ChildProcess, message: SupervisorMessage): void {
  // A child that is disconnected is exiting, which its 'close' event reports.
  if (child.connected) child.send(message, () => {});
}
