// What workers may do, and what they must. The rest is left to the engine: which worker takes, which due key goes
// first, and whether a buffer is flushed when it is due for only some of the workers.
import type { Batch, Model, Options, Request } from './model.js';

/** Something that a worker did of its own accord. `retries` has an entry for each request of the batch. */
export type Sighting = { kind: 'batch'; batch: Batch; retries: number[] } | { kind: 'expired'; serial: number };

/** The engine and the model disagree. */
export class Difference extends Error {}

/** Tells the model what workers did, in an order in which all of it is allowed. It throws if there is none. */
export function follow(model: Model, sightings: Sighting[]): void {
  // Two workers' handlers need not start in the order of their takes.
  let left = sightings.filter((sighting) => sighting.kind === 'batch');
  while (left[0]) {
    const next = left.find(({ batch, retries }) => !objectionTo(model, batch, retries));
    const { batch, retries } = next ?? left[0];
    if (!next) throw new Difference(`the batch [${batch.serials}] ${objectionTo(model, batch, retries)}`);
    model.take(batch);
    left = left.filter((sighting) => sighting !== next);
  }
  for (const { serial } of sightings.filter((sighting) => sighting.kind === 'expired')) {
    const request = model.requests.find((request) => request.serial === serial);
    if (!request) continue;
    if (request.batch !== undefined) throw new Difference(`request ${serial} was dropped while it ran`);
    if (!model.hasExpired(request)) throw new Difference(`request ${serial} was dropped before it had expired`);
    model.expire(request);
  }
}

/** Throws if a buffer is due for every live worker and no lock is in its way. Call it only if a slot is free. */
export function checkNothingIsDue(model: Model): void {
  if (model.isPaused) return;
  const live = model.liveOptions();
  const waiting = model.inStage('waiting');
  for (const request of waiting) {
    const buffer = waiting.filter((other) => other === request || shareBuffer(request, other));
    const mayBeLocked = model.batches.some(
      ({ worker, key }) =>
        [model.optionsOf(worker), ...live].some(({ exclusive }) => exclusive) &&
        (request.buffer !== 'keyed' || key === undefined || key === request.key),
    );
    const isFlushed = buffer.some(({ flush }) => flush === 'applies');
    if (!mayBeLocked && (isFlushed || live.every((options) => isDue(model, buffer, options)))) {
      throw new Difference(`the requests [${buffer.map(({ serial }) => serial)}] are due, and no worker takes them`);
    }
  }
}

/** Says why a batch could not be taken now, if it could not. */
function objectionTo(model: Model, batch: Batch, retries: number[]): string | undefined {
  const options = model.optionsOf(batch.worker);
  if (!options?.isLive) return 'was taken by a worker that is not live';
  if (model.isPaused) return 'was taken under a pause';
  if (batch.serials.length === 0) return 'is empty';
  if (batch.serials.length > options.flushEvery) return 'is larger than flushEvery';
  const holdsLock = ({ worker, key }: Batch): boolean => model.optionsOf(worker).exclusive && key === batch.key;
  if (options.exclusive && model.batches.some(holdsLock)) return 'took a lock that another batch holds';

  let left = model.inStage('waiting');
  // Expired requests leave a batch short, and a buffer whose members are in doubt has no known size.
  const isSizeKnown = left.every((request) => !model.hasExpired(request) && request.buffer !== 'unsure');
  const taken: Request[] = [];
  for (const [index, serial] of batch.serials.entries()) {
    const request = left.find((request) => request.serial === serial);
    if (!request) return `has ${serial}, which is not waiting`;
    if (model.hasExpired(request)) return `has ${serial}, which has expired`;
    if (options.isKeyed && request.key !== batch.key) return `has ${serial}, which is of another key`;
    if (request.retries !== retries[index]) return `gives ${serial} ${retries[index]} retries, not ${request.retries}`;
    left = left.filter((other) => other !== request);
    const older = left.find(
      (other) => shareBuffer(request, other) && !model.hasExpired(other) && isOlder(other, request),
    );
    if (older) return `has ${serial} ahead of ${older.serial}, which is older`;
    taken.push(request);
  }

  if (taken.length === options.flushEvery || !isSizeKnown) return undefined;
  const isFlushed = taken.some(({ flush }) => flush);
  if (!isFlushed && ![...model.workers.values()].some((any) => isDue(model, taken, any))) {
    return 'was taken before it was due for any worker';
  }
  // A key's batch need not wait for a request to be filed that became ready only after the batch was due.
  const dueDay = Math.min(...taken.map(({ firstReadyDay }) => firstReadyDay)) + options.intervalDays;
  const isInTime = (other: Request): boolean => !options.isKeyed || (!isFlushed && other.readyDay < dueDay);
  const missed = left.find((other) => shareBuffer(taken[0] as Request, other) && isInTime(other));
  return missed && `is short, though ${missed.serial} was waiting`;
}

function isDue(model: Model, buffer: Request[], { flushEvery, intervalDays }: Options): boolean {
  return buffer.length >= flushEvery || buffer.some(({ firstReadyDay }) => firstReadyDay + intervalDays <= model.today);
}

/** Whether two requests are certain to wait in the same buffer. */
function shareBuffer(one: Request, other: Request): boolean {
  return one.buffer === other.buffer && (one.buffer === 'shared' || (one.buffer === 'keyed' && one.key === other.key));
}

/** Whether one request is certain to have become ready before another. */
function isOlder(one: Request, other: Request): boolean {
  if (one.readyDay !== other.readyDay) return one.readyDay < other.readyDay;
  return one.turn !== undefined && other.turn !== undefined && one.turn < other.turn;
}
