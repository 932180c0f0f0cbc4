import { describe, expect, test } from 'vitest';
import { readState } from '../support/audit.js';
import { gate, range, sendAll, useRedis } from '../support/harness.js';
import { spawnWorker } from '../support/processes.js';
import { caller, EMPTY, echo, keyNamed, lost, makeProxy, outcomes, startWitness } from '../support/stage.js';

const redis = useRedis();

/** A proxy, and a task with `count` requests waiting, so that the first take of a worker gets them. */
async function stage(count) {
  const proxy = await makeProxy(redis);
  const task = caller(redis);
  return { proxy, task, group: await sendAll(task, range(count)) };
}

describe('a take', () => {
  test('whose reply is lost is still run, once', async () => {
    const { proxy, task, group } = await stage(10);
    const dropped = proxy.dropReply('take');
    const owner = await startWitness(proxy, { flushEvery: 10 }, echo);
    await dropped;
    await expect.poll(() => outcomes(group)).toEqual(range(10));
    expect(owner.sizes()).toEqual([10]);
    expect(await task.stats()).toMatchObject(EMPTY);
  });

  test('whose reply is lost is still run when Redis refuses the first question about it', async () => {
    const { proxy, task, group } = await stage(10);
    const holding = proxy.holdBack('take');
    const owner = await startWitness(proxy, { flushEvery: 10 }, echo);
    await (await holding).deliver();
    await redis.client.acl('SETUSER', 'default', '-eval', '-evalsha');
    proxy.cut();
    await expect
      .poll(() => owner.app.logged.join())
      .toMatch(/^ConnectError: Redis at \S+ refused|,ConnectError: Redis/);
    await redis.client.acl('SETUSER', 'default', '+@all');
    await expect.poll(() => outcomes(group)).toEqual(range(10));
    expect(owner.values()).toEqual(range(10));
    expect(await task.stats()).toMatchObject(EMPTY);
  });

  test('that arrives after later ones have settled takes nothing', async () => {
    const { proxy, task, group } = await stage(1);
    const busy = gate();
    const holding = proxy.holdBack('take');
    const handler = ([request]) => request.args[0] === 1 && busy.opened;
    const owner = await startWitness(proxy, { flushEvery: 1 }, handler, { concurrency: 1 });
    const oldCopy = await holding;
    proxy.cut();
    await group.get();
    const later = await sendAll(task, [1, 2]);
    await expect.poll(owner.values).toEqual([0, 1]);

    await oldCopy.deliver();
    expect(await task.stats()).toMatchObject({ running: 1, waiting: 1 });
    busy.open();
    await later.get();
    expect(owner.values()).toEqual([0, 1, 2]);
  });

  test('that arrives after its worker has left takes nothing', async () => {
    const { proxy, task, group } = await stage(1);
    const holding = proxy.holdBack('take');
    const owner = await startWitness(proxy, { flushEvery: 1 });
    const oldCopy = await holding;
    proxy.cut();
    await group.get();
    await owner.worker.stop();
    await task.delay(1);

    await oldCopy.deliver();
    expect(await task.stats()).toMatchObject({ running: 0, waiting: 1 });
  });

  test('whose reply is lost in an outage that outlasts the lease leaves no dead letters', async () => {
    const { proxy, task, group } = await stage(10);
    const dropped = proxy.dropReply('take', 'refuse');
    const starting = startWitness(proxy, { flushEvery: 10 }, echo, { lease: 1 });
    await dropped;
    const other = await startWitness(redis, { flushEvery: 10 }, echo);
    await expect.poll(() => outcomes(group)).toEqual(lost(10));

    proxy.restore();
    const owner = await starting;
    await expect.poll(() => outcomes(group)).toEqual(range(10));
    expect([...owner.values(), ...other.values()]).toEqual(range(10));
    expect(await task.stats()).toMatchObject(EMPTY);
  });

  test('whose reply is read after a freeze is not run again, with acksLate', async () => {
    const { proxy, group } = await stage(10);
    const taking = proxy.next('take');
    const owner = spawnWorker(
      proxy,
      ({ app, tell }) => app.batches('task', { flushEvery: 10, acksLate: true }, () => tell('ran')),
      { lease: 1 },
    );
    await taking;
    owner.freeze();
    const other = await startWitness(redis, { flushEvery: 10, acksLate: true }, echo);
    expect(await group.get()).toEqual(range(10));

    const movedOn = proxy.next('take');
    owner.thaw();
    await Promise.race([movedOn, proxy.next('settle')]);
    await owner.close();
    expect(owner.told).toEqual([]);
    expect(other.values()).toEqual(range(10));
  });
});

