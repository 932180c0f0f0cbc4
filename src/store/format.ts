// What TypeScript and Lua must agree on. Lua reads these through `require('format')` and `require('keys')`, and the
// build refuses a name that is not here. docs/architecture.md says what each key holds.

/** The names of a task's keys and channels, after its base. One that ends in a colon starts a family. */
export const KEYS = {
  meta: 'meta',
  /**
   * It never exists. A Cluster refuses a call with a missing key while its slot moves, so no script sees half a task.
   */
  absent: 'absent',

  stream: 'lane',
  laneStream: 'lane:',
  parked: 'parked',
  packs: 'parked-packs',
  retryAges: 'retry-ages',
  lanes: 'lanes',
  laneList: 'lane-list',
  laneTurns: 'lane-turns',
  laneAges: 'lane-ages',
  laneDues: 'lane-dues',
  buffers: 'buffers',
  bufferCounts: 'buffer-counts',
  bufferBytes: 'buffer-bytes',
  bufferAges: 'buffer-ages',
  bufferFlushes: 'buffer-flushes',
  bufferArrivals: 'buffer-arrivals',
  bufferRests: 'buffer-rests',
  restsToReview: 'rests-to-review',
  marks: 'key-marks',
  markEnds: 'key-mark-ends',
  round: 'round:',
  locks: 'locks',

  blocks: 'blocks',
  places: 'places',
  claims: 'claims',
  claimEnds: 'claim-ends',
  noRetry: 'no-retry',
  collapses: 'collapses',

  takes: 'open-takes',
  takeText: 'take-text:',
  takeState: 'take-state:',
  orphans: 'lost-takes',
  leases: 'leases',
  worker: 'worker:',
  idle: 'idle',
  reports: 'reports',

  result: 'result:',
  error: 'error:',
  letters: 'letters',
  letterIds: 'letter-ids',
  letterRuns: 'letter-runs',
  letterGroups: 'letter-groups',
  campaignLetterGroups: 'letter-groups:',
  letterErrors: 'letter-errors',
  letterErrorUses: 'letter-error-uses',
  outbox: 'outbox',
  outboxPage: 'outbox-page',

  campaigns: 'campaigns',
  campaignNames: 'campaign-names',
  campaignOrder: 'campaign-order',
  activeCampaigns: 'campaigns-active',
  campaignCallbacks: 'campaign-callbacks',
  campaignChores: 'campaign-chores',
  campaignStops: 'campaign-stops',
  cancelledCampaigns: 'letters-cancelled',
  outcomes: 'outcomes:',
  callbacks: 'callbacks',
  callbacksPage: 'callbacks-page',
  callbackMarks: 'callback-marks',

  receipt: 'receipt:',
  celeryChunk: 'celery-chunk:',
  celerySeen: 'celery-seen',
  celerySeenIn: 'celery-seen:',
  celerySeenEnds: 'celery-seen-ends',
  celeryRevoked: 'celery-revoked',
  celeryCopies: 'celery-copies',
  meter: 'meter',
  keyMeter: 'meter:',
  keyLimits: 'key-limits',
  /** The one key of a shared limit, beside its `meta`. */
  limit: 'limit',
  expiries: 'expiries',
  history: 'history:',
  schedules: 'schedules',
  savedSchedules: 'saved-schedules',
  savedCalls: 'saved-calls',
  savedLooks: 'saved-looks',
  /** The claim on an own id in format 1. These cannot be listed, so they are read until they have expired. */
  oldClaim: 'id:',

  wakeChannel: 'wake:',
  resultsChannel: 'results',
  outboxChannel: 'outbox',
  campaignsChannel: 'campaigns',
} as const;

/**
 * The fields of the state in a task's `meta` hash, under the Lua module that changes them. Times are on the task's
 * clock.
 */
