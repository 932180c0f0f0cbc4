import PQueue from 'p-queue';
import { aboutTask, OptionError } from '../batch/errors.js';

/** The right to run one batch, or to use some memory. Call it once to give that back. */
export type Slot = () => void;

// Each loan may start another handler that waits, so a backlog of them would all end up in memory.
const MOST_EXTRA_LOANS = 1_000;

/** A worker's slots. Tasks wait for them in one line, so a backlog in one cannot starve another. */
export class Slots {
  #free: number;
  readonly #line: { task: string; grant: (slot: Slot) => void }[] = [];
  /** For each task, the slots that are lent to it, less those that it is using. */
  readonly #loans = new Map<string, number>();
  #loanCount = 0;

  constructor(
    readonly concurrency: number,
    private readonly memory: Memory,
  ) {
    this.#free = concurrency;
  }

  get isFull(): boolean {
    return this.#free === 0;
  }

  /** Waits in line for a slot. */
  acquire(task: string): Promise<Slot> {
    return new Promise((grant) => {
      const [slot] = this.spare(1);
      if (slot) grant(slot);
      else if ((this.#loans.get(task) ?? 0) > 0) grant(this.#borrow(task));
      else this.#line.push({ task, grant });
    });
  }

  /** Takes up to `most` slots that nobody is waiting for. */
  spare(most: number): Slot[] {
    const count = Math.min(most, this.#free);
    this.#free -= count;
    return new Array<Slot>(count).fill(this.#giveBack);
  }

  /** Lets a task use one more slot, in the place of a handler that waits for it. It gives the way to end the loan. */
  lend(task: string): () => void {
    if (this.#loanCount >= this.concurrency + MOST_EXTRA_LOANS) {
      throw new OptionError(
        `${aboutTask(task)}: ${this.#loanCount} handlers on this worker are waiting for results, and each has had to ` +
          'start another. Do not wait in a handler: have the last step send the next.',
      );
    }
    this.#loanCount++;
    this.#addLoan(task, 1);
    const endExemption = this.memory.exempt(task);
    return () => {
      endExemption();
      this.#loanCount--;
      this.#addLoan(task, -1);
    };
  }

  #borrow(task: string): Slot {
    this.#addLoan(task, -1);
    return () => this.#addLoan(task, 1);
  }

  #addLoan(task: string, change: number): void {
    const free = (this.#loans.get(task) ?? 0) + change;
    if (free === 0) this.#loans.delete(task);
    else this.#loans.set(task, free);
    const place = free > 0 ? this.#line.findIndex((waiter) => waiter.task === task) : -1;
    if (place >= 0) this.#line.splice(place, 1)[0]?.grant(this.#borrow(task));
  }

  readonly #giveBack: Slot = () => {
    const next = this.#line.shift();
    if (next) next.grant(this.#giveBack);
    else this.#free++;
  };
}

/** Keeps the large takes of all a worker's slots within a quarter of its heap. One is always allowed. */
export class Memory {
  /** What any take may need without asking. */
  static readonly SMALL_BYTES = 8_000_000;

  #limitBytes = 0;
  #usedBytes = 0;
  #waiting: { task: string; bytes: number; sinceMs: number; grant: (slot: Slot) => void }[] = [];
  /** The tasks that handlers are waiting for, once for each. */
  readonly #exempt: string[] = [];

  /** How long the first in line has waited. */
  get waitedMs(): number {
    return performance.now() - (this.#waiting[0]?.sinceMs ?? Infinity);
  }

  /** Waits in line until this much is free. */
  async reserve(task: string, bytes: number): Promise<Slot> {
    // Most workers never get here, and the module takes memory of its own.
    this.#limitBytes ||= (await import('node:v8')).getHeapStatistics().heap_size_limit / 4;
    return new Promise((grant) => {
      this.#waiting.push({ task, bytes, sinceMs: performance.now(), grant });
      this.#serve();
    });
  }

  /**
   * Lets a task pass the line, since a handler that holds memory may be waiting for it. It gives the way to end that.
   */
  exempt(task: string): () => void {
    this.#exempt.push(task);
    this.#serve();
    return () => this.#exempt.splice(this.#exempt.lastIndexOf(task), 1);
  }

  #serve(): void {
    let isFirst = true;
    this.#waiting = this.#waiting.filter(({ task, bytes, grant }) => {
      isFirst &&= this.#usedBytes === 0 || this.#usedBytes + bytes <= this.#limitBytes;
      if (!isFirst && !this.#exempt.includes(task)) return true;
      this.#usedBytes += bytes;
      grant(() => {
        this.#usedBytes -= bytes;
        this.#serve();
      });
      return false;
    });
  }
}

/** Runs requests that may have killed other workers, so that a death points at one of them. */
export class Suspects {
  /** One at a time for each task. A task does not wait for another's. */
  readonly #queues = new Map<string, PQueue>();
  /** Of those that are running, the one that started last would get the blame. */
  readonly #running: ((isBlamed: boolean) => Promise<unknown>)[] = [];

  /** @param blame Stores whether this request is to be blamed if the process dies. */
  run(task: string, blame: (isBlamed: boolean) => Promise<unknown>, work: () => Promise<void>): Promise<void> {
    const queue = this.#queues.get(task) ?? new PQueue({ concurrency: 1 });
    this.#queues.set(task, queue);
    return queue.add(async () => {
      const earlier = this.#running.at(-1);
      this.#running.push(blame);
      await Promise.all([earlier?.(false), blame(true)]);
      await work();
      this.#running.splice(this.#running.indexOf(blame), 1);
      await Promise.all([blame(false), this.#running.at(-1)?.(true)]);
    });
  }
}
