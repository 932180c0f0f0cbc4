// Sets what Redis says at the end against what was sent, what was steered and what handlers noted.
import PQueue from 'p-queue';
import type { CampaignSummary, DeadLetter, Result } from 'sheaf';
import type { ChaosCampaign } from './campaign.js';
import { type Callback, type CampaignAccounts, settleCampaigns } from './campaign-accounts.js';
import { Versions } from './collapse-accounts.js';
import { LEASE_MS } from './faults.js';
import { type Journal, meets, type Span } from './journal.js';
import { type LimitAccounts, settleLimits } from './limit-accounts.js';
import type { Operator } from './operator.js';
import type { Accepted } from './producer.js';
import type { Speeds } from './rates.js';
import type { TakeTimes } from './takes.js';
import { countdownOf, PLANNED_ERROR, SCHEDULES } from './workload.js';

/** All that is known once a run is over. */
export interface Evidence {
  readonly acksLate: boolean;
  readonly accepted: readonly Accepted[];
  /** The numbers of the requests whose priority is `high`. */
  readonly high: ReadonlySet<number>;
  readonly operator: Operator;
  readonly letters: readonly DeadLetter[];
  readonly journal: Journal;
  /** What Redis says of each campaign, by its name. */
  readonly campaigns: ReadonlyMap<string, CampaignSummary>;
  readonly callbacks: readonly Callback[];
  readonly takes: TakeTimes;
  /** When each worker that was ended on purpose was signalled, by its process id. */
  readonly endedAtMs: ReadonlyMap<number, number>;
  readonly absences: readonly (Span & { pid: number })[];
  /** Those of the absences in which the process was frozen. */
  readonly freezes: readonly (Span & { pid: number })[];
  /** When each command of the operator that was delivered late was held back. */
  readonly lateSteering: readonly Span[];
  readonly speeds: Speeds;
  /** The times whose writes Redis may have lost. */
  readonly rollbacks: readonly Span[];
}

/** How many requests met each fate. */
export interface Fates {
  /** SUCCESS with the right value, after a handler saw it, and with no dead letter. */
  succeeded: number;
  /** REVOKED, by a call that can have reached it, or by a later version. */
  revoked: number;
  /** FAILURE, and kept as a dead letter that may have run: its worker was really ended, or Redis lost writes. */
  lost: number;
  /** FAILURE by plan, in a campaign that was cancelled, whose letters are not replayed. */
  rejected: number;
  /** Unknown to Redis, which accepted it after a snapshot that it went back to. */
  vanished: number;
  unaccounted: number;
  /** Those of the successes that came after a planned failure. */
  replayed: number;
}

/** What became of the accepted requests, each of which has one fate, and of their campaigns. */
export interface Accounts extends Fates, CampaignAccounts, LimitAccounts {
  accepted: number;
  /** The first few that are unaccounted for. */
  examples: string[];
  /** The lost requests that no handler saw. */
  lostUnseen: number;
  /** Those of the revoked requests that a purge ended. */
  purged: number;
  /** Those of the revoked requests whose campaign was cancelled. */
  cancelled: number;
  /** Requests with a collapse key, and those of the revoked requests that a later one replaced. */
  versions: number;
  superseded: number;
  /** Versions that started, or were retried, in a batch that was asked for after a later one had been accepted. */
  staleStarts: string[];
  /** Runs that no retry, replay or second call asked for. */
  duplicates: number;
  /** The first few requests that had one. */
  duplicated: string[];
  /** Own ids that Redis took for new while it had them. */
  idsAcceptedTwice: number;
  /** How far the counts that purges gave are from what they did. */
  purgeMiscount: number;
  /** Requests that a checkpoint confirmed, and that were then reported lost or confirmed again. */
  undoneCheckpoints: number;
  /** Exclusive batches that began while another held their lock, and no fault explains it. */
  overlaps: string[];
  /** The same, where one of the two workers may have been away for longer than its lease. */
  excusedOverlaps: number;
  ticks: number;
  duplicateTicks: number;
  /** The schedules that never ran. */
  idleSchedules: string[];
}

interface Run {
  readonly pid: number;
  readonly atMs: number;
  readonly attempt: number | 'last';
}

/** One request, with all that is known of it. */
interface Case {
  readonly number: number;
  readonly accepted: Accepted;
  readonly result: Result;
  readonly letter: DeadLetter | undefined;
  readonly runs: readonly Run[];
  /** A later request with its collapse key may have been accepted. */
  readonly mayBeReplaced: boolean;
}

