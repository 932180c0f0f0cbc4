import { setTimeout as sleep } from 'node:timers/promises';
import { Counter, Gauge, Histogram, type Registry, type RegistryContentType } from 'prom-client';
import type { App, Trigger } from '../index.js';
import { CampaignNames } from './campaign-names.js';
import { GAUGES, type GaugeName, readSamples, type Sample } from './gauges.js';
import { type Measurement, OUTCOME_EVENTS } from './measure.js';

const TRIGGERS: readonly Trigger[] = ['count', 'interval', 'quiet', 'bytes', 'manual'];
const SIZES = [1, 2, 5, 10, 25, 50, 100, 250, 500, 1_000, 2_500, 10_000];
const SECONDS = [0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3_600];
// A scrape that waited for an absent Redis would time out, and lose the worker's own counts too.
const REDIS_TIMEOUT_MS = 2_000;
// One of the metrics points back to its `Instruments` under this key, which every copy of Sheaf knows.
const OWNER = Symbol.for('sheaf.Instruments');

/** A registry of prom-client, in Prometheus's format or that of OpenMetrics. */
export type AnyRegistry = Registry<RegistryContentType>;

/** What a scrape asks of one app. */
export interface Source {
  /** The names of the tasks that its workers serve. */
  served(): string[];
  /** The names of those whose backlog is reported. */
  watched(): Promise<string[]>;
  workers(): readonly { readonly isHealthy: boolean }[];
}

/** Sheaf's metrics in one registry. A registry takes each name once, so all the apps that use it share them. */
export class Instruments {
  /** The source of each app. */
  readonly sources = new Map<App, Source>();
  readonly #requests: Counter;
  readonly #batches: Counter;
  readonly #histograms: Record<'size' | 'waited' | 'duration', Histogram>;
  readonly #gauges = new Map<GaugeName, Gauge>();
  readonly #healthy: Gauge;
  readonly #started = new Set<string>();
  readonly #campaignNames = new CampaignNames();
  #reading: Promise<void> | undefined;

  /** Gives a registry's instruments, and first adds them to it if it has none. */
  static in(registry: AnyRegistry): Instruments {
    const healthy = registry.getSingleMetric('sheaf_healthy') as { [OWNER]?: Instruments } | undefined;
    return healthy?.[OWNER] ?? new Instruments(registry);
  }

  private constructor(registry: AnyRegistry) {
    const describe = (collect: () => void | Promise<void>) => {
      return (name: string, help: string, ...labels: string[]) => {
        const registers = [registry as Registry];
        return { name: `sheaf_${name}`, help, labelNames: ['task', ...labels], registers, collect };
      };
    };
    const counted = describe(() => this.#startServed());
    const read = describe(() => this.#readOnce());
    const histogram = (name: string, help: string, buckets: number[]): Histogram =>
      new Histogram({ ...counted(name, help), buckets });

    this.#requests = new Counter(counted('requests_total', 'Outcomes of requests.', 'outcome'));
    this.#batches = new Counter(counted('batches_total', 'Batches, by what flushed them.', 'trigger'));
    this.#histograms = {
      size: histogram('batch_size', 'Requests in a batch.', SIZES),
      waited: histogram('batch_wait_seconds', "How long a batch's oldest request waited.", SECONDS),
      duration: histogram('batch_duration_seconds', 'How long the handler took.', SECONDS),
    };
    for (const [name, [help, ...labelNames]] of Object.entries(GAUGES)) {
      this.#gauges.set(name as GaugeName, new Gauge({ ...read(name, help), labelNames }));
    }
    const health = describe(() => this.#setHealth())('healthy', 'Whether the workers run and can reach Redis.');
    this.#healthy = Object.assign(new Gauge({ ...health, labelNames: [] }), { [OWNER]: this });
  }

  record(measurement: Measurement): void {
    const { task } = measurement;
    this.#start(task);
    if (measurement.of === 'outcomes') {
      this.#requests.inc({ task, outcome: measurement.outcome }, measurement.count);
      return;
    }
    this.#batches.inc({ task, trigger: measurement.trigger });
    for (const name of ['size', 'waited', 'duration'] as const) {
      this.#histograms[name].observe({ task }, measurement[name]);
    }
  }

  #startServed(): void {
    for (const source of this.sources.values()) for (const task of source.served()) this.#start(task);
  }

  /** Starts a task's series at 0, because Prometheus sees no increase in a series that first appears at 1. */
  #start(task: string): void {
    if (this.#started.has(task)) return;
    this.#started.add(task);
    for (const [, outcome] of OUTCOME_EVENTS) this.#requests.inc({ task, outcome }, 0);
    for (const trigger of TRIGGERS) this.#batches.inc({ task, trigger }, 0);
    for (const histogram of Object.values(this.#histograms)) histogram.zero({ task });
  }

  /** A process with no worker is neither healthy nor unhealthy, so it has no value. */
  #setHealth(): void {
    const workers = [...this.sources.values()].flatMap((source) => source.workers());
    if (workers.length === 0) this.#healthy.remove({});
    else this.#healthy.set(Number(workers.every((worker) => worker.isHealthy)));
  }

  /** A scrape collects all the gauges together, so they share one reading of Redis. */
  #readOnce(): Promise<void> {
    this.#reading ??= this.#read().finally(() => {
      this.#reading = undefined;
    });
    return this.#reading;
  }

  async #read(): Promise<void> {
    const samples: Sample[] = [];
    const reading = Promise.allSettled(
      [...this.sources].map(async ([app, source]) => readSamples(app, await source.watched(), samples)),
    );
    await Promise.race([reading, sleep(REDIS_TIMEOUT_MS, undefined, { ref: false })]);

    // What could not be read is left out, since its last values would look current.
    for (const gauge of this.#gauges.values()) gauge.reset();
    for (const [name, labels, value] of samples) {
      const { task = '', campaign } = labels;
      if (campaign === undefined || this.#campaignNames.admit(task, campaign))
        this.#gauges.get(name)?.set(labels, value);
    }
  }
}
