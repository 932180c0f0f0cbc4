import { unzipSync } from 'node:zlib';
import { MAX_ENCODED_BYTES } from '../batch/codec.js';
import { asName, decodeText, type Fields, fieldsOf, isTooDeep, readTime } from './fields.js';
import { parsePython, parseVerbatim } from './python-json.js';
import { malformed, Rejection, tooLarge, unsupported } from './rejection.js';
import type { Received, Wire } from './transport.js';
import { hasSteps, type Workflow } from './workflow.js';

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
  readonly priority: number | undefined;
}

/** A message from one of Celery's queues, as far as it could be read. */
export interface Message {
  task: string | undefined;
  id: string | undefined;
  /** The caller's queue for `rpc://` results. */
  replyTo: string | undefined;
  /** Absent if nothing follows it. */
  workflow: Workflow | undefined;
  call: CeleryCall | Rejection;
}

const CELERY_HEADERS = new Set(
  `lang task id shadow eta expires group group_index retries timelimit root_id parent_id argsrepr kwargsrepr origin
  ignore_result compression replaced_task_nesting stamped_headers stamps`.split(/\s+/),
);

// Python escapes all but ASCII, which makes text up to three times as long as Sheaf stores it.
const MAX_BODY_BYTES = 3 * MAX_ENCODED_BYTES;
// Sheaf stores times in thirteen digits.
const LATEST_ETA_MS = Date.UTC(2200, 0);

/** Reads a message of protocol 1 or 2. It never throws. */
export function readMessage(received: Received): Message {
  const message: Partial<Message> = { task: undefined, id: undefined, replyTo: undefined, workflow: undefined };
  try {
    message.call = readCall(received.unwrap(), message);
  } catch (error) {
    message.call = error instanceof Rejection ? error : malformed((error as Error).message);
  }
  return message as Message;
}

/** Fills in `found` as it reads, so that if it throws, the caller and the later steps can still be told. */
function readCall(wire: Wire, found: Partial<Message>): CeleryCall {
  const { headers } = wire;
  found.task = asName(headers.task);
  found.id = asName(headers.id) ?? asName(wire.correlationId);
  found.replyTo = typeof wire.replyTo === 'string' ? wire.replyTo : undefined;

  const text = readBody(wire);
  const body = parsePython(text);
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
  if (hasSteps(fieldsOf(embed ?? {}, 'the third part of its body'))) {
    const verbatim = parseVerbatim(text);
    found.workflow = readWorkflow((isProtocol2 ? (verbatim as unknown[])[2] : verbatim) as Fields, options);
  }

  if (!Array.isArray(args)) throw malformed('args is not a list');
  const retries = options.retries ?? 0;
  if (!Number.isSafeInteger(retries) || Number(retries) < 0) throw malformed('retries is not a count');
  const etaMs = readTime(options.eta, 'eta');
  if (etaMs !== undefined && etaMs >= LATEST_ETA_MS) throw malformed('eta is in the year 2200 or later');
  return {
    args,
    kwargs: unlessEmpty(fieldsOf(kwargs ?? {}, 'kwargs')),
    headers: ownHeaders(wire),
    retries: Number(retries),
    etaMs,
    expiresAtMs: readTime(options.expires, 'expires'),
    ignoreResult: options.ignore_result === true,
    priority: typeof wire.priority === 'number' ? wire.priority : undefined,
  };
}

/** The body as text. */
export function readBody({ body, contentType: type, headers: { compression }, keptIn }: Wire): string {
  if (keptIn) throw tooLarge(`it is kept in the list ${keptIn} of Celery's broker`);
  if (!body || typeof type !== 'string') throw malformed('it has no body, or no content type');
  if (type === 'application/x-python-serialize') {
    throw unsupported('is a pickle, which is never loaded', 'send it with serializer="json"');
  }
  if (type !== 'application/json') throw unsupported('is not JSON', `send it with serializer="json", not as ${type}`);
  if (compression && compression !== 'application/x-gzip') {
    throw unsupported('is not compressed with zlib', `send it with compression="zlib" or none, not as ${compression}`);
  }
  if (body.length > MAX_BODY_BYTES) throw tooLarge();
  return decodeText(compression ? inflate(body) : body);
}

function inflate(bytes: Buffer): Buffer {
  try {
    // Despite the name of its type, it is zlib's format, which gunzip does not read.
    return unzipSync(bytes, { maxOutputLength: MAX_BODY_BYTES });
  } catch (error) {
    throw error instanceof RangeError ? tooLarge() : error;
  }
}

function readWorkflow({ chain, chord, callbacks, errbacks }: Fields, options: Fields): Workflow {
  const { root_id: rootId, parent_id: parentId, group = options.taskset, group_index: groupIndex } = options;
  const workflow = { chain, chord, callbacks, errbacks, rootId, parentId, group, groupIndex };
  if (isTooDeep(workflow)) throw malformed('its workflow is nested too deeply');
  return workflow;
}

/** The names of the headers that are not Celery's. */
export function ownHeaderNames(headers: Fields): string[] {
  const names: string[] = [];
  for (const name in headers) if (!CELERY_HEADERS.has(name)) names.push(name);
  return names;
}

function ownHeaders({ headers, exactHeaders }: Wire): Fields | undefined {
  const names = ownHeaderNames(headers);
  if (names.length === 0) return undefined;
  const exact = names.some((name) => typeof headers[name] !== 'string') ? exactHeaders() : headers;
  return Object.fromEntries(names.map((name) => [name, exact[name]]));
}

function unlessEmpty(fields: Fields): Fields | undefined {
  return Object.keys(fields).length > 0 ? fields : undefined;
}
