import { Registry, type RegistryContentType } from 'prom-client';
import { checkOptions, is } from '../batch/check.js';
import { App, OptionError, type Worker } from '../index.js';
import { Instruments } from './instruments.js';
import { measure } from './measure.js';

/** The options of `registerMetrics()`. */
export interface MetricsOptions<Target = Registry> {
  /** The prom-client registry to add the metrics to, such as its global `register`. Default: a new one. */
  registry?: Target;
  /**
   * Which tasks' backlogs each scrape reads from Redis. `'served'` reads those that this process has a worker for.
   * `'all'` reads every task in `app.taskNames()`, so a task with no worker is reported too. Default: `'served'`.
   */
  backlog?: 'served' | 'all';
}

const CHECKS = {
  registry: is('a Registry of prom-client', isRegistry),
  backlog: is(`'served' or 'all'`, (value) => value === 'served' || value === 'all'),
};

/**
 * Records Prometheus metrics for an app's present and future workers, and returns the registry that holds them. If
 * several apps share a registry, their counts are added up. An app's counts stay in it after the app closes.
 */
export function registerMetrics<Target extends Registry<RegistryContentType> = Registry>(
  app: App,
  options: MetricsOptions<Target> = {},
): Target {
  check(app, options);
  const { registry = new Registry() as Target, backlog = 'served' } = options;
  const instruments = Instruments.in(registry);
  if (!instruments.sources.has(app)) {
    app.onClose(() => instruments.sources.delete(app));
    measure(app, (measurement) => instruments.record(measurement));
  }
  const served = (): string[] => [...new Set(app.workers.flatMap(tasksOf))];
  const watched = async (): Promise<string[]> => (backlog === 'all' ? app.taskNames() : served());
  instruments.sources.set(app, { served, watched, workers: () => app.workers });
  return registry;
}

function tasksOf(worker: Worker): string[] {
  try {
    return worker.tasks;
  } catch {
    // A worker may be made before its tasks have handlers. If they never do, its start() says so.
    return [];
  }
}

function check(app: unknown, options: unknown): void {
  const where = 'registerMetrics()';
  if (!App.isApp(app)) throw new OptionError(`${where}: the first argument must be an App.`);
  if (isRegistry(options)) throw new OptionError(`${where}: the options must be an object such as { registry }.`);
  checkOptions(where, options, CHECKS);
}

/** The user's registry may come from another copy of prom-client, so `instanceof` would not do. */
function isRegistry(value: unknown): boolean {
  return typeof (value as Registry | null)?.registerMetric === 'function';
}
