// Turns values into text that is safe to print, for people or as JSON, and reads JSON.

import { printable } from '../export/json.js';
import type { FlushRule, Rest, WindowStatus } from '../index.js';
import { withoutPasswords } from '../passwords.js';

export { parseJson, printable, toJson } from '../export/json.js';

/** A message as one line that is safe to print. */
export function oneLine(message: string): string {
  const lines = message.split('\n').map((line) => line.trim());
  return printable(withoutPasswords(lines.filter(Boolean).join(' ')));
}

/** Text as one word of a shell command, for the user to copy. */
export function shellWord(text: string): string {
  return /^[\w.:@/-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

/** Cuts text to `length` characters. */
export function shorten(text: string, length: number): string {
  return text.length > length ? `${text.slice(0, length - 1)}…` : text;
}

/** A number with its thousands marked. */
export function digits(number: number): string {
  return number.toLocaleString('en-US', { maximumFractionDigits: 1 });
}

/** A count and its noun, as in "1,200 requests". */
export function counted(count: number, noun: string, plural = `${noun}s`): string {
  return `${digits(count)} ${count === 1 ? noun : plural}`;
}

/** A length of time, in the unit that suits it. */
export function span(seconds: number): string {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${digits(seconds)} s`;
  if (seconds < 7_200) return `${digits(seconds / 60)} min`;
  return seconds < 172_800 ? `${digits(seconds / 3_600)} h` : `${digits(seconds / 86_400)} days`;
}

/** A moment to the second, in UTC. */
export function timestamp(date: Date): string {
  return date.toISOString().replace(/\.\d+Z$/, 'Z');
}

/** A flush rule in words, as in "100 requests or 10 s, for each key". */
export function describeRule(rule: FlushRule): string {
  const { flushEvery, flushInterval, flushQuiet, rateLimit, keyLimit, sharedLimits = [], priority } = rule;
  const count = flushEvery === null ? 'after' : `${counted(flushEvery, 'request')} or`;
  const parts = [
    flushEvery === 1 ? 'each request' : `${count} ${span(flushInterval)}`,
    flushQuiet && `or after ${span(flushQuiet)} of quiet`,
    rule.keyed && 'for each key',
    rule.exclusive && 'one batch at a time',
    rateLimit && `at most ${describeRates(rateLimit)}`,
    keyLimit && `each key at most ${describeRates(keyLimit)}`,
    ...sharedLimits.map((name) => `shares the limit "${name}"`),
    priority && `${priority} priority`,
    rule.acksLate && 'at least once',
  ];
  return parts.filter(Boolean).join(', ');
}

/** Rates in words: `{ requests: '14/s', batches: '1/10s' }` gives "14 requests/s and 1 batch/10s". */
export function describeRates({ requests, batches }: NonNullable<FlushRule['rateLimit']>): string {
  const spell = (rates: string | undefined, noun: string, plural: string): string[] =>
    (rates?.split(', ') ?? []).map((rate) => rate.replace(/^\d+/, (count) => counted(Number(count), noun, plural)));
  return [...spell(requests, 'request', 'requests'), ...spell(batches, 'batch', 'batches')].join(' and ');
}

/** The rate of one window of a limit, as in "14 requests/s". */
export function describeWindow({ of, rate }: WindowStatus): string {
  return describeRates({ [of]: rate });
}

/** Why a task rests and until when, as in "throttled until 2026-03-01T09:30:00Z". */
export function describeRest({ reason, limit, until }: Rest): string {
  const why = reason === 'throttle' ? 'throttled' : 'rate-limited';
  return `${why}${limit === null ? '' : ` on "${limit}"`} until ${timestamp(until)}`;
}
