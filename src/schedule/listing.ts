import { checkOptions, pageSize } from '../batch/check.js';
import type { Broker } from '../store/broker.js';
import { inPairs } from '../store/contract.js';
import * as scripts from '../store/scripts.js';
import type { Schedule } from './options.js';
import { nextTick, type Timetable } from './timetable.js';

/** A schedule that is in workers' code, or is saved. */
export interface ScheduleStatus {
  name: string;
  task: string;
  action: 'call' | 'flush';
  cron: string | null;
  /** In seconds. */
  every: number | null;
  timezone: string;
  /** The time of its next tick. If no worker is running to fire that tick, this may be in the past. */
  nextRun: Date;
  lastRun: Date | null;
  /** True if it was saved with `saveSchedule()`, and false if it is defined in code. */
  stored: boolean;
  overlap: Schedule['overlap'];
  /** How many ticks `overlap: 'skip'` has dropped. */
  skipped: number;
  /** When a tick was last dropped, or null if none was. */
  lastSkip: Date | null;
}

/** A schedule as lua/schedule.lua or lua/saved.lua gives it. */
export interface StoredSchedule {
  name: string;
  spec: string;
  firedUpTo: number;
  firedAt?: number;
  skipped?: number;
  skippedAt?: number;
  /** Only a saved schedule has a version. */
  version?: string;
}

/** What is stored of a schedule's options. */
export type Spec = Timetable & Pick<ScheduleStatus, 'action'> & { overlap?: 'skip' };

/** What is stored of a schedule, so that it can be listed without its code. */
export function encodeSpec({ timetable, call, overlap }: Schedule): string {
  return JSON.stringify({
    ...timetable,
    action: call ? 'call' : 'flush',
    overlap: overlap === 'skip' ? overlap : undefined,
  } satisfies Spec);
}

/**
 * Reads the schedules of all tasks, the next to run first.
 * With a `limit`, it reads at most that many saved ones from each task.
 */
export async function listSchedules(broker: Broker, options: unknown): Promise<ScheduleStatus[]> {
  const { limit } = checkOptions('app.schedules()', options, { limit: pageSize });
  const ofTask = async (task: string): Promise<ScheduleStatus[]> => {
    const store = broker.store(task);
    const { schedules: inCode } = await store.run(scripts.schedules, { sweeps: false, inCode: [] });
    const saved = new Map<string, string>();
    for (let cursor: string | undefined; cursor !== '0'; ) {
      const page = await store.run(scripts.savedSchedules, { cursor: cursor ?? '0', first: limit });
      for (const [name, json] of inPairs(page.schedules)) saved.set(name, json);
      cursor = page.cursor;
    }
    return [...inCode, ...saved.values()].map((json) => present(task, JSON.parse(json)));
  };
  const schedules = await Promise.all((await broker.taskNames()).map(ofTask));
  return schedules
    .flat()
    .sort((a, b) => Number(a.nextRun) - Number(b.nextRun) || a.name.localeCompare(b.name))
    .slice(0, limit);
}

function present(task: string, schedule: StoredSchedule): ScheduleStatus {
  const { name, spec: text, firedUpTo, firedAt, skipped = 0, skippedAt, version } = schedule;
  const spec: Spec = JSON.parse(text);
  return {
    name,
    task,
    action: spec.action,
    cron: 'cron' in spec ? spec.cron : null,
    every: 'everyMs' in spec ? spec.everyMs / 1000 : null,
    timezone: spec.timezone,
    nextRun: new Date(nextTick(spec, firedUpTo, name)),
    lastRun: firedAt === undefined ? null : new Date(firedAt),
    stored: version !== undefined,
    overlap: spec.overlap ?? 'allow',
    skipped,
    lastSkip: skippedAt === undefined ? null : new Date(skippedAt),
  };
}
