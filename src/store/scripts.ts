// Every script on a task's keys, with its arguments and its reply. Each `entry` is a function in ./lua, which says what
// the script does. Times are on the task's clock, unless a comment says that they are on Redis's.
import { flag, json, list, number, oneOf, optional, record, rows, script, text } from './contract.js';
import type { SentSettlement, StoredError } from './settlement.js';

/** Names one call, so that a copy of it changes nothing. A caller has one in flight, and numbers them upwards. */
const CALL = { caller: text, number };

/** The fields of requests that are sent together and become ready together. */
export const RUN = { count: number, lines: text, delayMs: optional(number), dueAtMs: optional(number) };

/** The fields of a take. `take.ts` reads them. */
export const TAKE = {
  id: text,
  serial: number,
  nowMs: number,
  clockOffsetMs: number,
  isPartition: flag,
  acksLate: flag,
  ignoreResult: flag,
  reportsVersion: number,
  pieces: list(),
};

/** How far Redis had got when it answered, by which a worker later knows that it went back. */
const PROGRESS = { era: number, serial: number };

export const enqueue = script('enqueue', {
  entry: 'admit.enqueue',
  addsWork: true,
  args: {
    ...CALL,
    maxWaiting: optional(number),
    /** How long ago a copy of these requests was sent, whose fate is unknown. */
    sentAgoMs: optional(number),
    runs: rows(RUN),
  },
  /** How many requests, from the first, were dealt with; and the positions of the duplicates among them. */
  reply: { handled: number, duplicates: optional(list<number>()), isFirstCall: flag },
});

export const tick = script('tick', {
  entry: 'schedule.tick',
  addsWork: true,
  args: {
    name: text,
    spec: text,
    leaseMs: number,
    /** The latest `firedUpToMs` that this worker has seen. */
    seenUpToMs: number,
    /** Fires, or rewinds, only if `firedUpToMs` is still this. */
    ifUpToMs: optional(number),
    rewinds: flag,
    /** The request to add. Without one, a tick flushes. */
    line: optional(text),
  },
  /** On Redis's clock. */
  reply: { nowMs: number, firedUpToMs: number, isNew: flag },
});

export const schedules = script('schedules', {
  entry: 'schedule.list',
  /** With `sweeps`, it retires the schedules that no worker follows and that are not `inCode`. */
  args: { sweeps: flag, inCode: list() },
  /** Each is JSON. */
  reply: { schedules: list() },
});

export const take = script('take', {
  entry: 'take.next',
  args: {
    worker: text,
    number,
    leaseMs: number,
    rule: text,
    slots: number,
    /** The most memory that the take may need in the worker. */
    memory: number,
    /** The worker will hear a wake while it runs these batches. */
    isAlert: flag,
    seenSerial: number,
  },
  reply: {
    /** The number was used before, or the worker is unknown. Nothing was done. */
    isRefused: flag,
    /** When to take again: 0 for at once. Without it, the worker waits for a wake. */
    dueInMs: optional(number),
    take: optional(record(TAKE)),
    /** What must come before a take can succeed. */
    needs: optional(oneOf<'report' | 'migration' | 'recovery'>()),
    neededMemory: optional(number),
    progress: optional(record(PROGRESS)),
  },
});

export const reclaim = script('reclaim', {
  entry: 'take.reclaim',
  args: { worker: text, number, leaseMs: number, rule: text, isOnCluster: flag },
  /** A take that is lost may not be run. Handing its requests back undoes their provisional failure. */
  reply: { take: optional(record(TAKE)), isLost: flag },
});

export const recover = script('recover', {
  entry: 'take.recover',
  args: { leaseMs: number, ownPartition: optional(text) },
  reply: {
    take: optional(record(TAKE)),
    /** The indexes of the requests that have their outcome. */
    settled: optional(list<number>()),
    /** The index of the request that was running alone. */
    alone: optional(number),
    /** The owner is alive, and only slow to partition the take. */
    isStalled: flag,
  },
});

export const settle = script('settle', {
  entry: 'settle.apply',
  args: {
    resultMs: number,
    errors: json<StoredError[]>(),
    settlements: json<SentSettlement[]>(),
    /** The requests that go back in bulk, in the order of the settlements' `lanes`. */
    members: list(),
  },
  /** The position of the first settlement that must be sent again in steps; and whether a take's lease had run out. */
  reply: { refused: optional(number), isLost: flag, progress: record(PROGRESS) },
});

export const heartbeat = script('heartbeat', {
  entry: 'lease.heartbeat',
  args: { worker: text, leaseMs: number, info: text, seenSerial: number, isBlocked: flag },
  reply: {
    /** Redis had taken the worker for dead, or lost its data. */
    wasForgotten: flag,
    shouldTake: flag,
    shouldRecover: flag,
    /** The `seenSerial`, if Redis has lost it. The worker must report. */
    lostSerial: optional(number),
  },
});

