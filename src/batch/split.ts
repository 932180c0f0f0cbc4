import type { Envelope } from './envelope.js';
import { recordError, SheafError } from './errors.js';

/** A call of the handler that threw, and the requests that it left open. */
export interface FailedCall {
  readonly error: unknown;
  readonly open: readonly Envelope[];
}

/** What splitting needs from the batch. */
export interface SplitHost {
  /** Calls the handler. It gives nothing unless the handler threw and the open requests still need an outcome. */
  call(part: readonly Envelope[]): Promise<FailedCall | undefined>;
  /** Retries or fails requests that splitting cannot help. */
  giveUp(failed: FailedCall): void;
}

// Ten bad rows at the start of a batch make up to 30 failed calls. Past that, the cause may be no row at all.
const CALLS_BEFORE_SAMPLING = 32;
const SAMPLE_COUNT = 20;
// Multiples of it spread evenly over a list, and fall in step with no pattern in the list.
const GOLDEN_RATIO = (Math.sqrt(5) - 1) / 2;

/**
 * Runs each half of a failed call again, in order, until the bad requests stand alone. If no call succeeds, it tries
 * single requests from all over the rest. If those fail too, as when a database is down, it gives the rest up.
 */
export class Split {
  /** What is yet to run, the next part last. */
  #parts: (readonly Envelope[])[];
  /** Requests that failed alone. Until some call succeeds they are kept, so that they are retried as one batch. */
  readonly #singles: FailedCall[] = [];
  #calls = 1;
  #hasSucceeded = false;

  constructor(
    private readonly first: FailedCall,
    private readonly host: SplitHost,
  ) {
    this.#parts = halves(first.open);
  }

  async run(): Promise<void> {
    for (let part = this.#parts.pop(); part; part = this.#parts.pop()) {
      await this.#attempt(part);
      if (!this.#hasSucceeded && this.#calls >= CALLS_BEFORE_SAMPLING && !(await this.#sample())) break;
    }
    const error = this.#errorForUntried();
    const open = this.stop();
    if (open.length > 0) this.host.giveUp({ error, open });
  }

  /** Makes no more calls. It gives up the requests that failed alone, and gives those that are yet to run. */
  stop(): Envelope[] {
    this.#giveUpSingles();
    return this.#parts.splice(0).reverse().flat();
  }

  async #attempt(part: readonly Envelope[]): Promise<void> {
    const failed = await this.host.call(part);
    this.#calls++;
    this.#hasSucceeded ||= failed?.open.length !== part.length;
    if (failed && part.length === 1) this.#singles.push(failed);
    else if (failed) this.#parts.push(...halves(failed.open));
    if (this.#hasSucceeded) this.#giveUpSingles();
  }

  /** Gives whether a request succeeded. The batch's last goes first, as in an import that was run before in part. */
  async #sample(): Promise<boolean> {
    for (let sample = 0; sample < SAMPLE_COUNT && !this.#hasSucceeded && this.#parts.length > 0; sample++) {
      const rest = this.#parts.toReversed().flat();
      const chosen = rest.at(-1 - Math.floor(((sample * GOLDEN_RATIO) % 1) * rest.length)) as Envelope;
      this.#parts = this.#parts.map((part) => part.filter((envelope) => envelope !== chosen)).filter(hasAny);
      await this.#attempt([chosen]);
    }
    return this.#hasSucceeded;
  }

  #giveUpSingles(): void {
    for (const single of this.#singles.splice(0)) this.host.giveUp(single);
  }

  /** An error that may be about another row is not passed off as a request's own. */
  #errorForUntried(): unknown {
    const { error: cause } = this.first;
    const { message } = recordError(cause);
    if (this.#singles.every(({ error }) => recordError(error).message === message)) return cause;
    return new SheafError(
      `splitting stopped, since no call succeeded, before this request was tried alone: ${message}`,
      { cause },
    );
  }
}

/** The second half, then the first. */
function halves(envelopes: readonly Envelope[]): (readonly Envelope[])[] {
  const middle = Math.ceil(envelopes.length / 2);
  return [envelopes.slice(middle), envelopes.slice(0, middle)].filter(hasAny);
}

function hasAny(part: readonly Envelope[]): boolean {
  return part.length > 0;
}
