import { Duration } from 'luxon';
import { describe, expect, test } from 'vitest';
import { gate, makeApp, range, recorder, sendAll, serve, startWorker, useRedis } from '../support/harness.js';

const redis = useRedis();

describe('by count', () => {
  test('a deep backlog runs as full batches, back to back and in order', async () => {
    const seen = recorder();
    const app = makeApp(redis);
    const task = app.batches('task', { flushEvery: 1000 }, seen.handler);
    const group = await sendAll(task, range(5000));
    await startWorker(app);
    await group.get();
    expect(seen.sizes()).toEqual([1000, 1000, 1000, 1000, 1000]);
    expect(seen.values()).toEqual(range(5000));
    expect(seen.batches.map((batch) => batch.trigger)).toEqual(Array(5).fill('count'));
  });

  test('five producers and two workers make one batch of ten, at once', async () => {
    const seen = recorder();
    await serve(redis, { flushEvery: 10, flushInterval: 3600 }, seen.handler, 2);
    const producers = range(5).map(() => makeApp(redis));
    const results = await Promise.all(range(10).map((n) => producers[n % 5].sendTask('task', [n])));
    await Promise.all(results.map((result) => result.get()));
    expect(seen.sizes()).toEqual([10]);
  });

  test('requests that were sent together are cut at the batch size', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 7, flushInterval: 3600 }, seen.handler);
    await sendAll(task, range(120));
    await expect.poll(() => seen.values()).toEqual(range(119));
    expect(new Set(seen.sizes())).toEqual(new Set([7]));
    expect(await task.stats()).toMatchObject({ waiting: 1 });
  });

  test('two backlogged tasks on one slot take turns, with full batches', async () => {
    const order = [];
    const app = makeApp(redis);
    const handler = (requests) => void order.push(`${requests[0].name}${requests.length}`);
    const tasks = ['a', 'b'].map((name) => app.batches(name, { flushEvery: 10 }, handler));
    const groups = await Promise.all(tasks.map((task) => sendAll(task, range(500))));
    await startWorker(app, { concurrency: 1 });
    await Promise.all(groups.map((group) => group.get()));
    expect(new Set(order)).toEqual(new Set(['a10', 'b10']));
    expect(order.slice(0, 50).filter((name) => name === 'a10').length).toBeGreaterThan(12);
    expect(order.slice(0, 50).filter((name) => name === 'b10').length).toBeGreaterThan(12);
  });

  test('other batches run while one is slow, and never more than the concurrency', async () => {
    const slow = gate();
    let running = 0;
    let most = 0;
    const handler = async ([request]) => {
      most = Math.max(most, ++running);
      await (request.args[0] === 0 ? slow.opened : new Promise(setImmediate));
      running--;
    };
    const task = await serve(redis, { flushEvery: 2 }, handler, 1, { concurrency: 2 });
    const { results } = await sendAll(task, range(200));
    await results[199].get();
    expect(await results[0].state()).toBe('PENDING');
    expect(most).toBe(2);
    slow.open();
  });

  test('a worker with no free slot passes the flush to one that has', async () => {
    const held = gate();
    const seen = recorder();
    const busy = makeApp(redis);
    busy.batches('task', { flushEvery: 2, flushInterval: 3600 }, () => {});
    const hog = busy.task('hog', {}, () => held.opened);
    await startWorker(busy, { concurrency: 1, lease: 600 });
    await hog.delay();
    await expect.poll(() => hog.stats()).toMatchObject({ running: 1 });
    const task = await serve(redis, { flushEvery: 2, flushInterval: 3600 }, seen.handler);
    await (await sendAll(task, [1, 2])).get();
    expect(seen.values()).toEqual([1, 2]);
    held.open();
  });

  test('with twenty idle workers, a batch costs at most four scripts', async () => {
    const task = await serve(redis, { flushEvery: 3, flushInterval: 3600, ignoreResult: true }, () => {}, 20);
    const monitor = await redis.client.monitor();
    const takesAndSettles = [];
    monitor.on('monitor', (_time, args, source) => {
      const isScript = source !== 'lua' && args[0].startsWith('eval');
      if (isScript && args.some((arg) => /"flushEvery"|"closes"/.test(arg))) takesAndSettles.push(args);
    });
    for (const n of range(90)) {
      await task.delay(n);
      if (n % 3 === 2) await expect.poll(() => task.stats()).toMatchObject({ waiting: 0, running: 0 });
    }
    monitor.disconnect();
    // The slow poll may come round once for each worker.
    expect(takesAndSettles.length).toBeGreaterThanOrEqual(2 * 29);
    expect(takesAndSettles.length).toBeLessThanOrEqual(4 * 30 + 20);
  });
});

