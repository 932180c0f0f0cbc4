import type { Definition } from '../batch/definition.js';
import { HIGH, LOW } from '../batch/priority.js';
import type { Service, ServiceContext } from '../worker/worker.js';
import type { Rules } from './arrival.js';
import { Backend } from './backend.js';
import { Dispatcher } from './dispatcher.js';
import { Intake } from './intake.js';
import type { CelerySettings } from './options.js';
import { RabbitTransport } from './rabbitmq/transport.js';
import { RedisTransport } from './redis/transport.js';
import { Relay } from './relay.js';
import { Revokes } from './revokes.js';
import { CeleryServer } from './server.js';
import { TaskClock } from './task-clock.js';
import type { Transport } from './transport.js';

// A worker gives each service a few seconds to stop. Another worker finishes whatever this cuts short.
const STOP_MS = 2_500;

/** Takes messages from Celery's queues, and gives their outcomes back to Celery, for as long as a worker runs. */
export class CeleryService implements Service {
  readonly #transport: Transport;
  readonly #backend: Backend | undefined;
  readonly #relay: Relay;
  readonly #revokes: Revokes;
  #intakes: Intake[] = [];

  /** @param definitions All of the app's tasks. A worker also moves messages for tasks that it does not serve. */
  constructor(
    private readonly settings: CelerySettings,
    private readonly definitions: ReadonlyMap<string, Definition>,
    private readonly context: ServiceContext,
  ) {
    const { broker, backend } = settings;
    const own = context.broker.settings;
    this.#transport =
      broker.kind === 'rabbitmq'
        ? new RabbitTransport(broker, settings, context)
        : new RedisTransport(broker, settings, context);
    this.#backend =
      typeof backend === 'object'
        ? new Backend(new CeleryServer('backend', backend, own), settings.backendKeyPrefix, own.resultExpiresMs)
        : undefined;
    const dispatcher = new Dispatcher({
      settings,
      transport: this.#transport,
      backend: this.#backend,
      defines: (task) => definitions.has(task),
      onError: context.onError,
    });
    this.#relay = new Relay(context, dispatcher);
    this.#revokes = new Revokes(context, () => [...definitions.keys()]);
  }

  get isBusy(): boolean {
    return this.#transport.isBusy || this.#relay.isBusy || this.#intakes.some((intake) => intake.isBusy);
  }

  async start(): Promise<void> {
    const { onError } = this.context;
    await this.#transport.start();
    // Neither failure stops the worker: outcomes can wait for the backend, and tasks can run without revokes.
    this.#backend?.server.connect().catch(onError);
    await this.#transport.listen((received) => this.#revokes.hear(received)).catch(onError);
    await this.#relay.start();
    this.#intakes = this.settings.queues.map((name) => this.#startIntake(name));
  }

  refresh(): Promise<void> {
    return this.#relay.listen();
  }

  async stop(): Promise<void> {
    const close = (): void => {
      this.#transport.close();
      this.#backend?.server.close();
    };
    const timer = setTimeout(close, STOP_MS);
    await Promise.all([...this.#intakes.map((intake) => intake.stop()), this.#revokes.stop(), this.#relay.stop()]);
    await this.#transport.stop();
    clearTimeout(timer);
    close();
  }

  #startIntake(queue: string): Intake {
    return new Intake(this.#transport, {
      ...this.context,
      rules: this.#rulesFor(queue),
      clock: new TaskClock(),
      defined: (task) => this.definitions.get(task),
      leastMaxWaiting: () => Math.min(...Array.from(this.definitions.values(), (task) => task.maxWaiting ?? Infinity)),
      onRejected: (task) => this.#relay.wake(task),
    });
  }

  #rulesFor(queue: string): Rules {
    const { backend, resultExtended, defaultPriority } = this.settings;
    const usual = this.#transport.placeOf(defaultPriority);
    const rankOf = (priority: number): number | undefined => {
      const place = priority === defaultPriority ? usual : this.#transport.placeOf(priority);
      if (place === usual) return undefined;
      return place < usual ? HIGH : LOW;
    };
    const { cannotSend } = this.#transport;
    return { queue, cannotSend, backend: typeof backend === 'object' ? 'redis' : backend, resultExtended, rankOf };
  }
}
