// What `sheaf status` reads, and the tables that it prints.
import type {
  App,
  Backlog,
  CampaignSummary,
  KeyBacklog,
  KeyRest,
  LimitStatus,
  TaskClient,
  TaskStatus,
  WindowStatus,
  WorkerStatus,
} from '../index.js';
import { describeState as describeCampaign } from './campaign/describe.js';
import { type Column, numberColumn, table } from './output.js';
import {
  counted,
  describeRest,
  describeRule,
  describeWindow,
  digits,
  printable,
  shorten,
  span,
  timestamp,
} from './text.js';

/** A task's status, what it has waiting, and its newest campaigns that have not ended. */
interface TaskReport extends TaskStatus, Backlog {
  activeCampaigns: CampaignSummary[];
}

const MOST_CAMPAIGNS = 10;

const TASK_COLUMNS: Column<TaskStatus>[] = [
  { title: 'TASK', cell: (task) => task.name },
  numberColumn('WAITING', (task) => digits(task.waiting)),
  numberColumn('DELAYED', (task) => digits(task.delayed)),
  numberColumn('RUNNING', (task) => digits(task.running)),
  numberColumn('DEAD', (task) => digits(task.dead)),
  numberColumn('OLDEST', (task) => (task.oldestWaiting === null ? '-' : span(task.oldestWaiting))),
  numberColumn('DONE/S', (task) => digits(task.throughput)),
  numberColumn('FILL', describeFill),
  numberColumn('WORKERS', (task) => digits(task.workers.length)),
  { title: 'STATE', cell: describeState },
];

const WORKER_COLUMNS: Column<WorkerStatus>[] = [
  { title: 'WORKER', cell: (worker) => worker.id },
  numberColumn('CONCURRENCY', (worker) => digits(worker.concurrency)),
  { title: 'STARTED', cell: (worker) => timestamp(worker.startedAt) },
];

type StuckRow = WorkerStatus['stuck'][number] & { workerId: string };

const STUCK_COLUMNS: Column<StuckRow>[] = [
  { title: 'STUCK BATCH', cell: (batch) => batch.id },
  { title: 'TASK', cell: (batch) => batch.task },
  numberColumn('REQUESTS', (batch) => digits(batch.size)),
  numberColumn('RUNNING FOR', (batch) => span(batch.seconds)),
  { title: 'WORKER', cell: (batch) => batch.workerId },
];

const RESTING_COLUMNS: Column<KeyRest & { task: string }>[] = [
  { title: 'RESTING KEY', cell: ({ key }) => shorten(key, 80) },
  { title: 'TASK', cell: ({ task }) => task },
  { title: 'WHY', cell: ({ reason }) => (reason === 'throttle' ? 'throttled' : 'at its limit') },
  { title: 'UNTIL', cell: ({ until }) => timestamp(until) },
];

const CAMPAIGN_COLUMNS: Column<CampaignSummary>[] = [
  { title: 'CAMPAIGN', cell: ({ name }) => name },
  { title: 'TASK', cell: ({ task }) => task },
  numberColumn('ENDED', ({ total, pending }) => `${digits(total - pending)} of ${digits(total)}`),
  numberColumn('FAILED', ({ failed }) => digits(failed)),
  numberColumn('DONE/S', ({ throughput }) => digits(throughput)),
  numberColumn('TIME LEFT', ({ timeLeft }) => (timeLeft === null ? '-' : span(timeLeft))),
  { title: 'STATE', cell: describeCampaign },
];

const WINDOW_COLUMNS: Column<WindowStatus & { owner: string }>[] = [
  { title: 'LIMIT', cell: ({ owner }) => owner },
  { title: 'RATE', cell: describeWindow },
  numberColumn('USED', ({ used }) => digits(used)),
  { title: 'MORE FREE AT', cell: ({ freeAt }) => (freeAt ? timestamp(freeAt) : '-') },
];

const keyColumns = (title: string): Column<KeyBacklog>[] => [
  { title, cell: ({ key }) => shorten(key, 80) },
  numberColumn('WAITING', ({ waiting }) => digits(waiting)),
  numberColumn('OLDEST', ({ oldestWaiting }) => span(oldestWaiting)),
  { title: 'PRIORITY', cell: ({ priority }) => priority },
];

/** Reads all that is shown of one task. */
export async function readTask(task: TaskClient): Promise<TaskReport> {
  const [status, backlog] = await Promise.all([task.status(), task.backlog()]);
  const page = status.campaigns.active > 0 ? await task.campaigns({ active: true, limit: MOST_CAMPAIGNS }) : undefined;
  return { ...status, ...backlog, activeCampaigns: page?.items ?? [] };
}

/** Reads the shared limits that these tasks use. */
export function readLimits(app: App, tasks: TaskStatus[]): Promise<LimitStatus[]> {
  const names = new Set(tasks.flatMap(({ rule }) => rule?.sharedLimits ?? []));
  return Promise.all([...names].sort().map((name) => app.limitNamed(name).status()));
}

