import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Command } from 'commander';
import type { App, KeyRest, TaskStatus, WorkerStatus } from '../../index.js';
import type { AnswerFlags } from '../command.js';
import { addCommand, jsonFlag, timerSeconds, withFlags } from '../command.js';
import { EXIT, exitCodeOf, messageOf, stopSignal } from '../exit.js';
import { findTask } from '../find-task.js';
import { withApp } from '../open-app.js';
import { type Column, note, paint, print, table } from '../output.js';
import {
  counted,
  describeRest,
  describeRule,
  digits,
  oneLine,
  printable,
  shorten,
  span,
  timestamp,
  toJson,
} from '../text.js';

interface StatusFlags extends AnswerFlags {
  watch?: boolean;
  interval: number;
}

const CLEAR_SCREEN = '\x1b[H\x1b[J';
const MIN_INTERVAL_MS = 100;

const figure = (title: string, cell: (task: TaskStatus) => string): Column<TaskStatus> => ({
  title,
  cell,
  isNumber: true,
});

const TASK_COLUMNS: Column<TaskStatus>[] = [
  { title: 'TASK', cell: (task) => task.name },
  figure('WAITING', (task) => digits(task.waiting)),
  figure('DELAYED', (task) => digits(task.delayed)),
  figure('RUNNING', (task) => digits(task.running)),
  figure('DEAD', (task) => digits(task.dead)),
  figure('OLDEST', (task) => (task.oldestWaiting === null ? '-' : span(task.oldestWaiting))),
  figure('DONE/S', (task) => digits(task.throughput)),
  figure('FILL', describeFill),
  figure('WORKERS', (task) => digits(task.workers.length)),
  { title: 'STATE', cell: describeState },
];

const WORKER_COLUMNS: Column<WorkerStatus>[] = [
  { title: 'WORKER', cell: (worker) => worker.id },
  { title: 'CONCURRENCY', cell: (worker) => digits(worker.concurrency), isNumber: true },
  { title: 'STARTED', cell: (worker) => timestamp(worker.startedAt) },
];

type StuckRow = WorkerStatus['stuck'][number] & { workerId: string };

const STUCK_COLUMNS: Column<StuckRow>[] = [
  { title: 'STUCK BATCH', cell: (batch) => batch.id },
  { title: 'TASK', cell: (batch) => batch.task },
  { title: 'REQUESTS', cell: (batch) => digits(batch.size), isNumber: true },
  { title: 'RUNNING FOR', cell: (batch) => span(batch.seconds), isNumber: true },
  { title: 'WORKER', cell: (batch) => batch.workerId },
];

const RESTING_COLUMNS: Column<KeyRest & { task: string }>[] = [
  { title: 'RESTING KEY', cell: ({ key }) => shorten(key, 80) },
  { title: 'TASK', cell: ({ task }) => task },
  { title: 'WHY', cell: ({ reason }) => (reason === 'throttle' ? 'throttled' : 'at its limit') },
  { title: 'UNTIL', cell: ({ until }) => timestamp(until) },
];

/** Declares `sheaf status`. */
export function declareStatus(program: Command): void {
  addCommand(program, 'status [tasks...]', "show each task's backlog, pace and workers", [
    '-b redis://127.0.0.1:6379/0 status',
    'status --watch',
    'status send-email --json',
  ])
    .option('-w, --watch', 'keep it up to date, until Ctrl-C')
    .option('--interval <seconds>', 'the time between looks, with --watch', timerSeconds, 1)
    .addOption(jsonFlag())
    .action(withFlags(status));
}

/** Prints the counts of every task, or of some tasks with their rules and workers. */
function status(flags: StatusFlags, names: string[]): Promise<void> {
  return withApp(flags, async (app) => {
    for (const name of names) await findTask(app, name);
    const look = async (): Promise<string> => {
      const shown = names.length > 0 ? names : await app.taskNames();
      const tasks = await Promise.all(shown.map((name) => app.taskNamed(name).status()));
      return flags.json ? toJson(tasks) : render(app, tasks, names.length > 0);
    };
    // An error on standard output means that its reader has left.
    if (flags.watch) await Promise.race([stopSignal(), once(process.stdout, 'error'), watch(look, flags)]);
    else print(await look());
  });
}

async function watch(look: () => Promise<string>, { json, interval }: StatusFlags): Promise<void> {
  const isScreen = process.stdout.isTTY && !json;
  for (;;) {
    try {
      const view = await look();
      print(json ? view : `${isScreen ? CLEAR_SCREEN : ''}${paint('dim', timestamp(new Date()))}\n${view}\n`);
    } catch (error) {
      if (exitCodeOf(error) !== EXIT.redis) throw error;
      // Old counts must not stay on the screen as if they were true.
      if (isScreen) print(CLEAR_SCREEN + paint('red', oneLine(messageOf(error))));
      else note(messageOf(error));
    }
    await sleep(Math.max(MIN_INTERVAL_MS, interval * 1000));
  }
}

function render(app: App, tasks: TaskStatus[], inDetail: boolean): string {
  if (tasks.length === 0) return `Redis at ${printable(app.brokerLabel)} has no tasks under this prefix.`;
  const details = (inDetail ? tasks : []).flatMap(({ name, rule, workers }) => [
    printable(`Flush rule of ${name}: ${rule ? describeRule(rule) : 'unknown until a worker serves it'}`),
    ...(workers.length > 0 ? [table(WORKER_COLUMNS, workers)] : []),
  ]);
  const stuck = stuckBatches(tasks);
  return [
    table(TASK_COLUMNS, tasks),
    ...(stuck.length > 0 ? [table(STUCK_COLUMNS, stuck)] : []),
    ...renderRestingKeys(tasks),
    ...details,
  ].join('\n\n');
}

/** The keys of each task whose rests end first, and how many others rest. It gives nothing if none does. */
function renderRestingKeys(tasks: TaskStatus[]): string[] {
  const rows = tasks.flatMap(({ name, restingKeys }) => restingKeys.first.map((rest) => ({ ...rest, task: name })));
  const others = tasks.flatMap(({ name, restingKeys: { count, first } }) =>
    count > first.length ? [printable(`and ${counted(count - first.length, 'more key')} of ${name}`)] : [],
  );
  return rows.length > 0 ? [[table(RESTING_COLUMNS, rows), ...others].join('\n')] : [];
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
