// What workers may do, and what they must. The rest is left to the engine: which worker takes, which of two equally
// urgent keys goes first, and whether a buffer that is due for only some of the workers is taken by one of them.
import { tend } from './campaigns.js';
import type { Model } from './model.js';
import { isEveryPlaceKnown, isMoreUrgent, noteTurns, objectionToOrder, shareBuffer } from './order.js';
import type { Batch, Options, Request } from './terms.js';

/** What a handler was told of one request. */
interface Told {
  retries: number;
  campaign: string | undefined;
}

interface BatchSighting {
  kind: 'batch';
  batch: Batch;
  /** It has an entry for each request of the batch. */
  told: Told[];
}

/** Something that a worker did of its own accord. */
export type Sighting = BatchSighting | { kind: 'expired'; serial: number };

/** The engine and the model disagree. */
export class Difference extends Error {}

/**
 * Tells the model what workers did, in an order in which all of it is allowed. It throws if there is none.
 * @param midPurge The sightings of which no order and no size is asked, since it is not known what else was waiting.
 */
export function follow(model: Model, sightings: Sighting[], midPurge: Sighting[] = []): void {
  const objection = (seen: BatchSighting): string | undefined => objectionTo(model, seen, midPurge.includes(seen));
  let left = sightings.filter((sighting) => sighting.kind === 'batch');
  // Two workers' handlers need not start in the order of their takes, and then nobody knows whose turn it is.
  const isOrderKnown = new Set(left.map(({ batch }) => batch.worker)).size <= 1;
  if (!isOrderKnown) model.forgetTurns();
  while (left[0]) {
    const next = left.slice(0, isOrderKnown ? 1 : undefined).find((seen) => !objection(seen));
    if (!next) throw new Difference(`the batch [${left[0].batch.serials}] ${objection(left[0])}`);
    const { batch } = next;
    const taken = batch.serials.map((serial) => withSerial(model, serial) as Request);
    if (isOrderKnown) noteTurns(model, taken);
    model.take(batch);
    left = left.filter((sighting) => sighting !== next);
  }
  for (const { serial } of sightings.filter((sighting) => sighting.kind === 'expired')) {
    const request = withSerial(model, serial);
    if (!request) continue;
    if (request.batch !== undefined) throw new Difference(`request ${serial} was dropped while it ran`);
    if (!model.hasExpired(request)) throw new Difference(`request ${serial} was dropped before it had expired`);
    model.drop(request);
    model.forgetTurns();
  }
  tend(model);
}

/** Throws if a buffer is due for every live worker and no lock is in its way. Call it only if a slot is free. */
export function checkNothingIsDue(model: Model): void {
  if (model.isPaused) return;
  const due = dueBuffer(model, model.takeable(), model.liveOptions());
  if (due) throw new Difference(`the requests [${due.map(({ serial }) => serial)}] are due, and no worker takes them`);
}

/** Finds requests, among those given, that are certain to make a buffer due for all these workers, and are not locked. */
function dueBuffer(model: Model, waiting: Request[], workers: Options[]): Request[] | undefined {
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
    if (!mayBeLocked && (isFlushed || workers.every((options) => isDue(model, buffer, options)))) return buffer;
  }
  return undefined;
}

/** Says why a batch could not be taken now, if it could not. */
function objectionTo(model: Model, { batch, told }: BatchSighting, isMidPurge: boolean): string | undefined {
  const options = model.optionsOf(batch.worker);
  if (!options?.isLive) return 'was taken by a worker that is not live';
  if (model.isPaused) return 'was taken under a pause';
  if (batch.serials.length === 0) return 'is empty';
  if (batch.serials.length > options.flushEvery) return 'is larger than flushEvery';
  const holdsLock = ({ worker, key }: Batch): boolean => model.optionsOf(worker).exclusive && key === batch.key;
  if (options.exclusive && model.batches.some(holdsLock)) return 'took a lock that another batch holds';

  const taken: Request[] = [];
  for (const [index, serial] of batch.serials.entries()) {
    const request = withSerial(model, serial);
    const { retries, campaign } = told[index] as Told;
    if (!request || model.stageOf(request) !== 'waiting' || taken.includes(request))
      return `has ${serial}, which is not waiting`;
    if (model.campaignOf(request)?.isPaused) return `has ${serial}, whose campaign is paused`;
    if (model.hasExpired(request)) return `has ${serial}, which has expired`;
    if (options.isKeyed && request.key !== batch.key) return `has ${serial}, which is of another key`;
    if (request.retries !== retries) return `gives ${serial} ${retries} retries, not ${request.retries}`;
    if (request.campaign !== campaign) return `gives ${serial} the campaign ${campaign}, not ${request.campaign}`;
    taken.push(request);
  }
  if (isMidPurge) return undefined;
  return (
    objectionToOrder(model, taken) ?? objectionToKey(model, taken, options) ?? objectionToSize(model, taken, options)
  );
}

/** Of the keys that are due, one with the most urgent request goes first. */
function objectionToKey(model: Model, taken: Request[], options: Options): string | undefined {
  const first = taken[0] as Request;
  if (first.buffer !== 'keyed' || !isEveryPlaceKnown(model)) return undefined;
  // Requests that are no more urgent than the batch may still be on the way to their keys, so they are not counted.
  const urgent = model.takeable().filter((other) => isMoreUrgent(other, first));
  const due = dueBuffer(model, urgent, [options]);
  return due && `went ahead of [${due.map(({ serial }) => serial)}], which are due and more urgent`;
}

/** A short batch must be due, and have all that its buffer held, in every lane. */
function objectionToSize(model: Model, taken: Request[], options: Options): string | undefined {
  if (taken.length === options.flushEvery || !isEveryPlaceKnown(model)) return undefined;
  const isFlushed = taken.some(({ flush, sharedFlush, buffer }) => flush ?? (sharedFlush && buffer === 'shared'));
  if (!isFlushed && !isDue(model, taken, options)) return 'was taken before it was due for its worker';
  // A key's batch need not wait for a request to be filed that became ready only after the batch was due, or
  // that is less urgent than the batch.
  const dueDay = Math.min(...taken.map(({ firstReadyDay }) => firstReadyDay)) + options.intervalDays;
  const isInTime = (other: Request): boolean =>
    !options.isKeyed || (!isFlushed && other.readyDay < dueDay && !isMoreUrgent(taken[0] as Request, other));
  const left = model.takeable().filter((other) => !taken.includes(other));
  const missed = left.find((other) => shareBuffer(taken[0] as Request, other) && isInTime(other));
  return missed && `is short, though ${missed.serial} was waiting`;
}

function isDue(model: Model, buffer: Request[], { flushEvery, intervalDays }: Options): boolean {
  return buffer.length >= flushEvery || buffer.some(({ firstReadyDay }) => firstReadyDay + intervalDays <= model.today);
}

function withSerial(model: Model, serial: number): Request | undefined {
  return model.requests.find((request) => request.serial === serial);
}
