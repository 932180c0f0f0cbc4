import { type Priority, priorityOf } from '../batch/priority.js';
import { type Rates, spellWindow } from '../batch/rates.js';
import type { Trigger } from '../batch/request.js';
import type { Rule } from '../store/rule.js';
import * as scripts from '../store/scripts.js';
import { type RawPoint, readHistory, readSnapshot, type Snapshot, type StuckBatch } from '../store/snapshot.js';
import type { TaskStore } from '../store/task-store.js';
import { toWindowStatus, type WindowStatus } from './limit.js';

/** A task's counts, in requests. */
export interface TaskStats {
  /** Ready, and not yet taken by a worker. */
  waiting: number;
  /** Waiting for a countdown, an eta or a retry. */
  delayed: number;
  running: number;
  dead: number;
  /** How many seconds the oldest waiting request has been ready, or null if none waits. Paused campaigns are left out. */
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
  /** The task's own rates. Several rates are joined by commas. */
  rateLimit: SpeltRates | null;
  /** In seconds. Like `keyLimit` and `sharedLimits`, it is absent unless the task sets it. */
  flushQuiet?: number;
  keyLimit?: SpeltRates;
  sharedLimits?: string[];
}

type SpeltRates = { requests?: string; batches?: string };

/** Why a task starts no batch, and until when. */
export interface Rest {
  reason: 'rateLimit' | 'throttle';
  /** The shared limit that is the cause, if one is. */
  limit: string | null;
  until: Date;
}

/** Why a key that has requests waiting starts no batch, and until when. */
export interface KeyRest {
  key: string;
  reason: 'keyLimit' | 'throttle';
  until: Date;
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
  /** The options of the worker that served the task most recently, or null if no worker has ever served the task. */
  rule: FlushRule | null;
  /** How many keys have requests waiting. */
  keys: number;
  /** How many of the waiting requests are in campaigns that are paused. */
  pausedWaiting: number;
  /** A batch is due, and waits for a rate limit. */
  rateLimited: boolean;
  resting: Rest | null;
  /** How many keys are resting, and the ten whose rests end first. */
  restingKeys: { count: number; first: KeyRest[] };
  /** How much is used of each window of the task's own `rateLimit`. */
  windows: WindowStatus[];
  /** How many campaigns are kept, and how many of those have not ended. */
  campaigns: { total: number; active: number };
  /** How many ticks of its schedules `overlap: 'skip'` has ever dropped. */
  skippedTicks: number;
  /** Seconds until the next batch is due if nothing more arrives: 0 if one is due, or null if none will be. */
  flushIn: number | null;
  /** Requests that succeeded or failed, per second, over the last minute. */
  throughput: number;
  /** The mean size of the last minute's batches, or null if there were none. */
  meanBatchSize: number | null;
  /** `meanBatchSize` as a share of `flushEvery`, from 0 to 1. */
  batchFill: number | null;
  workers: WorkerStatus[];
}

/** Reads a task's counts. */
export async function stats(store: TaskStore): Promise<TaskStats> {
  return toStats(await readSnapshot(store));
}

/** Reads a task's counts, rule, workers and recent pace. */
export async function status(store: TaskStore): Promise<TaskStatus> {
  const [snapshot, points] = await Promise.all([readSnapshot(store), history(store, 1)]);
  const { nowMs, clockOffsetMs, flushAtMs, keys, pausedWaiting, rest } = snapshot;
  const dateOf = (ms: number): Date => new Date(ms - clockOffsetMs);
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
    pausedWaiting,
    rateLimited: rest?.reason === 'rateLimit',
    resting: rest ? { reason: rest.reason, limit: rest.limit ?? null, until: dateOf(rest.untilMs) } : null,
    restingKeys: {
      count: snapshot.restingKeyCount,
      first: snapshot.restingKeys.map(([buffer, untilMs, reason]) => ({
        key: JSON.parse(buffer),
        reason,
        until: dateOf(untilMs),
      })),
    },
    windows: snapshot.windows.map((json) => toWindowStatus(json, nowMs - clockOffsetMs)),
    campaigns: { total: snapshot.campaignCount, active: snapshot.activeCampaigns },
    skippedTicks: snapshot.skippedTicks,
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
  const { flushEvery, flushBytes, flushQuietMs, keyed, exclusive, acksLate, ignoreResult } = rule;
  const { maxWaiting = null, rank, rates, keyRates, sharedLimits } = rule;
  const spell = ({ requests, batches }: Rates): SpeltRates => ({
    requests: requests?.map(spellWindow).join(', '),
    batches: batches?.map(spellWindow).join(', '),
  });
  return {
    flushEvery: Number.isFinite(flushEvery) ? flushEvery : null,
    flushInterval: rule.flushIntervalMs / 1000,
    flushBytes,
    keyed,
    exclusive,
    acksLate,
    ignoreResult,
    maxWaiting,
    rateLimit: rates ? spell(rates) : null,
    ...(rank && { priority: priorityOf(rank) }),
    ...(flushQuietMs && { flushQuiet: flushQuietMs / 1000 }),
    ...(keyRates && { keyLimit: spell(keyRates) }),
    ...(sharedLimits && { sharedLimits }),
  };
}

