import type { Definition } from '../batch/definition.js';
import { ClosedError } from '../batch/errors.js';
import { FOREVER } from '../broker/deadlines.js';
import { NoReplyError } from '../broker/faults.js';
import type { Broker } from '../store/broker.js';
import { tendCampaigns } from '../store/campaigns.js';
import type { Values } from '../store/contract.js';
import { encodeRule, ruleOf } from '../store/rule.js';
import * as scripts from '../store/scripts.js';
import type { StuckBatch } from '../store/snapshot.js';
import { parseTake, takeId } from '../store/take.js';
import type { TaskStore } from '../store/task-store.js';
import type { Events } from './events.js';
import { Limits, type Reservation, type Trips } from './limits.js';
import type { LoopWatch } from './loop-watch.js';
import { OpenTake } from './open-take.js';
import { Reporter } from './reporter.js';
import { type RunningBatch, whenEnded } from './run-batch.js';
import { Settler } from './settler.js';
import type { Memory, Slots, Suspects } from './slots.js';

/** What all the tasks of a worker share. */
export interface WorkerParts {
  /** It has no dot, which separates it from a number in a take's id. */
  readonly id: string;
  readonly leaseMs: number;
  readonly broker: Broker;
  readonly events: Events;
  readonly slots: Slots;
  readonly memory: Memory;
  readonly suspects: Suspects;
  readonly loop: LoopWatch;
  readonly trips: Trips;
}

/** What a worker offers to a take. */
export interface Offer {
  slots: number;
  memory: number;
  /** The worker will hear a wake while it runs the batches. */
  isAlert: boolean;
}

/** What came of asking for a take. */
export interface Taken {
  take?: OpenTake;
  /** When to take again: 0 for at once, or `undefined` to wait for a wake. */
  dueInMs: number | undefined;
  /** The next batch needs more memory than was offered. */
  neededMemory?: number;
  wants?: scripts.Wants;
}

type TakeReply = Values<typeof scripts.take.reply>;

// An older reply may be from before a restart of Redis, after which another worker has been given the same requests.
const FRESH_MS = 500;
const PATIENTLY = { deadline: FOREVER };

/** A worker's standing with one task in Redis, from joining it to leaving it, and the takes that it holds meanwhile. */
export class Membership {
  readonly store: TaskStore;
  readonly rule: string;
  readonly limits: Limits;
  readonly settler = new Settler(this);
  readonly reporter = new Reporter(this);
  // Not a Set: the tables that one outgrows keep ended batches alive until a full collection, at a third of the speed.
  readonly running: RunningBatch[] = [];

  #lastNumber = 0;
  /** The ids of its takes, from before one is asked for until it is settled. */
  readonly #held = new Set<string>();
  /** The numbers of takes that ended in a refusal, and so may have got something. They are asked about first. */
  readonly #unanswered: number[] = [];
  #ownPartition: string | undefined;
  /** What the last take said that the next batch needs of the shared limits, and when, on the `performance` clock. */
  #next: { wants: scripts.Wants; atMs: number } | undefined;
  #recovering: Promise<void> | undefined;
  #tending: Promise<void> = Promise.resolve();
  #isTendingQueued = false;
  #isTending = false;

  constructor(
    readonly task: Definition,
    readonly worker: WorkerParts,
  ) {
    this.store = worker.broker.store(task.name);
    this.rule = encodeRule(ruleOf(task));
    this.limits = new Limits(task, worker.broker, this.store, this.rule, worker.trips);
  }

  get isBusy(): boolean {
    return this.#held.size > 0 || this.#recovering !== undefined || this.#isTendingQueued || this.#isTending;
  }

