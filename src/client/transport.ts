import { setTimeout as sleep } from 'node:timers/promises';
import type { Broker } from '../store/broker.js';
import { type CampaignSpec, callBackNow } from '../store/campaigns.js';
import { REPORTS_POLL_MS } from '../store/format.js';
import { type Found, findResults, type Result } from '../store/results.js';
import type { Outgoing } from '../store/runs.js';
import { forget, revoke } from '../store/scripts.js';
import { readSnapshot, type Snapshot } from '../store/snapshot.js';
import type { RunOptions, TaskStore } from '../store/task-store.js';
import { type CampaignTransport, RedisCampaigns } from './campaign-transport.js';
import { Producer, type Sent } from './producer.js';
import { ResultWatch } from './result-watch.js';

/** Waits for requests to end. */
export interface Watcher {
  /** As in `ResultSource`. */
  readonly wereAccepted: boolean;
  onEnd(id: string, result: Result): void;
  /** Waiting cannot go on. */
  onError(error: unknown): void;
}

/** How one task's requests go out and their results come back: through Redis, or within the process. */
export interface Transport {
  readonly campaigns: CampaignTransport;
  /** @param maxWaiting The task's limit, if this process knows it. */
  send(requests: readonly Outgoing[], maxWaiting: number | undefined, campaign?: CampaignSpec): Promise<Sent>;
  /** @param withStages As for `findResults`. */
  read(ids: readonly string[], withStages: boolean): Promise<Found>;
  /** Tells the watcher once of each id that has ended or ends. It gives the way to stop. */
  watch(ids: readonly string[], watcher: Watcher): () => void;
  /** Says why a request may not have ended yet. */
  explainWait(id: string): Promise<string>;
  /** Whether the task's workers store no results. */
  ignoresResults(): Promise<boolean>;
  revoke(id: string): Promise<boolean>;
  forget(id: string): Promise<void>;
  /** Resolves once nothing is left to send. */
  drain(): Promise<void>;
  /** Ends every wait with `ClosedError`. */
  close(): void;
}

/** A caller whose time is up should not wait long to hear why. */
export const EXPLAIN_MS = 250;

/** One task's way through Redis. */
export class RedisTransport implements Transport {
  readonly campaigns: RedisCampaigns;
  readonly #store: TaskStore;
  readonly #producer: Producer;
  readonly #watch: ResultWatch;
  #snapshot: Promise<Snapshot | undefined> | undefined;

  constructor(
    private readonly broker: Broker,
    taskName: string,
  ) {
    this.#store = broker.store(taskName);
    this.campaigns = new RedisCampaigns(broker, this.#store);
    this.#producer = new Producer(broker, this.#store);
    this.#watch = new ResultWatch(broker, this.#store);
  }

  send(requests: readonly Outgoing[], maxWaiting: number | undefined, campaign?: CampaignSpec): Promise<Sent> {
    return this.#producer.send(requests, maxWaiting, campaign);
  }

  read(ids: readonly string[], withStages: boolean): Promise<Found> {
    return findResults(this.#store, ids, withStages);
  }

  watch(ids: readonly string[], watcher: Watcher): () => void {
    return this.#watch.watch(ids, watcher);
  }

  async explainWait(id: string): Promise<string> {
    const [task, found] = await Promise.all([
      this.#glance(),
      findResults(this.#store, [id], true, this.#briefly()).catch(() => undefined),
    ]);
    const [request] = found?.results ?? [];
    if (!task || !request) return `Redis at ${this.broker.address.label} does not answer.`;
    if (request.stage === 'running') return 'It is running.';
    if (request.stage === 'unknown') return 'The id is unknown, or its result has expired.';
    if (task.paused) return 'The task is paused.';
    if (task.workers.length === 0) return 'The task has no worker.';
    if (request.dueAt) {
      return `It is ${request.state === 'RETRY' ? 'to be retried at' : 'delayed until'} ${request.dueAt.toISOString()}.`;
    }
    if (task.rest) {
      const why = task.rest.reason === 'throttle' ? 'was throttled' : 'is at its rate limit';
      return `The task ${why}, with ${task.waiting} waiting, until ${new Date(task.rest.untilMs - task.clockOffsetMs).toISOString()}.`;
    }
    if (task.restingKeyCount > 0)
      return `Its key may be among the ${task.restingKeyCount} that are at their limit or throttled.`;
    const flushInMs = (task.flushAtMs ?? 0) - task.nowMs;
    if (flushInMs > 0) {
      return `It is still buffered: ${task.waiting} wait, and the next flush is in ${Math.ceil(flushInMs / 1000)} s.`;
    }
    return `The task has ${task.waiting} waiting, ${task.delayed} delayed and ${task.running} running.`;
  }

  async ignoresResults(): Promise<boolean> {
    return (await this.#glance())?.rule?.ignoreResult ?? false;
  }

  async revoke(id: string): Promise<boolean> {
    const args = { id, resultMs: this.broker.settings.resultExpiresMs };
    for (;;) {
      const { isRevoked, hasCallback, mustWait } = await this.#store.run(revoke, args, { replicated: true });
      if (hasCallback) await callBackNow(this.broker, this.#store);
      if (!mustWait) return isRevoked;
      await sleep(REPORTS_POLL_MS);
    }
  }

  async forget(id: string): Promise<void> {
    await this.#store.run(forget, { id });
  }

  drain(): Promise<void> {
    return this.#producer.drain();
  }

  close(): void {
    this.#watch.close();
    // They look once more, by which time the connection is closed.
    queueMicrotask(this.campaigns.waits.wake);
  }

  /** The task's state, if Redis gives it quickly. Calls that ask together share one look. */
  #glance(): Promise<Snapshot | undefined> {
    this.#snapshot ??= readSnapshot(this.#store, this.#briefly())
      .catch(() => undefined)
      .finally(() => {
        this.#snapshot = undefined;
      });
    return this.#snapshot;
  }

  #briefly(): RunOptions {
    return { deadline: this.broker.connection.deadlines.in(EXPLAIN_MS) };
  }
}
