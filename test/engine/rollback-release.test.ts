// A batch that was running when Redis went back in time hands its requests back.
import { describe, expect, test } from 'vitest';
import { BUFFERS, startTask, untilEmpty } from '../support/engine.js';
import { baseOf, gate, range, sendAll } from '../support/harness.js';
import { ownProxy, ownRedis } from '../support/servers.js';
import { echo, outcomes } from '../support/stage.js';

describe.each(['lost', 'kept'])('where Redis has %s the take', (fate) => {
  test.each(BUFFERS)('requests that are released after their worker has reported run again, %s', async (_, buffer) => {
    const redis = await ownRedis();
    const held = gate();
    const { app, task, worker, batches } = await startTask(redis, { flushEvery: 3, ...buffer }, async (requests) => {
      if (batches.length > 1) return echo(requests);
      await held.opened;
      for (const request of requests) request.release();
    });
    await task.pause();
    const group = await sendAll(task, range(3));
    if (fate === 'lost') await redis.client.save();
    await task.resume();
    await expect.poll(() => batches).toHaveLength(1);
    if (fate === 'kept') await redis.client.save();
    // The worker sees a write that Redis will lose.
    await (await sendAll(task, range(3, 3))).get();
    await redis.kill();
    await redis.start();
    await expect.poll(() => app.logged.join()).toContain('Redis lost writes');
    const ended = new Promise((resolve) => worker.once('batchEnd', resolve));
    held.open();
    await ended;
    await task.resume();
    await group.settled();
    expect(await outcomes(group)).toEqual(range(3));
  });
});

test.each([
  ['release', (request) => request.release()],
  ['quick retry', (request) => request.retry({ countdown: 0.05 })],
])('a %s that never reached the Redis which was lost runs when it is sent again', async (_, end) => {
  const redis = await ownRedis();
  const proxy = await ownProxy(redis);
  const { app, task, batches } = await startTask(proxy, { flushEvery: 3 }, (requests) => {
    if (batches.length > 1) return echo(requests);
    for (const request of requests) end(request);
  });
  await redis.client.save();
  const holding = proxy.holdBack('settle');
  const group = await sendAll(task, range(3));
  await holding;
  await redis.kill();
  await redis.start();
  proxy.cut();
  await expect.poll(() => app.logged.join()).toContain('Redis lost writes');
  expect(await group.get()).toEqual(range(3));
});

test('a release that is sent again does not free requests which another worker has run since', async () => {
  const redis = await ownRedis();
  const proxy = await ownProxy(redis);
  const held = gate();
  const release = async (requests) => {
    await held.opened;
    for (const request of requests) request.release();
  };
  const first = await startTask(proxy, { flushEvery: 3 }, release, { lease: 15 });
  await sendAll(first.task, range(3));
  await expect.poll(() => first.batches).toHaveLength(1);
  const second = await startTask(redis, { flushEvery: 3 }, echo, { lease: 15 });
  await redis.client.save();
  const dropped = proxy.dropReply('settle', 'refuse');
  held.open();
  await dropped;
  await expect.poll(() => second.batches).toHaveLength(1);
  await untilEmpty(second.task);
  await redis.kill();
  await redis.start();
  await expect.poll(() => second.app.logged.join()).toContain('Redis lost writes');
  proxy.restore();
  await expect.poll(() => second.task.stats()).toMatchObject({ waiting: 0, running: 0, dead: 3 });
  expect([first.batches.length, second.batches.length]).toEqual([1, 1]);
});

