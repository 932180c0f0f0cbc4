import { describe, expect, test } from 'vitest';
import { ownCluster } from '../support/cluster.js';
import { gate, keysOf, range, startWorker, testPrefix } from '../support/harness.js';
import { defineEcho, message, numbered, OUTBOX_TURN_MS, proxyTo, useServers, withQuickSweeps } from './support.js';

const servers = useServers();
const { sheaf, celery, leftovers, serveEcho, startMover } = servers;

const untilRetired = () => expect.poll(() => celery.client.keys(`${testPrefix()}:*`)).toEqual([]);
const marks = async () => (await keysOf(sheaf, 'echo')).filter((key) => key.startsWith('celery-chunk:'));

/** Waits until the last chunk is retired, and then skips its deadline, so that every trace of it goes. */
async function untilNothingIsLeft() {
  await untilRetired();
  await servers.skipAhead(5_000);
  await expect.poll(leftovers).toEqual([]);
}

/** Ends the turn of a worker that has vanished, so that the next need not wait for it. */
const endTurn = () => celery.client.hset(`${testPrefix()}:celery:${testPrefix()}:state`, 'turnEnd', 0);

/** Shows that nothing more is on its way, by sending one message after the rest. */
async function expectOnce(task, count) {
  await servers.push(...numbered(1, count));
  await expect.poll(task.values).toContain(count);
  expect(task.values()).toEqual(range(count + 1));
}

describe('the hand-over', () => {
  test.each(['celery-next-turn', 'celery-deliver', 'celery-retire'])(
    'a lost reply to %s doubles nothing',
    async (script) => {
      const [toSheaf, toCelery] = [await proxyTo(sheaf), await proxyTo(celery)];
      const dropped = Promise.race([toSheaf.dropReply(script), toCelery.dropReply(script)]);
      await servers.push(...numbered(5));
      await startMover({ broker: toCelery.url }, { broker: toSheaf.url });
      await dropped;
      await expectOnce(await serveEcho(), 5);
    },
  );

  test('a chunk that was delivered by a worker that then vanished is remembered without limit', async () => {
    const proxy = await proxyTo(sheaf);
    await startMover({}, { broker: proxy.url }, { lease: 1 });
    const dropped = proxy.dropReply('celery-deliver', 'refuse');
    await servers.push(...numbered(5));
    await dropped;
    const [mark] = await marks();
    expect(await sheaf.client.ttl(`${testPrefix()}:{echo}:${mark}`)).toBe(-1);

    await endTurn();
    await expectOnce(await withQuickSweeps(serveEcho), 5);
    await untilNothingIsLeft();
    proxy.restore();
  });

  test.each([
    ['before its deadline', 600, untilRetired],
    ['after every trace is gone', 1, untilNothingIsLeft],
  ])("a frozen worker's delivery adds nothing %s", async (_when, lease, wait) => {
    const proxy = await proxyTo(sheaf);
    await startMover({}, { broker: proxy.url, sendTimeout: 0.5 }, { lease });
    const holding = proxy.holdBack('celery-deliver');
    await servers.push(...numbered(5));
    const held = await holding;
    proxy.refuse();
    await endTurn();
    const task = await withQuickSweeps(serveEcho);
    await expect.poll(task.values).toEqual(range(5));
    await wait();
    await held.deliver();
    proxy.restore();
    await expectOnce(task, 5);
  });

  test('a chunk that was taken ahead is found by the next worker', async () => {
    const proxy = await proxyTo(celery);
    const dropped = proxy.dropReply('celery-stage', 'refuse');
    await servers.push(...numbered(1_100));
    await startMover({ broker: proxy.url }, { sendTimeout: 0.5 });
    await dropped;
    await endTurn();
    const task = await serveEcho();
    await expect.poll(() => task.seen.length).toBeGreaterThanOrEqual(1_100);
    await expectOnce(task, 1_100);
    proxy.restore();
  });

  test('a late copy of the call that took a chunk loses nothing', async () => {
    const proxy = await proxyTo(celery);
    const holding = proxy.holdBack('celery-next-turn');
    await servers.push(...numbered(5));
    const mover = await startMover({ broker: proxy.url }, {}, { lease: 1 });
    const held = await holding;
    proxy.cut();
    await expect.poll(() => mover.taskNamed('echo').stats()).toMatchObject({ waiting: 5 });
    await mover.close();
    // The mark of the first chunk would otherwise expire while the next worker waits for its turn.
    for (const mark of await marks()) await sheaf.client.persist(`${testPrefix()}:{echo}:${mark}`);
    await servers.push(...numbered(3, 5));
    await held.deliver();
    await endTurn();
    await expectOnce(await serveEcho(), 8);
  });

  test("Sheaf's own Redis may be a Cluster", async () => {
    const app = servers.app({}, { broker: (await ownCluster()).broker });
    const names = ['a', 'b', 'c'];
    for (const name of names) defineEcho(app, {}, name);
    await startWorker(app);
    await servers.push(...names.map((name) => message({ task: name, id: name, args: [name] })));
    for (const name of names) await expect.poll(() => servers.result(name)).toMatchObject({ result: [name] });
  });

  test("the intake goes on after Celery's broker was away", async () => {
    const proxy = await proxyTo(celery);
    const task = await serveEcho({}, servers.app({ broker: proxy.url }));
    proxy.refuse();
    await servers.push(...numbered(5));
    proxy.restore();
    await expectOnce(task, 5);
  });
});

