import { anything, checkOptions, checkValue, is, label, record } from '../batch/check.js';
import { checkTaskName } from '../batch/definition.js';
import { OptionError } from '../batch/errors.js';
import { priorityOf, priorityRank } from '../batch/priority.js';
import { duration, type Seconds, timeZone } from '../batch/time.js';
import { CallEncoder, type CallOptions, expiry } from '../client/call.js';
import type { TaskClient } from '../client/task-client.js';
import { nextTick, type Timetable } from './timetable.js';

/**
 * The options of a schedule that calls a task.
 * @inline
 */
interface TickOptions extends Pick<CallOptions, 'kwargs' | 'expires' | 'priority'> {
  /** `'skip'` drops a tick if the schedule's previous request has not ended. Default: `'allow'`. */
  overlap?: 'allow' | 'skip';
}

/**
 * What a schedule does at each tick, and when it ticks.
 *
 * Give `task` to call a task, or `flush` to flush one. Give `cron` for a cron expression, or `every` for a period.
 * With `task`, the options `args`, `kwargs`, `expires` and `priority` are those of each call, and `overlap: 'skip'`
 * drops a tick if the schedule's previous request has not ended.
 */
export type ScheduleOptions<Args extends unknown[] = unknown[]> = (
  | ({ task: TaskClient<Args> | string; args?: NoInfer<Args>; flush?: never } & TickOptions)
  | { flush: { readonly name: string } | string; task?: never }
) &
  ({ cron: string; every?: never } | { every: Seconds; cron?: never }) & {
    /** The zone of `cron`. Default: the app's. */
    timezone?: string;
  };

/** A schedule once checked. */
export interface Schedule {
  readonly name: string;
  readonly task: string;
  readonly timetable: Timetable;
  readonly overlap: 'allow' | 'skip';
  /** A schedule that flushes makes no call. */
  readonly call: TickCall | undefined;
}

/** The call that each tick makes. It is all plain data, so that it can be saved. */
export interface TickCall extends Pick<CallOptions, 'kwargs' | 'priority'> {
  args: unknown[];
  /** Seconds, or a time. */
  expires?: number | Date;
}

/** Checks a schedule's name. */
export function checkScheduleName(name: unknown): string {
  return checkValue('schedule', 'the name', name, label(256));
}

const nameOf = (task: unknown): unknown =>
  typeof task === 'string' ? task : (task as { name?: unknown } | null)?.name;
const taskOrName = is('a task or its name', (value) => typeof nameOf(value) === 'string');

const CHECKS = {
  task: taskOrName,
  flush: taskOrName,
  args: is<unknown[]>('an array', Array.isArray),
  kwargs: record,
  cron: is<string>(
    'a cron expression of five fields, or six with seconds first, such as "0 9 * * 1-5"',
    (value) => typeof value === 'string' && /^\s*(@\w+|(\S+\s+){4,5}\S+)\s*$/.test(value),
  ),
  every: duration(50),
  timezone: timeZone,
  overlap: is<Schedule['overlap']>('"allow" or "skip"', (value) => value === 'allow' || value === 'skip'),
  expires: anything,
  priority: priorityRank,
};

/** Checks a schedule. */
export function defineSchedule(name: string, options: unknown, appTimezone: string): Schedule {
  const where = `schedule ${JSON.stringify(checkScheduleName(name))}`;
  const { task, flush, cron, every, timezone = appTimezone, ...ofCall } = checkOptions(where, options, CHECKS);
  if ((task === undefined) === (flush === undefined)) throw new OptionError(`${where}: give either task or flush.`);
  const { args, kwargs, expires, priority, overlap = 'allow' } = ofCall;
  if (flush !== undefined && Object.keys(ofCall).length > 0) {
    throw new OptionError(`${where}: a flush takes no ${args || kwargs ? 'arguments' : Object.keys(ofCall)[0]}.`);
  }
  if ((cron === undefined) === (every === undefined)) throw new OptionError(`${where}: give either cron or every.`);

  const timetable = every === undefined ? { cron: String(cron).trim(), timezone } : { everyMs: every, timezone };
  try {
    nextTick(timetable, Date.now(), name);
  } catch (cause) {
    throw new OptionError(`${where}: cron "${cron}" is not valid: ${(cause as Error).message}`, { cause });
  }

  const taskName = checkTaskName(nameOf(task ?? flush));
  const { afterMs, atMs } = expires === undefined ? {} : checkValue(where, 'expires', expires, expiry(timezone));
  const call: TickCall = { args: args ?? [] };
  if (kwargs) call.kwargs = kwargs;
  if (priority) call.priority = priorityOf(priority);
  if (expires !== undefined) call.expires = atMs === undefined ? Number(afterMs) / 1000 : new Date(atMs);
  // Arguments that cannot be sent are refused now, not at three in the morning.
  const headers = { schedule: name, scheduledAt: new Date() };
  new CallEncoder(taskName, undefined, timezone).encode(call.args, { kwargs, headers });
  return { name, task: taskName, timetable, overlap, call: flush === undefined ? call : undefined };
}
