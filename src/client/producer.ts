import { randomBytes } from 'node:crypto';
import { COLLAPSES } from '../batch/envelope.js';
import { aboutTask, ClosedError, ConnectError, QueueFullError } from '../batch/errors.js';
import { type Deadline, FOREVER } from '../broker/deadlines.js';
import { NoReplyError } from '../broker/faults.js';
import type { Broker } from '../store/broker.js';
import { type CampaignSpec, type Refusal, refusalError } from '../store/campaigns.js';
import type { Values } from '../store/contract.js';
import { RECEIPT_MS } from '../store/format.js';
import { TRANSIT_MS } from '../store/rollback.js';
import { type Outgoing, type Run, toRuns } from '../store/runs.js';
import { addToCampaign, enqueue, enqueuePlain } from '../store/scripts.js';
import type { TaskStore } from '../store/task-store.js';
import { SendError } from './send-error.js';

/** What became of some requests that were sent together. */
export interface Sent {
  /** How many requests, from the first, were dealt with. The rest met `maxWaiting`, or a `refusal`. */
  readonly handled: number;
  /** The positions of those whose id was already taken. */
  readonly duplicates: readonly number[];
  readonly refusal?: Refusal;
}

/** The requests of one `send()`, until Redis has answered. */
interface Pending {
  readonly requests: readonly Outgoing[];
  readonly length: number;
  readonly maxWaiting: number | undefined;
  readonly campaign: CampaignSpec | undefined;
  readonly deadline: Deadline;
  /** When they were sent before, if they were, on the `performance` clock. */
  readonly sentAtMs: number | undefined;
  resolve(sent: Sent): void;
  reject(error: unknown): void;
}

/** The arguments of one call of the enqueue script. */
class EnqueueCall {
  constructor(
    readonly caller: string,
    readonly number: number,
    readonly runs: readonly Run[] = [],
    readonly maxWaiting?: number,
    readonly campaign?: CampaignSpec,
    readonly resultMs?: number,
    /** On the `performance` clock. */
    public firstSentAtMs?: number,
    /** The task's clock is ahead of the `performance` clock by this much at least, if that is known. */
    private readonly leadMs?: number,
  ) {}

  /** That of its first run, as are the `lines`. */
  get count(): number {
    return this.runs[0]?.count ?? 0;
  }

  get lines(): string {
    return this.runs[0]?.lines ?? '';
  }

  /** It is read as each copy goes out. It errs early, since a copy may be slow on its way. */
  get sentAtMs(): number | undefined {
    if (this.firstSentAtMs === undefined) {
      this.firstSentAtMs = performance.now();
      return undefined;
    }
    if (this.leadMs !== undefined) return Math.floor(this.firstSentAtMs + this.leadMs);
    return Math.floor(this.firstSentAtMs - performance.now() - TRANSIT_MS);
  }
}

/** A call that Redis may have stored, and where one caller's requests begin in it. */
interface Unanswered {
  readonly call: EnqueueCall;
  readonly offset: number;
  readonly startedAtMs: number;
}

/** The most requests in one call to Redis. */
export const CALL_COUNT = 1_000;
/** The length of text past which a call takes no more. */
export const CALL_LENGTH = 1_000_000;

// Callers share a call only if they would give up at about the same time.
const DEADLINE_SPREAD_MS = 100;

// What may wait for an absent Redis. A caller costs about a kilobyte beside its text.
const MAX_BACKLOG_LENGTH = 64_000_000;
const SEND_OVERHEAD = 1_000;
// A Redis that is connected, but has taken no call for this long, counts as absent.
const STALL_MS = 1_000;

/** Sends one task's requests. Those of one tick share a call, and one call is in flight, so a resend adds nothing. */
export class Producer {
  #id = newCallerId();
  #lastNumber = 0;
  #queue: Pending[] = [];
  #backlogLength = 0;
  #stallsAt = FOREVER;
  #sending: Promise<void> | undefined;
  #isClosed = false;
  #leadMs: number | undefined;

  constructor(
    private readonly broker: Broker,
    private readonly store: TaskStore,
  ) {}

