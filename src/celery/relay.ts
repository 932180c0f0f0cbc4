import { Pump } from '../batch/pump.js';
import { KEYS } from '../store/format.js';
import { outboxPage } from '../store/scripts.js';
import type { TaskStore } from '../store/task-store.js';
import type { ServiceContext } from '../worker/worker.js';
import type { Dispatcher } from './dispatcher.js';

const SWEEP_MS = 5_000;

/**
 * Carries outcomes from the tasks' outboxes to Celery. An outcome is put in its outbox as it is settled, and leaves
 * only once all that it causes is done, so any worker can finish what another began.
 */
export class Relay {
  readonly #pumps = new Map<string, Pump>();
  /** The listener on each task's outbox, by its channel. */
  readonly #listeners = new Map<string, () => void>();
  #sweeper: NodeJS.Timeout | undefined;
  #isStopping = false;

  constructor(
    private readonly context: ServiceContext,
    private readonly dispatcher: Dispatcher,
  ) {}

  /** Whether it is passing on outcomes, which may send steps to Sheaf's own queues. */
  get isBusy(): boolean {
    return [...this.#pumps.values()].some((pump) => !pump.isResting);
  }

  async start(): Promise<void> {
    await this.listen();
    await this.#sweep();
    this.#sweeper = setInterval(() => this.#sweep().catch(() => {}), SWEEP_MS);
  }

  /** Listens to the outbox of each task that the worker serves. */
  async listen(): Promise<void> {
    const { broker, taskNames } = this.context;
    const listen = (name: string): Promise<void> => {
      const channel = broker.store(name).base + KEYS.outboxChannel;
      const listener = this.#listeners.get(channel) ?? (() => this.wake(name));
      this.#listeners.set(channel, listener);
      return broker.subscriber.listen(channel, listener);
    };
    await Promise.all(taskNames().map(listen));
  }

  /** Has a task's outbox emptied. */
  wake(name: string): void {
    if (this.#isStopping) return;
    const pump = this.#pumps.get(name);
    if (pump) pump.wake();
    else this.#pumps.set(name, this.#drain(this.context.broker.store(name)));
  }

  /** Empties the outboxes one last time. */
  async stop(): Promise<void> {
    this.#isStopping = true;
    clearInterval(this.#sweeper);
    for (const [channel, listener] of this.#listeners) this.context.broker.subscriber.forget(channel, listener);
    await Promise.all([...this.#pumps.values()].map((pump) => pump.stop()));
  }

  /** Checks every outbox, in case a notification was lost. A task that nobody serves can have rejections and revokes. */
  async #sweep(): Promise<void> {
    const { broker, taskNames } = this.context;
    for (const name of taskNames()) this.wake(name);
    for (const name of await broker.taskNames()) this.wake(name);
  }

  #drain(store: TaskStore): Pump {
    let delivered: string | undefined;
    return new Pump(async () => {
      const {
        stamp,
        messages = [],
        waitMs,
      } = await store.run(outboxPage, { ofCallbacks: false, worker: this.context.workerId, delivered });
      if (!stamp) return waitMs ?? Infinity;
      await this.dispatcher.dispatch({ task: store.name, stamp, outcomes: messages });
      delivered = stamp;
      return 0;
    }, this.context.onError);
  }
}
