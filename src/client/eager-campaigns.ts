import { RevokedError } from '../batch/errors.js';
import { NORMAL } from '../batch/priority.js';
import {
  type CampaignAction,
  type CampaignResult,
  type CampaignSpec,
  callbackOf,
  type OnEnd,
  refusalError,
  type StoredCampaign,
} from '../store/campaigns.js';
import { ABANDON_MS, SERIAL_DIGITS } from '../store/format.js';
import type { Result } from '../store/results.js';
import type { Outgoing } from '../store/runs.js';
import { type CampaignQuery, type CampaignTransport, CampaignWaits } from './campaign-transport.js';
import type { Sent } from './producer.js';

/** What eager campaigns need from their task. */
export interface EagerHost {
  readonly taskName: string;
  /** Takes an id, unless it is taken. What it gives runs the request, or else ends it with a given result. */
  accept(request: Outgoing): ((result?: Result) => Promise<Result>) | undefined;
  has(id: string): boolean;
  ignoresResults(): boolean;
  /** Sends a request to any task of the app. */
  sendTo(task: string, request: Outgoing): Promise<unknown>;
}

interface EagerCampaign extends StoredCampaign {
  readonly abandonMs: number;
  readonly onEnd: string | undefined;
  /** The requests that have not started, by id. */
  readonly held: Map<string, (result?: Result) => Promise<Result>>;
  readonly ids: Set<string>;
  readonly outcomes: CampaignResult[];
  addedAtMs: number;
  closesAs?: 'finished' | 'cancelled' | 'abandoned';
}

/** The campaigns of one task in an eager app. Requests run as they are added, unless their campaign is paused. */
export class EagerCampaigns implements CampaignTransport {
  readonly #campaigns = new Map<string, EagerCampaign>();
  readonly #waits = new CampaignWaits();

  constructor(private readonly host: EagerHost) {}

  async add(spec: CampaignSpec, requests: readonly Outgoing[]): Promise<Sent> {
    const campaign = await this.#open(spec);
    const duplicates = [];
    campaign.addedAtMs = Date.now();
    for (const [position, request] of requests.entries()) {
      if (campaign.closesAs && !this.host.has(request.id)) {
        return { handled: position, duplicates, refusal: campaign.closesAs };
      }
      const run = this.host.accept(request);
      if (!run) {
        duplicates.push(position);
        continue;
      }
      campaign.held.set(request.id, run);
      campaign.ids.add(request.id);
      campaign.total++;
      campaign.pending++;
    }
    await this.#runHeld(campaign);
    return { handled: requests.length, duplicates };
  }

  async steer(action: CampaignAction, spec: CampaignSpec): Promise<void> {
    const campaign = action === 'seal' ? await this.#open(spec) : await this.#get(spec.name);
    if (campaign.endedAtMs !== undefined || campaign.closesAs === 'cancelled') return;
    if (action !== 'seal') campaign.paused = action === 'pause';
    if (action === 'seal' || action === 'cancel') {
      campaign.state = 'sealed';
      campaign.closesAs = action === 'seal' ? 'finished' : 'cancelled';
    }
    await this.#runHeld(campaign);
  }