function toStats({ waiting, delayed, running, dead, paused, nowMs, oldestReadyAtMs }: Snapshot): TaskStats {
  const oldestWaiting = oldestReadyAtMs === undefined ? null : (nowMs - oldestReadyAtMs) / 1000;
  return { waiting, delayed, running, dead, oldestWaiting, paused };
}

/** What waits under one key of `groupBy`. It leaves out the requests of paused campaigns. */
export interface KeyBacklog {
  key: string;
  waiting: number;
  /** How many seconds ago its oldest request became ready. */
  oldestWaiting: number;
  /** The highest priority among its requests. */
  priority: Priority;
  /** When its rest for a `keyLimit` or a throttle ends, or null if it has none. */
  restingUntil: Date | null;
}

/** A task's waiting requests, broken down by priority and by key. */
export interface Backlog {
  /** How many requests are waiting at each priority. */
  priorities: Record<Priority, number>;
  /** The ten keys with the most waiting requests. */
  largestKeys: KeyBacklog[];
  /** The ten keys that have waited longest. */
  oldestKeys: KeyBacklog[];
}

const LEADING_KEYS = 10;

/** Reads what is waiting, by priority and by key. */
export async function backlog(store: TaskStore): Promise<Backlog> {
  const { nowMs, clockOffsetMs, byRank, keys, isBehind } = await store.run(scripts.backlog, { keyCount: LEADING_KEYS });
  if (isBehind) return backlog(store);
  const [high = 0, normal = 0, low = 0] = byRank;
  const byAge = keys
    .map(([buffer, waiting, ageMs, rank, restsUntilMs]) => ({
      key: JSON.parse(buffer),
      waiting,
      oldestWaiting: (nowMs - ageMs) / 1000,
      priority: priorityOf(rank),
      restingUntil: restsUntilMs > nowMs ? new Date(restsUntilMs - clockOffsetMs) : null,
    }))
    .sort((a, b) => b.oldestWaiting - a.oldestWaiting);
  return {
    priorities: { high, normal, low },
    largestKeys: byAge.toSorted((a, b) => b.waiting - a.waiting).slice(0, LEADING_KEYS),
    oldestKeys: byAge.slice(0, LEADING_KEYS),
  };
}

/** Finds the id of the worker that is running a request. */
export async function workerOf(store: TaskStore, id: string): Promise<string | null> {
  let step = await store.run(scripts.workerOf, { id });
  while (step.before) step = await store.run(scripts.workerOf, { id, before: step.before });
  return step.worker ?? null;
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
  /** How many of those batches each trigger flushed. */
  triggers: Record<Trigger, number>;
  /** The largest backlog in that time, or null if none was recorded, as for an idle task or one with no worker. */
  waiting: number | null;
}

/** Reads the points of the last `minutes`, oldest first. The last is still being counted. */
export async function history(store: TaskStore, minutes: number): Promise<HistoryPoint[]> {
  return (await readHistory(store, minutes)).map(toPoint);
}

function toPoint({ startMs, counts }: RawPoint): HistoryPoint {
  const { succeeded = 0, failed = 0, retried = 0, revoked = 0, batched = 0, waiting = null } = counts;
  const { count = 0, interval = 0, bytes = 0, quiet = 0, manual = 0 } = counts;
  const batches = count + interval + bytes + quiet + manual;
  const triggers = { count, interval, bytes, quiet, manual };
  return { at: new Date(startMs), succeeded, failed, retried, revoked, batches, batched, triggers, waiting };
}
