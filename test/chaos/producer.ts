import { setTimeout as sleep } from 'node:timers/promises';
import { type App, type Call, type GroupResult, type Result, SendError, type TaskClient } from 'sheaf';
import { ChaosCampaign } from './campaign.js';
import { nowMs, type Span } from './journal.js';
import type { Random } from './random.js';
import { type Args, COLLAPSING, collapseKeyOf, countdownOf, defaultPriorityOf, SHARES } from './workload.js';

/** Requests of one task that Redis accepted, with consecutive numbers. */
export interface Accepted {
  readonly task: string;
  readonly firstNumber: number;
  /** Empty for those of a campaign whose ids Sheaf made. */
  readonly ids: readonly string[];
  readonly campaign?: ChaosCampaign;
  /** From the call until Redis had confirmed it. */
  readonly sent: Span;
  /** A second call with the same own ids, and how many of them Redis took for new. */
  sentAgain?: Span & { accepted: number };
  /** Reads their results as they are now. `knownIds` has the ids that handlers and letters gave, by number. */
  read(knownIds: ReadonlyMap<unknown, string>): Promise<Result[]>;
}

const TASK_DRAWS = Object.entries(SHARES).flatMap(([name, share]) => Array<string>(share).fill(name));
const ID_DRAWS = ['made', 'made', 'made', 'made', 'own', 'own, sent twice'] as const;
const PRIORITY_DRAWS = [undefined, undefined, 'high', 'low'] as const;
const LONGEST_WAIT_MS = 1_500;
// Versions come a few at a time, so that they find earlier ones waiting, running and about to be retried.
const [MOST_VERSIONS_AT_ONCE, VERSION_GAP_MS] = [9, 60];

/** Sends numbered requests as a careful caller would: after a `SendError` it resends, and never calls again. */
export class Producer {
  readonly accepted: Accepted[] = [];
  readonly campaigns: ChaosCampaign[] = [];
  /** The numbers of the requests whose priority is `high`. */
  readonly high = new Set<number>();
  /** How many requests it has been asked to send. */
  count = 0;
  /** How many calls ended in a `SendError`. */
  sendErrors = 0;
  readonly #sends: Promise<void>[] = [];

  /** @param observer Reads the results of campaigns. */
  constructor(
    private readonly app: App,
    private readonly observer: App,
    private readonly random: Random,
  ) {}

  /** Starts sending `count` more, in runs of random length. Most go at once, and some are campaigns. */
  send(count: number): void {
    for (const end = this.count + count; this.count < end; ) {
      const length = Math.min(this.random.between(1, 120), end - this.count);
      const numbers = Array.from({ length }, (_, offset) => this.count + offset);
      this.#sends.push(this.#sendDrawn(numbers));
      this.count += length;
    }
  }

  /** Resolves once Redis has accepted them all, and each campaign is sealed or cancelled. */
  async finish(): Promise<void> {
    await Promise.all(this.#sends);
  }

  async #sendDrawn(numbers: number[]): Promise<void> {
    const task = this.app.taskNamed(this.random.pick(TASK_DRAWS)) as TaskClient<Args>;
    const collapses = COLLAPSING.includes(task.name);
    const drawnIdKind = this.random.pick(ID_DRAWS);
    const own = this.random.branch();
    const waitMs = this.random.pick([0, 0, this.random.between(0, LONGEST_WAIT_MS)]);
    const repeatAfterMs = this.random.between(0, LONGEST_WAIT_MS);
    const priority = this.random.pick(PRIORITY_DRAWS);
    // Only the campaigns of "flaky" are replayed, so it has more of them.
    const isCampaign = this.random.between(0, 2) < (task.name === 'flaky' ? 2 : 1);
    const campaign = isCampaign
      ? new ChaosCampaign(this.app, task.name, `campaign-${numbers[0]}`, priority, this.random)
      : undefined;
    // A replaced request that no handler saw can be told from the rest of its campaign only by an own id.
    const idKind = campaign && collapses && drawnIdKind === 'made' ? 'own' : drawnIdKind;
    // Some calls have a priority of their own, so that a campaign has several lanes in one buffer.
    const ownPriority = this.random.pick(PRIORITY_DRAWS);
    const toCall = (number: number): Call<Args> => ({
      args: [number],
      countdown: countdownOf(task.name, number),
      collapseKey: collapseKeyOf(task.name, number),
      id: idKind === 'made' ? undefined : `own-${number}`,
      priority: campaign ? (number % 16 < 4 ? ownPriority : undefined) : priority,
    });
    for (const number of numbers) {
      if ((toCall(number).priority ?? priority ?? defaultPriorityOf(task.name)) === 'high') this.high.add(number);
    }
    const keep = async (accepted: Accepted, sendAgain: () => Promise<{ accepted: number }>): Promise<void> => {
      this.accepted.push(accepted);
      if (idKind !== 'own, sent twice') return;
      await sleep(repeatAfterMs);
      accepted.sentAgain = await this.#sendAgain(sendAgain);
    };

    await sleep(waitMs);
    if (campaign) {
      await keep(await this.#fill(campaign, numbers, toCall), () => campaign.addAgain(numbers, toCall));
      return campaign.close();
    }
    const keeping: Promise<void>[] = [];
    for (let rest = numbers; rest.length > 0; ) {
      const some = collapses ? rest.slice(0, own.between(1, MOST_VERSIONS_AT_ONCE)) : rest;
      const accepted = await this.#sendFirst(task, some, toCall);
      const sent = rest.slice(0, accepted.ids.length);
      keeping.push(keep(accepted, () => task.delayMany(sent, toCall)));
      rest = rest.slice(sent.length);
      if (collapses) await sleep(own.between(0, 2 * VERSION_GAP_MS));
    }
    await Promise.all(keeping);
  }

  async #fill(campaign: ChaosCampaign, numbers: number[], toCall: (number: number) => Call<Args>): Promise<Accepted> {
    const fromMs = nowMs();
    this.campaigns.push(campaign);
    await campaign.fill(numbers, toCall);
    this.sendErrors += campaign.sendErrors;
    const firstNumber = numbers[0] ?? 0;
    const ids = numbers.flatMap((number) => toCall(number).id ?? []).map((id) => `${campaign.name}/${id}`);
    const read: Accepted['read'] = (knownIds) =>
      campaign.read(this.observer, numbers, (number) => ids[number - firstNumber] ?? knownIds.get(number));
    return { task: campaign.task, firstNumber, ids, campaign, sent: { fromMs, toMs: nowMs() }, read };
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
  async #sendAgain(send: () => Promise<{ accepted: number }>): Promise<Accepted['sentAgain']> {
    for (const fromMs = nowMs(); ; this.sendErrors++) {
      try {
        const { accepted } = await send();
        return { fromMs, toMs: nowMs(), accepted };
      } catch (error) {
        if (!(error instanceof SendError)) throw error;
      }
    }
  }
}
