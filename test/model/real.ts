// How the model's terms are spelled in calls of the real task.
import type { CallOptions } from 'sheaf';
import type { Call } from './terms.js';

export const DAY_SECONDS = 86_400;

export const OWN_IDS = ['ann', 'bob', 'cy', 'di', 'ed'];

export type Args = [serial: number, key: string];

export type RealCall = CallOptions & { args: Args };

export function toSeconds(days: number | undefined): number | undefined {
  return days === undefined ? undefined : days * DAY_SECONDS;
}

export function describe({ name, message }: { name: string; message: string }): string {
  return name === 'Error' ? message : name;
}

/** The own id that a call gives, if it gives one. In a campaign that is the part after the name. */
export function ownIdOf({ id }: Call): string | undefined {
  return OWN_IDS.find((own) => own === id.split('/').at(-1));
}
