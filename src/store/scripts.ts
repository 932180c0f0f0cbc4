// Every script on a task's keys, with its arguments and its reply. Each `entry` is a function in ./lua, which says what
// the script does. Times are on the task's clock, unless a comment says that they are on Redis's.
import type { CampaignAction, CampaignSpec, Refusal } from './campaigns.js';
import { flag, json, list, number, oneOf, optional, record, rows, script, text, type Values } from './contract.js';
import type { EarlierCopy, SentSettlement, StoredError } from './settlement.js';

/** Names one call, so that a copy of it changes nothing. A caller has one in flight, and numbers them upwards. */
const CALL = { caller: text, number };

/** The fields of requests that are sent together and become ready together. */
export const RUN = {
  count: number,
  lines: text,
  delayMs: optional(number),
  dueAtMs: optional(number),
  rank: optional(number),
};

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
  /** The task's rates, or its key's, apply. They have counted it at `spentAtMs`, which only the first reply has. */
  isLimited: flag,
  spentAtMs: optional(number),
  pieces: list(),
};

/** How far Redis had got when it answered, by which a worker later knows that it went back. */
const PROGRESS = { era: number, serial: number };

const SENDING = {
  ...CALL,
  maxWaiting: optional(number),
  /** A copy of these requests, whose fate is unknown, was sent no earlier than this. Below 0, it counts back from now. */
  sentAtMs: optional(number),
  /** For the result of a request that one of these replaces, unless a worker has said. */
  resultMs: optional(number),
};

const SENT = {
  nowMs: number,
  /** How many requests, from the first, were dealt with, unless it is all. `duplicates` may come after those. */
  handled: optional(number),
  duplicates: optional(list<number>()),
  isFirstCall: flag,
  /** Why a campaign did not take the rest. */
  refusal: optional(oneOf<Refusal>()),
};

export const enqueuePlain = script('enqueue', {
  entry: 'admit.enqueuePlain',
  addsWork: true,
  args: { ...CALL, count: number, lines: text, sentAtMs: SENDING.sentAtMs },
  reply: SENT,
});

export const enqueue = script('enqueue-runs', {
  entry: 'admit.enqueue',
  addsWork: true,
  args: { ...SENDING, runs: rows(RUN) },
  reply: SENT,
});

export const addToCampaign = script('campaign-add', {
  entry: 'admit.add',
  addsWork: true,
  args: { ...SENDING, campaign: optional(json<CampaignSpec>()), runs: rows(RUN) },
  reply: SENT,
});

export const steerCampaign = script('campaign-steer', {
  entry: 'tend.steer',
  /** A seal needs the whole `CampaignSpec`. */
  args: { action: oneOf<CampaignAction | 'sweep'>(), campaign: json<Pick<CampaignSpec, 'name'>>() },
  reply: { refusal: optional(oneOf<Refusal>()), isSweeping: flag, hasCallback: flag, mustWait: flag },
});

export const campaignChores = script('campaign-chores', {
  entry: 'tend.chores',
  args: {},
  /** `sweeping` names a campaign whose sweep the caller is to go on with. */
  reply: { hasMore: flag, sweeping: optional(text), hasCallback: flag },
});

export const readCampaigns = script('campaign-read', {
  entry: 'tend.read',
  args: { name: optional(text), before: optional(text), limit: number, isActive: optional(flag) },
  /** Each is JSON. */
  reply: { campaigns: list(), cursor: optional(text), hasCallback: flag },
});

export const campaignOutcomes = script('campaign-outcomes', {
  entry: 'outcomes.page',
  args: { name: text, cursor: text },
  /** It is empty for an unknown campaign. */
  reply: {
    cursor: optional(text),
    /** A cursor is good only while this stays the same. */
    scan: optional(text),
    /** A field and then its value; and the hash and then the JSON of each error that they name. */
    fields: optional(list()),
    errors: optional(list()),
  },
});

export const callBack = script('call-back', {
  entry: 'tend.callBack',
  args: { source: text, callbacks: rows({ serial: number, line: text }) },
  reply: {},
});

/** What a tick does. */
const TICK = {
  /** The request to add. Without one, a tick flushes. */
  line: optional(text),
  rank: optional(number),
  /** It is dropped while the request of the last tick has not ended. */
  skips: flag,
};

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
    ...TICK,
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

