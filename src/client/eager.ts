import { outsideCaller } from '../batch/async-context.js';
import { decodeValue } from '../batch/codec.js';
import { deferred } from '../batch/deferred.js';
import type { Definition } from '../batch/definition.js';
import { Envelope, readySince } from '../batch/envelope.js';
import { aboutTask, asError, OptionError, recordError, reviveError } from '../batch/errors.js';
import { groupByKey } from '../batch/group.js';
import type { Logger } from '../batch/logger.js';
import { expired, failure, type Outcome } from '../batch/outcome.js';
import { BatchRun } from '../batch/run.js';
import type { CampaignSpec } from '../store/campaigns.js';
import type { Found, Result } from '../store/results.js';
import type { Outgoing } from '../store/runs.js';
import { EagerCampaigns } from './eager-campaigns.js';
import type { Sent } from './producer.js';
import type { Transport, Watcher } from './transport.js';

// With no waits, a handler that always retries or releases would never let `delay()` return.
const MAX_RUNS = 1_000;

/** Runs each request at once, in a batch of one, and keeps its result in memory. */
export class EagerTransport implements Transport {
  readonly campaigns: EagerCampaigns;
  readonly #results = new Map<string, Promise<Result>>();
  readonly #ended = new Map<string, Result>();
  readonly #running = new Set<Promise<Result>>();

  /**
   * @param find Gives the task's definition, which may come after the first use of its name.
   * @param transportOf Gives the transport of any task of the app.
   */
  constructor(
    private readonly taskName: string,
    private readonly find: () => Definition | undefined,
    private readonly logger: Logger,
    transportOf: (task: string) => Transport,
  ) {
    this.campaigns = new EagerCampaigns({
      taskName,
      accept: (request) => this.#accept(request),
      has: (id) => this.#results.has(id),
      ignoresResults: () => find()?.ignoreResult ?? false,
      sendTo: (task, request) => transportOf(task).send([request], undefined),
    });
  }

  async send(requests: readonly Outgoing[], _maxWaiting: unknown, campaign?: CampaignSpec): Promise<Sent> {
    if (!this.find()?.handler) {
      throw new OptionError(`${aboutTask(this.taskName)} has no handler here, and an eager app needs one.`);
    }
    if (campaign) return this.campaigns.add(campaign, requests);
    const duplicates = [];
    for (const [position, request] of requests.entries()) {
      const run = this.#accept(request);
      if (run) await run();
      else duplicates.push(position);
    }
    return { handled: requests.length, duplicates };
  }

  async read(ids: readonly string[]): Promise<Found> {
    const unended = (id: string): Result => ({
      state: 'PENDING',
      stage: this.campaigns.holds(id) ? 'waiting' : this.#results.has(id) ? 'running' : 'unknown',
    });
    return { results: ids.map((id) => this.#ended.get(id) ?? unended(id)), era: 0 };
  }

  watch(ids: readonly string[], watcher: Watcher): () => void {
    for (const id of ids) {
      const unknown = (): Promise<Result> => Promise.reject(new OptionError(`this eager app has no request "${id}".`));
      (this.#results.get(id) ?? unknown()).then((result) => watcher.onEnd(id, result), watcher.onError);
    }
    return () => {};
  }

  async explainWait(): Promise<string> {
    return 'It is running.';
  }

  async ignoresResults(): Promise<boolean> {
    return this.find()?.ignoreResult ?? false;
  }

  revoke(id: string): Promise<boolean> {
    return this.campaigns.revoke(id);
  }

  async forget(id: string): Promise<void> {
    // A campaign keeps its ids.
    if (this.campaigns.has(id)) return;
    this.#results.delete(id);
    this.#ended.delete(id);
  }

  async drain(): Promise<void> {
    await Promise.allSettled(this.#running);
  }

  close(): void {
    this.#results.clear();
    this.#ended.clear();
    this.campaigns.close();
  }

  /** The id is taken before the handler starts, since the handler may send it again. */
  #accept({ id, line }: Outgoing): ((result?: Result) => Promise<Result>) | undefined {
    if (this.#results.has(id)) return undefined;
    const { promise, resolve } = deferred<Result>();
    this.#results.set(id, promise);
    return async (given) => {
      this.#running.add(promise);
      const result = given ?? (await this.#run(this.find() as Definition, new Envelope(line, readySince(Date.now()))));
      this.#running.delete(promise);
      this.#ended.set(id, result);
      resolve(result);
      return result;
    };
  }

  async #run(task: Definition, first: Envelope): Promise<Result> {
    let envelope = first;
    for (let runs = 0; runs < MAX_RUNS; runs++) {
      if (envelope.hasExpired(Date.now())) return toResult(expired());
      const [outcome] = (await runHere(task, [envelope], this.logger)) as [Outcome];
      if (outcome.kind !== 'retry' && outcome.kind !== 'release') {
        const result = toResult(outcome);
        // The caller gets what it would get through Redis.
        return result.error ? { ...result, error: reviveError(recordError(result.error)) } : result;
      }
      const retries = envelope.retries + Number(outcome.kind === 'retry');
      envelope = new Envelope(envelope.lineAfter({ retries }), readySince(Date.now()));
    }
    return toResult(failure(new OptionError(`${task.where}: an eager request was handed back ${MAX_RUNS} times.`)));
  }
}

/** Runs requests in this process, with no Redis: as one batch, or one for each key. Gives their outcomes in order. */
export async function runHere(task: Definition, envelopes: readonly Envelope[], logger: Logger): Promise<Outcome[]> {
  if (!task.handler) throw new OptionError(`${task.where} has no handler in this process. Call handle() first.`);
  const outcomes: Outcome[] = [];
  const host = {
    logger,
    report: (envelope: Envelope, outcome: Outcome): void => {
      outcomes[envelope.index] = outcome;
    },
    checkpoint: async (): Promise<void> => {},
    isLimited: false,
    pace: async (): Promise<void> => {},
    throttle: async (): Promise<void> => {},
    isolate: (_: Envelope, work: () => Promise<void>): Promise<void> => work(),
  };
  const batches = task.groupBy
    ? await outsideCaller(() => groupByKey(task, envelopes, host.report, logger))
    : [[undefined, envelopes] as const];
  for (const [key, batch] of batches) {
    const run = new BatchRun(task, { id: `local.${batch[0]?.id}`, key, trigger: 'manual', envelopes: batch }, host);
    await outsideCaller(() => run.run());
  }
  return outcomes;
}

/** The result that an outcome amounts to. */
export function toResult(outcome: Outcome): Result {
  switch (outcome.kind) {
    case 'success':
      if (typeof outcome.encoded === 'object') return { state: 'SUCCESS', error: outcome.encoded };
      return { state: 'SUCCESS', value: outcome.encoded === undefined ? outcome.value : decodeValue(outcome.encoded) };
    case 'failure':
      return { state: 'FAILURE', error: asError(outcome.error) };
    case 'retry':
      return outcome.error === undefined ? { state: 'RETRY' } : { state: 'RETRY', error: asError(outcome.error) };
    case 'revoked':
      return { state: 'REVOKED', error: outcome.error };
    case 'release':
      return { state: 'PENDING' };
  }
}
