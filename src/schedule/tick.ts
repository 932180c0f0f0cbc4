// What a worker does at a tick, for schedules in code and saved ones alike.
import type { CallEncoder } from '../client/call.js';
import type { TickCall } from './options.js';
import { lastTick, nextTick, type Timetable } from './timetable.js';

/**
 * What to do now about a schedule whose ticks have fired up to a time. Ticks that were missed make one run.
 * @param after Gives the first tick after a time.
 */
export function stepAt(nowMs: number, firedUpToMs: number, after: (ms: number) => number): 'fire' | 'rewind' | 'wait' {
  if (after(firedUpToMs) <= nowMs) return 'fire';
  // Redis's clock has stepped back over several ticks. The schedule goes on, and does not wait for the clock to catch
  // up. A step over one tick is waited out, so a daily job does not run twice.
  return firedUpToMs > nowMs && after(after(nowMs)) <= firedUpToMs ? 'rewind' : 'wait';
}

/**
 * Makes the one request for the ticks after `firedUpToMs`, up to `nowMs`. An `expires` in seconds counts from the last
 * of them, so a reminder for 9:00 that expires in an hour is not sent by a worker that starts at noon.
 */
export function requestOfTick(
  encoder: CallEncoder,
  { name, timetable, call }: { name: string; timetable: Timetable; call: TickCall },
  firedUpToMs: number,
  nowMs: number,
): { line: string; rank: number | undefined } {
  const tickMs = nextTick(timetable, firedUpToMs, name);
  const { args, ...options } = call;
  if (typeof options.expires === 'number') {
    options.expires = new Date(lastTick(timetable, tickMs, nowMs, name) + Math.round(options.expires * 1000));
  }
  const { line, rank } = encoder.encode(args, {
    ...options,
    headers: { schedule: name, scheduledAt: new Date(tickMs) },
  });
  return { line, rank };
}
