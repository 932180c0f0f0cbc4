import type { Values } from './contract.js';
import { POINT_MS } from './format.js';
import { parseRule, type Rule } from './rule.js';
import { history, inspect } from './scripts.js';
import type { RunOptions, TaskStore } from './task-store.js';

/** What a worker says of itself. */
export interface WorkerInfo {
  id: string;
  hostname: string;
  pid: number;
  concurrency: number;
  startedAtMs: number;
}

/** A batch that is running on a worker whose slots have all been held for a lease or longer. */
export interface StuckBatch {
  task: string;
  id: string;
  size: number;
  /** How long it has been running. */
  seconds: number;
}

/** A task as Redis sees it now. Times are on the task's clock. */
export interface Snapshot extends Omit<Values<typeof inspect.reply>, 'rule' | 'workers' | 'isBehind'> {
  rule: Rule | undefined;
  workers: (WorkerInfo & { stuck: StuckBatch[] })[];
}

/** What was counted in one stretch of `POINT_MS`. A name that was not counted is absent. */
export interface RawPoint {
  startMs: number;
  counts: Record<string, number>;
}

const POINTS_PER_MINUTE = 60_000 / POINT_MS;

/** Reads a task's counts, rule and workers. */
export async function readSnapshot(store: TaskStore, options?: RunOptions): Promise<Snapshot> {
  const { rule, workers, isBehind, ...counts } = await store.run(inspect, {}, options);
  if (isBehind) return readSnapshot(store, options);
  return {
    ...counts,
    rule: parseRule(rule),
    workers: workers.map(([info, stuck]) => ({ ...JSON.parse(info), stuck: JSON.parse(stuck ?? '[]') })),
  };
}

/** Reads every point of the last `minutes`, oldest first, and then the one that is still being counted. */
export async function readHistory(store: TaskStore, minutes: number): Promise<RawPoint[]> {
  const { nowMs, minutes: hashes } = await store.run(history, { minutes });
  const firstMs = (Math.floor(nowMs / 60_000) - minutes) * 60_000;
  const points = hashes.flatMap((fields, minute) => {
    const counts = Array.from({ length: POINTS_PER_MINUTE }, (): Record<string, number> => ({}));
    for (let i = 0; i < fields.length; i += 2) {
      const [point, name = ''] = String(fields[i]).split(':');
      Object.assign(counts[Number(point)] ?? {}, { [name]: Number(fields[i + 1]) });
    }
    return counts.map((counts, point) => ({ startMs: firstMs + minute * 60_000 + point * POINT_MS, counts }));
  });
  const current = points.findLastIndex(({ startMs }) => startMs <= nowMs);
  return points.slice(current - minutes * POINTS_PER_MINUTE, current + 1);
}
