// What the manual says of campaigns: what callers do to one, how it ends, and what it then reports.
import type { CampaignProgress } from 'sheaf';
import type { Model } from './model.js';
import { type Call, type Campaign, type CampaignOptions, type Letter, RESULT_DAYS, type Request } from './terms.js';

/** The answer to a call that rejects with a `CampaignError`. */
export const REFUSED = 'refused';

export type Action = 'seal' | 'pause' | 'resume' | 'cancel';

/** What `add()` gives. If it is refused, the counts are those of the error's `sent`. */
export interface Added {
  accepted: number;
  duplicates: number;
  isRefused: boolean;
}

export function named(model: Model, name: string): Campaign | undefined {
  return model.campaigns.find((campaign) => campaign.name === name);
}

export function add(model: Model, name: string, options: CampaignOptions, calls: Call[]): Added {
  const added = { accepted: 0, duplicates: 0, isRefused: false };
  const campaign = open(model, name, options);
  if (!campaign) return { ...added, isRefused: true };
  campaign.addedDay = model.today;
  for (const call of calls) {
    if (campaign.endsAs && !model.isTaken(call.id)) return { ...added, isRefused: true };
    const holder = model.find(call.id);
    if (holder && model.campaignOf(holder) !== campaign) return { ...added, isRefused: true };
    added[model.send(call, campaign) ? 'duplicates' : 'accepted']++;
  }
  return added;
}

/** Gives the test of whether a name selects a letter: one of the campaign that has the name now, or else of any that had. */
export function selectedBy(model: Model, name: string): (letter: Letter) => boolean {
  const current = named(model, name);
  return ({ request }) => (current ? request.campaignNumber === current.number : request.campaign === name);
}

export function steer(model: Model, name: string, options: CampaignOptions, action: Action): 'done' | typeof REFUSED {
  const campaign = action === 'seal' ? open(model, name, options) : named(model, name);
  if (!campaign) return REFUSED;
  if (campaign.endedDay !== undefined || campaign.endsAs === 'cancelled') return 'done';
  const pending = pendingIn(model, campaign);
  if (action === 'seal') {
    if (!campaign.endsAs) flushBuffers(model, campaign, 'applies');
    campaign.endsAs ??= 'finished';
    return 'done';
  }
  campaign.isPaused = action === 'pause';
  if (action === 'pause') for (const request of pending) Object.assign(request, { wasPaused: true, passedBy: [] });
  if (action === 'cancel') {
    campaign.endsAs = 'cancelled';
    model.cancelled.add(campaign.number);
    for (const request of pending) if (request.batch === undefined) model.drop(request);
  }
  return 'done';
}

/** Ends the campaigns that can end, and removes those that have expired. Call it after any change to the model. */
export function tend(model: Model): void {
  model.campaigns = model.campaigns.filter(({ endedDay = Infinity }) => endedDay + RESULT_DAYS > model.today);
  for (const campaign of model.campaigns.filter(({ endedDay }) => endedDay === undefined)) {
    const isAbandoned = !campaign.endsAs && campaign.addedDay + campaign.abandonDays <= model.today;
    // Its last short batch is flushed when a worker notices, which takes real time.
    if (isAbandoned) flushBuffers(model, campaign, 'may apply');
    if ((isAbandoned || campaign.endsAs) && pendingIn(model, campaign).length === 0) end(model, campaign);
  }
}

export function progressOf(model: Model, campaign: Campaign): CampaignProgress {
  const { endsAs, endedDay, outcomes, isPaused: paused } = campaign;
  const count = (state: string): number => [...outcomes.values()].filter((peek) => peek.state === state).length;
  const pending = pendingIn(model, campaign).length;
  const counts = { pending, succeeded: count('SUCCESS'), failed: count('FAILURE'), revoked: count('REVOKED') };
  const closed = endedDay === undefined ? 'sealed' : endsAs;
  return { state: (endsAs && closed) ?? 'open', total: pending + outcomes.size, ...counts, paused };
}

/** Gives a campaign, which it creates if need be; or nothing, if an option is not the stored one. */
function open(model: Model, name: string, options: CampaignOptions): Campaign | undefined {
  const { owner, priority = model.priority, abandonDays = 1 } = options;
  if (!named(model, name)) {
    const fresh = { addedDay: model.today, isPaused: false, round: 1, outcomes: new Map() };
    model.campaigns.push({ name, number: ++model.campaignsMade, owner, priority, abandonDays, ...fresh });
  }
  const campaign = named(model, name) as Campaign;
  const isSame = (option: keyof CampaignOptions): boolean => [undefined, campaign[option]].includes(options[option]);
  return isSame('owner') && isSame('priority') && isSame('abandonDays') ? campaign : undefined;
}

function end(model: Model, campaign: Campaign): void {
  campaign.endsAs ??= 'abandoned';
  campaign.endedDay = model.today;
  campaign.isPaused = false;
  const { name, round, owner } = campaign;
  if (owner) model.callbacks.push([{ name, round, ...progressOf(model, campaign) }, owner]);
}

/** Flushes each buffer that holds a request of the campaign, or that one may come back to. */
function flushBuffers(model: Model, campaign: Campaign, certainty: 'applies' | 'may apply'): void {
  const wasReady = model.requests.filter(({ firstReadyDay }) => firstReadyDay <= model.today);
  const own = wasReady.filter((request) => model.campaignOf(request) === campaign);
  if (own.length === 0) return;
  for (const request of wasReady) {
    request.sharedFlush ??= 'may apply';
    if (own.some(({ key }) => key === request.key)) request.flush ??= 'may apply';
  }
  if (certainty === 'may apply') return;
  const isInShared = model.takeable().some((request) => own.includes(request) && request.buffer === 'shared');
  for (const request of model.inStage('waiting')) {
    if (own.includes(request)) request.flush = 'applies';
    else if (isInShared) request.sharedFlush = 'applies';
  }
}

function pendingIn(model: Model, campaign: Campaign): Request[] {
  return model.requests.filter((request) => model.campaignOf(request) === campaign);
}
