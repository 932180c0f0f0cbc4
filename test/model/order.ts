// The order in which a buffer gives its requests: by priority, then by the turns of its lanes, then by age.
import type { Model } from './model.js';
import type { Request } from './terms.js';

const PRIORITIES = ['high', 'normal', 'low'];

/** Says why a batch could not have these requests in this order, if it could not. */
export function objectionToOrder(model: Model, taken: Request[]): string | undefined {
  let left = model.takeable().filter((request) => !model.hasExpired(request));
  const first = taken[0] as Request;
  // The batch may have had expired requests too, which its handler never sees.
  const held = [first, ...model.takeable().filter((other) => model.hasExpired(other) && other.key === first.key)];
  const areTurnsKnown = isEveryPlaceKnown(model);
  for (const [index, request] of taken.entries()) {
    left = left.filter((other) => other !== request);
    const beside = left.filter((other) => shareBuffer(request, other));
    const ahead = (other: Request, why: string): string => `has ${request.serial} ahead of ${other.serial}, ${why}`;

    const older = beside.find((other) => laneOf(other) === laneOf(request) && isOlder(other, request));
    if (older) return ahead(older, 'which is older');

    // A key waits for a request that is more urgent than all it holds. It need not wait for any other to be filed.
    const present = beside.filter((other) => isPresent(other, taken) || held.every((one) => isMoreUrgent(other, one)));
    const urgent = present.find((other) => isMoreUrgent(other, request));
    if (urgent) return ahead(urgent, 'which is more urgent');

    const previous = taken[index - 1];
    if (previous && laneOf(previous) === laneOf(request)) continue;
    const unfinished = previous && present.find((other) => laneOf(other) === laneOf(previous));
    if (unfinished) return ahead(unfinished, 'whose lane had the turn');
    const passed = areTurnsKnown && beside.find(({ passedBy }) => passedBy.includes(laneOf(request)));
    if (passed) return ahead(passed, 'whose lane has had no turn since the last of this one');
  }
  return undefined;
}

/** Notes whose turn a batch has used, and who waited meanwhile. Call it before the model is told of the batch. */
export function noteTurns(model: Model, taken: Request[]): void {
  if (!isEveryPlaceKnown(model)) {
    model.forgetTurns();
    return;
  }
  for (const request of taken) {
    for (const other of model.takeable().filter((other) => shareBuffer(request, other))) {
      if (laneOf(other) === laneOf(request) || taken.includes(other)) other.passedBy = [];
      else if (other.priority === request.priority && isPresent(other, taken)) other.passedBy.push(laneOf(request));
    }
  }
}

/** A batch that is seen after a step may have been taken before it, and then passed no request that the step brought. */
export function forgetTurnsOfNew(before: Model, after: Model): void {
  const old = new Set(before.takeable().map(({ serial }) => serial));
  for (const request of after.requests) if (!old.has(request.serial)) request.passedBy = [];
}

/** Whether batches can be foreseen. Expired requests take up room in a batch that its handler never sees. */
export function isEveryPlaceKnown(model: Model): boolean {
  return model.takeable().every((request) => !model.hasExpired(request) && request.buffer !== 'unsure');
}

export function isMoreUrgent(one: Request, other: Request): boolean {
  return PRIORITIES.indexOf(one.priority) < PRIORITIES.indexOf(other.priority);
}

/** Whether two requests are certain to wait in the same buffer. */
export function shareBuffer(one: Request, other: Request): boolean {
  return one.buffer === other.buffer && (one.buffer === 'shared' || (one.buffer === 'keyed' && one.key === other.key));
}

export function mayShareBuffer(one: Request, other: Request): boolean {
  return one.key === other.key || one.buffer !== 'keyed' || other.buffer !== 'keyed';
}

/** Whether one request is certain to have become ready before another. */
function isOlder(one: Request, other: Request): boolean {
  if (one.readyDay !== other.readyDay) return one.readyDay < other.readyDay;
  return one.turn !== undefined && other.turn !== undefined && one.turn < other.turn;
}

/** Whether a request is certain to have reached its buffer when a batch was taken. Filing it under a key takes time. */
function isPresent(request: Request, taken: Request[]): boolean {
  if (request.buffer === 'shared' || taken.includes(request)) return true;
  return !request.wasPaused && taken.some((other) => !isMoreUrgent(other, request) && isOlder(request, other));
}

function laneOf({ priority, campaignNumber }: Request): string {
  return `${priority} ${campaignNumber}`;
}
