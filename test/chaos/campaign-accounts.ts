// Sets each campaign's counts and callbacks against what became of its requests, and its batches against its steering.
import type { CampaignEnding, CampaignSummary } from 'sheaf';
import type { Evidence, Fates } from './accounts.js';
import type { ChaosCampaign } from './campaign.js';
import { LEASE_MS } from './faults.js';
import { type Journal, meets, type Span } from './journal.js';

/** One run of the task that campaigns call when they end. */
export interface Callback {
  readonly atMs: number;
  readonly ending: CampaignEnding;
  /** The argument that the campaign gave for it, which is its name. */
  readonly name: string;
}

/** What became of the campaigns. Each list has a line for each thing that is wrong. */
export interface CampaignAccounts {
  campaigns: number;
  pausedCampaigns: number;
  cancelledCampaigns: number;
  /** Endings after the first of each campaign, which replays led to. */
  laterRounds: number;
  callbacks: number;
  /** Campaigns whose last callback has other counts than they have now, since a lost worker came back. */
  correctedCampaigns: number;
  /** Campaigns whose counts or state are not what the handlers' log and the steering make them. */
  miscounted: string[];
  /** Endings with no callback, with several, or with one that has the wrong counts. */
  wrongCallbacks: string[];
  /** Batches that were asked for during a pause or after a cancel, and held requests of that campaign. */
  forbiddenBatches: string[];
}

/** One campaign, with all that is known of it. */
interface Case {
  readonly campaign: ChaosCampaign;
  /** What Redis says of it at the end. */
  readonly stored: CampaignSummary;
  readonly fates: Fates;
  readonly callbacks: readonly Callback[];
  readonly batches: Journal['held'];
  /** From its first `add()` until its last callback or batch. */
  readonly life: Span;
  /** False if a rollback may have removed it. */
  readonly isWhole: boolean;
}

const COUNTS = ['total', 'pending', 'succeeded', 'failed', 'revoked'] as const;
const spell = (counts: Pick<CampaignEnding, (typeof COUNTS)[number]>): string =>
  COUNTS.map((name) => `${counts[name]} ${name}`).join(', ');

/** Checks each campaign, given the fates of its requests, which are those that the handlers' log bears out. */
export function settleCampaigns(fatesOf: ReadonlyMap<ChaosCampaign, Fates>, evidence: Evidence): CampaignAccounts {
  const accounts: CampaignAccounts = {
    campaigns: fatesOf.size,
    pausedCampaigns: 0,
    cancelledCampaigns: 0,
    laterRounds: 0,
    callbacks: evidence.callbacks.length,
    correctedCampaigns: 0,
    miscounted: [],
    wrongCallbacks: [],
    forbiddenBatches: [],
  };
  const batchesOf = new Map<string, Journal['held']>();
  for (const batch of evidence.journal.held) {
    if (!batchesOf.get(batch.campaign)?.push(batch)) batchesOf.set(batch.campaign, [batch]);
  }
  for (const [campaign, fates] of fatesOf) {
    const about = (faults: string[]): string[] =>
      faults.map((fault) => `${campaign.name} of ${campaign.task} ${fault}`);
    const stored = evidence.campaigns.get(campaign.name);
    if (!stored) {
      const mayBeLost = campaign.wasUnknown && countRollbacks(campaign.created as Span, evidence) > 0;
      if (!mayBeLost) accounts.miscounted.push(...about(['is unknown']));
      continue;
    }
    const known = gather({ campaign, stored, fates, batches: batchesOf.get(campaign.name) ?? [] }, evidence);
    const last = known.callbacks.at(-1)?.ending;
    if (campaign.pause) accounts.pausedCampaigns++;
    if (stored.state === 'cancelled') accounts.cancelledCampaigns++;
    if (last && spell(last) !== spell(stored)) accounts.correctedCampaigns++;
    accounts.laterRounds += stored.round - 1;
    accounts.miscounted.push(...about([...checkCounts(known), ...checkState(known, evidence)]));
    accounts.wrongCallbacks.push(...about(checkCallbacks(known, evidence)));
    accounts.forbiddenBatches.push(...about(checkBatches(known, evidence)));
  }
  return accounts;
}

function gather(given: Pick<Case, 'campaign' | 'stored' | 'fates' | 'batches'>, evidence: Evidence): Case {
  const { campaign, batches } = given;
  const callbacks = evidence.callbacks.filter(({ name }) => name === campaign.name);
  const created = campaign.created as Span;
  const toMs = Math.max(created.toMs, ...[...callbacks, ...batches].map(({ atMs }) => atMs));
  const isWhole = countRollbacks(created, evidence) === 0;
  return { ...given, callbacks, life: { fromMs: created.fromMs, toMs }, isWhole };
}

