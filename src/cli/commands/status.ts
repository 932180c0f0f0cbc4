import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Command } from 'commander';
import type { App, ScheduleStatus, TaskStatus, WorkerStatus } from '../../index.js';
import type { AnswerFlags } from '../command.js';
import { addCommand, jsonFlag, timerSeconds, withFlags } from '../command.js';
import { EXIT, exitCodeOf, messageOf, stopSignal } from '../exit.js';
import { findTask } from '../find-task.js';
import { withApp } from '../open-app.js';
import { type Column, note, paint, print, table } from '../output.js';
import { counted, describeRule, digits, oneLine, printable, span, timestamp, toJson } from '../text.js';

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

const SCHEDULE_COLUMNS: Column<ScheduleStatus>[] = [
  { title: 'SCHEDULE', cell: ({ name }) => name },
  { title: 'ACTION', cell: ({ action, task }) => `${action} ${task}` },
  { title: 'WHEN', cell: ({ cron, every, timezone }) => (every ? `every ${span(every)}` : `${cron} (${timezone})`) },
  { title: 'NEXT RUN', cell: ({ nextRun }) => timestamp(nextRun) },
  { title: 'LAST RUN', cell: ({ lastRun }) => (lastRun ? timestamp(lastRun) : 'never') },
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

/** Declares `sheaf schedules`. */
export function declareSchedules(program: Command): void {
  addCommand(program, 'schedules', 'list the schedules and their next runs', ['schedules --json'])
    .addOption(jsonFlag())
    .action(withFlags(schedules));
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
  return [table(TASK_COLUMNS, tasks), ...(stuck.length > 0 ? [table(STUCK_COLUMNS, stuck)] : []), ...details].join(
    '\n\n',
  );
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

function describeState({ paused, workers, rateLimited, waiting, running, flushIn }: TaskStatus): string {
  const stuck = workers.filter((worker) => worker.stuck.length > 0).length;
  const obstacles = [
    paused && 'paused',
    workers.length === 0 && 'no worker',
    stuck > 0 && `${counted(stuck, 'worker')} stuck`,
    rateLimited && 'rate-limited',
  ];
  if (obstacles.some(Boolean)) return obstacles.filter(Boolean).join(', ');
  if (running > 0) return 'running';
  if (waiting === 0) return 'idle';
  return flushIn ? `flush in ${span(flushIn)}` : 'due';
}

/** Lists the schedules that workers have stored. */
function schedules(flags: AnswerFlags): Promise<void> {
  return withApp(flags, async (app) => {
    const all = await app.schedules();
    if (flags.json) print(toJson(all));
    else print(all.length > 0 ? table(SCHEDULE_COLUMNS, all) : 'No worker has stored a schedule.');
  });
}
