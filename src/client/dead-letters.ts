import { checkOptions, checkValue, flag, is, pageSize } from '../batch/check.js';
import { type Contents, Envelope, readySince } from '../batch/envelope.js';
import type { ErrorRecord } from '../batch/errors.js';
import { inPairs, type Values } from '../store/contract.js';
import { SERIAL_DIGITS } from '../store/format.js';
import { clearDead, deadGroups, readDead } from '../store/scripts.js';
import type { TaskStore } from '../store/task-store.js';
import { campaignName } from './call.js';
import type { PendingCalls } from './pending-calls.js';
import { newCallerId } from './producer.js';

/** A request that failed. It is kept until it is replayed or removed. */
export interface DeadLetter<Args extends unknown[] = unknown[]> {
  id: string;
  /** The name of its campaign, if it was in one. */
  campaign: string | undefined;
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
  /** It failed because its worker died, shut down or reached a time limit, so its work may have been done. */
  mayHaveRun: boolean;
  /** A newer request has the same id or `collapseKey`. The letter is kept for the record, and every replay skips it. */
  superseded: boolean;
}

/** Some dead letters, newest first. */
export interface DeadLetterPage<Args extends unknown[] = unknown[]> {
  items: DeadLetter<Args>[];
  /** Gives the next page. There is none after the last. */
  cursor: string | undefined;
}

/** Selects dead letters: a list of ids, `'all'`, or an object with an error `group`, a `campaign` or both. */
export type DeadLetterSelection =
  readonly string[] | 'all' | { group: string; campaign?: string } | { group?: string; campaign: string };

const IDS_PER_CALL = 250;

/** Accepts the cursor of a list that is in the order of serials. */
export const serialCursor = is<string>(
  'the cursor of an earlier page',
  (value) => typeof value === 'string' && /^\d+$/.test(value) && value.length === SERIAL_DIGITS,
);

const text = is<string>('text', (value) => typeof value === 'string' && value !== '');
const FILTER_CHECKS = { group: text, campaign: campaignName };
const LIST_CHECKS = { limit: pageSize, cursor: serialCursor, ...FILTER_CHECKS };
const selection = is<DeadLetterSelection>('a list of ids, "all", { group } or { campaign }', (value) => {
  if (Array.isArray(value)) return value.every((id) => typeof id === 'string');
  const { group, campaign } = (value ?? {}) as { group?: unknown; campaign?: unknown };
  return value === 'all' || Boolean(group || campaign);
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

  /** Lists dead letters, newest first, in pages of `limit` (default 100). `group` and `campaign` filter them. */
  async list(
    options: { limit?: number; cursor?: string; group?: string; campaign?: string } = {},
  ): Promise<DeadLetterPage<Args>> {
    const { limit = 100, cursor, ...filter } = checkOptions(this.#where, options, LIST_CHECKS);
    return this.#read({ limit, ...filter, before: cursor === undefined ? undefined : Number(cursor) });
  }

  /** Gives the letter of one request, if it has one. */
  async get(id: string): Promise<DeadLetter<Args> | undefined> {
    return (await this.#read({ limit: 1, id: checkValue(this.#where, 'id', id, text) })).items[0];
  }

  /** Counts dead letters by kind of error, and gives the `limit` (default 20) commonest. `campaign` filters them. */
  async groups(options: { limit?: number; campaign?: string } = {}): Promise<{ group: string; count: number }[]> {
    const { limit = 20, campaign } = checkOptions(this.#where, options, { limit: pageSize, campaign: campaignName });
    const { groups } = await this.#pending.track(this.#store.run(deadGroups, { limit, campaign }));
    return inPairs(groups).map(([group, count]) => ({ group, count: Number(count) }));
  }

  /**
   * Queues dead letters again, with their retry counts reset. It skips those that are superseded or whose campaign was
   * cancelled. It also skips those that may have run, unless you pass `includeMayHaveRun`.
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

  async #read(query: Values<typeof readDead.args>): Promise<DeadLetterPage<Args>> {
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
    const ids = Array.isArray(which) ? [...new Set<string>(which)] : undefined;
    const filter = ids || which === 'all' ? {} : checkOptions(this.#where, which, FILTER_CHECKS);
    const call = { caller: newCallerId(), replays, includeMayHaveRun, ...filter };
    const total = { cleared: 0, skipped: 0 };
    let cursor: string | undefined;
    for (let number = 1, from = 0; !ids || from < ids.length; number++) {
      const args = {
        ...call,
        number,
        cursor,
        idsLeft: ids && ids.length - from,
        ids: ids?.slice(from, from + IDS_PER_CALL) ?? [],
      };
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
    campaign: envelope.campaign,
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