function checkCounts({ campaign, stored, fates, isWhole }: Case): string[] {
  const { succeeded, revoked } = fates;
  const failed = fates.lost + fates.rejected;
  const logged = { total: succeeded + failed + revoked, pending: 0, succeeded, failed, revoked };
  const agrees = COUNTS.every((name) => (isWhole ? stored[name] === logged[name] : stored[name] <= logged[name]));
  if (!agrees) return [`counts ${spell(stored)}, and has ${spell(logged)}`];
  return isWhole && campaign.wasUnknown ? ['was unknown to a call'] : [];
}

function checkState({ campaign: { cancel, seal, wasUnknown }, stored }: Case, evidence: Evidence): string[] {
  const hadEnded = cancel && seal && stored.endedAt && stored.endedAt <= cancel.to;
  const mayFinish = !cancel || hadEnded || wasUnknown || countRollbacks(cancel, evidence) > 0;
  const isRight = stored.state === 'finished' ? mayFinish : stored.state === 'cancelled' && cancel;
  return isRight && !stored.paused ? [] : [`is ${stored.state}${stored.paused ? ' and paused' : ''}`];
}

function checkCallbacks(known: Case, evidence: Evidence): string[] {
  const { stored, callbacks, life } = known;
  const faults: string[] = [];
  // An ending that Redis lost happens again, perhaps with other counts.
  const rollbacks = countRollbacks(life, evidence);
  const lastRound = Math.max(stored.round, ...callbacks.map(({ ending }) => ending.round));
  for (let round = 1; round <= lastRound; round++) {
    const count = callbacks.filter(({ ending }) => ending.round === round).length;
    const expected = round <= stored.round ? 1 : 0;
    if (count < expected || count > expected + rollbacks) faults.push(`has ${count} callbacks for round ${round}`);
  }
  for (const { ending } of callbacks) {
    const isOwn = ending.task === stored.task && ending.name === stored.name;
    const isEnded = ending.pending === 0 && ending.total === ending.succeeded + ending.failed + ending.revoked;
    if (isOwn && isEnded && (rollbacks > 0 || leadsToStored(ending, known, evidence))) continue;
    faults.push(`is ${stored.state} with ${spell(stored)}, and called back with ${JSON.stringify(ending)}`);
  }
  return faults;
}

/** After an ending, only a failure can change: by a replay, which opens a round, or by a lost worker's late outcome. */
function leadsToStored(ending: CampaignEnding, known: Case, evidence: Evidence): boolean {
  const { stored, fates } = known;
  if (ending.state !== stored.state || ending.total !== stored.total) return false;
  if (ending.succeeded > stored.succeeded || ending.revoked > stored.revoked) return false;
  const isLast = ending.round === stored.round;
  const mostUndone = countCorrectable(known, evidence) + (isLast ? 0 : fates.replayed);
  return ending.failed - stored.failed <= mostUndone && (isLast || ending.failed > 0);
}

/** How many of a campaign's requests may have been declared lost while their worker lived. */
function countCorrectable({ campaign, stored, life }: Case, evidence: Evidence): number {
  if (evidence.acksLate) return 0;
  // A worker notes a loss once Redis has stored it, so one that is killed just then notes nothing.
  const wasKill = [...evidence.endedAtMs.values()].some((atMs) => meets(life, { fromMs: atMs, toMs: atMs + LEASE_MS }));
  if (wasKill && evidence.absences.some((away) => meets(life, away))) return stored.total;
  const declared = evidence.journal.declaredLost.filter(({ id }) => id.startsWith(`${campaign.name}/`));
  if (declared.length === 0) return 0;
  const stillLost = new Set(evidence.letters.filter(({ mayHaveRun }) => mayHaveRun).map(({ id }) => id));
  return new Set(declared.map(({ id }) => id).filter((id) => !stillLost.has(id))).size;
}

function checkBatches(known: Case, evidence: Evidence): string[] {
  const { campaign, stored, batches, isWhole } = known;
  const { pause, resume, cancel } = campaign;
  const isKept = (call: Span | undefined): call is Span => isWhole && !!call && countRollbacks(call, evidence) === 0;
  const lifted = resume ?? cancel;
  // An ending ends a pause too, and a lost worker's late retry may run after it.
  const mayRunEnded = lifted && stored.endedAt && stored.endedAt <= lifted.to && countCorrectable(known, evidence) > 0;
  const pauseEndMs = lifted && !mayRunEnded ? lifted.fromMs : 0;
  return batches.flatMap(({ batch, atMs }) => {
    if (batch === undefined) return [];
    const askedAtMs = evidence.takes.askedAtMs(campaign.task, batch);
    if (isKept(cancel) && stored.state === 'cancelled' && askedAtMs > cancel.toMs) return `ran in ${batch}, cancelled`;
    const isInPause = isKept(pause) && askedAtMs > pause.toMs && atMs < pauseEndMs;
    return isInPause ? `ran in ${batch}, paused` : [];
  });
}

function countRollbacks(span: Span, { rollbacks }: Evidence): number {
  return rollbacks.filter((rollback) => meets(span, rollback)).length;
}
