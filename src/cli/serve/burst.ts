// `sheaf worker --burst`: flushes the tasks for as long as they have requests that can run, and says when none is left.
import { setTimeout as sleep } from 'node:timers/promises';
import type { TaskClient, TaskStatus } from '../../index.js';
import { counted, digits } from '../text.js';
import type { WorkerOrSupervisor } from './lifecycle.js';

const LOOK_MS = 150;
// While handlers run, they may send more. A short batch waits this long for those, and then it is flushed anyway,
// because a running handler may be waiting for its result.
const FILL_MS = 1_000;
// A rest that ends this soon is part of a rate, such as 100/m. A longer one, such as a daily quota's, ends the burst.
const LONGEST_REST_MS = 60_000;

/** The requests of one task that a burst leaves in Redis. */
export interface Left {
  task: string;
  waiting: number;
  delayed: number;
  /** Why those that are waiting cannot run. */
  heldBy: 'pause' | 'campaignPause' | 'rateLimit' | 'keyLimit' | 'throttle' | undefined;
}

const HOLDS: Record<NonNullable<Left['heldBy']>, string> = {
  pause: 'paused',
  campaignPause: 'in paused campaigns',
  rateLimit: 'rate-limited',
  keyLimit: 'rate-limited',
  throttle: 'throttled',
};

/**
 * Resolves once the workers hold no requests, and nothing that is ready can run. It rejects if Redis is away for the
 * app's `sendTimeout`.
 */
export async function drain(
  tasks: () => TaskClient[],
  workers: WorkerOrSupervisor,
  signal: AbortSignal,
): Promise<Left[]> {
  // The tasks are not read at one instant, so a request may pass from one to another unseen. A second look finds it.
  let wasDone = false;
  for (let lookedAtMs = -Infinity; ; await sleep(LOOK_MS, undefined, { signal })) {
    const wasBusy = workers.isBusy;
    wasDone &&= !wasBusy;
    if (wasBusy && performance.now() - lookedAtMs < FILL_MS) continue;
    lookedAtMs = performance.now();
    const statuses = await Promise.all(tasks().map((task) => lookAndFlush(task, wasBusy)));
    const isDone = !wasBusy && !workers.isBusy && !statuses.some((status) => hasWork(status, workers));
    if (isDone && wasDone) return leftOf(statuses);
    wasDone = isDone;
  }
}

async function lookAndFlush(task: TaskClient, isBusy: boolean): Promise<TaskStatus> {
  const status = await task.status();
  const mayStillFill = isBusy && (status.oldestWaiting ?? 0) * 1000 < FILL_MS;
  if (canRun(status) && !mayStillFill) await task.flush();
  return status;
}

function hasWork(status: TaskStatus, workers: WorkerOrSupervisor): boolean {
  // With no other worker alive, a batch that still counts as running is a lost worker's. Recovering it takes half a
  // lease of heartbeats, so a series of short bursts would never get to it.
  const isAlone = status.workers.every(({ id }) => ('ids' in workers ? workers.ids.has(id) : id === workers.id));
  return canRun(status) || (status.running > 0 && isAlone);
}

function canRun(status: TaskStatus): boolean {
  return status.waiting > 0 && !holdOn(status);
}

/** What keeps all of a task's waiting requests from running soon, if anything does. */
function holdOn({ paused, waiting, pausedWaiting, resting, keys, restingKeys }: TaskStatus): Left['heldBy'] {
  const isLong = ({ until }: { until: Date }): boolean => until.getTime() - Date.now() > LONGEST_REST_MS;
  const [firstKey] = restingKeys.first;
  if (waiting === 0) return undefined;
  if (paused) return 'pause';
  if (pausedWaiting >= waiting) return 'campaignPause';
  if (resting && isLong(resting)) return resting.reason;
  return firstKey && restingKeys.count >= keys && isLong(firstKey) ? firstKey.reason : undefined;
}

function leftOf(statuses: TaskStatus[]): Left[] {
  return statuses
    .filter(({ waiting, delayed }) => waiting + delayed > 0)
    .map((status) => ({ task: status.name, waiting: status.waiting, delayed: status.delayed, heldBy: holdOn(status) }))
    .sort((a, b) => a.task.localeCompare(b.task));
}

/** What a burst leaves of one task, in words. */
export function describeLeft({ task, waiting, delayed, heldBy }: Left): string {
  const parts = [heldBy && `${digits(waiting)} ${HOLDS[heldBy]}`, delayed > 0 && `${digits(delayed)} delayed`];
  return `${task} keeps ${counted(waiting + delayed, 'request')} (${parts.filter(Boolean).join(', ')})`;
}
