import { decodeValue } from './codec.js';

// A request is stored as one line of up to five fields, separated by tabs:
//
//     id <tab> flags <tab> args <tab> extras <tab> attempt
//
// The first two are its header, which has all that Lua needs to know. No field holds a control character, so Lua counts
// and cuts requests without decoding anything. Empty fields at the end are left out. A retry rewrites only the last
// field, and a replay drops it.

/** The id is the caller's own, and is accepted only once. */
export const OWN_ID = 'o';
/** The id comes from another system. With neither flag, Sheaf made it. */
export const FOREIGN_ID = 'f';
/** That id was held already, so this request's has a `#` and a number after it. */
export const RENAMED = 'n';
/** The outcome also goes to the outbox, for a caller outside Sheaf. */
export const RELAYED = 'r';
/** The request's whole line goes there with it, since whoever delivers the outcome needs more than the id. */
export const RELAYED_WHOLE = 'w';
/** The call overrides the task's `ignoreResult`. */
export const IGNORES_RESULT = 'i';
export const KEEPS_RESULT = 'k';
/** It was a dead letter, so a time of expiry no longer applies. */
export const REPLAYED = 'p';
/** The id starts with the name of its campaign and a slash. */
export const IN_CAMPAIGN = 'c';
/** It has a collapse key, whose hash follows in upper-case hex. */
export const COLLAPSES = '=';

/** What a caller may add to a request. */
export interface Extras {
  /** Encoded by `encodeValue`. */
  kwargs?: string;
  /** Encoded by `encodeValue`. */
  headers?: string;
  /** When a delayed request was sent. Any other was sent when it first became ready. */
  sentAtMs?: number;
  expiresAtMs?: number;
  /** Counted from when the request first became ready, so that it follows Redis's clock. */
  expiresAfterMs?: number;
  /** The caller's trace context. */
  trace?: Record<string, string>;
  /** Where Celery wants the outcome, and what is to follow it, as Python's JSON. */
  celery?: string;
}

/** What has happened to a request that went back to its buffer. */
export interface Attempt {
  firstReadyAtMs?: number;
  retries?: number;
  /** How many workers died while they held it. */
  losses?: number;
  /** How many of them died while it was running alone. */
  strikes?: number;
}

/** Where some requests waited. They have consecutive serials. Times are on the task's clock. */
export interface Origin {
  /** The buffer that a request was parked in by itself. Those from a stream or a pack have none. */
  readonly parkedIn: string | undefined;
  /** Names their lane within a buffer, by its priority and its campaign. */
  readonly tag: string;
  readonly readyAtMs: number;
  /** Earlier than that for a retry, which keeps its age. */
  readonly ageFromMs: number;
  /** How far the task's clock was ahead of Redis's. */
  readonly clockOffsetMs: number;
  /** Added to a request's index, it gives its serial. */
  readonly serialBase: number;
}

const NOTHING = Object.freeze({});

/** The origin of a request that is in no lane, as a dead letter or in a test. */
export function readySince(readyAtMs: number): Origin {
  return { parkedIn: undefined, tag: '', readyAtMs, ageFromMs: readyAtMs, clockOffsetMs: 0, serialBase: 0 };
}

/** Builds the stored line of a request from its id and encoded arguments. */
export function formatLine(id: string, flags: string, args: string, extras?: Extras, attempt?: Attempt): string {
  const line = `${id}\t${flags}\t${args}`;
  if (attempt) return `${line}\t${JSON.stringify(extras ?? NOTHING)}\t${JSON.stringify(attempt)}`;
  return extras ? `${line}\t${JSON.stringify(extras)}` : line;
}

/** Whether the flags are those of an id that Sheaf made. */
export function isGeneratedId(flags: string): boolean {
  return flags === '' || !(flags.includes(OWN_ID) || flags.includes(FOREIGN_ID));
}

/** A campaign's name as it starts an id, where the first slash must be the one that ends it. */
export function storeCampaignName(name: string): string {
  return name.replace(/[/%]/g, encodeURIComponent);
}

/** The inverse of `storeCampaignName`. */
export function readCampaignName(stored: string): string {
  return decodeURIComponent(stored);
}

