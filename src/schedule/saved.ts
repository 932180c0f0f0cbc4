// Schedules that are saved in Redis. Each is in the keys of its task, so that a tick is one step. Their names are listed
// apart, each with its task, since a name is all that a caller gives to remove one.
import { decodeValue, encodeValue } from '../batch/codec.js';
import { Pump } from '../batch/pump.js';
import { NoReplyError } from '../broker/faults.js';
import { CallEncoder } from '../client/call.js';
import type { Broker } from '../store/broker.js';
import { inPairs, type Values } from '../store/contract.js';
import * as scripts from '../store/scripts.js';
import type { Service, ServiceContext } from '../worker/worker.js';
import { encodeSpec, type Spec, type StoredSchedule } from './listing.js';
import { requestOfTick, type Schedule, type TickCall } from './options.js';
import { nextTick, stepAt } from './timetable.js';

type Tick = Values<typeof scripts.advanceSchedules.args>['ticks'][number];

// Redis's clock may be stepped meanwhile.
const LONGEST_WAIT_MS = 5_000;
// For a task with no saved schedule, should a notification be lost.
const POLL_MS = 60_000;
const HELD_MS = 50;
const BROKEN_MS = 60_000;

/** The list of names, and also the channel on which workers hear of a save. */
const namesKey = ({ settings }: Broker): string => `${settings.prefix}:schedules`;

// The list is in another slot than the schedules, and calls may cross or be cut off. So a name is listed both before and
// after its schedule is saved, and whoever unlists one looks again: a schedule that is saved is always listed.
function list(broker: Broker, name: string, task: string): Promise<unknown> {
  return broker.connection.request((client) => client.zadd(namesKey(broker), 0, `${name}\t${task}`));
}

async function tasksListing(broker: Broker, name: string): Promise<string[]> {
  const members = await broker.connection.request((client) =>
    client.zrangebylex(namesKey(broker), `[${name}\t`, `(${name}\n`),
  );
  return members.map((member) => member.slice(name.length + 1));
}

async function isSavedIn(broker: Broker, name: string, task: string): Promise<boolean> {
  return (await broker.store(task).run(scripts.hasSchedule, { name })).isSaved;
}

async function removeFrom(broker: Broker, name: string, task: string): Promise<boolean> {
  const { wasSaved } = await broker.store(task).run(scripts.removeSchedule, { name }, { replicated: true });
  await broker.connection.request((client) => client.zrem(namesKey(broker), `${name}\t${task}`));
  if (await isSavedIn(broker, name, task)) await list(broker, name, task);
  return wasSaved;
}

/** Saves a schedule, in the place of any that is saved under its name. */
export async function saveSchedule(broker: Broker, schedule: Schedule): Promise<void> {
  const { name, task, timetable, call } = schedule;
  const texts = {
    spec: encodeSpec(schedule),
    timetable: JSON.stringify(timetable),
    call: encodeValue(call ?? null, 'args'),
  };
  for (const other of await tasksListing(broker, name)) if (other !== task) await removeFrom(broker, name, other);
  await list(broker, name, task);
  await broker
    .store(task)
    .run(scripts.saveSchedule, { name, task, channel: namesKey(broker), ...texts }, { replicated: true });
  await list(broker, name, task);
  await broker.listTask(task);

  // Where calls have saved one name under several tasks at once, they all keep the same one.
  let isKept = false;
  const listing = await tasksListing(broker, name);
  for (const other of listing.length > 1 ? listing : []) {
    if (isKept) await removeFrom(broker, name, other);
    else isKept = await isSavedIn(broker, name, other);
  }
}

/** Removes a saved schedule, and gives whether there was one. */
export async function removeSchedule(broker: Broker, name: string): Promise<boolean> {
  let wasSaved = false;
  for (const task of await tasksListing(broker, name)) wasSaved = (await removeFrom(broker, name, task)) || wasSaved;
  return wasSaved;
}

/** Fires the saved schedules of a worker's tasks. Redis lets the first worker through at each tick. */
export class SavedScheduler implements Service {
  readonly #pumps = new Map<string, Pump>();
  /** For each task, the latest time at which all its ticks were seen to have fired. */
  readonly #seenUpToMs = new Map<string, number>();
  /** For each task, how far this worker has fired some of its schedules since then. Redis may forget that too. */
  readonly #firedUpToMs = new Map<string, Map<string, number>>();

  constructor(private readonly context: ServiceContext) {}

  get isBusy(): boolean {
    return [...this.#pumps.values()].some((pump) => !pump.isResting);
  }

  async start(): Promise<void> {
    const { broker } = this.context;
    await broker.subscriber.listen(namesKey(broker), this.#wake);
    // A Redis that is back may have forgotten ticks, and waits only a moment to be told of them.
    broker.connection.on('ready', this.#wakeAll);
    await this.refresh();
  }

  async refresh(): Promise<void> {
    const onError = (error: unknown): unknown => error instanceof NoReplyError || this.context.onError(error);
    for (const task of this.context.taskNames()) {
      if (this.#pumps.has(task)) continue;
      this.#pumps.set(task, new Pump(async (isStopping) => (isStopping ? Infinity : this.#step(task)), onError));
    }
  }

  async stop(): Promise<void> {
    const { broker } = this.context;
    broker.subscriber.forget(namesKey(broker), this.#wake);
    broker.connection.off('ready', this.#wakeAll);
    await Promise.all([...this.#pumps.values()].map((pump) => pump.stop()));
  }

  readonly #wakeAll = (): void => this.#wake();

  /** Has one task looked at, or all. */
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
      const { line, rank } = call ? requestOfTick(encoder, name, call, after(fromMs)) : ({} as Partial<Tick>);
      return { ...tick, fires: step === 'fire', firedUpToMs: nowMs, nextAtMs: after(nowMs), line, rank };
    } catch (error) {
      // Such as a time zone that this worker does not know. It must not hold up the others.
      this.context.onError(error);
      return { ...tick, nextAtMs: nowMs + BROKEN_MS };
    }
  }
}
