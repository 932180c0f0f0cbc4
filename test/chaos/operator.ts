import { setTimeout as sleep } from 'node:timers/promises';
import { type App, ConnectError } from 'sheaf';
import { LONGEST_FAULT_MS } from './faults.js';
import { nowMs, type Span } from './journal.js';
import type { Accepted } from './producer.js';
import type { Random } from './random.js';
import { PLANNED_ERROR, SHARES } from './workload.js';

/** A steering call, and the time in which it may have acted. One that met a fault has no answer. */
export interface Steering<Answer> extends Span {
  readonly answer?: Answer;
}

const NAMES = Object.keys(SHARES);

/** Steers the tasks during the faults, and keeps a record of each call that can change what becomes of a request. */
export class Operator {
  /** By the request's number. No request is revoked twice. */
  readonly revokes = new Map<number, Steering<boolean>>();
  readonly purges: Steering<number>[] = [];
  /** The replays that named each request, by its number. */
  readonly replays = new Map<number, Span[]>();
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
    ]);
  }

  /** Ends the pauses that are left, since a `resume()` may have failed, or a `pause()` arrived after it. */
  async resumeAll(): Promise<void> {
    for (const task of NAMES.map((name) => this.observer.taskNamed(name))) {
      if ((await task.stats()).paused) await task.resume();
    }
  }

  /** Replays the planned failures that are left. The letters of lost workers must be skipped. */
  async replayAll(): Promise<void> {
    this.replayedAllAtMs = Math.min(this.replayedAllAtMs, nowMs());
    await this.#call(() => this.app.taskNamed('flaky').deadLetters.retry('all'));
  }

  /** Revokes a recent request, which may be waiting, running or done. */
  async #revoke(random: Random): Promise<void> {
    const recent = this.accepted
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
