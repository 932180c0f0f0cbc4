import { randomUUID } from 'node:crypto';
import { types } from 'node:util';

// Python's JSON is wider than JavaScript's: it has NaN, the infinities and integers of any size, and kombu adds
// objects of the form {"__type__": …, "__value__": …} for other types.

const MAY_BE_WIDER = /\d{16}|NaN|Infinity|__type__/;
// Strings are matched so that numbers inside them are skipped. The closing quote is optional to keep the scan linear.
const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"?|NaN|-?Infinity|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?/g;
const INTEGER = /^-?\d+$/;
const SMALL_INTEGER = /^-?\d{1,15}$/;
// Python's own limit. The cost of reading an integer grows faster than its length.
const MAX_DIGITS = 4_300;

// Carries a number through JSON.parse as text. It is random, so that no caller's value can be taken for one.
const NUMBER_TAG = randomUUID();

/** Reads JSON as Python wrote it, and changes no value. */
export function parsePython(text: string): unknown {
  if (!MAY_BE_WIDER.test(text)) return JSON.parse(text);
  return JSON.parse(text.replace(TOKEN, tagWideNumber), (_key, value) => (isTagged(value) ? untag(value) : value));
}

/** A number as Python spelt it. In JavaScript, `1.0` would become `1`, which Python reads as another type. */
export class Numeral {
  constructor(readonly text: string) {}

  valueOf(): number {
    return Number(this.text);
  }
}

/** Reads JSON that is on its way from Python to Python, so that `formatPython` gives the same values back. */
export function parseVerbatim(text: string): unknown {
  const tagged = text.replace(TOKEN, (token) => (token[0] === '"' || SMALL_INTEGER.test(token) ? token : tag(token)));
  if (tagged.length === text.length) return JSON.parse(text);
  return JSON.parse(tagged, (_key, value) => (value?.__type__ === NUMBER_TAG ? new Numeral(value.__value__) : value));
}

/** Writes a value, of the kinds that Sheaf stores, as JSON that Python reads exactly. */
export function formatPython(value: unknown): string {
  if (value === undefined || value === null) return 'null';
  if (typeof value === 'number') return formatNumber(value);
  if (typeof value === 'bigint') return String(value);
  if (typeof value !== 'object') return JSON.stringify(value);
  if (value instanceof Numeral) return value.text;
  if (types.isDate(value)) return `"${formatTime(value)}"`;
  if (types.isUint8Array(value)) {
    return JSON.stringify({ __type__: 'base64', __value__: Buffer.from(value).toString('base64') });
  }
  if (Array.isArray(value)) return `[${value.map(formatPython).join(',')}]`;
  const fields = Object.entries(value).map(([key, field]) => `${JSON.stringify(key)}:${formatPython(field)}`);
  return `{${fields.join(',')}}`;
}

/** Celery 5.2 reads ".999Z" as 999 microseconds, so a time has six digits and a spelt-out offset. */
export function formatTime(time: Date): string {
  return time.toISOString().replace('Z', '000+00:00');
}

function formatNumber(value: number): string {
  if (Object.is(value, -0)) return '-0.0';
  // Written out in full, its last digits would be zeros, which Python would take for an exact integer.
  return Math.abs(value) > Number.MAX_SAFE_INTEGER ? value.toExponential() : String(value);
}

function tagWideNumber(token: string): string {
  if (token[0] === '"') return token;
  const isWide = INTEGER.test(token) ? !Number.isSafeInteger(Number(token)) : !Number.isFinite(Number(token));
  if (!isWide) return token;
  if (token.replace('-', '').length > MAX_DIGITS) throw new RangeError(`a number has over ${MAX_DIGITS} digits`);
  return tag(token);
}

function tag(number: string): string {
  return `{"__type__":"${NUMBER_TAG}","__value__":"${number}"}`;
}

interface Tagged {
  __type__: unknown;
  __value__: unknown;
}

function isTagged(value: unknown): value is Tagged {
  if (typeof value !== 'object' || value === null) return false;
  return '__type__' in value && '__value__' in value && Object.keys(value).length === 2;
}

/** A type that the caller registered with kombu stays as it was written. */
function untag(tagged: Tagged): unknown {
  const { __type__: type, __value__: value } = tagged;
  if (type === 'uuid') {
    const parts = /^(\w{8})(\w{4})(\w{4})(\w{4})(\w{12})$/.exec(String((value as { hex?: unknown } | null)?.hex));
    return parts ? parts.slice(1).join('-') : tagged;
  }
  if (typeof value !== 'string') return tagged;
  switch (type) {
    case NUMBER_TAG:
      return INTEGER.test(value) ? BigInt(value) : Number(value);
    // A Date would drop the microseconds and the offset, and a number the digits of a decimal.
    case 'datetime':
    case 'date':
    case 'time':
    case 'decimal':
      return value;
    case 'bytes':
      return Buffer.from(value);
    case 'base64':
      return Buffer.from(value, 'base64');
    default:
      return tagged;
  }
}
