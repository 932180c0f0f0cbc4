// Sets the versions of each collapse key, in the order in which Redis accepted them, against what handlers started.
import type { Evidence } from './accounts.js';
import { mayBeUndoneBy, meets, type Span } from './journal.js';
import type { Accepted } from './producer.js';
import { collapseKeyOf } from './workload.js';

/** A request with a collapse key. Redis accepted it for the last time within the span. */
interface Version extends Span {
  readonly number: number;
  readonly accepted: Accepted;
}

/** Every request that was sent with a collapse key. */
export class Versions {
  readonly #byNumber = new Map<number, { version: Version; ofKey: Version[]; at: number }>();

  constructor(private readonly evidence: Evidence) {
    const byKey = new Map<string, Version[]>();
    for (const accepted of evidence.accepted) {
      const { task, firstNumber, ids, sent, sentAgain } = accepted;
      // An own id that Redis has lost is new again at the second call.
      const mayBeLost = evidence.rollbacks.some((rollback) => meets(sent, rollback));
      const { toMs } = (mayBeLost && sentAgain) || sent;
      for (let number = firstNumber; number < firstNumber + ids.length; number++) {
        const key = collapseKeyOf(task, number);
        if (key === undefined) continue;
        const [version, ofKey] = [{ number, accepted, fromMs: sent.fromMs, toMs }, byKey.get(`${task} ${key}`) ?? []];
        const at = ofKey.push(version) - 1;
        byKey.set(`${task} ${key}`, ofKey);
        this.#byNumber.set(number, { version, ofKey, at });
      }
    }
  }

  get count(): number {
    return this.#byNumber.size;
  }

  /** Whether another version may have been accepted after this one. The last of a key must end in some other way. */
  mayBeReplaced(number: number): boolean {
    const { version, ofKey } = this.#byNumber.get(number) ?? {};
    return !!version && !!ofKey?.findLast((other) => other !== version && !isBefore(other, version));
  }

  /** The starts and retries of a version, in a batch that was asked for when Redis surely had a later one. */
  findStaleStarts(): string[] {
    const { journal, takes, rollbacks } = this.evidence;
    return journal.started.flatMap(({ task, batch, numbers, atMs }) =>
      numbers.flatMap((number) => {
        const { version, ofKey = [], at = 0 } = this.#byNumber.get(number) ?? {};
        if (!version) return [];
        const askedAtMs = takes.askedAtMs(task, batch);
        // Versions are listed in the order in which Redis confirmed them.
        let end = at;
        while ((ofKey[end]?.accepted.sent.toMs ?? Infinity) < askedAtMs) end++;
        const later = ofKey
          .slice(at, end)
          .find(
            (other) => isBefore(version, other) && other.toMs < askedAtMs && !mayBeUndoneBy(atMs, other, rollbacks),
          );
        if (!later) return [];
        return `request ${number} of ${task} was taken ${Math.round(askedAtMs - later.toMs)} ms after ${later.number} came`;
      }),
    );
  }
}

/** One call keeps its requests in order. Calls that overlap in time may reach Redis in any. */
function isBefore(one: Version, other: Version): boolean {
  return one.accepted === other.accepted ? one.number < other.number : one.toMs < other.fromMs;
}
