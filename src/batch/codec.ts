import { types } from 'node:util';
import { EncodeError } from './errors.js';

// A value is stored as plain JSON where JSON keeps it whole, which is nearly always. Otherwise it is stored as "~"
// and JSON in which every array starts with a tag, so no user's value can be mistaken for one.

const TAGGED = '~';
const MAX_DEPTH = 100;
const MAX_KEY_SHOWN = 100;

/** The most that a request or a result may take when encoded. */
export const MAX_ENCODED_BYTES = 4 * 1024 * 1024;

/** Thrown from deep in a value, and given its path on the way out. */
class Refusal {
  readonly path: (string | number)[] = [];
  readonly parents: object[] = [];
  constructor(readonly reason: string) {}
}

/** Decides whether a value can be stored, and whether it needs tags. */
class Inspection {
  needsTags = false;
  #arrays = 0;

  /**
   * @param bytesLeft Falls by the least that each part can take when encoded, each time that it is met. So a value that
   * is small in memory, such as 20,000 rows that share a long string, is refused before its text can fill the heap.
   */
  constructor(
    private readonly allowNonFinite: boolean,
    private bytesLeft: number,
  ) {}

  inspect(value: unknown): void {
    this.#visit(value, 0);
    if (this.needsTags) this.#spend(this.#arrays * '["array",]'.length);
  }

  #spend(bytes: number): void {
    this.bytesLeft -= bytes;
    if (this.bytesLeft < 0) throw new Refusal('is past the limit of 4 MiB. Send a reference to the data');
  }

  // Each count includes the comma or bracket that follows the value.
  #visit(value: unknown, depth: number): void {
    switch (typeof value) {
      case 'string':
        this.#spend(value.length + 3);
        return;
      case 'boolean':
        this.#spend('true,'.length);
        return;
      case 'number':
        if (!Number.isFinite(value) && !this.allowNonFinite) throw unsendable(String(value), 'null or text');
        this.needsTags ||= !isJsonNumber(value);
        this.#spend(isJsonNumber(value) ? '0,'.length : '["number","-0"],'.length);
        return;
      case 'undefined':
        this.needsTags = true;
        this.#spend('["undefined"],'.length);
        return;
      case 'bigint':
        this.needsTags = true;
        this.#spend('["bigint",""],'.length + leastDigits(value));
        return;
      case 'object':
        if (value === null) this.#spend('null,'.length);
        else this.#visitObject(value, depth);
        return;
      default:
        throw unsendable(`a ${typeof value}`, 'plain data');
    }
  }

  #visitObject(value: object, depth: number): void {
    const isArray = Array.isArray(value);
    if (!isArray && !isPlain(value)) {
      this.#visitInstance(value);
      return;
    }
    if (depth > MAX_DEPTH) throw new Refusal(`is more than ${MAX_DEPTH} levels deep. Flatten it`);
    this.#spend('[,'.length);
    let step: string | number = 0;
    try {
      if (isArray) {
        this.#arrays++;
        for (let index = 0; index < value.length; step = ++index) this.#visit(value[index], depth + 1);
      } else {
        for (step in value) {
          this.bytesLeft -= step.length + '"":'.length;
          this.#visit((value as Record<string, unknown>)[step], depth + 1);
        }
      }
    } catch (error) {
      if (error instanceof Refusal) {
        error.path.unshift(step);
        error.parents.unshift(value);
      }
      throw error;
    }
  }

  #visitInstance(value: object): void {
    if (isDate(value)) {
      if (Number.isNaN(value.getTime())) throw unsendable('an invalid Date', 'null');
      this.#spend('["date",0],'.length);
    } else if (types.isUint8Array(value)) {
      this.#spend('["date",0],'.length + Math.ceil((value.length * 4) / 3));
    } else {
      throw unsendable(`a ${value.constructor?.name || 'class'} instance`, 'its id or a plain object');
    }
    this.needsTags = true;
  }
}

/**
 * Encodes a value as one line of text with no control characters. It refuses a value that is plainly past the limit;
 * `checkSize` has the last word.
 * @param subject What the value is, such as `task "send-email": args`. An error adds the path to it.
 * @param allowNonFinite Lets NaN and the infinities through, for values from a language that sends them.
 */
export function encodeValue(value: unknown, subject: string, allowNonFinite = false): string {
  // No comma follows the outermost value.
  const text = encode(value, subject, new Inspection(allowNonFinite, MAX_ENCODED_BYTES + 1));
  // Escapes and long numbers can make the text several times what was counted. It must not be copied into a request.
  if (text.length > MAX_ENCODED_BYTES) checkSize(text, MAX_ENCODED_BYTES, subject);
  return text;
}

