// The real task that one seed tests. It acts and reads through the public API, and speaks in the model's terms.
import type { Redis } from 'ioredis';
import { type App, type Batch, type Request, type Result, Retry, type TaskClient } from 'sheaf';
import { auditTask } from '../support/audit.js';
import { setClock } from '../support/clock.js';
import { CampaignSubject } from './campaign-subject.js';
import { type Args, DAY_SECONDS, describe, OWN_IDS, ownIdOf, type RealCall, toSeconds } from './real.js';
import type { Sighting } from './rules.js';
import type { Call, Options, Outcome, Peek } from './terms.js';

const DAY_MS = DAY_SECONDS * 1000;
const HOUR_MS = 3_600_000;
// Stands for an interval of no days. It ends by itself, on a worker's real timer.
const MOMENT_SECONDS = 0.002;

/** How a handler goes on after it has given some outcomes. */
export type Ending = 'checkpoint' | 'return' | 'throw' | 'throw Retry';

/** A batch whose handler is waiting to be told what to do. */
interface Held {
  requests: Request<Args>[];
  batch: Batch;
  end(thrown?: Error): void;
  onStored?(): void;
}

export class Subject {
  readonly task: TaskClient<Args>;
  readonly campaigns: CampaignSubject;
  /** What workers have done that the model has not been told yet. */
  readonly sightings: Sighting[] = [];
  /** The real id for each of the model's. The id "nobody" is never sent. */
  readonly ids = new Map([...OWN_IDS, 'nobody'].map((id) => [id, id]));
  /** The id under which each dead letter was last listed, by its request's serial. */
  readonly letterIds = new Map<number, string>();
  /** How many times the clock has been set an hour fast, and whether it is now. */
  readonly clock = { mistakes: 0, isFast: false, shiftMs: 0 };
  readonly #held = new Map<string, Held>();
  readonly #base: string;
  readonly #startedAtMs = Date.now();
  #today = 0;
  #isAbandoned = false;

