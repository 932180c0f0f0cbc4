import { describe, expect, test } from 'vitest';
import { readState } from '../support/audit.js';
import { range, sendAll, useRedis } from '../support/harness.js';
import { spawnWorker } from '../support/processes.js';
import { ownRedis } from '../support/servers.js';
import { caller, EMPTY, echo, keyNamed, lost, outcomes, startWitness } from '../support/stage.js';

const redis = useRedis();

describe('kill -9 after 4 of 10 were checkpointed', () => {
  async function crash(options) {
    const task = caller(redis);
    const group = await sendAll(task, range(10));
    const setup = ({ app, given, die }) =>
      app.batches('task', given, async (requests, batch) => {
        for (const request of requests.slice(0, 4)) request.resolve(request.args[0]);
        await batch.checkpoint();
        die();
      });
    await spawnWorker(redis, setup, { given: options, lease: 0.5 }).exited;
    const other = await startWitness(redis, options, echo);
    await group.settled({ timeout: 20 });
    return { task, group, other };
  }

  test('keeps those 4, and makes dead letters of the other 6', async () => {
    const { task, group, other } = await crash({ flushEvery: 10 });
    expect(await outcomes(group)).toEqual([...range(4), ...lost(6)]);
    const { items } = await task.deadLetters.list();
    expect(items.reverse()).toMatchObject(range(6, 4).map((value) => ({ args: [value], mayHaveRun: true })));
    expect(other.values()).toEqual([]);
    expect(await task.stats()).toMatchObject({ ...EMPTY, dead: 6 });
  });

  test('runs only the other 6 again with acksLate, and spends no retry', async () => {
    const { task, group, other } = await crash({ flushEvery: 10, flushInterval: 0.1, acksLate: true, maxRetries: 0 });
    expect(await outcomes(group)).toEqual(range(10));
    expect(other.values()).toEqual(range(6, 4));
    expect(await task.stats()).toMatchObject(EMPTY);
  });
});

test('outcomes are checkpointed unasked, and a death costs nothing that was buffered', async () => {
  const task = caller(redis);
  const group = await sendAll(task, range(5));
  const setup = ({ app, forever }) =>
    app.batches('task', { flushEvery: 3 }, ([first]) => {
      first.resolve(0);
      return forever;
    });
  const victim = spawnWorker(redis, setup, { lease: 0.5 });
  await group.results[0].get({ timeout: 20 });
  await victim.kill();
  await startWitness(redis, { flushEvery: 2 }, echo);
  await expect.poll(() => outcomes(group)).toEqual([0, ...lost(2), 3, 4]);
});

test('a CPU-bound worker that is killed loses only the batch that it had started', async () => {
  const task = caller(redis);
  await sendAll(task, range(2_000));
  const setup = ({ app, block, die }) =>
    app.batches('task', { flushEvery: 100 }, ([first]) => {
      block(100);
      if (first.args[0] === 500) die();
    });
  await spawnWorker(redis, setup, { concurrency: 8, lease: 0.5 }).exited;
  const other = await startWitness(redis, { flushEvery: 100 });
  await expect.poll(() => task.stats()).toMatchObject({ waiting: 0, running: 0 });
  const { items } = await task.deadLetters.list({ limit: 1_000 });
  expect(items.map(({ args }) => args[0]).reverse()).toEqual(range(100, 500));
  expect(other.values()).toEqual(range(1_400, 600));
});

/** Starts a new worker after each death, until the requests have ended or it looks endless. */
async function countDeaths(group, setup) {
  const ended = group.settled().then(() => 'ended');
  let deaths = 0;
  while (deaths < 8 && (await Promise.race([ended, spawnWorker(redis, setup, { lease: 0.5 }).exited])) !== 'ended') {
    deaths++;
  }
  return deaths;
}

test('with acksLate, a request that kills its process ends alone as a dead letter', async () => {
  const task = caller(redis);
  const group = await sendAll(task, range(100));
  const setup = ({ app, die }) =>
    app.batches('task', { flushEvery: 100, flushInterval: 0.05, acksLate: true }, (requests) => {
      if (requests.some(({ args }) => args[0] === 37)) die();
      for (const request of requests) request.resolve(request.args[0]);
    });
  expect(await countDeaths(group, setup)).toBe(5);
  expect(await outcomes(group)).toEqual(range(100).with(37, 'WorkerLostError'));
  const { items } = await task.deadLetters.list();
  expect(items).toMatchObject([{ args: [37], retries: 0, mayHaveRun: true }]);
  expect(items[0].error.message).toMatch(/3 workers died while running this request alone/);
});

test('a request for which groupBy kills the process ends alone as a dead letter', async () => {
  const group = await sendAll(caller(redis), range(20));
  const setup = ({ app, die }) =>
    app.batches(
      'task',
      { flushInterval: 60, flushEvery: 19, groupBy: ({ args }) => (args[0] === 7 ? die() : 'key') },
      (all) => {
        for (const request of all) request.resolve(request.args[0]);
      },
    );
  expect(await countDeaths(group, setup)).toBe(5);
  expect(await outcomes(group)).toEqual(range(20).with(7, 'WorkerLostError'));
});

