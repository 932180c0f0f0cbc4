import { expect, test, vi } from 'vitest';
import { waitForReplicas } from '../../dist/broker/replicas.js';
import { gate, range, startWorker } from '../support/harness.js';
import { ownProxy, ownRedis, ownReplica, QUICK_SYNC } from '../support/servers.js';
import { appAt, failureOf, serveDoubles } from './support.js';

/** A master, and a replica that can be frozen while it stays connected. */
async function ownPair() {
  const master = await ownRedis(QUICK_SYNC);
  const replica = await ownReplica(master);
  const freeze = () => replica.child.kill('SIGSTOP');
  const thaw = () => replica.child.kill('SIGCONT');
  const waitCount = async () =>
    Number(/cmdstat_wait:calls=(\d+)/.exec(await master.client.info('commandstats'))?.[1] ?? 0);
  /** Resolves once some WAIT has run out, and another has too. */
  const untilWaitsFail = async () => expect.poll(waitCount).toBeGreaterThan((await waitCount()) + 2);
  return { master, freeze, thaw, untilWaitsFail };
}

test('a request that no replica has is not reported as stored, and neither is its resend', async () => {
  const { master, freeze, thaw } = await ownPair();
  const task = appAt(master.url, { replicas: 1, sendTimeout: 2.5 }).taskNamed('task');
  await task.delay(1);
  freeze();
  const error = await failureOf(task.delay(2));
  expect(error).toMatchObject({ mayBeStored: true, message: expect.stringMatching(/only 0 of 1 replicas/) });
  await expect(error.resend()).rejects.toThrow(/only 0 of 1 replicas/);
  thaw();
  await error.resend();
  expect((await task.stats()).waiting).toBe(2);
});

test('after a lost reply, the new connection waits for the write that the old one made', async () => {
  const { master, freeze } = await ownPair();
  const proxy = await ownProxy(master);
  const task = appAt(proxy.url, { replicas: 1, sendTimeout: 2.5 }).taskNamed('task');
  freeze();
  const [, error] = await Promise.all([proxy.dropReply('enqueue'), failureOf(task.delay(1))]);
  expect(error.message).toMatch(/only 0 of 1 replicas/);
});

test('a connection that has written nothing still waits for what the master has', async () => {
  const { master, freeze, thaw } = await ownPair();
  freeze();
  await appAt(master.url).sendTask('task');
  await expect(waitForReplicas(master.client, 'spare', 1)).rejects.toThrow(/only 0 of 1 replicas/);
  thaw();
  await vi.waitFor(() => waitForReplicas(master.client, 'spare', 1), 20_000);
  expect(await master.client.exists('spare')).toBe(0);
});

test('a batch starts only once a replica knows that it was taken', async () => {
  const { master, freeze, thaw, untilWaitsFail } = await ownPair();
  const { seen } = await serveDoubles(appAt(master.url, { replicas: 1 }));
  freeze();
  const result = await appAt(master.url).sendTask('task', [1]);
  await untilWaitsFail();
  expect(seen.values()).toEqual([]);
  thaw();
  expect(await result.get()).toBe(2);
  expect(seen.values()).toEqual([1]);
});

test('a checkpoint resolves only once a replica has it, even if its reply was lost', async () => {
  const { master, freeze, thaw, untilWaitsFail } = await ownPair();
  const proxy = await ownProxy(master);
  const app = appAt(proxy.url, { replicas: 1 });
  const [started, frozen] = [gate(), gate()];
  let isCheckpointed = false;
  const task = app.batches('task', { flushEvery: 1 }, async ([request], batch) => {
    started.open();
    await frozen.opened;
    request.resolve();
    await batch.checkpoint();
    isCheckpointed = true;
  });
  await task.delay();
  await startWorker(app);
  await started.opened;
  freeze();
  frozen.open();
  await proxy.dropReply('settle');
  await untilWaitsFail();
  expect(isCheckpointed).toBe(false);
  thaw();
  await expect.poll(() => isCheckpointed).toBe(true);
});

test('many tasks that wait for an absent replica do not hold up reads', async () => {
  const { master, freeze, thaw } = await ownPair();
  const app = appAt(master.url, { replicas: 1 });
  freeze();
  const sending = Promise.all(range(30).map((index) => app.sendTask(`task${index}`)));
  await expect.poll(() => master.client.info('clients')).toContain('blocked_clients:1');
  expect((await app.taskNamed('task0').stats()).waiting).toBe(1);
  thaw();
  await sending;
});

test('a user who may no longer WAIT is told so, and that the request may be stored', async () => {
  const master = await ownRedis();
  const app = appAt(master.url, { replicas: 1, sendTimeout: 1 });
  await app.connect();
  await master.client.acl('SETUSER', 'default', '-wait');
  const error = await failureOf(app.sendTask('task'));
  expect(error).toMatchObject({ mayBeStored: true, message: expect.stringMatching(/WAIT failed: NOPERM/) });
});
