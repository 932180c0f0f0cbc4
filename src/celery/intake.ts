import { Pump } from '../batch/pump.js';
import type { Address } from '../broker/address.js';
import { HandOver, type HandOverContext } from './hand-over.js';
import { ListWatch } from './list-watch.js';
import type { Report, SpentChunk } from './queue.js';
import { retire } from './scripts.js';

/** Moves the messages of one Celery queue to Sheaf's tasks, a chunk at a time. `hand-over.ts` has the steps. */
export class Intake {
  readonly #context: HandOverContext;
  readonly #pump: Pump;
  readonly #watches: readonly ListWatch[];
  #report: Report = {};
  #waitsForRoom = false;

  constructor(
    context: Omit<HandOverContext, 'isStopping' | 'onRound'>,
    address: Address,
    onError: (error: unknown) => void,
  ) {
    const onRound = (wasFull: boolean): void => {
      this.#waitsForRoom = wasFull;
    };
    this.#context = { ...context, onRound, isStopping: () => this.#pump.isStopping };
    this.#pump = new Pump((isStopping) => this.#step(isStopping), onError);
    this.#watches = context.queue.lists.map((list) => new ListWatch(address, list, () => this.#pump.wake()));
  }

  /** It is moving messages. Waiting for room under `maxWaiting` does not count, since that may never come. */
  get isBusy(): boolean {
    return !this.#pump.isResting && !this.#waitsForRoom;
  }

  /** Finishes the chunk in hand if nothing holds it up, and takes no other. */
  stop(): Promise<void> {
    for (const watch of this.#watches) watch.close();
    return this.#pump.stop();
  }

  async #step(isStopping: boolean): Promise<number> {
    const { queue, permits } = this.#context;
    this.#waitsForRoom = false;
    const permitMs = permits.next();
    const { waitMs, spent, chunk } = await queue.nextTurn(this.#report, isStopping ? undefined : permitMs);
    // The queue notes one spent chunk, so a chunk counts as finished only if the marks of the last were retired too.
    const [tasks] = await Promise.all([
      chunk && new HandOver(this.#context, chunk, permitMs).run(),
      spent && this.#retire(spent),
    ]);
    this.#report = { finished: chunk && tasks && { id: chunk.id, tasks }, retired: spent?.id };
    if (chunk || spent) return 0;
    if (waitMs > 0) return waitMs;
    if (!isStopping) for (const watch of this.#watches) watch.arm();
    return Infinity;
  }

  async #retire({ id, tasks, lastPermitMs }: SpentChunk): Promise<void> {
    const { broker } = this.#context;
    await Promise.all(tasks.map((name) => broker.store(name).run(retire, { chunk: id, lastPermitMs })));
  }
}
