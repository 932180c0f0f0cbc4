import { once } from 'node:events';
import type { Definition } from '../../batch/definition.js';
import type { Envelope } from '../../batch/envelope.js';
import { ClosedError, RevokedError, SupersededError } from '../../batch/errors.js';
import { bufferOfKey, expired, type Outcome } from '../../batch/outcome.js';
import { NORMAL, type Priority, priorityOf } from '../../batch/priority.js';
import type { CampaignAction, CampaignSpec } from '../../store/campaigns.js';
import type { Result } from '../../store/results.js';
import type { Prepared } from '../call.js';
import type { Sent } from '../producer.js';
import type { Queued } from './buffer.js';
import type { LocalCampaign } from './campaigns.js';
import type { Drainable, Recording, TakenBatch } from './recording.js';
import { LocalRun } from './run-here.js';
import { type Groups, type Selected, Selector } from './select.js';
import { type LocalHost, type LocalRequest, LocalTransport, UNKNOWN } from './transport.js';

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

/** The transport of one task in an app that records. It keeps the requests until a drain runs them. */
export class RecordTransport extends LocalTransport implements Drainable {
  /** Every request that has not ended, in the order of the calls. */
  readonly #unended = new Map<LocalRequest, Queued>();
  readonly #selector: Selector;
  /** The latest request of each collapse key. */
  readonly #latest = new Map<string, Queued>();
  #lastCall = 0;
  #lastSerial = 0;
  #isClosed = false;

  constructor(
    host: LocalHost,
    private readonly recording: Recording,
  ) {
    super(host);
    this.#selector = new Selector(recording, (task, some) => this.#group(task, some));
    recording.add(this);
  }

  get recorded(): RecordedCall[] {
    return this.#waiting().map(toRecorded);
  }

  override async send(requests: readonly Prepared[], maxWaiting: unknown, campaign?: CampaignSpec): Promise<Sent> {
    if (this.#isClosed) throw new ClosedError('the app is closed. Make a new App to record calls again.');
    this.#lastCall++;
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
    if (action === 'resume') this.#selector.resume(campaign);
    if (action === 'seal') await this.#selector.flush(this.host.find(), (buffer) => buffer.hasCampaign(campaign));
    this.recording.wake();
  }

  async explainWait(): Promise<string> {
    return this.host.find()?.handler
      ? 'This app records: a call runs only in app.drain().'
      : 'The task has no handler.';
  }

  /** Makes the requests that are ready now due, in the buffer of this name or in all. */
  async flush(bufferName: string | undefined): Promise<void> {
    const task = this.host.find();
    if (bufferName === undefined) await this.#selector.flush(task);
    else await this.#selector.flush(task, ({ key }) => isNamed(key, bufferName));
  }

  /** Revokes the waiting and delayed requests of the buffer of this name, or of all, and gives how many there were. */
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
    const selected = task?.handler && (await this.#selector.take(task));
    if (!selected) return undefined;
    const depth = selected.batch.reduce((most, queued) => Math.max(most, queued.depth), 0);
    return { taskName: task.name, depth, run: () => this.#run(task, selected) };
  }

  nextDueAtMs(): number {
    const task = this.host.find();
    return task?.handler ? this.#selector.nextDueAtMs(task) : Infinity;
  }

  override close(): void {
    this.#isClosed = true;
    super.close();
  }

  protected override peek(request: LocalRequest): Result {
    const { result, campaign, isRevoked } = request;
    if (result) {
      // As in Redis, `ignoreResult` leaves only dead letters, what `revoke()` did, and the states in a campaign.
      const isKept = result.state === 'FAILURE' || (result.state === 'REVOKED' && isRevoked);
      if (isKept || !this.ignoresResultOf(request)) return result;
      return campaign ? { ...result, value: undefined } : UNKNOWN;
    }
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

  /** Makes a request wait for a drain. Gives the one that it replaces, if there is one. */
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
      sentIn: this.#lastCall,
      flushedWith: undefined,
    };
    const old = collapseKey === undefined ? undefined : this.#latest.get(collapseKey);
    if (collapseKey !== undefined) this.#latest.set(collapseKey, queued);
    if (old?.request.stage === 'waiting' && delayMs === undefined && dueAtMs === undefined) inherit(queued, old, nowMs);
    old?.line?.remove(old);
    this.#unended.set(request, queued);
    this.#selector.add(queued);
    return old;
  }

  /** Gives the requests of each key. One for which `groupBy` throws fails here. */
  async #group(task: Definition, some: readonly Queued[]): Promise<Groups> {
    const queuedOf = byEnvelope(some);
    const failures: [Queued, Outcome][] = [];
    const local = new LocalRun(task, this.host.logger, (one, outcome) => failures.push([queuedOf(one), outcome]));
    const groups = await local.group(some.map(({ request }) => request.envelope));
    for (const [{ request }, outcome] of failures) if (request.stage === 'waiting') await this.end(request, outcome);
    return [...groups].map(([key, envelopes]) => [key, envelopes.map(queuedOf)]);
  }

  async #run(task: Definition, { buffer, trigger, batch }: Selected): Promise<void> {
    const queuedOf = byEnvelope(batch);
    // As on a worker, each outcome applies soon after it is given, without waiting for the handler to end.
    let settling = Promise.resolve();
    const report = (envelope: Envelope, outcome: Outcome): void => {
      const queued = queuedOf(envelope);
      settling = settling.then(() => this.settle(queued.request, outcome, () => this.#putBack(queued, outcome)));
    };
    const fit = [];
    for (const { request, expiresAtMs } of batch) {
      if (expiresAtMs > this.recording.nowMs) fit.push(request.envelope);
      else report(request.envelope, expired());
    }
    if (fit.length > 0) {
      this.recording.counts.batches++;
      const run = new LocalRun(task, this.host.logger, report, () => settling).batchOf(fit, buffer.key, trigger);
      // A handler that runs past its time limit holds up the drain only if its task is exclusive.
      const timedOut = task.timeLimitMs && !task.exclusive ? [once(run.signal, 'abort')] : [];
      await Promise.race([run.run(), ...timedOut]);
    }
    await settling;
    buffer.running--;
  }

  /** A request that is released keeps its place. A retry goes to the back, and keeps only its age. */
  #putBack(queued: Queued, outcome: Outcome): void {
    if (outcome.kind === 'retry') {
      queued.readyAtMs = this.recording.nowMs + outcome.delayMs;
      queued.serial = ++this.#lastSerial;
      queued.flushedWith = undefined;
    }
    this.#selector.add(queued);
    this.recording.wake();
  }
}

/** Gives a function that finds one of these requests by the envelope that it has now. */
function byEnvelope(some: readonly Queued[]): (envelope: Envelope) => Queued {
  const found = new Map(some.map((queued) => [queued.request.envelope, queued]));
  return (envelope) => found.get(envelope) as Queued;
}

function isNamed(key: string | undefined, bufferName: string): boolean {
  return key !== undefined && bufferOfKey(key) === bufferName;
}

/** Gives a request the place and the age of the one that it replaces, but not the wait of a retry. */
function inherit(queued: Queued, old: Queued, nowMs: number): void {
  Object.assign(queued, { ageFromMs: old.ageFromMs, sentIn: old.sentIn });
  if (old.readyAtMs > nowMs && old.request.envelope.retries > 0) return;
  Object.assign(queued, { readyAtMs: old.readyAtMs, serial: old.serial, flushedWith: old.flushedWith });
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
