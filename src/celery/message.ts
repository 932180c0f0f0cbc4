import { isUtf8 } from 'node:buffer';
import { unzipSync } from 'node:zlib';
import { DateTime } from 'luxon';
import { MAX_ENCODED_BYTES } from '../batch/codec.js';
import { parsePython } from './python-json.js';
import { malformed, Rejection, tooLarge, unsupported } from './rejection.js';

type Fields = Record<string, unknown>;

/** What a Python caller asked for. */
export interface CeleryCall {
  readonly args: unknown[];
  readonly kwargs: Fields | undefined;
  /** The caller's own headers, without Celery's. */
  readonly headers: Fields | undefined;
  readonly retries: number;
  readonly etaMs: number | undefined;
  readonly expiresAtMs: number | undefined;
  readonly ignoreResult: boolean;
}

/** A message from one of Celery's lists, as far as it could be read. */
export interface Message {
  task: string | undefined;
  id: string | undefined;
  /** The ids of the later steps of its chain or chord, for which callers wait too. */
  followers: string[];
  call: CeleryCall | Rejection;
}

const CELERY_HEADERS = new Set(
  `lang task id shadow eta expires group group_index retries timelimit root_id parent_id argsrepr kwargsrepr origin
  ignore_result compression replaced_task_nesting stamped_headers stamps`.split(/\s+/),
);
const WORKFLOWS = Object.entries({
  chain: 'is part of a chain',
  chord: 'is part of a chord',
  callbacks: 'has a callback (link)',
  errbacks: 'has an error callback (link_error)',
});

// Python escapes all but ASCII, which makes text up to three times as long as Sheaf stores it.
const MAX_BODY_BYTES = 3 * MAX_ENCODED_BYTES;
// Sheaf stores times in thirteen digits.
const LATEST_ETA_MS = Date.UTC(2200, 0);
const MAX_FOLLOWERS = 1_000;

const PRINTABLE = /^[^\p{Cc}\p{Cs}]+$/u;

/** Reads a message of protocol 1 or 2. It never throws. */
export function readMessage(bytes: Buffer): Message {
  const message: Partial<Message> & Pick<Message, 'followers'> = { task: undefined, id: undefined, followers: [] };
  try {
    message.call = readCall(decodeText(bytes), message);
  } catch (error) {
    message.call = error instanceof Rejection ? error : malformed((error as Error).message);
  }
  return message as Message;
}

/** Notes the task and the ids in `found` as soon as it can, so that a rejection reaches the caller. */
function readCall(text: string, found: Partial<Message>): CeleryCall {
  const wrapper = fieldsOf(parseWrapper(text), 'it');
  const headers = fieldsOf(wrapper.headers ?? {}, 'headers');
  const properties = fieldsOf(wrapper.properties ?? {}, 'properties');
  found.task = asName(headers.task);
  found.id = asName(headers.id) ?? asName(properties.correlation_id);
  if (typeof wrapper.keptIn === 'string') throw tooLarge(`it is kept in the list ${wrapper.keptIn} of Celery's broker`);

  const body = parsePython(readBody(wrapper, headers, properties));
  const isProtocol2 = headers.task !== undefined;
  if (isProtocol2 && !Array.isArray(body)) throw malformed('its body is not a list');
  const options = isProtocol2 ? headers : fieldsOf(body, 'its body');
  const [args, kwargs, embed] = isProtocol2 ? (body as unknown[]) : [options.args ?? [], options.kwargs, options];
  if (!isProtocol2) {
    found.task = asName(options.task);
    found.id = asName(options.id) ?? found.id;
  }
  if (found.task === undefined) throw malformed('it names no task');
  if (found.id === undefined) throw malformed('it has no id of 1 to 256 printable characters');
  refuseWorkflow(fieldsOf(embed ?? {}, 'the third part of its body'), found);

  if (!Array.isArray(args)) throw malformed('args is not a list');
  const retries = options.retries ?? 0;
  if (!Number.isSafeInteger(retries) || Number(retries) < 0) throw malformed('retries is not a count');
  const etaMs = readTime(options.eta, 'eta');
  if (etaMs !== undefined && etaMs >= LATEST_ETA_MS) throw malformed('eta is in the year 2200 or later');
  return {
    args,
    kwargs: unlessEmpty(fieldsOf(kwargs ?? {}, 'kwargs')),
    headers: ownHeaders(headers, text),
    retries: Number(retries),
    etaMs,
    expiresAtMs: readTime(options.expires, 'expires'),
    ignoreResult: options.ignore_result === true,
  };
}

