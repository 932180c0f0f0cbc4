import { isFinal, type Result, type State } from '../store/results.js';
import { type ResultSource, requireResults, type WaitOptions, waitForResults } from './wait.js';

/** A handle on one request. It works from any process that knows the task's name and the id. */
export class AsyncResult<Value = unknown> {
  readonly #source: ResultSource;

  /** @internal */
  constructor(
    source: ResultSource,
    /** The request's id. */
    readonly id: string,
    /** The caller's `id` was already taken, so nothing was added and this is the earlier request. */
    readonly duplicate = false,
  ) {
    this.#source = source;
  }

  /** Waits for the request to end, and gives its value. A failure rejects with the original's `name` and `message`. */
  async get(options: WaitOptions = {}): Promise<Value> {
    const results = await waitForResults(this.#source, [this.id], options, true);
    return results.get(this.id)?.value as Value;
  }

  /** Gives the request's state now, without waiting. It adds the value or error, or the `stage` if it has not ended. */
  async peek(): Promise<Result<Value>> {
    const { transport, pending } = this.#source;
    const { results } = await pending.track(transport.read([this.id], true));
    return results[0] as Result<Value>;
  }

  /** The request's state now. */
  async state(): Promise<State> {
    return (await this.peek()).state;
  }

  /** Whether the request has ended, as SUCCESS, FAILURE or REVOKED. */
  async ready(): Promise<boolean> {
    return isFinal(await this.state());
  }

  /** Ends a waiting request as REVOKED, and gives true. One that is running goes on, but is not retried. */
  revoke(): Promise<boolean> {
    return this.#source.pending.track(this.#source.transport.revoke(this.id));
  }

  /** Deletes the result now, instead of at `resultExpires`. */
  forget(): Promise<void> {
    return this.#source.pending.track(this.#source.transport.forget(this.id));
  }
}

/** How far a group of requests has got. */
export interface Progress {
  total: number;
  /** Waiting, running or to be retried. */
  pending: number;
  succeeded: number;
  failed: number;
  revoked: number;
  /** Ended, with a result that expired before it was read. It is absent if there are none. */
  expired?: number;
}

const COUNTS = ['pending', 'succeeded', 'failed', 'revoked', 'expired'] as const;
const [PENDING, EXPIRED] = [0, 4];
const COUNTED_AS: Partial<Record<State, number>> = { SUCCESS: 1, FAILURE: 2, REVOKED: 3 };

const PAGE_SIZE = 5_000;

/** A handle on the requests of one `delayMany()`, in the order of its values. */
export class GroupResult<Value = unknown> {
  /** How many requests were added. */
  readonly accepted: number;
  /** How many were not, because their `id` was already taken. Their results are those of the earlier requests. */
  readonly duplicates: number;
  readonly #source: ResultSource;
  readonly #duplicateAt: ReadonlySet<number>;
  #results: AsyncResult<Value>[] | undefined;
  /** How each request was last counted, as a position in `COUNTS`. */
  #counted: Uint8Array | undefined;

  /** @internal */
  constructor(
    source: ResultSource,
    /** The id of each request. */
    readonly ids: readonly string[],
    duplicateAt: ReadonlySet<number>,
  ) {
    this.#source = source;
    this.#duplicateAt = duplicateAt;
    this.duplicates = duplicateAt.size;
    this.accepted = ids.length - duplicateAt.size;
  }

  /** A handle on each request. */
  get results(): AsyncResult<Value>[] {
    this.#results ??= this.ids.map((id, at) => new AsyncResult(this.#source, id, this.#duplicateAt.has(at)));
    return this.#results;
  }

  /** Waits for every value. It rejects at the first failure. */
  async get(options: WaitOptions = {}): Promise<Value[]> {
    const results = await waitForResults(this.#source, this.ids, options, true);
    return this.ids.map((id) => results.get(id)?.value as Value);
  }

  /** Waits for every request to end, and gives each one's state and value or error. Failures do not make it reject. */
  async settled(options: WaitOptions = {}): Promise<Result<Value>[]> {
    const results = await waitForResults(this.#source, this.ids, options, false);
    return this.ids.map((id) => results.get(id) as Result<Value>);
  }

  /** Counts the requests by state. It does not wait. */
  progress(): Promise<Progress> {
    return this.#source.pending.track(this.#count());
  }

  async #count(): Promise<Progress> {
    await requireResults(this.#source);
    this.#counted ??= new Uint8Array(this.ids.length);
    const counted = this.#counted;
    for (let from = 0; from < this.ids.length; from += PAGE_SIZE) {
      const { results, era } = await this.#source.transport.read(this.ids.slice(from, from + PAGE_SIZE), false);
      for (const [offset, { state, stage }] of results.entries()) {
        // A request whose result has gone stays as it was last seen to end.
        if (stage === 'unknown') counted[from + offset] ||= era === undefined ? PENDING : EXPIRED;
        else counted[from + offset] = COUNTED_AS[state] ?? PENDING;
      }
    }
    const progress: Progress = { total: this.ids.length, pending: 0, succeeded: 0, failed: 0, revoked: 0 };
    for (const position of counted) {
      const name = COUNTS[position] ?? 'pending';
      progress[name] = (progress[name] ?? 0) + 1;
    }
    return progress;
  }
}
