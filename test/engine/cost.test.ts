import { once } from 'node:events';
import { connect } from 'node:net';
import { createInterface } from 'node:readline';
import { registerMetrics } from 'sheaf/metrics';
import { describe, expect, test } from 'vitest';
import { http, startDashboard } from '../dashboard/support.js';
import { BUFFERS, decline, HELD, startTask } from '../support/engine.js';
import { gate, makeApp, range, sendAll, startWorker, testPrefix, useRedis } from '../support/harness.js';
import { EMPTY } from '../support/stage.js';

const redis = useRedis();

// Heartbeats would be counted as work, and a long lease makes them rare.
const QUIET = { lease: 600 };

/** Counts the commands that scripts call during `action`, and the bytes of their arguments, as MONITOR shows them. */
async function workOf(action) {
  const socket = connect(redis.server.port, '127.0.0.1');
  const lines = createInterface(socket);
  socket.write('MONITOR\r\n');
  await once(lines, 'line');
  const work = { commands: 0, bytes: 0 };
  const ended = gate();
  lines.on('line', (line) => {
    if (line.endsWith('"end of the count"')) ended.open();
    if (!/^\S+ \[\d+ lua\]/.test(line)) return;
    work.commands++;
    work.bytes += line.length;
  });
  try {
    await action();
    await redis.client.echo('end of the count');
    await ended.opened;
    return { ...work };
  } finally {
    socket.destroy();
  }
}

/** The fewest commands of three tries, which leaves out what a worker happened to do meanwhile. */
async function commandsOf(action) {
  const counts = [];
  for (const attempt of range(3)) counts.push((await workOf(() => action(attempt))).commands);
  return Math.min(...counts);
}

/** All that Redis has sent to any client. One command can read a whole set, and only this shows that. */
const bytesSent = async () => Number(/total_net_output_bytes:(\d+)/.exec(await redis.client.info('stats'))[1]);

/** What a search by halves may add at ten times the size. */
const SLACK_COMMANDS = 10;

/** With this, 1,500 requests are below a `flushBytes` of 2 MB, and 15,000 above it. */
const PADDING = 'x'.repeat(120);

test.each(BUFFERS)('handing back a batch ten times as large writes about ten times as much, %s', async (_, buffer) => {
  const app = makeApp(redis);
  const stages = [1_000, 10_000].map((size) => {
    const [started, busy] = [gate(), gate()];
    const task = app.batches(`task${size}`, { flushEvery: size, ...buffer }, async (requests) => {
      started.open();
      await busy.opened;
      for (const request of requests) request.release();
    });
    return { size, task, started, busy };
  });
  const worker = await startWorker(app, QUIET);
  const bytes = [];
  for (const { size, task, started, busy } of stages) {
    await sendAll(task, range(size));
    await started.opened;
    await task.pause();
    const work = await workOf(() => {
      busy.open();
      return once(worker, 'batchEnd');
    });
    bytes.push(work.bytes);
    expect(await task.stats()).toMatchObject({ ...EMPTY, waiting: size });
  }
  expect(bytes[1] / bytes[0]).toBeLessThan(15);
});

describe('a call on one request, or on none, does no more with ten times the backlog', () => {
  const CALLS = {
    delay: ({ task }) => task.delay(0),
    'delay with an id': ({ task }, attempt) => task.applyAsync([0], { id: `new-${attempt}` }),
    'delay with a countdown': ({ task }) => task.applyAsync([0], { countdown: 600 }),
    stats: ({ task }) => task.stats(),
    status: ({ task }) => task.status(),
    backlog: ({ task }) => task.backlog(),
    history: ({ task }) => task.history(),
    workerOf: ({ task, middle }, attempt) => task.workerOf(middle[attempt].id),
    peek: ({ middle }, attempt) => middle[attempt].peek(),
    'peek at an unknown id': ({ task }) => task.result('unknown').peek(),
    revoke: ({ middle }, attempt) => middle[attempt].revoke(),
    'revoke an unknown id': ({ task }, attempt) => task.result(`unknown-${attempt}`).revoke(),
    'list a dead letter': ({ task }) => task.deadLetters.list({ limit: 1 }),
    'replay a dead letter': ({ task, middle }, attempt) => task.deadLetters.retry([middle[attempt + 3].id]),
    'pause and resume': ({ task }) => task.pause().then(() => task.resume()),
    flush: ({ task }) => task.flush(),
  };

  test.each([
    ['waiting', {}, () => ({})],
    ['waiting with their own ids', {}, (n) => ({ id: `row-${n}` })],
    ['delayed until tomorrow', { flushBytes: 2_000_000 }, () => ({ countdown: 86_400 })],
    ['delayed, each to a time of its own', { flushBytes: 2_000_000 }, (n) => ({ countdown: 86_400 + n })],
    ['under one key', { groupBy: () => 'key' }, () => ({})],
    ['under many keys', { groupBy: ({ args }) => Math.floor(args[0] / 10) }, () => ({})],
    ['dead letters', { flushEvery: 500 }, () => ({})],
  ])('of requests that are %s', async (shape, options, optionsOf) => {
    const app = makeApp(redis);
    const sizes = [1_500, 15_000];
    const tasks = sizes.map((size) => app.batches(`task${size}`, { ...HELD, ...options }, decline));
    const worker = await startWorker(app, QUIET);
    const backlogs = [];
    for (const [index, task] of tasks.entries()) {
      const size = sizes[index];
      const group = await task.delayMany(range(size), (n) => ({ args: [n, PADDING], ...optionsOf(n) }));
      const keys = new Set(range(size).flatMap((n) => options.groupBy?.({ args: [n] }) ?? [])).size;
      await expect.poll(() => task.status()).toMatchObject({ keys, dead: shape === 'dead letters' ? size : 0 });
      backlogs.push({ task, middle: group.results.slice(size / 2) });
    }
    await worker.stop();

    const grown = [];
    for (const [name, call] of Object.entries(CALLS)) {
      const small = await commandsOf((attempt) => call(backlogs[0], attempt));
      const large = await commandsOf((attempt) => call(backlogs[1], attempt));
      if (large > small + SLACK_COMMANDS) grown.push(`${name}: ${small} commands, then ${large}`);
    }
    expect(grown).toEqual([]);
  });
});

