import { once } from 'node:events';
import type { Definition } from '../../batch/definition.js';
import { ClosedError, RevokedError, SupersededError } from '../../batch/errors.js';
import { bufferOfKey, expired, type Outcome } from '../../batch/outcome.js';
import { NORMAL, type Priority, priorityOf } from '../../batch/priority.js';
import type { Trigger } from '../../batch/request.js';
import type { CampaignAction, CampaignSpec } from '../../store/campaigns.js';
import type { Result } from '../../store/results.js';
import type { Prepared } from '../call.js';
import type { Sent } from '../producer.js';
import { Line, LocalBuffer, type Queued } from './buffer.js';
import type { LocalCampaign } from './campaigns.js';
import type { Drainable, Recording, TakenBatch } from './recording.js';
import { LocalRun } from './run-here.js';
import { type LocalHost, type LocalRequest, LocalTransport } from './transport.js';

/** A call that waits for `app.drain()`. Its values are copies, as a worker would read them. */
export interface RecordedCall<Args extends unknown[] = unknown[]> {
  id: string;
  args: Args;
  kwargs: Record<string, unknown>;
  headers: Record<string, unknown>;
  /** The name of its campaign, if it is in one. */
  campaign: string | undefined;
  /** That of the call, or else of its campaign, or else of its task. */
  priority: Priority;
  collapseKey: string | undefined;
  /** In seconds. */
  countdown: number | undefined;
  eta: Date | undefined;
  /** In seconds if it is a wait. With an `eta` or a `collapseKey`, a wait is kept as a time. */
  expires: number | Date | undefined;
}

const COUNTED_AS = { success: 'succeeded', failure: 'failed', revoked: 'revoked' } as const;

/** Keeps one task's requests until a drain takes them, in batches by the flush rule. */
export class RecordTransport extends LocalTransport implements Drainable {
  /** Every request that has not ended, in the order of the calls. */
  readonly #unended = new Map<LocalRequest, Queued>();
  /** Those that are in no buffer: they are delayed, or `groupBy` has not seen them yet. */
  readonly #unbuffered = new Line();
  readonly #buffers = new Map<string | undefined, LocalBuffer>();
  /** The latest request of each collapse key. */
  readonly #latest = new Map<string, Queued>();
  /** The buffers that are yet to give a batch in this round, the next last. Rounds keep a hot key from starving others. */
  #round: LocalBuffer[] = [];
  #roundRank = NORMAL;
  #lastSerial = 0;
  #isClosed = false;

  constructor(
    host: LocalHost,
    private readonly recording: Recording,
  ) {
    super(host);
    recording.add(this);
  }

  get recorded(): RecordedCall[] {
    return this.#waiting().map(toRecorded);
  }

