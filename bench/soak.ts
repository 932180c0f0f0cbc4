import { EventEmitter } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { App, type BatchesOptions } from 'sheaf';
import { makePayloads, type Payload } from './load.js';
import type { Rig } from './rig.js';
import { note, percentile, type Row, type Settings, sheafRow } from './row.js';

const SAMPLE_MS = 5_000;

/**
 * Runs a producer and a worker flat out in this process, with results, keys, retries, countdowns, campaigns and limits,
 * and compares the second tenth of the run with the last. Results and campaigns are kept for five seconds, so that what
 * Redis holds reaches a steady size.
 */
export async function measureSoak(rig: Rig, { batchSize, payloadBytes }: Settings, seconds: number): Promise<Row[]> {
  const listeners = countListeners();
  const app = new App({ broker: rig.url, resultExpires: 5 });
  const groupBy = ({ args }: { args: [Payload] }): string => String(args[0].n % 10);
  const rateLimit = app.limit('soak', { requests: ['10000/s', '100000000/d'] });
  const common = { flushEvery: batchSize, flushInterval: 0.05, retryDelay: 0.01, maxWaiting: 50 * batchSize };
  const define = (name: string, options: BatchesOptions<[Payload]>) =>
    app.batches<[Payload]>(name, { ...common, ...options }, (requests) => {
      for (const request of requests) {
        if (request.args[0].n === 0 && request.retries === 0) request.retry();
        else request.resolve(1);
      }
    });
  const tasks = [define('plain', {}), define('keyed', { groupBy })];
  const limited = [
    define('mail', { rateLimit }),
    define('hooks', { rateLimit, groupBy, keyLimit: { requests: '600/s' } }),
  ];
  let [sent, handled, campaigns, callbacks] = [0, 0, 0, 0];
  const onEnd = { task: app.task('ended', {}, () => callbacks++) };
  await app
    .worker()
    .on('batchEnd', ({ task, succeeded }) => {
      if (task !== onEnd.task.name) handled += succeeded;
    })
    .start();

  const endsAtMs = Date.now() + seconds * 1000;
  const payloads = makePayloads(0, 20 * batchSize, payloadBytes);
  const sendInBulk = async (task: (typeof tasks)[number]): Promise<void> => {
    let lastGet: Promise<unknown> | undefined;
    for (let round = 0; Date.now() < endsAtMs; round++) {
      const countdown = round % 10 === 0 ? 0.01 : undefined;
      const { accepted, ids } = await task.delayMany(payloads, (payload) => ({ args: [payload], countdown }));
      sent += accepted;
      lastGet = task.result(ids[0] ?? '').get({ timeout: 60 });
    }
    await lastGet;
  };
  const sendCampaigns = async (task: (typeof tasks)[number]): Promise<void> => {
    while (Date.now() < endsAtMs) {
      const campaign = task.campaign(`campaign ${++campaigns}`, { onEnd });
      const { accepted } = await campaign.add(payloads, (payload) => ({ args: [payload], id: `row-${payload.n}` }));
      sent += accepted;
      await campaign.seal();
      await campaign.wait({ timeout: 60 });
    }
  };
  const feeding = [...tasks.map(sendInBulk), ...limited.map(sendCampaigns)];

  const samples: Record<string, number>[] = [];
  while (Date.now() < endsAtMs - SAMPLE_MS) {
    const before = handled;
    await sleep(SAMPLE_MS);
    globalThis.gc?.();
    const { heapUsed, rss } = process.memoryUsage();
    samples.push({
      'throughput|requests/s': ((handled - before) / SAMPLE_MS) * 1000,
      'heap|MB': heapUsed / 1e6,
      'process memory|MB': rss / 1e6,
      'listeners|count': listeners(),
      'Redis keys|count': await rig.redis.dbsize(),
      'Redis memory|MB': (await rig.memoryBytes()) / 1e6,
    });
    if (samples.length % 12 === 0) note(`soaking: minute ${samples.length / 12}`);
  }
  await Promise.all(feeding);
  for (let waits = 0; (handled < sent || callbacks < campaigns) && waits < 300; waits++) await sleep(100);
  await app.close();
  if (handled !== sent) throw new Error(`${sent} requests were sent, and ${handled} succeeded`);
  if (callbacks !== campaigns) throw new Error(`${campaigns} campaigns ended, with ${callbacks} callbacks`);

  const tenth = Math.ceil(samples.length / 10);
  const parts = { early: samples.slice(tenth, 2 * tenth), late: samples.slice(-tenth) };
  return Object.keys(samples[0] ?? {}).flatMap((key) => {
    const [name, unit = ''] = key.split('|');
    return Object.entries(parts).map(([when, part]) =>
      sheafRow(
        `${name}, ${when}`,
        unit,
        percentile(
          part.map((sample) => sample[key] ?? 0),
          0.5,
        ),
      ),
    );
  });
}

/** Gives a count of the listeners on every emitter that is still alive and was given one since this call. */
function countListeners(): () => number {
  const seen = new WeakSet<EventEmitter>();
  const emitters = new Set<WeakRef<EventEmitter>>();
  const { on } = EventEmitter.prototype;
  EventEmitter.prototype.on = function (this: EventEmitter, name, listener) {
    if (!seen.has(this)) emitters.add(new WeakRef(this));
    seen.add(this);
    return on.call(this, name, listener);
  };
  const listenersOn = (emitter?: EventEmitter): number =>
    emitter?.eventNames().reduce((sum, name) => sum + emitter.listenerCount(name), 0) ?? 0;
  return () => [...emitters].reduce((sum, emitter) => sum + listenersOn(emitter.deref()), 0);
}
