// What the manual says of one task's requests, in memory. It never chooses a batch: it is told of each, and rules.ts
// says whether that batch was allowed. Campaigns, collapsing, limits and schedules have their own files.
//
// Its clock counts whole days. The real time that a run takes, and an hour by which Redis's clock is wrong, are then
// too small to decide whether a wait is over.
import type { Priority } from 'sheaf';
import { inherit, SUPERSEDED, supersede } from './collapse.js';
import {
  type Batch,
  type Call,
  type Callback,
  type Campaign,
  type Letter,
  type Limit,
  type Options,
  type Outcome,
  type Peek,
  type Rates,
  RESULT_DAYS,
  type Request,
  type Schedule,
  type Start,
} from './terms.js';

const REVOKED: Peek = { state: 'REVOKED', error: 'RevokedError' };

export class Model {
  today = 0;
  isPaused = false;
  /** Every worker that has served the task, by its number. One that is not live takes no more batches. */
  workers = new Map<number, Options & { isLive: boolean }>();
  batches: Batch[] = [];
  /** The requests that have not ended. */
  requests: Request[] = [];
  letters: Letter[] = [];
  results = new Map<string, { peek: Peek; untilDay: number; isOptional: boolean }>();
  /** The day until which the id of an ended request is refused. */
  claims = new Map<string, number>();
  buffer: Request['buffer'] = 'unsure';
  turns = 0;
  /** The task's priority, which a caller learns from its workers. */
  priority: Priority = 'normal';
  /** The campaigns that have not expired, oldest first. */
  campaigns: Campaign[] = [];
  campaignsMade = 0;
  /** The numbers of the cancelled campaigns, whose letters are never replayed, even once they have expired. */
  cancelled = new Set<number | undefined>();
  callbacks: Callback[] = [];
  schedules: Schedule[] = [];
  /** The day on which each request arrived or is to arrive, retries included. */
  arrivals: { key: string; day: number }[] = [];
  limit: Limit | undefined;
  starts: Start[] = [];
  /** By key, or for the whole task: the rates that replace the code's, and the day on which a throttle ends. */
  overrides = new Map<string, Rates>();
  rests = new Map<string, number>();
  /** The day before the last step of the clock. */
  dayBefore = -1;
  hasPurgedKey = false;
  /** The keys whose locks the step under way frees, in no set order. */
  keysBeingFreed: Batch['key'][] = [];

  clone(): Model {
    return Object.assign(new Model(), structuredClone({ ...this }));
  }

  stageOf(request: Request): 'running' | 'delayed' | 'waiting' {
    if (request.batch !== undefined) return 'running';
    return request.readyDay > this.today ? 'delayed' : 'waiting';
  }

  inStage(stage: 'running' | 'delayed' | 'waiting'): Request[] {
    return this.requests.filter((request) => this.stageOf(request) === stage);
  }

  /** The waiting requests that a batch may have: all but the purged ones and those of paused campaigns. */
  takeable(): Request[] {
    return this.inStage('waiting').filter((request) => !request.isPurged && !this.campaignOf(request)?.isPaused);
  }

  campaignOf({ campaignNumber }: Request): Campaign | undefined {
    return this.campaigns.find(({ number }) => number === campaignNumber);
  }

  /** The running batches, in an order that does not depend on which worker was quicker. */
  batchesInOrder(): Batch[] {
    return this.batches.toSorted((one, other) => Number(one.serials[0]) - Number(other.serials[0]));
  }

  openIn(batchId: string): Request[] {
    return this.requests.filter((request) => request.batch === batchId);
  }

  hasExpired(request: Request): boolean {
    return request.expiryDay <= this.today;
  }

  optionsOf(worker: number): Options & { isLive: boolean } {
    return this.workers.get(worker) as Options & { isLive: boolean };
  }

  liveOptions(): Options[] {
    return [...this.workers.values()].filter((worker) => worker.isLive);
  }

  /** Every answer that `peek()` may give. */
  peeks(id: string): Peek[] {
    const request = this.find(id);
    const result = this.results.get(id);
    const isKept = result !== undefined && result.untilDay > this.today;
    if (request) {
      const stage = this.stageOf(request);
      const place = stage === 'delayed' ? { stage, dueDay: request.readyDay } : { stage };
      const [pending, retry] = [{ state: 'PENDING' }, result?.peek ?? { state: 'PENDING' }];
      // The manual does not say whether the state RETRY expires as a result does.
      return (isKept ? [retry] : [pending, retry]).map((peek) => ({ ...peek, ...place }));
    }
    const outcome = this.outcomeOf(id);
    if (outcome) return [outcome];
    const letter = this.letters.find((letter) => letter.request.id === id && !letter.superseded);
    const gone = letter ? { state: 'FAILURE', error: letter.error } : { state: 'PENDING', stage: 'unknown' };
    if (!isKept) return [gone];
    return result.isOptional ? [result.peek, gone] : [result.peek];
  }

  isTaken(id: string): boolean {
    return Boolean(this.find(id) ?? this.outcomeOf(id)) || (this.claims.get(id) ?? 0) > this.today;
  }

