import { once } from 'node:events';
import { createServer, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { Registry } from 'prom-client';
import type { App } from '../../index.js';
import { Instruments } from '../../metrics/instruments.js';
import { CommandError, messageOf } from '../exit.js';
import { counted, printable, span } from '../text.js';
import type { Health } from './lifecycle.js';

/** Serves a worker's metrics to Prometheus, and its health check. */
export class Endpoints {
  // A registry of its own, so that nothing clashes with the user's metrics.
  readonly #registry = new Registry();
  readonly instruments = Instruments.in(this.#registry);

  /** @param served Gives the names of the tasks that the workers serve. */
  constructor(
    app: App,
    served: () => string[],
    private readonly workers: Health,
  ) {
    const watched = async () => served();
    this.instruments.sources.set(app, { served, watched, workers: () => [workers] });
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
    if (path === '/metrics') send(200, await this.#registry.metrics(), this.#registry.contentType);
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
}
