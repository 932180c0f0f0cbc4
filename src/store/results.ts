import { decodeValue } from '../batch/codec.js';
import { type ErrorRecord, reviveError } from '../batch/errors.js';
import { inPairs } from './contract.js';
import { ERROR_MARK, TIME_DIGITS } from './format.js';
import { lookUp } from './scripts.js';
import type { RunOptions, TaskStore } from './task-store.js';

// A result's record is a code for its state, the time at which it expires, and its encoded value or error. Results
// share hashes, and a hash lasts as long as its newest result, so each carries its own time.

/**
 * How a request has ended, or that it has not. The names are Celery's, and PENDING also covers an id that is unknown.
 * Only `settled()` gives EXPIRED, for a request that has ended and whose result is gone.
 */
export type State = 'PENDING' | 'STARTED' | 'RETRY' | 'SUCCESS' | 'FAILURE' | 'REVOKED' | 'EXPIRED';

/** Where a request is. An id is unknown if it was never sent, or if its request has ended and has no result now. */
export type Stage = 'waiting' | 'delayed' | 'running' | 'unknown';

/** A request's state, with its value or its error. */
export interface Result<Value = unknown> {
  state: State;
  value?: Value;
  /** Why it failed, is being retried or was revoked. With SUCCESS, why its value could not be stored. */
  error?: Error;
  /** `peek()` gives it unless the state is final. */
  stage?: Stage;
  /** When a delayed request becomes ready. */
  dueAt?: Date;
}

/** What Redis knows of some ids. */
export interface Found {
  results: Result[];
  /** Changes when Redis may have lost writes. It is absent while an unknown id may yet turn out to be running. */
  era: number | undefined;
}

const STATES = { S: 'SUCCESS', U: 'SUCCESS', F: 'FAILURE', X: 'REVOKED', R: 'RETRY', B: 'STARTED' } as const;
const BODY_START = 1 + TIME_DIGITS;
const PAGE_SIZE = 1_000;

/** The code of a record. U is a success whose value could not be stored, and B a request that has begun. */
export type StateCode = keyof typeof STATES;

/** Whether a request in this state has ended. */
export function isFinal(state: State): boolean {
  return state !== 'PENDING' && state !== 'STARTED' && state !== 'RETRY';
}

/** Reads a record. */
export function parseResult(record: string, errors?: ReadonlyMap<string, string>): Result {
  return parseOutcome(record[0], record.slice(BODY_START), errors);
}

/**
 * Reads the code and the body of a record.
 * @param errors The JSON of errors that are stored by themselves, by hash.
 */
export function parseOutcome(code: string | undefined, body: string, errors?: ReadonlyMap<string, string>): Result {
  const state = STATES[code as StateCode];
  if (body === '') return { state };
  if (code === 'S') return { state, value: decodeValue(body) };
  const json = body[0] === ERROR_MARK ? errors?.get(body.slice(1)) : body;
  return { state, error: reviveError(JSON.parse(json as string) as ErrorRecord) };
}

/**
 * Ids that end in a dot and two hex digits share a hash with the others that start alike. Sheaf's own ids are made so,
 * which lets one command store the results of a whole batch. `placeOf` in lua/results.lua must agree.
 */
export function resultGroup(id: string): string {
  return id.charCodeAt(id.length - 3) === 46 && /[0-9a-f]{2}$/.test(id) ? id.slice(0, -3) : id;
}

/**
 * Says where each request stands.
 * @param withStages Without it, which costs less, every request that has not ended is PENDING and waiting.
 */
export async function findResults(
  store: TaskStore,
  ids: readonly string[],
  withStages: boolean,
  options?: RunOptions,
): Promise<Found> {
  const found: Found = { results: [], era: undefined };
  while (found.results.length < ids.length) {
    const page = ids.slice(found.results.length, found.results.length + PAGE_SIZE);
    const { stages, records, errors, era } = await store.run(lookUp, { withStages, ids: page }, options);
    const errorsByHash = new Map(inPairs(errors));
    for (const [at, record] of records.entries()) {
      const result: Result = record ? parseResult(record, errorsByHash) : { state: 'PENDING' };
      found.results.push(isFinal(result.state) ? result : Object.assign(result, readStage(stages[at])));
    }
    found.era = era;
  }
  return found;
}

function readStage(stage: string | number | undefined): Pick<Result, 'stage' | 'dueAt'> {
  if (typeof stage === 'number') return { stage: 'delayed', dueAt: new Date(stage) };
  return { stage: (stage || 'unknown') as Stage };
}
