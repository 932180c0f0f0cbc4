import { setTimeout as sleep } from 'node:timers/promises';
import { type App, ConnectError } from 'sheaf';
import { LONGEST_FAULT_MS } from './faults.js';
import { nowMs, type Span } from './journal.js';
import type { Accepted } from './producer.js';
import type { Random } from './random.js';
import { KEY_LIMITED, KEYS, ratesOf, SHARED, type Speeds } from './rates.js';
import { COLLAPSING, PLANNED_ERROR, SHARES } from './workload.js';

/** A steering call, and the time in which it may have acted. One that met a fault has no answer. */
export interface Steering<Answer> extends Span {
  readonly answer?: Answer;
}

/** A change to the rates of one key, or with no key, to those of the shared limit. */
export interface RateChange extends Steering<true> {
  readonly key: string | undefined;
  /** With none, the code's rates apply again. */
  readonly perSecond: number | undefined;
}

const NAMES = Object.keys(SHARES);
// The speeds that the operator sets, as multiples of the code's.
const SPEED_FACTORS = [0.5, 0.75, 1.5, undefined];

/** Steers the tasks during the faults, and keeps a record of each call that can change what becomes of a request. */
export class Operator {
  /** By the request's number. No request is revoked twice. */
  readonly revokes = new Map<number, Steering<boolean>>();
  readonly purges: Steering<number>[] = [];
  /** The replays that named each request, by its number. */
  readonly replays = new Map<number, Span[]>();
  /** Those of one limit or key are in the order of their calls. */
  readonly rateChanges: RateChange[] = [];
  /** When the first replay of all letters began. */
  replayedAllAtMs = Infinity;
  calls = 0;
  unansweredCalls = 0;
  /** Errors that no fault here should cause. */
  readonly errors = new Set<string>();

  /**
   * @param app Makes the calls, and meets faults.
   * @param observer Only reads, and meets none but those of Redis itself.
   */
  constructor(
    private readonly app: App,
    private readonly observer: App,
    private readonly accepted: readonly Accepted[],
    private readonly speeds: Speeds,
  ) {}

  /** Makes each kind of call at random intervals, until the signal. */
  async steer(random: Random, signal: AbortSignal): Promise<void> {
    const repeat = async (mostWaitMs: number, step: (random: Random) => Promise<unknown>): Promise<void> => {
      const own = random.branch();
      while (await sleep(own.between(0, mostWaitMs), true, { signal }).catch(() => false)) await step(own);
    };
    await Promise.all([
      repeat(40, (own) => this.#revoke(own)),
      repeat(400, (own) => this.#call(() => this.app.taskNamed(own.pick(NAMES)).flush())),
      repeat(600, (own) => this.#pause(own)),
      repeat(2_000, async () => this.purges.push(await this.#call(() => this.app.taskNamed('purged').purge()))),
      repeat(600, () => this.#replay()),
      repeat(5_000, (own) => this.#changeRates(own)),
      repeat(1_500, (own) => this.#changeRates(own, own.pick(KEYS))),
    ]);
  }

  /** Ends the pauses that are left, since a `resume()` may have failed, or a `pause()` arrived after it. */
  async resumeAll(): Promise<void> {
    for (const task of NAMES.map((name) => this.observer.taskNamed(name))) {
      if ((await task.stats()).paused) await task.resume();
    }
  }

  /** Raises every rate, so that what is still waiting for one does not hold up the end of the run. */
  async raiseRates(): Promise<void> {
    for (const key of [undefined, ...KEYS]) await this.#setRates(key, 4);
  }

  /** Replays the planned failures that are left. The letters of lost workers must be skipped. */
  async replayAll(): Promise<void> {
    this.replayedAllAtMs = Math.min(this.replayedAllAtMs, nowMs());
    await this.#call(() => this.app.taskNamed('flaky').deadLetters.retry('all'));
  }

  /** Revokes a recent request, which may be waiting, running or done. */
  async #revoke(random: Random): Promise<void> {
    // Collapse keys are sent in many small calls, which would crowd out the others.
    const isCollapsing = random.between(0, 4) === 0;
    const recent = this.accepted
      .filter(({ task }) => COLLAPSING.includes(task) === isCollapsing)
      .slice(-10)
      .filter(({ task, ids }) => task !== 'purged' && task !== 'flaky' && ids.length > 0);
    if (recent.length === 0) return;
    const { task, firstNumber, ids } = random.pick(recent);
    const offset = random.between(0, ids.length - 1);
    const id = ids[offset];
    if (id === undefined || this.revokes.has(firstNumber + offset)) return;
    this.revokes.set(firstNumber + offset, await this.#call(() => this.app.taskNamed(task).result(id).revoke()));
  }

  async #pause(random: Random): Promise<void> {
    const task = this.app.taskNamed(random.pick(NAMES));
    await this.#call(() => task.pause());
    await sleep(random.between(0, 500));
    await this.#call(() => task.resume());
  }

  #changeRates(random: Random, key?: string): Promise<void> {
    return this.#setRates(key, random.pick(SPEED_FACTORS));
  }

  async #setRates(key: string | undefined, factor: number | undefined): Promise<void> {
    const perSecond = factor && Math.ceil(factor * (key === undefined ? this.speeds.shared : this.speeds.perKey));
    const rates = perSecond ? ratesOf(perSecond) : null;
    const change = await this.#call(async () => {
      if (key === undefined) await this.app.limitNamed(SHARED.name).set(rates);
      else await this.app.taskNamed(KEY_LIMITED).setKeyLimit(key, rates);
      return true as const;
    });
    this.rateChanges.push({ ...change, key, perSecond });
  }

  async #replay(): Promise<void> {
    const { items } = await this.observer.taskNamed('flaky').deadLetters.list({ limit: 1_000 });
    const letters = items.filter(({ error }) => error.name === PLANNED_ERROR);
    if (letters.length === 0) return;
    const replay = await this.#call(() => this.app.taskNamed('flaky').deadLetters.retry(letters.map(({ id }) => id)));
    for (const number of letters.map(({ args }) => Number(args[0]))) {
      this.replays.set(number, [...(this.replays.get(number) ?? []), replay]);
    }
  }

  async #call<Answer>(call: () => Promise<Answer>): Promise<Steering<Answer>> {
    const fromMs = nowMs();
    this.calls++;
    try {
      const answer = await call();
      return { fromMs, toMs: nowMs(), answer };
    } catch (error) {
      if (!(error instanceof ConnectError)) this.errors.add(String(error));
      this.unansweredCalls++;
      // Its command may be one that is delivered late.
      return { fromMs, toMs: nowMs() + LONGEST_FAULT_MS };
    }
  }
}
