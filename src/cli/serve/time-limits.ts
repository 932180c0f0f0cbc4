import { AsyncLocalStorage, createHook } from 'node:async_hooks';
import { Worker as Thread } from 'node:worker_threads';
import type { BatchEvent, DefinedTask, Worker } from '../../index.js';
import { span } from '../text.js';
import { CHECK_MS, killProcess, SHARED, type WatchdogData } from './watchdog.js';

/** A batch whose handler has not returned. */
interface Running {
  /** The index of its task. */
  task: number;
  /** In seconds of `process.uptime()`. */
  stuckAt: number;
  checksOverdue: number;
}

const NOTHING: Running = { task: 0, stuckAt: Infinity, checksOverdue: 0 };
// A batch may be overdue only because another blocked the event loop, so it gets a few more checks in which to end.
const GRACE_CHECKS = 4;

/**
 * Kills a child process whose handler runs far past its time limit. If the event loop is free, the other batches finish
 * first. If it is blocked, the watchdog thread kills the process.
 */
export class TimeLimitEnforcer {
  readonly #shared = new Float64Array(new SharedArrayBuffer(Object.keys(SHARED).length * 8));
  readonly #watchdog: Thread;
  readonly #running = new Map<string, Running>();
  readonly #context = new AsyncLocalStorage<string>();
  #mostOverdue = NOTHING;
  #checksWithOnlyStuck = 0;

  constructor(supervisorPid: number) {
    this.#setCurrent(NOTHING);
    const workerData: WatchdogData = { supervisorPid, shared: this.#shared };
    this.#watchdog = new Thread(new URL('./watchdog.js', import.meta.url), { workerData, execArgv: [] });
  }

  /** Holds a worker's batches to their tasks' time limits. */
  follow(worker: Worker, tasks: DefinedTask[]): void {
    if (tasks.every((task) => task.timeLimit === undefined)) return;
    const reasons = tasks.map(
      ({ name, timeLimit = 0 }) => `task "${name}" was stuck well past its timeLimit of ${span(timeLimit)}`,
    );
    this.#watchdog.postMessage(reasons);

    const indexes = new Map(tasks.map(({ name }, index) => [name, index]));
    const keyOf = (batch: BatchEvent): string => `${batch.task}\n${batch.id}`;
    worker.on('batchStart', (batch) => {
      const task = indexes.get(batch.task) as number;
      const running = { task, stuckAt: process.uptime() + allowance(tasks[task]?.timeLimit), checksOverdue: 0 };
      this.#running.set(keyOf(batch), running);
      // The handler is called next, so every callback that it schedules inherits this batch's key.
      this.#context.enterWith(keyOf(batch));
      this.#setCurrent(running);
    });
    // Isolated requests run one at a time, each with a whole time limit. Any acksLate batch may be waiting for its turn
    // behind this one, so all their deadlines move.
    worker.on('batchIsolate', (batch) => {
      const stuckAt = process.uptime() + allowance(tasks[indexes.get(batch.task) as number]?.timeLimit);
      for (const running of this.#running.values()) {
        if (tasks[running.task]?.rule.acksLate) running.stuckAt = Math.max(running.stuckAt, stuckAt);
      }
      this.#context.enterWith(keyOf(batch));
    });
    const onEnd = (batch: BatchEvent): unknown => this.#running.delete(keyOf(batch));
    worker.on('batchSuccess', onEnd).on('batchFailure', onEnd);

    // Before each callback, tell the watchdog whose code is about to run. A handler with no time limit may block for an
    // hour, and must not be killed because another batch's limit passed meanwhile.
    const before = (): void => this.#setCurrent(this.#running.get(this.#context.getStore() ?? '') ?? this.#mostOverdue);
    createHook({ before }).enable();
    setInterval(() => this.#check(worker, reasons), CHECK_MS);
  }

  /** Tells the watchdog which batch to hold responsible if the event loop blocks now. */
  #setCurrent({ task, stuckAt }: Running): void {
    this.#shared[SHARED.stuckAt] = stuckAt;
    this.#shared[SHARED.task] = task;
  }

  #check(worker: Worker, reasons: string[]): void {
    const now = process.uptime();
    const all = [...this.#running.values()];
    this.#shared[SHARED.heartbeat] = now;
    this.#mostOverdue = all.reduce((first, other) => (other.stuckAt < first.stuckAt ? other : first), NOTHING);
    for (const running of all) running.checksOverdue = now > running.stuckAt ? running.checksOverdue + 1 : 0;
    const stuck = all.filter((running) => running.checksOverdue > GRACE_CHECKS);
    if (!stuck[0]) return;

    const reason = String(reasons[stuck[0].task]);
    const die = (): void => killProcess(reason);
    void worker.stop().then(die);
    // Once only stuck batches are left, and the last outcomes have had time to reach Redis, waiting gains nothing.
    this.#checksWithOnlyStuck = stuck.length === all.length ? this.#checksWithOnlyStuck + 1 : 0;
    if (this.#checksWithOnlyStuck > GRACE_CHECKS) die();
  }
}

/** The seconds after which a handler is stuck: its limit, and as much again, from 5 to 60. */
function allowance(timeLimit = Infinity): number {
  return timeLimit + Math.min(60, Math.max(5, timeLimit));
}
