import { setTimeout as sleep } from 'node:timers/promises';
import { OptionError } from 'sheaf';
import { describe, expect, test } from 'vitest';
import { gate, keysOf, makeApp, range, recorder, sendAll, serve, startWorker, useRedis } from '../support/harness.js';

const redis = useRedis();
const byRemainder = (keys) => (request) => `key ${request.args[0] % keys}`;

describe('groupBy', () => {
  test('4 workers, 1,000 keys and 20 interleaved requests for each give exactly 1,000 batches', async () => {
    const seen = recorder();
    await serve(redis, { flushEvery: 20, groupBy: byRemainder(1000) }, seen.handler, 4);
    await (await sendAll(makeApp(redis).taskNamed('task'), range(20_000))).get();
    expect(seen.batches).toHaveLength(1000);
    for (const { key, values } of seen.batches) {
      expect(values).toEqual(range(20).map((n) => n * 1000 + Number(key.slice(4))));
    }
  });

  test('each user gets one digest at flushInterval', async () => {
    const seen = recorder();
    const task = await serve(
      redis,
      { flushEvery: Infinity, flushInterval: 1, groupBy: byRemainder(5) },
      seen.handler,
      3,
    );
    const results = [];
    for (const n of range(30)) results.push(await task.delay(n));
    await Promise.all(results.map((result) => result.get()));
    expect(seen.sizes()).toEqual([6, 6, 6, 6, 6]);
    expect(new Set(seen.batches.map((batch) => batch.trigger))).toEqual(new Set(['interval']));
  });

  test('a backlog that is overdue when the workers start still gives one digest for each key', async () => {
    const seen = recorder();
    const group = await sendAll(makeApp(redis).taskNamed('task'), range(10_000));
    await serve(redis, { flushEvery: Infinity, flushInterval: 0, groupBy: byRemainder(10) }, seen.handler, 3);
    await group.get();
    expect(seen.sizes()).toEqual(Array(10).fill(1000));
  });

  test('a hot key starves no other, even one that is behind its whole backlog', async () => {
    const seen = recorder(() => sleep(5));
    const options = { flushEvery: 10, flushInterval: 0.05, groupBy: ({ args }) => args[0] };
    const task = await serve(redis, options, seen.handler, 1, { concurrency: 1 });
    await sendAll(task, Array(20_000).fill('hot'));
    await (await sendAll(task, [...Array(10).fill('warm'), 'cold'])).get();
    expect(seen.batches.length).toBeLessThan(1000);
  });

  test('when groupBy throws or gives no key, only that request fails', async () => {
    const task = await serve(redis, { flushEvery: 2, groupBy: ({ args }) => args[0].user }, () => {});
    const results = await (await sendAll(task, [{ user: 7 }, null, {}, { user: '7' }])).settled();
    expect(results.map((result) => result.error?.name)).toEqual([undefined, 'TypeError', 'OptionError', undefined]);
    expect(results[2].error).toBeInstanceOf(OptionError);
  });

  test('any text is a key', async () => {
    const keys = ['', ' ', 'a\nb\t"c"', '{x}', '\u001c\u001d', '日本 \ud83d'];
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 2, groupBy: ({ args }) => args[0] }, seen.handler);
    await (await sendAll(task, [...keys, ...keys])).get();
    expect(seen.batches.map(({ key, values }) => [key, ...values]).sort()).toEqual(
      keys.map((key) => [key, key, key]).sort(),
    );
  });

  test('flushBytes applies to each key', async () => {
    const seen = recorder();
    const task = await serve(
      redis,
      { flushBytes: 1000, flushInterval: 0.3, groupBy: ({ args }) => args[0][0] },
      seen.handler,
    );
    await (
      await sendAll(
        task,
        ['a', 'a', 'b', 'a'].map((letter) => letter.repeat(400)),
      )
    ).get();
    expect(seen.batches[0]).toMatchObject({ key: 'a', trigger: 'bytes' });
    expect(seen.sizes()).toEqual([2, 1, 1]);
  });

  test('flush() flushes every key, and no key is left behind in Redis', async () => {
    const task = await serve(redis, { flushInterval: 3600, groupBy: byRemainder(50) }, () => {});
    const group = await sendAll(task, range(100));
    await task.flush();
    await group.get();
    expect((await keysOf(redis, 'task')).filter((key) => /^(buffer|parked|round|places|blocks)/.test(key))).toEqual([]);
  });

  test('delays, retries and revocation work under keys', async () => {
    const seen = recorder((requests) => {
      for (const request of requests)
        if (request.args[0] === 0 && request.retries === 0) request.retry({ countdown: 0.05 });
    });
    const task = await serve(redis, { flushInterval: 0.4, groupBy: byRemainder(2) }, seen.handler);
    const group = await task.delayMany(range(4), (n) => ({ args: [n], countdown: n === 1 ? 0.05 : 0 }));
    await expect.poll(() => task.status()).toMatchObject({ keys: 2 });
    await group.results[2].revoke();
    await group.settled();
    expect(seen.batches.map((batch) => batch.values).sort()).toEqual([[0], [0], [3, 1]]);
  });

  test('removing groupBy in a deploy strands nothing', async () => {
    const before = await serve(redis, { flushInterval: 3600, groupBy: byRemainder(3) }, () => expect.unreachable());
    const filed = await sendAll(before, range(9));
    await expect.poll(() => before.status()).toMatchObject({ keys: 3 });
    await before.worker.stop();
    const unsorted = await sendAll(before, range(3, 9));
    const seen = recorder();
    const app = makeApp(redis);
    app.batches('task', { flushInterval: 0.1 }, seen.handler);
    await startWorker(app);
    await Promise.all([filed.get(), unsorted.get()]);
    expect(seen.values().sort((a, b) => a - b)).toEqual(range(12));
  });
});

