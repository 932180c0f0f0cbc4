import type { Definition } from '../batch/definition.js';
import type { Service, ServiceContext } from '../worker/worker.js';
import { Backend } from './backend.js';
import { Permits } from './hand-over.js';
import { Intake } from './intake.js';
import type { CelerySettings } from './options.js';
import { CeleryQueue } from './queue.js';
import { Relay } from './relay.js';
import { CeleryServer } from './server.js';

// Within the few seconds that a service has. What is cut short is finished by another worker.
const STOP_MS = 2_500;

/** Takes messages from Celery's queues, and gives their outcomes to its backend, for as long as a worker runs. */
export class CeleryService implements Service {
  readonly #broker: CeleryServer;
  readonly #backend: CeleryServer | undefined;
  readonly #relay: Relay | undefined;
  #intakes: Intake[] = [];

  /** @param definitions All of the app's tasks. A worker passes on the messages of those that it does not serve too. */
  constructor(
    private readonly settings: CelerySettings,
    private readonly definitions: ReadonlyMap<string, Definition>,
    private readonly context: ServiceContext,
  ) {
    const own = context.broker.settings;
    this.#broker = new CeleryServer('broker', settings.broker, own);
    this.#backend = settings.backend && new CeleryServer('backend', settings.backend, own);
    this.#relay =
      this.#backend && new Relay(context, new Backend(this.#backend, settings.backendKeyPrefix, own.resultExpiresMs));
  }

  get isBusy(): boolean {
    return this.#intakes.some((intake) => intake.isBusy);
  }

  async start(): Promise<void> {
    await this.#broker.connect();
    await this.#relay?.start();
    this.#intakes = this.settings.queues.map((name) => this.#startIntake(name));
  }

  async refresh(): Promise<void> {
    await this.#relay?.listen();
  }

  async stop(): Promise<void> {
    const close = (): void => {
      this.#broker.close();
      this.#backend?.close();
    };
    const timer = setTimeout(close, STOP_MS);
    await Promise.all([...this.#intakes.map((intake) => intake.stop()), this.#relay?.stop()]);
    clearTimeout(timer);
    close();
  }

  #startIntake(name: string): Intake {
    const { broker, workerId, leaseMs, onError } = this.context;
    const { keyPrefix } = this.settings;
    const base = `${keyPrefix}${broker.settings.prefix}:celery:${name}:`;
    const context = {
      broker,
      queue: new CeleryQueue(this.#broker, keyPrefix + name, base, workerId),
      permits: new Permits(leaseMs),
      hasBackend: this.#relay !== undefined,
      defined: (task: string) => this.definitions.get(task),
      onRejected: (task: string) => this.#relay?.wake(task),
    };
    return new Intake(context, this.settings.broker, onError);
  }
}
