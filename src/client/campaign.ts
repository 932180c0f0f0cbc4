import { anything, checkOptions, checkValue, flag, is, pageSize } from '../batch/check.js';
import { encodeValue } from '../batch/codec.js';
import { within } from '../batch/deferred.js';
import { checkTaskName, type Definition } from '../batch/definition.js';
import { aboutTask, EncodeError } from '../batch/errors.js';
import { type Priority, priorityOf, priorityRank } from '../batch/priority.js';
import { duration, type Seconds } from '../batch/time.js';
import { NoReplyError } from '../broker/faults.js';
import {
  aboutCampaign,
  type CampaignAction,
  type CampaignEnding,
  type CampaignProgress,
  type CampaignResult,
  type CampaignSpec,
  type OnEnd,
  refusalError,
  type StoredCampaign,
  toEnding,
  toProgress,
} from '../store/campaigns.js';
import { type Call, CallEncoder, campaignName } from './call.js';
import { serialCursor } from './dead-letters.js';
import { sendMany } from './send-many.js';
import type { TaskContext } from './task-client.js';
import { EXPLAIN_MS } from './transport.js';
import { type ResultSource, type WaitOptions, waitUntil } from './wait.js';

/** The options of a campaign. They are stored when it is created. */
export interface CampaignOptions {
  /** A task that is sent one request each time that the campaign ends, with the `CampaignEnding` before `args`. */
  onEnd?: { task: { readonly name: string } | string; args?: unknown[] };
  /** The priority of its requests, unless a call has its own. Default: the task's. */
  priority?: Priority;
  /**
   * An unsealed campaign ends as `abandoned` once nothing has been added for this long and no request is pending.
   * Default: 86400.
   */
  abandonAfter?: Seconds;
}

/** All that is known of a campaign. */
export interface CampaignSummary extends CampaignEnding {
  priority: Priority;
  createdAt: Date;
  endedAt: Date | undefined;
  /** Whether `cancel()` was called. The state stays `sealed` until the campaign's running batches have ended. */
  cancelled: boolean;
  /** Requests that succeeded or failed, per second, over about the last minute. It is 0 while held up, and once ended. */
  throughput: number;
  /** How many seconds the pending requests would take at the current `throughput`, or null if that is unknown. */
  timeLeft: number | null;
}

/** Some of a task's campaigns, newest first. */
export interface CampaignPage {
  items: CampaignSummary[];
  /** Gives the next page. There is none after the last. */
  cursor: string | undefined;
}

// Each call of `add()` carries the options.
const MAX_ON_END_BYTES = 256 * 1024;
const POLL_MS = 3_000;

const onEndOptions = is('like { task: report, args: [] }', (value) => typeof value === 'object' && !isTask(value));
const CHECKS = { onEnd: onEndOptions, priority: priorityRank, abandonAfter: duration(1) };
const HINTS = { callback: 'Did you mean "onEnd"?', onComplete: 'Did you mean "onEnd"?' };
const ON_END_CHECKS = { task: anything, args: is<unknown[]>('an array', Array.isArray) };
const onEndTask = is<{ name: string } | string>(
  'a task or its name',
  (value) => typeof value === 'string' || isTask(value),
);

function isTask(value: unknown): boolean {
  return typeof (value as { applyAsync?: unknown } | null)?.applyAsync === 'function';
}

function encodeOnEnd(where: string, given: unknown): string {
  const { task, args = [] } = checkOptions(`${where}: onEnd`, given, ON_END_CHECKS);
  const target = checkValue(where, 'onEnd.task', task, onEndTask);
  const subject = `${where}: onEnd.args`;
  const onEnd: OnEnd = {
    task: checkTaskName(typeof target === 'string' ? target : target.name),
    args: encodeValue(args, subject),
  };
  if (Buffer.byteLength(onEnd.args) > MAX_ON_END_BYTES) {
    throw new EncodeError(`${subject} is past the limit of 256 KiB. Send a reference to the data.`);
  }
  return JSON.stringify(onEnd);
}

/** A named set of one task's requests, kept in Redis, that ends as a whole. Any process can make a handle on it. */
export class Campaign<Args extends unknown[] = unknown[], Value = unknown> {
  readonly #context: TaskContext;
  readonly #source: ResultSource;
  readonly #task: Definition | undefined;
  readonly #spec: CampaignSpec;
  #encoder: CallEncoder | undefined;