const FATES = ['succeeded', 'revoked', 'lost', 'rejected', 'vanished'] as const;
const NO_FATES: Fates = { succeeded: 0, revoked: 0, lost: 0, rejected: 0, vanished: 0, unaccounted: 0, replayed: 0 };

/** Whether a letter is one that a fault of this run explains. A worker's id has its process id. */
export function isExplained(letter: DeadLetter, faults: Pick<Evidence, 'endedAtMs' | 'rollbacks'>): boolean {
  if (letter.error.name !== 'WorkerLostError' || !letter.mayHaveRun) return false;
  return faults.rollbacks.length > 0 || faults.endedAtMs.has(Number(/-(\d+)-\w+ died/.exec(letter.error.message)?.[1]));
}

/** Gives each accepted request its fate, and checks the rest of the journal. */
export async function settleAccounts(evidence: Evidence): Promise<Accounts> {
  const { journal, letters } = evidence;
  const letterOf = new Map(letters.map((letter) => [letter.args[0], letter]));
  const runsOf = new Map<number, Run[]>();
  for (const { pid, atMs, requests } of journal.ran) {
    for (const [number, attempt] of requests)
      runsOf.set(number, [...(runsOf.get(number) ?? []), { pid, atMs, attempt }]);
  }

  const knownIds = new Map<unknown, string>([
    ...letters.map(({ args, id }) => [args[0], id] as const),
    ...journal.held.flatMap(({ requests }) => requests),
  ]);

  const versions = new Versions(evidence);
  const fates = { ...NO_FATES };
  const campaignFates = new Map<ChaosCampaign, Fates>();
  const counts = {
    accepted: 0,
    lostUnseen: 0,
    purged: 0,
    cancelled: 0,
    superseded: 0,
    duplicates: 0,
    idsAcceptedTwice: 0,
  };
  const examples: string[] = [];
  const duplicated: string[] = [];
  const resultsOf = await new PQueue({ concurrency: 50 }).addAll(
    evidence.accepted.map((accepted) => () => accepted.read(knownIds)),
  );
  for (const [at, accepted] of evidence.accepted.entries()) {
    if (!mayBeNewAgain(accepted, evidence)) counts.idsAcceptedTwice += accepted.sentAgain?.accepted ?? 0;
    const ownFates = { ...NO_FATES };
    if (accepted.campaign) campaignFates.set(accepted.campaign, ownFates);
    for (const [offset, result] of (resultsOf[at] ?? []).entries()) {
      const number = accepted.firstNumber + offset;
      const runs = runsOf.get(number) ?? [];
      const request = {
        number,
        accepted,
        result,
        letter: letterOf.get(number),
        runs,
        mayBeReplaced: versions.mayBeReplaced(number),
      };
      const verdict = judgeSteering(request, evidence) ?? judge(request, evidence);
      const fate = FATES.find((name) => name === verdict) ?? 'unaccounted';
      for (const tally of [fates, ownFates]) {
        tally[fate]++;
        if (fate === 'succeeded' && hadPlannedFailure(request)) tally.replayed++;
      }
      counts.accepted++;
      const duplicates = countDuplicates(request, evidence);
      counts.duplicates += duplicates;
      if (duplicates > 0 && duplicated.length < 5) duplicated.push(describeRuns(request));
      if (fate === 'lost' && runs.length === 0) counts.lostUnseen++;
      if (result.state === 'REVOKED' && accepted.task === 'purged') counts.purged++;
      if (fate === 'revoked' && isSuperseded(result)) counts.superseded++;
      else if (fate === 'revoked' && accepted.campaign?.cancel) counts.cancelled++;
      if (fate !== 'unaccounted' || examples.length === 5) continue;
      examples.push(`request ${number} of ${accepted.task} is ${result.state}, and ${verdict}`);
    }
  }

  const kept = journal.checkpointed.filter((checkpoint) => !mayBeUndone(checkpoint, evidence));
  const checkpointed = kept.flatMap(({ numbers }) => numbers);
  return {
    ...counts,
    ...fates,
    ...settleCampaigns(campaignFates, evidence),
    ...settleLimits(evidence),
    versions: versions.count,
    staleStarts: versions.findStaleStarts(),
    examples,
    duplicated,
    purgeMiscount: countPurgeError(counts.purged, evidence),
    undoneCheckpoints: repeatsIn(checkpointed) + checkpointed.filter((number) => letterOf.has(number)).length,
    ...findOverlaps(evidence),
    ticks: journal.tick.length,
    duplicateTicks: repeatsIn(journal.tick.map(({ schedule, scheduledAt }) => `${schedule} ${scheduledAt}`)),
    idleSchedules: SCHEDULES.filter((name) => !journal.tick.some(({ schedule }) => schedule === name)),
  };
}

