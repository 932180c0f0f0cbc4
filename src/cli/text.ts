// Turns values into text that is safe to print, for people or as JSON, and reads JSON.
import { randomUUID } from 'node:crypto';
import type { FlushRule, Rest } from '../index.js';

// Control characters, line separators, and the marks that reverse the direction of the text after them.
const UNSAFE = /[\p{Cc}\u2028\u2029\u202a-\u202e\u2066-\u2069]/gu;
const PASSWORD = /\b((?:rediss?|valkeys?|unix|socket):\/\/)\S*@/gi;

/** Escapes every character that could control a terminal. It uses JSON's escapes, so JSON stays valid. */
export function printable(text: string): string {
  return text.replace(UNSAFE, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`);
}

/** Hides the password of any Redis URL in the text. */
export function withoutPasswords(text: string): string {
  return text.replace(PASSWORD, '$1***@');
}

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

/** Rates in words, as in "14 requests/s and 1 batch/10s". Each is given as in a flush rule, with commas in a list. */
export function describeRates({ requests, batches }: NonNullable<FlushRule['rateLimit']>): string {
  const spell = (rates: string | undefined, noun: string, plural: string): string[] =>
    (rates?.split(', ') ?? []).map((rate) => rate.replace(/^\d+/, (count) => counted(Number(count), noun, plural)));
  return [...spell(requests, 'request', 'requests'), ...spell(batches, 'batch', 'batches')].join(' and ');
}

/** Why a task rests and until when, as in "throttled until 2026-03-01T09:30:00Z". */
export function describeRest({ reason, limit, until }: Rest): string {
  const why = reason === 'throttle' ? 'throttled' : 'rate-limited';
  return `${why}${limit === null ? '' : ` on "${limit}"`} until ${timestamp(until)}`;
}

// Node 20's JSON cannot read or write an integer that is too large for a double. So such an integer goes through
// JSON as a string that starts with this random marker, which no input can contain.
const MARK = randomUUID();
const MARKED = new RegExp(`"${MARK}(-?\\d+)"`, 'g');
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;

/** Reads JSON. An integer that a double cannot hold becomes a `bigint`. */
export function parseJson(text: string): unknown {
  const value: unknown = JSON.parse(text);
  if (!/\d{16}/.test(text)) return value;
  const marked = text.replace(STRING_OR_NUMBER, (token) => {
    const integer = /^(-?\d+)(\.0+)?$/.exec(token)?.[1];
    return integer && !Number.isSafeInteger(Number(integer)) ? `"${MARK}${integer}"` : token;
  });
  return JSON.parse(marked, (_key, item) =>
    typeof item === 'string' && item.startsWith(MARK) ? BigInt(item.slice(MARK.length)) : item,
  );
}

/** Writes one line of JSON that is safe to print. A `bigint` keeps its digits, and bytes become base64. */
export function toJson(value: unknown): string {
  return printable((JSON.stringify(value, replace) ?? 'null').replace(MARKED, '$1'));
}

function replace(this: Record<string, unknown>, key: string, value: unknown): unknown {
  // JSON has already called a Buffer's toJSON(), so `value` is no longer the Buffer.
  const original = this[key];
  if (original instanceof Uint8Array) return Buffer.from(original).toString('base64');
  if (original instanceof Error) {
    const { name, message, stack, code } = original as NodeJS.ErrnoException;
    return { name, message, stack, code };
  }
  if (typeof value === 'number' && !Number.isFinite(value)) return String(value);
  return typeof value === 'bigint' ? MARK + value : value;
}
