import { RevokedError } from '../../batch/errors.js';
import { NORMAL } from '../../batch/priority.js';
import {
  type CampaignAction,
  type CampaignResult,
  type CampaignSpec,
  callbackOf,
  type OnEnd,
  refusalError,
  type StoredCampaign,
} from '../../store/campaigns.js';
import { ABANDON_MS, SERIAL_DIGITS } from '../../store/format.js';
import type { Result } from '../../store/results.js';
import type { Prepared } from '../call.js';
import { type CampaignQuery, type CampaignTransport, CampaignWaits } from '../campaign-transport.js';
import type { Sent } from '../producer.js';
import type { LocalHost, LocalRequest, LocalTransport } from './transport.js';

/** A campaign that is kept in this process. */
export interface LocalCampaign extends StoredCampaign {
  readonly abandonMs: number;
  readonly onEnd: string | undefined;
  readonly unended: Set<LocalRequest>;
  readonly outcomes: CampaignResult[];
  addedAtMs: number;
  /** The state that it will end in. Once this is set, it takes no more requests. */
  closesAs?: 'finished' | 'cancelled' | 'abandoned';
}

/** The campaigns of one task in an app that has no Redis. It keeps their states and counts, and runs nothing. */
export class LocalCampaigns implements CampaignTransport {
  readonly #campaigns = new Map<string, LocalCampaign>();
  readonly #waits = new CampaignWaits();

  constructor(
    private readonly host: LocalHost,
    private readonly transport: LocalTransport,
  ) {}

  async add(spec: CampaignSpec, requests: readonly Prepared[]): Promise<Sent> {
    const campaign = await this.#open(spec);
    const [accepted, duplicates]: [LocalRequest[], number[]] = [[], []];
    campaign.addedAtMs = Date.now();
    let refusal: Sent['refusal'];
    for (const sent of requests) {
      const holder = this.transport.find(sent.id);
      const isOutsider = holder !== undefined && holder.campaign !== campaign;
      const isDuplicate = !isOutsider && this.transport.has(sent.id);
      if (!isDuplicate) refusal = campaign.closesAs ?? (isOutsider && holder.stage !== 'ended' ? 'idTaken' : undefined);
      if (refusal) break;
      if (isDuplicate) duplicates.push(accepted.length + duplicates.length);
      else accepted.push(this.transport.accept(sent, campaign));
    }
    for (const request of accepted) campaign.unended.add(request);
    campaign.total += accepted.length;
    campaign.pending += accepted.length;
    await this.transport.onArrival(accepted);
    return { handled: accepted.length + duplicates.length, duplicates, refusal };
  }

  async steer(action: CampaignAction, spec: CampaignSpec): Promise<void> {
    const campaign = action === 'seal' ? await this.#open(spec) : await this.#get(spec.name);
    if (campaign.endedAtMs !== undefined || campaign.closesAs === 'cancelled') return;
    if (action === 'resume' && !campaign.paused) return;
    if (action !== 'seal') campaign.paused = action === 'pause';
    if (action === 'seal' || action === 'cancel') {
      campaign.state = 'sealed';
      campaign.closesAs = action === 'seal' ? 'finished' : 'cancelled';
    }
    if (action === 'cancel') {
      campaign.isCancelled = true;
      const error = new RevokedError('the request was cancelled with its campaign');
      // All at once, so that none of them starts meanwhile.
      await Promise.all([...campaign.unended].map((request) => this.transport.withdraw(request, error)));
    }
    await this.transport.onSteer(campaign, action);
    await this.#endIfDone(campaign);
  }

  async read({
    name,
    before,
    limit,
    isActive,
  }: CampaignQuery): Promise<{ campaigns: StoredCampaign[]; cursor: string | undefined }> {
    const all = name === undefined ? [...this.#campaigns.values()].reverse() : [await this.#get(name)];
    const older = all.filter(
      ({ number, endedAtMs }) => (before === undefined || number < before) && !(isActive && endedAtMs),
    );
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

  /** Notes that one of a campaign's requests has ended. */
  async count(campaign: LocalCampaign, request: LocalRequest, result: Result): Promise<void> {
    const ignoresResult = this.transport.ignoresResultOf(request);
    campaign.unended.delete(request);
    campaign.outcomes.push({ id: request.sent.id, ...result, ...(ignoresResult && { value: undefined }) });
    campaign.pending--;
    campaign[result.state === 'SUCCESS' ? 'succeeded' : result.state === 'FAILURE' ? 'failed' : 'revoked']++;
    await this.#endIfDone(campaign);
  }

  close(): void {
    this.#campaigns.clear();
    this.#waits.wake();
  }

  async #get(name: string): Promise<LocalCampaign> {
    const campaign = this.#campaigns.get(name);
    if (!campaign) throw refusalError(this.host.taskName, name, 'unknown');
    await this.#endIfDone(campaign);
    return campaign;
  }

  async #open({ name, rank, defaultRank, abandonMs, onEnd }: CampaignSpec): Promise<LocalCampaign> {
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
        unended: new Set<LocalRequest>(),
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

  async #endIfDone(campaign: LocalCampaign): Promise<void> {
    campaign.choreInMs = Math.max(campaign.addedAtMs + campaign.abandonMs - Date.now(), 0);
    if (campaign.endedAtMs !== undefined || campaign.pending > 0) return;
    if (!campaign.closesAs && campaign.choreInMs > 0) return;
    campaign.closesAs ??= 'abandoned';
    Object.assign(campaign, { state: campaign.closesAs, paused: false, endedAtMs: Date.now() });
    this.#waits.wake(campaign.name);
    if (!campaign.onEnd) return;
    const onEnd: OnEnd = JSON.parse(campaign.onEnd);
    const callback = { ...callbackOf(this.host.taskName, campaign, onEnd), flags: '' };
    await this.host.transportOf(onEnd.task).send([callback], undefined);
  }
}