describe('exclusive', () => {
  function overlapMeter() {
    const running = new Map();
    const meter = { mostForOneKey: 0, mostInAll: 0 };
    const seen = recorder(async (_, { key }) => {
      running.set(key, (running.get(key) ?? 0) + 1);
      meter.mostForOneKey = Math.max(meter.mostForOneKey, running.get(key));
      meter.mostInAll = Math.max(
        meter.mostInAll,
        [...running.values()].reduce((a, b) => a + b),
      );
      await sleep(10);
      running.set(key, running.get(key) - 1);
    });
    return { meter, seen };
  }

  test('one batch runs at a time across all workers, in order', async () => {
    const { meter, seen } = overlapMeter();
    const task = await serve(redis, { flushEvery: 5, exclusive: true }, seen.handler, 3);
    await (await sendAll(task, range(100))).get();
    expect(meter.mostInAll).toBe(1);
    expect(seen.values()).toEqual(range(100));
  });

  test('with groupBy, one batch runs for each key while keys run side by side', async () => {
    const { meter, seen } = overlapMeter();
    const task = await serve(redis, { flushEvery: 5, exclusive: true, groupBy: byRemainder(4) }, seen.handler, 3);
    await (await sendAll(task, range(200))).get();
    expect(meter.mostForOneKey).toBe(1);
    expect(meter.mostInAll).toBeGreaterThan(1);
    expect(seen.values().filter((n) => n % 4 === 0)).toEqual(range(50).map((n) => n * 4));
  });

  test("released requests go back to the front of their key's buffer", async () => {
    const allFiled = gate();
    const seen = recorder(async (requests) => {
      await allFiled.opened;
      if (seen.batches.length === 1) for (const request of requests) request.release();
    });
    const task = await serve(redis, { flushEvery: 2, exclusive: true, groupBy: () => 'one' }, seen.handler);
    const group = await sendAll(task, range(4));
    allFiled.open();
    await group.get();
    expect(seen.values()).toEqual([0, 1, 0, 1, 2, 3]);
  });
});
