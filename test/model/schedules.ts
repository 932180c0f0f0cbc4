// What the manual says of saved schedules. One with a period of n days ticks in the night before every nth day.
import type { Model } from './model.js';
import { type ScheduleOptions, serialOfTick } from './terms.js';

/** A schedule that keeps its period loses no tick. Otherwise its first tick is the first after the save. */
export function save(model: Model, options: ScheduleOptions): void {
  const old = model.schedules.find(({ name }) => name === options.name);
  const nextDay = old?.periodDays === options.periodDays ? old.nextDay : dayOfNextTick(model, options);
  remove(model, options.name);
  model.schedules.push({ ...options, nextDay, skipped: old?.skipped ?? 0, lastId: old?.lastId });
}

/** Gives whether there was such a schedule. */
export function remove(model: Model, name: string): boolean {
  const { length } = model.schedules;
  model.schedules = model.schedules.filter((schedule) => schedule.name !== name);
  return model.schedules.length < length;
}

/** Makes one request or one skip for each schedule that is due, however many ticks it has missed. Gives whether any was. */
export function fireTicks(model: Model): boolean {
  if (model.liveOptions().length === 0) return false;
  const due = model.schedules.filter(({ nextDay }) => nextDay <= model.today);
  for (const schedule of due) {
    if (schedule.overlap === 'skip' && model.requests.some(({ id }) => id === schedule.lastId)) {
      schedule.skipped++;
    } else {
      const serial = serialOfTick(schedule.serial, schedule.nextDay);
      schedule.lastId = `r${serial}`;
      // It is ready today, in no known order with others that became so.
      model.send({ serial, id: schedule.lastId, key: schedule.key, priority: schedule.priority, etaDay: model.today });
    }
    schedule.nextDay = dayOfNextTick(model, schedule);
  }
  return due.length > 0;
}

function dayOfNextTick({ today }: Model, { periodDays }: ScheduleOptions): number {
  return today - (today % periodDays) + periodDays;
}
