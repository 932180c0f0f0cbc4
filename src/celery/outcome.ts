import { hostname } from 'node:os';
import { Envelope, readySince } from '../batch/envelope.js';
import { parseResult, type State } from '../store/results.js';
import type { Fields } from './fields.js';
import { parseVerbatim } from './python-json.js';
import { UNKNOWN_TASK } from './rejection.js';
import type { Workflow } from './workflow.js';

// If Python has the module that an error names, it raises the real class, even SystemExit. No module has this name.
const NO_MODULE = 'sheaf-worker';
const CELERY_ERRORS = new Map([
  ['RevokedError', 'TaskRevokedError'],
  [UNKNOWN_TASK, 'NotRegistered'],
]);

/** How Sheaf's workers sign what they write for Celery. */
export const ORIGIN = `sheaf@${hostname()}`;

/** What a request carries for the relay, if its id is not enough. */
export interface Context {
  readonly workflow?: Workflow | undefined;
  /** The caller's queue for `rpc://` results. */
  readonly replyTo?: string | undefined;
  /** The queue that it came from. Present only with `resultExtended`. */
  readonly queue?: string;
  readonly ignoresResult?: boolean;
}

/** What became of a call, in Celery's terms. */
export interface CeleryOutcome extends Context {
  /** Identifies the outcome. It stays the same if its page is dispatched again. */
  readonly name: string;
  readonly id: string;
  readonly status: State;
  /** The value, or the exception. */
  readonly result: unknown;
  readonly traceback?: string | undefined;
  /** The fields of `result_extended`. */
  readonly extended?: Fields;
}

/** The first outcomes of a task's outbox. */
export interface Page {
  readonly task: string;
  /** When it was first read, in microseconds on Redis's clock. A later page has later outcomes. */
  readonly stamp: string;
  /** As lua/outbox.lua writes them. */
  readonly outcomes: readonly string[];
}

/** Reads the outcomes of a page. */
export function readPage({ task, stamp, outcomes }: Page): CeleryOutcome[] {
  return outcomes.map((text, index) => {
    const [idEnd, recordEnd] = [text.indexOf('\t'), text.indexOf('\n')];
    const record = text.slice(idEnd + 1, recordEnd < 0 ? undefined : recordEnd);
    const { state, value, error } = parseResult(record);
    const outcome: CeleryOutcome = {
      name: `${task}:${stamp}:${index}`,
      id: text.slice(0, idEnd),
      // A success with an error is one whose value could not be encoded. Celery reports that as a failure.
      status: state === 'SUCCESS' && error ? 'FAILURE' : state,
      result: error ? toException(error) : value,
      // An error that was stored without a stack now has one from this process, which would mislead.
      traceback: error && record.includes(',"stack":"') ? error.stack : undefined,
    };
    return recordEnd < 0 ? outcome : { ...outcome, ...readLine(text.slice(recordEnd + 1), task) };
  });
}

function readLine(line: string, task: string): Context & Pick<CeleryOutcome, 'extended'> {
  const envelope = new Envelope(line, readySince(0));
  const context = parseVerbatim(envelope.extras.celery ?? '{}') as Context;
  if (context.queue === undefined) return context;
  const { args, kwargs = {} } = envelope.open();
  const extended = { name: task, args, kwargs, worker: ORIGIN, retries: envelope.retries, queue: context.queue };
  return { ...context, extended };
}

/** An error as Celery stores it. */
export function toException({ name, message }: Pick<Error, 'name' | 'message'>): Fields {
  const known = CELERY_ERRORS.get(name);
  if (known) return celeryException(known, message);
  // Python makes a class of this name.
  return { exc_type: name.replace(/[^\p{L}\p{N}_]/gu, '_') || 'Error', exc_message: [message], exc_module: NO_MODULE };
}

/** One of Celery's own exceptions. */
export function celeryException(type: string, message: string): Fields {
  return { exc_type: type, exc_message: [message], exc_module: 'celery.exceptions' };
}