  constructor(
    caller: App,
    private readonly redis: Redis,
    name: string,
  ) {
    this.task = caller.taskNamed(name);
    this.campaigns = new CampaignSubject(this.task, this.ids, (call) => this.#toReal(call));
    this.#base = `sheaf:{${name}}:`;
  }

  /** Defines the task in a worker's app, with a handler that holds each batch until `handle()` ends it. */
  define(app: App, worker: number, options: Options): void {
    const { flushEvery, exclusive, acksLate, maxRetries, isKeyed, priority } = options;
    const flushInterval = options.intervalDays * DAY_SECONDS || MOMENT_SECONDS;
    const retries = { maxRetries, retryDelay: options.retryDays * DAY_SECONDS, retryBackoff: false };
    const groupBy = isKeyed ? ({ args: [, key] }: { args: Args }) => key : undefined;
    const definition = { flushEvery, flushInterval, groupBy, exclusive, acksLate, priority, ...retries };
    app.batches<Args>(this.task.name, definition, async (requests, batch) => {
      if (this.#isAbandoned) return;
      const serials = requests.map(({ args: [serial] }) => serial);
      const seen = { id: batch.id, worker, key: isKeyed ? batch.key : undefined, serials };
      const told = requests.map(({ retries, campaign }) => ({ retries, campaign }));
      this.sightings.push({ kind: 'batch', batch: seen, told });
      for (const {
        id,
        args: [serial],
      } of requests)
        this.campaigns.learnId(serial, id);
      const thrown = await new Promise((end) => this.#held.set(batch.id, { requests, batch, end }));
      if (thrown) throw thrown;
    });
  }

  /** Call it once all the outcomes of a batch are in Redis. */
  onBatchEnd(batchId: string): void {
    this.#held.get(batchId)?.onStored?.();
    this.#held.delete(batchId);
  }

  /** Lets every handler return, now and later, so that the task holds no slot. */
  abandon(): void {
    this.#isAbandoned = true;
    for (const held of this.#held.values()) held.end();
  }

  /** Gives whether each call was a duplicate. */
  async send(calls: Call[], isBulk: boolean): Promise<boolean[]> {
    const real = calls.map((call) => this.#toReal(call));
    const results = isBulk
      ? (await this.task.delayMany(real, (call) => call)).results
      : await Promise.all(real.map(({ args, ...options }) => this.task.applyAsync(args, options)));
    for (const [index, { id }] of results.entries()) this.ids.set((calls[index] as Call).id, id);
    return results.map((result) => result.duplicate);
  }

  /** Gives outcomes as the batch's handler, and resolves once they are in Redis. */
  async handle(batchId: string, outcomes: [serial: number, Outcome][], ending: Ending): Promise<void> {
    const held = this.#held.get(batchId) as Held;
    for (const [serial, outcome] of outcomes) {
      const request = held.requests.find(({ args }) => args[0] === serial) as Request<Args>;
      if (outcome.kind === 'resolve') request.resolve(outcome.value);
      else if (outcome.kind === 'reject') request.reject(new Error(outcome.error));
      else if (outcome.kind === 'release') request.release();
      else
        request.retry({
          error: outcome.error && new Error(outcome.error),
          countdown: toSeconds(outcome.countdownDays),
        });
    }
    if (ending === 'checkpoint') return held.batch.checkpoint();
    await new Promise<void>((resolve) => {
      held.onStored = resolve;
      held.end({ return: undefined, throw: new Error('thrown'), 'throw Retry': new Retry() }[ending]);
    });
  }

  /** Moves Redis's clock on. It also makes up each hour that was taken back, so that a wait begun in one ends too. */
  async advanceTo(day: number): Promise<void> {
    this.#today = day;
    await this.#shift(day * DAY_MS + this.clock.mistakes * HOUR_MS);
  }

  /** Sets Redis's clock an hour fast, or corrects it. */
  async setFast(isFast: boolean): Promise<void> {
    this.clock.isFast = isFast;
    if (isFast) this.clock.mistakes++;
    await this.#shift(this.clock.shiftMs + (isFast ? HOUR_MS : -HOUR_MS));
  }

  async peek(id: string): Promise<Peek> {
    const { state, stage, dueAt, value, error }: Result = await this.task.result(this.ids.get(id) as string).peek();
    const dueDay = dueAt && Math.round((dueAt.getTime() - this.#startedAtMs) / DAY_MS);
    return { state, stage, dueDay, value, error: error && describe(error) };
  }

  /** The dead letters, in the order of their serials. */
  async letters(): Promise<object[]> {
    const { items } = await this.task.deadLetters.list({ limit: 1000 });
    items.sort((one, other) => one.args[0] - other.args[0]);
    return items.map(({ id, args: [serial], campaign, error, retries, mayHaveRun, superseded }) => {
      this.letterIds.set(serial, id);
      return { serial, id: id.replace(/#.+/, '#'), campaign, error: describe(error), retries, mayHaveRun, superseded };
    });
  }

  audit(): Promise<string[]> {
    return auditTask(this.redis, this.#base);
  }

  async #shift(shiftMs: number): Promise<void> {
    this.clock.shiftMs = shiftMs;
    await setClock(this.redis, this.#base, shiftMs);
  }

  #toReal(call: Call): RealCall {
    return {
      args: [call.serial, call.key],
      id: ownIdOf(call),
      priority: call.priority,
      countdown: toSeconds(call.countdownDays),
      eta: this.#toDate(call.etaDay),
      expires: this.#toDate(call.expiresOnDay) ?? toSeconds(call.expiresAfterDays),
      ignoreResult: call.ignoreResult,
    };
  }

  #toDate(day: number | undefined): Date | undefined {
    return day === undefined ? undefined : new Date(Date.now() + this.clock.shiftMs + (day - this.#today) * DAY_MS);
  }
}
