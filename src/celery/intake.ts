import { Pump } from '../batch/pump.js';
import { HandOver, type HandOverContext } from './hand-over.js';
import type { Source, SourceContext, Transport } from './transport.js';

/** Moves the messages of one Celery queue to Sheaf's tasks, a chunk at a time. `hand-over.ts` has the steps. */
export class Intake {
  readonly #source: Source;
  readonly #pump: Pump;
  #handOver: HandOver | undefined;

  constructor(
    transport: Transport,
    private readonly context: HandOverContext & Omit<SourceContext, 'isStopping' | 'wake'>,
  ) {
    const pump = new Pump((isStopping) => this.#step(isStopping), context.onError);
    this.#pump = pump;
    this.#source = transport.source(context.rules.queue, {
      ...context,
      isStopping: () => pump.isStopping,
      wake: () => pump.wake(),
    });
  }

  /** Whether it is moving messages. Waiting for room does not count, since there may never be any. */
  get isBusy(): boolean {
    if (this.#handOver?.waitsForRoom || this.#source.waitsForRoom) return false;
    return !this.#pump.isResting || this.#source.expectsMore;
  }

  /** Takes no more messages, and delivers those that it has, unless they must wait. */
  async stop(): Promise<void> {
    await this.#pump.stop();
    await this.#source.close();
  }

  async #step(isStopping: boolean): Promise<number> {
    this.#handOver = undefined;
    const chunk = await this.#source.read(isStopping);
    if (typeof chunk === 'number') return chunk;
    this.#handOver = new HandOver(this.context, this.#source, chunk);
    const receipt = await this.#handOver.run();
    if (receipt) await this.#source.ack(chunk, receipt);
    return 0;
  }
}
