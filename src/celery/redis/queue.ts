import { randomBytes } from 'node:crypto';
import type { Address } from '../../broker/address.js';
import type { Values } from '../../store/contract.js';
import { findList, nextTurn, type QUEUE, renew, retire, stage } from '../scripts.js';
import type { CeleryServer } from '../server.js';
import type { Chunk, Receipt, Source, SourceContext } from '../transport.js';
import { ListWatch } from './list-watch.js';
import { Wrapped } from './wrapper.js';

type Turn = Values<typeof nextTurn.reply>;

/** Where a queue is on Celery's broker. */
export interface QueuePlace {
  readonly server: CeleryServer;
  readonly address: Address;
  /** Its lists, most urgent first. */
  readonly lists: readonly string[];
  /** The lists that it would have if Celery's transport options were not what Sheaf was told. */
  readonly strayLists: readonly string[];
  /** The start of the keys that Sheaf keeps for it. */
  readonly base: string;
}

const STRAY_CHECK_MS = 4_000;

/**
 * One of Celery's queues on Redis. A chunk is moved to a list on that server, where any worker can find it until it is
 * acknowledged. The server then records it as *spent*, until a worker has retired its marks. So marks need no expiry,
 * however long all workers are down. A queue has one current chunk at a time, which keeps its order across workers.
 */
export class RedisQueue implements Source {
  readonly canHold = true;
  readonly waitsForRoom = false;
  readonly expectsMore = false;
  readonly #keys: Values<typeof QUEUE>;
  readonly #watches: readonly ListWatch[];
  #staging: Promise<Turn['chunk']> | undefined;
  /** Gives the id of the spent chunk whose marks it retired. */
  #retiring: Promise<string | undefined> | undefined;
  /** What the next turn tells the broker. Telling it twice does no harm. */
  #report: { finished?: string; tasks?: readonly string[]; retired?: string | undefined } = {};
  #checksStraysAtMs = 0;

  constructor(
    private readonly place: QueuePlace,
    private readonly context: SourceContext,
  ) {
    const { address, base, lists } = place;
    this.#keys = {
      state: `${base}state`,
      current: `${base}chunk`,
      staged: `${base}staged`,
      oversized: `${base}oversized`,
      lists,
    };
    this.#watches = lists.map((list) => new ListWatch(address, list, context.wake));
  }

  async read(isStopping: boolean): Promise<Chunk | number> {
    const deadlineMs = this.context.clock.after(this.context.leaseMs);
    const { waitMs, spent, chunk } = await this.#nextTurn(isStopping ? undefined : deadlineMs);
    this.#retiring = spent && this.#retire(spent);
    // It runs beside the hand-over, and `ack` throws its error.
    this.#retiring?.catch(() => {});
    void this.#checkStrays();
    if (chunk) return { id: chunk.id, messages: chunk.messages.map((bytes) => new Wrapped(bytes)), deadlineMs };
    this.#report = { retired: await this.#retiring };
    if (spent) return 0;
    if (waitMs > 0) return waitMs;
    if (!isStopping) for (const watch of this.#watches) watch.arm();
    return Infinity;
  }

  async renew({ id }: Chunk): Promise<number | undefined> {
    const { clock, leaseMs, workerId, isStopping } = this.context;
    if (isStopping()) return undefined;
    const deadlineMs = clock.after(leaseMs);
    const { isUnderWay } = await this.place.server.run(renew, this.#keys, { worker: workerId, deadlineMs, chunk: id });
    return isUnderWay ? deadlineMs : undefined;
  }

  /**
   * If Celery's broker is full too, the two are usually one server. Moving messages is then the only way to free memory,
   * since a request is far smaller than its message.
   */
  mustMoveOn(): Promise<boolean> {
    return this.place.server.isFull(`${this.#keys.state}-absent`);
  }

  async ack({ id }: Chunk, { tasks }: Receipt): Promise<void> {
    // The broker records only one spent chunk, so this one may replace the last only after that has been retired.
    this.#report = { retired: await this.#retiring, finished: id, tasks };
  }

  async close(): Promise<void> {
    for (const watch of this.#watches) watch.close();
  }

  /** Sends the report, and gives the current chunk, or else the next. Without a deadline, it gives none. */
  async #nextTurn(deadlineMs: number | undefined): Promise<Turn> {
    const { finished = '', tasks = [], retired = '' } = this.#report;
    const staged = await this.#staging;
    this.#staging = undefined;
    const turn = await this.place.server.run(nextTurn, this.#keys, {
      random: randomText(),
      worker: this.context.workerId,
      deadlineMs,
      finished,
      finishedTasks: JSON.stringify(tasks),
      retired,
      inHand: staged?.id ?? '',
    });
    const chunk = staged && turn.chunk?.id === staged.id ? staged : turn.chunk;
    if (chunk && turn.hasMore) this.#staging = this.#stage(chunk.id);
    return { ...turn, chunk };
  }

  /** Has Redis take the next chunk while the worker decodes this one. If the reply is lost, the next turn finds it. */
  async #stage(after: string): Promise<Turn['chunk']> {
    const staging = this.place.server.run(stage, this.#keys, { random: randomText(), after });
    return (await staging.catch(() => undefined))?.chunk;
  }

  async #retire({ id, tasks, lastDeadlineMs }: NonNullable<Turn['spent']>): Promise<string> {
    const { broker } = this.context;
    await Promise.all(tasks.map((name) => broker.store(name).run(retire, { chunk: id, lastDeadlineMs })));
    return id;
  }

  /** Warns, once, if Celery puts messages in a list that Sheaf does not read. */
  async #checkStrays(): Promise<void> {
    if (performance.now() < this.#checksStraysAtMs) return;
    this.#checksStraysAtMs = performance.now() + STRAY_CHECK_MS;
    const found = await this.place.server.run(findList, { lists: this.place.strayLists }, {}).catch(() => undefined);
    if (!found?.name) return;
    this.#checksStraysAtMs = Infinity;
    this.context.broker.settings.logger.warn(
      `Celery's broker has messages in the list ${JSON.stringify(found.name)}, which Sheaf does not read. ` +
        "If Celery's broker_transport_options set priority_steps or sep, give them in celery.transportOptions.",
    );
  }
}

function randomText(): string {
  return randomBytes(6).toString('hex');
}
