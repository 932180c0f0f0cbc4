import { outsideCaller } from '../../batch/async-context.js';
import { deferred } from '../../batch/deferred.js';
import { aboutTask, OptionError } from '../../batch/errors.js';
import { slotLender } from '../wait.js';

/** What one `app.drain()` did. */
export interface Drained {
  /** How many batches it ran. */
  batches: number;
  /** How many requests ended in each way meanwhile. */
  succeeded: number;
  failed: number;
  revoked: number;
}

/** A batch that has left its buffer. */
export interface TakenBatch {
  readonly taskName: string;
  /** The greatest `depth` among its requests. */
  readonly depth: number;
  /** Runs the handler, and applies the outcomes. */
  run(): Promise<void>;
}

/** What a drain needs from each task. */
export interface Drainable {
  /** Gives a batch that is due now, if there is one. */
  take(): Promise<TakenBatch | undefined>;
  /** When `take()` may next give a batch, on the recording's clock. */
  nextDueAtMs(): number;
}

// A handler that always calls its own task again, as one that polls, would keep a drain going for ever.
const MAX_DEPTH = 10_000;

const nothingDrained = (): Drained => ({ batches: 0, succeeded: 0, failed: 0, revoked: 0 });

/**
 * Runs the recorded calls of an app, one batch at a time. It has a clock of its own, which stands still until nothing
 * is due, and then jumps to the next flush, countdown or retry. So a drain never waits, and always makes the same batches.
 */
export class Recording {
  nowMs = 0;
  /** The `depth` of a request that is sent now: one more than that of the running batch. */
  depth = 0;
  /** The counts of the drain that is under way. */
  counts = nothingDrained();
  /** In the order of their turns. */
  readonly #tasks = new Set<Drainable>();
  readonly #running = new Set<RunningHandler>();
  #realNowMs: number | undefined;
  #draining: Promise<Drained> | undefined;
  #change = deferred();

  add(task: Drainable): void {
    this.#tasks.add(task);
  }

  /**
   * Converts a real time to this clock. A time that has passed becomes `-Infinity`. The real clock is read only once for
   * each drain, so that two calls with the same `eta` fall due together.
   */
  toClock(realMs: number): number {
    if (realMs <= Date.now()) return -Infinity;
    this.#realNowMs ??= Date.now();
    return this.nowMs + realMs - this.#realNowMs;
  }

  /** Makes a drain look again, if all its handlers are waiting. */
  readonly wake = (): void => {
    this.#change.resolve();
  };

  /** Calls that overlap share one drain. */
  async drain(): Promise<Drained> {
    if (this.#running.has(slotLender.getStore() as RunningHandler)) {
      throw new OptionError('app.drain() was called from a handler, and would wait for itself.');
    }
    this.#draining ??= this.#runAll().finally(() => {
      this.#draining = undefined;
      this.#realNowMs = undefined;
      this.depth = 0;
    });
    return this.#draining;
  }

  async #runAll(): Promise<Drained> {
    this.counts = nothingDrained();
    for (;;) {
      this.#change = deferred();
      const isBusy = [...this.#running].some(({ waits }) => waits === 0);
      const batch = isBusy ? undefined : await this.#next();
      if (batch) this.#start(batch);
      else if (this.#running.size > 0) await this.#change.promise;
      else if (this.#nextDueAtMs() === Infinity) return { ...this.counts };
      if (batch && batch.depth >= MAX_DEPTH) {
        throw new OptionError(
          `app.drain() gave up at ${aboutTask(batch.taskName)}: ${MAX_DEPTH} batches in a row each sent a request ` +
            'for the next. Give that chain an end, or try its handler with runBatch().',
        );
      }
    }
  }

  async #next(): Promise<TakenBatch | undefined> {
    for (;;) {
      for (const task of this.#tasks) {
        const batch = await task.take();
        if (!batch) continue;
        this.#tasks.delete(task);
        this.#tasks.add(task);
        return batch;
      }
      const dueAtMs = this.#nextDueAtMs();
      if (dueAtMs === Infinity) return undefined;
      this.nowMs = Math.max(this.nowMs, dueAtMs);
    }
  }

  #nextDueAtMs(): number {
    return Math.min(...[...this.#tasks].map((task) => task.nextDueAtMs()));
  }

  #start(batch: TakenBatch): void {
    const handler = new RunningHandler(this.wake);
    this.#running.add(handler);
    this.depth = batch.depth + 1;
    void outsideCaller(() => slotLender.run(handler, batch.run)).finally(() => {
      this.#running.delete(handler);
      this.wake();
    });
  }
}

/** As on a worker, a handler that waits for a result lets other batches run meanwhile. */
class RunningHandler {
  waits = 0;

  constructor(private readonly onWait: () => void) {}

  lend(): () => void {
    this.waits++;
    this.onWait();
    return () => this.waits--;
  }
}
