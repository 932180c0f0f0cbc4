import type { Time } from '../../wire.js';

const WHOLE = new Intl.NumberFormat('en', { maximumFractionDigits: 0 });
const SMALL = new Intl.NumberFormat('en', { maximumSignificantDigits: 2 });
const SHORT = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: 'medium', timeStyle: 'long' });
const CLOCK = new Intl.DateTimeFormat('en-GB', { timeStyle: 'medium' });

/** What stands for a figure that has no value. */
export const NONE = '–';

/** A figure in full, with a fraction only where it is small. */
export function figure(value: number): string {
  return (value < 10 ? SMALL : WHOLE).format(value);
}

/** A figure in a few characters, such as "1.2M". */
export function shortFigure(value: number): string {
  return SHORT.format(value);
}

/** A count and its noun. */
export function counted(count: number, noun: string, plural = `${noun}s`): string {
  return `${figure(count)} ${count === 1 ? noun : plural}`;
}

/** A share from 0 to 1, as a percentage. */
export function percent(share: number): string {
  return `${Math.round(share * 100)}%`;
}

/** Seconds, in their two largest units. */
export function duration(seconds: number): string {
  if (seconds > 0 && seconds < 1) return `${Math.ceil(seconds * 10) / 10}s`;
  const whole = Math.max(0, Math.round(seconds));
  const parts = [
    [Math.floor(whole / 86_400), 'd'],
    [Math.floor(whole / 3_600) % 24, 'h'],
    [Math.floor(whole / 60) % 60, 'm'],
    [whole % 60, 's'],
  ] as const;
  const first = parts.findIndex(([amount]) => amount > 0);
  if (first < 0) return '0s';
  const shown = parts.slice(first, first + 2).filter(([amount]) => amount > 0);
  return shown.map((part) => part.join('')).join(' ');
}

/** A setting in seconds, with no rounding. */
export function exactDuration(seconds: number): string {
  const isRound = seconds % (seconds < 3_600 ? 1 : 60) === 0 && seconds <= 86_400;
  return isRound || seconds % 3_600 === 0 ? duration(seconds) : `${seconds}s`;
}

/** A date and a time, in the reader's zone. */
export function moment(time: Time): string {
  return MOMENT.format(new Date(time));
}

/** A time of day, in the reader's zone. */
export function clock(time: Time | number): string {
  return CLOCK.format(new Date(time));
}

/** A rate, as in "4.2/s". */
export function perSecond(rate: number): string {
  return `${figure(rate)}/s`;
}

/** Long text with its middle left out, since names often differ only at the end. */
export function abridged(text: string, length = 100): string {
  const characters = [...text];
  if (characters.length <= length) return text;
  return `${characters.slice(0, length / 2).join('')}…${characters.slice(-length / 2).join('')}`;
}

/** A key of `groupBy`, quoted if it would otherwise show as nothing or as another key. */
export function spellKey(key: string): string {
  const escaped = key.replace(
    /[^\S ]|[\p{Cc}\p{Cf}\p{Cs}]|(?<= ) /gu,
    (odd) => `\\u{${odd.codePointAt(0)?.toString(16)}}`,
  );
  return escaped === key && /^[^ "](.*[^ ])?$/.test(key) ? key : `"${escaped}"`;
}

/** Text without its case and its accents, for a search. */
export function folded(text: string): string {
  return text.normalize('NFKD').replace(/\p{M}/gu, '').toUpperCase();
}

/** Joins the parts that are given. */
export function joined(parts: unknown[], between = ' '): string {
  return parts.filter(Boolean).join(between);
}
