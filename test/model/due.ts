// The flush rule: when a buffer is sure to be due, and when it only may be.
import { isResting, isSureToFit, room } from './limits.js';
import type { Model } from './model.js';
import { mayShareBuffer, shareBuffer } from './order.js';
import type { Options, Request } from './terms.js';

/** Finds requests, among those given, that are certain to make a buffer due for all these workers, and are not held back. */
export function dueBuffer(model: Model, waiting: Request[], workers: Options[]): Request[] | undefined {
  for (const request of waiting) {
    const buffer = waiting.filter((other) => other === request || shareBuffer(request, other));
    const mayBeLocked = model.batches.some(
      ({ worker, key }) =>
        [model.optionsOf(worker), ...workers].some(({ exclusive }) => exclusive) &&
        (request.buffer !== 'keyed' || key === undefined || key === request.key),
    );
    const isFlushed = buffer.some(
      ({ flush, sharedFlush }) => flush === 'applies' || (sharedFlush === 'applies' && request.buffer === 'shared'),
    );
    const isDueForAll = workers.every((options) => isDue(model, buffer, options) || isQuiet(model, request, options));
    if (!mayBeLocked && (isFlushed || isDueForAll) && isSureToFit(model, request, workers)) return buffer;
  }
  return undefined;
}

/** Whether a worker might be taking a batch at this moment, for all that the model knows. */
export function mayBeTaking(model: Model): boolean {
  const waiting = model.takeable().filter(({ key }) => !isResting(model, key) && room(model, key) > 0);
  const mayBeDue = (request: Request): boolean => {
    const buffer = waiting.filter((other) => mayShareBuffer(request, other));
    return (
      mayBeFlushed(buffer) ||
      model.liveOptions().some((options) => isDue(model, buffer, options) || mayBeQuiet(model, [request], options))
    );
  };
  return !model.isPaused && waiting.some(mayBeDue);
}

export function isDue(model: Model, buffer: Request[], { flushEvery, intervalDays }: Options): boolean {
  return buffer.length >= flushEvery || buffer.some(({ firstReadyDay }) => firstReadyDay + intervalDays <= model.today);
}

export function mayBeFlushed(buffer: Request[]): boolean {
  return buffer.some(({ flush, sharedFlush, buffer }) => flush ?? (sharedFlush && buffer !== 'keyed'));
}

/** None of these requests has arrived within `flushQuiet`. */
export function mayBeQuiet({ today }: Model, requests: Request[], { quietDays = Infinity }: Options): boolean {
  return requests.every(({ arrivalDay }) => arrivalDay + quietDays <= today);
}

/** Nothing at all has arrived in a request's buffer within `flushQuiet`, not even a request that has left it since. */
function isQuiet({ arrivals, today }: Model, request: Request, { quietDays = Infinity }: Options): boolean {
  const past = arrivals.filter(({ key, day }) => day <= today && (request.buffer !== 'keyed' || key === request.key));
  return past.every(({ day }) => day + quietDays <= today);
}
