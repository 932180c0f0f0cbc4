// What workers may do, and what they must. The rest is left to the engine: which worker takes, which of two equally
// urgent keys goes first, and whether a buffer that is due for only some of the workers is taken by one of them.

import { tend } from './campaigns.js';
import { dueBuffer, isDue, mayBeFlushed, mayBeQuiet } from './due.js';
import { isResting, mayBeCut, room, spend } from './limits.js';
import type { Model } from './model.js';
import { isEveryPlaceKnown, isMoreUrgent, noteTurns, objectionToOrder, shareBuffer } from './order.js';
import { fireTicks } from './schedules.js';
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
 * @param blind The sightings of which no order and no size is asked, since it is not known what else was waiting.
 */
export function follow(model: Model, sightings: Sighting[], blind: Sighting[] = []): void {
  let left = sightings.filter((sighting) => sighting.kind === 'batch');
  const objection = (seen: BatchSighting): string | undefined => objectionTo(model, seen, blind.includes(seen));
  const isOrderKnown = startedInOrder(model, left);
  if (!isOrderKnown) model.forgetTurns();
  while (left[0]) {
    const next = left.slice(0, isOrderKnown ? 1 : undefined).find((seen) => !objection(seen));
    // Ticks fire at some moment among the batches, so the model puts them off for as long as it can.
    if (!next && fireTicks(model)) {
      tend(model);
      continue;
    }
    if (!next) throw new Difference(`the batch [${left[0].batch.serials}] ${objection(left[0])}`);
    const { batch } = next;
    const taken = batch.serials.map((serial) => withSerial(model, serial) as Request);
    if (isOrderKnown) noteTurns(model, taken);
    model.take(batch);
    spend(model, batch);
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
  fireTicks(model);
  tend(model);
}

/** Throws if a buffer is due for every live worker and no lock or limit is in its way. Call it only if a slot is free. */
export function checkNothingIsDue(model: Model): void {
  if (model.isPaused) return;
  const due = dueBuffer(model, model.takeable(), model.liveOptions());
  if (due) throw new Difference(`the requests [${due.map(({ serial }) => serial)}] are due, and no worker takes them`);
}

/**
 * Whether handlers are sure to have started in the order of their takes. If not, nobody knows whose turn it is. Two
 * workers race. One worker first counts a late batch against its limit again, and checks the key of a replacement.
 */
function startedInOrder(model: Model, sightings: BatchSighting[]): boolean {
  const mayBeHeldUp = ({ key, serials }: Batch): boolean =>
    model.limit !== undefined ||
    (key !== undefined && serials.some((serial) => withSerial(model, serial)?.collapseKey));
  return sightings.slice(1).every(({ batch }) => batch.worker === sightings[0]?.batch.worker && !mayBeHeldUp(batch));
}

/** Says why a batch could not be taken now, if it could not. */
function objectionTo(model: Model, { batch, told }: BatchSighting, isBlind: boolean): string | undefined {
  const options = model.optionsOf(batch.worker);
  if (!options?.isLive) return 'was taken by a worker that is not live';
  if (model.isPaused) return 'was taken under a pause';
  if (isResting(model, batch.key)) return 'was taken during the rest of a throttle';
  if (batch.serials.length > room(model, batch.key)) return 'exceeds the limit';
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
    if (request.isPurged) return `has ${serial}, which was purged`;
    if (options.isKeyed && request.key !== batch.key) return `has ${serial}, which is of another key`;
    if (request.retries !== retries) return `gives ${serial} ${retries} retries, not ${request.retries}`;
    if (request.campaign !== campaign) return `gives ${serial} the campaign ${campaign}, not ${request.campaign}`;
    taken.push(request);
  }
  if (isBlind) return undefined;
  return (
    objectionToOrder(model, taken) ?? objectionToKey(model, taken, options) ?? objectionToSize(model, taken, options)
  );
}

/** Of the keys that are due, one with the most urgent request goes first. */
function objectionToKey(model: Model, taken: Request[], options: Options): string | undefined {
  const first = taken[0] as Request;
  if (first.buffer !== 'keyed' || !isEveryPlaceKnown(model)) return undefined;
  // Requests that are no more urgent than the batch may still be on the way to their keys, so they are not counted.
  const urgent = model
    .takeable()
    .filter((other) => isMoreUrgent(other, first) && !model.keysBeingFreed.includes(other.key));
  const due = dueBuffer(model, urgent, [options]);
  return due && `went ahead of [${due.map(({ serial }) => serial)}], which are due and more urgent`;
}

/** A short batch must be due, and have all that its buffer held, in every lane, unless a limit has no room for that. */
function objectionToSize(model: Model, taken: Request[], options: Options): string | undefined {
  if (taken.length === options.flushEvery || !isEveryPlaceKnown(model)) return undefined;
  const first = taken[0] as Request;
  const left = model.takeable().filter((other) => !taken.includes(other) && shareBuffer(first, other));
  const isCut = mayBeCut(model, taken, left, options);
  const buffer = isCut ? [...taken, ...left] : taken;
  const isEarly = mayBeFlushed(buffer) || mayBeQuiet(model, taken, options);
  if (!isEarly && !isDue(model, buffer, options)) return 'was taken before it was due for its worker';
  if (isCut) return undefined;
  // A key's batch need not wait for a request to be filed that became ready only after the batch was due, or
  // that is less urgent than the batch.
  const dueDay = Math.min(...taken.map(({ firstReadyDay }) => firstReadyDay)) + options.intervalDays;
  const isInTime = (other: Request): boolean =>
    !options.isKeyed || (!isEarly && other.readyDay < dueDay && !isMoreUrgent(first, other));
  const missed = left.find(isInTime);
  return missed && `is short, though ${missed.serial} was waiting`;
}

function withSerial(model: Model, serial: number): Request | undefined {
  return model.requests.find((request) => request.serial === serial);
}
