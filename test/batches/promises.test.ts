import { setTimeout as sleep } from 'node:timers/promises';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { makeApp, range, startWorker, useRedis } from '../support/harness.js';

const redis = useRedis();

const arrival = fc.record({
  task: fc.integer({ min: 0, max: 1 }),
  pauseMs: fc.constantFrom(0, 0, 0, 2, 15),
  countdowns: fc.array(fc.constantFrom(0, 0, 0, 0.01, 0.04), { minLength: 1, maxLength: 70, size: 'max' }),
  isBulk: fc.boolean(),
});

const scenario = fc.record({
  workers: fc.integer({ min: 1, max: 3 }),
  concurrency: fc.constantFrom(1, 8),
  flushEvery: fc.constantFrom(1, 2, 7, 50, 64),
  flushIntervalMs: fc.constantFrom(0, 30, Infinity),
  keys: fc.constantFrom(0, 0, 3),
  arrivals: fc.array(arrival, { minLength: 1, maxLength: 8 }),
});

let runs = 0;

async function play({ workers, concurrency, flushEvery, flushIntervalMs, keys, arrivals }) {
  const prefix = `run${runs++}`;
  const apps = range(workers).map(() => makeApp(redis, { prefix }));
  const options = {
    flushEvery,
    flushInterval: Math.min(flushIntervalMs / 1000, 3600),
    groupBy: keys ? ({ args }) => args[0] % keys : undefined,
  };
  const batches = [];
  const handler = (requests, { id, key, trigger }) => void batches.push({ id, key, trigger, requests });
  const [tasks] = apps.map((app) => ['a', 'b'].map((name) => app.batches(name, options, handler)));
  const waited = new Map();
  for (const worker of await Promise.all(apps.map((app) => startWorker(app, { concurrency })))) {
    worker.on('requestSuccess', (event) => waited.set(event.args[0], event.waited * 1000));
  }

  const sent = [];
  for (const { task, pauseMs, countdowns, isBulk } of arrivals) {
    await sleep(pauseMs);
    const calls = countdowns.map((countdown) => ({
      args: [sent.push({ name: tasks[task].name, countdown }) - 1],
      countdown,
    }));
    if (isBulk) await tasks[task].delayMany(calls, (call) => call);
    else for (const { args, countdown } of calls) await tasks[task].applyAsync(args, { countdown });
  }

  if (flushIntervalMs === Infinity) {
    // Every batch that can fill must go by itself. Only then is the rest flushed by hand.
    const buffers = new Map();
    sent.forEach(({ name }, n) => {
      const buffer = name + (keys ? n % keys : '');
      buffers.set(buffer, (buffers.get(buffer) ?? 0) + 1);
    });
    const inFullBatches = [...buffers.values()].reduce((sum, count) => sum + count - (count % flushEvery), 0);
    await expect.poll(() => waited.size).toBe(inFullBatches);
    expect(batches.filter((batch) => batch.trigger !== 'count')).toEqual([]);
    for (const task of tasks) await expect.poll(() => task.stats()).toMatchObject({ delayed: 0 });
    await Promise.all(tasks.map((task) => task.flush()));
  }
  await expect.poll(() => waited.size).toBe(sent.length);
  await Promise.all(apps.map((app) => app.close()));
  return { sent, batches, waited };
}

test('the flush rule, one buffer for all workers, and at most once hold for any arrivals, delays and workers', async () => {
  const property = fc.asyncProperty(scenario, async (given) => {
    const { sent, batches, waited } = await play(given);
    const numbersOf = (batch) => batch.requests.map((request) => request.args[0]);
    expect(batches.flatMap(numbersOf).sort((a, b) => a - b)).toEqual(range(sent.length));

    for (const batch of batches) {
      const numbers = numbersOf(batch);
      const waits = numbers.map((n) => waited.get(n));
      expect(numbers.length).toSatisfy((size) => size >= 1 && size <= given.flushEvery);
      expect(new Set(numbers.map((n) => sent[n].name))).toEqual(new Set([batch.requests[0].name]));
      if (given.keys) expect(new Set(numbers.map((n) => String(n % given.keys)))).toEqual(new Set([batch.key]));
      if (batch.trigger === 'count') expect(numbers).toHaveLength(given.flushEvery);
      if (batch.trigger === 'interval') expect(waits[0]).toBeGreaterThanOrEqual(given.flushIntervalMs - 0.01);
      expect(waits).toEqual(waits.toSorted((a, b) => b - a));
      const immediate = numbers.filter((n) => sent[n].countdown === 0);
      expect(immediate).toEqual(immediate.toSorted((a, b) => a - b));
    }
  });
  await fc.assert(property, { seed: 20_261_231, numRuns: 40, endOnFailure: true });
}, 180_000);
