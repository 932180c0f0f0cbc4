import PQueue from 'p-queue';

const PROBE_MS = 25;
// Two thresholds, so that a worker near either does not flip back and forth.
const QUICK_MS = 5;
const STALL_MS = 50;

/**
 * Watches whether handlers give the event loop back quickly. Only then may a worker take batches ahead. Otherwise they
 * would sit behind a busy handler while other workers idle, and be lost with the process without ever having started.
 */
export class LoopWatch {
  /** Tasks whose handlers gave the loop back quickly when they last started. */
  readonly #quickTasks = new Set<string>();
  /** Tasks whose handlers have started in this turn of the loop. */
  readonly #starting = new Set<string>();
  /** When a handler last started, on the `performance` clock. */
  lastStartAtMs = 0;
  #isSlow = false;
  #slowUntilMs = 0;
  #running = 0;
  #prober: NodeJS.Timeout | undefined;
  readonly #turns = new PQueue({ concurrency: 1 });

  /** Whether neither this task's handler nor any other has been holding the loop. */
  isQuick(task: string): boolean {
    return !this.#isSlow && this.#quickTasks.has(task);
  }

  /** Runs a take and the start of its batches: at once, or one task at a time while handlers are slow. */
  inTurn(work: () => Promise<void>): Promise<void> {
    return this.#isSlow ? this.#turns.add(work) : work();
  }

  /** Call it just before a handler starts. */
  noteStart(task: string): void {
    this.#running++;
    this.#prober ??= this.#startProbing();
    if (this.#starting.size === 0) {
      this.lastStartAtMs = performance.now();
      setImmediate(() => this.#judgeTurn());
    }
    this.#starting.add(task);
  }

  noteEnd(): void {
    this.#running--;
  }

  #judgeTurn(): void {
    const nowMs = performance.now();
    const tookMs = nowMs - this.lastStartAtMs;
    if (tookMs > STALL_MS) {
      this.#noteStall(tookMs);
      for (const task of this.#starting) this.#quickTasks.delete(task);
    } else if (tookMs < QUICK_MS && nowMs > this.#slowUntilMs) {
      this.#isSlow = false;
      for (const task of this.#starting) this.#quickTasks.add(task);
    }
    this.#starting.clear();
  }

  // A handler may also block later, after it has waited for something.
  #startProbing(): NodeJS.Timeout {
    let lastMs = performance.now();
    return setInterval(() => {
      const lateMs = performance.now() - lastMs - PROBE_MS;
      lastMs = performance.now();
      if (lateMs > STALL_MS) this.#noteStall(lateMs);
      if (this.#running > 0) return;
      clearInterval(this.#prober);
      this.#prober = undefined;
    }, PROBE_MS).unref();
  }

  #noteStall(stallMs: number): void {
    this.#isSlow = true;
    this.#slowUntilMs = performance.now() + 2 * stallMs;
  }
}