describe('a release that Redis stored and lost, of requests that another worker then ran,', () => {
  /** Leaves the first worker cut off before it has the reply to its release. */
  async function releaseAndRun(snapshotAt, lease) {
    const redis = await ownRedis();
    const routes = [await ownProxy(redis), await ownProxy(redis)];
    const saveAt = (stage) => stage === snapshotAt && redis.client.save();
    const held = gate();
    const release = async (requests) => {
      await held.opened;
      if (first.batches.length === 1) for (const request of requests) request.release();
    };
    const first = await startTask(routes[0], { flushEvery: 3 }, release, { lease });
    await saveAt('unsent');
    await first.task.pause();
    await sendAll(first.task, range(3));
    await saveAt('waiting');
    await first.task.resume();
    await expect.poll(first.sizes).toEqual([3]);
    const second = await startTask(routes[1], { flushEvery: 3 }, echo, { lease });
    await saveAt('running');
    const released = new Promise((resolve) => first.worker.once('batchEnd', resolve));
    await Promise.all([routes[0].dropReply('settle', 'refuse'), held.open()]);
    await expect.poll(second.sizes).toEqual([3]);
    await untilEmpty(second.task);
    return { redis, routes, first, second, released };
  }

  const untilReported = ({ app }) => expect.poll(() => app.logged.join()).toContain('Redis lost writes');

  async function expectNoSecondRun({ first, second, released }) {
    await released;
    // A request that is sent now runs after any that the release has brought back.
    await (await sendAll(first.task, range(3, 3))).get();
    await expect.poll(() => second.task.stats()).toMatchObject({ waiting: 0, running: 0, dead: 3 });
    expect([...first.values(), ...second.values()].filter((value) => value < 3)).toHaveLength(6);
  }

  test.each([
    ['unsent', 15],
    ['unsent', 1],
    ['waiting', 1],
    ['running', 1],
  ])('repeats no run if they were %s at the snapshot, with a lease of %d s', async (snapshotAt, lease) => {
    const scene = await releaseAndRun(snapshotAt, lease);
    const { redis, routes, second } = scene;
    await redis.kill();
    await redis.start();
    await untilReported(second);
    await second.task.resume();
    // With a short lease, the first worker is given up, and the reports are swept before it is back.
    if (lease === 1) await expect.poll(() => redis.client.exists(`${baseOf('task')}reports`)).toBe(0);
    routes[0].restore();
    await expectNoSecondRun(scene);
  });

  test('repeats no run if Redis comes back empty, and hears the releasing worker first', async () => {
    const scene = await releaseAndRun('never', 15);
    const { redis, routes, first } = scene;
    routes[1].refuse();
    await redis.kill();
    await redis.start();
    routes[0].restore();
    await untilReported(first);
    routes[1].restore();
    await expectNoSecondRun(scene);
  });
});

test('a release that is first sent after the reports are swept runs, though it has to be sent again', async () => {
  const redis = await ownRedis();
  const proxy = await ownProxy(redis);
  const held = gate();
  const { app, task, batches } = await startTask(proxy, { flushEvery: 3 }, async (requests) => {
    if (batches.length > 1) return echo(requests);
    await held.opened;
    for (const request of requests) request.release();
  });
  await redis.client.save();
  const group = await sendAll(task, range(3));
  await expect.poll(() => batches).toHaveLength(1);
  await redis.kill();
  await redis.start();
  await expect.poll(() => app.logged.join()).toContain('Redis lost writes');
  await expect.poll(() => redis.client.exists(`${baseOf('task')}reports`)).toBe(0);
  await Promise.all([proxy.holdBack('settle'), held.open()]);
  proxy.cut();
  await expect.poll(() => batches).toHaveLength(2);
  expect(await group.get()).toEqual(range(3));
});

test('released requests that have run do not run again when Redis restarts twice from one snapshot', async () => {
  const redis = await ownRedis();
  const held = gate();
  const done = [];
  const handler = async (requests) => {
    if (batches.length > 1) {
      done.push(...requests.map(({ args: [value] }) => value));
      return echo(requests);
    }
    await held.opened;
    for (const request of requests) request.release();
  };
  const { app, task, worker, batches } = await startTask(redis, { flushEvery: 3 }, handler, { lease: 15 });
  const restart = async (count) => {
    await redis.kill();
    await redis.start();
    await expect.poll(() => app.logged.join().match(/Redis lost writes/g)).toHaveLength(count);
  };
  await task.pause();
  const group = await sendAll(task, range(3));
  await redis.client.save();
  await task.resume();
  await expect.poll(() => batches).toHaveLength(1);
  await restart(1);
  const ended = new Promise((resolve) => worker.once('batchEnd', resolve));
  held.open();
  await ended;
  await task.resume();
  await group.settled();
  expect(done).toEqual(range(3));
  await restart(2);
  await task.resume();
  await untilEmpty(task);
  expect(done).toEqual(range(3));
});

test('released requests that Redis had lost, and that wait in a later snapshot, run after a restart from that', async () => {
  const redis = await ownRedis();
  const held = [gate(), gate()];
  const handler = async (requests) => {
    const at = batches.length - 1;
    await held[at]?.opened;
    if (at > 0) return echo(requests);
    for (const request of requests) request.release();
  };
  const options = { lease: 15, concurrency: 2 };
  const { app, task, worker, batches } = await startTask(redis, { flushEvery: 3 }, handler, options);
  const restart = async (count) => {
    await redis.kill();
    await redis.start();
    await expect.poll(() => app.logged.join().match(/Redis lost writes/g)).toHaveLength(count);
  };
  const end = (at) => Promise.all([new Promise((resolve) => worker.once('batchEnd', resolve)), held[at].open()]);
  await task.pause();
  await redis.client.save();
  await task.resume();
  const group = await sendAll(task, range(3));
  await sendAll(task, range(3, 3));
  await expect.poll(() => batches).toHaveLength(2);
  await restart(1);
  await end(0);
  await redis.client.save();
  // The worker sees a write that Redis will lose.
  await end(1);
  await restart(2);
  await task.resume();
  expect(await group.get()).toEqual(range(3));
});
