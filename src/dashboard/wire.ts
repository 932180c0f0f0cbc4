// What the server sends and the page reads. It imports nothing, as it is compiled for both Node.js and the browser.
// Durations are seconds. Where a name is that of a field in the library, it means the same.

/** A `Date` on the server, and so its text on the page. */
export type Time = Date | string;

/** How urgent a request is. */
type Priority = 'high' | 'normal' | 'low';

/** How much of one window of a limit is used. */
export interface WindowView {
  of: 'requests' | 'batches';
  rate: string;
  count: number;
  used: number;
  freeAt: Time | null;
}

/** How a task is flushed and limited. */
export interface RuleView {
  flushEvery: number | null;
  flushInterval: number;
  keyed: boolean;
  exclusive: boolean;
  acksLate: boolean;
  maxWaiting: number | null;
  rateLimit: { requests?: string; batches?: string } | null;
  keyLimit?: { requests?: string; batches?: string };
  sharedLimits?: string[];
  flushQuiet?: number;
  priority?: Priority;
}

/** A task's status, with its workers counted. */
export interface TaskView {
  name: string;
  waiting: number;
  delayed: number;
  running: number;
  dead: number;
  keys: number;
  workers: number;
  /** How many of those have every slot held by a batch that does not end. */
  stuckWorkers: number;
  paused: boolean;
  pausedWaiting: number;
  resting: { reason: 'rateLimit' | 'throttle'; limit: string | null; until: Time } | null;
  restingKeys: { count: number; first: { key: string; reason: 'keyLimit' | 'throttle'; until: Time }[] };
  windows: WindowView[];
  campaigns: { total: number; active: number };
  oldestWaiting: number | null;
  flushIn: number | null;
  throughput: number;
  meanBatchSize: number | null;
  batchFill: number | null;
  rule: RuleView | null;
}

/** A live worker, and the tasks that it serves. */
export interface WorkerView {
  id: string;
  hostname: string;
  pid: number;
  concurrency: number;
  startedAt: Time;
  tasks: string[];
}

/** A periodic call or flush. */
export interface ScheduleView {
  name: string;
  task: string;
  action: 'call' | 'flush';
  cron: string | null;
  every: number | null;
  timezone: string;
  nextRun: Time;
  lastRun: Time | null;
  stored: boolean;
  skipped: number;
  lastSkip: Time | null;
}

/** A limit that tasks share. */
export interface LimitView {
  name: string;
  windows: WindowView[];
  reserve: number;
  overridden: boolean;
  throttledUntil: Time | null;
}

/** How far a campaign has got, and how fast it goes. */
export interface CampaignView {
  task: string;
  name: string;
  state: 'open' | 'sealed' | 'finished' | 'cancelled' | 'abandoned';
  total: number;
  pending: number;
  succeeded: number;
  failed: number;
  revoked: number;
  paused: boolean;
  cancelled: boolean;
  round: number;
  priority: Priority;
  createdAt: Time;
  endedAt?: Time;
  throughput: number;
  timeLeft: number | null;
}

/** What waits under one key. */
export interface KeyView {
  key: string;
  waiting: number;
  oldestWaiting: number;
  priority: Priority;
  restingUntil: Time | null;
}

/** What a task has waiting. */
interface BacklogView {
  priorities: Record<Priority, number>;
  largestKeys: KeyView[];
  oldestKeys: KeyView[];
}

/** Everything that is not about one chosen task. */
export interface Overview {
  now: Time;
  broker: string;
  readOnly: boolean;
  tasks: TaskView[];
  /** Tasks whose data cannot be read, and why. */
  unreadable: { name: string; reason: string }[];
  workers: WorkerView[];
  /** The newest few that have not ended. */
  campaigns: CampaignView[];
  /** Null if they cannot be read. */
  limits: LimitView[] | null;
  /** The next few to run, or null if they cannot be read. */
  schedules: { items: ScheduleView[]; hasMore: boolean } | null;
}

/** A task's recent past, as columns of one length. Null is a step with no reading. */
export interface HistoryView {
  atMs: number[];
  /** Per second. */
  succeeded: number[];
  /** Per second. */
  failed: number[];
  /** The largest backlog of each step. */
  waiting: (number | null)[];
  batchSize: (number | null)[];
  /** How many batches each trigger flushed, over all steps. */
  triggers: Record<'count' | 'interval' | 'bytes' | 'quiet' | 'manual', number>;
}

/** The dead letters that have one kind of error. */
export interface GroupView {
  group: string;
  count: number;
}

/** A dead letter in one line. */
export interface LetterSummary {
  id: string;
  preview: string;
  failedAt: Time;
  mayHaveRun: boolean;
  /** Its id has been sent again, so a replay skips it. */
  superseded: boolean;
}

/** Some dead letters, newest first. */
export interface LetterPage {
  letters: LetterSummary[];
  cursor?: string;
}

/** A value or an error, spelt out under a heading. */
export interface Field {
  label: string;
  text: string;
}

/** A dead letter in full. */
export interface LetterView extends LetterSummary {
  campaign?: string;
  enqueuedAt: Time;
  retries: number;
  fields: Field[];
}

/** What one task knows of a request id. */
export interface RequestView {
  task: string;
  state: string;
  /** Where the request is, unless it has a final result. */
  stage?: 'waiting' | 'delayed' | 'running' | 'unknown';
  /** When a delayed request is due. */
  dueAt?: Time;
  /** The id of the worker that runs it. */
  worker?: string;
  fields: Field[];
  /** The dead letter of a request that failed. */
  letter?: LetterView;
  /** The dead letter of an earlier request with this id. It cannot be replayed. */
  supersededLetter?: LetterView;
}

/** The reply to each GET, by its path under `api/`. There is also `outcomes`, which gives CSV. */
export interface Reads {
  overview: Overview;
  history: HistoryView;
  backlog: BacklogView;
  campaigns: { items: CampaignView[]; cursor?: string };
  campaign: CampaignView;
  groups: GroupView[];
  letters: LetterPage;
  letter: LetterView;
  request: { at: Time; requests: RequestView[] };
}

/** The reply to each POST, by its path under `api/`. */
export interface Actions {
  /** What was waiting just before, and how much of that was in paused campaigns. */
  flush: { waiting: number; pausedWaiting: number };
  pause: object;
  resume: object;
  'flush-key': object;
  'purge-key': { purged: number };
  'pause-campaign': CampaignView;
  'resume-campaign': CampaignView;
  'cancel-campaign': CampaignView;
  replay: { retried: number; skipped: number };
  remove: { removed: number };
}

/** The reply to any call that fails. */
export interface Failure {
  error: string;
  /** The change may have been made all the same, in whole or in part. */
  mayBeDone: boolean;
}
