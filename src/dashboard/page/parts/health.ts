// Says whether the work of a task or a campaign is moving, and if not, why.
import type { CampaignView, TaskView } from '../../wire.js';
import { secondsUntil, taskNamed } from '../data/live.js';
import type { Tone } from './basics.js';
import { counted, duration, NONE } from './format.js';

/** A state in a word or two, with a sentence that explains it if something is wrong. */
export interface Health {
  tone: Tone;
  label: string;
  explanation?: string;
}

// A busy task always has a batch that is due. It is behind only once a request has waited well past its flush.
const LATE_SECONDS = 30;
// A shorter rest gets no explanation. It comes and goes with every batch, and the sentence would make the page jump.
const LONG_REST_SECONDS = 30;

/** What keeps a task from starting any batch for now, if anything does. */
export function obstacleOf(task: TaskView | undefined): Required<Health> | undefined {
  if (!task) return undefined;
  const { waiting, delayed, running, workers, stuckWorkers, resting } = task;
  if (task.paused) {
    return {
      tone: 'warn',
      label: 'Paused',
      explanation: 'The task is paused, so no batch starts until it is resumed.',
    };
  }
  if (workers === 0) {
    const tone = waiting + delayed + running > 0 ? 'bad' : 'calm';
    return { tone, label: 'No worker', explanation: 'The task has no worker, so nothing runs until one starts.' };
  }
  if (stuckWorkers === workers) {
    const explanation = 'Long batches hold every slot of the task’s workers, so no other starts until one ends.';
    return { tone: 'bad', label: 'Stuck', explanation };
  }
  if (!resting || secondsUntil(resting.until) < LONG_REST_SECONDS) return undefined;
  const label = restLabel(resting.reason);
  const explanation = `The task is ${label.toLowerCase()}, so no batch starts for ${duration(secondsUntil(resting.until))}.`;
  return { tone: 'warn', label, explanation };
}

/** Why a task or a key rests, in a word. */
export function restLabel(reason: 'throttle' | 'rateLimit' | 'keyLimit'): string {
  return reason === 'throttle' ? 'Throttled' : 'Rate-limited';
}

/** How a task is doing. */
export function healthOf(task: TaskView): Health {
  const { waiting, running, oldestWaiting, resting, rule } = task;
  const obstacle = obstacleOf(task);
  if (obstacle) return obstacle;
  if (resting) return { tone: 'warn', label: restLabel(resting.reason) };
  if (running === 0 && waiting > 0 && waiting === task.pausedWaiting) return { tone: 'warn', label: 'Campaign paused' };
  // The oldest request may be one of a resting key, and is then not late.
  const isLate = rule && (oldestWaiting ?? 0) > rule.flushInterval + LATE_SECONDS;
  if (isLate && task.flushIn === 0 && task.restingKeys.count === 0) {
    // Between two short rests, the cause is still the limit.
    if (rule.rateLimit || rule.sharedLimits) return { tone: 'warn', label: 'Behind' };
    return { tone: 'warn', label: 'Behind', explanation: 'Requests are waiting well past their time to flush.' };
  }
  return waiting + running + task.throughput > 0 ? { tone: 'good', label: 'Active' } : { tone: 'calm', label: 'Idle' };
}

/** How a campaign is doing. Its pace means something only while it `isMoving`. */
export function healthOfCampaign(campaign: CampaignView): Health & { isMoving?: boolean } {
  const { state, pending, failed } = campaign;
  if (state === 'finished') return { tone: failed > 0 ? 'warn' : 'good', label: 'Finished' };
  if (state === 'cancelled') return { tone: 'calm', label: 'Cancelled' };
  if (state === 'abandoned') {
    const explanation = 'Nobody sealed it, so whatever was adding to it may not have finished.';
    return { tone: 'bad', label: 'Abandoned', explanation };
  }
  if (campaign.cancelled) {
    const explanation = `What has started will finish, and the rest is revoked. It has ${counted(pending, 'request')} left.`;
    return { tone: 'warn', label: 'Cancelling', explanation };
  }
  if (campaign.paused) {
    return { tone: 'warn', label: 'Paused', explanation: 'None of its requests starts until it is resumed.' };
  }
  if (pending === 0) {
    return { tone: 'calm', label: 'Open', explanation: 'Nothing is pending. It takes requests until it is sealed.' };
  }
  const obstacle = obstacleOf(taskNamed(campaign.task));
  if (obstacle) return { ...obstacle, label: obstacle.label === 'Paused' ? 'Task paused' : obstacle.label };
  return { tone: 'busy', label: 'Under way', isMoving: true };
}

/** Whether a person on call should look at this task. */
export function isTroubled(task: TaskView): boolean {
  return task.dead > 0 || ['warn', 'bad'].includes(healthOf(task).tone);
}

/** Whether each request runs alone, so that there is no buffer to watch. */
export function isPlain({ rule }: TaskView): boolean {
  return rule?.flushEvery === 1;
}

/** How full the buffer is, or the mean buffer of a task with keys. Null if no count flushes it. */
export function bufferShare({ waiting, pausedWaiting, keys, rule }: TaskView): number | null {
  return rule?.flushEvery ? (waiting - pausedWaiting) / Math.max(1, keys) / rule.flushEvery : null;
}

/** When the next batch is due, in a word or two. */
export function nextFlush({ flushIn, paused, resting, waiting }: TaskView): string {
  if (flushIn === null || waiting === 0) return NONE;
  if (paused || resting?.reason === 'throttle') return 'held';
  return flushIn === 0 ? 'due' : `in ${duration(Math.ceil(flushIn))}`;
}
