import { once } from 'node:events';
import { createServer, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { Counter, Gauge, Histogram, Registry } from 'prom-client';
import type { TaskClient, TaskStats } from '../../index.js';
import { CommandError, messageOf } from '../exit.js';
import { counted, printable, span } from '../text.js';
import { OUTCOME_EVENTS, type Report, type WorkerOrSupervisor } from './reports.js';

const SIZES = [1, 2, 5, 10, 25, 50, 100, 250, 500, 1_000, 2_500, 10_000];
const SECONDS = [0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3_600];
// A scrape that waited for an absent Redis would time out, and lose the worker's own counts too.
const REDIS_TIMEOUT_MS = 2_000;

/** Counts what the workers do, and serves it to Prometheus, with a health check. */
export class Metrics {
  // A registry of its own, so that nothing clashes with the user's metrics.
  readonly #registry = new Registry();
  readonly #requests = new Counter(this.#named('requests_total', 'Outcomes of requests.', 'outcome'));
  readonly #batches = new Counter(this.#named('batches_total', 'Batches, by what flushed them.', 'trigger'));
  readonly #size = this.#histogram('batch_size', 'Requests in a batch.', SIZES);
  readonly #wait = this.#histogram('batch_wait_seconds', "How long a batch's oldest request waited.", SECONDS);
  readonly #duration = this.#histogram('batch_duration_seconds', 'How long the handler took.', SECONDS);
  readonly #backlog = new Gauge(this.#named('backlog', 'Requests in Redis, over all workers.', 'state'));
  readonly #oldest = new Gauge(this.#named('oldest_waiting_seconds', 'How long the oldest request has been ready.'));
  readonly #paused = new Gauge(this.#named('paused', 'Whether the task is paused.'));
  readonly #healthy = new Gauge({ ...this.#named('healthy', 'Whether /healthz passes.'), labelNames: [] });

  constructor(
    private readonly tasks: readonly TaskClient[],
    private readonly workers: WorkerOrSupervisor,
  ) {
    // Prometheus sees no increase in a series that first appears at 1.
    for (const { name: task } of tasks) {
      for (const [, outcome] of OUTCOME_EVENTS) this.#requests.inc({ task, outcome }, 0);
      for (const histogram of [this.#size, this.#wait, this.#duration]) histogram.zero({ task });
    }
  }

  count(report: Report): void {
    if (report.kind === 'outcomes') this.#requests.inc({ task: report.task, outcome: report.outcome }, report.count);
    if (report.kind !== 'batch') return;
    const { task, trigger, size, waited, duration } = report.batch;
    this.#batches.inc({ task, trigger });
    this.#size.observe({ task }, size);
    this.#wait.observe({ task }, waited);
    this.#duration.observe({ task }, duration);
  }

  /** Serves /metrics and /healthz until the process exits, and gives the URL of the first. */
  async listen(port: number, host: string): Promise<string> {
    const server = createServer((request, response) => void this.#respond(request.url?.split('?')[0], response));
    await once(server.listen(port, host), 'listening').catch((error) => {
      throw new CommandError(`cannot serve metrics: ${messageOf(error)}. Check --metrics-port and --metrics-host.`);
    });
    const bound = server.address() as AddressInfo;
    return `http://${bound.family === 'IPv6' ? `[${bound.address}]` : bound.address}:${bound.port}/metrics`;
  }

  async #respond(path: string | undefined, response: ServerResponse): Promise<void> {
    const send = (status: number, body: string, type = 'text/plain'): void => {
      response.writeHead(status, { 'content-type': type }).end(body);
    };
    if (path === '/metrics') send(200, await this.#scrape(), this.#registry.contentType);
    else if (path !== '/healthz') send(404, 'Only /metrics and /healthz are here.\n');
    else if (this.workers.isHealthy) send(200, `ok\n${this.#describeStuck()}`);
    else send(503, `The worker cannot reach Redis, or is starting or stopping.\n${this.#describeStuck()}`);
  }

  /** A line for each stuck batch. They do not fail the check, since a slow batch looks the same as one that hangs. */
  #describeStuck(): string {
    const lines = this.workers.stuck.map(
      ({ task, id, size, seconds }) =>
        `stuck: batch ${id} of task "${task}", ${counted(size, 'request')}, running for ${span(seconds)}`,
    );
    return lines.map((line) => `${printable(line)}\n`).join('');
  }

  async #scrape(): Promise<string> {
    const reading = Promise.all(this.tasks.map(async (task) => [task.name, await task.stats()] as const));
    const counts = await Promise.race([reading.catch(() => []), sleep(REDIS_TIMEOUT_MS, [])]);
    // Without Redis the gauges are left out, since stale values would look current.
    for (const gauge of [this.#backlog, this.#oldest, this.#paused]) gauge.reset();
    for (const [task, stats] of counts) this.#setGauges(task, stats);
    this.#healthy.set(Number(this.workers.isHealthy));
    return this.#registry.metrics();
  }

  #setGauges(task: string, stats: TaskStats): void {
    for (const state of ['waiting', 'delayed', 'running', 'dead'] as const) {
      this.#backlog.set({ task, state }, stats[state]);
    }
    this.#oldest.set({ task }, stats.oldestWaiting ?? 0);
    this.#paused.set({ task }, Number(stats.paused));
  }

  #histogram(name: string, help: string, buckets: number[]): Histogram {
    return new Histogram({ ...this.#named(name, help), buckets });
  }

  #named(name: string, help: string, ...labels: string[]) {
    return { name: `sheaf_${name}`, help, labelNames: ['task', ...labels], registers: [this.#registry] };
  }
}