/** Encodes a value that was read from a message, whatever its size. Such a value shares no parts, and may hold NaN. */
export function encodeReceived(value: unknown, subject: string): string {
  return encode(value, subject, new Inspection(true, Infinity));
}

function encode(value: unknown, subject: string, inspection: Inspection): string {
  try {
    inspection.inspect(value);
  } catch (error) {
    throw error instanceof Refusal ? explain(error, subject) : error;
  }
  return inspection.needsTags ? TAGGED + JSON.stringify(tag(value)) : JSON.stringify(value);
}

/** The reverse of `encodeValue`. */
export function decodeValue(text: string): unknown {
  return text[0] === TAGGED ? untag(JSON.parse(text.slice(1))) : JSON.parse(text);
}

/** Refuses encoded text of more than `limit` bytes. */
export function checkSize(text: string, limit: number, subject: string): void {
  // A UTF-16 unit takes at most three bytes, so short text needs no counting.
  if (text.length * 3 <= limit) return;
  const bytes = Buffer.byteLength(text);
  if (bytes <= limit) return;
  const name = limit < MAX_ENCODED_BYTES ? "the task's flushBytes" : 'the limit of 4 MiB';
  throw new EncodeError(`${subject} takes ${bytes} bytes, which is past ${name}. Send a reference to the data.`);
}

function tag(value: unknown): unknown {
  if (value === undefined) return ['undefined'];
  if (typeof value === 'bigint') return ['bigint', String(value)];
  if (typeof value === 'number' && !isJsonNumber(value)) return ['number', value === 0 ? '-0' : String(value)];
  if (typeof value !== 'object' || value === null) return value;
  if (Array.isArray(value)) return ['array', Array.from(value, tag)];
  if (isPlain(value)) return mapValues(value, tag);
  if (isDate(value)) return ['date', value.getTime()];
  return [Buffer.isBuffer(value) ? 'buffer' : 'bytes', Buffer.from(value as Uint8Array).toString('base64')];
}

function untag(value: unknown): unknown {
  if (typeof value !== 'object' || value === null) return value;
  if (!Array.isArray(value)) return mapValues(value, untag);
  const [kind, content] = value;
  switch (kind) {
    case 'array':
      return content.map(untag);
    case 'undefined':
      return undefined;
    case 'bigint':
      return BigInt(content);
    case 'number':
      return Number(content);
    case 'date':
      return new Date(content);
    case 'buffer':
      return Buffer.from(content, 'base64');
    case 'bytes':
      return new Uint8Array(Buffer.from(content, 'base64'));
    default:
      throw new TypeError(`unknown tag ${JSON.stringify(kind)}`);
  }
}

function mapValues(object: object, map: (value: unknown) => unknown): object {
  return Object.fromEntries(Object.entries(object).map(([key, value]) => [key, map(value)]));
}

/** Counts hexadecimal digits, which takes linear time where counting decimal ones does not. */
function leastDigits(value: bigint): number {
  return BigInt.asIntN(64, value) === value ? 1 : value.toString(16).length;
}

function isJsonNumber(value: number): boolean {
  return Number.isFinite(value) && !Object.is(value, -0);
}

function isDate(value: object): value is Date {
  // The first test is the quicker. The second passes a Date from another realm, as in a test runner's sandbox.
  return value instanceof Date || types.isDate(value);
}

/** Whether an object is of no class. */
export function isPlain(value: object): boolean {
  const prototype = Object.getPrototypeOf(value);
  // The last test passes an object from another realm.
  return prototype === Object.prototype || prototype === null || prototype.constructor?.name === 'Object';
}

function unsendable(what: string, instead: string): Refusal {
  return new Refusal(`is ${what}, which cannot be sent. Send ${instead}`);
}

function explain({ path, parents, reason }: Refusal, subject: string): EncodeError {
  const repeat = parents.findIndex((parent, depth) => parents.indexOf(parent) < depth);
  if (repeat >= 0) {
    return new EncodeError(`${subject}${formatPath(path.slice(0, repeat))} contains itself. Break the cycle.`);
  }
  return new EncodeError(`${subject}${formatPath(path.slice(0, 12))}${path.length > 12 ? '…' : ''} ${reason}.`);
}

/** Spells a path as it would be written in code, such as `[0].user`. */
export function formatPath(path: readonly PropertyKey[]): string {
  return path
    .map((step) => {
      if (typeof step !== 'string') return `[${String(step)}]`;
      if (step.length > MAX_KEY_SHOWN) return `[${JSON.stringify(`${step.slice(0, MAX_KEY_SHOWN)}…`)}]`;
      return /^[A-Za-z_$][\w$]*$/.test(step) ? `.${step}` : `[${JSON.stringify(step)}]`;
    })
    .join('');
}
