import { expect } from 'vitest';
import { ownTlsFront } from './certificate.js';
import { range } from './harness.js';
import { ownRedis, QUICK_SYNC, untilReplicated } from './servers.js';

const SLOTS = 16_384;
const MASTERS = 3;
const SETTINGS = [
  '--cluster-enabled',
  'yes',
  '--cluster-node-timeout',
  2_000,
  '--cluster-allow-replica-migration',
  'no',
];

/** Starts a Cluster of three masters for the running test. `broker` is the option that leads to it. */
export async function ownCluster({ replicasEach = 0 } = {}) {
  const nodes = await Promise.all(range(MASTERS * (1 + replicasEach)).map(startNode));
  const masters = nodes.slice(0, MASTERS);
  const share = Math.ceil(SLOTS / MASTERS);
  for (const [index, { client }] of masters.entries()) {
    await client.cluster('SET-CONFIG-EPOCH', index + 1);
    await client.cluster('ADDSLOTSRANGE', index * share, Math.min((index + 1) * share, SLOTS) - 1);
  }
  for (const [index, { client }] of nodes.entries()) {
    for (const other of nodes.slice(0, index)) await client.cluster('MEET', '127.0.0.1', other.port, other.busPort);
  }
  const untilAllSee = (...text) =>
    Promise.all(
      nodes.flatMap(({ client }) => text.map((part) => expect.poll(() => client.cluster('NODES')).toContain(part))),
    );
  await untilAllSee(...nodes.map(({ id }) => id));

  for (const [index, replica] of nodes.slice(MASTERS).entries()) {
    const master = masters[index % MASTERS];
    await replica.client.cluster('REPLICATE', master.id);
    master.replicas.push(replica);
  }
  await Promise.all(masters.map((master) => untilReplicated(master, replicasEach)));
  const roles = async ({ client }) => (await client.cluster('NODES')).match(/slave/g)?.length ?? 0;
  for (const node of nodes) {
    await expect.poll(() => roles(node)).toBe(MASTERS * replicasEach);
    await expect.poll(() => node.client.cluster('INFO')).toContain('cluster_state:ok');
  }

  const slotOf = (taskName) => masters[0].client.cluster('KEYSLOT', taskName);
  return {
    nodes,
    masters,
    broker: { cluster: masters.map(({ url }) => url) },
    slotOf,
    /** The master that was given a task's slot at the start. */
    homeOf: async (taskName) => masters[Math.floor((await slotOf(taskName)) / share)],
  };
}

/**
 * Starts a Cluster whose masters are reached over TLS, each with a certificate for one of `hosts`.
 * @param announce What the Cluster calls its nodes: 'hostname' or 'ip'.
 */
export async function ownTlsCluster(hosts, announce = 'hostname') {
  const cluster = await ownCluster();
  const fronts = await Promise.all(cluster.masters.map((master, index) => ownTlsFront(master, hosts[index])));
  for (const [index, { client }] of cluster.masters.entries()) {
    await client.config('SET', 'cluster-announce-port', fronts[index].port);
    await client.config('SET', 'cluster-announce-hostname', hosts[index], 'cluster-preferred-endpoint-type', announce);
  }
  const endpoints = fronts.map(({ host, port }) => `${announce === 'ip' ? '127.0.0.1' : host}:${port}`);
  for (const { client } of cluster.masters) {
    const announced = async () => (await client.cluster('SLOTS')).map(([, , [host, port]]) => `${host}:${port}`);
    await expect.poll(announced).toEqual(endpoints);
  }
  const urls = fronts.map(({ host, port }) => `rediss://${host}:${port}`);
  return { ...cluster, fronts, urls, ca: fronts.map(({ cert }) => cert) };
}

/** Moves a slot as a resharding does, but one key at a time. It awaits `betweenKeys` after each. */
export async function moveSlot(slot, from, to, betweenKeys) {
  await to.client.cluster('SETSLOT', slot, 'IMPORTING', from.id);
  await from.client.cluster('SETSLOT', slot, 'MIGRATING', to.id);
  for (;;) {
    const [key] = await from.client.cluster('GETKEYSINSLOT', slot, 1);
    if (!key) break;
    await from.client.migrate('127.0.0.1', to.port, key, 0, 5_000);
    await betweenKeys();
  }
  for (const { client } of [to, from]) await client.cluster('SETSLOT', slot, 'NODE', to.id);
}

// By default the bus takes the port 10,000 above, which may be in use or past the last.
async function startNode() {
  const node = await ownRedis(({ sparePort }) => [...SETTINGS, ...QUICK_SYNC, '--cluster-port', sparePort]);
  return Object.assign(node, { busPort: node.sparePort, id: await node.client.cluster('MYID'), replicas: [] });
}