test.each(BUFFERS)('running one request does no more with ten times as many delayed, %s', async (_, buffer) => {
  const options = { flushEvery: Infinity, flushInterval: 0.1, flushBytes: 2_000_000, ...buffer };
  const { task } = await startTask(redis, options, undefined, QUIET);
  const counts = [];
  for (const more of [1_500, 13_500]) {
    await sendAll(task, Array(more).fill(PADDING), { countdown: 86_400 });
    counts.push(await commandsOf(async () => (await task.delay(0)).get()));
  }
  expect(counts[1]).toBeLessThan(1.3 * counts[0]);
});

test.each(BUFFERS)('revoke() and peek() do no more while many batches run, %s', async (_, buffer) => {
  const options = { flushEvery: 10, flushInterval: 3_600, ...buffer };
  const busy = gate();
  const { task, batches } = await startTask(redis, options, () => busy.opened, { ...QUIET, concurrency: 30 });
  async function measure() {
    const { results } = await sendAll(task, range(3));
    return {
      peek: await commandsOf((attempt) => results[attempt].peek()),
      revoke: await commandsOf((attempt) => results[attempt].revoke()),
      unknown: await commandsOf(() => task.result('unknown').revoke()),
    };
  }
  const idle = await measure();
  // One at a time, so that each batch is a take of its own.
  for (const count of range(30, 1)) {
    await sendAll(task, range(10));
    await expect.poll(() => batches).toHaveLength(count);
  }
  const loaded = await measure();
  busy.open();
  for (const [name, commands] of Object.entries(loaded)) {
    expect(commands, name).toBeLessThanOrEqual(idle[name] + SLACK_COMMANDS);
  }
});

test('no view of the dashboard, and no scrape, does more with ten times the campaigns, keys and saved schedules', async () => {
  const stages = [];
  for (const size of [60, 600]) {
    const prefix = `${testPrefix()}-${size}`;
    // All the campaigns are added at once, so on a busy machine the last waits long for its turn.
    const app = makeApp(redis, { prefix, sendTimeout: 60 });
    const rateLimit = app.limit('shared', { requests: '100000/h' });
    const task = app.batches('task', { ...HELD, flushEvery: 3, groupBy: ({ args }) => args[0], rateLimit }, decline);
    const worker = await startWorker(app, QUIET);
    const addOne = async (n) => {
      const campaign = task.campaign(`c${n}`, { priority: ['high', 'normal', 'low'][n % 3] });
      await campaign.add(range(5), () => ({ args: [`key ${n}`] }));
      await app.saveSchedule(`s${n}`, { task, cron: '0 0 1 1 *' });
    };
    await Promise.all(range(size).map(addOne));
    await expect.poll(() => task.status()).toMatchObject({ keys: size, waiting: 2 * size, dead: 3 * size });
    await worker.stop();
    const url = await startDashboard(redis, {}, { prefix });
    stages.push({ url, registry: registerMetrics(makeApp(redis, { prefix }), { backlog: 'all' }) });
  }

  const view =
    (path) =>
    async ({ url }) =>
      expect((await http(url, `api/${path}&task=task`)).status).toBe(200);
  const paths = [
    'overview?',
    'history?',
    'backlog?',
    'campaigns?',
    'campaigns?active=true',
    'groups?',
    'letters?',
    'request?id=c7/none',
  ];
  const ofOne = ['campaign', 'groups', 'letters', 'outcomes'].map((name) => `${name}?campaign=c7`);
  const reads = [
    ...[...paths, ...ofOne].map((path) => [path, view(path)]),
    ['scrape', ({ registry }) => registry.metrics()],
  ];
  const grown = [];
  for (const [name, read] of reads) {
    const costs = [];
    for (const stage of stages) {
      await read(stage);
      const sentBefore = await bytesSent();
      const { commands } = await workOf(() => read(stage));
      costs.push({ commands, sent: (await bytesSent()) - sentBefore });
    }
    const [small, large] = costs;
    if (large.commands > small.commands + SLACK_COMMANDS || large.sent > 1.5 * small.sent) grown.push([name, costs]);
  }
  expect(grown).toEqual([]);
});
