import { decodeValue } from '../batch/codec.js';
import type { Pump } from '../batch/pump.js';
import { CallEncoder } from '../client/call.js';
import { inPairs, type Values } from '../store/contract.js';
import * as scripts from '../store/scripts.js';
import type { Service, ServiceContext } from '../worker/worker.js';
import type { Spec, StoredSchedule } from './listing.js';
import type { TickCall } from './options.js';
import { namesKey } from './saved.js';
import { repeat } from './scheduler.js';
import { requestOfTick, stepAt } from './tick.js';
import { nextTick } from './timetable.js';

type Tick = Values<typeof scripts.advanceSchedules.args>['ticks'][number];

// A worker looks at least this often while a tick is to come, in case Redis's clock has stepped.
const LONGEST_WAIT_MS = 5_000;
// How often it looks at a task with no saved schedule, in case it missed the notification of a save.
const POLL_MS = 60_000;
// How often it asks again while Redis holds ticks back, as after a restart.
const HELD_MS = 50;
// How long a schedule is put off when this worker cannot work out its tick.
const BROKEN_MS = 60_000;

/** Fires the saved schedules of a worker's tasks. Redis lets the first worker through at each tick. */
export class SavedScheduler implements Service {
  readonly #pumps = new Map<string, Pump>();
  /** For each task, the latest time at which all its ticks were seen to have fired. */
  readonly #seenUpToMs = new Map<string, number>();
  /** For each task, the schedules that this worker has fired since that time, and when. */
  readonly #firedUpToMs = new Map<string, Map<string, number>>();

  constructor(private readonly context: ServiceContext) {}

  get isBusy(): boolean {
    return [...this.#pumps.values()].some((pump) => !pump.isResting);
  }

  async start(): Promise<void> {
    const { broker } = this.context;
    await broker.subscriber.listen(namesKey(broker), this.#wake);
    // As in `Scheduler`, a Redis that has restarted must hear at once which ticks have fired.
    broker.connection.on('ready', this.#wakeAll);
    await this.refresh();
  }

  async refresh(): Promise<void> {
    for (const task of this.context.taskNames()) {
      if (this.#pumps.has(task)) continue;
      const pump = repeat(this.context, () => this.#step(task));
      this.#pumps.set(task, pump);
    }
  }

  async stop(): Promise<void> {
    const { broker } = this.context;
    broker.subscriber.forget(namesKey(broker), this.#wake);
    broker.connection.off('ready', this.#wakeAll);
    await Promise.all([...this.#pumps.values()].map((pump) => pump.stop()));
  }

  readonly #wakeAll = (): void => this.#wake();

  /** Makes the worker look at the schedules of one task now, or of all. */
  readonly #wake = (task?: string): void => {
    for (const pump of task === undefined ? this.#pumps.values() : [this.#pumps.get(task)]) pump?.wake();
  };

  /** Fires the task's schedules that are due, and gives the wait until the next look. */
  async #step(task: string): Promise<number> {
    const store = this.context.broker.store(task);
    const { nowMs, waitMs, schedules } = await store.run(scripts.dueSchedules, {});
    if (schedules.length === 0) {
      this.#seenUpToMs.set(task, nowMs);
      this.#firedUpToMs.delete(task);
      return waitMs === undefined ? POLL_MS : Math.min(waitMs + 1, LONGEST_WAIT_MS);
    }
    const encoder = new CallEncoder(task, undefined, 'UTC');
    const ticks = inPairs(schedules).map(([entry, call]) =>
      this.#tickOf(task, JSON.parse(entry), call, nowMs, encoder),
    );
    const { isHeld } = await store.run(scripts.advanceSchedules, { ticks }, { replicated: true });
    if (isHeld) return HELD_MS;
    const fired = this.#firedUpToMs.get(task) ?? new Map<string, number>();
    for (const { name, version, fires } of ticks) if (fires) fired.set(`${version} ${name}`, nowMs);
    this.#firedUpToMs.set(task, fired);
    return 0;
  }

  #tickOf(task: string, entry: StoredSchedule, callText: string, nowMs: number, encoder: CallEncoder): Tick {
    const { name, version = '', firedUpTo: ifUpToMs } = entry;
    const spec: Spec = JSON.parse(entry.spec);
    const seenUpToMs = this.#firedUpToMs.get(task)?.get(`${version} ${name}`) ?? this.#seenUpToMs.get(task) ?? 0;
    const fromMs = seenUpToMs <= nowMs ? Math.max(ifUpToMs, seenUpToMs) : ifUpToMs;
    const skips = spec.overlap === 'skip';
    const tick = { name, version, ifUpToMs, seenUpToMs: fromMs, firedUpToMs: fromMs, fires: false, skips };
    try {
      const after = (ms: number): number => nextTick(spec, ms, name);
      const step = stepAt(nowMs, fromMs, after);
      if (step === 'wait') return { ...tick, nextAtMs: after(fromMs) };
      const call = step === 'fire' ? (decodeValue(callText) as TickCall | null) : null;
      const request = call && requestOfTick(encoder, { name, timetable: spec, call }, fromMs, nowMs);
      return { ...tick, fires: step === 'fire', firedUpToMs: nowMs, nextAtMs: after(nowMs), ...request };
    } catch (error) {
      // For example, this worker does not know the time zone. That must not hold up the other schedules.
      this.context.onError(error);
      return { ...tick, nextAtMs: nowMs + BROKEN_MS };
    }
  }
}
