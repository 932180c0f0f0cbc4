import { setTimeout as sleep } from 'node:timers/promises';
import fc from 'fast-check';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { baseOf, gate, keysOf, range, startWorker, testPrefix } from '../support/harness.js';
import { makeFleet, messageCount } from './fleet.js';
import { basic, message, numbered, proxyTo, proxyToRabbit } from './support.js';

const QUORUM = { 'x-queue-type': 'quorum' };

/** What Sheaf does when RabbitMQ, Redis or a worker fails, or a task is full. */
export function describeRabbitFaults(servers) {
  const { rabbit, sheaf, serveEcho, startMover } = servers;
  const queueState = () => rabbit.channel.checkQueue(testPrefix());

  async function redeclare(args) {
    await rabbit.channel.deleteQueue(testPrefix());
    await rabbit.channel.assertQueue(testPrefix(), { arguments: args });
  }

  /** Shows that nothing more is on its way, by sending one message after the rest. */
  async function expectOnce(task, count) {
    await expect.poll(() => task.seen.length).toBeGreaterThanOrEqual(count);
    await servers.push(...numbered(1, count));
    await expect.poll(task.values).toContain(count);
    expect(task.values().toSorted((a, b) => a - b)).toEqual(range(count + 1));
  }

  const TOTAL = messageCount(2_000);

  // This comes first, since RabbitMQ restarts sooner while it has few queues.
  test(`of ${TOTAL} messages, with workers killed, connections cut and RabbitMQ killed, none is unaccounted for and none runs twice`, async () => {
    const perRound = 1_000;
    const rounds = TOTAL / perRound;
    const proxy = await proxyToRabbit(rabbit);
    const { startChild, expectAccounted } = makeFleet(servers, { ...servers.options(), broker: proxy.url });
    // This one lives through it all, and must recover by itself.
    await startChild();
    const delaysMs = fc.sample(fc.noBias(fc.nat(250)), { seed: 14, numRuns: 2 * rounds });
    for (const round of range(rounds)) {
      const victim = await startChild();
      const restarts = round % 7 === 1;
      const killing = sleep(delaysMs.pop()).then(() => victim.kill('SIGKILL'));
      const cutting = sleep(delaysMs.pop()).then(() => restarts || proxy.cut());
      await servers.push(...numbered(perRound, round * perRound));
      if (restarts) {
        await rabbit.node.kill();
        await rabbit.node.start();
        await rabbit.connect();
      }
      await Promise.all([killing, cutting]);
    }

    const task = servers.app().taskNamed('echo');
    const progress = async () => ({
      queued: await servers.queued(),
      results: (await servers.inBackend((multi) => multi.keys(`celery-task-meta-${testPrefix()}-*`))).length,
      outbox: (await keysOf(sheaf, 'echo')).includes('outbox'),
      ...(await task.stats()),
    });
    const done = { queued: 0, results: TOTAL, outbox: false, waiting: 0, running: 0 };
    await expect.poll(progress, { timeout: 60_000, interval: 200 }).toMatchObject(done);
    await expectAccounted(task, TOTAL);
  }, 600_000);

  describe('redelivery', () => {
    test.each([
      ['classic', {}],
      ['quorum', QUORUM],
    ])('a lost acknowledgement adds nothing, even once the requests have ended: %s', async (_type, args) => {
      await redeclare(args);
      await servers.push(...numbered(5), message({ id: 'broken', body: '?' }));
      const proxy = await proxyToRabbit(rabbit);
      const held = proxy.holdBack(basic('ack'));
      const task = await serveEcho({}, servers.app({ broker: proxy.url }));
      await held;
      await expect.poll(() => task.stats()).toMatchObject({ waiting: 0, running: 0, dead: 1 });
      proxy.cut();
      await expectOnce(task, 5);
      expect(await task.stats()).toMatchObject({ dead: 1 });
    });

    test("a frozen worker's first delivery adds nothing after the redelivery", async () => {
      const [toSheaf, toRabbit] = [await proxyTo(sheaf), await proxyToRabbit(rabbit)];
      await servers.push(...numbered(5));
      const holding = toSheaf.holdBack('celery-deliver');
      await startMover({ broker: toRabbit.url }, { broker: toSheaf.url, sendTimeout: 0.5 });
      const held = await holding;
      toSheaf.refuse();
      toRabbit.refuse();
      const task = await serveEcho();
      await expect.poll(task.values).toEqual(range(5));
      await held.deliver();
      await expectOnce(task, 5);
      toSheaf.restore();
    });

    test('a call that is repeated under one id still runs after a redelivery', async () => {
      const call = message({ id: 'refresh', args: [1] });
      await servers.push(call);
      const proxy = await proxyToRabbit(rabbit);
      const held = proxy.holdBack(basic('ack'));
      const task = await serveEcho({}, servers.app({ broker: proxy.url }));
      await held;
      proxy.cut();
      await servers.push(message({ args: [2] }));
      await expect.poll(task.values).toEqual([1, 2]);
      await servers.push(call, call, message({ args: [3] }));
      await expect.poll(task.values).toEqual([1, 2, 1, 1, 3]);
    });

    /** Leaves messages in the queue as a worker does that dies before it has stored them. */
    async function pushRedelivered(...messages) {
      await servers.push(...messages);
      for (const _ of messages) await rabbit.channel.get(testPrefix());
      rabbit.channel.nackAll();
    }

    test('a call that came only as a redelivery runs again each time that it is repeated', async () => {
      const [call, broken] = [message({ id: 'refresh', args: [1] }), message({ id: 'broken', body: '?' })];
      await pushRedelivered(call, broken);
      const task = await serveEcho();
      await expect.poll(task.values).toEqual([1]);
      await task.deadLetters.remove('all');
      await servers.push(message({ args: [2] }), call, broken, call, message({ args: [3] }));
      await expect.poll(task.values).toEqual([1, 2, 1, 1, 3]);
      expect(await task.stats()).toMatchObject({ dead: 1 });
    });

    test('a redelivered call is not taken for an earlier one with its id and body, if any header differs', async () => {
      const call = (headers) => message({ id: 'refresh', args: [1], ...headers });
      const first = await serveEcho();
      await servers.push(call({ origin: 'web1', tenant: { id: 1 } }));
      await expect.poll(first.values).toEqual([1]);
      await first.app.close();
      await pushRedelivered(
        call({ tenant: { id: 1 }, origin: 'web1', 'x-delivery-count': 1 }),
        call({ origin: 'web2', tenant: { id: 1 } }),
        call({ origin: 'web1', tenant: { id: 2 } }),
        message({ args: [2] }),
      );
      const task = await serveEcho();
      await expect.poll(task.values).toEqual([1, 1, 2]);
    });

    test('a lost reply from Redis adds nothing', async () => {
      const proxy = await proxyTo(sheaf);
      const dropped = proxy.dropReply('celery-deliver');
      await servers.push(...numbered(5));
      await startMover({}, { broker: proxy.url });
      await dropped;
      await expectOnce(await serveEcho(), 5);
    });

    test('fingerprints go once their time is up, or with their task', async () => {
      const seen = () => sheaf.client.hlen(`${baseOf('echo')}celery-seen`);
      const serveSome = async (count, from) => {
        const task = await serveEcho();
        await servers.push(...numbered(count, from));
        await expect.poll(() => task.seen.length).toBe(count);
        await task.app.close();
      };
      await serveSome(1, 0);
      expect(await seen()).toBe(1);
      await servers.skipAhead(3_601_000);
      await serveSome(1, 1);
      expect(await seen()).toBe(1);
      expect((await keysOf(sheaf, 'echo')).filter((key) => /^celery-(chunk|seen):/.test(key))).toHaveLength(2);
      await servers.app().taskNamed('echo').forget();
      expect((await keysOf(sheaf, 'echo')).filter((key) => key.startsWith('celery'))).toEqual([]);
    });

    test('a worker that goes on removes fingerprints half a minute after their acknowledgement', async () => {
      const task = await serveEcho();
      const keys = async () => (await keysOf(sheaf, 'echo')).filter((key) => key.startsWith('celery'));
      await servers.push(...numbered(3));
      await expect.poll(task.values).toEqual(range(3));
      expect(await keys()).toContain('celery-seen');
      const now = performance.now.bind(performance);
      const clock = vi.spyOn(performance, 'now').mockImplementation(() => now() + 32_000);
      onTestFinished(() => clock.mockRestore());
      await expect.poll(keys).toEqual([]);
    });

    test('a consumer that RabbitMQ cancels starts again', async () => {
      const task = await serveEcho();
      await expect.poll(queueState).toMatchObject({ consumerCount: 1 });
      await redeclare(QUORUM);
      await servers.push(...numbered(5));
      await expectOnce(task, 5);
    });
  });

  describe('back-pressure', () => {
    // RabbitMQ drops a message of this queue instead of redelivering it.
    const NO_REDELIVERY = { ...QUORUM, 'x-delivery-limit': 0 };

    test('a worker fills a task exactly to maxWaiting, the rest stay in RabbitMQ, and none is redelivered even across a restart of the worker', async () => {
      await redeclare(NO_REDELIVERY);
      await servers.app().taskNamed('echo').pause();
      await servers.push(...numbered(120));
      const first = await serveEcho({ maxWaiting: 50, flushEvery: 10 });
      await expect.poll(async () => (await first.stats()).waiting).toBeGreaterThanOrEqual(50);
      await expect.poll(queueState).toMatchObject({ consumerCount: 0 });
      const accounted = async () => (await first.stats()).waiting + (await queueState()).messageCount;
      await expect.poll(accounted).toBe(120);
      expect(await first.stats()).toMatchObject({ waiting: 50 });
      await first.app.close();

      const task = await serveEcho({ maxWaiting: 50, flushEvery: 10 });
      await expect.poll(queueState).toMatchObject({ messageCount: 69, consumerCount: 0 });
      await task.resume();
      await expect.poll(task.values).toEqual(range(120));
      expect(task.app.logged).toEqual([]);
    });

    test("while Sheaf's Redis is full, likewise", async () => {
      await redeclare(NO_REDELIVERY);
      const setLimit = (bytes) => sheaf.client.config('SET', 'maxmemory', bytes);
      const task = await serveEcho();
      await expect.poll(queueState).toMatchObject({ consumerCount: 1 });
      onTestFinished(() => setLimit(0));
      await setLimit(1);
      await servers.push(...numbered(300));
      await expect.poll(queueState).toMatchObject({ consumerCount: 0 });
      expect((await queueState()).messageCount).toBeGreaterThan(250);
      await setLimit(0);
      await expect.poll(task.values).toEqual(range(300));
    });
  });

  test('a worker is busy until the queue is empty, so that a burst does not end early', async () => {
    await servers.push(...numbered(1_200));
    const mover = await startMover();
    await expect.poll(() => mover.running.isBusy, { interval: 1 }).toBe(false);
    expect(await mover.taskNamed('echo').stats()).toMatchObject({ waiting: 1_200 });
  });

  test('a message whose headers are nested without end fails alone', async () => {
    const deep = range(8_000).reduce((inner) => [inner], []);
    const headers = { task: 'echo', id: 'deep', retries: deep, eta: { toString: 1 } };
    rabbit.channel.sendToQueue(testPrefix(), Buffer.from('[[], {}, {}]'), { headers, contentType: 'application/json' });
    await servers.push(...numbered(1));
    const task = await serveEcho();
    await expectOnce(task, 1);
    expect(await task.deadLetters.get('deep')).toMatchObject({ error: { name: 'DecodeError' } });
  });

  test('a worker that has lost RabbitMQ does not keep a step from the others', async () => {
    const [queue, proxy] = [`${testPrefix()}-next`, await proxyToRabbit(rabbit)];
    await servers.declare(queue);
    const held = gate();
    const app = servers.app({ broker: proxy.url });
    const task = app.task('echo', {}, () => held.opened);
    await startWorker(app);
    await servers.push(message({ body: JSON.stringify([[], {}, { chain: [{ task: 'next', options: { queue } }] }]) }));
    await expect.poll(() => task.stats()).toMatchObject({ running: 1 });
    proxy.refuse();
    held.open();
    await expect.poll(() => task.stats()).toMatchObject({ running: 0 });
    await serveEcho();
    await expect.poll(() => servers.queued(queue)).toBe(1);
  });

  test('a step is sent once if its worker vanishes as it lets the step through', async () => {
    const [queue, proxy] = [`${testPrefix()}-next`, await proxyToRabbit(rabbit)];
    await servers.declare(queue);
    const chained = (id) =>
      message({ id, body: JSON.stringify([[], {}, { chain: [{ task: 'next', options: { queue } }] }]) });
    const held = proxy.holdBack(basic('reject'));
    await serveEcho({}, servers.app({ broker: proxy.url }));
    await servers.push(chained('first'));
    await held;
    proxy.refuse();
    expect(await servers.queued(queue)).toBe(0);

    await serveEcho();
    await expect.poll(() => servers.queued(queue)).toBe(1);
    await servers.push(chained('second'));
    await expect.poll(() => servers.queued(queue)).toBeGreaterThan(1);
    const parents = range(3).map(
      async () => (await rabbit.channel.get(queue, { noAck: true })).properties?.headers.parent_id,
    );
    expect(await Promise.all(parents)).toEqual(['first', 'second', undefined]);
  });
}
