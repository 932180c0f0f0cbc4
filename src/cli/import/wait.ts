// `sheaf enqueue --wait`.
import { setTimeout as sleep } from 'node:timers/promises';
import type { Campaign, GroupResult, Progress, TaskClient } from '../../index.js';
import { describeProgress } from '../campaign/describe.js';
import { concludeWait, followCampaign } from '../campaign/follow.js';
import { EXIT } from '../exit.js';
import { noteIfBuffered } from '../find-task.js';
import { answer, note } from '../output.js';
import { ProgressBar } from '../progress-bar.js';
import { digits, shellWord } from '../text.js';
import type { ImportFlags } from './row.js';

/** Requests counted by state. Unlike `Progress`, it has `expired` even when that is 0. */
type Counts = Required<Progress>;

const POLL_MS = 250;

/** Follows the whole campaign. It prints how that ended after the fields of `summary`, and sets the exit code. */
export async function waitForCampaign(
  task: TaskClient,
  campaign: Campaign,
  summary: object,
  stop: AbortSignal,
  flags: ImportFlags,
): Promise<void> {
  const progress = await followCampaign(campaign, stop);
  answer(flags, { ...summary, ...progress }, describeProgress(campaign.name, progress));
  concludeWait(task, campaign.name, progress);
}

/** Does the same for the requests of an import that has no campaign. */
export async function waitForRequests(
  task: TaskClient,
  groups: GroupResult[],
  summary: object,
  stop: AbortSignal,
  flags: ImportFlags,
): Promise<void> {
  await noteIfBuffered(task);
  const { total: _total, ...ended } = await follow(task, groups, stop);
  answer(flags, { ...summary, ...ended }, describeEnd(ended));
  if (ended.pending > 0 && !stop.aborted) note('the task is empty, so the missing results expired or were not stored.');
  if (ended.expired > 0) note('some results expired before they were read. To keep them longer, raise resultExpires.');
  if (ended.failed > 0) note(`to see why, run: sheaf dead list ${shellWord(task.name)}`);
  if (ended.pending + ended.expired > 0) process.exitCode = EXIT.pending;
  if (ended.failed + ended.revoked > 0) process.exitCode = EXIT.failed;
}

function describeEnd({ succeeded, failed, revoked, expired, pending }: Omit<Counts, 'total'>): string {
  const parts = [
    `${digits(succeeded)} succeeded`,
    `${digits(failed)} failed`,
    revoked > 0 && `${digits(revoked)} revoked`,
    expired > 0 && `${digits(expired)} ended with an expired result`,
    pending > 0 && `${digits(pending)} with no result`,
  ];
  return `${parts.filter(Boolean).join(', ')}.`;
}

/**
 * Follows requests until all have ended or `signal` is aborted, and counts them by state. It also ends when the task
 * has nothing left to run, since no result can arrive after that.
 */
async function follow(task: TaskClient, groups: GroupResult[], signal: AbortSignal): Promise<Counts> {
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