/** Ids and base64 often look like Python's wider JSON, and only a caller's own header can be. See `ownHeaders`. */
function parseWrapper(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return parsePython(text);
  }
}

function readBody(wrapper: Fields, { compression }: Fields, properties: Fields): string {
  const { body, 'content-type': type } = wrapper;
  if (typeof body !== 'string' || typeof type !== 'string') throw malformed('it has no body, or no content type');
  if (type === 'application/x-python-serialize') {
    throw unsupported('is a pickle, which is never loaded', 'send it with serializer="json"');
  }
  if (type !== 'application/json') throw unsupported('is not JSON', `send it with serializer="json", not as ${type}`);
  if (compression && compression !== 'application/x-gzip') {
    throw unsupported('is not compressed with zlib', `send it with compression="zlib" or none, not as ${compression}`);
  }
  const bytes = Buffer.from(body, properties.body_encoding === 'base64' ? 'base64' : 'utf8');
  if (bytes.length > MAX_BODY_BYTES) throw tooLarge();
  return decodeText(compression ? inflate(bytes) : bytes);
}

function inflate(bytes: Buffer): Buffer {
  try {
    // Despite the name of its type, it is zlib's format, which gunzip does not read.
    return unzipSync(bytes, { maxOutputLength: MAX_BODY_BYTES });
  } catch (error) {
    throw error instanceof RangeError ? tooLarge() : error;
  }
}

function decodeText(bytes: Buffer): string {
  if (!isUtf8(bytes)) throw malformed('it is not UTF-8');
  return bytes.toString();
}

/**
 * Whoever runs such a message must start the next step. Run without that, it would leave its caller waiting for ever.
 */
function refuseWorkflow(embed: Fields, found: Partial<Message>): void {
  for (const [field, cause] of WORKFLOWS) {
    const steps = embed[field];
    if (!steps || (Array.isArray(steps) && steps.length === 0)) continue;
    found.followers = stepIds([embed.chain, embed.chord]).slice(0, MAX_FOLLOWERS);
    throw unsupported(cause, 'Sheaf starts no further steps, so call the task by itself or in a group');
  }
}

/** The ids in signatures. One that is itself a chain, a group or a chord has its own steps in its kwargs. */
function stepIds(steps: unknown): string[] {
  if (Array.isArray(steps)) return steps.flatMap(stepIds);
  if (typeof steps !== 'object' || steps === null) return [];
  const {
    options,
    kwargs,
    subtask_type: kind,
  } = steps as { options?: Fields; kwargs?: Fields; subtask_type?: unknown };
  const id = asName(options?.task_id);
  const inner = kind ? stepIds([kwargs?.tasks, kwargs?.header, kwargs?.body]) : [];
  return id === undefined ? inner : [id, ...inner];
}

function ownHeaders(headers: Fields, text: string): Fields | undefined {
  const names = Object.keys(headers).filter((name) => !CELERY_HEADERS.has(name));
  if (names.length === 0) return undefined;
  // The wrapper was read the quick way, which is exact for text only.
  const isText = names.every((name) => typeof headers[name] === 'string');
  const exact = isText ? headers : (parsePython(text) as { headers: Fields }).headers;
  return Object.fromEntries(names.map((name) => [name, exact[name]]));
}

/** To Celery, a time without an offset is in UTC, whatever the zone of its app. */
function readTime(value: unknown, what: string): number | undefined {
  if (value === undefined || value === null) return undefined;
  const ms = typeof value === 'string' ? DateTime.fromISO(value, { zone: 'utc' }).toMillis() : Number.NaN;
  if (Number.isNaN(ms)) throw malformed(`${what} is not an ISO time`);
  return ms;
}

function fieldsOf(value: unknown, what: string): Fields {
  if (typeof value !== 'object' || value === null || Array.isArray(value)) throw malformed(`${what} is not an object`);
  return value as Fields;
}

function unlessEmpty(fields: Fields): Fields | undefined {
  return Object.keys(fields).length > 0 ? fields : undefined;
}

function asName(value: unknown): string | undefined {
  return typeof value === 'string' && value.length <= 256 && PRINTABLE.test(value) ? value : undefined;
}
