// JSON for other programs and for people: it keeps every digit of a large integer, and is safe to print.
import { randomUUID } from 'node:crypto';

// Control characters, line separators, and the marks that reverse the direction of the text after them.
const UNSAFE = /[\p{Cc}\u2028\u2029\u202a-\u202e\u2066-\u2069]/gu;

/** Escapes every character that could control a terminal. It uses JSON's escapes, so JSON stays valid. */
export function printable(text: string): string {
  return text.replace(UNSAFE, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`);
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
