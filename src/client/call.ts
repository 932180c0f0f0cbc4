import { createHash, randomBytes } from 'node:crypto';
import { type Check, checkOptions, flag, label, record } from '../batch/check.js';
import { checkSize, encodeValue, MAX_ENCODED_BYTES } from '../batch/codec.js';
import type { Definition } from '../batch/definition.js';
import {
  COLLAPSES,
  type Extras,
  formatLine,
  IGNORES_RESULT,
  IN_CAMPAIGN,
  KEEPS_RESULT,
  OWN_ID,
  storeCampaignName,
} from '../batch/envelope.js';
import { aboutTask, OptionError } from '../batch/errors.js';
import { groupKey } from '../batch/group.js';
import { type Priority, priorityRank } from '../batch/priority.js';
import { duration, type Instant, instant, isSeconds, type Seconds } from '../batch/time.js';
import { BLOCK_LENGTH } from '../store/format.js';
import type { Outgoing } from '../store/runs.js';

/** The options of one request. */
export interface CallOptions {
  /** Named arguments, as `request.kwargs`. */
  kwargs?: Record<string, unknown>;
  /** Anything else for the handler, as `request.headers`. */
  headers?: Record<string, unknown>;
  /** The wait before the request is ready. */
  countdown?: Seconds;
  /** The time at which the request is ready. */
  eta?: Instant;
  /** Revokes the request if it has not started by this time, or this long after it is sent. */
  expires?: Seconds | Instant;
  /** Overrides the task's `ignoreResult`. */
  ignoreResult?: boolean;
  /** Overrides the priority of the campaign or the task. */
  priority?: Priority;
  /** If a waiting, delayed or retrying request of the task has the same key, this request replaces it. */
  collapseKey?: string | number;
  /**
   * Your own id for the request. Another call with this id adds nothing, until `resultExpires` after the request, or
   * its campaign, has ended.
   */
  id?: string;
}

/** One request of `delayMany()`. */
export interface Call<Args extends unknown[] = unknown[]> extends CallOptions {
  args: Args;
}

/**
 * A request that is ready to send. It is a class because V8 soon makes object literals that wait for a reply in its old
 * generation, where they keep every line alive until a full collection. That slows a bulk send by a quarter.
 */
export class Prepared implements Outgoing {
  constructor(
    readonly id: string,
    readonly block: string | undefined,
    readonly slot: number | undefined,
    readonly flags: string,
    readonly line: string,
    readonly rank: number | undefined,
    readonly delayMs?: number,
    readonly dueAtMs?: number,
    readonly ignoreResult?: boolean,
    /** The line has only its hash. */
    readonly collapseKey?: string,
  ) {}
}

/** Accepts a request's full id, which may start with the name of a campaign. */
export const requestId = label(1024);

/** Accepts the name of a campaign, and gives it as it is stored. */
export const campaignName: Check<string> = (value, refuse) => storeCampaignName(label(200)(value, refuse));

/** Accepts the option `expires`. */
export function expiry(zone: string): Check<{ afterMs: number; atMs?: never } | { atMs: number; afterMs?: never }> {
  return (value, refuse) =>
    isSeconds(value) ? { afterMs: duration()(value, refuse) } : { atMs: instant(zone)(value, refuse) };
}

const callChecks = (zone: string) => ({
  kwargs: record,
  headers: record,
  countdown: duration(),
  eta: instant(zone),
  expires: expiry(zone),
  ignoreResult: flag,
  priority: priorityRank,
  collapseKey: groupKey,
  id: label(256),
});

const HINTS = {
  task_id: 'Did you mean "id"?',
  jobId: 'Did you mean "id"?',
  deduplication: 'Did you mean "collapseKey" or "id"?',
  delay: 'Did you mean "countdown", in seconds?',
};

/** Checks and encodes the calls of one task. */
export class CallEncoder {
  readonly #where: string;
  readonly #argsSubject: string;
  readonly #requestSubject: string;
  readonly #maxBytes: number;
  readonly #ignoreResult: true | undefined;
  readonly #checks: ReturnType<typeof callChecks>;
  readonly #ids: IdSource;
  /** What every request has: the start of its id, its flags, and its priority unless its call gives one. */
  readonly #prefix: string;
  readonly #flags: string;
  readonly #rank: number | undefined;

  /** @param campaign The stored name of the campaign that the calls are for. */
  constructor(name: string, task: Definition | undefined, timezone: string, campaign?: string) {
    this.#prefix = campaign ? `${campaign}/` : '';
    this.#flags = campaign ? IN_CAMPAIGN : '';
    this.#rank = campaign ? undefined : task?.rank;
    this.#ids = new IdSource(this.#prefix);
    this.#where = aboutTask(name);
    this.#argsSubject = `${this.#where}: args`;
    this.#requestSubject = `${this.#where}: the request`;
    // In a batch, a request also takes a newline.
    this.#maxBytes = Math.min(MAX_ENCODED_BYTES, (task?.flushBytes ?? Infinity) - 1);
    this.#ignoreResult = task?.ignoreResult || undefined;
    this.#checks = callChecks(timezone);
  }

