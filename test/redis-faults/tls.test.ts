import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { ConnectError } from 'sheaf';
import { describe, expect, test, vi } from 'vitest';
import { makeCertificate, ownTlsFront } from '../support/certificate.js';
import { ownTlsCluster } from '../support/cluster.js';
import { ownSentinel } from '../support/sentinel.js';
import { ownRedis } from '../support/servers.js';
import { appAt, expectToWork, failureOf, runProgram } from './support.js';

const NAMES = ['a.localhost', 'b.localhost', 'c.localhost'];
const ALL_LOCALHOST = ['localhost', 'localhost', 'localhost'];
const ASKS_FOR_CERTIFICATE = { requestCert: true, rejectUnauthorized: true };

const namesSentTo = (...fronts) => fronts.map(({ names }) => [...names]);

describe('one server, given as options', () => {
  test.each([
    ['is sent its host name', 'localhost', undefined, 'localhost'],
    ['is sent the servername that the options give', 'localhost', 'other.localhost', 'other.localhost'],
    ['is sent no name for an IP address', '127.0.0.1', undefined, false],
  ])('%s', async (_, host, servername, sent) => {
    const front = await ownTlsFront(await ownRedis(), servername ?? host);
    await expectToWork(appAt({ host, port: front.port, tls: { ca: front.cert, servername } }));
    expect(namesSentTo(front)).toEqual([[sent]]);
  });

  test('says that TLS failed when the client key cannot be read, on every call', async () => {
    const { host, port, cert } = await ownTlsFront(await ownRedis(), 'localhost');
    const app = appAt({ host, port, tls: { ca: cert, cert, key: 'not a key' } }, { sendTimeout: 0.5 });
    await expect(app.connect()).rejects.toThrow(/^TLS to Redis at localhost:\d+ failed/);
    await expect(app.connect()).rejects.toThrow(/^TLS to Redis at localhost:\d+ failed/);
  });
});

describe('Sentinel', () => {
  async function ownTlsSentinel(sentinelOptions = {}) {
    const { master, sentinel, broker } = await ownSentinel(1);
    const byName = await ownTlsFront(sentinel, 'localhost', sentinelOptions);
    const byAddress = await ownTlsFront(sentinel, '127.0.0.1', sentinelOptions);
    const masterFront = await ownTlsFront(master, 'localhost');
    return {
      fronts: [byName, byAddress, masterFront],
      broker: {
        ...broker,
        sentinels: [byName, byAddress].map(({ host, port }) => ({ host, port })),
        sentinelTLS: { ca: [byName.cert, byAddress.cert] },
        tls: { ca: masterFront.cert },
        natMap: { [`127.0.0.1:${master.port}`]: { host: 'localhost', port: masterFront.port } },
      },
    };
  }

  test('each Sentinel, and the master, is sent its own name', async () => {
    const { broker, fronts } = await ownTlsSentinel();
    await expectToWork(appAt(broker));
    await expect.poll(() => namesSentTo(...fronts)).toEqual([['localhost'], [false], ['localhost']]);
  });

  test.each([
    ['Sentinels that are not trusted', {}, { sentinelTLS: {} }, /^TLS to the Sentinel at \S+ failed: self.signed/],
    ['Sentinels that want a certificate', ASKS_FOR_CERTIFICATE, {}, /^TLS to the Sentinel at .*certificate required/],
    ['a master that is not trusted', {}, { tls: {} }, /^TLS to Redis at the Sentinel master "main" failed: self/],
  ])('with %s, it is TLS that is said to fail', async (_, sentinelOptions, changes, message) => {
    const { broker } = await ownTlsSentinel(sentinelOptions);
    const app = appAt({ ...broker, ...changes }, { sendTimeout: 3_600 });
    await expect(app.connect()).rejects.toThrow(message);
    await expect(app.sendTask('task')).rejects.toThrow(message);
  });
});

