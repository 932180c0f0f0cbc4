import { setTimeout as sleep } from 'node:timers/promises';
import {
  type App,
  type Call,
  type Campaign,
  CampaignError,
  type CampaignOptions,
  ConnectError,
  type Priority,
  type Result,
  SendError,
} from 'sheaf';
import { nowMs, type Span } from './journal.js';
import type { Random } from './random.js';
import type { Args } from './workload.js';

/** The task that every campaign calls when it ends. */
export const CALLBACK_TASK = 'campaign-ended';

/** A call that was repeated until Redis answered. */
interface Answered extends Span {
  /** When the answer came, on the clock of a campaign's `endedAt`. */
  readonly to: Date;
}

const LONGEST_PAUSE_MS = 1_000;

/** One campaign of a run: what is done to it, and the record of when that was. */
export class ChaosCampaign {
  /** Its first `add()`, which created it. */
  created: Answered | undefined;
  pause: Answered | undefined;
  resume: Answered | undefined;
  seal: Answered | undefined;
  cancel: Answered | undefined;
  sendErrors = 0;
  /** Redis did not know it, which only a rollback can explain. */
  wasUnknown = false;
  readonly #options: CampaignOptions;
  readonly #handle: Campaign<Args>;
  readonly #plan: { pauses: boolean; seals: boolean; cancels: boolean; waitMs: number };

  constructor(
    app: App,
    readonly task: string,
    readonly name: string,
    priority: Priority | undefined,
    random: Random,
  ) {
    this.#options = { priority, onEnd: { task: CALLBACK_TASK, args: [name] } };
    this.#handle = this.#on(app);
    // The requests that a purge ended could not be told from cancelled ones.
    const cancels = random.between(0, 2) === 0 && task !== 'purged';
    // A cancel does nothing once a campaign has ended, and a replay would then open it again.
    const seals = !cancels || (random.between(0, 1) === 0 && task !== 'flaky');
    const pauses = random.between(0, 2) === 0;
    this.#plan = { pauses, seals, cancels, waitMs: random.between(0, pauses ? LONGEST_PAUSE_MS : 100) };
  }

  /** Adds the numbers in two halves, and may pause it between them. */
  async fill(numbers: number[], toCall: (number: number) => Call<Args>): Promise<void> {
    const half = Math.floor(numbers.length / 2);
    this.created = await this.#untilAnswered(() => this.#add(numbers.slice(0, half), toCall));
    if (this.#plan.pauses) this.pause = await this.#untilAnswered(() => this.#handle.pause());
    await this.#add(numbers.slice(half), toCall);
  }

  /** Adds the numbers once more, as a script that is run again does. */
  addAgain(numbers: number[], toCall: (number: number) => Call<Args>): Promise<{ accepted: number }> {
    return this.#handle.add(numbers, toCall);
  }

  /** Seals it, cancels it, or both. A pause lasts until the cancel, or until a while after the seal. */
  async close(): Promise<void> {
    const { pauses, seals, cancels, waitMs } = this.#plan;
    if (seals) this.seal = await this.#untilAnswered(() => this.#handle.seal());
    await sleep(waitMs);
    if (cancels) this.cancel = await this.#untilAnswered(() => this.#handle.cancel());
    else if (pauses) this.resume = await this.#untilAnswered(() => this.#handle.resume());
  }

  /** Lets it end after the faults. A copy of its pause may have come late, and a rollback may have opened it again. */
  async release(observer: App, mayBeUndone: (span: Span) => boolean): Promise<void> {
    const handle = this.#on(observer);
    const mayBeOpen = this.wasUnknown || [this.seal, this.cancel].some((call) => call && mayBeUndone(call));
    if (mayBeOpen) await handle.seal();
    if (!this.pause) return;
    if ((await handle.progress().catch(allowLost))?.paused) await handle.resume();
  }

  /**
   * Reads the result of each number. `add()` does not give the ids that Sheaf made, so a request that no handler saw
   * and no letter names gets one of the results that are left over.
   */
  async read(observer: App, numbers: number[], idOf: (number: number) => string | undefined): Promise<Result[]> {
    const task = observer.taskNamed(this.task);
    const known = new Set(numbers.map(idOf));
    const others: string[] = [];
    const handle = this.#on(observer);
    const results = (await handle.progress().catch(allowLost)) ? handle.results() : [];
    for await (const { id } of results) if (!known.has(id)) others.push(id);
    return Promise.all(numbers.map((number) => task.result(idOf(number) ?? others.pop() ?? 'unknown').peek()));
  }

  #on(app: App): Campaign<Args> {
    return app.taskNamed(this.task).campaign(this.name, this.#options) as Campaign<Args>;
  }

  async #add(numbers: number[], toCall: (number: number) => Call<Args>): Promise<void> {
    try {
      await this.#handle.add(numbers, toCall);
    } catch (error) {
      if (!(error instanceof SendError)) throw error;
      this.sendErrors++;
      while (await error.resend().catch(() => true));
      const { accepted, duplicates } = (error as SendError & { sent: { accepted: number; duplicates: number } }).sent;
      const rest = numbers.slice(accepted + duplicates + error.ids.length);
      if (rest.length > 0) await this.#add(rest, toCall);
    }
  }

  async #untilAnswered(call: () => Promise<void>): Promise<Answered> {
    for (const fromMs = nowMs(); ; ) {
      try {
        await call();
      } catch (error) {
        if (error instanceof ConnectError) continue;
        if (!(error instanceof CampaignError && error.message.includes('does not exist'))) throw error;
        this.wasUnknown = true;
      }
      return { fromMs, toMs: nowMs(), to: new Date() };
    }
  }
}

/** Redis may have lost a whole campaign. The accounts check that it can have. */
function allowLost(error: Error): undefined {
  if (error.name !== 'CampaignError') throw error;
  return undefined;
}
