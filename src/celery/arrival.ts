import { isUtf8 } from 'node:buffer';
import { encodeReceived, MAX_ENCODED_BYTES } from '../batch/codec.js';
import { type Extras, FOREIGN_ID, formatLine, IGNORES_RESULT, RELAYED, RELAYED_WHOLE } from '../batch/envelope.js';
import type { Outgoing } from '../store/runs.js';
import type { CeleryCall, Message } from './message.js';
import type { Context } from './outcome.js';
import { formatPython } from './python-json.js';
import { malformed, Rejection, tooLarge, unknownTask, unsupported } from './rejection.js';
import { checkWorkflow } from './steps.js';
import type { Received } from './transport.js';

/** What a Celery message becomes in Sheaf: a request, or a dead letter. */
export interface Arrival extends Outgoing {
  /** If it is to be a dead letter, the reason. */
  readonly rejection?: Rejection;
  /** For a rejection, the line from which the relay tells the caller. Absent if nobody can be told. */
  readonly caller?: string;
  readonly fingerprint: string | undefined;
}

/** What the intake needs to know of a task. */
export interface TaskPolicy {
  readonly ignoreResult: boolean;
  readonly maxWaiting?: number | undefined;
}

/** How the messages of one queue become requests. */
export interface Rules {
  readonly queue: string;
  /** Where results go, if anywhere. */
  readonly backend: 'redis' | 'rpc' | undefined;
  readonly resultExtended: boolean;
  /** If the transport may not send steps, what the user must change. */
  readonly cannotSend: string | undefined;
  /** Sheaf's rank for one of Celery's priorities, or nothing if Celery treats it like its default priority. */
  rankOf(priority: number): number | undefined;
}

/** A message, with what it was read from. */
export interface Reading {
  readonly received: Received;
  readonly message: Message;
  /** Names the dead letter of a message that has no id. */
  readonly spareId: string;
}

/**
 * Turns a message into what is stored for it. It never throws.
 * @param policy Absent if the task is unknown.
 */
export function toArrival(reading: Reading, policy: TaskPolicy | undefined, rules: Rules): Arrival {
  const { received, message } = reading;
  const { id = reading.spareId, task = '', call, workflow } = message;
  if (call instanceof Rejection) return rejected(reading, rules, call);
  try {
    if (workflow && rules.cannotSend) throw unsupported('has later steps, which Sheaf may not send', rules.cannotSend);
    if (workflow) checkWorkflow(workflow, rules.backend === 'redis');
    const wantsResult = rules.backend !== undefined && !call.ignoreResult && !policy?.ignoreResult;
    const context = contextOf(message, rules, wantsResult);
    const relay = context ? RELAYED + RELAYED_WHOLE : wantsResult ? RELAYED : '';
    const flags = FOREIGN_ID + relay + (call.ignoreResult ? IGNORES_RESULT : '');
    const line = requestLine(id, flags, call, context);
    if (line.length * 3 > MAX_ENCODED_BYTES && Buffer.byteLength(line) > MAX_ENCODED_BYTES) throw tooLarge();
    const rank = call.priority === undefined ? undefined : rules.rankOf(call.priority);
    if (policy) return { id, flags, line, dueAtMs: call.etaMs, rank, fingerprint: received.fingerprint };
    // It is kept as a request, so that it can be replayed once its task exists.
    const headers = { ...call.headers, celeryMessage: received.whole().toString() };
    return rejected(reading, rules, unknownTask(task), requestLine(id, flags, { ...call, headers }, context));
  } catch (error) {
    const rejection = error instanceof Rejection ? error : malformed((error as Error).message.replace(/\.$/, ''));
    return rejected(reading, rules, rejection);
  }
}

function rejected({ received, message, spareId }: Reading, rules: Rules, rejection: Rejection, kept?: string): Arrival {
  const { id = spareId } = message;
  const line = kept ?? formatLine(id, FOREIGN_ID, inert(received.whole()));
  const arrival = { id, flags: FOREIGN_ID, line, rejection, fingerprint: received.fingerprint };
  if (message.id === undefined || !(rules.backend || message.workflow)) return arrival;
  const celery = contextOf(message, { ...rules, resultExtended: false }, true);
  return { ...arrival, caller: formatLine(id, celery ? RELAYED_WHOLE : '', '[]', celery ? { celery } : undefined) };
}

/** What the relay needs to know of a request, if its id is not enough. */
function contextOf({ workflow, replyTo }: Message, rules: Rules, wantsResult: boolean): string | undefined {
  if (!workflow && !(wantsResult && (rules.backend === 'rpc' || rules.resultExtended))) return undefined;
  const context: Context = {
    ...(workflow && { workflow }),
    ...(rules.backend === 'rpc' && { replyTo }),
    ...(rules.resultExtended && { queue: rules.queue }),
    ...(!wantsResult && { ignoresResult: true }),
  };
  return formatPython(context);
}

function requestLine(id: string, flags: string, call: CeleryCall, context: string | undefined): string {
  const { args, kwargs, headers, retries, etaMs, expiresAtMs } = call;
  const extras: Extras = {};
  if (kwargs) extras.kwargs = encodeReceived(kwargs, 'kwargs');
  if (headers) extras.headers = encodeReceived(headers, 'headers');
  if (etaMs !== undefined) extras.sentAtMs = Date.now();
  if (expiresAtMs !== undefined) extras.expiresAtMs = expiresAtMs;
  if (context) extras.celery = context;
  const hasExtras = Object.keys(extras).length > 0;
  const attempt = retries > 0 ? { retries } : undefined;
  return formatLine(id, flags, encodeReceived(args, 'args'), hasExtras ? extras : undefined, attempt);
}

/**
 * A whole message, as text to store in place of a request's arguments. The text is never a JSON list, so a dead letter
 * shows it as `raw`, and a replay cannot run it. A message in Celery's format is kept as it is, and any other is quoted.
 */
function inert(bytes: Buffer): string {
  if (!isUtf8(bytes)) return encodeReceived(bytes, 'the message');
  const text = bytes.toString();
  return text[0] === '{' && !/\p{Cc}/u.test(text) ? text : JSON.stringify(text);
}
