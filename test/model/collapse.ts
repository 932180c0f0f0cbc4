// What the manual says of collapse keys: which request a call replaces, and what it takes over from that one.
import type { Model } from './model.js';
import type { Call, Peek, Request } from './terms.js';

export const SUPERSEDED: Peek = { state: 'REVOKED', error: 'SupersededError' };

/** Makes way for a call with a collapse key. Gives the request that it ends, if one is not running. */
export function supersede(model: Model, { collapseKey }: Call): Request | undefined {
  if (collapseKey === undefined) return undefined;
  for (const letter of model.letters) letter.superseded ||= letter.request.collapseKey === collapseKey;
  const old = model.requests.find((request) => request.collapseKey === collapseKey && !request.isReplaced);
  if (!old) return undefined;
  old.isReplaced = true;
  if (old.batch !== undefined) return undefined;
  model.drop(old, SUPERSEDED);
  model.forgetTurns();
  return old;
}

/** Gives a replacement the old request's age, and its place or its due time, but not the wait of a retry. */
export function inherit(model: Model, request: Request, old: Request): void {
  const { firstReadyDay, sharedFlush, readyDay, turn, buffer } = old;
  // The old one may have been flushed by the seal of its campaign, which is not the replacement's.
  const flush = old.campaign === undefined ? old.flush : old.flush && 'may apply';
  Object.assign(request, { firstReadyDay, flush, sharedFlush });
  if (old.retries > 0 && readyDay > model.today) return;
  Object.assign(request, { readyDay, turn, buffer, arrivalDay: Math.max(readyDay, model.today) });
  // After a purge of any key, it may go behind the requests that became ready in the same millisecond.
  if (model.hasPurgedKey) request.turn = undefined;
  // A paused campaign's requests are not brought to their keys, so the place may be ahead of its new lane or behind.
  const changesLane = old.campaignNumber !== request.campaignNumber || old.priority !== request.priority;
  request.wasPaused ||= old.wasPaused;
  if (buffer === 'keyed' && changesLane && request.wasPaused) request.buffer = 'unsure';
}
