// What Sheaf needs of Celery's broker. `redis/` and `rabbitmq/` each provide it.
import type { ServiceContext } from '../worker/worker.js';
import type { Fields } from './fields.js';
import type { Permits } from './hand-over.js';

/** One of Celery's brokers. */
export interface Transport {
  /** It has messages of Sheaf's own still to pass on. */
  readonly isBusy: boolean;
  /** What must change before it can send any step, if `start` found that it cannot. */
  readonly cannotSend: string | undefined;
  /** Connects now, and rejects at once if the broker is away or unfit. */
  start(): Promise<void>;
  source(queue: string, context: SourceContext): Source;
  /** Hears what Celery broadcasts to its workers, from when this resolves. After a failure it keeps trying. */
  listen(onBroadcast: (received: Received) => void): Promise<void>;
  /** A priority's place in the order in which Celery serves them. A lower one comes first. */
  placeOf(priority: number): number;
  /** Sends `rpc://` results. Those of a caller that has gone are dropped, or expire. */
  reply(replies: readonly Sending[]): Promise<void>;
  /**
   * Sends the steps of workflows. One whose name was sent in the last day is not sent again.
   * @returns Why, for each that can never be sent.
   */
  send(steps: readonly Sending[]): Promise<Map<Sending, string>>;
  /** Passes on what it still has. */
  stop(): Promise<void>;
  /** Drops its connections at once. */
  close(): void;
}

/** How long a transport remembers the name of a step that it has sent. */
export const SENT_MS = 86_400_000;

/** One of Celery's queues, as the intake reads it. `hand-over.ts` has the steps. */
export interface Source {
  /** A chunk may wait for room for as long as it takes. Otherwise it is admitted whole, and the source then waits. */
  readonly canHold: boolean;
  readonly waitsForRoom: boolean;
  /** Messages may be on their way, though it has none to give. */
  readonly expectsMore: boolean;
  /** Gives the next chunk, or how long to rest. A chunk that is not acknowledged comes again, here or elsewhere. */
  read(isStopping: boolean): Promise<Chunk | number>;
  /** Gives a new permit for the chunk, or nothing if it is left to another worker. */
  renew(chunk: Chunk): Promise<number | undefined>;
  /** Whether a chunk must be delivered although Sheaf's Redis is full. */
  mustMoveOn(): Promise<boolean>;
  ack(chunk: Chunk, receipt: Receipt): Promise<void>;
  close(): Promise<void>;
}

/** What a source is told of its intake. */
export interface SourceContext extends ServiceContext {
  readonly permits: Permits;
  /** The lowest `maxWaiting` of the app's tasks. */
  leastMaxWaiting(): number;
  isStopping(): boolean;
  /** Ends the intake's rest. */
  wake(): void;
}

/** Messages that are read together. */
export interface Chunk {
  readonly id: string;
  readonly messages: readonly Received[];
  /** Until when it may be delivered. */
  readonly permitMs: number;
}

/** Says that Sheaf has all of a chunk. */
export interface Receipt {
  /** The tasks that it went to. */
  readonly tasks: readonly string[];
  /** Those that have no room left, each with its `maxWaiting`. */
  readonly full: ReadonlyMap<string, number | undefined>;
}

/** A message as its broker gave it. */
export interface Received {
  /** Tells a redelivery from a new message, where the id of its chunk cannot. See lua/seen.lua. */
  readonly fingerprint?: string;
  /** Throws if it is not in the broker's format. */
  unwrap(): Wire;
  /** All of it, for a dead letter. */
  whole(): Buffer;
}

/** The parts of a message, which are not yet checked. */
export interface Wire {
  readonly headers: Fields;
  /** Reads them again, if `headers` is exact only for text. */
  readonly exactHeaders?: () => Fields;
  readonly correlationId: unknown;
  readonly replyTo: unknown;
  readonly priority: unknown;
  readonly contentType: unknown;
  readonly body: Buffer | undefined;
  /** It was too large to move, and is in this list. */
  readonly keptIn?: string | undefined;
}

/** A message for Celery. */
export interface Sending {
  /** The same each time that the outbox causes this message, and never that of another. */
  readonly name: string;
  readonly queue: string;
  readonly correlationId: string;
  readonly replyTo?: string | undefined;
  readonly priority?: number;
  readonly headers: Fields;
  /** As JSON. */
  readonly body: string;
}
