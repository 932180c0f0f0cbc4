import { Pump } from '../batch/pump.js';
import { NoReplyError } from '../broker/faults.js';
import { CallEncoder } from '../client/call.js';
import * as scripts from '../store/scripts.js';
import type { Service, ServiceContext } from '../worker/worker.js';
import { encodeSpec } from './listing.js';
import type { Schedule } from './options.js';
import { requestOfTick, stepAt } from './tick.js';
import { nextTick } from './timetable.js';

// The wait after a tick that Redis did not let through.
const REFUSED_MS = 50;
const SWEEP_MS = 600_000;

/** Repeats a step of a scheduler until it is stopped. The step gives the wait until the next. */
export function repeat(context: ServiceContext, step: () => Promise<number>): Pump {
  // The worker already says when Redis is away.
  const onError = (error: unknown): unknown => error instanceof NoReplyError || context.onError(error);
  return new Pump(async (isStopping) => (isStopping ? Infinity : step()), onError);
}

/** Fires the schedules in an app's code. Every worker runs one, and Redis lets the first of them through at each tick. */
export class Scheduler implements Service {
  /** For each schedule that is followed, the latest time up to which its ticks were seen to have fired. */
  readonly #seenUpToMs = new Map<Schedule, number>();
  readonly #pumps: Pump[] = [];
  #isStopped = false;

  constructor(
    private readonly schedules: ReadonlyMap<string, Schedule>,
    private readonly context: ServiceContext,
  ) {}

  async start(): Promise<void> {
    // A Redis that has restarted may have forgotten which ticks have fired, and waits only a moment for workers to say.
    this.context.broker.connection.on('ready', this.#wakeAll);
    await this.refresh();
    // The first sweep waits for one lease, by when the workers that this one replaces no longer follow their schedules.
    const sweepsFromMs = performance.now() + this.context.leaseMs;
    this.#repeat(async () => Math.max(sweepsFromMs - performance.now(), 0) || this.#sweep());
  }

  async refresh(): Promise<void> {
    for (const schedule of this.schedules.values()) {
      if (this.#seenUpToMs.has(schedule)) continue;
      this.#seenUpToMs.set(schedule, 0);
      // The first look is awaited, so that a tick just after the start is not missed. If it fails, the next one says why.
      await this.#step(schedule).catch(() => {});
      this.#repeat(() => this.#step(schedule));
    }
  }

  async stop(): Promise<void> {
    this.#isStopped = true;
    this.context.broker.connection.off('ready', this.#wakeAll);
    await Promise.all(this.#pumps.map((pump) => pump.stop()));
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
      const encoder = new CallEncoder(task, undefined, 'UTC');
      state = await look({ ifUpToMs, ...(call && requestOfTick(encoder, { name, timetable, call }, ifUpToMs, nowMs)) });
    }
    const waitMs = after(state.firedUpToMs) - state.nowMs;
    return waitMs > 0 ? Math.min(waitMs + 1, leaseMs / 3) : REFUSED_MS;
  }

  /** Takes the schedules that no worker has in its code any longer off the list. */
  async #sweep(): Promise<number> {
    for (const task of this.context.taskNames()) {
      const inCode = [...this.schedules.values()].filter((schedule) => schedule.task === task).map(({ name }) => name);
      await this.context.broker.store(task).run(scripts.schedules, { sweeps: true, inCode });
    }
    return SWEEP_MS;
  }

  #repeat(step: () => Promise<number>): void {
    if (!this.#isStopped) this.#pumps.push(repeat(this.context, step));
  }

  readonly #wakeAll = (): void => {
    for (const pump of this.#pumps) pump.wake();
  };
}
