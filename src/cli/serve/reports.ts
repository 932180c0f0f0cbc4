// Turns what a worker does into reports for the log and the metrics.
import type { App, BatchEndEvent, Logger, Worker } from '../../index.js';
import { type Measurement, measure, OUTCOME_EVENTS } from '../../metrics/measure.js';
import type { WorkerFlags } from './lifecycle.js';
import type { Details, Level, UncaughtError } from './log.js';

/** Something to log, to count or to watch. It is plain data, so that a child process can send it to its supervisor. */
export type Report =
  | { kind: 'log'; level: Level; message: string; details?: Details }
  | { kind: 'uncaught'; uncaught: UncaughtError }
  | { kind: 'batch'; batch: BatchEndEvent; pid: number }
  | { kind: 'measurement'; measurement: Measurement }
  | { kind: 'loaded'; file: string };

/** Takes reports. */
export type Reporter = (report: Report) => void;

/** A logger for the app, which turns its lines into reports. */
export function reportingLogger(report: Reporter): Logger {
  const at = (level: Level) => (message: string, details?: Details) =>
    report({ kind: 'log', level, message, details: { ...details, pid: process.pid } });
  return { warn: at('warn'), error: at('error') };
}

/** Reports what a worker does. Events for single requests cost time, so they are used only if a flag needs them. */
export function reportWork(app: App, worker: Worker, flags: WorkerFlags, report: Reporter): void {
  worker.on('batchEnd', (batch) => report({ kind: 'batch', batch, pid: process.pid }));
  if (flags.metricsPort !== undefined) measure(app, (measurement) => report({ kind: 'measurement', measurement }));
  if (flags.loglevel === 'debug') logRequests(worker, report);
}

function logRequests(worker: Worker, report: Reporter): void {
  for (const [event, outcome] of OUTCOME_EVENTS) {
    worker.on(event, ({ task, id, error }: { task: string; id: string; error?: Error }) => {
      const message = `${task}: request ${id} ${outcome}${error ? ` (${error.name}: ${error.message})` : ''}`;
      report({ kind: 'log', level: 'debug', message, details: { task, id, outcome, error, pid: process.pid } });
    });
  }
}
