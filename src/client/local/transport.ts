import type { Definition } from '../../batch/definition.js';
import { Envelope, readySince } from '../../batch/envelope.js';
import { aboutTask, ClosedError, OptionError, RevokedError, recordError, reviveError } from '../../batch/errors.js';
import type { Logger } from '../../batch/logger.js';
import { failure, type Outcome } from '../../batch/outcome.js';
import type { CampaignAction, CampaignSpec } from '../../store/campaigns.js';
import type { Found, Result } from '../../store/results.js';
import type { Prepared } from '../call.js';
import type { PendingCalls } from '../pending-calls.js';
import type { Sent } from '../producer.js';
import type { Transport, Watcher } from '../transport.js';
import { type LocalCampaign, LocalCampaigns } from './campaigns.js';
import { toResult } from './run-here.js';

// With no waits, a handler that always retries or releases would never be done.
const MAX_RUNS = 1_000;

/** What `peek()` gives for an id that has neither a request nor a result. */
export const UNKNOWN: Result = Object.freeze({ state: 'PENDING', stage: 'unknown' });

/** What a task without Redis needs from its app. */
export interface LocalHost {
  readonly taskName: string;
  readonly logger: Logger;
  readonly pending: PendingCalls;
  /** Gives the task's definition, which may come after the first use of its name. */
  find(): Definition | undefined;
  /** Gives the transport of any task of the app. */
  transportOf(task: string): Transport;
}

/** A request that is kept in this process. */
export interface LocalRequest {
  readonly sent: Prepared;
  readonly campaign: LocalCampaign | undefined;
  readonly watchers: Set<Watcher>;
  /** The envelope of its latest attempt. */
  envelope: Envelope;
  stage: 'waiting' | 'running' | 'ended';
  /** How many times it has been retried or released. */
  runs: number;
  /** `revoke()` was called before it had ended. */
  isRevoked?: true;
  /** It was withdrawn while it ran, so a retry or a release ends it with this error. */
  revokedBy?: RevokedError;
  result?: Result;
}

/** Keeps one task's requests, results and campaigns in memory. A subclass decides when the requests run. */
export abstract class LocalTransport implements Transport {
  readonly campaigns: LocalCampaigns;
  readonly #requests = new Map<string, LocalRequest>();
  /** The ids whose results were deleted. They stay taken. */
  readonly #forgotten = new Set<string>();

  constructor(protected readonly host: LocalHost) {
    this.campaigns = new LocalCampaigns(host, this);
  }

  /** Called with requests that have just been accepted. */
  abstract onArrival(requests: readonly LocalRequest[]): Promise<void>;

  /** Called once a campaign's state has changed. */
  abstract onSteer(campaign: LocalCampaign, action: CampaignAction): Promise<void>;

  abstract explainWait(id: string): Promise<string>;

  async send(requests: readonly Prepared[], _maxWaiting: unknown, campaign?: CampaignSpec): Promise<Sent> {
    if (campaign) return this.campaigns.add(campaign, requests);
    const duplicates = [];
    for (const [position, sent] of requests.entries()) {
      if (this.has(sent.id)) duplicates.push(position);
      else await this.onArrival([this.accept(sent, undefined)]);
    }
    return { handled: requests.length, duplicates };
  }

  async read(ids: readonly string[]): Promise<Found> {
    const results = ids.map((id): Result => {
      const request = this.#requests.get(id);
      return request ? this.peek(request) : UNKNOWN;
    });
    return { results, era: 0 };
  }

  watch(ids: readonly string[], watcher: Watcher): () => void {
    for (const id of ids) {
      const request = this.#requests.get(id);
      if (!request) watcher.onError(new OptionError(`${aboutTask(this.host.taskName)} has no request "${id}".`));
      else if (request.result) watcher.onEnd(id, request.result);
      else request.watchers.add(watcher);
    }
    return () => {
      for (const id of ids) this.#requests.get(id)?.watchers.delete(watcher);
    };
  }