export const saveSchedule = script('schedule-save', {
  entry: 'saved.save',
  addsWork: true,
  /** The name of the task is published on `channel`. */
  args: { name: text, spec: text, timetable: text, call: text, task: text, channel: text },
  reply: {},
});

export const hasSchedule = script('schedule-has', {
  entry: 'saved.has',
  args: { name: text },
  reply: { isSaved: flag },
});

export const removeSchedule = script('schedule-remove', {
  entry: 'saved.remove',
  args: { name: text },
  reply: { wasSaved: flag },
});

export const dueSchedules = script('schedules-due', {
  entry: 'saved.due',
  args: {},
  /** On Redis's clock. Each schedule is its entry and then its call. With no wait, the task has no saved schedule. */
  reply: { nowMs: number, waitMs: optional(number), schedules: list() },
});

export const advanceSchedules = script('schedules-advance', {
  entry: 'saved.advance',
  addsWork: true,
  args: {
    /** Each applies only if its schedule still has this `version`, and has fired up to `ifUpToMs`. */
    ticks: rows({
      name: text,
      version: text,
      ifUpToMs: number,
      fires: flag,
      /** How far this worker knows it to have fired, which may be further than Redis does. */
      seenUpToMs: number,
      firedUpToMs: number,
      nextAtMs: number,
      ...TICK,
    }),
  },
  reply: { isHeld: flag },
});

export const savedSchedules = script('schedules-saved', {
  entry: 'saved.list',
  args: { cursor: text, first: optional(number) },
  /** A name and then its entry. */
  reply: { cursor: text, schedules: list() },
});

const WANTS = { count: number, urgent: number, rank: number, hasMore: flag, buffer: optional(text), atMs: number };

/** What the next batch needs of a task's shared limits; its buffer, if that is a key's; and when that was found. */
export type Wants = Values<typeof WANTS>;

/** What those limits allow. With a count of 0, it says which of them refused, and for how long. */
export interface Grant extends Pick<Wants, 'count' | 'urgent'> {
  asked: Wants;
  waitMs?: number;
  refusedBy?: string;
  isThrottled?: boolean;
}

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
    grant: optional(json<Grant>()),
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
    wants: optional(record(WANTS)),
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
    resent: optional(json<EarlierCopy>()),
    /** The requests that go back in bulk, in the order of the settlements' `lanes`. */
    members: list(),
  },
  /** The position of the first settlement that must be sent again in steps; and whether a take's lease had run out. */
  reply: { refused: optional(number), isLost: flag, hasCallback: flag, progress: record(PROGRESS) },
});

export const heartbeat = script('heartbeat', {
  entry: 'lease.heartbeat',
  args: { worker: text, leaseMs: number, info: text, seenSerial: number, isBlocked: flag },
  reply: {
    /** Redis had taken the worker for dead, or lost its data. */
    wasForgotten: flag,
    shouldTake: flag,
    shouldRecover: flag,
    shouldTend: flag,
    /** The `seenSerial`, if Redis has lost it. The worker must report. */
    lostSerial: optional(number),
  },
});