  override async send(requests: readonly Prepared[], maxWaiting: unknown, campaign?: CampaignSpec): Promise<Sent> {
    if (this.#isClosed) throw new ClosedError('the app is closed. Make a new App to record calls again.');
    return super.send(requests, maxWaiting, campaign);
  }

  async onArrival(requests: readonly LocalRequest[]): Promise<void> {
    const replaced = requests.flatMap((request) => this.#enqueue(request) ?? []);
    for (const { request } of replaced) {
      await this.withdraw(request, new SupersededError('a later request with the same collapseKey replaced this one'));
    }
    this.recording.wake();
  }

  async onSteer(campaign: LocalCampaign, action: CampaignAction): Promise<void> {
    if (action === 'seal') await this.#flush(({ requests }) => requests.some((q) => q.request.campaign === campaign));
    this.recording.wake();
  }

  async explainWait(): Promise<string> {
    return this.host.find()?.handler
      ? 'This app records: a call runs only in app.drain().'
      : 'The task has no handler.';
  }

  /** Makes what is ready now due, in the buffer of this name or in all. */
  flush(bufferName: string | undefined): Promise<void> {
    return this.#flush((buffer) => bufferName === undefined || isNamed(buffer.key, bufferName));
  }

  /** Revokes what waits for the buffer of this name, or for any, and gives how many that was. */
  async purge(bufferName: string | undefined): Promise<number> {
    let doomed = this.#waiting();
    const task = this.host.find();
    if (bufferName !== undefined) {
      const groups = task ? await this.#group(task, doomed) : [];
      doomed = groups.find(([key]) => isNamed(key, bufferName))?.[1] ?? [];
    }
    for (const { request } of doomed) await this.withdraw(request, new RevokedError('the request was purged'));
    return doomed.length;
  }

  async take(): Promise<TakenBatch | undefined> {
    const task = this.host.find();
    if (!task?.handler) return undefined;
    await this.#fillBuffers(task);
    const next = this.#nextBuffer();
    if (!next) return undefined;
    const { buffer, trigger } = next;
    const batch = buffer.take();
    for (const { request } of batch) request.stage = 'running';
    buffer.running++;
    const depth = batch.reduce((most, queued) => Math.max(most, queued.depth), 0);
    return { taskName: task.name, depth, run: () => this.#run(task, buffer, trigger, batch) };
  }

  nextDueAtMs(): number {
    if (!this.host.find()?.handler) return Infinity;
    let atMs = this.#unbuffered.items[0]?.readyAtMs ?? Infinity;
    for (const buffer of this.#buffers.values()) atMs = Math.min(atMs, buffer.due().atMs);
    return atMs;
  }

  override close(): void {
    this.#isClosed = true;
    super.close();
  }

  protected override peek(request: LocalRequest): Result {
    const waitMs = (this.#unended.get(request)?.readyAtMs ?? 0) - this.recording.nowMs;
    if (waitMs <= 0) return super.peek(request);
    const state = request.envelope.retries > 0 ? 'RETRY' : 'PENDING';
    return { state, stage: 'delayed', dueAt: new Date(request.sent.dueAtMs ?? Date.now() + waitMs) };
  }

  protected override end(request: LocalRequest, outcome: Outcome): Promise<void> {
    const queued = this.#unended.get(request);
    const { collapseKey } = request.sent;
    this.#unended.delete(request);
    queued?.line?.remove(queued);
    if (collapseKey !== undefined && this.#latest.get(collapseKey) === queued) this.#latest.delete(collapseKey);
    this.recording.counts[COUNTED_AS[outcome.kind as keyof typeof COUNTED_AS]]++;
    return super.end(request, outcome);
  }

  #waiting(): Queued[] {
    return [...this.#unended.values()].filter(({ request }) => request.stage === 'waiting');
  }

  /** Gives the request that this one replaces. */
  #enqueue(request: LocalRequest): Queued | undefined {
    const { recording } = this;
    const { nowMs, depth } = recording;
    const { delayMs, dueAtMs, collapseKey, rank = request.campaign?.rank ?? this.host.find()?.rank } = request.sent;
    const { expiresAtMs, expiresAfterMs = Infinity } = request.envelope.extras;
    const readyAtMs = dueAtMs === undefined ? nowMs + (delayMs ?? 0) : Math.max(nowMs, recording.toClock(dueAtMs));
    const queued: Queued = {
      request,
      rank: rank ?? NORMAL,
      expiresAtMs: expiresAtMs === undefined ? readyAtMs + expiresAfterMs : recording.toClock(expiresAtMs),
      depth,
      readyAtMs,
      ageFromMs: readyAtMs,
      serial: ++this.#lastSerial,
      isFlushed: false,
    };
    const old = collapseKey === undefined ? undefined : this.#latest.get(collapseKey);
    if (collapseKey !== undefined) this.#latest.set(collapseKey, queued);
    if (old?.request.stage === 'waiting' && delayMs === undefined && dueAtMs === undefined) inherit(queued, old, nowMs);
    this.#unended.set(request, queued);
    this.#unbuffered.add(queued);
    return old;
  }

  async #flush(isChosen: (buffer: LocalBuffer) => boolean): Promise<void> {
    const task = this.host.find();
    if (task) await this.#fillBuffers(task);
    for (const buffer of this.#buffers.values()) {
      if (isChosen(buffer)) for (const queued of buffer.requests) queued.isFlushed = true;
    }
  }

  /** Moves each request that has become ready to its buffer. */
  async #fillBuffers(task: Definition): Promise<void> {
    const ready = this.#unbuffered.take(this.#unbuffered.countReadyBy(this.recording.nowMs));
    if (ready.length === 0) return;
    for (const [key, ofKey] of await this.#group(task, ready)) {
      const buffer = this.#buffers.get(key) ?? new LocalBuffer(task, key);
      this.#buffers.set(key, buffer);
      for (const queued of ofKey) if (queued.request.stage === 'waiting') buffer.add(queued, this.recording.nowMs);
      if (buffer.rank < this.#roundRank) this.#round = [];
    }
  }

  /** Gives the requests of each key. One for which `groupBy` throws fails here. */
  async #group(task: Definition, some: readonly Queued[]): Promise<[string | undefined, Queued[]][]> {
    const byEnvelope = new Map(some.map((queued) => [queued.request.envelope, queued]));
    const local = new LocalRun(task, this.host.logger);
    const groups = await local.group([...byEnvelope.keys()]);
    for (const [envelope, outcome] of local.outcomes) {
      const { request } = byEnvelope.get(envelope) as Queued;
      if (request.stage === 'waiting') await this.end(request, outcome);
    }
    return [...groups].map(([key, envelopes]) => [key, envelopes.map((one) => byEnvelope.get(one) as Queued)]);
  }

  /** A round is the most urgent buffers that are due when it starts, and takes one batch from each. */
  #nextBuffer(): { buffer: LocalBuffer; trigger: Trigger } | undefined {
    const { nowMs } = this.recording;
    for (let buffer = this.#round.pop(); buffer; buffer = this.#round.pop()) {
      const { atMs, trigger } = buffer.due();
      if (atMs <= nowMs) return { buffer, trigger };
    }
    for (const [key, { isIdle }] of this.#buffers) if (isIdle) this.#buffers.delete(key);
    const due = [...this.#buffers.values()].filter((buffer) => buffer.due().atMs <= nowMs);
    if (due.length === 0) return undefined;
    this.#roundRank = due.reduce((least, { rank }) => Math.min(least, rank), Infinity);
    this.#round = due.filter(({ rank }) => rank === this.#roundRank).reverse();
    return this.#nextBuffer();
  }

  async #run(task: Definition, buffer: LocalBuffer, trigger: Trigger, batch: readonly Queued[]): Promise<void> {
    const unsettled = new Set(batch);
    const settleKnown = async (): Promise<void> => {
      for (const queued of unsettled) {
        const outcome = local.outcomes.get(queued.request.envelope);
        if (!outcome) continue;
        unsettled.delete(queued);
        await this.settle(queued.request, outcome, () => this.#putBack(queued, outcome));
      }
    };
    const local = new LocalRun(task, this.host.logger, settleKnown);
    const fit = [];
    for (const { request, expiresAtMs } of batch) {
      if (expiresAtMs > this.recording.nowMs) fit.push(request.envelope);
      else local.report(request.envelope, expired());
    }
    if (fit.length > 0) {
      this.recording.counts.batches++;
      const run = local.batchOf(fit, buffer.key, trigger);
      // As on a worker, requests fail at the time limit, and a handler that goes on holds up only an exclusive task.
      const timedOut = task.timeLimitMs ? [once(run.signal, 'abort')] : [];
      const returned = run.run().then(settleKnown);
      await Promise.race([returned, ...timedOut]);
      if (task.exclusive) await settleKnown().then(() => returned);
    }
    await settleKnown();
    buffer.running--;
  }

  /** A request that is released keeps its place, and a retry only its age. */
  #putBack(queued: Queued, outcome: Outcome): void {
    if (outcome.kind === 'retry') {
      queued.readyAtMs = this.recording.nowMs + outcome.delayMs;
      queued.serial = ++this.#lastSerial;
      queued.isFlushed = false;
    }
    this.#unbuffered.add(queued);
  }
}

function isNamed(key: string | undefined, bufferName: string): boolean {
  return key !== undefined && bufferOfKey(key) === bufferName;
}

/** Gives a request the place and the age of the one that it replaces, but not the wait of a retry. */
function inherit(queued: Queued, old: Queued, nowMs: number): void {
  queued.ageFromMs = old.ageFromMs;
  if (old.readyAtMs > nowMs && old.request.envelope.retries > 0) return;
  Object.assign(queued, { readyAtMs: old.readyAtMs, serial: old.serial, isFlushed: old.isFlushed });
}

function toRecorded({ request: { sent, envelope }, rank }: Queued): RecordedCall {
  const { id, collapseKey, delayMs, dueAtMs } = sent;
  const { args, kwargs = {}, headers = {} } = envelope.open();
  const { expiresAtMs, expiresAfterMs } = envelope.extras;
  const expiresAfter = expiresAfterMs === undefined ? undefined : (expiresAfterMs + (delayMs ?? 0)) / 1000;
  return {
    id,
    args,
    kwargs,
    headers,
    campaign: envelope.campaign,
    priority: priorityOf(rank),
    collapseKey,
    countdown: delayMs === undefined ? undefined : delayMs / 1000,
    eta: dueAtMs === undefined ? undefined : new Date(dueAtMs),
    expires: expiresAtMs === undefined ? expiresAfter : new Date(expiresAtMs),
  };
}