  /** Gives whether the call was a duplicate. */
  send(call: Call, campaign?: Campaign): boolean {
    if (this.isTaken(call.id)) return true;
    const isDelayed = call.etaDay !== undefined || call.countdownDays !== undefined;
    const readyDay = Math.max(this.today, call.etaDay ?? this.today + (call.countdownDays ?? 0));
    const expiryDay = call.expiresOnDay ?? this.today + (call.expiresAfterDays ?? Infinity);
    const replaced = supersede(this, call);
    const request = this.admit(call, campaign, readyDay, expiryDay, isDelayed ? undefined : this.turns++);
    if (replaced && !isDelayed) inherit(this, request, replaced);
    this.arrivals.push({ key: call.key, day: request.arrivalDay });
    return false;
  }

  take(batch: Batch): void {
    this.batches.push(batch);
    for (const request of this.requests.filter(({ serial }) => batch.serials.includes(serial))) {
      request.batch = batch.id;
      request.arrivalDay = request.readyDay;
      request.flush &&= 'may apply';
      request.sharedFlush &&= 'may apply';
    }
  }

  /** Ends a request that has expired, is purged or replaced, or whose campaign is cancelled. */
  drop(request: Request, result: Peek = REVOKED): void {
    this.finish(request, result);
  }

  settle(serial: number, outcome: Outcome): void {
    const request = this.requests.find((request) => request.serial === serial) as Request;
    const { worker } = this.batches.find((batch) => batch.id === request.batch) as Batch;
    const { maxRetries, retryDays } = this.optionsOf(worker);
    request.batch = undefined;
    if (outcome.kind === 'resolve') {
      this.finish(request, { state: 'SUCCESS', value: outcome.value });
    } else if (outcome.kind === 'reject') {
      this.fail(request, outcome.error, outcome.mayHaveRun);
    } else if (outcome.kind === 'retry' && request.retries >= maxRetries) {
      this.fail(request, outcome.error ?? 'MaxRetriesError');
    } else if (request.isRevoked) {
      this.finishRevoked(request);
    } else if (this.campaignOf(request)?.endsAs === 'cancelled') {
      this.drop(request);
    } else if (request.isReplaced) {
      this.drop(request, SUPERSEDED);
    } else if (outcome.kind === 'retry') {
      request.retries++;
      request.readyDay = this.today + (outcome.countdownDays ?? retryDays);
      request.arrivalDay = request.readyDay;
      request.turn = undefined;
      this.arrivals.push({ key: request.key, day: request.readyDay });
      this.store(request, { state: 'RETRY', error: outcome.error });
    } else {
      request.releaseDay = this.today;
    }
  }

  /** Ends a batch, and gives `outcome` to the requests that are still open. */
  endBatch(batchId: string, outcome: Outcome): void {
    for (const { serial } of this.openIn(batchId)) this.settle(serial, outcome);
    this.batches = this.batches.filter((batch) => batch.id !== batchId);
  }

  /** Gives `undefined` where either answer is right. */
  revoke(id: string): boolean | undefined {
    const request = this.find(id);
    if (!request) {
      const answers = new Set(this.peeks(id).map(({ state }) => state === 'REVOKED'));
      return answers.size === 1 ? answers.has(true) : undefined;
    }
    if (request.batch !== undefined) {
      request.isRevoked = true;
      return false;
    }
    this.finishRevoked(request);
    // The manual does not say whether a lane keeps its turn when a request is taken out of it.
    this.forgetTurns();
    // A worker may be holding an expired request in order to end it.
    return this.hasExpired(request) ? undefined : true;
  }

  purge(): number {
    const purged = this.requests.filter((request) => request.batch === undefined);
    for (const request of purged) this.finish(request, REVOKED);
    return purged.length;
  }

  /** Gives the count of the key's waiting requests. Its delayed ones end later, in `dropPurged`. */
  purgeKey(key: string): number {
    this.hasPurgedKey = true;
    const purged = this.inStage('waiting').filter((request) => request.key === key);
    for (const request of purged) this.drop(request);
    for (const request of this.inStage('delayed')) request.isPurged ||= request.key === key;
    return purged.length;
  }

  /** Ends the purged requests that workers can now bring to their keys. */
  dropPurged(): void {
    const purged = this.isPaused ? [] : this.inStage('waiting').filter(({ isPurged }) => isPurged);
    for (const request of purged) if (!this.campaignOf(request)?.isPaused) this.drop(request);
  }

  /** Flushes one key, or all. */
  flush(key?: string): void {
    for (const request of this.requests.filter((request) => key === undefined || request.key === key)) {
      if (this.stageOf(request) === 'waiting') request.flush = 'applies';
      else if (request.firstReadyDay <= this.today) request.flush = 'may apply';
    }
  }

