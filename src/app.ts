import type { StandardSchemaV1 } from '@standard-schema/spec';
import {
  type AppOptions,
  type AppSettings,
  appSettings,
  type ConfigureOptions,
  checkConfigure,
} from './app-options.js';
import { checkValue } from './batch/check.js';
import { checkTaskName, type Definition, defineBatches, defineTask } from './batch/definition.js';
import { ClosedError, OptionError } from './batch/errors.js';
import { AppLogger } from './batch/logger.js';
import type { BatchesOptions, TaskOptions } from './batch/options.js';
import { aboutLimit, defineLimit, type LimitOptions, limitName } from './batch/rates.js';
import type { Schema, SchemaInputs, SchemaOutputs } from './batch/schema.js';
import type { CallOptions } from './client/call.js';
import { CloseHooks } from './client/close-hooks.js';
import { Limit } from './client/limit.js';
import { type Drained, Recording } from './client/local/recording.js';
import { AppMiddleware, type Middleware } from './client/middleware.js';
import { PendingCalls } from './client/pending-calls.js';
import type { AsyncResult } from './client/results.js';
import { TaskClient, type TaskContext } from './client/task-client.js';
import { Batches, type BatchHandler, Task, type TaskFunction } from './client/tasks.js';
import { Transports } from './client/transports.js';
import type { ScheduleStatus } from './schedule/listing.js';
import { checkScheduleName, defineSchedule, type Schedule, type ScheduleOptions } from './schedule/options.js';
import { Broker } from './store/broker.js';
import { AppListeners, type Listener, type WorkerEvents } from './worker/events.js';
import { selectTasks, type WorkerOptions, workerSettings } from './worker/options.js';
import { type Service, type ServiceContext, Worker } from './worker/worker.js';

const BRAND = Symbol.for('sheaf.App');

type Input<Given> = Given extends Schema ? StandardSchemaV1.InferInput<Given> : unknown;
type Output<Given> = Given extends Schema ? StandardSchemaV1.InferOutput<Given> : unknown;
type WithSchemas<Options, Args, Result> = Omit<Options, 'schema' | 'resultSchema'> & {
  schema: Args;
  resultSchema?: Result;
};

/** Holds a program's tasks and its connections to Redis. It connects on first use. */
export class App {
  readonly #settings: AppSettings;
  readonly #broker: Broker | undefined;
  readonly #recording: Recording | undefined;
  readonly #transports: Transports;
  readonly #definitions = new Map<string, Definition>();
  readonly #clients = new Map<string, TaskClient>();
  readonly #limits = new Map<string, Limit>();
  readonly #schedules = new Map<string, Schedule>();
  readonly #workers = new Set<Worker>();
  readonly #pending = new PendingCalls();
  readonly #listeners = new AppListeners();
  readonly #middleware = new AppMiddleware();
  readonly #closeHooks = new CloseHooks();
  readonly #logger: AppLogger;
  /** Set when `close()` is called. Handlers and `onClose()` functions may still use the app until `#isClosed`. */
  #closing: Promise<void> | undefined;
  #isClosed = false;

  constructor(options: AppOptions = {}) {
    const settings = appSettings(options);
    this.#settings = settings;
    this.#logger = new AppLogger(settings.logger);
    this.#broker =
      settings.mode === 'redis' ? new Broker(settings.address, { ...settings, logger: this.#logger }) : undefined;
    this.#recording = settings.mode === 'record' ? new Recording() : undefined;
    this.#transports = new Transports({
      broker: this.#broker,
      recording: this.#recording,
      definitions: this.#definitions,
      logger: this.#logger,
      pending: this.#pending,
    });
    Object.defineProperty(this, BRAND, { value: true });
  }

  /** Recognises an app, even one from another copy of the library. */
  static isApp(value: unknown): value is App {
    return typeof value === 'object' && value !== null && BRAND in value;
  }

