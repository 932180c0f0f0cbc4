import { setTimeout as sleep } from 'node:timers/promises';
import { type App, type Call, type GroupResult, type Result, SendError, type TaskClient } from 'sheaf';
import { nowMs, type Span } from './journal.js';
import type { Random } from './random.js';
import { type Args, countdownOf, SHARES } from './workload.js';

/** Requests of one task that Redis accepted, with consecutive numbers. */
export interface Accepted {
  readonly task: string;
  readonly firstNumber: number;
  readonly ids: readonly string[];
  /** From the call until Redis had confirmed it. */
  readonly sent: Span;
  /** A second call with the same own ids, and how many of them Redis took for new. */
  sentAgain?: Span & { accepted: number };
  /** Reads their results as they are now. */
  read(): Promise<Result[]>;
}

const TASK_DRAWS = Object.entries(SHARES).flatMap(([name, share]) => Array<string>(share).fill(name));
const ID_DRAWS = ['made', 'made', 'made', 'made', 'own', 'own, sent twice'] as const;
const LONGEST_WAIT_MS = 1_500;

/** Sends numbered requests as a careful caller would: after a `SendError` it resends, and never calls again. */
export class Producer {
  readonly accepted: Accepted[] = [];
  /** How many requests it has been asked to send. */
  count = 0;
  /** How many calls ended in a `SendError`. */
  sendErrors = 0;
  readonly #sends: Promise<void>[] = [];

  constructor(
    private readonly app: App,
    private readonly random: Random,
  ) {}

  /** Starts sending `count` more, in runs of random length. Most go at once, and some a little later. */
  send(count: number): void {
    for (const end = this.count + count; this.count < end; ) {
      const length = Math.min(this.random.between(1, 120), end - this.count);
      const numbers = Array.from({ length }, (_, offset) => this.count + offset);
      this.#sends.push(this.#sendDrawn(numbers));
      this.count += length;
    }
  }

  /** Resolves once Redis has accepted them all. */
  async finish(): Promise<void> {
    await Promise.all(this.#sends);
  }

  async #sendDrawn(numbers: number[]): Promise<void> {
    const task = this.app.taskNamed(this.random.pick(TASK_DRAWS)) as TaskClient<Args>;
    const idKind = this.random.pick(ID_DRAWS);
    const waitMs = this.random.pick([0, 0, this.random.between(0, LONGEST_WAIT_MS)]);
    const repeatAfterMs = this.random.between(0, LONGEST_WAIT_MS);
    const toCall = (number: number): Call<Args> => ({
      args: [number],
      countdown: countdownOf(task.name, number),
      id: idKind === 'made' ? undefined : `own-${number}`,
    });

    await sleep(waitMs);
    for (let rest = numbers; rest.length > 0; ) {
      const accepted = await this.#sendFirst(task, rest, toCall);
      this.accepted.push(accepted);
      if (idKind === 'own, sent twice') {
        await sleep(repeatAfterMs);
        accepted.sentAgain = await this.#sendAgain(task, rest.slice(0, accepted.ids.length), toCall);
      }
      rest = rest.slice(accepted.ids.length);
    }
  }

  /** Sends the numbers, or after a `SendError` those that the call had reached. */
  async #sendFirst(
    task: TaskClient<Args>,
    numbers: number[],
    toCall: (number: number) => Call<Args>,
  ): Promise<Accepted> {
    const fromMs = nowMs();
    let group: GroupResult | undefined;
    let ids: readonly string[];
    try {
      group = await task.delayMany(numbers, toCall);
      ids = group.ids;
    } catch (error) {
      if (!(error instanceof SendError)) throw error;
      this.sendErrors++;
      while (await error.resend().catch(() => true));
      ids = [...(error as SendError & { sent: GroupResult }).sent.ids, ...error.ids];
    }
    const read = async (): Promise<Result[]> =>
      (await group?.progress())?.pending === 0 && group
        ? group.settled()
        : Promise.all(ids.map((id) => task.result(id).peek()));
    return { task: task.name, firstNumber: numbers[0] ?? 0, ids, sent: { fromMs, toMs: nowMs() }, read };
  }

  /** Own ids make it safe to call again, so here it does. */
  async #sendAgain(
    task: TaskClient<Args>,
    numbers: number[],
    toCall: (number: number) => Call<Args>,
  ): Promise<Accepted['sentAgain']> {
    for (const fromMs = nowMs(); ; this.sendErrors++) {
      try {
        const { accepted } = await task.delayMany(numbers, toCall);
        return { fromMs, toMs: nowMs(), accepted };
      } catch (error) {
        if (!(error instanceof SendError)) throw error;
      }
    }
  }
}
