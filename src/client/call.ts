import { randomBytes } from 'node:crypto';
import { type Check, checkOptions, flag, label, record } from '../batch/check.js';
import { checkSize, encodeValue, MAX_ENCODED_BYTES } from '../batch/codec.js';
import type { Definition } from '../batch/definition.js';
import { type Extras, formatLine, IGNORES_RESULT, KEEPS_RESULT, OWN_ID } from '../batch/envelope.js';
import { aboutTask, OptionError } from '../batch/errors.js';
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
  /** Your own id. It is accepted once while its request lives, and for `resultExpires` after. */
  id?: string;
}

/** One request of `delayMany()`. */
export interface Call<Args extends unknown[] = unknown[]> extends CallOptions {
  args: Args;
}

/** A request that is ready to send. */
export interface Prepared extends Outgoing {
  readonly ignoreResult?: boolean;
}

/** Accepts a request's id. */
export const requestId = label(256);

const callChecks = (zone: string) => ({
  kwargs: record,
  headers: record,
  countdown: duration(),
  eta: instant(zone),
  expires: ((value, refuse) =>
    isSeconds(value)
      ? { afterMs: duration()(value, refuse) }
      : { atMs: instant(zone)(value, refuse) }) satisfies Check<unknown>,
  ignoreResult: flag,
  id: requestId,
});

const HINTS = {
  task_id: 'Did you mean "id"?',
  jobId: 'Did you mean "id"?',
  delay: 'Did you mean "countdown", in seconds?',
};

/** Checks and encodes the calls of one task. */
export class CallEncoder {
  readonly #where: string;
  readonly #argsSubject: string;
  readonly #requestSubject: string;
  readonly #maxBytes: number;
  readonly #checks: ReturnType<typeof callChecks>;
  readonly #ids = new IdSource();

  constructor(name: string, task: Definition | undefined, timezone: string) {
    this.#where = aboutTask(name);
    this.#argsSubject = `${this.#where}: args`;
    this.#requestSubject = `${this.#where}: the request`;
    // In a batch, a request also takes a newline.
    this.#maxBytes = Math.min(MAX_ENCODED_BYTES, (task?.flushBytes ?? Infinity) - 1);
    this.#checks = callChecks(timezone);
  }

  /** @param trace The caller's trace context. */
  encode(args: unknown, options?: unknown, trace?: Extras['trace']): Prepared {
    if (!Array.isArray(args)) throw new OptionError(`${this.#argsSubject} must be an array, as in [first, second].`);
    const encoded = encodeValue(args, this.#argsSubject);
    const request = options === undefined ? this.#plain(encoded, trace) : this.#withOptions(encoded, options, trace);
    checkSize(request.line, this.#maxBytes, this.#requestSubject);
    return request;
  }

  #plain(args: string, trace: Extras['trace']): Prepared {
    const id = this.#ids.next();
    const { block, slot } = this.#ids;
    return { id, block, slot, flags: '', line: formatLine(id, '', args, trace && { trace }) };
  }

  #withOptions(args: string, options: unknown, trace: Extras['trace']): Prepared {
    const where = this.#where;
    const {
      kwargs,
      headers,
      countdown,
      eta,
      expires,
      ignoreResult,
      id: ownId,
    } = checkOptions(where, options, this.#checks, HINTS);
    if (countdown !== undefined && eta !== undefined)
      throw new OptionError(`${where}: give countdown or eta, not both.`);
    let flags = ownId === undefined ? '' : OWN_ID;
    if (ignoreResult !== undefined) flags += ignoreResult ? IGNORES_RESULT : KEEPS_RESULT;
    const extras: Extras = {};
    if (kwargs) extras.kwargs = encodeValue(kwargs, `${where}: kwargs`);
    if (headers) extras.headers = encodeValue(headers, `${where}: headers`);
    if (countdown || eta !== undefined) extras.sentAtMs = Date.now();
    if (expires?.atMs !== undefined) extras.expiresAtMs = expires.atMs;
    else if (expires && eta !== undefined) extras.expiresAtMs = Date.now() + expires.afterMs;
    else if (expires) extras.expiresAfterMs = expires.afterMs - (countdown ?? 0);
    if (trace) extras.trace = trace;
    const id = ownId ?? this.#ids.next();
    const line = formatLine(id, flags, args, Object.keys(extras).length > 0 ? extras : undefined);
    const { block, slot } = ownId === undefined ? this.#ids : ({} as Partial<IdSource>);
    return { id, block, slot, flags, line, delayMs: countdown || undefined, dueAtMs: eta, ignoreResult };
  }
}

// Ids are made in blocks that start alike, so Redis keeps track of a block in one field, and its results in one hash. A
// block is short, in count and in time, which keeps that hash compact and lets it expire with its results.
const BLOCK_COUNT = 100;
const BLOCK_MS = 1_000;
const SLOTS = Array.from({ length: BLOCK_COUNT }, (_, slot) => `.${slot.toString(16).padStart(2, '0')}`);
const GENERATED_ID = new RegExp(`^[0-9a-f]{${BLOCK_LENGTH}}\\.[0-9a-f]{2}$`);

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

  next(): string {
    const nowMs = Date.now();
    if (++this.slot === BLOCK_COUNT || nowMs - this.#startedAtMs > BLOCK_MS) {
      this.block = randomBytes(BLOCK_LENGTH / 2).toString('hex');
      this.slot = 0;
      this.#startedAtMs = nowMs;
    }
    return this.block + SLOTS[this.slot];
  }
}