  /** Makes the worker known to Redis. It fails if the task's format is newer, having changed nothing. */
  async join(): Promise<void> {
    const askedAtMs = performance.now();
    await this.store.run(scripts.reclaim, this.#asking(0));
    this.#noteTrip(askedAtMs);
    await this.worker.broker.listTask(this.task.name);
    await this.limits.define();
  }

  /** Asks for what is due. It gives a take only if that is certainly this worker's to run. */
  take(offer: Offer): Promise<Taken> {
    return this.task.sharedLimits.length > 0 && offer.slots > 0 ? this.#reserveAndTake(offer) : this.#take(offer);
  }

  /** A take that has no reservation only says what its batch needs, unless the take before has said so already. */
  async #reserveAndTake(offer: Offer): Promise<Taken> {
    let wants = this.#next && this.#isFresh(this.#next.atMs) ? this.#next.wants : undefined;
    this.#next = undefined;
    if (!wants) {
      const asked = await this.#take(offer);
      if (!asked.wants) return asked;
      wants = asked.wants;
    }
    const reservation = await this.limits.reserve(wants);
    const taken = await this.#take(offer, reservation);
    if (!taken.take?.isLimited) this.limits.settle(reservation, undefined, 0, []);
    if (taken.wants) this.#next = { wants: taken.wants, atMs: performance.now() };
    return taken;
  }

