// Puts a campaign's progress into words.
import type { CampaignProgress } from '../../index.js';
import { counted, digits } from '../text.js';

/** Whether a campaign is finished, cancelled or abandoned. */
export function hasEnded({ state }: CampaignProgress): boolean {
  return state !== 'open' && state !== 'sealed';
}

/** The state, as in "sealed" or "open, paused". */
export function describeState({ state, paused }: CampaignProgress): string {
  return paused ? `${state}, paused` : state;
}

/** The state and the counts, as a sentence. */
export function describeProgress(name: string, progress: CampaignProgress): string {
  const { total, pending, succeeded, failed, revoked } = progress;
  const counts = [
    `${digits(succeeded)} succeeded`,
    `${digits(failed)} failed`,
    revoked > 0 && `${digits(revoked)} revoked`,
    pending > 0 && `${digits(pending)} pending`,
  ].filter(Boolean);
  return `Campaign "${name}" is ${describeState(progress)}. Of ${counted(total, 'request')}, ${counts.join(', ')}.`;
}