  replay(letters: Letter[], includeMayHaveRun: boolean): { retried: number; skipped: number } {
    const replayed = letters.filter(
      ({ request, superseded, mayHaveRun }) =>
        !superseded && (includeMayHaveRun || !mayHaveRun) && !this.cancelled.has(request.campaignNumber),
    );
    this.remove(replayed);
    // The manual gives no order to the requests of one replay.
    const turn = this.turns++;
    for (const { request } of replayed) {
      const lifeDays = (request.expiresAfterDays ?? Infinity) - (request.countdownDays ?? 0);
      const campaign = this.campaignOf(request);
      campaign?.outcomes.delete(request.id);
      if (campaign?.endedDay !== undefined) {
        campaign.endedDay = undefined;
        campaign.round++;
      }
      this.admit(request, campaign, this.today, this.today + lifeDays, turn);
      this.arrivals.push({ key: request.key, day: this.today });
    }
    return { retried: replayed.length, skipped: letters.length - replayed.length };
  }

  remove(letters: Letter[]): number {
    this.letters = this.letters.filter((letter) => !letters.includes(letter));
    return letters.length;
  }

  startWorker(worker: number, options: Options): void {
    this.workers.set(worker, { ...options, isLive: true });
    this.priority = options.priority ?? 'normal';
    this.limit = options.limit;
    this.followGroupBy();
  }

  /** @param isCutOff The worker reaches its `shutdownTimeout` at once. Otherwise its batches go on. */
  stopWorker(worker: number, isCutOff: boolean): void {
    const options = this.optionsOf(worker);
    options.isLive = false;
    // A worker that stops hands back a take that it has not started, and that take has used turns.
    this.forgetTurns();
    this.followGroupBy();
    if (!isCutOff) return;
    const lost: Outcome = options.acksLate
      ? { kind: 'release' }
      : { kind: 'reject', error: 'WorkerLostError', mayHaveRun: true };
    const batches = this.batches.filter((batch) => batch.worker === worker);
    // Batches are recovered one at a time. Other workers may take in between, while the later ones still hold locks.
    if (batches.length > 1 && options.exclusive) this.keysBeingFreed = batches.map(({ key }) => key);
    for (const { id } of batches) {
      if (batches.length > 1) for (const request of this.openIn(id)) request.buffer = 'unsure';
      this.endBatch(id, lost);
    }
  }

  forgetTurns(): void {
    for (const request of this.requests) request.passedBy = [];
  }

  private followGroupBy(): void {
    const buffers = new Set(this.liveOptions().map(({ isKeyed }) => (isKeyed ? 'keyed' : 'shared')));
    const [only = this.buffer] = buffers;
    const buffer = buffers.size > 1 ? 'unsure' : only;
    if (buffer !== this.buffer) for (const request of this.requests) request.buffer = 'unsure';
    this.buffer = buffer;
  }

  private find(id: string): Request | undefined {
    return this.requests.find((request) => request.id === id);
  }

  private outcomeOf(id: string): Peek | undefined {
    return this.campaigns.find(({ outcomes }) => outcomes.has(id))?.outcomes.get(id);
  }

  /** The one way in. */
  private admit(
    call: Call,
    campaign: Campaign | undefined,
    readyDay: number,
    expiryDay: number,
    turn: number | undefined,
  ): Request {
    for (const letter of this.letters) letter.superseded ||= letter.request.id === call.id;
    this.results.delete(call.id);
    const fresh = { retries: 0, firstReadyDay: readyDay, flush: undefined, sharedFlush: undefined, isRevoked: false };
    const lane = { priority: call.priority ?? campaign?.priority ?? this.priority, campaignNumber: campaign?.number };
    const place = { turn, buffer: this.buffer, passedBy: [], wasPaused: campaign?.isPaused };
    const request = { ...call, ...fresh, ...lane, ...place, readyDay, arrivalDay: readyDay, expiryDay };
    this.requests.push(request);
    return request;
  }

  /** The one way out. */
  private finish(request: Request, result: Peek): void {
    this.requests = this.requests.filter((other) => other !== request);
    const campaign = this.campaignOf(request);
    if (campaign) {
      campaign.outcomes.set(request.id, request.ignoreResult ? { ...result, value: undefined } : result);
      this.results.delete(request.id);
    } else {
      this.claims.set(request.id, this.today + RESULT_DAYS);
      this.store(request, result);
    }
  }

  /** The manual does not say whether `revoke()` leaves a result under `ignoreResult`. */
  private finishRevoked(request: Request): void {
    this.finish(request, REVOKED);
    if (this.campaignOf(request)) return;
    const isOptional = request.ignoreResult === true;
    this.results.set(request.id, { peek: REVOKED, untilDay: this.today + RESULT_DAYS, isOptional });
  }

  private fail(request: Request, error: string, mayHaveRun = false): void {
    this.finish(request, { state: 'FAILURE', error });
    for (const letter of this.letters) letter.hasSuffix ||= letter.request.id === request.id;
    this.letters.push({ request, error, mayHaveRun, superseded: request.isReplaced === true, hasSuffix: false });
  }

  private store(request: Request, peek: Peek): void {
    if (request.ignoreResult) return;
    this.results.set(request.id, { peek, untilDay: this.today + RESULT_DAYS, isOptional: false });
  }
}
