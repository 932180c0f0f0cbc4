// The main process of `sheaf worker`. It runs a worker itself, or supervises those of child processes.
import type { App, TaskClient } from '../../index.js';
import { exitCodeOfSignal, stopSignal } from '../exit.js';
import { openApp } from '../open-app.js';
import { span } from '../text.js';
import { isWatched, stopFromWatcher, tellWatcher } from '../watch/link.js';
import { describeLeft, drain } from './burst.js';
import type { Endpoints } from './endpoints.js';
import {
  catchUncaught,
  closeApp,
  makeWorker,
  tasksOf,
  type WorkerFlags,
  type WorkerOrSupervisor,
} from './lifecycle.js';
import { Log, printBanner } from './log.js';
import { type Reporter, reportingLogger, reportWork } from './reports.js';

/** Runs the tasks of the user's module. With --watch, this process only watches, and a child of it runs them. */
export async function runWorker(module: string, flags: WorkerFlags): Promise<void> {
  const log = new Log(flags.loglevel);
  if (flags.watch && !isWatched()) await (await import('../watch/watcher.js')).watchWorker(module, flags, log);
  else await new WorkerCommand(flags, log).run();
}

/** Runs the app's tasks until a signal, an uncaught error, a watcher or the end of a burst stops it. */
class WorkerCommand {
  /** Resolves when something from outside says to stop. */
  readonly #mustStop: Promise<undefined>;
  #signal: NodeJS.Signals | undefined;
  #endpoints: Endpoints | undefined;

  constructor(
    private readonly flags: WorkerFlags,
    private readonly log: Log,
  ) {
    // Listen for signals from the start: the first process of a container ignores any signal that has no listener.
    const signalled = stopSignal().then((signal) => {
      this.#signal = signal;
    });
    const stops = [signalled, catchUncaught(this.#report), ...(flags.watch ? [stopFromWatcher()] : [])];
    this.#mustStop = Promise.race(stops).then(() => undefined);
  }

  async run(): Promise<void> {
    const { flags, log } = this;
    if (flags.watch) (await import('../watch/loaded.js')).reportLoadedFiles(this.#report);
    const app = await this.#unlessStopped(openApp(flags, { logger: reportingLogger(this.#report) }));
    let isDrained = false;
    if (app) {
      try {
        const prepared = await this.#unlessStopped(this.#prepare(app));
        if (prepared) isDrained = await this.#serve(prepared.workers, prepared.tasks);
      } finally {
        await closeApp(app, flags, this.#report);
      }
      log.write('info', 'stopped');
    }
    // A scheduler must be able to tell a burst that was cut short from one that is done.
    if (flags.burst && !isDrained && this.#signal) process.exitCode ||= exitCodeOfSignal(this.#signal);
  }

  readonly #report: Reporter = (report) => {
    if (report.kind === 'measurement') this.#endpoints?.instruments.record(report.measurement);
    else if (report.kind === 'loaded') tellWatcher(report.file);
    else this.log.report(report);
  };

  #unlessStopped<T>(work: Promise<T>): Promise<T | undefined> {
    return Promise.race([work, this.#mustStop]);
  }

  /** Connects, serves the metrics and prints the banner. No batch is taken yet. */
  async #prepare(app: App): Promise<{ workers: WorkerOrSupervisor; tasks: () => TaskClient[] }> {
    const { flags } = this;
    const { processes, metricsPort, metricsHost } = flags;
    // A supervisor never starts this worker. It is made anyway, so that a bad flag is reported once, not by every child.
    const worker = makeWorker(app, flags);
    const tasks = tasksOf(app, worker);
    reportWork(app, worker, flags, this.#report);
    const workers = processes
      ? new (await import('./supervisor.js')).Supervisor(processes, flags, this.#report)
      : worker;
    await app.connect();
    let metricsUrl: string | undefined;
    if (metricsPort !== undefined) {
      this.#endpoints = new (await import('./endpoints.js')).Endpoints(app, () => worker.tasks, workers);
      metricsUrl = await this.#endpoints.listen(metricsPort, metricsHost);
    }
    printBanner(this.log, { app, tasks, concurrency: worker.concurrency, processes, metricsUrl });
    return { workers, tasks: () => tasksOf(app, worker) };
  }

  /** Starts the workers, and stops them again. Gives true if a burst came to its end. */
  async #serve(workers: WorkerOrSupervisor, tasks: () => TaskClient[]): Promise<boolean> {
    const { flags, log } = this;
    const isReady = await this.#unlessStopped(workers.start().then(() => true));
    if (isReady) log.write('info', 'ready');
    const stopping = new AbortController();
    try {
      const left = await (flags.burst && isReady
        ? this.#unlessStopped(drain(tasks, workers, stopping.signal))
        : this.#mustStop);
      if (left) {
        const sentence = ['drained', ...left.map(describeLeft)].join('; ');
        log.write('info', log.isTerminal ? sentence : 'drained', { left });
        return true;
      }
      const signal = this.#signal;
      const advice = `running batches have ${span(flags.shutdownTimeout)} to finish.`;
      const shortcut = signal ? ' A second signal ends them at once.' : '';
      log.write('info', log.isTerminal ? `stopping: ${advice}${shortcut}` : 'stopping', { signal });
      return false;
    } finally {
      stopping.abort();
      await workers.stop();
    }
  }
}