/** Gives a request's fate, or else what is wrong. */
function judge({ number, accepted, result, letter, runs, mayBeReplaced }: Case, evidence: Evidence): string {
  if (letter) {
    const isCancelled = evidence.campaigns.get(letter.campaign ?? '')?.state === 'cancelled';
    if (isCancelled && result.state === 'FAILURE' && letter.error.name === PLANNED_ERROR) return 'rejected';
    const isLost = result.state === 'FAILURE' && isExplained(letter, evidence);
    return isLost ? 'lost' : `its dead letter says: ${letter.error.message}`;
  }
  const finishes = runs.filter(({ attempt }) => attempt === 'last');
  switch (result.state as string) {
    case 'SUCCESS':
      if (finishes.length === 0) return 'no handler finished it';
      return result.value === number ? 'succeeded' : `its value is ${result.value}`;
    case 'REVOKED': {
      if (isSuperseded(result)) {
        if (!mayBeReplaced) return 'no later version replaced it';
      } else if (!mayBeRevoked(number, accepted, evidence)) return 'nobody revoked it';
      // Its take, which is what Redis would remember, came at most a lease before the handler was called.
      const isForgotten = ({ atMs }: Run): boolean => mayBeUndone({ fromMs: atMs - LEASE_MS, toMs: atMs }, evidence);
      return evidence.acksLate || finishes.every(isForgotten) ? 'revoked' : 'a handler finished it';
    }
    // A handle takes an id that Redis once had, and has no more, for one whose result has expired.
    case 'EXPIRED':
    case 'PENDING': {
      const sends = [accepted.sent, accepted.sentAgain ?? accepted.sent];
      return sends.every((span) => mayBeUndone(span, evidence)) ? 'vanished' : 'Redis cannot have lost it';
    }
    default:
      return 'it has no dead letter';
  }
}

/** Says what is wrong, if a steering call that gave an answer, and that Redis has kept, did not do what it said. */
function judgeSteering({ number, accepted, result, runs }: Case, evidence: Evidence): string | undefined {
  const revoke = evidence.operator.revokes.get(number);
  // Redis may have lost the request itself, but not after it has kept a revoke of it.
  if (revoke?.answer === true && !mayBeUndone(revoke, evidence)) {
    if (result.state !== 'REVOKED') return 'revoke() gave true';
    // With acksLate, a worker that comes back may still start a batch that was taken from it meanwhile.
    const isStale = ({ pid, atMs }: Run): boolean => evidence.acksLate && mayHaveLostLease(pid, atMs, evidence);
    if (runs.some((run) => run.atMs > revoke.toMs && !isStale(run))) return 'it ran after revoke() gave true';
  }
  if (accepted.task !== 'purged' || result.state === 'REVOKED' || mayBeUndone(accepted.sent, evidence))
    return undefined;
  const dueAtMs = accepted.sent.fromMs + (countdownOf(accepted.task, number) ?? 0) * 1000;
  const wasDelayedThroughout = (purge: Span): boolean => accepted.sent.toMs < purge.fromMs && purge.toMs < dueAtMs;
  return surePurges(evidence).some(wasDelayedThroughout) ? 'a purge passed it over' : undefined;
}

/** A `revoke()` that gave false counts too, since it keeps a running request from being retried or handed back. */
function mayBeRevoked(number: number, { task, sent, campaign }: Accepted, { operator }: Evidence): boolean {
  if (campaign?.cancel) return true;
  return task === 'purged' ? operator.purges.some(({ toMs }) => toMs > sent.fromMs) : operator.revokes.has(number);
}

function isSuperseded(result: Result): boolean {
  return result.state === 'REVOKED' && result.error?.name === 'SupersededError';
}

function surePurges(evidence: Evidence): Operator['purges'] {
  return evidence.operator.purges.filter((purge) => purge.answer !== undefined && !mayBeUndone(purge, evidence));
}

