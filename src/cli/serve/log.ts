import type { App, BatchEndEvent, DefinedTask } from '../../index.js';
import { withoutPasswords } from '../../passwords.js';
import { paint, print, table } from '../output.js';
import { counted, describeRule, digits, oneLine, printable, span, toJson } from '../text.js';
import type { Report } from './reports.js';

const COLOURS = { debug: 'gray', info: 'green', warn: 'yellow', error: 'red' } as const;
const LEVELS = Object.keys(COLOURS);
const OUTCOMES = ['succeeded', 'failed', 'retried', 'released'] as const;

/** How much a line matters. */
export type Level = keyof typeof COLOURS;

/** What a line says besides its message. */
export type Details = Record<string, unknown>;

/** An error, or the fields of one that came from a child process. */
type LoggedError = Pick<NodeJS.ErrnoException, 'name' | 'message' | 'stack' | 'code'>;

/** An error that no code caught, in the process `pid`. */
export interface UncaughtError {
  origin: NodeJS.UncaughtExceptionOrigin;
  error: LoggedError;
  pid: number;
}

/** A worker's log on standard output: sentences on a terminal, and JSON Lines anywhere else. */
export class Log {
  readonly isTerminal = process.stdout.isTTY === true;

  constructor(private readonly minLevel: Level) {}

  shows(level: Level): boolean {
    return LEVELS.indexOf(level) >= LEVELS.indexOf(this.minLevel);
  }

  /** Writes a line, if its level is shown. On a terminal, the stack of `details.error` follows an error's line. */
  write(level: Level, message: string, details?: Details): void {
    if (!this.shows(level)) return;
    const now = new Date();
    const error = details?.error === undefined ? undefined : safeCopy(details.error as LoggedError);
    if (this.isTerminal) {
      const time = paint('dim', now.toTimeString().slice(0, 8));
      print(`${time} ${paint(COLOURS[level], level.padEnd(5))} ${oneLine(message)}`);
      if (level === 'error' && error?.stack) print(paint('dim', error.stack.split('\n').map(printable).join('\n')));
    } else {
      const line = { time: now.toISOString(), level, message: withoutPasswords(message), pid: process.pid };
      print(toJson({ ...line, ...details, error }));
    }
  }

  /** Writes the line for a report, if it has one. */
  report(report: Report): void {
    if (report.kind === 'log') this.write(report.level, report.message, report.details);
    if (report.kind === 'uncaught') this.#uncaught(report.uncaught);
    if (report.kind === 'batch') this.#batch(report.batch, report.pid);
  }

  /** Writes an uncaught error with its stack, which is the only clue to the code that caused it. */
  #uncaught({ origin, error, pid }: UncaughtError): void {
    const kind = origin === 'unhandledRejection' ? 'unhandled rejection' : 'uncaught exception';
    this.write('error', `${kind}: ${error.name}: ${error.message}`, { error, pid });
  }

  /** Writes the line of one batch, which the process `pid` ran. */
  #batch(batch: BatchEndEvent, pid: number): void {
    const level = batch.failed > 0 ? 'error' : batch.retried > 0 || batch.error ? 'warn' : 'info';
    this.write(level, this.isTerminal ? describeBatch(batch) : 'batch', { ...batch, pid });
  }
}

function safeCopy({ name, message, stack, code }: LoggedError): LoggedError {
  const hide = (text: unknown): string => withoutPasswords(String(text));
  return { name, message: hide(message), stack: stack && hide(stack), code };
}

function describeBatch(batch: BatchEndEvent): string {
  const { task, key, size, trigger, duration, error } = batch;
  const name = key === undefined ? task : `${task} [${key}]`;
  const outcomes = OUTCOMES.filter((outcome) => batch[outcome] > 0).map((name) => `${digits(batch[name])} ${name}`);
  const reason = error ? ` (${error.name}: ${error.message})` : '';
  return `${name}: ${counted(size, 'request')} by ${trigger} in ${span(duration)}, ${outcomes.join(', ')}${reason}`;
}

/** What a worker logs about itself as it starts. */
interface Banner {
  app: App;
  tasks: DefinedTask[];
  concurrency: number;
  processes: number | undefined;
  metricsUrl: string | undefined;
}

/** Lists a worker's tasks and their flush rules. */
export function printBanner(log: Log, { app, tasks, concurrency, processes, metricsUrl }: Banner): void {
  if (!log.shows('info')) return;
  if (!log.isTerminal) {
    const rules = tasks.map(({ name, rule }) => ({ name, ...rule }));
    log.write('info', 'starting', { broker: app.brokerLabel, concurrency, processes, metricsUrl, tasks: rules });
    return;
  }
  const inEach = processes ? ` in each of ${counted(processes, 'process', 'processes')}` : '';
  const columns = [
    { title: 'TASK', cell: (task: DefinedTask) => task.name },
    { title: 'FLUSH RULE', cell: (task: DefinedTask) => describeRule(task.rule) },
  ];
  const batches = counted(concurrency, 'batch', 'batches');
  print(`${paint('bold', 'Sheaf worker')} on Redis at ${printable(app.brokerLabel)}, ${batches} at once${inEach}`);
  if (metricsUrl) print(`Metrics at ${printable(metricsUrl)}`);
  print(`\n${table(columns, tasks)}\n`);
}