describe('a settle', () => {
  // One outcome of each kind. Only the first attempt is retried or released.
  const mixed = () => {
    const seen = new Set();
    return (requests) => {
      for (const request of requests) {
        const [value] = request.args;
        if (value === 0) request.reject(new RangeError('bad'));
        else if (value === 1 && !seen.has(value)) request.retry({ countdown: 0 });
        else if (value === 2 && !seen.has(value)) request.release();
        else request.resolve(value);
        seen.add(value);
      }
    };
  };
  const options = { flushEvery: 4, flushInterval: 0.05 };

  async function expectEachOutcomeOnce(task, group, owner) {
    await expect.poll(() => outcomes(group)).toEqual(['RangeError', 1, 2, 3]);
    await expect.poll(() => task.stats()).toMatchObject({ ...EMPTY, dead: 1 });
    await owner.worker.stop();
    expect(owner.values().sort()).toEqual([0, 1, 1, 2, 2, 3]);
    const points = await task.history(2);
    const total = (name) => points.reduce((sum, point) => sum + point[name], 0);
    expect(['succeeded', 'failed', 'retried', 'batched'].map(total)).toEqual([3, 1, 1, 6]);
  }

  test('whose reply is lost stores and counts each outcome once, and aborts nothing', async () => {
    const { proxy, task, group } = await stage(4);
    const dropped = proxy.dropReply('settle');
    const handler = mixed();
    const signals = [];
    const owner = await startWitness(proxy, options, (requests, batch) => {
      signals.push(batch.signal);
      handler(requests);
    });
    await dropped;
    await expectEachOutcomeOnce(task, group, owner);
    expect(signals.filter((signal) => signal.aborted)).toEqual([]);
  });

  test('for a checkpoint, whose reply is lost, stores each outcome once', async () => {
    const { proxy, task, group } = await stage(4);
    const dropped = proxy.dropReply('settle');
    const handler = mixed();
    const owner = await startWitness(proxy, options, (requests, batch) => {
      handler(requests);
      return batch.checkpoint();
    });
    await dropped;
    await expectEachOutcomeOnce(task, group, owner);
  });

  test('that arrives after its resend changes nothing', async () => {
    const { proxy, task, group } = await stage(4);
    const holding = proxy.holdBack('settle');
    const owner = await startWitness(proxy, options, mixed());
    const oldCopy = await holding;
    proxy.cut();
    await group.settled();
    await oldCopy.deliver();
    await expectEachOutcomeOnce(task, group, owner);
  });

  test('that files requests under their keys, and whose reply is lost, files each once', async () => {
    const { proxy, task, group } = await stage(6);
    const dropped = proxy.dropReply('settle');
    const owner = await startWitness(proxy, { flushEvery: 3, groupBy: ({ args }) => args[0] % 2 });
    await dropped;
    await group.get();
    await expect.poll(() => task.stats()).toMatchObject(EMPTY);
    expect(owner.values().sort()).toEqual(range(6));
  });
});

test('when connections drop with 3 buffered, the timer still flushes them, once', async () => {
  const { proxy, task, group } = await stage(3);
  const owner = await startWitness(proxy, { flushEvery: 10, flushInterval: 3 }, echo, { lease: 15 });
  await expect.poll(() => readState(redis.client, keyNamed(''), 'keeper')).toBe(owner.worker.id);
  proxy.cut();
  await expect.poll(() => outcomes(group)).toEqual(range(3));
  expect(owner.batches).toMatchObject([{ values: range(3), trigger: 'interval' }]);
  expect(await task.stats()).toMatchObject(EMPTY);
});

test('a take whose settle Redis acknowledged and then lost is recovered, though its worker lives', async () => {
  const task = caller(redis);
  const group = await sendAll(task, range(4));
  const busy = gate();
  const owner = await startWitness(redis, { flushEvery: 2, exclusive: true }, (requests) =>
    busy.opened.then(() => echo(requests)),
  );
  await expect.poll(owner.sizes).toEqual([2]);
  await redis.client.save();
  busy.open();
  await group.get();
  await redis.server.kill();
  await redis.server.start();
  await expect.poll(() => outcomes(group)).toEqual(lost(4));
  expect(await task.stats()).toMatchObject({ ...EMPTY, dead: 4 });
  expect(owner.values()).toEqual(range(4));
});