export const poll = script('poll', {
  entry: 'lease.poll',
  args: { worker: text, lastNumber: number, seenSerial: number, stuck: optional(text), held: list() },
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

/** The rates that apply to a batch: those of a worker's rule, and of the key with this buffer. */
const RATES = { rule: text, buffer: optional(text) };

export const pace = script('pace', {
  entry: 'limit.pace',
  args: { ...RATES, count: number, replacesAtMs: optional(number) },
  /** With no wait, the call can never start whole. */
  reply: { waitMs: optional(number), spentAtMs: optional(number) },
});

export const recount = script('recount', {
  entry: 'limit.recount',
  args: { ...RATES, count: number, spentAtMs: number },
  reply: {},
});

export const refund = script('refund', {
  entry: 'limit.refund',
  args: { ...RATES, startAtMs: number, spent: number, kept: number },
  reply: {},
});

export const throttle = script('throttle', {
  entry: 'limit.throttle',
  args: { restMs: number, buffer: optional(text) },
  reply: {},
});

export const endThrottle = script('end-throttle', {
  entry: 'limit.endThrottle',
  args: { buffer: optional(text) },
  reply: { sharedLimits: list() },
});

export const setKeyLimit = script('set-key-limit', {
  entry: 'limit.setForKey',
  /** The rates are JSON. */
  args: { buffer: text, rates: optional(text) },
  reply: {},
});

export const steer = script('steer', {
  entry: 'steer.set',
  /** A flush may be of one key's `buffer`. */
  args: { action: oneOf<'flush' | 'pause' | 'resume' | 'ask'>(), buffer: optional(text) },
  reply: {},
});

export const revoke = script('revoke', {
  entry: 'steer.revokeOnceReported',
  args: { id: text, resultMs: number },
  reply: { isRevoked: flag, hasCallback: flag, mustWait: flag },
});

export const forget = script('forget', { entry: 'steer.forget', args: { id: text }, reply: {} });

export const purge = script('purge', {
  entry: 'purge.task',
  /** `rule` is the caller's, if it has the task's definition. */
  args: {
    ...CALL,
    resultMs: number,
    rule: optional(json<{ ignoreResult: boolean }>()),
    buffer: optional(text),
    cursor: optional(text),
  },
  /** There is no cursor after the last step. */
  reply: { count: number, cursor: optional(text), waitMs: optional(number), hasCallback: flag },
});

/** Selects dead letters. */
const SELECTION = { group: optional(text), campaign: optional(text) };

export const clearDead = script('clear-dead', {
  entry: 'steer.clearDead',
  /** With `ids`, it clears those. Otherwise it goes through all letters, or those that are selected. */
  args: {
    ...CALL,
    ...SELECTION,
    replays: flag,
    includeMayHaveRun: flag,
    cursor: optional(text),
    /** How many ids the whole job has left, with these. */
    idsLeft: optional(number),
    ids: list(),
  },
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

/** Too many delayed requests have fallen due for one script to count. Each call counts more of them. */
const CATCHING_UP = { isBehind: flag };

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
    /** How many keys have requests in their buffer. */
    keys: number,
    paused: flag,
    /** Ready, in campaigns that are paused. */
    pausedWaiting: number,
    rest: optional(record({ reason: oneOf<'throttle' | 'rateLimit'>(), untilMs: number, limit: optional(text) })),
    restingKeyCount: number,
    restingKeys: list<[buffer: string, untilMs: number, reason: 'throttle' | 'keyLimit']>(),
    oldestReadyAtMs: optional(number),
    flushAtMs: optional(number),
    rule: text,
    /** For each live worker, its info and its stuck batches, as JSON. */
    workers: list<[info: string, stuck: string | null]>(),
    /** Those of the task's own rates. Each is the JSON of a `StoredWindow`. */
    windows: list(),
    campaignCount: number,
    activeCampaigns: number,
    skippedTicks: number,
    ...CATCHING_UP,
  },
});

export const backlog = script('backlog', {
  entry: 'inspect.waiting',
  args: { keyCount: number },
  reply: {
    nowMs: number,
    clockOffsetMs: number,
    byRank: list<number>(),
    keys: list<[buffer: string, count: number, ageMs: number, rank: number, restsUntilMs: number]>(),
    ...CATCHING_UP,
  },
});

export const workerOf = script('worker-of', {
  entry: 'inspect.workerOf',
  args: { id: text, before: optional(number) },
  /** With `before`, the search is to go on from there. */
  reply: { worker: optional(text), before: optional(number) },
});

/** What keeps a task from being forgotten. */
export type Obstacle = 'workers' | 'requests' | 'letters' | 'campaigns' | 'schedules' | 'outbox';

export const forgetTask = script('forget-task', {
  entry: 'forget.step',
  /** The names of the keys that are of no family. */
  args: { names: list() },
  reply: { refusal: optional(oneOf<Obstacle>()), hasMore: flag },
});

export const readDead = script('read-dead', {
  entry: 'inspect.deadLetters',
  /** Reads the letter with this `id`, or else a page. */
  args: { id: optional(text), ...SELECTION, before: optional(number), limit: number },
  /** Each letter is JSON and its line. `errors` has a hash, a group and the JSON of each error that they name. */
  reply: { letters: list<[details: string, line: string]>(), errors: list(), hasMore: flag },
});

export const deadGroups = script('dead-groups', {
  entry: 'inspect.deadGroups',
  args: { campaign: optional(text), limit: number },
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
  args: { ofCallbacks: flag, worker: text, delivered: optional(text) },
  /** With no page, `waitMs` is how long it is another worker's turn, if it is. */
  reply: { stamp: optional(text), messages: optional(list()), waitMs: optional(number) },
});

export const migrate = script('migrate', {
  entry: 'migrate.step',
  migrates: true,
  args: { resultMs: number },
  reply: { isCaughtUp: flag },
});
