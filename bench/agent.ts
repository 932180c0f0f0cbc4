import { setTimeout as sleep } from 'node:timers/promises';
import { type Consumer, type Contender, type Load, makePayloads, nowMs, type Payload } from './load.js';

// A process that produces or consumes for one contender, so that contenders share no heap and no compiled code.

const CONTENDERS = {
  sheaf: async () => (await import('./contenders/sheaf.js')).sheaf,
  bullmq: async () => (await import('./contenders/bullmq.js')).bullmq,
  amqplib: async () => (await import('./contenders/amqplib.js')).amqplib,
  loop: async () => (await import('./contenders/loop.js')).loop,
};

const contender: Contender = await CONTENDERS[process.argv[2] as keyof typeof CONTENDERS]();

// Long runs are made a part at a time, so that the payloads need not all be in memory.
const PART_SIZE = 250_000;

/** What a consumer has done since it was opened. */
interface Tally {
  stored: number;
  lastStoredAtMs: number;
  /** From the start until the load's `lap`. */
  lapMs: number;
  /** How often each request was handled, by its number. */
  handled: Uint8Array;
  /** When each was, where that is asked for. */
  handledAtMs: Float64Array;
  peakRssBytes: number;
}

let consumer: Consumer | undefined;
let tally: Tally;
let startedAtMs = 0;

const commands = {
  /** Sends all requests in bulk. Gives when it began, and the time spent sending. */
  async sendBulk(load: Load): Promise<{ startedAtMs: number; tookMs: number }> {
    const producer = await contender.producer(load);
    const spans = [];
    for (let from = 0; from < load.count; from += PART_SIZE) {
      const payloads = makePayloads(from, Math.min(PART_SIZE, load.count - from), load.payloadBytes);
      const startedAtMs = nowMs();
      await producer.sendBulk(payloads);
      spans.push({ startedAtMs, tookMs: nowMs() - startedAtMs });
    }
    await producer.close();
    return { startedAtMs: spans[0]?.startedAtMs ?? 0, tookMs: spans.reduce((sum, span) => sum + span.tookMs, 0) };
  },

  /** Sends each request in a call of its own, from `clients` connections that each await one before the next. */
  async sendSingly(load: Load, clients: number): Promise<{ tookMs: number }> {
    const producers = await Promise.all(Array.from({ length: clients }, () => contender.producer(load)));
    const payloads = makePayloads(0, load.count, load.payloadBytes).values();
    const startedAtMs = nowMs();
    await Promise.all(
      producers.map(async (producer) => {
        for (const payload of payloads) await producer.sendOne(payload);
      }),
    );
    const tookMs = nowMs() - startedAtMs;
    await Promise.all(producers.map((producer) => producer.close()));
    return { tookMs };
  },

  /** Sends groups of requests with pauses between, the last of each group by itself. Gives when each last was sent. */
  async sendSpaced(load: Load, groupSize: number, pauseMs: number): Promise<number[]> {
    const producer = await contender.producer(load);
    const sentAtMs = [];
    for (let from = 0; from < load.count; from += groupSize) {
      const payloads = makePayloads(from, groupSize, load.payloadBytes);
      const last = payloads.pop() as Payload;
      await producer.sendBulk(payloads);
      await sleep(pauseMs);
      sentAtMs.push(nowMs());
      await producer.sendOne(last);
      await sleep(pauseMs);
    }
    await producer.close();
    return sentAtMs;
  },

  async open(load: Load, isTimed = false): Promise<void> {
    const handled = new Uint8Array(load.count);
    const handledAtMs = new Float64Array(isTimed ? load.count : 0);
    tally = { stored: 0, lastStoredAtMs: 0, lapMs: 0, handled, handledAtMs, peakRssBytes: 0 };
    const handle = ({ n }: Payload): number => {
      handled[n] = (handled[n] ?? 0) + 1;
      if (isTimed) handledAtMs[n] = nowMs();
      return n;
    };
    consumer = await contender.consumer(load, handle, (count) => {
      tally.stored += count;
      tally.lastStoredAtMs = nowMs();
      if (tally.stored >= (load.lap ?? Infinity)) tally.lapMs ||= tally.lastStoredAtMs - startedAtMs;
    });
  },

  /** Lets the consumer start, and gives when. */
  async go(): Promise<number> {
    startedAtMs = nowMs();
    await consumer?.go();
    return startedAtMs;
  },

  async progress(): Promise<number> {
    tally.peakRssBytes = Math.max(tally.peakRssBytes, process.memoryUsage.rss());
    return tally.stored;
  },

  /** The process's use of the machine, after a full collection of garbage if asked. */
  async usage(collect: boolean): Promise<{ cpuMs: number; heapBytes: number; rssBytes: number; handles: number }> {
    if (collect) globalThis.gc?.();
    const { user, system } = process.cpuUsage();
    const { heapUsed, rss } = process.memoryUsage();
    return {
      cpuMs: (user + system) / 1000,
      heapBytes: heapUsed,
      rssBytes: rss,
      handles: process.getActiveResourcesInfo().length,
    };
  },

  async close(): Promise<Tally> {
    await consumer?.close();
    return tally;
  },
};

/** What an agent can be asked to do. */
export type Commands = typeof commands;

process.on('message', async ([name, args]: [keyof Commands, never[]]) => {
  process.send?.(await Reflect.apply(commands[name], commands, args).then((value: unknown) => ({ value })));
});
process.on('disconnect', () => process.exit());