describe('a Cluster', () => {
  /** Serves a task on each master, in a process where every host name leads to this machine, in its threads too. */
  async function expectEveryNodeToWork({ masters: [{ dir }], ca, homeOf }, broker) {
    const [caFile, resolverFile] = [join(dir, 'ca.pem'), join(dir, 'resolver.cjs')];
    writeFileSync(caFile, ca.join(''));
    const resolver = `
      const dns = require('node:dns');
      const { lookup } = dns;
      dns.lookup = (_host, ...rest) => lookup('127.0.0.1', ...rest);`;
    writeFileSync(resolverFile, resolver);
    const tasks = ['a', 'b', 'c'];
    expect(new Set(await Promise.all(tasks.map(homeOf))).size).toBe(3);
    const program = `
      const app = new App({ broker: ${JSON.stringify(broker)} });
      const tasks = ${JSON.stringify(tasks)}.map((name) => app.task(name, {}, () => name));
      await app.worker().start();
      for (const task of tasks) console.log(await (await task.delay()).get());
      await app.close();`;
    const run = await runProgram(program, { NODE_EXTRA_CA_CERTS: caFile, NODE_OPTIONS: `--require "${resolverFile}"` });
    expect(run).toEqual({ exitCode: 0, output: 'a\nb\nc' });
  }

  test.each([
    ['URLs', ({ urls }) => ({ cluster: urls })],
    ['one URL', ({ urls }) => ({ cluster: [urls[0]] })],
    ['options', ({ fronts: [{ host, port }] }) => ({ cluster: [{ host, port }], redisOptions: { tls: {} } })],
  ])('given as %s, with a certificate for each node, sends each its own name', async (_, brokerOf) => {
    const cluster = await ownTlsCluster(NAMES);
    await expectEveryNodeToWork(cluster, brokerOf(cluster));
    expect(namesSentTo(...cluster.fronts)).toEqual(NAMES.map((name) => [name]));
  });

  test.each([
    ['the listed name', ALL_LOCALHOST, 1],
    ['one listed name each', NAMES, 3],
    ['their address', ['localhost', '127.0.0.1', '127.0.0.1'], 1],
  ])('that announces addresses may have certificates for %s', async (_, hosts, listed) => {
    const cluster = await ownTlsCluster(hosts, 'ip');
    await expectEveryNodeToWork(cluster, { cluster: cluster.urls.slice(0, listed) });
    expect(namesSentTo(cluster.fronts[2])[0]).toContain(hosts[0]);
  });

  test('that announces addresses is refused a certificate for a name that is not listed', async () => {
    const { urls, ca, fronts } = await ownTlsCluster(['localhost', 'localhost', 'other.localhost'], 'ip');
    const app = appAt({ cluster: [urls[0]], redisOptions: { tls: { ca } } });
    await expect(app.connect()).rejects.toThrow(`TLS to the Cluster node at 127.0.0.1:${fronts[2].port} failed`);
  });

  test('that is not trusted is said to fail by TLS, without waiting for sendTimeout', async () => {
    const { urls } = await ownTlsCluster(ALL_LOCALHOST);
    const app = appAt({ cluster: urls }, { sendTimeout: 3_600 });
    for (const use of [() => app.connect(), () => app.sendTask('task'), () => app.connect()]) {
      const error = await failureOf(use());
      expect(error).toBeInstanceOf(ConnectError);
      expect(error.message).toMatch(/^TLS to .* failed: self.signed certificate/);
    }
  });

  test('that wants a client certificate is said to fail by TLS', async () => {
    const { host, port, cert } = await ownTlsFront(await ownRedis(), 'localhost', ASKS_FOR_CERTIFICATE);
    const app = appAt({ cluster: [{ host, port }], redisOptions: { tls: { ca: cert } } });
    await expect(app.connect()).rejects.toThrow(/^TLS to .*certificate required/);
  });

  test('with one bad certificate is refused, naming the node, until that is put right', async () => {
    const { urls, ca, fronts, masters } = await ownTlsCluster(ALL_LOCALHOST);
    fronts[2].switchTo(makeCertificate(masters[2].dir, 'localhost'));
    const app = appAt({ cluster: [urls[0]], redisOptions: { tls: { ca } } });
    const message = `TLS to the Cluster node at localhost:${fronts[2].port} failed`;
    for (let tries = 0; tries < 3; tries++) await expect(app.connect()).rejects.toThrow(message);
    fronts[2].switchTo(fronts[2]);
    await vi.waitFor(() => app.connect(), 20_000);
    await expectToWork(app);
  });

  test("whose node's certificate goes bad says so for that node's tasks, and serves the others", async () => {
    const { urls, ca, fronts, masters, homeOf } = await ownTlsCluster(ALL_LOCALHOST);
    const app = appAt({ cluster: urls, redisOptions: { tls: { ca } } }, { sendTimeout: 2 });
    await app.connect();
    const front = fronts[masters.indexOf(await homeOf('a'))];
    front.switchTo(makeCertificate(masters[0].dir, 'localhost'));
    await expect(app.sendTask('a')).rejects.toThrow(`TLS to the Cluster node at localhost:${front.port} failed`);
    await app.sendTask('b');
    front.switchTo(front);
    await app.sendTask('a');
  });
});