  /** Where the app's Redis is, with no password. */
  get brokerLabel(): string {
    return (this.#broker ?? this.#settings).address.label;
  }

  /**
   * Changes the broker or the logger of an app that was made elsewhere, as the `sheaf` command does. The broker can be
   * changed only before the app first uses Redis.
   */
  configure(options: ConfigureOptions): void {
    const { address, logger, defaultLogger } = checkConfigure(options);
    if (address) this.#broker?.moveTo(address);
    if (logger) this.#logger.own = logger;
    if (defaultLogger) this.#logger.fallback = defaultLogger;
  }

  /** Listens to an event of all the app's workers, including those that are made later. */
  on<Name extends keyof WorkerEvents>(event: Name, listener: Listener<Name>): this {
    this.#listeners.add(event, listener);
    return this;
  }

  /** Removes a listener that `on()` added. */
  off<Name extends keyof WorkerEvents>(event: Name, listener: Listener<Name>): this {
    this.#listeners.remove(event, listener);
    return this;
  }

  /** Adds middleware around each call, each handler, or both, of all the app's tasks. The first added is outermost. */
  use(middleware: Middleware): this {
    this.#middleware.add(middleware);
    return this;
  }

  /**
   * Adds a function for `close()` to await once the workers have stopped. The function added last runs first. These
   * functions may still call tasks.
   */
  onClose(fn: () => unknown): this {
    this.#closeHooks.add(fn);
    return this;
  }

  /** Defines a batch task whose types come from its schemas. Leave the handler out to only declare it. */
  batches<const Schemas extends readonly Schema[], Result extends Schema | undefined = undefined>(
    name: string,
    options: WithSchemas<BatchesOptions<SchemaOutputs<Schemas>>, Schemas, Result>,
    handler?: BatchHandler<SchemaOutputs<Schemas>, Input<Result>>,
  ): Batches<SchemaInputs<Schemas>, Output<Result>, SchemaOutputs<Schemas>, Input<Result>>;
  /** Defines a task whose handler takes an array of requests. Leave the handler out to only declare it. */
  batches<Args extends unknown[] = unknown[], Value = unknown>(
    name: string,
    options: BatchesOptions<Args> & { resultSchema?: Schema<unknown, Value> },
    handler?: BatchHandler<Args, Value>,
  ): Batches<Args, Value>;
  batches(name: string, options: unknown, handler?: BatchHandler<never>): Batches {
    const definition = defineBatches(checkTaskName(name), options);
    const task = new Batches(this.#contextOf(name), definition);
    return this.#register(definition, handler === undefined ? task : task.handle(handler as BatchHandler));
  }

  /** Defines a plain task whose types come from its schemas. Leave the function out to only declare it. */
  task<const Schemas extends readonly Schema[], Result extends Schema>(
    name: string,
    options: WithSchemas<TaskOptions<SchemaOutputs<Schemas>>, Schemas, Result> & { resultSchema: Result },
    fn?: TaskFunction<SchemaOutputs<Schemas>, Input<Result>>,
  ): Task<SchemaInputs<Schemas>, Output<Result>, SchemaOutputs<Schemas>, Input<Result>>;
  /** Defines a plain task whose argument types come from its schema. Leave the function out to only declare it. */
  task<const Schemas extends readonly Schema[], Value = unknown>(
    name: string,
    options: WithSchemas<TaskOptions<SchemaOutputs<Schemas>>, Schemas, undefined>,
    fn?: TaskFunction<SchemaOutputs<Schemas>, Value>,
  ): Task<SchemaInputs<Schemas>, Value, SchemaOutputs<Schemas>>;
  /** Defines a task whose function takes one request's arguments. Leave the function out to only declare it. */
  task<Args extends unknown[] = unknown[], Value = unknown>(
    name: string,
    options: TaskOptions<Args> & { resultSchema?: Schema<unknown, Value> },
    fn?: TaskFunction<Args, Value>,
  ): Task<Args, Value>;
  task(name: string, options: unknown, fn?: TaskFunction<never>): Task {
    const definition = defineTask(checkTaskName(name), options);
    const task = new Task(this.#contextOf(name), definition);
    return this.#register(definition, fn === undefined ? task : task.handle(fn as TaskFunction));
  }

  /** The task of this name. It need not be defined in this process. */
  taskNamed<Args extends unknown[] = unknown[], Value = unknown>(name: string): TaskClient<Args, Value> {
    const task = this.#clients.get(checkTaskName(name)) ?? new TaskClient(this.#contextOf(name), name);
    this.#clients.set(name, task);
    return task as TaskClient<Args, Value>;
  }

  /** The names of the tasks that are defined here, or were ever called, served or paused in this Redis, in order. */
  async taskNames(): Promise<string[]> {
    return this.#namesOf(this.#definitions, this.#broker?.taskNames());
  }

  /** Defines a limit that tasks share. Give it to each as its `rateLimit`. */
  limit(name: string, options: LimitOptions): Limit {
    const definition = defineLimit(name, options);
    if (this.#limits.has(name)) throw new OptionError(`${aboutLimit(name)} is already defined.`);
    const limit = new Limit(this.#broker, this.#pending, name, definition);
    this.#limits.set(name, limit);
    return limit;
  }

  /** The shared limit of this name. It need not be defined in this process. */
  limitNamed(name: string): Limit {
    checkValue('limit', 'the name', name, limitName);
    return this.#limits.get(name) ?? new Limit(this.#broker, this.#pending, name);
  }

  /** The names of the shared limits that are defined here, or were ever served or set through this Redis, in order. */
  async limitNames(): Promise<string[]> {
    return this.#namesOf(this.#limits, this.#broker?.limitNames());
  }

  /** Sends a request to a task by its name. */
  async sendTask<Value = unknown>(
    name: string,
    args: unknown[] = [],
    options?: CallOptions,
  ): Promise<AsyncResult<Value>> {
    return this.taskNamed<unknown[], Value>(name).applyAsync(args, options);
  }

  /** Calls or flushes a task at set times. The app's workers fire each tick once, however many workers there are. */
  schedule<Args extends unknown[]>(name: string, options: ScheduleOptions<Args>): void {
    const schedule = defineSchedule(name, options, this.#settings.timezone);
    if (this.#schedules.has(name)) throw new OptionError(`schedule ${JSON.stringify(name)} is already defined.`);
    this.#schedules.set(name, schedule);
    this.#refreshWorkers();
  }

  /**
   * Saves a schedule in Redis, where any worker of its task fires it. It replaces a saved schedule of the same name,
   * but not one that is defined in code. Saving it unchanged does nothing.
   */
  async saveSchedule<Args extends unknown[]>(name: string, options: ScheduleOptions<Args>): Promise<void> {
    const schedule = defineSchedule(name, options, this.#settings.timezone);
    const broker = this.#requireBroker('saveSchedule()');
    const save = async (): Promise<void> => {
      if (schedule.call) await this.#clients.get(schedule.task)?.check(schedule.call.args);
      const { saveSchedule } = await import('./schedule/saved.js');
      await saveSchedule(broker, schedule);
    };
    await this.#pending.track(save());
  }

  /** Removes a schedule that was saved, and gives whether there was one. */
  async removeSchedule(name: string): Promise<boolean> {
    const [broker, checked] = [this.#requireBroker('removeSchedule()'), checkScheduleName(name)];
    return this.#pending.track(
      import('./schedule/saved.js').then(({ removeSchedule }) => removeSchedule(broker, checked)),
    );
  }

  /** Lists the schedules in workers' code and the saved ones, in the order of their next ticks, up to `limit`. */
  async schedules(options: { limit?: number } = {}): Promise<ScheduleStatus[]> {
    const broker = this.#requireBroker('schedules()');
    return this.#pending.track(
      import('./schedule/listing.js').then(({ listSchedules }) => listSchedules(broker, options)),
    );
  }

  /** Makes a worker. It does nothing until `start()`. */
  worker(options: WorkerOptions = {}): Worker {
    const settings = workerSettings(options);
    if (this.#closing) throw new ClosedError('the app is closed. Make a new App to start a worker again.');
    const worker: Worker = new Worker(
      {
        broker: this.#requireBroker('a worker'),
        listeners: this.#listeners,
        tasks: () => selectTasks(this.#definitions, settings.taskNames),
        services: (context) => this.#services(context),
        onStopped: () => this.#workers.delete(worker),
      },
      settings,
    );
    this.#workers.add(worker);
    return worker;
  }

  /** The workers that `worker()` has made, and that have not stopped. */
  get workers(): Worker[] {
    return [...this.#workers];
  }

  /**
   * With `record: true`: runs the recorded calls, and any calls that their handlers make, in the batches that a worker
   * would form. It skips all waits. Calls of a paused campaign, or of a task with no handler, stay recorded.
   */
  async drain(): Promise<Drained> {
    if (!this.#recording) throw new OptionError('app.drain() needs new App({ record: true }).');
    if (this.#isClosed) throw new ClosedError('the app is closed. Make a new App to record calls again.');
    return this.#pending.track(this.#recording.drain());
  }

  /** Connects now, and rejects at once if Redis is away or unfit. Otherwise the first call connects. */
  async connect(): Promise<void> {
    await this.#broker?.connection.connect();
  }

  /**
   * Stops the app's workers, awaits the `onClose()` functions, finishes its pending writes, and lets the process exit.
   * If one of those functions fails, it still does all that, and then rejects.
   */
  close(): Promise<void> {
    // An `onClose()` function may close a framework that in turn closes this app, and must not wait for itself.
    if (this.#closeHooks.isInside) return Promise.resolve();
    this.#closing ??= this.#close();
    return this.#closing;
  }

  async #close(): Promise<void> {
    // Workers stop first, since their handlers may still send requests.
    await Promise.all([...this.#workers].map((worker) => worker.stop()));
    // Calls end before the `onClose()` functions run, since a `delayMany()` may be reading from what those close.
    await this.#pending.finish(this.#settings.sendTimeoutMs);
    // Those functions may make calls of their own.
    if (await this.#closeHooks.run()) await this.#pending.finish(this.#settings.sendTimeoutMs);
    await this.#transports.close();
    this.#broker?.close();
    this.#isClosed = true;
    this.#closeHooks.rethrow();
  }

  /** What runs beside a worker's batches. It is loaded only here, so a program with no worker pays nothing for it. */
  async #services(context: ServiceContext): Promise<Service[]> {
    const { celery } = this.#settings;
    const [{ Scheduler }, { SavedScheduler }] = await Promise.all([
      import('./schedule/scheduler.js'),
      import('./schedule/saved-scheduler.js'),
    ]);
    const schedulers = [new Scheduler(this.#schedules, context), new SavedScheduler(context)];
    if (!celery) return schedulers;
    const { CeleryService } = await import('./celery/service.js');
    return [...schedulers, new CeleryService(celery, this.#definitions, context)];
  }

  /** Joins the names that are defined here with those that Redis lists, in order. */
  async #namesOf(defined: ReadonlyMap<string, unknown>, listed: Promise<string[]> | undefined): Promise<string[]> {
    const stored = listed ? await this.#pending.track(listed) : [];
    return [...new Set([...defined.keys(), ...stored])].sort();
  }

  #refreshWorkers(): void {
    for (const worker of this.#workers) worker.refresh();
  }

  #register<Defined extends TaskClient>(definition: Definition, task: Defined): Defined {
    if (this.#definitions.has(definition.name)) {
      throw new OptionError(
        `${definition.where} is already defined. To give a declared task its handler, call handle().`,
      );
    }
    this.#definitions.set(definition.name, definition);
    this.#clients.set(definition.name, task);
    return task;
  }

  #contextOf(name: string): TaskContext {
    const { timezone, resultExpiresMs } = this.#settings;
    return {
      broker: this.#broker,
      transport: this.#transports.of(name),
      recorder: this.#transports.recorderOf(name),
      timezone,
      resultExpiresMs,
      logger: this.#logger,
      pending: this.#pending,
      middleware: this.#middleware,
      onHandler: () => this.#refreshWorkers(),
    };
  }

  #requireBroker(use: string): Broker {
    if (this.#isClosed) throw new ClosedError('the app is closed. Make a new App to use Redis again.');
    if (!this.#broker) throw new OptionError(`App: ${use} needs Redis, and this app is eager or records.`);
    return this.#broker;
  }
}
