import { expect, test } from 'vitest';
import { appAt } from '../redis-faults/support.js';
import { ownCluster } from '../support/cluster.js';
import { range, recorder, sendAll, startWorker } from '../support/harness.js';
import { busiest } from './support.js';

// These two tasks are on different masters.
const [BULK, URGENT] = ['a', 'b'];

const fill = (task, count, options = {}) => sendAll(task, Array(count).fill(task.name), options);

/** Starts a Cluster, and two workers whose tasks share a limit. It gives a caller's app, and one record of all batches. */
async function shareOnCluster(rates) {
  const { broker, homeOf } = await ownCluster();
  expect(await homeOf(BULK)).not.toBe(await homeOf(URGENT));
  const seen = recorder();
  for (const app of range(2).map(() => appAt(broker))) {
    const rateLimit = app.limit('provider', rates);
    for (const name of [BULK, URGENT]) app.batches(name, { flushEvery: 5, rateLimit }, seen.handler);
    await startWorker(app);
  }
  const app = appAt(broker);
  return { ...seen, homeOf, app, bulk: app.taskNamed(BULK), urgent: app.taskNamed(URGENT) };
}

test('two tasks on different nodes fill the windows of one limit, and exceed none', async () => {
  const { app, bulk, urgent, batches, values, homeOf } = await shareOnCluster({ requests: ['20/s', '70/d'] });
  await Promise.all([fill(bulk, 100), fill(urgent, 100)]);
  for (const task of [bulk, urgent]) {
    await expect.poll(async () => (await task.status()).resting?.until - Date.now()).toBeGreaterThan(80_000_000);
  }
  await expect.poll(() => values().length).toBe(70);
  expect(busiest(batches)).toBe(20);
  expect(new Set(values())).toEqual(new Set([BULK, URGENT]));
  expect(await app.limitNamed('provider').status()).toMatchObject({
    windows: [{ rate: '20/s' }, { rate: '70/d', used: 70 }],
    waiting: [BULK, URGENT],
  });
  for (const name of [BULK, URGENT, 'provider']) {
    expect(await (await homeOf(name)).client.keys(`*:{${name}}:*`)).not.toEqual([]);
  }
});

test("high requests of a task on one node go before another node's backlog", async () => {
  const { bulk, urgent, batches, values } = await shareOnCluster({ requests: '10/2s' });
  await fill(bulk, 100);
  await expect.poll(() => values().length).toBe(10);
  await (await fill(urgent, 20, { priority: 'high' })).get();
  // Equal tasks would take turns. The backlog has a second window only if that came before the high requests did.
  expect(values().join('')).toMatch(/^a{10,20}b{20}/);
  expect(busiest(batches, 2000)).toBe(10);
});

test('a schedule is saved, fires once a tick, moves to a task on another node, and is removed', async () => {
  const { broker, homeOf, masters } = await ownCluster();
  expect(await homeOf(BULK)).not.toBe(await homeOf(URGENT));
  const ticks = [];
  for (const app of range(2).map(() => appAt(broker))) {
    for (const task of [BULK, URGENT]) {
      app.task(task, {}, function (value) {
        const { schedule, scheduledAt } = this.request.headers;
        ticks.push({ task, schedule, value, atMs: Number(scheduledAt) });
      });
    }
    await startWorker(app);
  }
  const app = appAt(broker);
  const ticksOf = (name) => ticks.filter(({ task, schedule }) => task === name && schedule === 'digest');

  for (const task of [BULK, URGENT]) {
    await app.saveSchedule('digest', { task, args: [{ to: [] }], every: 0.1 });
    expect(await app.schedules()).toMatchObject([{ name: 'digest', task, stored: true }]);
    await expect.poll(() => ticksOf(task).length).toBeGreaterThan(4);
    expect(ticksOf(task)[0].value).toEqual({ to: [] });
    expect(new Set(ticksOf(task).map(({ atMs }) => atMs)).size).toBe(ticksOf(task).length);
  }

  expect(await app.removeSchedule('digest')).toBe(true);
  const removedAtMs = Date.now();
  // Another schedule's ticks show that those of the first would have come.
  await app.saveSchedule('witness', { task: URGENT, every: 0.1 });
  await expect.poll(() => ticks.filter(({ schedule }) => schedule === 'witness').length).toBeGreaterThan(4);
  expect(ticks.filter(({ schedule, atMs }) => schedule === 'digest' && atMs > removedAtMs)).toEqual([]);
  expect([await app.removeSchedule('witness'), await app.removeSchedule('digest')]).toEqual([true, false]);
  expect(await app.schedules()).toEqual([]);
  for (const { client } of masters) expect(await client.keys('*saved*')).toEqual([]);
});
