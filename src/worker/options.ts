import { checkOptions, is, suggest, wholeNumber } from '../batch/check.js';
import type { Definition } from '../batch/definition.js';
import { OptionError } from '../batch/errors.js';
import { duration, MAX_TIMER_MS, type Seconds } from '../batch/time.js';

/** The options of `app.worker()`. */
export interface WorkerOptions {
  /** The tasks to serve, or their names. Default: every task that has a handler. */
  tasks?: readonly (string | { readonly name: string })[];
  /** How many batches run at once, over all tasks. Default: 8. */
  concurrency?: number;
  /**
   * How long a worker may be out of contact with Redis before other workers treat it as dead and recover its batches.
   * With a short lease, a brief pause can be mistaken for a death. Default: 15.
   */
  lease?: Seconds;
  /** How long `stop()` waits for running batches. Keep it below your platform's grace period. Default: 25. */
  shutdownTimeout?: Seconds;
}

/** A worker's options once checked. */
export interface WorkerSettings {
  readonly taskNames: readonly string[] | undefined;
  readonly concurrency: number;
  readonly leaseMs: number;
  readonly shutdownTimeoutMs: number;
}

const nameOf = (task: string | { name: string }): string => (typeof task === 'string' ? task : task?.name);

const CHECKS = {
  tasks: is<(string | { name: string })[]>(
    'a list of one or more tasks, or of their names',
    (value) => Array.isArray(value) && value.length > 0 && value.every((task) => typeof nameOf(task) === 'string'),
  ),
  concurrency: wholeNumber(1),
  lease: duration(200, MAX_TIMER_MS),
  shutdownTimeout: duration(0, MAX_TIMER_MS),
};

/** Checks a worker's options. */
export function workerSettings(options: WorkerOptions): WorkerSettings {
  const { tasks, concurrency = 8, lease = 15_000, shutdownTimeout = 25_000 } = checkOptions('worker', options, CHECKS);
  return { taskNames: tasks?.map(nameOf), concurrency, leaseMs: lease, shutdownTimeoutMs: shutdownTimeout };
}

/** Picks the tasks that a worker is to serve. */
export function selectTasks(
  defined: ReadonlyMap<string, Definition>,
  names: readonly string[] | undefined,
): Definition[] {
  const tasks = [...new Set(names ?? defined.keys())].flatMap((name) => {
    const task = defined.get(name);
    if (task?.handler) return task;
    if (task && !names) return [];
    if (task)
      throw new OptionError(`worker: ${task.where} is declared with no handler. Call handle() in the worker's module.`);
    const hint = suggest(name, [...defined.keys()]) ?? `The tasks are: ${[...defined.keys()].join(', ') || 'none'}.`;
    throw new OptionError(`worker: no task is named ${JSON.stringify(name)}. ${hint}`);
  });
  if (tasks.length === 0)
    throw new OptionError('worker: the app has no task with a handler, so there is nothing to run.');
  return tasks;
}
