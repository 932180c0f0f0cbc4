import { randomBytes } from 'node:crypto';
import { EventEmitter } from 'node:events';
import { hostname } from 'node:os';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { outsideCaller } from '../batch/async-context.js';
import { within } from '../batch/deferred.js';
import type { Definition } from '../batch/definition.js';
import { ClosedError, WorkerLostError } from '../batch/errors.js';
import { NoReplyError } from '../broker/faults.js';
import type { Broker } from '../store/broker.js';
import type { StuckBatch } from '../store/snapshot.js';
import type { BufferingConsumer } from './buffering-consumer.js';
import { type AppListeners, Events, type WorkerEvents } from './events.js';
import type { HeartbeatReply } from './lease-thread.js';
import type { Leases } from './leases.js';
import type { WorkerParts } from './membership.js';
import type { WorkerSettings } from './options.js';

/** What a worker needs from its app. */
export interface WorkerHost {
  readonly broker: Broker;
  readonly listeners: AppListeners;
  /** The tasks to serve, as they stand now. */
  tasks(): Definition[];
  services(context: ServiceContext): Promise<Service[]>;
  /** Called once the worker has stopped. */
  onStopped(): void;
}

/** Something that runs for as long as a worker does. */
export interface Service {
  /** It is in the middle of work that may add requests. */
  readonly isBusy?: boolean;
  /** If it rejects, so does the worker's `start()`. */
  start(): Promise<void>;
  /** Called when the app may have gained a task or a schedule. */
  refresh(): Promise<void>;
  /** Called once the worker's last outcomes are stored, also after a failed start. It has a few seconds. */
  stop(): Promise<void>;
}

/** What a service is told of its worker. */
export interface ServiceContext {
  readonly broker: Broker;
  readonly workerId: string;
  readonly leaseMs: number;
  /** The tasks that the worker serves. */
  taskNames(): string[];
  /** Emits the worker's `error` event. */
  onError(error: unknown): void;
}

const POLL_MS = 5_000;
// Signals are aborted this long before the shutdown deadline, or a fifth of the way before it if that is less.
const ABORT_LEAD_MS = 5_000;
// How long leaving may take after the deadline, should Redis be away.
const LEAVE_MS = 3_000;

/** Runs the batches of an app's tasks. It handles no signals, so it can live inside any program. */
export class Worker extends EventEmitter<WorkerEvents> {
  /** Names the worker in Redis: its host, its process id, and a random part. */
  readonly id = `${hostname().replace(/[^\w-].*/, '')}-${process.pid}-${randomBytes(4).toString('hex')}`;
  readonly #host: WorkerHost;
  readonly #settings: WorkerSettings;
  readonly #events: Events;
  readonly #consumers = new Map<string, BufferingConsumer>();
  /** Made at the first start. */
  #parts: WorkerParts | undefined;
  #services: Service[] = [];
  #leases: Leases | undefined;
  #timers: NodeJS.Timeout[] = [];
  #starting: Promise<void> | undefined;
  #refreshing: Promise<void> = Promise.resolve();
  #stopping: Promise<void> | undefined;
  #wasStuck = false;
  /** It doubles with each warning, so that a worker whose batches are simply long does not fill its log. */
  #warnsAfterSeconds = 0;

  /** @internal */
  constructor(host: WorkerHost, settings: WorkerSettings) {
    super();
    this.#host = host;
    this.#settings = settings;
    this.#events = new Events(this, host.listeners, host.broker.settings.logger);
  }

  /** How many batches it runs at once. */
  get concurrency(): number {
    return this.#settings.concurrency;
  }

  /** The names of the tasks that it serves. */
  get tasks(): string[] {
    return this.#consumers.size > 0 ? [...this.#consumers.keys()] : this.#host.tasks().map((task) => task.name);
  }

  /** Whether it has started, is not stopping, and can reach Redis. */
  get isHealthy(): boolean {
    return !this.#stopping && this.#host.broker.connection.isReady && this.#leases?.isHealthy === true;
  }

