// The scripts of a limit that tasks share. lua/shared.lua says what they do.
import type { LimitDefinition, Rates, Window } from '../batch/rates.js';
import { flag, json, list, number, oneOf, optional, script, text } from './contract.js';

/** Some requests, of which so many are of high priority. */
export interface Share {
  count: number;
  urgent: number;
}

/** What a batch has spent of one shared limit, and when, on that limit's clock. */
export interface Spent extends Share {
  atMs: number;
}

/** One window of a shared limit, as it stands. */
export interface StoredWindow {
  of: keyof Rates;
  rate: Window;
  used: number;
  freeInMs?: number;
}

export const reserve = script('limit-reserve', {
  entry: 'shared.reserve',
  args: {
    definition: json<LimitDefinition>(),
    /** Names the asker's place in the queue. */
    task: text,
    rank: number,
    count: number,
    urgent: number,
    /** The task has more after this batch. */
    hasMore: flag,
    /** The batch is taken already, and cannot shrink. */
    isExact: flag,
    replaces: optional(json<Spent>()),
  },
  /** With a count of 0 and no wait, the batch can never start whole. */
  reply: { count: number, urgent: number, atMs: number, waitMs: optional(number), isThrottled: flag },
});

export const giveBack = script('limit-give-back', {
  entry: 'shared.giveBack',
  args: { task: text, spent: json<Spent>(), kept: json<Share>(), backInMs: optional(number) },
  /** The names in the queue that wait for room. */
  reply: { waiting: list() },
});

export const recountShared = script('limit-recount', {
  entry: 'shared.recount',
  args: { spent: json<Spent>() },
  reply: {},
});

export const steerLimit = script('limit-steer', {
  entry: 'shared.steer',
  args: {
    action: oneOf<'read' | 'define' | 'override' | 'throttle' | 'endThrottle'>(),
    definition: optional(json<LimitDefinition>()),
    /** An override with none ends the last. */
    rates: optional(json<Rates>()),
    restMs: optional(number),
  },
  reply: {
    /** On Redis's clock. */
    nowMs: number,
    /** Each is the JSON of a `StoredWindow`. */
    windows: list(),
    reserve: json<number>(),
    isOverridden: flag,
    restMs: optional(number),
    /** The names of the askers that wait. */
    waiting: list(),
  },
});

/** Ends the name under which a batch that is already taken asks, apart from its task's next batch. */
export const PACING = '\n';