describe('the relay', () => {
  test('a result outlasts both its worker and an outage of the backend', async () => {
    const proxy = await proxyTo(celery);
    proxy.refuse();
    const first = await serveEcho({}, servers.app({ backend: `${proxy.url}/1` }, { sendTimeout: 0.5 }));
    await servers.push(message({ id: 'patient', args: [1] }));
    await expect.poll(() => first.result('patient').state()).toBe('SUCCESS');
    await first.app.close();
    expect(first.app.logged.join()).toMatch(/Celery's backend: no Redis answers/);
    expect(await servers.result('patient')).toBe(null);

    await servers.skipAhead(OUTBOX_TURN_MS);
    await serveEcho({}, servers.app({ backend: `${proxy.url}/1` }));
    proxy.restore();
    await expect.poll(() => servers.result('patient')).toMatchObject({ status: 'SUCCESS', result: [1] });
  });

  test("a frozen worker's RETRY does not replace a later SUCCESS", async () => {
    const proxy = await proxyTo(celery);
    const holding = proxy.holdBack('celery-store');
    const retry = gate();
    const app = servers.app({ backend: `${proxy.url}/1` });
    app.batches('echo', { flushEvery: 1 }, async ([request]) => {
      if (request.retries === 0) return request.retry({ countdown: 0 });
      await retry.opened;
      request.resolve('done');
    });
    await startWorker(app);
    await servers.push(message({ id: 'retried' }));
    const held = await holding;
    proxy.refuse();
    expect(held.args.at(-1)).toContain('"RETRY"');

    await servers.skipAhead(OUTBOX_TURN_MS);
    await startMover();
    retry.open();
    await expect.poll(() => servers.result('retried')).toMatchObject({ status: 'SUCCESS' });
    await held.deliver();
    expect(await servers.result('retried')).toMatchObject({ status: 'SUCCESS', result: 'done' });
    proxy.restore();
  });

  test('a worker that stops passes on its last outcomes', async () => {
    const [started, finish] = [gate(), gate()];
    const app = servers.app();
    app.task('echo', {}, () => {
      started.open();
      return finish.opened;
    });
    const worker = await startWorker(app, { shutdownTimeout: 20 });
    await servers.push(message({ id: 'final' }));
    await started.opened;
    const stopped = worker.stop();
    finish.open('bye');
    await stopped;
    expect(await servers.result('final')).toMatchObject({ status: 'SUCCESS', result: 'bye' });
  });
});