export const poll = script('poll', {
  entry: 'lease.poll',
  args: { worker: text, lastNumber: number, stuck: optional(text), held: list() },
  /** Every request that was ready before `endedBeforeMs` has ended. */
  reply: { endedBeforeMs: number, hasMoreToSweep: flag },
});

export const stepAside = script('step-aside', {
  entry: 'lease.stepAside',
  args: { worker: text, reason: oneOf<'busy' | 'stopping' | 'leaving'>(), seenSerial: number },
  /** The worker has not left. */
  reply: { mustReport: flag },
});

export const report = script('report', {
  entry: 'rollback.report',
  args: {
    worker: text,
    seenSerial: number,
    ran: optional(text),
    ranUpToMs: number,
    /** The locks of the takes that it is running, each with an unused take id to hold it if Redis has lost the take. */
    locks: json<{ take: string; name: string; holder: string }[]>(),
  },
  /** `keptUpToMs` is on Redis's clock, and 0 if Redis lost all of the task. */
  reply: { keptUpToMs: number, progress: record(PROGRESS) },
});

export const reports = script('reports', {
  entry: 'rollback.reports',
  args: {},
  /** Each is JSON. */
  reply: { reports: list() },
});

export const pace = script('pace', {
  entry: 'limit.pace',
  args: { rule: text, count: number, replaces: optional(text) },
  reply: { waitMs: number },
});

export const refund = script('refund', {
  entry: 'limit.refund',
  args: { start: text, count: number, isWhole: flag },
  reply: {},
});

export const steer = script('steer', {
  entry: 'steer.set',
  args: { action: oneOf<'flush' | 'pause' | 'resume'>() },
  reply: {},
});

export const revoke = script('revoke', {
  entry: 'steer.revoke',
  args: { id: text, resultMs: number },
  reply: { isRevoked: flag },
});

export const forget = script('forget', { entry: 'steer.forget', args: { id: text }, reply: {} });

export const purge = script('purge', {
  entry: 'steer.purge',
  /** `rule` is the caller's, if it has the task's definition. */
  args: { ...CALL, resultMs: number, rule: optional(json<{ ignoreResult: boolean }>()), cursor: optional(text) },
  /** There is no cursor after the last step. */
  reply: { count: number, cursor: optional(text) },
});

export const clearDead = script('clear-dead', {
  entry: 'steer.clearDead',
  /** With `ids`, it clears those. Otherwise it goes through all letters, or those of `group`. */
  args: { ...CALL, replays: flag, includeMayHaveRun: flag, group: optional(text), cursor: optional(text), ids: list() },
  reply: { cleared: number, skipped: number, seen: number, cursor: optional(text) },
});

export const lookUp = script('look-up', {
  entry: 'inspect.lookUp',
  /** Without `withStages`, each request that Sheaf holds is called waiting. */
  args: { withStages: flag, ids: list() },
  reply: {
    /** For each id, as far as 4 MB go: 'waiting', 'running', a due time on Redis's clock, or '' if it is not held. */
    stages: list<string | number>(),
    /** The stored result of each, or ''. */
    records: list(),
    /** The hash and then the JSON of each error that the records name. */
    errors: list(),
    /** Absent while Redis may not know of every request that is running. */
    era: optional(number),
  },
});

export const inspect = script('inspect', {
  entry: 'inspect.counts',
  args: {},
  reply: {
    nowMs: number,
    clockOffsetMs: number,
    waiting: number,
    delayed: number,
    running: number,
    dead: number,
    /** How many keys have requests in their lane. */
    keys: number,
    paused: flag,
    rateLimited: flag,
    oldestReadyAtMs: optional(number),
    flushAtMs: optional(number),
    rule: text,
    /** For each live worker, its info and its stuck batches, as JSON. */
    workers: list<[info: string, stuck: string | null]>(),
  },
});

export const readDead = script('read-dead', {
  entry: 'inspect.deadLetters',
  /** Reads the letter with this `id`, or else a page. */
  args: { id: optional(text), group: optional(text), before: optional(number), limit: number },
  /** Each letter is JSON and its line. `errors` has a hash, a group and the JSON of each error that they name. */
  reply: { letters: list<[details: string, line: string]>(), errors: list(), hasMore: flag },
});

export const deadGroups = script('dead-groups', {
  entry: 'inspect.deadGroups',
  args: { limit: number },
  /** A group and then its count, commonest first. */
  reply: { groups: list() },
});

export const history = script('history', {
  entry: 'history.read',
  args: { minutes: number },
  /** On Redis's clock; and the fields and values of each minute's hash, oldest first. */
  reply: { nowMs: number, minutes: list<string[]>() },
});

export const outboxPage = script('outbox-page', {
  entry: 'outbox.nextPage',
  args: { worker: text, delivered: optional(text) },
  /** With no page, `waitMs` is how long it is another worker's turn, if it is. */
  reply: { stamp: optional(text), messages: optional(list()), waitMs: optional(number) },
});

export const migrate = script('migrate', {
  entry: 'migrate.step',
  migrates: true,
  args: { resultMs: number },
  reply: { isCaughtUp: flag },
});
