// What the server sends and the page reads. It imports nothing, as it is compiled for both Node.js and the browser.
// Times are milliseconds since 1970, and durations are seconds.

/** How a task is flushed and limited. */
export interface RuleView {
  flushEvery: number | null;
  flushInterval: number;
  keyed: boolean;
  exclusive: boolean;
  acksLate: boolean;
  maxWaiting: number | null;
  rateLimit: { requests?: string; batches?: string } | null;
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
  paused: boolean;
  pausedWaiting: number;
  rateLimited: boolean;
  resting: { reason: 'rateLimit' | 'throttle' } | null;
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
  startedAtMs: number;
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
  nextRunMs: number;
  lastRunMs: number | null;
}

/** Everything that is not about one chosen task. */
export interface Overview {
  nowMs: number;
  broker: string;
  readOnly: boolean;
  tasks: TaskView[];
  /** Tasks whose data cannot be read, and why. */
  unreadable: { name: string; reason: string }[];
  workers: WorkerView[];
  /** Null if they cannot be read. */
  schedules: ScheduleView[] | null;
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
  failedAtMs: number;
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
  enqueuedAtMs: number;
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
  dueAtMs?: number;
  fields: Field[];
  /** The dead letter of a request that failed. */
  letter?: LetterView;
  /** The dead letter of an earlier request with this id. It cannot be replayed. */
  supersededLetter?: LetterView;
}

/** The reply to each GET, by its path under `api/`. */
export interface Reads {
  overview: Overview;
  history: HistoryView;
  groups: GroupView[];
  letters: LetterPage;
  letter: LetterView;
  request: RequestView[];
}

/** The reply to each POST, by its path under `api/`. */
export interface Actions {
  flush: object;
  pause: object;
  resume: object;
  replay: { retried: number; skipped: number };
  remove: { removed: number };
}
