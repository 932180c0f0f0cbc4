import { EventEmitter, once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import type { App, Batches, BatchesOptions, CallOptions, Request, Worker, WorkerOptions } from 'sheaf';
import type { Build } from './builds.js';
import { makePayloads, type Payload, TASK } from './load.js';
import type { Rig } from './rig.js';
import { note } from './row.js';

/** What a handler does with each request. */
export type Outcome = (request: Request) => void;

const failure = new Error('refused');
export const succeed: Outcome = (request) => request.resolve(1);
export const fail: Outcome = (request) => request.reject(failure);

/** A batch whose handler waits to be told how to end it. */
interface HeldBatch {
  id: string;
  requests: Request[];
  end(outcome: Outcome): void;
}

const PART_SIZE = 50_000;
const PATIENCE_MS = 120_000;

/** One task on an empty Redis, whose caller and worker are in this process. */
export class Stage {
  readonly task: Batches<[Payload]>;
  /** The running batches, oldest first. */
  readonly held: HeldBatch[] = [];
  readonly #app: App;
  readonly #changes = new EventEmitter();
  readonly #running = new Set<string>();
  /** While this is set, the handler holds nothing, and gives each request this outcome at once. */
  #outcome: Outcome | undefined;

  private constructor(
    rig: Rig,
    build: Build,
    readonly options: BatchesOptions<[Payload]>,
    private readonly payloadBytes: number,
  ) {
    // Holding batches for long is meant here, so the warnings about it are left out.
    this.#app = new build.App({ broker: rig.url, sendTimeout: 60, logger: { warn() {}, error: note } });
    this.task = this.#app.batches<[Payload]>(TASK, options, async (requests, { id }) => {
      this.#running.add(id);
      const outcome =
        this.#outcome ??
        (await new Promise<Outcome>((end) => {
          this.held.push({ id, requests, end });
          this.#changes.emit('change');
        }));
      requests.forEach(outcome);
    });
  }

  /** Empties Redis, and runs `play` on a new stage. What it leaves in Redis stays there. */
  static async run<T>(
    rig: Rig,
    build: Build,
    { options, payloadBytes }: { options: BatchesOptions<[Payload]>; payloadBytes: number },
    play: (stage: Stage) => Promise<T>,
  ): Promise<T> {
    await rig.redis.flushdb();
    const stage = new Stage(rig, build, options, payloadBytes);
    try {
      return await play(stage);
    } finally {
      const closing = stage.#app.close();
      stage.#outcome = succeed;
      for (const batch of stage.held) batch.end(succeed);
      await closing;
    }
  }

  /** A request's argument. */
  payload(n: number): Payload {
    return makePayloads(n, 1, this.payloadBytes)[0] as Payload;
  }

  /** Sends `count` requests in bulk, numbered from 0 unless `numberOf` says otherwise. Gives their ids. */
  async send(
    count: number,
    optionsOf: (n: number) => CallOptions = () => ({}),
    numberOf: (n: number) => number = (n) => n,
  ): Promise<string[]> {
    const parts = [];
    for (let from = 0; from < count; from += PART_SIZE) {
      const payloads = makePayloads(from, Math.min(PART_SIZE, count - from), this.payloadBytes);
      const { ids } = await this.task.delayMany(payloads, ({ n, text }) => ({
        args: [{ n: numberOf(n), text }],
        ...optionsOf(n),
      }));
      parts.push(ids);
    }
    return parts.flat();
  }

  /** Adds `count` requests to a campaign, numbered from 0. */
  async add(campaign: string, count: number): Promise<void> {
    for (let from = 0; from < count; from += PART_SIZE) {
      const payloads = makePayloads(from, Math.min(PART_SIZE, count - from), this.payloadBytes);
      await this.task.campaign(campaign).add(payloads, (payload) => ({ args: [payload] }));
    }
  }

  /** Starts a worker, which holds each batch until `endBatch()`. */
  async startWorker(options: WorkerOptions = {}): Promise<Worker> {
    const worker = this.#app.worker(options).on('batchEnd', ({ id }) => {
      this.#running.delete(id);
      this.#changes.emit('change');
    });
    await worker.start();
    return worker;
  }

  /** Runs a worker until no request is left, and gives each the same outcome. */
  async drain(outcome: Outcome): Promise<void> {
    this.#outcome = outcome;
    const worker = await this.startWorker();
    while ((await countUnfinished(this.task)) > 0) await sleep(50);
    await worker.stop();
    this.#outcome = undefined;
  }

  /** Waits until the worker holds `count` batches, and gives the last of those. */
  async untilHeld(count: number): Promise<HeldBatch> {
    await this.#until(() => this.held.length >= count, `the worker did not start batch ${count}`);
    return this.held[count - 1] as HeldBatch;
  }

  /** Ends a held batch, and waits until Redis has its outcomes. */
  async endBatch(batch: HeldBatch, outcome: Outcome): Promise<void> {
    this.held.splice(this.held.indexOf(batch), 1);
    batch.end(outcome);
    await this.#until(() => !this.#running.has(batch.id), 'the worker did not settle its batch');
  }

  async #until(isDone: () => boolean, complaint: string): Promise<void> {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    while (!isDone()) {
      await once(this.#changes, 'change', { signal }).catch(() => {
        throw new Error(`${complaint} within ${PATIENCE_MS / 1000} seconds`);
      });
    }
  }
}

/** How many of a task's requests are waiting, delayed or running. */
export async function countUnfinished(task: Pick<Batches, 'stats'>): Promise<number> {
  const { waiting, delayed, running } = await task.stats();
  return waiting + delayed + running;
}
