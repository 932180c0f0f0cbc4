// How the model's terms are spelled in calls of the real task.
import type { CallOptions, RateOptions } from 'sheaf';
import type { Call, Rates } from './terms.js';

export const DAY_SECONDS = 86_400;
export const DAY_MS = DAY_SECONDS * 1000;

export const OWN_IDS = ['ann', 'bob', 'cy', 'di', 'ed'];

export type Args = [serial: number, key: string];

export type RealCall = CallOptions & { args: Args };

export function toSeconds(days: number | undefined): number | undefined {
  return days === undefined ? undefined : days * DAY_SECONDS;
}

/** A window is half a day short, so that neither a wrong clock nor allowance that comes back late can decide anything. */
export function toRates(rates: Rates, windowDays: number): RateOptions {
  const spelled = Object.entries(rates).map(([measure, count]) => [measure, `${count}/${windowDays * 24 - 12}h`]);
  return Object.fromEntries(spelled);
}

export function describe({ name, message }: { name: string; message: string }): string {
  return name === 'Error' ? message : name;
}

/** The own id that a call gives, if it gives one. In a campaign that is the part after the name. */
export function ownIdOf({ id }: Call): string | undefined {
  return OWN_IDS.find((own) => own === id.split('/').at(-1));
}