/** The table of tasks, and each other table that has a row. */
export function render(tasks: TaskReport[], limits: LimitStatus[], inDetail: boolean): string {
  const windows = [
    ...limits.flatMap(({ name, windows }) => windows.map((window) => ({ ...window, owner: name }))),
    ...tasks.flatMap(({ name, windows }) => windows.map((window) => ({ ...window, owner: `task ${name}` }))),
  ];
  return [
    table(TASK_COLUMNS, tasks),
    ...tableIfAny(STUCK_COLUMNS, stuckBatches(tasks)),
    ...renderRestingKeys(tasks),
    ...renderCampaigns(tasks),
    ...tableIfAny(WINDOW_COLUMNS, windows),
    ...(inDetail ? tasks.flatMap(renderDetails) : []),
  ].join('\n\n');
}

function renderDetails({
  name,
  rule,
  workers,
  priorities,
  largestKeys,
  oldestKeys,
  skippedTicks,
}: TaskReport): string[] {
  const { high, normal, low } = priorities;
  const lines = [
    `Flush rule of ${name}: ${rule ? describeRule(rule) : 'unknown until a worker serves it'}`,
    high + low > 0 && `Waiting by priority: ${digits(high)} high, ${digits(normal)} normal, ${digits(low)} low`,
    skippedTicks > 0 && `Its schedules have skipped ${counted(skippedTicks, 'tick')}`,
  ];
  return [
    lines.flatMap((line) => (line ? printable(line) : [])).join('\n'),
    ...tableIfAny(keyColumns('LARGEST KEY'), largestKeys),
    ...tableIfAny(keyColumns('OLDEST KEY'), oldestKeys),
    ...tableIfAny(WORKER_COLUMNS, workers),
  ];
}

function renderCampaigns(tasks: TaskReport[]): string[] {
  const rows = tasks.flatMap((task) => task.activeCampaigns);
  const others = tasks.flatMap(({ name, campaigns, activeCampaigns }) =>
    activeCampaigns.length === MOST_CAMPAIGNS ? more(campaigns.active - MOST_CAMPAIGNS, 'campaign', name) : [],
  );
  return tableIfAny(CAMPAIGN_COLUMNS, rows, others);
}

function tableIfAny<Row>(columns: Column<Row>[], rows: Row[], notes: string[] = []): string[] {
  return rows.length > 0 ? [[table(columns, rows), ...notes].join('\n')] : [];
}

function more(count: number, noun: string, task: string): string[] {
  return count > 0 ? [printable(`and ${counted(count, `more ${noun}`)} of ${task}`)] : [];
}

/** The keys of each task whose rests end first, and how many others rest. It gives nothing if none does. */
function renderRestingKeys(tasks: TaskStatus[]): string[] {
  const rows = tasks.flatMap(({ name, restingKeys }) => restingKeys.first.map((rest) => ({ ...rest, task: name })));
  const others = tasks.flatMap(({ name, restingKeys: { count, first } }) => more(count - first.length, 'key', name));
  return tableIfAny(RESTING_COLUMNS, rows, others);
}

/** Each stuck batch once, though its worker is listed under every task that it serves. */
function stuckBatches(tasks: TaskStatus[]): StuckRow[] {
  const workers = tasks.flatMap((task) => task.workers);
  const rows = workers.flatMap(({ id, stuck }) => stuck.map((batch) => ({ ...batch, workerId: id })));
  return [...new Map(rows.map((row) => [`${row.workerId}\n${row.task}\n${row.id}`, row])).values()];
}

function describeFill({ meanBatchSize, batchFill }: TaskStatus): string {
  if (batchFill !== null) return `${Math.round(batchFill * 100)}%`;
  return meanBatchSize === null ? '-' : digits(meanBatchSize);
}

function describeState(task: TaskStatus): string {
  const { paused, workers, resting, restingKeys } = task;
  const stuck = workers.filter((worker) => worker.stuck.length > 0).length;
  const obstacles = [
    paused && 'paused',
    workers.length === 0 && 'no worker',
    stuck > 0 && `${counted(stuck, 'worker')} stuck`,
    resting && describeRest(resting),
  ];
  const parts = obstacles.some(Boolean) ? obstacles : [describeWork(task)];
  return [...parts, restingKeys.count > 0 && `${counted(restingKeys.count, 'key')} resting`].filter(Boolean).join(', ');
}

/** What a task that nothing holds up is doing. It gives nothing if all its keys rest, since no flush is then to come. */
function describeWork({ waiting, pausedWaiting, running, keys, restingKeys, flushIn }: TaskStatus): string | undefined {
  if (running > 0) return 'running';
  if (waiting === 0) return 'idle';
  if (waiting === pausedWaiting) return 'campaign paused';
  if (restingKeys.count > 0 && restingKeys.count >= keys) return undefined;
  return flushIn ? `flush in ${span(flushIn)}` : 'due';
}
