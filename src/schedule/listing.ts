import type { Broker } from '../store/broker.js';
import * as scripts from '../store/scripts.js';
import type { Schedule } from './options.js';
import { nextTick, type Timetable } from './timetable.js';

/** A schedule that workers follow. */
export interface ScheduleStatus {
  name: string;
  task: string;
  action: 'call' | 'flush';
  cron: string | null;
  /** In seconds. */
  every: number | null;
  timezone: string;
  /** It is in the past while no worker runs. */
  nextRun: Date;
  lastRun: Date | null;
}

/** A schedule as lua/schedule.lua gives it. */
interface StoredSchedule {
  name: string;
  spec: string;
  firedUpTo: number;
  firedAt?: number;
}

type Spec = Timetable & Pick<ScheduleStatus, 'action'>;

/** What is stored of a schedule, so that it can be listed without its code. */
export function encodeSpec({ timetable, requestFor }: Schedule): string {
  return JSON.stringify({ ...timetable, action: requestFor ? 'call' : 'flush' } satisfies Spec);
}

/** Reads the schedules of all tasks, the next to run first. */
export async function listSchedules(broker: Broker): Promise<ScheduleStatus[]> {
  const ofTask = async (task: string): Promise<ScheduleStatus[]> => {
    const { schedules } = await broker.store(task).run(scripts.schedules, { sweeps: false, inCode: [] });
    return schedules.map((json) => present(task, JSON.parse(json)));
  };
  const schedules = await Promise.all((await broker.taskNames()).map(ofTask));
  return schedules.flat().sort((a, b) => Number(a.nextRun) - Number(b.nextRun) || a.name.localeCompare(b.name));
}

function present(task: string, { name, spec: text, firedUpTo, firedAt }: StoredSchedule): ScheduleStatus {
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
  };
}
