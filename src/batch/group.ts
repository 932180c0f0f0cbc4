import { types } from 'node:util';
import type { Check } from './check.js';
import type { Definition } from './definition.js';
import type { Envelope } from './envelope.js';
import { OptionError } from './errors.js';
import { HandlerCall, type Report } from './handler-call.js';
import type { Logger } from './logger.js';
import { failure } from './outcome.js';
import { OpenRequest } from './request.js';

const MAX_KEY_LENGTH = 1024;
// Arguments are needed only until their key is known, and are far cheaper to collect if they are dropped that soon.
const DECODED_AT_ONCE = 200;

/**
 * Gives the requests of each key under `groupBy`, in order. A request that has none is reported as failed, and left
 * out.
 */
export async function groupByKey(
  task: Definition,
  envelopes: readonly Envelope[],
  report: Report,
  logger: Logger,
): Promise<Map<string, Envelope[]>> {
  const keyed = new Map<string, Envelope[]>();
  for (let from = 0; from < envelopes.length; from += DECODED_AT_ONCE) {
    const call = new HandlerCall(task, envelopes.slice(from, from + DECODED_AT_ONCE), report, logger);
    await call.applySchema();
    for (const request of call.requests) {
      const envelope = OpenRequest.close(request);
      if (!envelope) continue;
      try {
        const key = checkKey(task, task.groupBy?.(request));
        if (!keyed.get(key)?.push(envelope)) keyed.set(key, [envelope]);
      } catch (error) {
        report(envelope, failure(error));
      }
    }
  }
  return keyed;
}

function spellKey(key: unknown): string | undefined {
  // Ids are often numbers, and nothing is lost by spelling one out.
  if (typeof key === 'bigint' || Number.isFinite(key)) return String(key);
  return typeof key === 'string' && key.length <= MAX_KEY_LENGTH ? key : undefined;
}

/** Accepts a key of `groupBy` or a collapse key, as a caller names it. */
export const groupKey: Check<string> = (value, refuse) =>
  spellKey(value) ?? refuse(`text of at most ${MAX_KEY_LENGTH} characters, or a number`);

function checkKey(task: Definition, key: unknown): string {
  const spelt = spellKey(key);
  if (spelt !== undefined) return spelt;
  const got = typeof key === 'string' ? `${key.length} characters` : types.isPromise(key) ? 'a promise' : typeof key;
  // Nobody else will ever wait on the promise of an async groupBy.
  if (types.isPromise(key)) key.catch(() => {});
  throw new OptionError(
    `${task.where}: groupBy must give text of at most ${MAX_KEY_LENGTH} characters. It gave ${got}.`,
  );
}