  async ignoresResults(): Promise<boolean> {
    return this.host.find()?.ignoreResult ?? false;
  }

  async revoke(id: string): Promise<boolean> {
    const request = this.#requests.get(id);
    if (request && !request.result) {
      request.isRevoked = true;
      await this.withdraw(request, new RevokedError('the request was revoked'));
    }
    return request?.result?.state === 'REVOKED';
  }

  async forget(id: string): Promise<void> {
    const request = this.#requests.get(id);
    // The state of a campaign's request is kept as long as the campaign.
    if (!request?.result || request.campaign) return;
    this.#requests.delete(id);
    this.#forgotten.add(id);
  }

  /** Handlers that are running are among the app's pending calls, so nothing is left to wait for. */
  async drain(): Promise<void> {}

  close(): void {
    const error = new ClosedError('the app was closed while get() was waiting.');
    for (const { watchers } of this.#requests.values()) for (const watcher of watchers) watcher.onError(error);
    this.#requests.clear();
    this.#forgotten.clear();
    this.campaigns.close();
  }

  ignoresResultOf({ sent }: LocalRequest): boolean {
    return sent.ignoreResult ?? this.host.find()?.ignoreResult ?? false;
  }

  /** Whether an id is taken. */
  has(id: string): boolean {
    return this.#requests.has(id) || this.#forgotten.has(id);
  }

  /** The request that has an id, unless it was forgotten. */
  find(id: string): LocalRequest | undefined {
    return this.#requests.get(id);
  }

  /** Stores a request. Its id is taken before its handler starts, since the handler may send that id again. */
  accept(sent: Prepared, campaign: LocalCampaign | undefined): LocalRequest {
    const envelope = new Envelope(sent.line, readySince(Date.now()));
    const request: LocalRequest = { sent, campaign, watchers: new Set(), envelope, stage: 'waiting', runs: 0 };
    this.#requests.set(sent.id, request);
    return request;
  }

  /** Ends a waiting request as REVOKED. One that is running goes on, but does not run again. */
  async withdraw(request: LocalRequest, error: RevokedError): Promise<void> {
    if (request.stage === 'running') request.revokedBy ??= error;
    if (request.stage === 'waiting') await this.end(request, { kind: 'revoked', error });
  }

  /** What `result.peek()` gives for a request. */
  protected peek({ stage, result }: LocalRequest): Result {
    return result ?? { state: 'PENDING', stage: stage === 'running' ? 'running' : 'waiting' };
  }

  /** Applies the outcome of a run. If the request is to run again, it calls `again`. */
  protected async settle(request: LocalRequest, outcome: Outcome, again?: () => void): Promise<void> {
    if (outcome.kind !== 'retry' && outcome.kind !== 'release') return this.end(request, outcome);
    if (request.revokedBy) return this.end(request, { kind: 'revoked', error: request.revokedBy });
    if (++request.runs >= MAX_RUNS) {
      const message = `${aboutTask(this.host.taskName)}: a request was handed back ${MAX_RUNS} times.`;
      return this.end(request, failure(new OptionError(message)));
    }
    const retries = request.envelope.retries + Number(outcome.kind === 'retry');
    request.envelope = new Envelope(request.envelope.lineAfter({ retries }), readySince(Date.now()));
    request.stage = 'waiting';
    again?.();
  }

  /** Every request ends here. That may also end its campaign, and send the campaign's callback. */
  protected async end(request: LocalRequest, outcome: Outcome): Promise<void> {
    const result = toResult(outcome);
    // The caller gets what it would get through Redis.
    if (result.error) result.error = reviveError(recordError(result.error));
    request.stage = 'ended';
    request.result = result;
    for (const watcher of request.watchers) watcher.onEnd(request.sent.id, result);
    request.watchers.clear();
    if (request.campaign) await this.campaigns.count(request.campaign, request, result);
  }
}
