import { setImmediate as nextTurn } from 'node:timers/promises';
import { MAX_TIMER_MS } from '../batch/time.js';
import { KEYS } from '../store/format.js';
import type { Membership, Offer, Taken, WorkerParts } from './membership.js';
import type { OpenTake } from './open-take.js';
import { Memory, type Slot } from './slots.js';

// A wake is passed on only if no slot comes this soon.
const PASS_AFTER_MS = 5;
const RETRY_MS = 1_000;
const WORTH_TWO_TAKES = 32;
// The next batch may grow while its memory is waited for.
const MEMORY_MARGIN = 1.25;

/**
 * Flushes one task's buffer. The buffer itself stays in Redis, shared by all workers. This follows it by wakes, holds
 * the flush timer, and takes a batch when one is due and the worker has a free slot.
 */
export class BufferingConsumer {
  readonly #worker: WorkerParts;
  readonly #channel: string;
  /** Something may be due that no take has looked at. */
  #isWoken = false;
  /** The last take left more that is due. */
  #isBacklogged = false;
  /** Redis may be counting on this worker to act on a wake or its timer. */
  #isReliedOn = false;
  #slotWaits = 0;
  #passTimer: NodeJS.Timeout | undefined;
  #isStopped = false;
  #timer: NodeJS.Timeout | undefined;
  #flushes = 0;
  /** What the next batch needs, if it is a large one. */
  #neededMemory: number | undefined;
  readonly #inFlight = new Set<Promise<void>>();

  constructor(readonly membership: Membership) {
    this.#worker = membership.worker;
    this.#channel = membership.store.base + KEYS.wakeChannel + membership.worker.id;
  }

  /** Starts taking batches. */
  async start(): Promise<void> {
    await this.#worker.broker.subscriber.listen(this.#channel, this.wake);
  }

  /** Looks at the buffer as soon as there is a free slot. */
  readonly wake = (): void => {
    this.#isWoken = true;
    this.#isReliedOn = true;
    this.#pump();
    this.#passUnlessServed();
  };

  /** Takes no more. Resolves once the takes in flight are handed back. */
  async stop(): Promise<void> {
    this.#isStopped = true;
    clearTimeout(this.#timer);
    await Promise.all(this.#inFlight);
    await this.#pass('stopping');
  }

  stopListening(): void {
    this.#worker.broker.subscriber.forget(this.#channel);
  }

  get #isQuick(): boolean {
    return this.#worker.loop.isQuick(this.membership.task.name);
  }

  /**
   * How many takes share the slots. With two in flight, Redis reads the next batches while this process runs the last.
   * Where that would make them tiny, one take for all the slots costs less.
   */
  get #takesAtOnce(): number {
    return this.membership.task.flushEvery * this.#worker.slots.concurrency >= WORTH_TWO_TAKES ? 2 : 1;
  }

