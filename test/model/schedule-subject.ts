// The real saved schedules of one seed's task. It acts and reads through the public API, and speaks in the model's terms.
import type { App } from 'sheaf';
import { type Args, DAY_MS, DAY_SECONDS } from './real.js';
import { type Schedule, type ScheduleOptions, serialOfTick } from './terms.js';

// Every period that is drawn divides this.
const CYCLE_MS = 6 * DAY_MS;

/**
 * The time at which day 0 starts in a seed with schedules. `every` ticks at its multiples since 1970, so this is noon
 * on a day when all periods have ticked. No tick is then near a day of the model's, or the hours of a wrong clock.
 */
export function noonOfNextCycle(): number {
  return Math.ceil(Date.now() / CYCLE_MS) * CYCLE_MS + DAY_MS / 2;
}

export class ScheduleSubject {
  /** @param startMs When day 0 starts, on Redis's clock. */
  constructor(
    private readonly caller: App,
    private readonly task: string,
    private readonly startMs: number,
  ) {}

  save({ name, serial, key, periodDays, overlap, priority }: ScheduleOptions): Promise<void> {
    const options = { task: this.task, args: [serial, key], every: periodDays * DAY_SECONDS, overlap, priority };
    return this.caller.saveSchedule(`${this.task}/${name}`, options);
  }

  remove(name: string): Promise<boolean> {
    return this.caller.removeSchedule(`${this.task}/${name}`);
  }

  async list(): Promise<Pick<Schedule, 'name' | 'overlap' | 'nextDay' | 'skipped'>[]> {
    const own = (await this.caller.schedules()).filter(({ task }) => task === this.task);
    return own.map(({ name, overlap, nextRun, skipped }) => {
      return { name: name.slice(this.task.length + 1), overlap, nextDay: this.#dayAfter(nextRun), skipped };
    });
  }

  /** The serial of any request. All the ticks of a schedule have the same arguments, so their times tell them apart. */
  serialOf({ args: [serial], headers }: { args: Args; headers: Readonly<Record<string, unknown>> }): number {
    return headers.scheduledAt instanceof Date ? serialOfTick(serial, this.#dayAfter(headers.scheduledAt)) : serial;
  }

  #dayAfter(tick: Date): number {
    return Math.ceil((tick.getTime() - this.startMs) / DAY_MS);
  }
}