  async read({
    name,
    before,
    limit,
  }: CampaignQuery): Promise<{ campaigns: StoredCampaign[]; cursor: string | undefined }> {
    const all = name === undefined ? [...this.#campaigns.values()].reverse() : [await this.#get(name)];
    const older = all.filter(({ number }) => before === undefined || number < before);
    const campaigns = older.slice(0, limit);
    for (const campaign of campaigns) await this.#endIfDone(campaign);
    return { campaigns, cursor: older.length > limit ? campaigns.at(-1)?.number : undefined };
  }

  async *outcomes(name: string): AsyncIterable<CampaignResult> {
    yield* (await this.#get(name)).outcomes;
  }

  watch(name: string, wake: () => void): () => void {
    return this.#waits.add(name, wake);
  }

  /** Whether an id is that of a campaign's request. */
  has(id: string): boolean {
    return this.#ofId(id)?.ids.has(id) ?? false;
  }

  /** Whether that request waits for its campaign to be resumed. */
  holds(id: string): boolean {
    return this.#ofId(id)?.held.has(id) ?? false;
  }

  async revoke(id: string): Promise<boolean> {
    const campaign = this.#ofId(id);
    if (!campaign?.held.has(id)) return false;
    await this.#finish(campaign, id, new RevokedError('the request was revoked'));
    await this.#endIfDone(campaign);
    return true;
  }

  close(): void {
    this.#campaigns.clear();
    this.#waits.wake();
  }

  #ofId(id: string): EagerCampaign | undefined {
    return this.#campaigns.get(id.split('/', 1)[0] as string);
  }

  async #get(name: string): Promise<EagerCampaign> {
    const campaign = this.#campaigns.get(name);
    if (!campaign) throw refusalError(this.host.taskName, name, 'unknown');
    await this.#endIfDone(campaign);
    return campaign;
  }

  async #open({ name, rank, defaultRank, abandonMs, onEnd }: CampaignSpec): Promise<EagerCampaign> {
    if (!this.#campaigns.has(name)) {
      const counts = { total: 0, pending: 0, succeeded: 0, failed: 0, revoked: 0, round: 1 };
      const options = { rank: rank ?? defaultRank ?? NORMAL, abandonMs: abandonMs ?? ABANDON_MS, onEnd };
      const number = String(this.#campaigns.size).padStart(SERIAL_DIGITS, '0');
      const times = { createdAtMs: Date.now(), addedAtMs: Date.now() };
      const start = {
        name,
        number,
        state: 'open' as const,
        paused: false,
        held: new Map(),
        ids: new Set<string>(),
        outcomes: [],
      };
      this.#campaigns.set(name, { ...start, ...counts, ...options, ...times });
    }
    const campaign = await this.#get(name);
    const refusal =
      (rank && rank !== campaign.rank && 'priority') ||
      (abandonMs && abandonMs !== campaign.abandonMs && 'abandonAfter') ||
      (onEnd && onEnd !== campaign.onEnd && 'onEnd');
    if (refusal) throw refusalError(this.host.taskName, name, refusal);
    return campaign;
  }

  async #runHeld(campaign: EagerCampaign): Promise<void> {
    for (const id of campaign.held.keys()) {
      if (campaign.paused) break;
      const isCancelled = campaign.closesAs === 'cancelled';
      await this.#finish(
        campaign,
        id,
        isCancelled ? new RevokedError('the request was cancelled with its campaign') : undefined,
      );
    }
    await this.#endIfDone(campaign);
  }

  /** Runs a request that is held, or with an error, revokes it. */
  async #finish(campaign: EagerCampaign, id: string, error: RevokedError | undefined): Promise<void> {
    const run = campaign.held.get(id) as (result?: Result) => Promise<Result>;
    campaign.held.delete(id);
    const result = await run(error && { state: 'REVOKED', error });
    campaign.outcomes.push({ id, ...result, ...(this.host.ignoresResults() && { value: undefined }) });
    campaign.pending--;
    campaign[result.state === 'SUCCESS' ? 'succeeded' : result.state === 'FAILURE' ? 'failed' : 'revoked']++;
  }

  async #endIfDone(campaign: EagerCampaign): Promise<void> {
    campaign.choreInMs = Math.max(campaign.addedAtMs + campaign.abandonMs - Date.now(), 0);
    if (campaign.endedAtMs !== undefined || campaign.pending > 0) return;
    if (!campaign.closesAs && campaign.choreInMs > 0) return;
    campaign.closesAs ??= 'abandoned';
    Object.assign(campaign, { state: campaign.closesAs, paused: false, endedAtMs: Date.now() });
    this.#waits.wake(campaign.name);
    if (!campaign.onEnd) return;
    const onEnd: OnEnd = JSON.parse(campaign.onEnd);
    await this.host.sendTo(onEnd.task, { ...callbackOf(this.host.taskName, campaign, onEnd), flags: '' });
  }
}