/** The purges ended at least what the sure ones counted, and exactly that if all are sure. */
function countPurgeError(purged: number, evidence: Evidence): number {
  const sure = surePurges(evidence);
  const uncounted = purged - sure.reduce((sum, { answer = 0 }) => sum + answer, 0);
  return sure.length === evidence.operator.purges.length ? Math.abs(uncounted) : Math.max(-uncounted, 0);
}

function hadPlannedFailure({ accepted, runs }: Case): boolean {
  return accepted.task === 'flaky' && runs.some(({ attempt }) => attempt !== 'last');
}

/** Each attempt runs once, and once more for each call that asked for the request after Redis had lost an earlier one. */
function countDuplicates(request: Case, evidence: Evidence): number {
  const { number, accepted, runs } = request;
  const replays = evidence.operator.replays.get(number) ?? [];
  const newAgain = mayBeNewAgain(accepted, evidence) ? 1 : 0;
  const allowed = 1 + newAgain + replays.filter((replay) => mayBeUndone(replay, evidence)).length;
  let duplicates = 0;
  for (const attempt of new Set(runs.map((run) => run.attempt))) {
    duplicates += Math.max(runs.filter((run) => run.attempt === attempt).length - allowed, 0);
  }
  if (!hadPlannedFailure(request) || newAgain) return duplicates;
  // A second run of a planned failure succeeds, so only its time tells it from a replay.
  const askedAtMs = replays[0]?.fromMs ?? evidence.operator.replayedAllAtMs;
  return duplicates + (runs.some(({ attempt, atMs }) => attempt === 'last' && atMs < askedAtMs) ? 1 : 0);
}

function describeRuns({ number, accepted: { task, campaign }, runs }: Case): string {
  const each = runs.map(({ pid, atMs, attempt }) => `${attempt} in ${pid} at ${Math.round(atMs)} ms`);
  return `request ${number} of ${task}${campaign ? ` in ${campaign.name}` : ''} had the attempts ${each.join(', ')}`;
}

/** Whether Redis may have lost these own ids before the second call with them. */
function mayBeNewAgain({ sent, sentAgain }: Accepted, { rollbacks }: Evidence): boolean {
  // Redis is back only after a rollback's end, so a call that it answered by then came before the loss.
  return rollbacks.some(
    (rollback) => meets(sent, rollback) && sentAgain !== undefined && sentAgain.toMs > rollback.toMs,
  );
}

function findOverlaps(evidence: Evidence): Pick<Accounts, 'overlaps' | 'excusedOverlaps'> {
  const { locked, unlocked } = evidence.journal;
  const endOf = new Map(unlocked.map(({ pid, batch, atMs }) => [`${pid} ${batch}`, atMs]));
  // A tick that was declared lost lets the next one fire. It may still come back, and then run on any worker.
  const lostIds = new Set<unknown>(evidence.journal.declaredLost.map(({ id }) => id));
  const holders = new Map<string, { pid: number; toMs: number; tickId?: string }[]>();
  const found = { overlaps: [] as string[], excusedOverlaps: 0 };
  for (const { pid, batch, lock, atMs, tickId } of locked.toSorted((a, b) => a.atMs - b.atMs)) {
    const others = (holders.get(lock) ?? []).filter(({ toMs }) => toMs > atMs);
    for (const other of others) {
      const wasAway = [pid, other.pid].some((either) => mayHaveLostLease(either, atMs, evidence));
      if (wasAway || lostIds.has(tickId) || lostIds.has(other.tickId)) found.excusedOverlaps++;
      else found.overlaps.push(lock);
    }
    // A batch that never ended ran until its worker was ended.
    const toMs = endOf.get(`${pid} ${batch}`) ?? evidence.endedAtMs.get(pid) ?? atMs;
    holders.set(lock, [...others, { pid, toMs, tickId }]);
  }
  return found;
}

/** A lease cannot run out in less than half its length. A worker has found out by a lease after it is back. */
function mayHaveLostLease(pid: number, atMs: number, { absences }: Evidence): boolean {
  return absences.some(
    (away) => away.pid === pid && Math.min(atMs, away.toMs) > away.fromMs + LEASE_MS / 2 && atMs < away.toMs + LEASE_MS,
  );
}

/** Whether Redis may have lost a write that was made in this time. */
function mayBeUndone(span: Span, { rollbacks }: Evidence): boolean {
  return rollbacks.some((rollback) => meets(span, rollback));
}

function repeatsIn(values: readonly unknown[]): number {
  return values.length - new Set(values).size;
}
