import { isUtf8 } from 'node:buffer';
import { encodeReceived, MAX_ENCODED_BYTES } from '../batch/codec.js';
import { type Extras, FOREIGN_ID, formatLine, IGNORES_RESULT, RELAYED } from '../batch/envelope.js';
import type { Outgoing } from '../store/runs.js';
import type { CeleryCall, Message } from './message.js';
import { malformed, Rejection, tooLarge, unknownTask } from './rejection.js';

/** What a Celery message becomes in Sheaf: a request, or a dead letter. */
export interface Arrival extends Outgoing {
  /** It is a dead letter, for this reason. */
  readonly rejection?: Rejection;
  /** The ids under which callers are told of the rejection. */
  readonly callers?: readonly string[];
}

/** What the intake needs to know of a task. */
export interface TaskPolicy {
  readonly ignoreResult: boolean;
  readonly maxWaiting?: number | undefined;
}

/** A message, with what it was read from. */
export interface Source {
  readonly bytes: Buffer;
  readonly message: Message;
  /** Names the dead letter of a message that has no id. */
  readonly spareId: string;
}

/**
 * Turns a message into what is stored for it. It never throws.
 * @param policy Absent if the task is unknown.
 * @param hasBackend Whether outcomes have anywhere to go.
 */
export function toArrival(source: Source, policy: TaskPolicy | undefined, hasBackend: boolean): Arrival {
  const { bytes, message, spareId } = source;
  const { id = spareId, task = '', call } = message;
  const reject = (rejection: Rejection, line = formatLine(id, FOREIGN_ID, inert(bytes))): Arrival => {
    const callers = hasBackend && message.id !== undefined ? [id, ...message.followers] : [];
    return { id, flags: FOREIGN_ID, line, rejection, callers };
  };
  if (call instanceof Rejection) return reject(call);
  try {
    const relays = hasBackend && !call.ignoreResult && !policy?.ignoreResult;
    const flags = FOREIGN_ID + (relays ? RELAYED : '') + (call.ignoreResult ? IGNORES_RESULT : '');
    const line = requestLine(id, flags, call);
    if (line.length * 3 > MAX_ENCODED_BYTES && Buffer.byteLength(line) > MAX_ENCODED_BYTES) return reject(tooLarge());
    if (policy) return { id, flags, line, dueAtMs: call.etaMs };
    // It is kept as a request, so that it can be replayed once its task exists.
    const headers = { ...call.headers, celeryMessage: bytes.toString() };
    return reject(unknownTask(task), requestLine(id, flags, { ...call, headers }));
  } catch (error) {
    return reject(malformed((error as Error).message.replace(/\.$/, '')));
  }
}

function requestLine(id: string, flags: string, call: CeleryCall): string {
  const { args, kwargs, headers, retries, etaMs, expiresAtMs } = call;
  const extras: Extras = {};
  if (kwargs) extras.kwargs = encodeReceived(kwargs, 'kwargs');
  if (headers) extras.headers = encodeReceived(headers, 'headers');
  if (etaMs !== undefined) extras.sentAtMs = Date.now();
  if (expiresAtMs !== undefined) extras.expiresAtMs = expiresAtMs;
  const hasExtras = Object.keys(extras).length > 0;
  const attempt = retries > 0 ? { retries } : undefined;
  return formatLine(id, flags, encodeReceived(args, 'args'), hasExtras ? extras : undefined, attempt);
}

/**
 * A whole message, to be stored in the place of arguments. It is never a list, so a dead letter shows it as `raw`, and
 * a replay cannot run it. What Celery writes is kept as it is, and anything else is quoted.
 */
function inert(bytes: Buffer): string {
  if (!isUtf8(bytes)) return encodeReceived(bytes, 'the message');
  const text = bytes.toString();
  return text[0] === '{' && !/\p{Cc}/u.test(text) ? text : JSON.stringify(text);
}
