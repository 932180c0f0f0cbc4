// Operators act on a task whose worker is still running a batch that Redis has forgotten.
import { describe, expect, test } from 'vitest';
import { BUFFERS, startTask } from '../support/engine.js';
import { gate, range } from '../support/harness.js';
import { ownRedis } from '../support/servers.js';
import { echo } from '../support/stage.js';

/** Of eight requests in a campaign, five are running when Redis goes back to a snapshot in which all were waiting. */
async function crashMidBatch(options, concurrency) {
  const redis = await ownRedis();
  const busy = gate();
  const handler = (requests) => busy.opened.then(() => echo(requests));
  const rule = { flushEvery: 5, flushInterval: 3_600, ...options };
  const { task, values } = await startTask(redis, rule, handler, { concurrency });
  const spring = task.campaign('spring');
  await task.pause();
  await spring.add(range(8), (value) => ({ args: [value] }));
  await redis.client.save();
  await task.resume();
  await expect.poll(values).toEqual(range(5));
  await redis.kill();
  await redis.start();
  return { task, spring, busy };
}

describe.each([
  ['a purge', (task) => task.purge()],
  ['a cancel', (task) => task.campaign('spring').cancel()],
])('%s', (_, end) => {
  test.each(BUFFERS)('leaves a running batch its outcomes, %s', async (_, buffer) => {
    const { task, spring, busy } = await crashMidBatch(buffer, 2);
    await end(task);
    busy.open();
    await expect.poll(() => spring.progress()).toMatchObject({ total: 8, succeeded: 5, failed: 0, revoked: 3 });
    expect(await task.stats()).toMatchObject({ dead: 0 });
  });

  test('waits for the report of a busy worker, and not for its batch', async () => {
    const { task, spring, busy } = await crashMidBatch({}, 1);
    await end(task);
    expect(await spring.progress()).toMatchObject({ pending: 0, revoked: 3 });
    busy.open();
  });
});
