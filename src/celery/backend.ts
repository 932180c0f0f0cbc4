import { isFinal, parseResult } from '../store/results.js';
import { formatPython } from './python-json.js';
import { UNKNOWN_TASK } from './rejection.js';
import { storeResults } from './scripts.js';
import type { CeleryServer } from './server.js';

// Python raises the real class for a module that it has, even SystemExit. No module can have this name.
const NO_MODULE = 'sheaf-worker';
const CELERY_ERRORS = new Map([
  ['RevokedError', 'TaskRevokedError'],
  [UNKNOWN_TASK, 'NotRegistered'],
]);

/** The first outcomes of a task's outbox. */
export interface Page {
  /** When it was first read, in microseconds on Redis's clock. A later page has later outcomes. */
  readonly stamp: string;
  /** Each is an id, a tab and a result record. */
  readonly outcomes: readonly string[];
}

/** Celery's result backend. */
export class Backend {
  constructor(
    readonly server: CeleryServer,
    private readonly keyPrefix: string,
    private readonly resultExpiresMs: number,
  ) {}

  /** Stores the outcomes of a page in Celery's format, and wakes those who wait for them. */
  async store({ stamp, outcomes }: Page): Promise<void> {
    const doneAt = new Date(Number(stamp) / 1000);
    // Of several outcomes for one id, the last stands.
    const results = new Map<string, string>();
    for (const outcome of outcomes) {
      const idEnd = outcome.indexOf('\t');
      const id = outcome.slice(0, idEnd);
      const meta = { sheaf_stamp: BigInt(stamp), ...toMeta(outcome.slice(idEnd + 1), doneAt), task_id: id };
      results.set(`${this.keyPrefix}celery-task-meta-${id}`, formatPython(meta));
    }
    const args = { resultMs: this.resultExpiresMs, stamp: Number(stamp), results: [...results.values()] };
    await this.server.run(storeResults, { resultKeys: [...results.keys()] }, args);
  }
}

function toMeta(record: string, doneAt: Date): object {
  const { state, value, error } = parseResult(record);
  return {
    // Celery has no success without its value. It reports a value that it cannot encode as a failure too.
    status: state === 'SUCCESS' && error ? 'FAILURE' : state,
    result: error ? toException(error) : value,
    // An error that was stored without a stack has been given this process's, which would only mislead.
    traceback: error && record.includes(',"stack":"') ? error.stack : null,
    children: [],
    date_done: isFinal(state) ? doneAt : null,
  };
}

function toException({ name, message }: Error): object {
  const known = CELERY_ERRORS.get(name);
  return {
    // Python makes a class of this name.
    exc_type: known ?? (name.replace(/[^\p{L}\p{N}_]/gu, '_') || 'Error'),
    exc_message: [message],
    exc_module: known ? 'celery.exceptions' : NO_MODULE,
  };
}