describe('requests whose partitioning two workers died in', () => {
  async function makeSuspects(count) {
    const task = caller(redis);
    await sendAll(task, range(count));
    const setup = ({ app, die }) => app.batches('task', { groupBy: die }, () => {});
    for (const _ of range(2)) await spawnWorker(redis, setup, { lease: 0.5 }).exited;
    return task;
  }

  test('are few, however large the first take was', async () => {
    await makeSuspects(1_000);
    const other = await startWitness(redis, { flushEvery: 300, groupBy: () => 'key', acksLate: true }, echo, {
      lease: 1,
    });
    await expect.poll(() => other.values().length).toBe(900);
    // With acksLate, a handler gets each suspect alone.
    expect(other.sizes().filter((size) => size === 1)).toHaveLength(100);
  });

  test('keep their place before later ones', async () => {
    const task = await makeSuspects(5);
    await sendAll(task, range(5, 5));
    const other = await startWitness(redis, { flushEvery: 10, groupBy: () => 'key' }, echo, { lease: 1 });
    await expect.poll(other.values, { timeout: 10_000 }).toEqual(range(10));
  });

  test('are dropped by a slow worker once another has partitioned them', async () => {
    const task = await makeSuspects(100);
    const setup = ({ app, tell, block }) => {
      const groupBy = ({ args }) => {
        tell(args[0]);
        block(300);
        return 'key';
      };
      app.batches('task', { flushEvery: 1_000, flushInterval: 3_600, groupBy }, () => {});
    };
    const slow = spawnWorker(redis, setup, { lease: 2 });
    await expect.poll(() => slow.told, { timeout: 10_000 }).toContain(0);
    const other = await startWitness(redis, { flushEvery: 100, groupBy: () => 'key' }, echo, { lease: 1 });
    // A heartbeat offers the take too, but only if it comes between two suspects.
    await redis.client.zadd(keyNamed('lost-takes'), 0, await readState(redis.client, keyNamed(''), 'partition'));
    await expect.poll(other.values, { timeout: 20_000 }).toEqual(range(100));
    await slow.close();
    expect(slow.told.length).toBeLessThan(100);
    expect(await task.stats()).toMatchObject(EMPTY);
  });
});

test('a worker that dies while it partitions requests loses none, and their order holds', async () => {
  const task = caller(redis);
  const early = await sendAll(task, range(6));
  const setup = ({ app, die }) => app.batches('task', { groupBy: ({ args }) => (args[0] < 3 ? 'a' : die()) }, () => {});
  await spawnWorker(redis, setup, { lease: 0.5 }).exited;
  const late = await sendAll(task, range(4, 6));
  const other = await startWitness(redis, { flushEvery: 5, groupBy: ({ args }) => args[0] % 2 }, echo);
  await expect.poll(async () => [...(await outcomes(early)), ...(await outcomes(late))]).toEqual(range(10));
  expect(other.batches.map(({ values }) => values.join('')).sort()).toEqual(['02468', '13579']);
  expect(await task.stats()).toMatchObject(EMPTY);
});

describe.each([
  ['the task', false],
  ['a key', true],
])('a worker that dies with the exclusive lock on %s', (_, isKeyed) => {
  async function crash(options, count) {
    const task = caller(redis);
    const group = await sendAll(task, range(count));
    const setup = ({ app, given: [options, isKeyed], die }) =>
      app.batches('task', { ...options, groupBy: isKeyed ? () => 'key' : undefined }, die);
    await spawnWorker(redis, setup, { given: [options, isKeyed], lease: 0.5 }).exited;
    const other = await startWitness(redis, { ...options, groupBy: isKeyed ? () => 'key' : undefined }, echo);
    await group.settled({ timeout: 20 });
    return { group, other };
  }

  test('gives it up when its batch is recovered', async () => {
    const { group } = await crash({ flushEvery: 2, exclusive: true }, 4);
    expect(await outcomes(group)).toEqual([...lost(2), 2, 3]);
  });

  test('has its batch run first and in order, with acksLate', async () => {
    const { other } = await crash({ flushEvery: 1_000, exclusive: true, acksLate: true }, 2_000);
    expect(other.values()).toEqual(range(2_000));
  });
});

test('when the keeper of the timer dies, another worker flushes without waiting for its lease', async () => {
  const options = { flushEvery: 10, flushInterval: 3_600 };
  const task = caller(redis);
  const keeper = spawnWorker(redis, ({ app, given }) => app.batches('task', given, () => {}), {
    given: options,
    lease: 600,
  });
  await keeper.started;
  await expect.poll(() => redis.client.zcard(keyNamed('idle'))).toBe(1);
  const other = await startWitness(redis, options, undefined, { lease: 1 });
  await expect.poll(() => redis.client.zcard(keyNamed('idle'))).toBe(2);
  // The worker that has been idle longest is told first, and so holds the timer.
  await task.delayMany(range(10), (value) => ({ args: [value], countdown: 2 }));
  await expect.poll(() => readState(redis.client, keyNamed(''), 'keeper')).not.toBeOneOf(['', other.worker.id]);
  await keeper.kill();
  await expect.poll(other.values).toEqual(range(10));
  expect(other.sizes()).toEqual([10]);
});

test.each([
  ['requests', {}],
  ['delayed requests', { countdown: 0.01 }],
])('%s all run even if Redis replayed a script without its last write', async (_, options) => {
  const server = await ownRedis();
  const task = caller(server);
  await sendAll(task, range(10), options);
  // A script saves its counts last, so a torn append-only file can leave them behind the requests.
  const counted = await server.client.hgetBuffer(keyNamed('meta'), 'state');
  await sendAll(task, range(10, 10), options);
  await server.client.hset(keyNamed('meta'), 'state', counted);
  await server.client.save();
  await server.kill();
  await server.start();
  const worker = await startWitness(server, { flushEvery: 5, flushInterval: 0.05 }, undefined, { concurrency: 1 });
  await expect.poll(worker.values).toEqual(range(20));
});