/** A stored request, with all but its arguments read. */
export class Envelope {
  readonly id: string;
  readonly flags: string;
  readonly extras: Readonly<Extras> = NOTHING;
  readonly attempt: Readonly<Attempt> = NOTHING;
  readonly #args: string;

  /**
   * Never throws: a line that makes no sense after its header fails when its arguments are read, and alone.
   * @param index Its place among the requests that were taken with it.
   */
  constructor(
    readonly line: string,
    readonly origin: Origin,
    readonly index = 0,
    idEnd = line.indexOf('\t'),
  ) {
    const flagsEnd = line.charCodeAt(idEnd + 1) === 9 ? idEnd + 1 : line.indexOf('\t', idEnd + 1);
    this.id = line.slice(0, idEnd);
    this.flags = line.slice(idEnd + 1, flagsEnd);
    this.#args = line.slice(flagsEnd + 1);
    if (!this.#args.includes('\t')) return;
    const [args = '', extras = '', attempt] = this.#args.split('\t');
    try {
      this.extras = JSON.parse(extras) ?? NOTHING;
      if (attempt) this.attempt = JSON.parse(attempt) ?? NOTHING;
      this.#args = args;
    } catch {
      this.#args = '';
    }
  }

  /** The id and the flags, as they start the line. */
  get header(): string {
    return `${this.id}\t${this.flags}`;
  }

  /** As much of the line as Redis needs to end the request without a failure. */
  get lineToFinish(): string {
    return this.flags.includes(RELAYED_WHOLE) ? this.line : this.header;
  }

  /** Names this attempt, and orders it among requests that became ready in the same millisecond. */
  get serial(): number {
    return this.origin.serialBase + this.index;
  }

  get isRelayed(): boolean {
    return this.flags.includes(RELAYED);
  }

  get collapses(): boolean {
    return this.flags !== '' && this.flags.includes(COLLAPSES);
  }

  get campaign(): string | undefined {
    return this.flags.includes(IN_CAMPAIGN) ? readCampaignName(this.id.slice(0, this.id.indexOf('/'))) : undefined;
  }

  /** What the call said, if it did. */
  get ignoreResult(): boolean | undefined {
    if (this.flags === '') return undefined;
    return this.flags.includes(IGNORES_RESULT) || (this.flags.includes(KEEPS_RESULT) ? false : undefined);
  }

  get retries(): number {
    return this.attempt.retries ?? 0;
  }

  /** On Redis's clock. */
  get firstReadyAtMs(): number {
    return this.attempt.firstReadyAtMs ?? this.origin.readyAtMs - this.origin.clockOffsetMs;
  }

  get enqueuedAt(): Date {
    return new Date(this.extras.sentAtMs ?? this.firstReadyAtMs);
  }

  /** @param nowMs On Redis's clock. */
  hasExpired(nowMs: number): boolean {
    const { expiresAtMs, expiresAfterMs } = this.extras;
    if (expiresAfterMs !== undefined) return nowMs >= this.firstReadyAtMs + expiresAfterMs;
    return expiresAtMs !== undefined && nowMs >= expiresAtMs && !this.flags.includes(REPLAYED);
  }

  /** Decodes a fresh copy of what the caller sent. Throws if the line is damaged. */
  open(): Contents {
    const args = decodeValue(this.#args);
    if (!Array.isArray(args)) {
      const rejected = 'it is a Celery message that was rejected when it came. Only its caller can send it again.';
      throw new TypeError(this.flags.includes(FOREIGN_ID) ? rejected : 'its arguments are not a list');
    }
    return { args, kwargs: decodeRecord(this.extras.kwargs), headers: decodeRecord(this.extras.headers) };
  }

  /** The line to put back in the buffer, with `changes` made to its history. */
  lineAfter(changes: Attempt): string {
    const attempt = { ...this.attempt, firstReadyAtMs: this.firstReadyAtMs, ...changes };
    return formatLine(this.id, this.flags, this.#args, this.extras, attempt);
  }
}

/** What the caller sent. */
export interface Contents {
  args: unknown[];
  kwargs: Record<string, unknown> | undefined;
  headers: Record<string, unknown> | undefined;
}

function decodeRecord(text: string | undefined): Record<string, unknown> | undefined {
  return text === undefined ? undefined : (decodeValue(text) as Record<string, unknown>);
}
