// The things that the model speaks of. They are plain data, so that a model can be copied.
import type { CampaignEnding, Priority } from 'sheaf';

export const RESULT_DAYS = 3;

/** The options with which one worker serves the task. */
export interface Options {
  flushEvery: number;
  intervalDays: number;
  isKeyed: boolean;
  exclusive: boolean;
  acksLate: boolean;
  maxRetries: number;
  retryDays: number;
  /** All the workers of a seed agree on it. Otherwise the default of a call would depend on who took last. */
  priority?: Priority;
  /** They agree on `flushQuiet` and on the limit too. */
  quietDays?: number;
  limit?: Limit;
}

/** The most requests and batches that may start in a window. */
export interface Rates {
  requests?: number;
  batches?: number;
}

/** A task's own `rateLimit`, its `keyLimit`, or a limit from `app.limit()`. */
export interface Limit {
  kind: 'task' | 'key' | 'shared';
  rates: Rates;
  /** A start counts on its own day, and with 2 also on the next. */
  windowDays: number;
}

/** A batch, as a limit counts it. */
export interface Start {
  /** Its key under a `keyLimit`, and otherwise the whole task. */
  scope: string;
  count: number;
  day: number;
}

/** One call. Its serial is unique, and its id is not. */
export interface Call {
  serial: number;
  /** An own id, or the model's name for an id that Sheaf makes. In a campaign it is `<name>/<id>`. */
  id: string;
  key: string;
  /** The name of the campaign that it is added to. */
  campaign?: string;
  priority?: Priority;
  countdownDays?: number;
  etaDay?: number;
  expiresAfterDays?: number;
  expiresOnDay?: number;
  ignoreResult?: boolean;
  /** It always goes with the same `key`. */
  collapseKey?: string;
}

export type Outcome =
  | { kind: 'resolve'; value?: number }
  | { kind: 'reject'; error: string; mayHaveRun?: boolean }
  | { kind: 'retry'; error?: string; countdownDays?: number }
  | { kind: 'release' };

export interface Request extends Call {
  priority: Priority;
  /** The campaign that it counts in. A name can be used again, and a number cannot. */
  campaignNumber?: number;
  retries: number;
  readyDay: number;
  /** Where its age starts, which a retry does not change. */
  firstReadyDay: number;
  /** When it arrived, for `flushQuiet`. A replacement arrives later than the place that it takes. */
  arrivalDay: number;
  /** When it was last handed back. */
  releaseDay?: number;
  expiryDay: number;
  /** Its place among the requests that became ready on one day. That of a delayed one is not known. */
  turn?: number;
  /**
   * Where it waits. While workers disagree about `groupBy`, it may or may not have been filed under its key. No order
   * is asked of a request whose place is unsure, and it does not count towards `flushEvery`.
   */
  buffer: 'shared' | 'keyed' | 'unsure';
  /** A `flush()` makes waiting requests due. It may also apply to those that come back later. */
  flush?: 'applies' | 'may apply';
  /** The same, for a flush that reaches it only in the task's own buffer: the seal of another request's campaign. */
  sharedFlush?: 'applies' | 'may apply';
  /** The lanes that have had a turn while it waited, since its own lane had one. */
  passedBy: string[];
  /** Its campaign was paused while it was pending, so later requests may have been filed under their keys before it. */
  wasPaused?: boolean;
  /** The id of the batch that it is running in. */
  batch?: string;
  isRevoked?: boolean;
  /** A later request with its collapse key came while it was running. */
  isReplaced?: boolean;
  /** Its key was purged while it was delayed, so it ends when it reaches that key. */
  isPurged?: boolean;
}

export interface Batch {
  id: string;
  worker: number;
  key: string | undefined;
  serials: number[];
}

/** What `peek()` gives. An error is its message, or its name if it is one of Sheaf's. */
export interface Peek {
  state: string;
  stage?: string;
  dueDay?: number;
  value?: unknown;
  error?: string;
}

export interface Letter {
  request: Request;
  error: string;
  mayHaveRun: boolean;
  superseded: boolean;
  /** Its id has failed again since, so it is listed as `id#suffix`. */
  hasSuffix: boolean;
}

/** The options of a handle on a campaign. */
export interface CampaignOptions {
  /** Stands for `onEnd`. It is the argument that the callback gets after the ending. */
  owner?: string;
  priority?: Priority;
  abandonDays?: number;
}

export interface Campaign extends CampaignOptions {
  name: string;
  number: number;
  priority: Priority;
  abandonDays: number;
  addedDay: number;
  isPaused: boolean;
  /** The state in which it will end. While it has none, it is open. */
  endsAs?: 'finished' | 'cancelled' | 'abandoned';
  endedDay?: number;
  round: number;
  /** How each of its requests that has ended did, by id. */
  outcomes: Map<string, Peek>;
}

export interface ScheduleOptions {
  name: string;
  /** The arguments of each tick's request. */
  serial: number;
  key: string;
  periodDays: number;
  overlap: 'allow' | 'skip';
  priority?: Priority;
}

export interface Schedule extends ScheduleOptions {
  /** The first day that has a tick behind it which has not fired. */
  nextDay: number;
  skipped: number;
  /** The request of the last tick that made one. */
  lastId?: string;
}

/** The model's serial for the request of a tick: 3000120 is that of day 3, from the schedule with the serial 120. */
export function serialOfTick(scheduleSerial: number, day: number): number {
  return day * 1_000_000 + scheduleSerial;
}

/** The arguments of a call of `onEnd`. */
export type Callback = [ending: Omit<CampaignEnding, 'task'>, owner: string];