  async #take(offer: Offer, reservation?: Reservation): Promise<Taken> {
    const unanswered = this.#unanswered.shift();
    const number = unanswered ?? ++this.#lastNumber;
    const id = takeId(this.worker.id, number);
    const { reporter } = this;
    const { seenSerial } = reporter;
    this.#held.add(id);
    let reply: TakeReply | undefined;
    let take: OpenTake | undefined;
    try {
      const sent = unanswered ? {} : await this.#send(number, offer, seenSerial, reservation?.grant);
      reply = sent.reply;
      const found = reply ? { take: reply.take, isLost: false } : await this.#reclaim(number);
      if (found.take) found.take.spentAtMs ??= sent.spentAtMs;
      // The slots that an earlier take was sized for have been given back.
      if (found.take && (found.isLost || unanswered)) await new OpenTake(this, parseTake(found.take)).handBack();
      else if (found.take) take = this.#accept(found.take, reservation);
      if (reply?.progress) reporter.noteProgress(reply.progress, true);
      if (take && take.take.reportsVersion !== reporter.version) await reporter.read(take.take.reportsVersion);
    } catch (error) {
      this.#unanswered.push(number);
      throw error;
    }
    if (!take) this.forget(id);
    // Without a reply, only another take can tell what is due.
    if (!reply) return { take, dueInMs: 0 };
    if (reply.needs === 'report') await reporter.report(seenSerial);
    if (reply.needs === 'migration') await this.store.migrate();
    if (reply.needs === 'recovery') void this.recover();
    return { take, dueInMs: reply.dueInMs, neededMemory: reply.neededMemory, wants: reply.wants };
  }

  /** For a take that got nothing, or whose last outcome is in Redis. */
  forget(id: string): void {
    this.#held.delete(id);
    if (this.#ownPartition === id) this.#ownPartition = undefined;
  }

  /** Hands the worker's wake and timer to an idle one, and says why. */
  async stepAside(reason: Values<typeof scripts.stepAside.args>['reason']): Promise<void> {
    const args = { worker: this.worker.id, reason, seenSerial: this.reporter.seenSerial };
    if (!(await this.store.run(scripts.stepAside, args, PATIENTLY)).mustReport) return;
    await this.reporter.report(args.seenSerial);
    await this.stepAside(reason);
  }

  /** Does the slow round of housekeeping. It never rejects, since the next one will do. */
  async poll(stuck: readonly StuckBatch[]): Promise<void> {
    if (this.store.connection.isAway) return;
    const args = {
      worker: this.worker.id,
      lastNumber: this.#lastNumber,
      seenSerial: this.reporter.seenSerial,
      stuck: stuck.length > 0 ? JSON.stringify(stuck) : undefined,
      held: [...this.#held],
    };
    const reply = await this.store.run(scripts.poll, args).catch(() => undefined);
    if (reply) this.reporter.ran.forgetBefore(reply.endedBeforeMs);
    if (reply?.hasMoreToSweep) await this.poll(stuck);
  }

  /** Ends the takes of workers that are gone. Any worker does this for any other; there is no leader. */
  recover(): Promise<void> {
    this.#recovering ??= this.#recoverAll()
      .catch(this.worker.events.error)
      .finally(() => {
        this.#recovering = undefined;
      });
    return this.#recovering;
  }

  /** Delivers the callbacks of the task's campaigns, and does their chores. If it fails, a heartbeat asks again. */
  tend(): void {
    if (this.#isTendingQueued) return;
    this.#isTendingQueued = true;
    this.#tending = this.#tending.then(async () => {
      this.#isTendingQueued = false;
      this.#isTending = true;
      await tendCampaigns(this.worker.broker, this.store).catch((error) => {
        if (!(error instanceof NoReplyError || error instanceof ClosedError)) this.worker.events.error(error);
      });
      this.#isTending = false;
    });
  }

  /** Resolves once the batches that are running now have ended. */
  async idle(): Promise<void> {
    await Promise.all(this.running.map(whenEnded));
  }

  /** Leaves the task. Requests that are still open are treated as if this worker had died. */
  async leave(): Promise<void> {
    await this.settler.drain();
    await this.stepAside('leaving');
    this.#ownPartition = undefined;
    await this.#recovering;
    await this.recover();
    await this.#tending;
  }

  /** The id for a take that the worker opens by itself. It is held until `forget()`. */
  newTakeId(): string {
    const id = takeId(this.worker.id, ++this.#lastNumber);
    this.#held.add(id);
    return id;
  }

  #asking(number: number): Values<typeof scripts.reclaim.args> {
    const { id: worker, leaseMs, broker } = this.worker;
    return { worker, number, leaseMs, rule: this.rule, isOnCluster: broker.address.kind === 'cluster' };
  }

  #noteTrip(askedAtMs: number): void {
    const { trips } = this.worker;
    trips.quickestMs = Math.min(trips.quickestMs, performance.now() - askedAtMs);
  }

  #isFresh(askedAtMs: number): boolean {
    return performance.now() - askedAtMs < Math.min(this.worker.leaseMs / 2, FRESH_MS);
  }

  /**
   * A take is never sent twice. It gives no reply if that is lost, or read too late to be trusted. A late one still
   * says when the take was counted against its rates, which `reclaim` does not.
   */
  async #send(
    number: number,
    { slots, memory, isAlert }: Offer,
    seenSerial: number,
    grant?: scripts.Grant,
  ): Promise<{ reply?: TakeReply; spentAtMs?: number }> {
    const { id: worker, leaseMs } = this.worker;
    const args = { worker, number, leaseMs, rule: this.rule, slots, memory, isAlert, seenSerial, grant };
    const askedAtMs = performance.now();
    try {
      const reply = await this.store.run(scripts.take, args, { once: true, replicated: true, deadline: FOREVER });
      this.#noteTrip(askedAtMs);
      if (reply.isRefused) return {};
      return reply.take && !this.#isFresh(askedAtMs) ? { spentAtMs: reply.take.spentAtMs } : { reply };
    } catch (error) {
      if (error instanceof NoReplyError) return {};
      throw error;
    }
  }

  async #reclaim(number: number): Promise<Values<typeof scripts.reclaim.reply>> {
    const ask = () => this.store.run(scripts.reclaim, this.#asking(number), { replicated: true, deadline: FOREVER });
    const askedAtMs = performance.now();
    const found = await ask();
    // Redis may have lost its data, and the list of tasks with it.
    void this.worker.broker.listTask(this.task.name);
    // The first answer may have waited out an outage. A second is prompt unless the event loop is always blocked, and a
    // worker that is only busy keeps its lease.
    return found.take && !found.isLost && !this.#isFresh(askedAtMs) ? ask() : found;
  }

  #accept(reply: Values<typeof scripts.TAKE>, reservation: Reservation | undefined): OpenTake {
    const take = parseTake(reply);
    this.reporter.noteTake(take);
    if (take.isPartition) this.#ownPartition = take.id;
    const open = new OpenTake(this, take);
    if (take.isLimited || (reservation && !take.isPartition)) {
      open.spending = {
        shared: reservation?.shared ?? new Map(),
        ownAtMs: take.isLimited ? take.spentAtMs : undefined,
      };
    }
    return open;
  }

  async #recoverAll(): Promise<void> {
    for (;;) {
      const args = { leaseMs: this.worker.leaseMs, ownPartition: this.#ownPartition };
      const lost = await this.store.run(scripts.recover, args, PATIENTLY);
      if (!lost.take) return;
      const [take, settled] = [new OpenTake(this, parseTake(lost.take), true), new Set(lost.settled)];
      let ending: Promise<unknown>;
      if (!lost.isStalled) ending = take.recover(settled, lost.alone);
      else ending = this.task.groupBy ? take.partition(settled) : take.handBack(settled);
      if (await ending) return;
    }
  }
}
