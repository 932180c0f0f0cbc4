import { expect, onTestFinished, test } from 'vitest';
import { gate, range, sendAll, useRedis } from '../support/harness.js';
import { startProxy } from '../support/proxy.js';
import { caller } from '../support/stage.js';
import { startTask, toCall } from './support.js';

const redis = useRedis();

test('a backlog waits for each urgent request that is still on the way to its key', async () => {
  const proxy = await startProxy(redis.server.port);
  onTestFinished(() => proxy.stop());
  const task = caller(redis);
  await sendAll(task, range(10));

  // An urgent request is not partitioned until its worker has asked for a batch.
  const checked = new Set();
  const validate = async (value) => {
    if (value.startsWith?.('urgent') && !checked.has(value)) await proxy.next('take');
    checked.add(value);
    return { value };
  };
  const schema = [{ '~standard': { version: 1, vendor: 'test', validate } }];
  const options = { flushEvery: 1, schema, groupBy: ({ args: [value] }) => typeof value };
  const gates = range(3).map(gate);
  const handler = () => gates[batches.length - 1]?.opened;
  const { batches, values } = await startTask(proxy, options, handler, { concurrency: 1 });

  for (const [index, { open }] of gates.entries()) {
    await expect.poll(() => batches.length).toBe(index + 1);
    await task.applyAsync([`urgent ${index}`], { priority: 'high' });
    open();
  }
  await expect.poll(() => values().slice(0, 4)).toEqual([0, 'urgent 0', 'urgent 1', 'urgent 2']);
});

test('a delayed request that leaves its lane in the call that added it stalls nothing', async () => {
  const { task, values } = await startTask(redis, { flushInterval: 0.05 });
  const options = { collapseKey: 'document', countdown: 0.1 };
  await Promise.all([task.applyAsync([1], { ...options, priority: 'low' }), task.applyAsync([2], options)]);
  await expect.poll(values).toEqual([2]);
});

test('a campaign that is resumed makes full batches under its keys, though other requests ran meanwhile', async () => {
  const campaign = caller(redis).campaign('spring');
  await campaign.add(range(20_000), toCall);
  await campaign.pause();
  const { task, sizes } = await startTask(redis, {
    flushEvery: 50,
    flushInterval: 0,
    groupBy: ({ args }) => args[0] % 400,
  });
  for (const value of range(2)) await (await task.delay(value)).get();
  await campaign.resume();
  await expect.poll(() => campaign.progress()).toMatchObject({ pending: 0 });
  expect(sizes()).toEqual([1, 1, ...Array(400).fill(50)]);
});
