import type { Limit } from '../batch/definition.js';
import { type Priority, priorityOf } from '../batch/priority.js';
import type { Trigger } from '../batch/request.js';
import type { Rule } from '../store/rule.js';
import { type RawPoint, readHistory, readSnapshot, type Snapshot, type StuckBatch } from '../store/snapshot.js';
import type { TaskStore } from '../store/task-store.js';

/** A task's counts, in requests. */
export interface TaskStats {
  /** Ready, and not yet taken by a worker. */
  waiting: number;
  /** Waiting for a countdown, an eta or a retry. */
  delayed: number;
  running: number;
  dead: number;
  /** How many seconds the oldest waiting request has been ready, or null if none waits. */
  oldestWaiting: number | null;
  paused: boolean;
}

/** How a task is flushed and limited. */
export interface FlushRule {
  /** Null for no limit. */
  flushEvery: number | null;
  /** In seconds. */
  flushInterval: number;
  flushBytes: number;
  /** It has a `groupBy`. */
  keyed: boolean;
  exclusive: boolean;
  acksLate: boolean;
  ignoreResult: boolean;
  maxWaiting: number | null;
  /** It is absent unless the task sets it. */
  priority?: Priority;
  rateLimit: { requests?: string; batches?: string } | null;
}

/** A live worker. */
export interface WorkerStatus {
  id: string;
  hostname: string;
  pid: number;
  concurrency: number;
  startedAt: Date;
  /** Its running batches, if they have held all its slots for a lease or longer. */
  stuck: StuckBatch[];
}

/** All that Redis knows of a task. */
export interface TaskStatus extends TaskStats {
  name: string;
  /** As its latest worker gave it, or null if no worker has ever served the task. */
  rule: FlushRule | null;
  /** How many keys have requests waiting. */
  keys: number;
  /** A batch is due, and waits for the rate limit. */
  rateLimited: boolean;
  /** Seconds until the next batch is due if nothing more arrives: 0 if one is due, or null if none will be. */
  flushIn: number | null;
  /** Requests that succeeded or failed, per second, over the last minute. */
  throughput: number;
  /** The mean size of the last minute's batches, or null if there were none. */
  meanBatchSize: number | null;
  /** The same as a share of `flushEvery`, from 0 to 1. */
  batchFill: number | null;
  workers: WorkerStatus[];
}

const UNITS: Record<number, string> = { 1000: 's', 60000: 'm', 3600000: 'h' };

/** Reads a task's counts. */
export async function stats(store: TaskStore): Promise<TaskStats> {
  return toStats(await readSnapshot(store));
}

/** Reads a task's counts, rule, workers and recent pace. */
export async function status(store: TaskStore): Promise<TaskStatus> {
  const [snapshot, points] = await Promise.all([readSnapshot(store), history(store, 1)]);
  const { nowMs, clockOffsetMs, flushAtMs, keys, rateLimited } = snapshot;
  const rule = snapshot.rule ? toFlushRule(snapshot.rule) : null;
  const sum = (count: (point: HistoryPoint) => number): number =>
    points.reduce((total, point) => total + count(point), 0);
  const batches = sum((point) => point.batches);
  const meanBatchSize = batches > 0 ? sum((point) => point.batched) / batches : null;
  return {
    name: store.name,
    ...toStats(snapshot),
    rule,
    keys,
    rateLimited,
    flushIn: flushAtMs === undefined ? null : Math.max(0, flushAtMs - nowMs) / 1000,
    throughput:
      sum((point) => point.succeeded + point.failed) / ((nowMs - clockOffsetMs - Number(points[0]?.at)) / 1000),
    meanBatchSize,
    batchFill: meanBatchSize !== null && rule?.flushEvery ? Math.min(1, meanBatchSize / rule.flushEvery) : null,
    workers: snapshot.workers.map(({ startedAtMs, ...worker }) => ({ ...worker, startedAt: new Date(startedAtMs) })),
  };
}

/** A stored rule, in public terms. */
export function toFlushRule(rule: Rule): FlushRule {
  const { flushEvery, flushIntervalMs, requestLimit, batchLimit, maxWaiting = null, rank, ...rest } = rule;
  const spell = (limit: Limit | undefined): string | undefined => limit && `${limit.count}/${UNITS[limit.windowMs]}`;
  return {
    flushEvery: Number.isFinite(flushEvery) ? flushEvery : null,
    flushInterval: flushIntervalMs / 1000,
    ...rest,
    maxWaiting,
    ...(rank && { priority: priorityOf(rank) }),
    rateLimit: requestLimit || batchLimit ? { requests: spell(requestLimit), batches: spell(batchLimit) } : null,
  };
}

function toStats({ waiting, delayed, running, dead, paused, nowMs, oldestReadyAtMs }: Snapshot): TaskStats {
  const oldestWaiting = oldestReadyAtMs === undefined ? null : (nowMs - oldestReadyAtMs) / 1000;
  return { waiting, delayed, running, dead, oldestWaiting, paused };
}

/** What a task did in ten seconds. */
export interface HistoryPoint {
  /** When the ten seconds began. */
  at: Date;
  succeeded: number;
  failed: number;
  retried: number;
  revoked: number;
  /** How many batches ended. */
  batches: number;
  /** How many requests those batches held. */
  batched: number;
  /** The same batches, by what flushed them. */
  triggers: Record<Trigger, number>;
  /** The backlog when a worker last looked, or null if none did. Workers do not record an empty, idle task. */
  waiting: number | null;
}

/** Reads the points of the last `minutes`, oldest first. The last is still being counted. */
export async function history(store: TaskStore, minutes: number): Promise<HistoryPoint[]> {
  return (await readHistory(store, minutes)).map(toPoint);
}

function toPoint({ startMs, counts }: RawPoint): HistoryPoint {
  const { succeeded = 0, failed = 0, retried = 0, revoked = 0, batched = 0, waiting = null } = counts;
  const { count = 0, interval = 0, bytes = 0, manual = 0 } = counts;
  const batches = count + interval + bytes + manual;
  const triggers = { count, interval, bytes, manual };
  return { at: new Date(startMs), succeeded, failed, retried, revoked, batches, batched, triggers, waiting };
}
