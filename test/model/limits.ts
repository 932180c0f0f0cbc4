// What the manual says of limits and throttles: how many requests may start now, and which batches are sure to fit.
import type { Model } from './model.js';
import { mayShareBuffer } from './order.js';
import type { Batch, Options, Rates, Request } from './terms.js';

/** Stands for the whole task where a key could stand. */
export const WHOLE_TASK = '*';

/** The most requests that a batch of this key may start with now. */
export function room(model: Model, key: string | undefined): number {
  const { requests = Infinity, batches = Infinity } = ratesOf(model, key);
  const spent = used(model, key);
  return spent.batches >= batches ? 0 : Math.max(0, requests - spent.requests);
}

/** How much has started in the window that counts this key. */
export function used(model: Model, key: string | undefined): Required<Rates> {
  const lastDayOutside = model.today - (model.limit?.windowDays ?? 0);
  const starts = model.starts.filter(({ scope, day }) => scope === scopeOf(model, key) && day > lastDayOutside);
  return { requests: starts.reduce((sum, { count }) => sum + count, 0), batches: starts.length };
}

export function isResting({ rests, today }: Model, key: string | undefined): boolean {
  return [WHOLE_TASK, key].some((scope) => scope !== undefined && (rests.get(scope) ?? 0) > today);
}

/** Whether no limit and no rest can keep these workers from taking a whole batch from a request's buffer. */
export function isSureToFit(model: Model, request: Request, workers: Options[]): boolean {
  if (isResting(model, request.key)) return false;
  const flushEvery = Math.max(...workers.map((options) => options.flushEvery));
  const waiting = model.takeable();
  // Under a limit on the whole task, a key waits while it is the turn of another whose batch does not fit.
  return (model.limit?.kind === 'key' ? [request] : waiting).every((one) => {
    const { length } = waiting.filter((other) => mayShareBuffer(one, other));
    const whole = Math.min(flushEvery, length, ratesOf(model, one.key).requests ?? Infinity);
    return whole <= room(model, one.key);
  });
}

/** Whether a limit can be why a short batch has left some of its buffer behind. */
export function mayBeCut(model: Model, taken: Request[], left: Request[], own: Options): boolean {
  const buffer = [...taken, ...left];
  const spare = room(model, taken[0]?.key) - Math.min(own.flushEvery, buffer.length);
  if (model.limit?.kind !== 'shared') return spare < 0;
  // A worker reserves from a shared limit for what is waiting, and only then takes. So another worker may be holding
  // part of the room, and more requests may have come in between.
  const reserved = model.liveOptions().reduce((sum, other) => sum + (other === own ? 0 : other.flushEvery), 0);
  const earlier = buffer.filter(
    ({ arrivalDay, releaseDay = 0 }) => Math.max(arrivalDay, releaseDay) <= model.dayBefore,
  );
  return spare < reserved || taken.length >= earlier.length;
}

/** Counts a batch against the limit. Nothing gives that back, not even a throttle. */
export function spend(model: Model, { key, serials }: Batch): void {
  model.starts.push({ scope: scopeOf(model, key), count: serials.length, day: model.today });
}

/** Rests the task or one key. A longer rest stands. */
export function rest(model: Model, scope: string, days: number): void {
  model.rests.set(scope, Math.max(model.rests.get(scope) ?? 0, model.today + days));
}

function ratesOf(model: Model, key: string | undefined): Rates {
  return { ...model.limit?.rates, ...model.overrides.get(scopeOf(model, key)) };
}

function scopeOf({ limit }: Model, key: string | undefined): string {
  return limit?.kind === 'key' ? String(key) : WHOLE_TASK;
}
