import { checkOptions, checkValue, flag, is } from '../batch/check.js';
import { type Contents, Envelope, readySince } from '../batch/envelope.js';
import type { ErrorRecord } from '../batch/errors.js';
import { SERIAL_DIGITS } from '../store/format.js';
import { clearDead, deadGroups, readDead } from '../store/scripts.js';
import type { TaskStore } from '../store/task-store.js';
import type { PendingCalls } from './pending-calls.js';
import { newCallerId } from './producer.js';

/** A request that failed. It is kept until it is replayed or removed. */
export interface DeadLetter<Args extends unknown[] = unknown[]> {
  id: string;
  /** Empty if the request could not be read; `raw` then has what was stored. */
  args: Args;
  kwargs: Record<string, unknown>;
  headers: Record<string, unknown>;
  raw?: string;
  error: ErrorRecord;
  /** Its kind of error: the name and message, with ids, addresses and most numbers blanked. */
  group: string;
  retries: number;
  enqueuedAt: Date;
  failedAt: Date;
  /** A lost worker, a time limit or a shutdown ended it, so its work may have been done. */
  mayHaveRun: boolean;
  /** Its id has been accepted again since. It is kept for the record, and no replay sends it. */
  superseded: boolean;
}

/** Some dead letters, newest first. */
export interface DeadLetterPage<Args extends unknown[] = unknown[]> {
  items: DeadLetter<Args>[];
  /** Gives the next page. There is none after the last. */
  cursor: string | undefined;
}

/** Which dead letters: those with these ids, all, or all with one kind of error. */
export type DeadLetterSelection = readonly string[] | 'all' | { group: string };

const IDS_PER_CALL = 250;

const text = is<string>('text', (value) => typeof value === 'string' && value !== '');
const pageSize = is<number>(
  'a whole number from 1 to 1000',
  (value) => Number.isInteger(value) && Number(value) >= 1 && Number(value) <= 1000,
);
const LIST_CHECKS = {
  limit: pageSize,
  cursor: is<string>(
    'the cursor of an earlier page',
    (value) => typeof value === 'string' && /^\d+$/.test(value) && value.length === SERIAL_DIGITS,
  ),
  group: text,
};
const selection = is<DeadLetterSelection>('a list of ids, "all" or { group }', (value) => {
  if (Array.isArray(value)) return value.every((id) => typeof id === 'string');
  const group = (value as { group?: unknown } | null)?.group;
  return value === 'all' || (typeof group === 'string' && group !== '');
});

/** The failed requests of one task. */
export class DeadLetters<Args extends unknown[] = unknown[]> {
  readonly #store: TaskStore;
  readonly #where: string;
  readonly #pending: PendingCalls;

  /** @internal */
  constructor(store: TaskStore, where: string, pending: PendingCalls) {
    this.#store = store;
    this.#where = `${where}: deadLetters`;
    this.#pending = pending;
  }

  /** Gives a page of up to `limit` (100) letters, of one `group` if given. */
  async list(options: { limit?: number; cursor?: string; group?: string } = {}): Promise<DeadLetterPage<Args>> {
    const { limit = 100, cursor, group } = checkOptions(this.#where, options, LIST_CHECKS);
    return this.#read({ limit, group, before: cursor === undefined ? undefined : Number(cursor) });
  }

  /** Gives the letter of one request, if it has one. */
  async get(id: string): Promise<DeadLetter<Args> | undefined> {
    return (await this.#read({ limit: 1, id: checkValue(this.#where, 'id', id, text) })).items[0];
  }

  /** Counts the letters by kind of error, and gives the `limit` (20) commonest. */
  async groups(options: { limit?: number } = {}): Promise<{ group: string; count: number }[]> {
    const { limit = 20 } = checkOptions(this.#where, options, { limit: pageSize });
    const { groups } = await this.#pending.track(this.#store.run(deadGroups, { limit }));
    return groups.flatMap((group, at) => (at % 2 === 0 ? { group, count: Number(groups[at + 1]) } : []));
  }

  /**
   * Sends letters back to the buffer, with all their retries. It skips those that are superseded, and those that may
   * have run unless they are included.
   */
  async retry(
    which: DeadLetterSelection,
    options: { includeMayHaveRun?: boolean } = {},
  ): Promise<{ retried: number; skipped: number }> {
    const { includeMayHaveRun = false } = checkOptions(this.#where, options, { includeMayHaveRun: flag });
    const { cleared, skipped } = await this.#pending.track(this.#clear(which, true, includeMayHaveRun));
    return { retried: cleared, skipped };
  }

  /** Deletes letters, and gives how many. */
  async remove(which: DeadLetterSelection): Promise<number> {
    return (await this.#pending.track(this.#clear(which, false, true))).cleared;
  }

  async #read(query: { limit: number; id?: string; group?: string; before?: number }): Promise<DeadLetterPage<Args>> {
    const { letters, errors, hasMore } = await this.#pending.track(this.#store.run(readDead, query));
    let serial: string | undefined;
    const items = letters.map(([json, line]) => {
      const details: StoredLetter = JSON.parse(json);
      const errorAt = errors.indexOf(details.errorHash);
      serial = details.serial;
      return present<Args>(details, line, errors[errorAt + 1] as string, JSON.parse(errors[errorAt + 2] as string));
    });
    return { items, cursor: hasMore ? serial : undefined };
  }

  async #clear(
    which: DeadLetterSelection,
    replays: boolean,
    includeMayHaveRun: boolean,
  ): Promise<{ cleared: number; skipped: number }> {
    checkValue(this.#where, 'the selection', which, selection);
    const group = which !== 'all' && 'group' in which ? which.group : undefined;
    const ids = Array.isArray(which) ? [...new Set<string>(which)] : undefined;
    const call = { caller: newCallerId(), replays, includeMayHaveRun, group };
    const total = { cleared: 0, skipped: 0 };
    let cursor: string | undefined;
    for (let number = 1, from = 0; !ids || from < ids.length; number++) {
      const args = { ...call, number, cursor, ids: ids?.slice(from, from + IDS_PER_CALL) ?? [] };
      const step = await this.#store.run(clearDead, args, { replicated: true });
      total.cleared += step.cleared;
      total.skipped += step.skipped;
      from += step.seen;
      cursor = step.cursor;
      if (!cursor) break;
    }
    return total;
  }
}

/** A dead letter as lua/inspect.lua gives it. */
interface StoredLetter {
  name: string;
  serial: string;
  errorHash: string;
  failedAtMs: number;
  readyAtMs: number;
  mayHaveRun: boolean;
  isSuperseded: boolean;
}

function present<Args extends unknown[]>(
  { name, failedAtMs, readyAtMs, mayHaveRun, isSuperseded }: StoredLetter,
  line: string,
  group: string,
  error: ErrorRecord,
): DeadLetter<Args> {
  const envelope = new Envelope(line, readySince(readyAtMs));
  let contents: Contents & { raw?: string };
  try {
    contents = envelope.open();
  } catch {
    contents = { args: [], kwargs: {}, headers: {}, raw: line.slice(envelope.header.length + 1) };
  }
  return {
    id: name,
    ...contents,
    args: contents.args as Args,
    kwargs: contents.kwargs ?? {},
    headers: contents.headers ?? {},
    error,
    group,
    retries: envelope.retries,
    enqueuedAt: envelope.enqueuedAt,
    failedAt: new Date(failedAtMs),
    mayHaveRun,
    superseded: isSuperseded,
  };
}
