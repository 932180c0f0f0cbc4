// What Sheaf needs of Celery's broker. `redis/` and `rabbitmq/` each provide it.
import type { ServiceContext } from '../worker/worker.js';
import type { Fields } from './fields.js';
import type { TaskClock } from './task-clock.js';

/** One of Celery's brokers. */
export interface Transport {
  /** Whether it still has steps of workflows to pass on. */
  readonly isBusy: boolean;
  /** If `start` found that it may not send steps, what the user must change. */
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
   * @returns The steps that can never be sent, each with the reason.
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
  /**
   * Whether a chunk may wait for room under `maxWaiting`, however long that takes. If not, each chunk is admitted whole,
   * and the source must avoid reading more than fits.
   */
  readonly canHold: boolean;
  /** Whether it has stopped reading, because a task or Sheaf's Redis is full. */
  readonly waitsForRoom: boolean;
  /** Whether the broker may be sending messages that have not arrived yet. */
  readonly expectsMore: boolean;
  /** Gives the next chunk, or how long to rest. A chunk that is not acknowledged comes again, here or elsewhere. */
  read(isStopping: boolean): Promise<Chunk | number>;
  /** Gives a new deadline for the chunk, or nothing if this worker must leave it to another. */
  renew(chunk: Chunk): Promise<number | undefined>;
  /** Whether a chunk must be delivered although Sheaf's Redis is full. */
  mustMoveOn(): Promise<boolean>;
  ack(chunk: Chunk, receipt: Receipt): Promise<void>;
  close(): Promise<void>;
}

/** What a source is told of its intake. */
export interface SourceContext extends ServiceContext {
  readonly clock: TaskClock;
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
  readonly deadlineMs: number;
}

/** Says that Sheaf has all of a chunk. */
export interface Receipt {
  /** The tasks that it went to. */
  readonly tasks: readonly string[];
  /** The room of each that has a `maxWaiting`, or whose Redis is full. */
  readonly rooms: ReadonlyMap<string, Room>;
}

/** How many more requests a task can take. */
export interface Room {
  readonly left: number;
  readonly maxWaiting: number | undefined;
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
  /** A slower reading of the headers, which is exact for numbers and other values that are not text. */
  exactHeaders(): Fields;
  readonly correlationId: unknown;
  readonly replyTo: unknown;
  readonly priority: unknown;
  readonly contentType: unknown;
  readonly body: Buffer | undefined;
  /** If the message was too large to move, the list on Celery's broker in which it is kept. */
  readonly keptIn?: string | undefined;
}

/** A message for Celery. */
export interface Sending {
  /** Identifies the message. It stays the same if the outcome that causes the message is dispatched again. */
  readonly name: string;
  readonly queue: string;
  readonly correlationId: string;
  readonly replyTo?: string | undefined;
  readonly priority?: number;
  readonly headers: Fields;
  /** As JSON. */
  readonly body: string;
}