  send(
    requests: readonly Outgoing[],
    maxWaiting: number | undefined,
    campaign?: CampaignSpec,
    sentAtMs?: number,
  ): Promise<Sent> {
    const { connection, settings } = this.broker;
    return new Promise((resolve, reject) => {
      if (this.#isClosed) throw new ClosedError('the app is closed. Make a new App to use Redis again.');
      const length = requests.reduce((sum, { line }) => sum + line.length, SEND_OVERHEAD);
      const deadline = connection.deadlines.in(settings.sendTimeoutMs);
      const pending = { requests, length, maxWaiting, campaign, deadline, sentAtMs, resolve, reject };
      if (
        this.#backlogLength > MAX_BACKLOG_LENGTH &&
        (connection.isAway || connection.deadlines.hasPassed(this.#stallsAt))
      ) {
        throw this.#sendError(pending, `too many calls are waiting for Redis at ${connection.address.label}.`);
      }
      this.#queue.push(pending);
      this.#backlogLength += length;
      this.#sending ??= this.#sendAll();
    });
  }

  /**
   * Resolves once every call so far has succeeded or failed. It refuses new ones, which could keep that off for ever.
   */
  async drain(): Promise<void> {
    this.#isClosed = true;
    await this.#sending;
  }

  async #sendAll(): Promise<void> {
    // Callers that are woken by one reply call again a few microtasks apart.
    await new Promise(process.nextTick);
    while (this.#queue.length > 0) {
      const sends = this.#queue;
      this.#queue = [];
      for (let start = 0; start < sends.length; ) {
        const call = sends.slice(start, start + callSize(sends, start));
        start += call.length;
        await this.#call(call);
      }
    }
    this.#stallsAt = FOREVER;
    this.#sending = undefined;
  }

  async #call(sends: readonly Pending[]): Promise<void> {
    const { maxWaiting, campaign, deadline, sentAtMs } = sends.at(-1) as Pending;
    const requests = sends.length === 1 ? (sends[0] as Pending).requests : sends.flatMap((pending) => pending.requests);
    const resultMs = requests.some(collapses) ? this.store.settings.resultExpiresMs : undefined;
    const call = new EnqueueCall(
      this.#id,
      ++this.#lastNumber,
      toRuns(requests),
      maxWaiting,
      campaign,
      resultMs,
      sentAtMs,
      this.#leadMs,
    );
    const startedAtMs = Date.now();
    if (this.#stallsAt === FOREVER) this.#stallsAt = this.broker.connection.deadlines.in(STALL_MS);
    const unseen: Pending[] = [];
    let answer: (pending: Pending, offset: number) => void;
    try {
      const options = { deadline, replicated: true };
      const receipt = await (isPlain(requests, call)
        ? this.store.run(enqueuePlain, call, options)
        : this.store.run(campaign ? addToCampaign : enqueue, call, options));
      this.#stallsAt = FOREVER;
      this.#leadMs = receipt.nowMs - performance.now();
      if (receipt.isFirstCall) await this.broker.listTask(this.store.name);
      answer = (pending, offset) => {
        // A replacement needs no room, so it is not refused because a send before it was.
        if (offset > (receipt.handled ?? Infinity) && pending.requests.some(collapses)) unseen.push(pending);
        else pending.resolve(partOf(receipt, offset, pending));
      };
    } catch (error) {
      const mayBeStored = error instanceof NoReplyError && error.mayHaveRun;
      // Redis remembers only a producer's last call, and this one may yet be asked about.
      if (mayBeStored) this.#id = newCallerId();
      answer = (pending, offset) => {
        const unanswered = mayBeStored ? { call, offset, startedAtMs } : undefined;
        pending.reject(
          error instanceof NoReplyError ? this.#sendError(pending, error.message, unanswered) : copyOf(error as Error),
        );
      };
    }
    let offset = 0;
    for (const pending of sends) {
      answer(pending, offset);
      offset += pending.requests.length;
      if (unseen.at(-1) !== pending) this.#backlogLength -= pending.length;
    }
    for (const pending of unseen) await this.#call([pending]);
  }

  #sendError(pending: Pending, reason: string, unanswered?: Unanswered): SendError {
    const where = aboutTask(this.store.name);
    const sentAtMs = unanswered ? unanswered.call.firstSentAtMs : pending.sentAtMs;
    let unsent = pending.requests;
    const resend = async (): Promise<void> => {
      if (unanswered) {
        unsent = unsent.slice(await this.#countStored(pending, unanswered));
        unanswered = undefined;
      }
      const { maxWaiting, campaign } = pending;
      if (unsent.length === 0 && pending.requests.length > 0) return;
      const { handled, refusal } = await this.send(unsent, maxWaiting, campaign, sentAtMs);
      unsent = unsent.slice(handled);
      if (campaign && refusal) throw refusalError(this.store.name, campaign.name, refusal, unsent[0]?.id);
      if (unsent.length > 0) throw queueFull(where);
    };
    const fate = unanswered ? 'may have been stored; error.resend() sends it safely' : 'was not stored';
    const ids = pending.requests.map(({ id }) => id);
    return new SendError(`${where}: ${reason} The request ${fate}.`, unanswered !== undefined, ids, resend);
  }

  /** Finds out how much of a send Redis has, and sees to it that a late copy of its call adds no more. */
  async #countStored(pending: Pending, unanswered: Unanswered): Promise<number> {
    const empty = new EnqueueCall(unanswered.call.caller, unanswered.call.number);
    const receipt = await this.store.run(enqueue, empty, { replicated: true }).catch((error) => {
      throw error instanceof NoReplyError ? this.#sendError(pending, error.message, unanswered) : error;
    });
    const { handled } = partOf(receipt, unanswered.offset, pending);
    if (handled > 0 || Date.now() - unanswered.startedAtMs < RECEIPT_MS) return handled;
    throw new ConnectError(
      `${aboutTask(this.store.name)}: it is too late to resend. Redis no longer knows if it has the request.`,
    );
  }
}

/** The error for a request that met `maxWaiting`. */
export function queueFull(where: string): QueueFullError {
  return new QueueFullError(
    `${where}: the backlog has reached maxWaiting, so the request was not stored. Try again later.`,
  );
}

/** Most single calls are one run with no options, for which Redis has a shorter way. */
function isPlain([first]: readonly Outgoing[], { runs, maxWaiting }: EnqueueCall): boolean {
  if (runs.length !== 1 || first?.flags !== '') return false;
  return (first.delayMs ?? first.dueAtMs ?? first.rank ?? maxWaiting) === undefined;
}

function collapses({ flags }: Outgoing): boolean {
  return flags !== '' && flags.includes(COLLAPSES);
}

/** How many of the sends from `start` on go in one call. */
function callSize(sends: readonly Pending[], start: number): number {
  const { campaign, deadline, sentAtMs } = sends[start] as Pending;
  // A campaign may refuse one send and take the next.
  if (campaign) return 1;
  const latestMs = deadline.atMs + DEADLINE_SPREAD_MS;
  let end = start;
  for (let count = 0, length = 0; count < CALL_COUNT && length < CALL_LENGTH; end++) {
    const pending = sends[end];
    if (!pending || pending.campaign || pending.deadline.atMs > latestMs || pending.sentAtMs !== sentAtMs) break;
    count += pending.requests.length;
    length += pending.length - SEND_OVERHEAD;
  }
  return end - start;
}

/** The part of a receipt that concerns one send. */
function partOf(
  { handled = Infinity, duplicates = [], refusal }: Values<typeof enqueue.reply>,
  offset: number,
  { requests }: Pending,
): Sent {
  const own = duplicates.filter((at) => at >= offset && at < offset + requests.length).map((at) => at - offset);
  let count = Math.max(0, Math.min(handled - offset, requests.length));
  // A duplicate needs no room, so it is not refused because a send before it was.
  for (const at of own) if (at === count) count++;
  return { handled: count, duplicates: own.filter((at) => at < count), refusal };
}

/** Each caller gets an error of its own, since `delayMany()` adds to it. */
function copyOf(error: Error): Error {
  return new (error.constructor as ErrorConstructor)(error.message, { cause: error.cause });
}

/** Names a caller whose calls Redis is to tell from their copies. */
export function newCallerId(): string {
  return randomBytes(9).toString('base64url');
}
