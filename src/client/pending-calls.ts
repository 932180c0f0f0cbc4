import { within } from '../batch/deferred.js';

/** The calls that an app has under way. Closing the app waits for them. */
export class PendingCalls {
  readonly #calls = new Set<Promise<unknown>>();
  readonly #openEnded = new Set<Promise<unknown>>();

  /** For a call that ends by itself: each of its steps succeeds, or gives up at `sendTimeout`. */
  track<T>(call: Promise<T>): Promise<T> {
    return hold(this.#calls, call);
  }

  /** For a call that waits for the user's code, such as a `delayMany()` whose source may never end. */
  trackOpenEnded<T>(call: Promise<T>): Promise<T> {
    return hold(this.#openEnded, call);
  }

  /** Resolves once the calls so far have ended. An open-ended one is given `patienceMs`. */
  async finish(patienceMs: number): Promise<void> {
    await Promise.all([within(patienceMs, Promise.allSettled(this.#openEnded)), Promise.allSettled(this.#calls)]);
  }
}

async function hold<T>(calls: Set<Promise<unknown>>, call: Promise<T>): Promise<T> {
  calls.add(call);
  try {
    return await call;
  } finally {
    calls.delete(call);
  }
}