  /** @param trace The caller's trace context. */
  encode(args: unknown, options?: unknown, trace?: Extras['trace']): Prepared {
    if (!Array.isArray(args)) throw this.#notAnArray();
    const encoded = encodeValue(args, this.#argsSubject);
    const request = options === undefined ? this.#plain(encoded, trace) : this.#withOptions(encoded, options, trace);
    checkSize(request.line, this.#maxBytes, this.#requestSubject);
    return request;
  }

  /** Refuses a call that copying it for middleware would make look right, such as one with a `Map` as its headers. */
  checkShape(args: unknown, options: unknown): void {
    if (!Array.isArray(args)) throw this.#notAnArray();
    if (options === undefined) return;
    const { headers } = checkOptions(this.#where, options, this.#checks, HINTS);
    if (headers) encodeValue(headers, `${this.#where}: headers`);
  }

  #notAnArray(): OptionError {
    return new OptionError(`${this.#argsSubject} must be an array, as in [first, second].`);
  }

  #plain(args: string, trace: Extras['trace']): Prepared {
    const id = this.#ids.next();
    const { block, slot } = this.#ids;
    const flags = this.#flags;
    return new Prepared(id, block, slot, flags, formatLine(id, flags, args, trace && { trace }), this.#rank);
  }

  #withOptions(args: string, options: unknown, trace: Extras['trace']): Prepared {
    const where = this.#where;
    const {
      kwargs,
      headers,
      countdown,
      eta,
      expires,
      collapseKey,
      // A request may be replaced before any worker has said whether the task keeps results.
      ignoreResult = collapseKey === undefined ? undefined : this.#ignoreResult,
      priority: rank = this.#rank,
      id: ownId,
    } = checkOptions(where, options, this.#checks, HINTS);
    if (countdown !== undefined && eta !== undefined)
      throw new OptionError(`${where}: give countdown or eta, not both.`);
    let flags = ownId === undefined ? this.#flags : OWN_ID + this.#flags;
    if (ignoreResult !== undefined) flags += ignoreResult ? IGNORES_RESULT : KEEPS_RESULT;
    if (collapseKey !== undefined) flags += COLLAPSES + hashOf(collapseKey);
    // It is not ready from when it is sent: it has a time of its own, or may take that of another request.
    const hasOtherTime = eta !== undefined || collapseKey !== undefined;
    const extras: Extras = {};
    if (kwargs) extras.kwargs = encodeValue(kwargs, `${where}: kwargs`);
    if (headers) extras.headers = encodeValue(headers, `${where}: headers`);
    if (countdown || hasOtherTime) extras.sentAtMs = Date.now();
    if (expires?.atMs !== undefined) extras.expiresAtMs = expires.atMs;
    else if (expires && hasOtherTime) extras.expiresAtMs = Date.now() + expires.afterMs;
    else if (expires) extras.expiresAfterMs = expires.afterMs - (countdown ?? 0);
    if (trace) extras.trace = trace;
    const id = ownId === undefined ? this.#ids.next() : this.#prefix + ownId;
    const line = formatLine(id, flags, args, Object.keys(extras).length > 0 ? extras : undefined);
    const { block, slot } = ownId === undefined ? this.#ids : ({} as Partial<IdSource>);
    return new Prepared(id, block, slot, flags, line, rank, countdown, eta, ignoreResult, collapseKey);
  }
}

function hashOf(collapseKey: string): string {
  return createHash('sha256').update(JSON.stringify(collapseKey)).digest('hex').slice(0, 32).toUpperCase();
}

// Ids are made in blocks that start alike, so Redis keeps track of a block in one field, and its results in one hash. A
// block is short, in count and in time, which keeps that hash compact and lets it expire with its results.
const BLOCK_COUNT = 100;
const BLOCK_MS = 1_000;
const SLOTS = Array.from({ length: BLOCK_COUNT }, (_, slot) => `.${slot.toString(16).padStart(2, '0')}`);
const GENERATED_ID = new RegExp(`^([^/]+/)?[0-9a-f]{${BLOCK_LENGTH}}\\.[0-9a-f]{2}$`);

/** Whether an id has the form of those that Sheaf makes. */
export function looksGenerated(id: string): boolean {
  return GENERATED_ID.test(id);
}

/** Makes the ids of one task's requests. */
class IdSource {
  /** The parts of the last id. */
  block = '';
  slot = BLOCK_COUNT - 1;
  #startedAtMs = 0;

  constructor(private readonly prefix: string) {}

  next(): string {
    const nowMs = Date.now();
    if (++this.slot === BLOCK_COUNT || nowMs - this.#startedAtMs > BLOCK_MS) {
      this.block = this.prefix + randomBytes(BLOCK_LENGTH / 2).toString('hex');
      this.slot = 0;
      this.#startedAtMs = nowMs;
    }
    return this.block + SLOTS[this.slot];
  }
}