  #pump(): void {
    const most = this.#isBacklogged && this.#isQuick ? this.#takesAtOnce : 1;
    while ((this.#isWoken || this.#isBacklogged) && this.#flushes < most && !this.#isStopped) {
      this.#flushes++;
      void this.#flush().finally(() => {
        this.#flushes--;
        this.#pump();
      });
    }
  }

  async #flush(): Promise<void> {
    const { slots, loop } = this.#worker;
    const { task, settler } = this.membership;
    if (settler.isBehind) await settler.drain();
    const memoryBytes = this.#neededMemory ? Math.ceil(this.#neededMemory * MEMORY_MARGIN) : Memory.SMALL_BYTES;
    const memory = this.#neededMemory ? [await this.#waitFor(this.#worker.memory.reserve(task.name, memoryBytes))] : [];
    const held = [await this.#waitFor(slots.acquire(task.name))];
    await loop.inTurn(async () => {
      if (this.#isQuick) {
        // Lets the slots of batches that end together be counted together.
        await new Promise(process.nextTick);
        held.push(...slots.spare(Math.ceil(slots.concurrency / this.#takesAtOnce) - 1));
      } else {
        // A slow handler has the loop first. The next would keep these outcomes from Redis for as long as it runs.
        await nextTurn();
        await settler.drain();
      }
      if (!this.#isStopped) await this.#track(this.#takeAndRun(held, memory, memoryBytes));
    });
    for (const unused of [...held, ...memory]) unused();
  }

  async #waitFor(granting: Promise<Slot>): Promise<Slot> {
    this.#slotWaits++;
    this.#passUnlessServed();
    const slot = await granting;
    this.#slotWaits--;
    clearTimeout(this.#passTimer);
    this.#passTimer = undefined;
    return slot;
  }

  /** If a wake finds every slot busy, or too little memory, another worker gets it. */
  #passUnlessServed(): void {
    if (!this.#isReliedOn || this.#slotWaits === 0) return;
    if (!this.#worker.slots.isFull && !this.#neededMemory) return;
    this.#passTimer ??= setTimeout(() => {
      this.#passTimer = undefined;
      void this.#pass('busy');
    }, PASS_AFTER_MS);
  }

  /** It removes from `slots` and `memory` what the take uses. */
  async #takeAndRun(slots: Slot[], memory: Slot[], memoryBytes: number): Promise<void> {
    this.#isWoken = false;
    this.#isReliedOn = false;
    const sentAtMs = performance.now();
    const offer = { slots: slots.length, memory: memoryBytes, isAlert: this.#isQuick };
    const { take, dueInMs, neededMemory, wants } = await this.#take(offer);
    this.#neededMemory = neededMemory;
    this.#follow(dueInMs, take !== undefined && !take.take.isPartition);
    // Two replies may come in together. Run in turn, the first sends its next take while the second is being run.
    if (take && this.#flushes > 1) await nextTurn();
    if (take?.take.isPartition) {
      // Such a take leaves nobody else in charge of the batches that are due.
      this.#isReliedOn = true;
      void this.#track(this.#partitionAll(take));
    } else if (take) {
      take.onClosed = memory.pop();
      take.run(slots, sentAtMs);
    } else if (wants) {
      // Redis has woken no other worker, since this one is to ask a shared limit again. Its slot may be gone by then.
      this.#isReliedOn = true;
    }
  }

  #follow(dueInMs: number | undefined, gotBatches: boolean): void {
    clearTimeout(this.#timer);
    this.#isBacklogged = dueInMs === 0 && gotBatches && this.#isQuick;
    this.#isWoken ||= dueInMs === 0;
    // A timer may fire up to a millisecond early, which would cost a take that finds nothing.
    if (dueInMs && !this.#isStopped) this.#timer = setTimeout(this.wake, Math.min(dueInMs + 1, MAX_TIMER_MS));
  }

  /**
   * Partitioning needs no slot, so a key that is behind a hot one's backlog gets its requests while that backlog runs.
   */
  async #partitionAll(first: OpenTake): Promise<void> {
    const offer = { slots: 0, memory: Memory.SMALL_BYTES, isAlert: true };
    for (
      let next: OpenTake | undefined = first;
      next;
      next = this.#isStopped ? undefined : (await this.#take(offer)).take
    ) {
      await next.partition();
    }
    this.wake();
  }

  async #take(offer: Offer): Promise<Taken> {
    const taken = await this.membership.take(offer);
    if (!taken.take || !this.#isStopped) return taken;
    await taken.take.handBack();
    return { dueInMs: 0 };
  }

  async #pass(reason: 'busy' | 'stopping'): Promise<void> {
    this.#isReliedOn = false;
    await this.membership.stepAside(reason).catch(this.#worker.events.error);
  }

  /** Keeps `stop()` waiting for work with Redis, and tries again later if Redis refuses it. */
  #track(work: Promise<void>): Promise<void> {
    const tracked = work
      .catch((error) => {
        this.#worker.events.error(error);
        this.#isWoken = false;
        this.#follow(RETRY_MS, false);
      })
      .finally(() => this.#inFlight.delete(tracked));
    this.#inFlight.add(tracked);
    return tracked;
  }
}
