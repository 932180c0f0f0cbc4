import { randomBytes } from 'node:crypto';
import type { Values } from '../store/contract.js';
import { nextTurn, type QUEUE, renew, stage } from './scripts.js';
import type { CeleryServer } from './server.js';

/** Messages that were taken from a queue together, and are held on Celery's broker until Sheaf has them all. */
export interface Chunk {
  readonly id: string;
  readonly messages: readonly Buffer[];
}

/** A chunk that Sheaf has in full, and the tasks that it went to. */
interface FinishedChunk {
  readonly id: string;
  readonly tasks: readonly string[];
}

/** A finished chunk whose marks are yet to be retired. */
export interface SpentChunk extends FinishedChunk {
  readonly lastPermitMs: number;
}

/** What a worker tells the queue of its last step. */
export interface Report {
  finished?: FinishedChunk;
  /** The id of a spent chunk whose marks it retired. */
  retired?: string;
}

/** What there is to do for a queue. */
export interface Turn {
  /** How long another worker has the turn, if one has. */
  readonly waitMs: number;
  readonly spent: SpentChunk | undefined;
  readonly chunk: Chunk | undefined;
}

// kombu keeps a list for each of four priorities, and serves them in this order.
const PRIORITY_SUFFIXES = ['', '\x06\x163', '\x06\x166', '\x06\x169'];

/** One of Celery's queues. It has one chunk under way at a time, which keeps its order across workers. */
export class CeleryQueue {
  /** Its lists, most urgent first. */
  readonly lists: readonly string[];
  readonly #keys: Values<typeof QUEUE>;
  #staging: Promise<Chunk | undefined> | undefined;

  /**
   * @param key The queue's name, after Celery's key prefix.
   * @param base The start of the keys that Sheaf keeps for it on Celery's broker.
   */
  constructor(
    private readonly server: CeleryServer,
    key: string,
    base: string,
    private readonly workerId: string,
  ) {
    this.lists = PRIORITY_SUFFIXES.map((suffix) => key + suffix);
    this.#keys = {
      state: `${base}state`,
      current: `${base}chunk`,
      staged: `${base}staged`,
      oversized: `${base}oversized`,
      lists: this.lists,
    };
  }

  /**
   * Acts on the report, and gives the chunk that is under way, or else the next.
   * @param permitMs Until when the worker may deliver the chunk. Without it, no chunk is given.
   */
  async nextTurn({ finished, retired = '' }: Report, permitMs: number | undefined): Promise<Turn> {
    const staged = await this.#staging;
    this.#staging = undefined;
    const reply = await this.server.run(nextTurn, this.#keys, {
      random: randomText(),
      worker: this.workerId,
      permitMs,
      finished: finished?.id ?? '',
      finishedTasks: JSON.stringify(finished?.tasks ?? []),
      retired,
      inHand: staged?.id ?? '',
    });
    const chunk = staged && reply.chunk?.id === staged.id ? staged : reply.chunk;
    if (chunk && reply.hasMore) this.#staging = this.#stage(chunk);
    return { waitMs: reply.waitMs, spent: reply.spent, chunk };
  }

  /** Extends the worker's turn and its permit. Gives false if another worker has finished the chunk. */
  async renew(chunkId: string, permitMs: number): Promise<boolean> {
    return (await this.server.run(renew, this.#keys, { worker: this.workerId, permitMs, chunk: chunkId })).isUnderWay;
  }

  isServerFull(): Promise<boolean> {
    return this.server.isFull(`${this.#keys.state}-absent`);
  }

  /** Has Redis take the next chunk while the worker decodes this one. If the reply is lost, `nextTurn` finds it. */
  async #stage(after: Chunk): Promise<Chunk | undefined> {
    const staging = this.server.run(stage, this.#keys, { random: randomText(), after: after.id });
    return (await staging.catch(() => undefined))?.chunk;
  }
}

function randomText(): string {
  return randomBytes(6).toString('hex');
}
