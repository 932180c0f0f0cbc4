// The gauges that a scrape reads from Redis. No label has a key or an id, and campaign-names.ts rations the names of
// campaigns, so the number of series depends on the code's tasks and limits and not on its data.
import type { App, CampaignSummary, TaskClient, WindowStatus } from '../index.js';

const MOST_CAMPAIGNS = 10;

/** For each gauge, its help text and then the names of its labels. */
export const GAUGES = {
  backlog: ['Requests in Redis, over all workers.', 'task', 'state'],
  waiting: ['Waiting requests, by priority.', 'task', 'priority'],
  oldest_waiting_seconds: ['How long the oldest request outside paused campaigns has been ready.', 'task'],
  paused: ['Whether the task is paused.', 'task'],
  resting_seconds: ['How much longer a limit or a throttle holds the task back.', 'task'],
  keys: ['Keys that have requests waiting, and those of them that rest.', 'task', 'state'],
  largest_key_requests: ['The requests that wait under the largest key.', 'task'],
  skipped_ticks: ["The ticks that the task's schedules have skipped.", 'task'],
  active_campaigns: ['Campaigns that have not ended.', 'task'],
  campaign_requests: [`The requests of the ${MOST_CAMPAIGNS} newest of those.`, 'task', 'campaign', 'state'],
  campaign_seconds_left: ['How long each would still take at its present pace.', 'task', 'campaign'],
  task_limit_used_ratio: ["The share that is used of each window of the task's own rates.", 'task', 'of', 'rate'],
  shared_limit_used_ratio: ['The share that is used of each window of a shared limit.', 'limit', 'of', 'rate'],
} as const;

/** The name of a gauge, after `sheaf_`. */
export type GaugeName = keyof typeof GAUGES;

/** One value of a gauge. */
export type Sample = [name: GaugeName, labels: Record<string, string>, value: number];

/**
 * Reads some tasks and the limits that they share, and leaves out any that cannot be read.
 * @param samples Gets each sample as it arrives, so that a caller who stops waiting has those that were read.
 */
export async function readSamples(app: App, tasks: string[], samples: Sample[]): Promise<void> {
  const limits = new Set<string>();
  await Promise.allSettled(tasks.map(async (name) => samples.push(...(await ofTask(app.taskNamed(name), limits)))));
  await Promise.allSettled(
    [...limits].map(async (limit) => {
      const { windows } = await app.limitNamed(limit).status();
      samples.push(...ofWindows('shared_limit_used_ratio', { limit }, windows));
    }),
  );
}

/** Reads one task, and adds the names of its shared limits to `limits`. */
async function ofTask(client: TaskClient, limits: Set<string>): Promise<Sample[]> {
  const [status, { priorities, largestKeys }, campaigns] = await Promise.all([
    client.status(),
    client.backlog(),
    client.campaigns({ active: true, limit: MOST_CAMPAIGNS }),
  ]);
  const { name: task, waiting, delayed, running, dead, resting } = status;
  for (const limit of status.rule?.sharedLimits ?? []) limits.add(limit);
  return [
    ...by('backlog', { task }, 'state', { waiting, delayed, running, dead }),
    ...by('waiting', { task }, 'priority', priorities),
    ['oldest_waiting_seconds', { task }, status.oldestWaiting ?? 0],
    ['paused', { task }, Number(status.paused)],
    ['resting_seconds', { task }, resting ? Math.max(0, resting.until.getTime() - Date.now()) / 1000 : 0],
    ...by('keys', { task }, 'state', { waiting: status.keys, resting: status.restingKeys.count }),
    ['largest_key_requests', { task }, largestKeys[0]?.waiting ?? 0],
    ['skipped_ticks', { task }, status.skippedTicks],
    ['active_campaigns', { task }, status.campaigns.active],
    ...campaigns.items.flatMap(ofCampaign),
    ...ofWindows('task_limit_used_ratio', { task }, status.windows),
  ];
}

function ofCampaign({
  task,
  name: campaign,
  pending,
  succeeded,
  failed,
  revoked,
  timeLeft,
}: CampaignSummary): Sample[] {
  const counts = by('campaign_requests', { task, campaign }, 'state', { pending, succeeded, failed, revoked });
  return timeLeft === null ? counts : [...counts, ['campaign_seconds_left', { task, campaign }, timeLeft]];
}

function ofWindows(name: GaugeName, labels: Sample[1], windows: WindowStatus[]): Sample[] {
  return windows.map(({ of, rate, used, count }) => [name, { ...labels, of, rate }, used / count]);
}

/** Makes a sample for each field of `values`, with the field's name as the value of `label`. */
function by(name: GaugeName, labels: Sample[1], label: string, values: Record<string, number>): Sample[] {
  return Object.entries(values).map(([word, value]) => [name, { ...labels, [label]: word }, value]);
}
