// Waits for the requests of an import that is no campaign.
import { setTimeout as sleep } from 'node:timers/promises';
import type { GroupResult, Progress, TaskClient } from '../../index.js';
import { ProgressBar } from '../progress-bar.js';

/** Requests counted by state. Unlike `Progress`, it has `expired` even when that is 0. */
export type Counts = Required<Progress>;

const POLL_MS = 250;

/**
 * Follows requests until all have ended or `signal` is aborted, and counts them by state. It also ends when the task
 * has nothing left to run, since no result can arrive after that.
 */
export async function follow(task: TaskClient, groups: GroupResult[], signal: AbortSignal): Promise<Counts> {
  const parts = groups.map((group) => ({ group, progress: unstarted(group.ids.length) }));
  const sum = (): Counts => parts.map(({ progress }) => progress).reduce(add, unstarted(0));
  const bar = new ProgressBar('Running', sum().total);
  try {
    for (;;) {
      const { waiting, delayed, running } = await task.stats();
      const isLastLook = signal.aborted || waiting + delayed + running === 0;
      for (const part of parts.filter(({ progress }) => progress.pending > 0)) {
        part.progress = { expired: 0, ...(await part.group.progress()) };
        // Requests run in order. If this group has not begun, the later ones need not be read yet.
        if (part.progress.pending === part.progress.total && !isLastLook) break;
      }
      const progress = sum();
      bar.update(progress.total - progress.pending);
      if (progress.pending === 0 || isLastLook) return progress;
      await sleep(POLL_MS);
    }
  } finally {
    bar.stop();
  }
}

function unstarted(total: number): Counts {
  return { total, pending: total, succeeded: 0, failed: 0, revoked: 0, expired: 0 };
}

function add(sum: Counts, part: Counts): Counts {
  for (const name of Object.keys(sum) as (keyof Counts)[]) sum[name] += part[name];
  return sum;
}
