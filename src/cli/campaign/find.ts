import type { Campaign, CampaignProgress, TaskClient } from '../../index.js';
import type { GlobalFlags } from '../command.js';
import { CommandError } from '../exit.js';
import { suggestOrList, withTask } from '../find-task.js';
import { note } from '../output.js';

/** A campaign that Redis has, with its task and its progress when it was found. */
export interface FoundCampaign {
  task: TaskClient;
  campaign: Campaign;
  progress: CampaignProgress;
}

/** Runs an operator's command on a campaign that exists. Without this check, `seal()` would create a misspelt one. */
export function withCampaign(
  flags: GlobalFlags,
  taskName: string,
  name: string,
  use: (found: FoundCampaign) => Promise<void>,
): Promise<void> {
  return withTask(flags, taskName, async (task) => {
    const campaign = task.campaign(name);
    const progress = await progressIfKnown(campaign);
    if (!progress) throw new CommandError(await noSuchCampaign(task, name));
    await use({ task, campaign, progress });
  });
}

/** A campaign's progress, or nothing if Redis has no campaign of that name. */
export async function progressIfKnown(campaign: Campaign): Promise<CampaignProgress | undefined> {
  try {
    return await campaign.progress();
  } catch (error) {
    if (isCampaignError(error)) return undefined;
    throw error;
  }
}

/** Warns if a campaign is paused. */
export function noteIfPaused({ name }: Campaign, progress: CampaignProgress | undefined): void {
  if (progress?.paused) note(`campaign "${name}" is paused, so its requests wait until it is resumed.`);
}

/** Whether the library refused something because of the state that a campaign is in. */
export function isCampaignError(error: unknown): boolean {
  return error instanceof Error && error.name === 'CampaignError';
}

async function noSuchCampaign(task: TaskClient, name: string): Promise<string> {
  const known = (await task.campaigns({ limit: 1_000 })).items.map((campaign) => campaign.name);
  const ifNone = 'It has none. A campaign is removed once resultExpires has passed since it ended.';
  return `task "${task.name}" has no campaign named "${name}". ${await suggestOrList(name, known, 'Its campaigns', ifNone)}`;
}
