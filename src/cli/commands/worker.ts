import type { Command } from 'commander';
import { InvalidArgumentError } from 'commander';
import type { App } from '../../index.js';
import { addCommand, names, port, seconds, wholeNumber, withFlags } from '../command.js';
import { CommandError, stopSignal } from '../exit.js';
import { openApp } from '../open-app.js';
import { Log, printBanner } from '../serve/log.js';
import type { Metrics } from '../serve/metrics.js';
import {
  catchUncaught,
  makeWorker,
  type Reporter,
  reportingLogger,
  reportWork,
  tasksOf,
  type WorkerFlags,
  type WorkerOrSupervisor,
} from '../serve/reports.js';
import { span } from '../text.js';

/** Declares `sheaf worker`. */
export function declareWorker(program: Command): void {
  addCommand(program, 'worker', "run the app's tasks", [
    '-A tasks.ts worker',
    '-A tasks.ts worker --tasks send-email,digest --concurrency 2',
    '-A tasks.ts worker --processes 4 --metrics-port 9464',
  ])
    .option('-c, --concurrency <batches>', 'how many batches a process runs at once (default: 8)', wholeNumber(1))
    .option('--tasks <names>', 'serve only these tasks, with commas between', names)
    .option('-l, --loglevel <level>', 'debug, info, warn or error', logLevel, 'info')
    .option('--lease <seconds>', 'how long it may be unheard before it counts as lost (default: 15)', seconds)
    .option('--shutdown-timeout <seconds>', 'how long running batches get to finish', seconds, 25)
    .option('--processes <count>', 'supervise this many worker processes', wholeNumber(1, 1_024))
    .option('--metrics-port <port>', 'serve /metrics and /healthz on this port', port)
    .option('--metrics-host <address>', 'the address to serve them on', '127.0.0.1')
    .action(withFlags(worker));
}

/** Runs the app's tasks until a signal or an uncaught error stops it. */
async function worker(flags: WorkerFlags): Promise<void> {
  if (flags.app === undefined) throw new CommandError('a worker needs its tasks, as in: sheaf -A tasks.ts worker');
  const log = new Log(flags.loglevel);
  // Listen for signals from the start: the first process of a container ignores any signal that has no listener.
  const mustStop = Promise.race([stopSignal(), catchUncaught((event) => log.report(event))]);
  const prepared = await Promise.race([prepare(flags, log), mustStop.then(() => undefined)]);
  if (!prepared) return;
  const { app, workers } = prepared;
  const isReady = await Promise.race([workers.start().then(() => true), mustStop.then(() => false)]);
  if (isReady) log.write('info', 'ready');

  const signal = await mustStop;
  const advice = `running batches have ${span(flags.shutdownTimeout)} to finish.`;
  const shortcut = signal ? ' A second signal ends them at once.' : '';
  log.write('info', log.isTerminal ? `stopping: ${advice}${shortcut}` : 'stopping', { signal });
  await workers.stop();
  await app.close();
  log.write('info', 'stopped');
}

/** Loads the app, connects, serves the metrics and prints the banner. No batch is taken yet. */
async function prepare(flags: WorkerFlags, log: Log): Promise<{ app: App; workers: WorkerOrSupervisor }> {
  const { processes, metricsPort, metricsHost } = flags;
  let metrics: Metrics | undefined;
  let metricsUrl: string | undefined;
  const report: Reporter = (event) => {
    log.report(event);
    metrics?.count(event);
  };

  const app = await openApp(flags, { logger: reportingLogger(report) });
  // A supervisor never starts this worker. It is made anyway, so that a bad flag is reported once, not by every child.
  const worker = makeWorker(app, flags);
  const tasks = tasksOf(app, worker);
  reportWork(worker, flags, report);
  const workers = processes
    ? new (await import('../serve/supervisor.js')).Supervisor(processes, flags, report)
    : worker;
  await app.connect();
  if (metricsPort !== undefined) {
    metrics = new (await import('../serve/metrics.js')).Metrics(tasks, workers);
    metricsUrl = await metrics.listen(metricsPort, metricsHost);
  }
  printBanner(log, { app, tasks, concurrency: worker.concurrency, processes, metricsUrl });
  return { app, workers };
}

/** Reads a log level. Celery's spellings, such as INFO and warning, work too. */
function logLevel(text: string): string {
  const level = text.toLowerCase().replace('warning', 'warn');
  if (['debug', 'info', 'warn', 'error'].includes(level)) return level;
  throw new InvalidArgumentError('It must be debug, info, warn or error.');
}