describe('by interval', () => {
  test('a short batch is flushed when its oldest request is flushInterval old', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 10, flushInterval: Duration.fromMillis(300) }, seen.handler);
    const sentAtMs = Date.now();
    await (await sendAll(task, [1, 2, 3])).get();
    expect(seen.batches).toMatchObject([{ values: [1, 2, 3], trigger: 'interval' }]);
    expect(seen.batches[0].atMs - sentAtMs).toBeGreaterThanOrEqual(299);
  });

  test('a timer flush resets the count', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 3, flushInterval: 0.2 }, seen.handler);
    await (await sendAll(task, [1, 2])).get();
    await (await sendAll(task, [3, 4, 5])).get();
    expect(seen.batches).toMatchObject([{ trigger: 'interval' }, { values: [3, 4, 5], trigger: 'count' }]);
  });

  test('flushEvery: Infinity waits for the interval, however many requests come', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: Infinity, flushInterval: 1 }, seen.handler);
    await (await sendAll(task, range(3000))).get();
    expect(seen.sizes()).toEqual([3000]);
  });

  test('a stopping worker leaves buffered requests their place, and passes on the timer', async () => {
    const seen = recorder();
    const options = { flushEvery: 10, flushInterval: 1 };
    const first = makeApp(redis);
    const task = first.batches('task', options, () => expect.unreachable());
    const worker = await startWorker(first);
    const group = await sendAll(task, range(4));
    await worker.stop();
    await serve(redis, options, seen.handler);
    await group.get();
    expect(seen.batches).toMatchObject([{ values: range(4), trigger: 'interval' }]);
  });
});

describe('by size', () => {
  test('two requests that together pass flushBytes make two batches', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushBytes: 1_000_000, flushInterval: 0.3 }, seen.handler);
    await (await sendAll(task, ['a'.repeat(600_000), 'b'.repeat(600_000)])).get();
    expect(seen.batches.map((batch) => batch.trigger)).toEqual(['bytes', 'interval']);
    expect(seen.sizes()).toEqual([1, 1]);
  });

  test('delayed requests count towards flushBytes as they fall due', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushBytes: 1000, flushInterval: 3600 }, seen.handler);
    const { results } = await sendAll(task, ['a'.repeat(600), 'b'.repeat(600)], { countdown: 0.1 });
    await results[0].get();
    expect(seen.batches).toMatchObject([{ trigger: 'bytes' }]);
  });

  test('one request above flushBytes is refused when sent, and fails alone if already queued', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 2, flushBytes: 1000, flushInterval: 0.05 }, seen.handler);
    await expect(task.delay('x'.repeat(1000))).rejects.toThrow(/past the task's flushBytes/);
    const group = await sendAll(makeApp(redis).taskNamed('task'), ['a', 'é'.repeat(500), 'b']);
    expect((await group.settled()).map((result) => result.error?.name)).toEqual([undefined, 'EncodeError', undefined]);
    expect(seen.values()).toEqual(['a', 'b']);
  });
});

describe('delays', () => {
  test('10,000 requests that fall due together make no batch over flushEvery, and keep their order', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 10 }, seen.handler);
    await (await sendAll(task, range(10_000), { eta: new Date(Date.now() + 1500) })).get();
    expect(new Set(seen.sizes())).toEqual(new Set([10]));
    expect(seen.values()).toEqual(range(10_000));
  });

  test('an immediate request is not held up by 10,000 that wait for months', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 10, flushInterval: 0.05 }, seen.handler);
    await sendAll(task, range(10_000), { countdown: Duration.fromObject({ months: 7 }) });
    await (await task.delay('now')).get();
    expect(seen.values()).toEqual(['now']);
    expect(await task.stats()).toMatchObject({ waiting: 0, delayed: 10_000 });
  });

  test('a batch is in order of readiness, not of sending', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 3, flushInterval: 3600 }, seen.handler);
    const calls = [{ args: ['last'], countdown: 0.4 }, { args: ['second'], countdown: 0.2 }, { args: ['first'] }];
    await (await task.delayMany(calls, (call) => call)).get();
    expect(seen.batches).toMatchObject([{ values: ['first', 'second', 'last'], trigger: 'count' }]);
  });

  test('a countdown of five leases runs once on three workers', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 1 }, seen.handler, 3, { lease: 0.4 });
    const sentAtMs = Date.now();
    await (await task.applyAsync([1], { countdown: 2 })).get();
    expect(seen.values()).toEqual([1]);
    expect(seen.batches[0].atMs - sentAtMs).toBeGreaterThanOrEqual(1999);
  });

  test("ISO text with no offset is in the app's time zone", async () => {
    const task = makeApp(redis, { timezone: 'Asia/Tokyo' }).batches('task', {});
    const result = await task.applyAsync([], { eta: '2090-01-01T09:00' });
    expect((await result.peek()).dueAt).toEqual(new Date(Date.UTC(2090, 0, 1)));
  });
});

describe('by hand', () => {
  test('flush() sends off what is waiting, and nothing that comes after', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 10, flushInterval: 3600 }, seen.handler);
    const group = await sendAll(task, [1, 2]);
    await task.flush();
    await group.get();
    const later = await task.delay(3);
    await expect(later.get({ timeout: 0.2 })).rejects.toThrow(/still buffered/);
    expect(seen.batches).toMatchObject([{ values: [1, 2], trigger: 'manual' }]);
  });

  test('pause() holds every worker until resume()', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 2 }, seen.handler, 2);
    await task.pause();
    const group = await sendAll(task, range(4));
    await expect(group.get({ timeout: 0.2 })).rejects.toThrow(/paused/);
    expect(await task.stats()).toMatchObject({ waiting: 4, paused: true });
    await task.resume();
    await group.get();
    expect(seen.sizes()).toEqual([2, 2]);
  });
});
