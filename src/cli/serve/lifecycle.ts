// How each worker process of the command starts and ends, whether it runs alone or under a supervisor.
import { setTimeout as sleep } from 'node:timers/promises';
import { inspect, types } from 'node:util';
import type { App, DefinedTask, Worker } from '../../index.js';
import type { GlobalFlags } from '../command.js';
import { EXIT, onOutputError } from '../exit.js';
import { span } from '../text.js';
import type { Details, Level, UncaughtError } from './log.js';
import { type Reporter, reportingLogger } from './reports.js';
import type { Supervisor } from './supervisor.js';

/** The flags of `sheaf worker`. */
export interface WorkerFlags extends GlobalFlags {
  concurrency?: number;
  tasks?: string[];
  loglevel: Level;
  lease?: number;
  shutdownTimeout: number;
  processes?: number;
  metricsPort?: number;
  metricsHost: string;
  burst?: boolean;
  watch?: boolean;
}

/** What a health check says of a worker. */
export interface Health {
  readonly isHealthy: boolean;
  readonly stuck: Worker['stuck'];
}

/** Whatever runs the batches: a worker in this process, or a supervisor of several. */
export type WorkerOrSupervisor = Worker | Supervisor;

/** How long a worker may need after its shutdown deadline, to tell Redis that it has left. */
export const LEAVING_MS = 4_000;

// A timer may throw every millisecond. And if the log cannot be written, each line is itself another uncaught error.
const MAX_UNCAUGHT_REPORTS = 100;

/**
 * Keeps uncaught exceptions and unhandled rejections from ending the process, which would lose every running batch.
 * It reports them and sets the exit code. It resolves at the first, and the caller must then stop its worker.
 */
export function catchUncaught(report: Reporter): Promise<void> {
  let count = 0;
  // A worker that cannot write its log stops in the same way.
  onOutputError((error) => {
    throw error;
  });
  return new Promise((resolve) => {
    // Node raises an unhandled rejection as this event too, unless the user's own listener or flag says otherwise.
    process.on('uncaughtException', (thrown: unknown, origin) => {
      process.exitCode ||= EXIT.failed;
      resolve();
      if (++count > MAX_UNCAUGHT_REPORTS) return;
      report({ kind: 'uncaught', uncaught: { origin, error: describeThrown(thrown), pid: process.pid } });
    });
  });
}

// This must never throw: an error inside the 'uncaughtException' listener ends the process at once.
function describeThrown(thrown: unknown): UncaughtError['error'] {
  try {
    const isError = thrown instanceof Error || types.isNativeError(thrown);
    if (!isError) return { name: 'Error', message: inspect(thrown, { depth: 0 }) };
    const { name, message, stack = '' } = thrown;
    return { name: String(name), message: String(message), stack: String(stack) };
  } catch {
    return { name: 'Error', message: 'the thrown value cannot be read.' };
  }
}

/** Makes the worker that the flags ask for. */
export function makeWorker(app: App, { tasks, concurrency, lease, shutdownTimeout }: WorkerFlags): Worker {
  return app.worker({ tasks, concurrency, lease, shutdownTimeout });
}

/**
 * Closes the app, which awaits its `onClose()` functions. If one fails or takes too long, this logs it and sets the exit
 * code. It never rejects, so that it cannot hide an earlier failure.
 */
export async function closeApp(app: App, { shutdownTimeout }: WorkerFlags, report: Reporter): Promise<void> {
  const fail = (message: string, details?: Details): void => {
    process.exitCode ||= EXIT.failed;
    reportingLogger(report).error(message, details);
  };
  const closed = app.close().catch((thrown) => {
    for (const error of (thrown instanceof AggregateError ? thrown.errors : [thrown]).map(describeThrown)) {
      fail(`an onClose() function failed: ${error.name}: ${error.message}`, { error });
    }
  });
  // A pool's end() waits for a client that a stuck handler still holds. After a burst or an uncaught error, nothing
  // outside would then end this process, and so nothing would start another.
  const limitMs = Math.max(shutdownTimeout * 1000, LEAVING_MS);
  const isLate = await Promise.race([closed, sleep(limitMs, true)]);
  if (isLate)
    fail(`gave up closing the app after ${span(limitMs / 1000)}: an onClose() function or a call has not ended.`);
}

/** The tasks that a worker serves. Each has a handler, so each is defined. */
export function tasksOf(app: App, worker: Worker): DefinedTask[] {
  return worker.tasks.map((name) => app.taskNamed(name) as DefinedTask);
}
