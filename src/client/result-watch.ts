import { outsideCaller } from '../batch/async-context.js';
import { aboutTask, ClosedError, ResultExpiredError } from '../batch/errors.js';
import { NoReplyError } from '../broker/faults.js';
import type { Broker } from '../store/broker.js';
import { KEYS } from '../store/format.js';
import { findResults, isFinal, type Result, resultGroup } from '../store/results.js';
import type { TaskStore } from '../store/task-store.js';
import type { Watcher } from './transport.js';

/** The calls that wait for one id. */
interface Wait {
  watchers: Watcher[];
  /** Redis's era when it was last seen to hold the request. */
  heldIn?: number;
  /** Once Redis has started a new era: until when an unknown id is not yet taken to be lost. */
  unsureUntilMs?: number;
}

// Notifications can be lost, so the awaited results are also read this often.
const POLL_MS = 3_000;
// The time that workers get to tell a restarted Redis which requests they are running.
const NEW_ERA_MS = 5_000;
// A poll reads every awaited result, so a very large wait is polled less often.
const IDS_PER_POLL = 20_000;

/** Follows the results of one task for any number of waiting calls, over the app's two connections. */
export class ResultWatch {
  /** The wait for each id, by result group, since a notification names a group and not its ids. */
  readonly #groups = new Map<string, Map<string, Wait>>();
  /** Ids whose results may have changed. */
  readonly #stale = new Set<string>();
  #isReading = false;
  #poller: NodeJS.Timeout | undefined;
  /** How many more ids polls may read. After a large poll it is below 0, and polls are skipped until it recovers. */
  #pollCredit = 0;

  constructor(
    private readonly broker: Broker,
    private readonly store: TaskStore,
  ) {}

  watch(ids: readonly string[], watcher: Watcher): () => void {
    for (const id of ids) {
      const name = resultGroup(id);
      const group = this.#groups.get(name) ?? new Map<string, Wait>();
      this.#groups.set(name, group);
      if (!group.get(id)?.watchers.push(watcher)) group.set(id, { watchers: [watcher] });
      this.#stale.add(id);
    }
    // This may open the connection that also wakes the app's workers, which must not get this caller's async context.
    this.#poller ??= outsideCaller(() => this.#listen());
    void this.#read();
    return () => {
      for (const id of ids) this.#remove(id, (other) => other === watcher);
    };
  }

  close(): void {
    this.#fail(new ClosedError('the app was closed while get() was waiting. The request goes on.'));
  }

  #listen(): NodeJS.Timeout {
    this.broker.subscriber
      .listen(this.#channel, (groups) => this.#refresh(groups?.split('\n') ?? this.#groups.keys()))
      .catch((error) => this.#fail(error));
    return setInterval(() => this.#poll(), POLL_MS).unref();
  }

  #poll(): void {
    if (this.#groups.size === 0) {
      this.#stopListening();
      return;
    }
    this.#pollCredit = Math.min(this.#pollCredit, 0) + IDS_PER_POLL;
    if (this.#pollCredit <= 0) return;
    this.#refresh(this.#groups.keys());
    for (const group of this.#groups.values()) this.#pollCredit -= group.size;
  }

  #refresh(groups: Iterable<string>): void {
    for (const name of groups) for (const id of this.#groups.get(name)?.keys() ?? []) this.#stale.add(id);
    void this.#read();
  }

  async #read(): Promise<void> {
    if (this.#isReading) return;
    this.#isReading = true;
    // Calls of one tick share a read.
    await new Promise(process.nextTick);
    while (this.#stale.size > 0) {
      const ids = [...this.#stale];
      this.#stale.clear();
      try {
        const { results, era } = await findResults(this.store, ids, false);
        for (const [index, result] of results.entries()) this.#deliver(ids[index] as string, result, era);
      } catch (error) {
        this.#fail(error);
      }
    }
    this.#isReading = false;
  }

  #deliver(id: string, result: Result, era: number | undefined): void {
    const wait = this.#waitFor(id);
    if (!wait) return;
    if (isFinal(result.state)) {
      for (const watcher of this.#remove(id, () => true)) watcher.onEnd(id, result);
    } else if (result.stage !== 'unknown') {
      wait.heldIn = era ?? wait.heldIn;
    } else if (era !== undefined && this.#isSureOf(wait, era)) {
      // A caller's own id that Redis was never seen to hold may not have been sent yet, so its wait goes on.
      for (const watcher of this.#remove(id, ({ wereAccepted }) => wereAccepted || wait.heldIn !== undefined)) {
        watcher.onEnd(id, { state: 'EXPIRED', error: this.#expired(id) });
      }
    }
  }

  /** Whether an unknown request is really gone. In a new era, Redis may have lost one that a worker is still running. */
  #isSureOf(wait: Wait, era: number): boolean {
    if ((wait.heldIn ?? era) === era) return true;
    wait.unsureUntilMs ??= performance.now() + NEW_ERA_MS;
    return performance.now() > wait.unsureUntilMs;
  }

  #expired(id: string): ResultExpiredError {
    return new ResultExpiredError(
      `${aboutTask(this.store.name)}: Redis holds neither request ${id} nor a result for it. ` +
        "The result has outlasted the workers' resultExpires, or was forgotten or never stored, or Redis lost the request.",
    );
  }

  #fail(error: unknown): void {
    // An outage ends no wait: the request is safe, and its caller chose its own time-out.
    if (error instanceof NoReplyError) return;
    const waits = [...this.#groups.values()].flatMap((group) => [...group.values()]);
    const watchers = new Set(waits.flatMap((wait) => wait.watchers));
    this.#groups.clear();
    this.#stopListening();
    for (const watcher of watchers) watcher.onError(error);
  }

  #stopListening(): void {
    if (this.#poller) this.broker.subscriber.forget(this.#channel);
    clearInterval(this.#poller);
    this.#poller = undefined;
  }

  #waitFor(id: string): Wait | undefined {
    return this.#groups.get(resultGroup(id))?.get(id);
  }

  /** Removes some of an id's watchers, and gives them. */
  #remove(id: string, isRemoved: (watcher: Watcher) => boolean): Watcher[] {
    const wait = this.#waitFor(id);
    if (!wait) return [];
    const removed = wait.watchers.filter(isRemoved);
    wait.watchers = wait.watchers.filter((watcher) => !isRemoved(watcher));
    const name = resultGroup(id);
    const group = this.#groups.get(name);
    if (wait.watchers.length === 0 && group?.delete(id) && group.size === 0) this.#groups.delete(name);
    return removed;
  }

  get #channel(): string {
    return this.store.base + KEYS.resultsChannel;
  }
}
