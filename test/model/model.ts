// What the manual says of one task's requests, in memory. It never chooses a batch: it is told of each, and rules.ts
// says whether that batch was allowed.
//
// Its clock counts whole days. The real time that a run takes, and an hour by which Redis's clock is wrong, are then
// too small to decide whether a wait is over.

export const RESULT_DAYS = 3;

/** The options with which one worker serves the task. */
export interface Options {
  flushEvery: number;
  intervalDays: number;
  isKeyed: boolean;
  exclusive: boolean;
  acksLate: boolean;
  maxRetries: number;
  retryDays: number;
}

/** One call. Its serial is unique, and its id is not. */
export interface Call {
  serial: number;
  /** An own id, or the model's name for an id that Sheaf makes. */
  id: string;
  key: string;
  countdownDays?: number;
  etaDay?: number;
  expiresAfterDays?: number;
  expiresOnDay?: number;
  ignoreResult?: boolean;
}

export type Outcome =
  | { kind: 'resolve'; value?: number }
  | { kind: 'reject'; error: string; mayHaveRun?: boolean }
  | { kind: 'retry'; error?: string; countdownDays?: number }
  | { kind: 'release' };

export interface Request extends Call {
  retries: number;
  readyDay: number;
  /** Where its age starts, which a retry does not change. */
  firstReadyDay: number;
  expiryDay: number;
  /** Its place among the requests that became ready on one day. That of a delayed one is not known. */
  turn?: number;
  /**
   * Where it waits. While workers disagree about `groupBy`, it may or may not have been filed under its key. No order
   * is asked of a request whose place is unsure, and it does not count towards `flushEvery`.
   */
  buffer: 'shared' | 'keyed' | 'unsure';
  /** A `flush()` makes waiting requests due. It may also apply to those that come back later. */
  flush?: 'applies' | 'may apply';
  /** The id of the batch that it is running in. */
  batch?: string;
  isRevoked?: boolean;
}

export interface Batch {
  id: string;
  worker: number;
  key: string | undefined;
  serials: number[];
}

/** What `peek()` gives. An error is its message, or its name if it is one of Sheaf's. */
export interface Peek {
  state: string;
  stage?: string;
  dueDay?: number;
  value?: unknown;
  error?: string;
}

export interface Letter {
  request: Request;
  error: string;
  mayHaveRun: boolean;
  superseded: boolean;
  /** Its id has failed again since, so it is listed as `id#suffix`. */
  hasSuffix: boolean;
}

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
    const letter = this.letters.find((letter) => letter.request.id === id && !letter.superseded);
    const gone = letter ? { state: 'FAILURE', error: letter.error } : { state: 'PENDING', stage: 'unknown' };
    if (!isKept) return [gone];
    return result.isOptional ? [result.peek, gone] : [result.peek];
  }

  /** Gives whether the call was a duplicate. */
  send(call: Call): boolean {
    if (this.find(call.id) || (this.claims.get(call.id) ?? 0) > this.today) return true;
    const isDelayed = call.etaDay !== undefined || call.countdownDays !== undefined;
    const readyDay = Math.max(this.today, call.etaDay ?? this.today + (call.countdownDays ?? 0));
    const expiryDay = call.expiresOnDay ?? this.today + (call.expiresAfterDays ?? Infinity);
    this.admit(call, readyDay, expiryDay, isDelayed ? undefined : this.turns++);
    return false;
  }

  take(batch: Batch): void {
    this.batches.push(batch);
    for (const request of this.requests.filter(({ serial }) => batch.serials.includes(serial))) {
      request.batch = batch.id;
      request.flush &&= 'may apply';
    }
  }

  expire(request: Request): void {
    this.finish(request, REVOKED);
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
    } else if (outcome.kind === 'retry') {
      request.retries++;
      request.readyDay = this.today + (outcome.countdownDays ?? retryDays);
      request.turn = undefined;
      this.store(request, { state: 'RETRY', error: outcome.error });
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
    // A worker may be holding an expired request in order to end it.
    return this.hasExpired(request) ? undefined : true;
  }

  purge(): number {
    const purged = this.requests.filter((request) => request.batch === undefined);
    for (const request of purged) this.finish(request, REVOKED);
    return purged.length;
  }

  flush(): void {
    for (const request of this.requests) {
      if (this.stageOf(request) === 'waiting') request.flush = 'applies';
      else if (request.firstReadyDay <= this.today) request.flush = 'may apply';
    }
  }

  replay(letters: Letter[], includeMayHaveRun: boolean): { retried: number; skipped: number } {
    const replayed = letters.filter((letter) => !letter.superseded && (includeMayHaveRun || !letter.mayHaveRun));
    this.remove(replayed);
    // The manual gives no order to the requests of one replay.
    const turn = this.turns++;
    for (const { request } of replayed) {
      const lifeDays = (request.expiresAfterDays ?? Infinity) - (request.countdownDays ?? 0);
      this.admit(request, this.today, this.today + lifeDays, turn);
    }
    return { retried: replayed.length, skipped: letters.length - replayed.length };
  }

  remove(letters: Letter[]): number {
    this.letters = this.letters.filter((letter) => !letters.includes(letter));
    return letters.length;
  }

  startWorker(worker: number, options: Options): void {
    this.workers.set(worker, { ...options, isLive: true });
    this.followGroupBy();
  }

  /** @param isCutOff The worker reaches its `shutdownTimeout` at once. Otherwise its batches go on. */
  stopWorker(worker: number, isCutOff: boolean): void {
    const options = this.optionsOf(worker);
    options.isLive = false;
    this.followGroupBy();
    if (!isCutOff) return;
    const lost: Outcome = options.acksLate
      ? { kind: 'release' }
      : { kind: 'reject', error: 'WorkerLostError', mayHaveRun: true };
    const batches = this.batches.filter((batch) => batch.worker === worker);
    for (const { id } of batches) {
      // Batches are recovered one at a time, and other workers may take in between.
      if (batches.length > 1) for (const request of this.openIn(id)) request.buffer = 'unsure';
      this.endBatch(id, lost);
    }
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

  /** The one way in. */
  private admit(call: Call, readyDay: number, expiryDay: number, turn: number | undefined): void {
    for (const letter of this.letters) letter.superseded ||= letter.request.id === call.id;
    this.results.delete(call.id);
    const fresh = { retries: 0, firstReadyDay: readyDay, flush: undefined, isRevoked: false };
    this.requests.push({ ...call, ...fresh, readyDay, expiryDay, turn, buffer: this.buffer });
  }

  /** The one way out. */
  private finish(request: Request, result: Peek): void {
    this.requests = this.requests.filter((other) => other !== request);
    this.claims.set(request.id, this.today + RESULT_DAYS);
    this.store(request, result);
  }

  /** The manual does not say whether `revoke()` leaves a result under `ignoreResult`. */
  private finishRevoked(request: Request): void {
    this.finish(request, REVOKED);
    const isOptional = request.ignoreResult === true;
    this.results.set(request.id, { peek: REVOKED, untilDay: this.today + RESULT_DAYS, isOptional });
  }

  private fail(request: Request, error: string, mayHaveRun = false): void {
    this.finish(request, { state: 'FAILURE', error });
    for (const letter of this.letters) letter.hasSuffix ||= letter.request.id === request.id;
    this.letters.push({ request, error, mayHaveRun, superseded: false, hasSuffix: false });
  }

  private store(request: Request, peek: Peek): void {
    if (request.ignoreResult) return;
    this.results.set(request.id, { peek, untilDay: this.today + RESULT_DAYS, isOptional: false });
  }
}
