import { outsideCaller } from '../batch/async-context.js';
import type { Broker } from '../store/broker.js';
import {
  type CampaignAction,
  type CampaignResult,
  type CampaignSpec,
  callBackNow,
  readOutcomes,
  type StoredCampaign,
  steer,
} from '../store/campaigns.js';
import { KEYS } from '../store/format.js';
import { readCampaigns } from '../store/scripts.js';
import type { TaskStore } from '../store/task-store.js';

/** Which campaigns to read: the one with this stored name, or else up to `limit` that are older than a cursor. */
export interface CampaignQuery {
  name?: string;
  before?: string;
  limit: number;
  /** Only those that have not ended. */
  isActive?: boolean;
}

/** Where one task's campaigns are kept: in Redis, or within the process. Names are in their stored form. */
export interface CampaignTransport {
  steer(action: CampaignAction, campaign: CampaignSpec): Promise<void>;
  read(query: CampaignQuery): Promise<{ campaigns: StoredCampaign[]; cursor: string | undefined }>;
  outcomes(name: string): AsyncIterable<CampaignResult>;
  /** Calls `wake` whenever the campaign may have ended. It gives the way to stop. */
  watch(name: string, wake: () => void): () => void;
}

/** The calls that wait for the campaigns of one task. */
export class CampaignWaits {
  readonly #wakes = new Map<string, Set<() => void>>();

  get isEmpty(): boolean {
    return this.#wakes.size === 0;
  }

  /** Gives the way to remove it. */
  add(name: string, wake: () => void): () => void {
    const wakes = this.#wakes.get(name) ?? new Set();
    this.#wakes.set(name, wakes.add(wake));
    return () => {
      if (wakes.delete(wake) && wakes.size === 0) this.#wakes.delete(name);
    };
  }

  /** Wakes those who wait for one campaign, or for any. */
  readonly wake = (name?: string): void => {
    for (const waited of name === undefined ? this.#wakes.keys() : [name]) {
      for (const wake of this.#wakes.get(waited) ?? []) wake();
    }
  };
}

/** One task's campaigns in Redis. */
export class RedisCampaigns implements CampaignTransport {
  readonly waits = new CampaignWaits();

  constructor(
    private readonly broker: Broker,
    private readonly store: TaskStore,
  ) {}

  async steer(action: CampaignAction, campaign: CampaignSpec): Promise<void> {
    if (await steer(this.store, action, campaign)) await callBackNow(this.broker, this.store);
  }

  async read(query: CampaignQuery): Promise<{ campaigns: StoredCampaign[]; cursor: string | undefined }> {
    const { campaigns, cursor, hasCallback } = await this.store.run(readCampaigns, query);
    if (hasCallback) await callBackNow(this.broker, this.store);
    return { campaigns: campaigns.map((json) => JSON.parse(json)), cursor };
  }

  outcomes(name: string): AsyncIterable<CampaignResult> {
    return readOutcomes(this.store, name);
  }

  watch(name: string, wake: () => void): () => void {
    const { subscriber } = this.broker;
    const channel = this.store.base + KEYS.campaignsChannel;
    // Without notifications, a wait still polls. This may open the connection that wakes the app's workers.
    if (this.waits.isEmpty) outsideCaller(() => subscriber.listen(channel, this.waits.wake)).catch(() => {});
    const remove = this.waits.add(name, wake);
    return () => {
      remove();
      if (this.waits.isEmpty) subscriber.forget(channel);
    };
  }
}
