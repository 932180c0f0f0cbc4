// The real task that one seed tests. It acts and reads through the public API, and speaks in the model's terms.
import type { Redis } from 'ioredis';
import { type App, type Batch, type Request, type Result, Retry, type TaskClient, type TaskStats } from 'sheaf';
import { auditTask } from '../support/audit.js';
import { setClock } from '../support/clock.js';
import { CampaignSubject } from './campaign-subject.js';
import type { Features } from './draw.js';
import {
  type Args,
  DAY_MS,
  DAY_SECONDS,
  describe,
  OWN_IDS,
  ownIdOf,
  type RealCall,
  toRates,
  toSeconds,
} from './real.js';
import type { Sighting } from './rules.js';
import { noonOfNextCycle, ScheduleSubject } from './schedule-subject.js';
import type { Call, Limit, Options, Outcome, Peek, Rates } from './terms.js';

const HOUR_MS = 3_600_000;
// Stands for an interval of no days. It ends by itself, on a worker's real timer.
const MOMENT_SECONDS = 0.002;

// Gives the last serials of some `meta` hashes. If they are ARGV[1], or that is "any", it shifts their clocks by ARGV[2].
const SHIFT_IF_UNCHANGED = `
  local serials = ''
  for _, meta in ipairs(KEYS) do
    local state = redis.call('HGET', meta, 'state')
    serials = serials .. string.format('%d ', state and cmsgpack.unpack(state).lastSerial or 0)
  end
  for _, meta in ipairs((ARGV[1] == serials or ARGV[1] == 'any') and KEYS or {}) do
    redis.call('HSET', meta, 'clockShiftMs', ARGV[2])
  end
  return serials`;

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
  readonly schedules: ScheduleSubject;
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
  /** The hashes that have a clock: the task's, and that of a shared limit. No worker may see one move alone. */
  readonly #metas: string[];
  /** Their last serials, as of the last look. Every take, settlement and reservation draws one. */
  #serials = 'any';
  /** When day 0 starts on Redis's clock, and how far that is from the real time. */
  readonly #startMs: number;
  readonly #startShiftMs: number;
  #today = 0;
  #isAbandoned = false;

  constructor(
    private readonly caller: App,
    private readonly redis: Redis,
    name: string,
    private readonly features: Features,
  ) {
    this.#startShiftMs = features.schedules ? noonOfNextCycle() - Date.now() : 0;
    this.#startMs = Date.now() + this.#startShiftMs;
    this.schedules = new ScheduleSubject(caller, name, this.#startMs);
    this.task = caller.taskNamed(name);
    this.campaigns = new CampaignSubject(this.task, this.ids, (call) => this.#toReal(call));
    this.#base = `sheaf:{${name}}:`;
    this.#metas = [`${this.#base}meta`, ...(features.limit?.kind === 'shared' ? [`sheaf:limit:{${name}}:meta`] : [])];
  }

  /** Defines the task in a worker's app, with a handler that holds each batch until `handle()` ends it. */
  define(app: App, worker: number, options: Options): void {
    const { flushEvery, exclusive, acksLate, maxRetries, isKeyed, priority } = options;
    const flushInterval = options.intervalDays * DAY_SECONDS || MOMENT_SECONDS;
    const retries = { maxRetries, retryDelay: options.retryDays * DAY_SECONDS, retryBackoff: false };
    const groupBy = isKeyed ? ({ args: [, key] }: { args: Args }) => key : undefined;
    const flushing = { flushEvery, flushInterval, flushQuiet: toSeconds(options.quietDays) };
    const limits = options.limit && this.#toLimits(app, options.limit);
    const definition = { ...flushing, groupBy, exclusive, acksLate, priority, ...retries, ...limits };
    app.batches<Args>(this.task.name, definition, async (requests, batch) => {
      if (this.#isAbandoned) return;
      const serials = requests.map((request) => this.schedules.serialOf(request));
      const seen = { id: batch.id, worker, key: isKeyed ? batch.key : undefined, serials };
      const told = requests.map(({ retries, campaign }) => ({ retries, campaign }));
      this.sightings.push({ kind: 'batch', batch: seen, told });
      for (const request of requests) this.#learnId(request);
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
      const request = held.requests.find((request) => this.schedules.serialOf(request) === serial) as Request<Args>;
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

  /** Throttles as the batch's handler, which then returns. */
  async throttle(batchId: string, days: number, isForKey: boolean): Promise<void> {
    await (this.#held.get(batchId) as Held).batch.throttle(days * DAY_SECONDS, { key: isForKey });
    await this.handle(batchId, [], 'return');
  }

  /** Overrides the shared limit, or the limit of one key. */
  override({ kind, windowDays }: Limit, key: string, rates: Rates | null): Promise<void> {
    const real = rates && toRates(rates, windowDays);
    return kind === 'key' ? this.task.setKeyLimit(key, real) : this.caller.limitNamed(this.task.name).set(real);
  }

  /**
   * Moves Redis's clock on, unless a worker has acted since the last look began. Gives whether it did. It also makes up
   * each hour that was taken back, so that a wait begun in one ends too.
   */
  async advanceTo(day: number): Promise<boolean> {
    const isMoved = await this.#shift(this.#startShiftMs + day * DAY_MS + this.clock.mistakes * HOUR_MS, this.#serials);
    if (isMoved) this.#today = day;
    return isMoved;
  }

  /** Sets Redis's clock an hour fast, or corrects it. */
  async setFast(isFast: boolean): Promise<void> {
    this.clock.isFast = isFast;
    if (isFast) this.clock.mistakes++;
    await this.#shift(this.clock.shiftMs + (isFast ? HOUR_MS : -HOUR_MS), 'any');
  }

  /** Begins a look at the task. */
  async look(): Promise<TaskStats> {
    this.#serials = String(await this.redis.eval(SHIFT_IF_UNCHANGED, this.#metas.length, ...this.#metas));
    return this.task.stats();
  }

  /** How much of each of the shared limit's rates is used. */
  async usedOfLimit(): Promise<Rates> {
    const { windows } = await this.caller.limitNamed(this.task.name).status();
    return Object.fromEntries(windows.map(({ of, used }) => [of, used]));
  }

  async peek(id: string): Promise<Peek> {
    const { state, stage, dueAt, value, error }: Result = await this.task.result(this.ids.get(id) as string).peek();
    const dueDay = dueAt && Math.round((dueAt.getTime() - this.#startMs) / DAY_MS);
    return { state, stage, dueDay, value, error: error && describe(error) };
  }

  /** The dead letters, in the order of their serials. */
  async letters(): Promise<object[]> {
    const { items } = await this.task.deadLetters.list({ limit: 1000 });
    const letters = items.map((item) => ({ ...item, serial: this.schedules.serialOf(item) }));
    letters.sort((one, other) => one.serial - other.serial);
    return letters.map(({ id, serial, campaign, error, retries, mayHaveRun, superseded }) => {
      this.letterIds.set(serial, id);
      return { serial, id: id.replace(/#.+/, '#'), campaign, error: describe(error), retries, mayHaveRun, superseded };
    });
  }

  audit(): Promise<string[]> {
    return auditTask(this.redis, this.#base);
  }

  async #shift(shiftMs: number, ifSerials: string): Promise<boolean> {
    const serials = await this.redis.eval(SHIFT_IF_UNCHANGED, this.#metas.length, ...this.#metas, ifSerials, shiftMs);
    if (ifSerials !== 'any' && serials !== ifSerials) return false;
    this.clock.shiftMs = shiftMs;
    // The clock has moved already, but workers have yet to be woken.
    await setClock(this.redis, this.#base, shiftMs);
    if (this.features.schedules) await this.redis.publish('sheaf:schedules', this.task.name);
    return true;
  }

  /** The ids that Sheaf makes for ticks and in campaigns are not known until a handler sees them. */
  #learnId(request: Request<Args>): void {
    const serial = this.schedules.serialOf(request);
    if (request.headers.schedule) this.ids.set(`r${serial}`, request.id);
    else this.campaigns.learnId(serial, request.id);
  }

  #toLimits(app: App, { kind, rates, windowDays }: Limit): object {
    const real = toRates(rates, windowDays);
    if (kind === 'key') return { keyLimit: real };
    return { rateLimit: kind === 'shared' ? app.limit(this.task.name, real) : real };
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
      collapseKey: call.collapseKey,
    };
  }

  #toDate(day: number | undefined): Date | undefined {
    return day === undefined ? undefined : new Date(Date.now() + this.clock.shiftMs + (day - this.#today) * DAY_MS);
  }
}
