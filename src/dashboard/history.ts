import type { HistoryPoint, TaskClient } from '../index.js';
import type { HistoryView } from './wire.js';

const POINT_SECONDS = 10;

/** Reads a task's last `minutes`, in steps that suit a small chart. */
export async function readHistory(task: TaskClient, minutes: number): Promise<HistoryView> {
  const points = await task.history(minutes);
  // The last point is still being counted, and would draw a fall that is not there.
  const steps = inSteps(points.slice(0, -1), stepSeconds(minutes) * 1000);
  const rate = (outcome: 'succeeded' | 'failed'): number[] =>
    steps.map((step) => sum(step, (point) => point[outcome]) / (step.length * POINT_SECONDS));
  const flushedBy = (trigger: keyof HistoryView['triggers']): number => sum(points, (point) => point.triggers[trigger]);
  return {
    atMs: steps.map((step) => Number(step.at(-1)?.at) + POINT_SECONDS * 1000),
    succeeded: rate('succeeded'),
    failed: rate('failed'),
    waiting: steps.map(peakBacklog),
    batchSize: steps.map(meanBatchSize),
    triggers: {
      count: flushedBy('count'),
      interval: flushedBy('interval'),
      bytes: flushedBy('bytes'),
      quiet: flushedBy('quiet'),
      manual: flushedBy('manual'),
    },
  };
}

function stepSeconds(minutes: number): number {
  if (minutes > 15) return 60;
  return minutes > 5 ? 30 : POINT_SECONDS;
}

// Steps start at whole multiples of their length, so past steps do not change from one refresh to the next.
function inSteps(points: HistoryPoint[], stepMs: number): HistoryPoint[][] {
  const steps: HistoryPoint[][] = [];
  for (const point of points) {
    if (point.at.getTime() % stepMs === 0) steps.push([]);
    steps.at(-1)?.push(point);
  }
  return steps;
}

function peakBacklog(step: HistoryPoint[]): number | null {
  const readings = step.flatMap((point) => point.waiting ?? []);
  return readings.length > 0 ? Math.max(...readings) : null;
}

function meanBatchSize(step: HistoryPoint[]): number | null {
  const batches = sum(step, (point) => point.batches);
  return batches > 0 ? sum(step, (point) => point.batched) / batches : null;
}

function sum(points: HistoryPoint[], count: (point: HistoryPoint) => number): number {
  return points.reduce((total, point) => total + count(point), 0);
}
