// Celery's scripts, with their arguments and replies. Each `entry` is a function in ./lua.
import { flag, json, list, number, optional, record, rows, script, text } from '../store/contract.js';
import { RUN } from '../store/scripts.js';
import type { StoredError } from '../store/settlement.js';

const DELIVERY = {
  entry: 'deliver.portion',
  args: {
    chunk: text,
    /** Redis refuses the delivery after this time. */
    deadlineMs: number,
    /** How many of the chunk's messages for this task come before these. */
    from: number,
    maxWaiting: optional(number),
    /** Whether to admit them all, even past `maxWaiting`. */
    overfills: flag,
    resultMs: number,
    /** The fingerprints that earlier replies gave as `toCheck`, separated by spaces. See lua/seen.lua. */
    checked: text,
    runs: rows({
      ...RUN,
      rejection: optional(json<{ error: StoredError; caller: string | undefined }>()),
      /** One for each line, separated by spaces. */
      fingerprints: optional(text),
    }),
  },
  reply: {
    /** How many of the chunk's messages the task has by now, from this worker or another. */
    count: number,
    nowMs: number,
    /** How many more requests `maxWaiting` allows. */
    room: optional(number),
    toCheck: optional(text),
  },
};

export const deliver = script('celery-deliver', { ...DELIVERY, addsWork: true });
export const deliverWhenFull = script('celery-deliver-forced', DELIVERY);

export const retire = script('celery-retire', {
  entry: 'deliver.retire',
  args: { chunk: text, lastDeadlineMs: number },
  reply: {},
});

/** Has the marks and fingerprints of chunks from RabbitMQ deleted after `inMs`. */
export const retireSeen = script('celery-retire-seen', {
  entry: 'seen.retire',
  args: { inMs: number, chunks: list() },
  reply: {},
});

export const findRoom = script('celery-find-room', {
  entry: 'deliver.findRoom',
  addsWork: true,
  args: { maxWaiting: optional(number) },
  reply: { room: optional(number) },
});

export const revokeAll = script('celery-revoke', {
  entry: 'revokes.add',
  args: { resultMs: number, ids: list() },
  reply: {},
});

/** A queue's keys on Celery's broker. `lists` are Celery's own, and lua/chunks.lua explains the others. */
export const QUEUE = { state: text, current: text, staged: text, oversized: text, lists: list() };

const CHUNK = optional(record({ id: text, messages: list<Buffer>() }));

export const nextTurn = script('celery-next-turn', {
  entry: 'chunks.nextTurn',
  keys: QUEUE,
  args: {
    /** What a new chunk's id is made from. */
    random: text,
    worker: text,
    /** Without it, no chunk is given. */
    deadlineMs: optional(number),
    finished: text,
    finishedTasks: text,
    retired: text,
    /** The id of a staged chunk whose messages the worker has already, so that the reply can leave them out. */
    inHand: text,
  },
  reply: {
    waitMs: number,
    spent: optional(record({ id: text, tasks: json<string[]>(), lastDeadlineMs: number })),
    chunk: CHUNK,
    hasMore: flag,
  },
});

export const stage = script('celery-stage', {
  entry: 'chunks.stage',
  keys: QUEUE,
  args: { random: text, after: text },
  reply: { chunk: CHUNK },
});

export const renew = script('celery-renew', {
  entry: 'chunks.renew',
  keys: QUEUE,
  args: { worker: text, deadlineMs: number, chunk: text },
  reply: { isUnderWay: flag },
});

export const findList = script('celery-find-list', {
  entry: 'chunks.findList',
  keys: { lists: list() },
  args: {},
  reply: { name: optional(text) },
});

/** The keys are each message's list and then its mark. */
export const pushOnce = script('celery-push', {
  entry: 'push.once',
  keys: { listsAndMarks: list() },
  args: { markMs: number, listMs: optional(number), messages: list() },
  reply: { refused: list<number>() },
});

export const storeResults = script('celery-store', {
  entry: 'backend.store',
  addsWork: true,
  keys: { resultKeys: list() },
  args: { resultMs: number, stamp: number, results: list() },
  reply: {},
});

/** Celery's keys for a chord: its parts, its size, what was added to that, and its tree. The last is Sheaf's own. */
export const CHORD = { parts: text, size: text, added: text, tree: text, closer: text };

export const returnParts = script('celery-return-parts', {
  entry: 'chords.returnParts',
  addsWork: true,
  keys: CHORD,
  args: { keptMs: number, rows: rows({ name: text, index: text, start: text, member: text }) },
  /** Empty unless one of these parts was the chord's last. `closer` is then that part's name. */
  reply: { closer: optional(text), isUnordered: flag, tree: optional(text), members: optional(list<Buffer>()) },
});

export const hasPart = script('celery-has-part', {
  entry: 'chords.hasPart',
  keys: CHORD,
  args: { index: text, start: text },
  reply: { isReturned: flag },
});

export const tryWriting = script('celery-try-writing', {
  entry: 'backend.tryWriting',
  addsWork: true,
  keys: { absent: text },
  args: {},
  reply: {},
});
