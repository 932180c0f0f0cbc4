import { expect, test } from 'vitest';
import { setClock } from '../support/clock.js';
import { baseOf, keysOf, range, sendAll, useRedis } from '../support/harness.js';
import { spawnWorker } from '../support/processes.js';
import { caller, EMPTY, keyNamed, startWitness } from '../support/stage.js';

const redis = useRedis();

const consumers = () => redis.client.xinfo('CONSUMERS', keyNamed('lane'), 'workers');

/** The keys that never expire, and the bytes that they take. */
async function lastingSize() {
  const size = { keys: [], bytes: 0 };
  for (const key of await keysOf(redis, 'task')) {
    if ((await redis.client.pttl(keyNamed(key))) !== -1) continue;
    size.keys.push(key);
    size.bytes += await redis.client.memory('USAGE', keyNamed(key), 'SAMPLES', 0);
  }
  return size;
}

test('after 100,000 requests and 100 killed workers, Redis is back to its idle size', {
  timeout: 400_000,
}, async () => {
  const options = { flushEvery: 100, flushInterval: 0.1, acksLate: true, ignoreResult: true };
  const task = caller(redis);
  let shiftMs = 0;
  const drain = async () => {
    const witness = await startWitness(redis, options);
    await expect.poll(() => task.stats()).toMatchObject(EMPTY);
    await expect.poll(consumers).toHaveLength(1);
    // Receipts last a little over an hour.
    shiftMs += 4_500_000;
    await setClock(redis.client, baseOf('task'), shiftMs);
    await expect.poll(() => redis.client.exists(keyNamed('expiries'))).toBe(0);
    await witness.worker.stop();
    expect(await consumers()).toEqual([]);
    return witness;
  };
  await sendAll(task, range(100));
  await drain();
  const idle = await lastingSize();

  await sendAll(task, range(100_000));
  const setup = ({ app, given, forever }) => app.batches('task', given, () => forever);
  const victims = range(2).map(() =>
    spawnWorker(redis, setup, { given: options, count: 50, concurrency: 1, lease: 8 }),
  );
  await expect.poll(consumers, { timeout: 300_000, interval: 200 }).toHaveLength(100);
  await Promise.all(victims.map((victim) => victim.kill()));
  const witness = await drain();

  expect(new Set(witness.values()).size).toBe(100_000);
  const after = await lastingSize();
  expect(after.keys).toEqual(['lane', 'meta']);
  expect(after.bytes).toBeLessThan(idle.bytes + 1_000);
  expect((await keysOf(redis, 'task')).filter((key) => !/^history:/.test(key))).toEqual(after.keys);
});
