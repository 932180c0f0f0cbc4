import { deferred } from '../batch/deferred.js';
import { NoReplyError } from '../broker/faults.js';
import { CallEncoder } from '../client/call.js';
import * as scripts from '../store/scripts.js';
import type { Service, ServiceContext } from '../worker/worker.js';
import { encodeSpec } from './listing.js';
import { requestOfTick, type Schedule } from './options.js';
import { nextTick, stepAt } from './timetable.js';

const RETRY_MS = 1_000;
// The wait after a tick that Redis did not let through.
const REFUSED_MS = 50;
const SWEEP_MS = 600_000;

/** Fires the schedules in an app's code. Every worker runs one, and Redis lets the first of them through at each tick. */
export class Scheduler implements Service {
  /** For each schedule that is followed, the latest time up to which its ticks were seen to have fired. */
  readonly #seenUpToMs = new Map<Schedule, number>();
  readonly #loops: Promise<void>[] = [];
  /** Each ends the wait of one loop. */
  readonly #alarms = new Set<() => void>();
  #isStopped = false;

  constructor(
    private readonly schedules: ReadonlyMap<string, Schedule>,
    private readonly context: ServiceContext,
  ) {}

  async start(): Promise<void> {
    // A Redis that is back may have forgotten ticks, and waits only a moment to be told of them.
    this.context.broker.connection.on('ready', this.#wakeAll);
    await this.refresh();
    // After one lease, the workers that this one replaces have stopped vouching for their schedules.
    const sweepsFromMs = performance.now() + this.context.leaseMs;
    const sweep = async (): Promise<number> => Math.max(sweepsFromMs - performance.now(), 0) || this.#sweep();
    this.#loops.push(this.#repeat(this.context.leaseMs, sweep));
  }

  async refresh(): Promise<void> {
    for (const schedule of this.schedules.values()) {
      if (this.#seenUpToMs.has(schedule)) continue;
      this.#seenUpToMs.set(schedule, 0);
      // The first look is awaited, so a tick that comes just after the start is not missed.
      const firstWaitMs = await this.#step(schedule).catch((error) => this.#retryAfter(error));
      this.#loops.push(this.#repeat(firstWaitMs, () => this.#step(schedule)));
    }
  }

  async stop(): Promise<void> {
    this.#isStopped = true;
    this.context.broker.connection.off('ready', this.#wakeAll);
    this.#wakeAll();
    await Promise.all(this.#loops);
  }

  /** Fires the schedule if it is due, and gives the wait until the next look. */
  async #step(schedule: Schedule): Promise<number> {
    const { broker, leaseMs } = this.context;
    const { name, task, timetable, call } = schedule;
    const after = (ms: number): number => nextTick(timetable, ms, name);
    const look = async (action: { ifUpToMs?: number; rewinds?: boolean; line?: string; rank?: number } = {}) => {
      const seenUpToMs = this.#seenUpToMs.get(schedule) ?? 0;
      const args = {
        name,
        spec: encodeSpec(schedule),
        leaseMs,
        seenUpToMs,
        rewinds: false,
        skips: schedule.overlap === 'skip',
        ...action,
      };
      const state = await broker.store(task).run(scripts.tick, args);
      this.#seenUpToMs.set(schedule, state.firedUpToMs);
      return state;
    };

    let state = await look();
    if (state.isNew) await broker.listTask(task);
    const { nowMs, firedUpToMs: ifUpToMs } = state;
    const step = stepAt(nowMs, ifUpToMs, after);
    if (step === 'rewind') state = await look({ ifUpToMs, rewinds: true });
    if (step === 'fire') {
      const request = call && requestOfTick(new CallEncoder(task, undefined, 'UTC'), name, call, after(ifUpToMs));
      state = await look({ ifUpToMs, line: request?.line, rank: request?.rank });
    }
    const waitMs = after(state.firedUpToMs) - state.nowMs;
    return waitMs > 0 ? Math.min(waitMs + 1, leaseMs / 3) : REFUSED_MS;
  }

  async #sweep(): Promise<number> {
    for (const task of this.context.taskNames()) {
      const inCode = [...this.schedules.values()].filter((schedule) => schedule.task === task).map(({ name }) => name);
      await this.context.broker.store(task).run(scripts.schedules, { sweeps: true, inCode });
    }
    return SWEEP_MS;
  }

  async #repeat(firstWaitMs: number, step: () => Promise<number>): Promise<void> {
    for (let waitMs = firstWaitMs; !this.#isStopped; ) {
      const { promise, resolve } = deferred();
      const timer = setTimeout(resolve, waitMs);
      this.#alarms.add(resolve);
      await promise;
      this.#alarms.delete(resolve);
      clearTimeout(timer);
      if (!this.#isStopped) waitMs = await step().catch((error) => this.#retryAfter(error));
    }
  }

  readonly #wakeAll = (): void => {
    for (const alarm of this.#alarms) alarm();
  };

  #retryAfter(error: unknown): number {
    // The worker already says when Redis is away.
    if (!(error instanceof NoReplyError)) this.context.onError(error);
    return RETRY_MS;
  }
}
