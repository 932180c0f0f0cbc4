import { setTimeout as sleep } from 'node:timers/promises';
import { Redis } from 'ioredis';
import { expect, onTestFinished } from 'vitest';
import { startRedis } from '../../scripts/redis-server.js';
import { auditAll } from './audit.js';
import { startProxy } from './proxy.js';

// What is started here ends after the apps that the test makes later, since hooks run in reverse.

/** Starts a Redis for the running test alone, and audits it afterwards if it is up. `client` is a plain connection. */
export async function ownRedis(args = [], clientOptions = {}) {
  const server = await startRedis(args);
  const options = { host: '127.0.0.1', port: server.port, retryStrategy: () => 20, maxRetriesPerRequest: null };
  const client = new Redis({ ...options, ...clientOptions }).on('error', () => {});
  onTestFinished(async () => {
    // A test may leave it dead, frozen or locked.
    const role = await Promise.race([client.eval("return redis.call('INFO')", 0).catch(() => ''), sleep(500, '')]);
    const faults = role.includes('role:master') ? await auditAll(client).catch((error) => [error]) : [];
    client.disconnect();
    await server.stop();
    expect(faults).toEqual([]);
  });
  return Object.assign(server, { client });
}

/** Starts a proxy to a server for the running test alone. */
export async function ownProxy({ port }) {
  const proxy = await startProxy(port);
  onTestFinished(() => proxy.stop());
  return proxy;
}

/** Makes a master send its data to a new replica at once. */
export const QUICK_SYNC = ['--repl-diskless-sync-delay', 0];

/** Starts a replica, and waits until it follows its master. */
export async function ownReplica(master, port = master.port) {
  const replica = await ownRedis([...QUICK_SYNC, '--replicaof', '127.0.0.1', port]);
  await untilReplicated(master, 1);
  await expect.poll(() => replica.client.info('replication')).toContain('master_link_status:up');
  return replica;
}

/** Waits until `count` replicas confirm a master's writes. */
export async function untilReplicated(master, count) {
  const confirmed = async () => (await master.client.info('replication')).match(/state=online/g)?.length ?? 0;
  await expect.poll(confirmed).toBeGreaterThanOrEqual(count);
}
