/** What one trial sends, and how it is to be run. */
export interface Load {
  url: string;
  count: number;
  batchSize: number;
  payloadBytes: number;
  /** Keep a result for each request, for a day. Otherwise keep nothing. */
  results: boolean;
  /** Run requests one by one, this many at once. BullMQ always does. */
  concurrency?: number;
  /** Note when this many outcomes are stored. */
  lap?: number;
  /** Sheaf only: spread the requests over this many keys. */
  keys?: number;
  /** Sheaf only, in seconds. */
  flushInterval?: number;
  /** Sheaf only: the requests come from Celery's queue. */
  celery?: boolean;
  /** That queue is on the RabbitMQ at this URL. */
  rabbitUrl?: string;
  /** The amqplib consumer only: one acknowledgement covers this many messages. */
  ackEvery?: number;
  /** Sheaf only, in bulk: the requests are added to a campaign, and have ids of their own. */
  campaign?: boolean;
  ownIds?: boolean;
  /** Sheaf only, in bulk: every request is delayed by this many seconds. */
  countdown?: number;
}

/** The argument of every request. */
export interface Payload {
  n: number;
  text: string;
}

/** A queue under test. */
export interface Contender {
  producer(load: Load): Promise<Producer>;
  /** Connects a worker that takes nothing until `go()`. It calls `onStored` each time Redis has its outcomes. */
  consumer(load: Load, handle: (payload: Payload) => number, onStored: (count: number) => void): Promise<Consumer>;
}

interface Producer {
  sendBulk(payloads: Payload[]): Promise<unknown>;
  sendOne(payload: Payload): Promise<unknown>;
  close(): Promise<unknown>;
}

export interface Consumer {
  go(): Promise<unknown>;
  close(): Promise<unknown>;
}

export const DAY_SECONDS = 86_400;
/** The name of Sheaf's task. */
export const TASK = 'bench';
/** Celery's results have a database of their own, where they can be counted at no cost. */
export const CELERY_BACKEND_DB = 15;

/** Payloads whose JSON takes `payloadBytes`. */
export function makePayloads(from: number, count: number, payloadBytes: number): Payload[] {
  const filler = 'x'.repeat(payloadBytes);
  return Array.from({ length: count }, (_, offset) => {
    const n = from + offset;
    return { n, text: filler.slice(`{"n":${n},"text":""}`.length) };
  });
}

/** Sends payloads in calls of up to 1,000 and a megabyte, two at a time so that neither side waits for the other. */
export async function inCalls(payloads: Payload[], send: (call: Payload[]) => Promise<unknown>): Promise<void> {
  const size = Math.min(1_000, Math.ceil(1e6 / JSON.stringify(payloads[0]).length));
  let next = 0;
  const lane = async (): Promise<void> => {
    while (next < payloads.length) {
      next += size;
      await send(payloads.slice(next - size, next));
    }
  };
  await Promise.all([lane(), lane()]);
}

/** Milliseconds on a clock that all processes share. */
export function nowMs(): number {
  return Number(process.hrtime.bigint() / 1_000n) / 1_000;
}