export const META = {
  task: {
    maxWaiting: 'the limit in the stored rule, for callers that know the task only by name',
    ruleRank: 'the priority in the stored rule, for those callers too',
    quietMs: 'the quiet period in the stored rule',
    lastSerial: 'the last serial that was given out',
    seenAt: 'the time of the last change',
    clockOffset: "how far the task's clock is ahead of Redis's, which has stepped back by that much",
    era: 'the first serial since the keys were made, or since Redis may have gone back in time',
    eraAt: 'when that was noticed',
    keptUpTo: "the last change before that, on Redis's clock",
    isHeld: 'takes wait until the workers have said what they ran',
  },
  stream: {
    streamed: 'requests in the stream',
    streamedBytes: 'their size',
    largestEntry: 'no entry is larger',
    head: 'every lower serial has left the stream',
    headBytes: 'how much of the first entry has left',
  },
  ids: {
    runBlock: 'the block of the newest run of ids, whose log does not have that run yet',
    runSlot: 'its first slot',
    runSerial: 'its first serial',
    runCount: 'its length',
    runTag: 'the tag of its lane, unless that is the main one',
  },
  parked: {
    largestParked: 'no member of parked is larger',
    packs: 'members of parked-packs',
    retried: 'members of retry-ages',
  },
  lanes: {
    others: "ready requests in the other lanes of the task's own buffer",
    othersBytes: 'their size',
    othersStreamed: 'requests in the streams of all other lanes',
    aside: 'ready requests in lanes that are set aside',
    high: 'ready requests of high priority, in any lane',
    low: 'the same for low priority',
    flushedUpTo: "what was ready in the task's own buffer by this time is due, since a campaign was sealed",
    arrivedAt: "when the last request became ready in the task's own buffer",
    latestDueAt: 'no delayed request is due later',
    due: 'parked requests of the main lane that are counted as ready',
    dueBytes: 'their size',
    nextDueAt: 'with the next field, where the requests that are not yet counted begin',
    nextDueSerial: 'see nextDueAt',
  },
  turns: {
    laneCount: 'fields of lanes',
    lanesDueAt: 'the first `nextDueAt` of a lane that has a record and is not set aside',
    lastTurn: 'the last turn that was given out',
    turn: 'that of the main lane',
  },
  keyed: {
    keyed: 'requests in the buffers of keys',
    flushedKeys: 'members of buffer-flushes',
    leastListedBytes: 'smaller keys are left out of buffer-bytes',
    listingAt: 'the cursor of the scan that adds the keys which are missing there, since that size was lowered; or 0',
    firstRestEnd: 'the lowest score in buffer-rests',
    restedUnder: 'the `keyLimit` under which those keys were found to be at their limit',
    reviewedAt: 'when all resting keys were last to be looked at again',
    isReviewing: 'some of those are left, in rests-to-review',
  },
  marks: { hasMarks: 'key-marks is not empty' },
  purge: { purgedUpTo: 'no purge is about a higher serial' },
  take: {
    carefulFor: 'so many requests are still to be partitioned in small takes, since a worker died with a large one',
    sharedUntil: 'a shared limit has no room before this',
    sharedRank: 'for a batch of this rank, or a less urgent one',
    sharedBy: 'the name of that limit',
    isSharedThrottled: 'it is resting, not full',
    sharedAskedAt: 'when it was asked',
    sharedChangedAt: 'a refusal that was asked for by this time is out of date',
  },
  campaigns: {
    campaignCount: 'fields of campaigns',
    stopping: 'members of campaign-stops',
    resultMs: 'the `resultExpires` of the worker that settled last',
    replayer: 'the caller of that replay',
    replayingUntil: 'a replay is under way, unless it makes no step by this time',
  },
  history: { peakPoint: 'the point of history that was written last', peak: 'the backlog that it has' },
  schedule: { skippedTicks: 'how many ticks were ever dropped, of all schedules' },
  outbox: { hasCallbacks: 'the list of callbacks may not be empty' },
  select: {
    isPaused: 'no batch starts',
    flushedAt: 'what was ready by this time is due',
    partitionGoal: 'with a rank after it: the pass of partitioning that is under way ends at this time',
    partitionedUpTo: 'with a rank after it: all that was ready by this time, and is that urgent, is under its key',
    partitionCount: 'how many takes have been partitioned',
    partitionRank: 'the rank of the most urgent request in the last of them',
    partitionLastRank: 'and of the least urgent',
    awaitedPartition: 'less urgent keys wait for the take with this count',
  },
  takes: {
    lockCount: 'fields of locks',
    partition: 'the take that is being partitioned',
    partitionAt: 'when it was taken, or last had some of its requests moved',
  },
  wake: {
    timerAt: 'a worker has been told to look by this time',
    keeper: 'the worker that holds the timer, or 0',
    busyUntil: 'no batch can start before this, for a rate limit or an exclusive batch',
  },
  limit: {
    restUntil: 'the task was throttled',
    keysRestUntil: 'no key is throttled after this',
    keyLimitCount: 'fields of key-limits',
  },
  lease: { beatAt: 'the last heartbeat of any worker', awakeAt: 'the first heartbeat after a silence' },
  rollback: {
    lossAt: 'when a worker last showed that a write was lost',
    reportsVersion: 'changes with the reports key',
    reportsUpTo: 'no report is about a later request',
    ranUpTo: 'by the reports that have been swept, workers had run requests that were ready up to this time',
  },
  migrate: {
    migration: 'MOVING or WAITING, while there is data in format 1',
    oldRunning: 'the requests that old workers are running',
    hasOldClaims: 'all that waited in format 1 has been moved; see KEYS.oldClaim',
  },
} as const;