  /** Whether it is running a batch, storing outcomes, or passing on a callback, a schedule's tick or Celery's messages. */
  get isBusy(): boolean {
    const memberships = [...this.#consumers.values()].map(({ membership }) => membership);
    return [...memberships, ...this.#services].some((part) => part.isBusy);
  }

  /**
   * The batches that are holding this worker up, oldest first. It is empty unless, for a whole `lease`, running batches
   * have filled every slot or used the memory that the next batch needs.
   */
  get stuck(): StuckBatch[] {
    if (!this.#parts) return [];
    const nowMs = performance.now();
    const running = [...this.#consumers.values()].flatMap(({ membership: { task, running } }) =>
      running.map(({ run: { flushed }, takenAtMs }) => {
        return { task: task.name, id: flushed.id, size: flushed.envelopes.length, seconds: (nowMs - takenAtMs) / 1000 };
      }),
    );
    const { leaseMs, loop, memory } = this.#parts;
    const holdsSlots = running.length >= this.concurrency && nowMs - loop.lastStartAtMs >= leaseMs;
    return holdsSlots || memory.waitedMs >= leaseMs ? running.sort((a, b) => b.seconds - a.seconds) : [];
  }

  /** Connects and starts taking batches. It rejects at once if Redis is away or unfit, and may then be called again. */
  async start(): Promise<void> {
    if (this.#stopping) throw new ClosedError('a worker that was stopped cannot start again. Make a new one.');
    // Handlers inherit the context of the timers and connections that are made here.
    this.#starting ??= outsideCaller(() => this.#start()).catch(async (error) => {
      await this.#shutDown();
      this.#consumers.clear();
      this.#starting = undefined;
      throw error;
    });
    await this.#starting;
  }

  /** Takes no more batches, and gives the running ones until `shutdownTimeout`. Buffered requests keep their place. */
  stop(): Promise<void> {
    this.#stopping ??= Promise.resolve(this.#starting)
      .then(
        () => this.#shutDown(),
        () => {},
      )
      .finally(() => this.#host.onStopped());
    return this.#stopping;
  }

  /**
   * Takes up the tasks and schedules that the app has gained since the start.
   * @internal
   */
  refresh(): void {
    outsideCaller(() => this.#refresh());
  }

  #refresh(): void {
    // One that has not started, or fails to, reads them all when it does.
    const started = this.#starting?.then(
      () => true,
      () => false,
    );
    this.#refreshing = this.#refreshing.then(async () => {
      try {
        if (!(await started) || this.#stopping) return;
        const added = this.#host.tasks().filter(({ name }) => !this.#consumers.has(name));
        for (const task of added) {
          const consumer = await this.#join(task);
          if (this.#stopping) return await consumer.membership.leave();
          await consumer.start();
        }
        for (const service of this.#services) await service.refresh();
      } catch (error) {
        if (!(error instanceof NoReplyError)) this.#events.error(error);
        setTimeout(() => this.refresh(), POLL_MS).unref();
      }
    });
  }

  async #start(): Promise<void> {
    const [{ broker }, { leaseMs }, events] = [this.#host, this.#settings, this.#events];
    const { prefix, resultExpiresMs } = broker.settings;
    const tasks = this.#host.tasks();
    const { id, concurrency } = this;
    const { Leases, makeParts } = await import('./engine.js');
    this.#parts ??= makeParts({ id, leaseMs, broker, events }, concurrency);
    const info = { id, hostname: hostname(), pid: process.pid, concurrency, startedAtMs: Date.now() };
    this.#leases = new Leases(
      { address: broker.address, settings: { prefix, resultExpiresMs, replicas: 0 }, leaseMs, info },
      { onError: events.error, onReply: (task, reply) => this.#actOn(task, reply) },
    );
    await broker.connection.connect();

    const joins = tasks.map((task) => this.#join(task));
    await Promise.allSettled(joins);
    await Promise.all(joins);
    // No batch is taken until its lease can be renewed.
    await this.#leases.start();
    const context = { broker, workerId: id, leaseMs, taskNames: () => this.tasks, onError: events.error };
    this.#services = await this.#host.services(context);
    for (const service of this.#services) await service.start();
    this.#timers = [setInterval(() => this.#poll(), POLL_MS), setInterval(() => this.#checkStuck(), leaseMs / 3)];
    await this.#forEachTask((consumer) => consumer.start());
  }

  async #join(task: Definition): Promise<BufferingConsumer> {
    const { join } = await import('./engine.js');
    const consumer = await join(task, this.#parts as WorkerParts);
    this.#consumers.set(task.name, consumer);
    this.#leases?.add({ name: task.name, seenSerial: consumer.membership.reporter.sharedSerial });
    return consumer;
  }

  #actOn(task: string, { wasForgotten, shouldTake, shouldRecover, shouldTend, lostSerial }: HeartbeatReply): void {
    const consumer = this.#consumers.get(task);
    // The first heartbeat may find a callback that a lost worker left, and a short-lived worker gets no second one.
    if (shouldTend && !this.#stopping) consumer?.membership.tend();
    if (!consumer || this.#timers.length === 0) return;
    const { membership } = consumer;
    // Redis answers each of these with whether the take is lost, which aborts its batches' signals.
    if (wasForgotten) for (const { take } of membership.running) take.open();
    // A report needs no slot, so it does not wait for a take.
    if (lostSerial) membership.reporter.report(lostSerial).catch(this.#events.error);
    if (wasForgotten || shouldTake) consumer.wake();
    if (shouldRecover) void membership.recover();
  }

  /** The slow poll, for a wake that was missed or a settle that Redis lost. */
  #poll(): void {
    const { stuck } = this;
    for (const consumer of this.#consumers.values()) {
      void consumer.membership.poll(stuck);
      consumer.wake();
    }
  }

  #checkStuck(): void {
    const { stuck } = this;
    if (stuck.length > 0 || this.#wasStuck) this.#poll();
    this.#wasStuck = stuck.length > 0;
    const seconds = stuck[0]?.seconds ?? 0;
    if (seconds <= this.#warnsAfterSeconds) return;
    this.#warnsAfterSeconds = 2 * seconds;
    const list = stuck
      .slice(0, 10)
      .map((batch) => `${batch.id} of ${JSON.stringify(batch.task)} (${Math.round(batch.seconds)} s)`);
    this.#host.broker.settings.logger.warn(
      `this worker has no room for another batch, because these have not ended: ${list.join(', ')}. ` +
        'If these handlers should have returned, give their tasks a timeLimit and have them follow batch.signal.',
      { stuck },
    );
  }

  async #shutDown(): Promise<void> {
    const { shutdownTimeoutMs } = this.#settings;
    const onError = this.#events.error;
    for (const timer of this.#timers.splice(0)) clearInterval(timer);
    const abort = (): unknown =>
      this.#forEachTask(({ membership }) => {
        for (const { run } of membership.running) run.abort(new WorkerLostError('the worker is shutting down.'));
      });
    const aborter = setTimeout(abort, shutdownTimeoutMs - Math.min(ABORT_LEAD_MS, shutdownTimeoutMs / 5));
    const stops = new Map<BufferingConsumer, Promise<void>>();
    const finish = async (consumer: BufferingConsumer): Promise<void> => {
      stops.set(consumer, consumer.stop());
      // A take that was accepted just before the stop starts its batches within this turn.
      await nextTurn();
      await consumer.membership.idle();
      await consumer.membership.settler.drain();
    };
    await within(shutdownTimeoutMs, this.#forEachTask(finish));
    clearTimeout(aborter);

    // Heartbeats stop first, or one could bring the worker back after it left. Services stop last, since they may
    // have outcomes to pass on.
    await this.#leases?.stop();
    const leave = async (consumer: BufferingConsumer): Promise<void> => {
      consumer.stopListening();
      for (const { run } of consumer.membership.running) run.abandon();
      await stops.get(consumer);
      await consumer.membership.leave().catch(onError);
    };
    await within(LEAVE_MS, this.#forEachTask(leave));
    await within(LEAVE_MS, Promise.all(this.#services.splice(0).map((service) => service.stop().catch(onError))));
  }

  #forEachTask(act: (consumer: BufferingConsumer) => unknown): Promise<unknown> {
    return Promise.all([...this.#consumers.values()].map(act));
  }
}