  /** @internal */
  constructor(
    context: TaskContext,
    source: ResultSource,
    task: Definition | undefined,
    readonly name: string,
    options: CampaignOptions,
  ) {
    const storedName = checkValue(source.where, "a campaign's name", name, campaignName);
    const where = aboutCampaign(source.taskName, storedName);
    const { onEnd, priority, abandonAfter } = checkOptions(where, options, CHECKS, HINTS);
    this.#context = context;
    this.#source = { ...source, where };
    this.#task = task;
    this.#spec = {
      name: storedName,
      rank: priority,
      abandonMs: abandonAfter,
      onEnd: onEnd === undefined ? undefined : encodeOnEnd(where, onEnd),
      defaultRank: task?.rank,
      resultMs: context.resultExpiresMs,
    };
  }

  /**
   * Adds a request for each value, as `delayMany()` does, and creates the campaign if need be. A request whose `id` the
   * campaign has already is counted as a duplicate, so adding can be repeated. If it fails, the error's `sent` has the
   * counts of the first values, which Redis has.
   */
  add<Item>(
    values: Iterable<Item> | AsyncIterable<Item>,
    toCall: (value: Item, index: number) => Call<Args>,
  ): Promise<{ accepted: number; duplicates: number }> {
    const [source, task, campaign] = [this.#source, this.#task, this.#spec];
    this.#encoder ??= new CallEncoder(source.taskName, task, this.#context.timezone, campaign.name);
    const sent = { accepted: 0, duplicates: 0 };
    const sender = { source, encoder: this.#encoder, task, campaign, middleware: this.#context.middleware };
    const adding = sendMany(sender, values, toCall, {
      add(requests, duplicates) {
        sent.accepted += requests.length - duplicates.length;
        sent.duplicates += duplicates.length;
      },
      result: () => sent,
    });
    return source.pending.trackOpenEnded(adding);
  }

  /** Says that no more requests will be added. This lets the campaign end, and flushes its last, short batch. */
  seal(): Promise<void> {
    return this.#steer('seal');
  }

  /** Keeps its requests out of new batches. Running batches finish, and requests can still be added. */
  pause(): Promise<void> {
    return this.#steer('pause');
  }

  /** Undoes `pause()`. */
  resume(): Promise<void> {
    return this.#steer('resume');
  }

  /** Seals the campaign, and revokes its waiting, delayed and retrying requests. Running batches finish. */
  cancel(): Promise<void> {
    return this.#steer('cancel');
  }

  /** Its state and its counts now. */
  async progress(): Promise<CampaignProgress> {
    return toProgress(await this.#read());
  }

  /** Gives what `progress()` does, and the campaign's round, priority, times and throughput. */
  async status(): Promise<CampaignSummary> {
    return toSummary(this.#source.taskName, await this.#read());
  }

  /** Waits until the campaign has finished, been cancelled or been abandoned. Failed requests do not make it reject. */
  async wait(options: WaitOptions = {}): Promise<CampaignEnding> {
    const { taskName, transport, where } = this.#source;
    let last: StoredCampaign | undefined;
    let looking: Promise<void> | undefined;
    return waitUntil<CampaignEnding>(this.#source, options, `${where}: wait()`, {
      start: (resolve, reject) => {
        let timer: NodeJS.Timeout | undefined;
        let isOver = false;
        const look = async (): Promise<void> => {
          clearTimeout(timer);
          try {
            last = await this.#read();
            if (last.endedAtMs !== undefined) resolve(toEnding(taskName, last));
            else if (last.isRemnant && last.state === 'open') reject(refusalError(taskName, last.name, 'lost'));
          } catch (error) {
            // An outage ends no wait.
            if (!(error instanceof NoReplyError)) reject(error);
          }
          clearTimeout(timer);
          if (!isOver) timer = setTimeout(wake, Math.min(last?.choreInMs || POLL_MS, POLL_MS));
        };
        const wake = (): void => {
          looking = look();
        };
        const unwatch = transport.campaigns.watch(this.#spec.name, wake);
        wake();
        return () => {
          isOver = true;
          clearTimeout(timer);
          unwatch();
        };
      },
      explain: async (seconds) => {
        await within(EXPLAIN_MS, Promise.resolve(looking));
        return `${where} has not ended after ${seconds} s. ${explainWait(last)}`;
      },
    });
  }

  /** The outcome of each request that has ended, in no set order. It reads them in pages. */
  results(): AsyncIterable<CampaignResult<Value>> {
    return this.#source.transport.campaigns.outcomes(this.#spec.name) as AsyncIterable<CampaignResult<Value>>;
  }

  #steer(action: CampaignAction): Promise<void> {
    const { transport, pending } = this.#source;
    return pending.track(transport.campaigns.steer(action, this.#spec));
  }

  async #read(): Promise<StoredCampaign> {
    const { transport, pending, taskName } = this.#source;
    const { campaigns } = await pending.track(transport.campaigns.read({ name: this.#spec.name, limit: 1 }));
    if (!campaigns[0]) throw refusalError(taskName, this.#spec.name, 'unknown');
    return campaigns[0];
  }
}

function explainWait(campaign: StoredCampaign | undefined): string {
  if (!campaign) return 'Redis does not answer.';
  const counts = `${campaign.pending} of its ${campaign.total} requests are pending`;
  if (campaign.paused) return `It is paused, and ${counts}.`;
  return campaign.state === 'open' ? `It is not sealed, and ${counts}.` : `${counts}.`;
}

/** Does the work of `task.campaigns()`. */
export async function listCampaigns(
  { taskName, transport, pending }: ResultSource,
  options: unknown,
): Promise<CampaignPage> {
  const checks = { limit: pageSize, cursor: serialCursor, active: flag };
  const { limit = 100, cursor: before, active } = checkOptions(`${aboutTask(taskName)}: campaigns()`, options, checks);
  const { campaigns, cursor } = await pending.track(transport.campaigns.read({ limit, before, isActive: active }));
  return { items: campaigns.map((campaign) => toSummary(taskName, campaign)), cursor };
}

function toSummary(taskName: string, campaign: StoredCampaign): CampaignSummary {
  const { paused, pending, endedAtMs, lately, isCancelled = false } = campaign;
  const isMoving = lately && !paused && endedAtMs === undefined;
  // The first batch alone would give a wild figure.
  const throughput = isMoving ? lately.count / Math.max(1, lately.ms / 1000) : 0;
  return {
    ...toEnding(taskName, campaign),
    priority: priorityOf(campaign.rank),
    createdAt: new Date(campaign.createdAtMs),
    endedAt: endedAtMs === undefined ? undefined : new Date(endedAtMs),
    cancelled: isCancelled,
    throughput,
    timeLeft: throughput > 0 && pending > 0 && !isCancelled ? pending / throughput : null,
  };
}
