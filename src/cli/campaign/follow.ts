// Waits for a campaign to end, for `sheaf campaign wait` and `sheaf enqueue --campaign --wait`.
import { setTimeout as sleep } from 'node:timers/promises';
import type { Campaign, CampaignProgress, TaskClient } from '../../index.js';
import { EXIT } from '../exit.js';
import { note } from '../output.js';
import { ProgressBar } from '../progress-bar.js';
import { shellWord } from '../text.js';
import { hasEnded } from './describe.js';

const POLL_MS = 250;

/** Shows a progress bar until the campaign ends or `stop` is aborted, and gives the progress at that moment. */
export async function followCampaign(campaign: Campaign, stop: AbortSignal): Promise<CampaignProgress> {
  const done = new AbortController();
  // The bar is only for show. If Redis fails, the wait says so.
  const drawing = process.stderr.isTTY ? draw(campaign, done.signal).catch(() => {}) : undefined;
  try {
    const { state, total, pending, succeeded, failed, revoked, paused } = await campaign.wait({ signal: stop });
    return { state, total, pending, succeeded, failed, revoked, paused };
  } catch (error) {
    if (stop.aborted) return await campaign.progress();
    throw error;
  } finally {
    done.abort();
    await drawing;
  }
}

/** Sets the exit code for the progress at which a wait stopped, and says where to look if requests failed. */
export function concludeWait(task: TaskClient, name: string, progress: CampaignProgress): void {
  const { state, failed, revoked } = progress;
  if (failed > 0) note(`to see why, run: sheaf dead list ${shellWord(task.name)} --campaign ${shellWord(name)}`);
  if (!hasEnded(progress)) process.exitCode = EXIT.pending;
  else if (state !== 'finished' || failed + revoked > 0) process.exitCode = EXIT.failed;
}

async function draw(campaign: Campaign, signal: AbortSignal): Promise<never> {
  let bar: ProgressBar | undefined;
  // The bar goes at once, even while Redis is slow to answer.
  signal.addEventListener('abort', () => bar?.stop());
  for (;;) {
    const { total, pending, paused } = await campaign.progress();
    signal.throwIfAborted();
    const label = paused ? 'Paused' : 'Running';
    bar ??= new ProgressBar(label, total, total - pending);
    bar.update(total - pending, { label, total });
    await sleep(POLL_MS, undefined, { signal });
  }
}
