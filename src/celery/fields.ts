// Readers for the values in Celery's messages. Each throws a `Rejection` for a value that it cannot take.
import { isUtf8 } from 'node:buffer';
import { DateTime } from 'luxon';
import { malformed } from './rejection.js';

/** A Python dict. */
export type Fields = Record<string, unknown>;

const PRINTABLE = /^[^\p{Cc}\p{Cs}]+$/u;
// Far more than a workflow needs, and far less than would overflow the stack.
const MAX_DEPTH = 500;

export function isFields(value: unknown): value is Fields {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

export function fieldsOf(value: unknown, what: string): Fields {
  if (!isFields(value)) throw malformed(`${what} is not an object`);
  return value;
}

/** Celery takes one value, or none, wherever it takes a list of them. */
export function listOf(value: unknown): readonly unknown[] {
  if (value === undefined || value === null) return [];
  return Array.isArray(value) ? value : [value];
}

/** Gives nothing unless the value can be an id, or the name of a task or a queue. */
export function asName(value: unknown): string | undefined {
  return typeof value === 'string' && value.length <= 256 && PRINTABLE.test(value) ? value : undefined;
}

/** Whether it is nested too deeply to be written out again. */
export function isTooDeep(value: unknown, room = MAX_DEPTH): boolean {
  if (typeof value !== 'object' || value === null || Buffer.isBuffer(value)) return false;
  return room === 0 || Object.values(value).some((inner) => isTooDeep(inner, room - 1));
}

export function decodeText(bytes: Buffer): string {
  const text = bytes.toString();
  if (text.includes('\ufffd') && !isUtf8(bytes)) throw malformed('it is not UTF-8');
  return text;
}

/** To Celery, any character may stand for the `T`, and a time without an offset is in UTC, whatever its app's zone. */
export function readTime(value: unknown, what: string): number | undefined {
  if (value === undefined || value === null) return undefined;
  const iso = typeof value === 'string' ? value.replace(/^(\d{4}-\d\d-\d\d)./, '$1T') : '';
  const ms = DateTime.fromISO(iso, { zone: 'utc' }).toMillis();
  if (Number.isNaN(ms)) throw malformed(`${what} is not an ISO time`);
  return ms;
}