/** The version of the stored format. */
export const VERSION = 2;

/** Later than any time, and more than any count. */
export const NEVER = 9e15;

/** Stands for `flushEvery: Infinity` in a stored rule, and the most requests that a batch then has. */
export const UNLIMITED = 1e9;
export const LARGEST_BATCH = 100_000;

/**
 * The states of a migration: calls wait while data is moved, and only takes wait while old workers end their batches.
 */
export const MOVING = 1;
export const WAITING = 2;

/** The digits of a time and of a serial, where text is sorted or cut by them. */
export const TIME_DIGITS = 13;
export const SERIAL_DIGITS = 16;

/** The name of a task's own buffer. That of a key is the key as JSON, and so sorts after it. */
export const MAIN_BUFFER = '!';

/** Ends the name of a buffer's plain lane, which has normal priority and no campaign. See lua/tags.lua. */
export const PLAIN_TAG = '2/';
export const MAIN_LANE = MAIN_BUFFER + PLAIN_TAG;

/** Parts the scores of a sorted set, such as one band for each priority. No time, count or size reaches it. */
export const BAND = 1e14;

/**
 * The layouts of a key's record and a lane's, as Lua's `struct` spells them. Most need only the short form.
 * lua/keyed.lua and lua/turns.lua name the fields.
 */
export const SHORT_KEY_RECORD = '<i4i6i7';
export const KEY_RECORD = `${SHORT_KEY_RECORD}Bi4i6i7i7i7i7`;
export const SHORT_LANE_RECORD = '<Bi7i7i4i6';
export const LANE_RECORD = `${SHORT_LANE_RECORD}i7i7i4i6i4i7i4`;

/** The same for the summary of an open take, in lua/takes.lua. */
export const TAKE_RECORD = '<i4i7i7B';

/** The band of the keys that are resting, which comes after that of every priority. */
export const RESTING = 4;

/** The default of `abandonAfter`. */
export const ABANDON_MS = 86_400_000;

/** Starts the field of a campaign's outcomes that is about a block of ids. */
export const BLOCK_MARK = '\t';

/** Starts the line that heads each batch in a take. */
export const BATCH_MARK = '\x1c';

/** In the place of a trigger there: each request that follows is a full batch. */
export const EACH_A_BATCH = 'each';

/** How many delayed requests share a member of `parked`, if they share one at all; and what ends its mark. */
export const PACK_COUNT = 10;
export const PACK_MARK = '*';

/** An id that Sheaf made is its block, a dot, and its slot in two hex digits. */
export const BLOCK_LENGTH = 20;
export const ID_LENGTH = BLOCK_LENGTH + 3;

/** Stands in a result, before a hash, in the place of an error that is stored once. */
export const ERROR_MARK = '@';

/** Redis remembers a caller's last call for at least this long. */
export const RECEIPT_MS = 3_600_000;

/** How many serials a page of a worker's report is about. */
export const REPORT_PAGE_BITS = 4_096;

/** How often a call that waits for those reports asks again. */
export const REPORTS_POLL_MS = 100;

/** Lengthens each window of a rate limit, since a handler starts a little after its take. */
export const RATE_MARGIN_MS = 50;

/** The length of one point of history. */
export const POINT_MS = 10_000;

/** A worker's memory for a batch is reckoned as so many bytes for each request, and for each stored byte. */
export const MEMORY_PER_REQUEST = 400;
export const MEMORY_PER_BYTE = 4;

export {
  COLLAPSES,
  FOREIGN_ID,
  IGNORES_RESULT,
  IN_CAMPAIGN,
  KEEPS_RESULT,
  OWN_ID,
  RELAYED,
  RELAYED_WHOLE,
  RENAMED,
  REPLAYED,
} from '../batch/envelope.js';
export { HIGH, LOW, NORMAL } from '../batch/priority.js';
