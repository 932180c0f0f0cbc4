import { join } from 'node:path';
import { ConnectError, OptionError } from 'sheaf';
import { describe, expect, test } from 'vitest';
import { ownTlsRedis } from '../support/certificate.js';
import { sendAll, startWorker } from '../support/harness.js';
import { ownRedis, ownReplica, QUICK_SYNC } from '../support/servers.js';
import { aclRule, appAt, expectToWork, failureOf, runProgram, serveDoubles } from './support.js';

describe('TLS', () => {
  test('a worker connects with its own authority and a client certificate', async () => {
    const { options } = await ownTlsRedis(() => ['--tls-auth-clients', 'yes']);
    await expectToWork(appAt(options));
  });

  test('a worker connects to a Cluster', async () => {
    const cluster = ['--cluster-enabled', 'yes', '--tls-cluster', 'yes', '--cluster-announce-ip', '127.0.0.1'];
    const { port, options, client } = await ownTlsRedis(({ sparePort }) => [...cluster, '--cluster-port', sparePort]);
    await client.cluster('ADDSLOTSRANGE', 0, 16_383);
    await expect.poll(() => client.cluster('INFO')).toContain('cluster_state:ok');
    await expectToWork(appAt({ cluster: [`rediss://127.0.0.1:${port}`], redisOptions: { tls: options.tls } }));
  });

  test('a URL asks for TLS, in upper case too', async () => {
    const { port, certificate } = await ownTlsRedis();
    const program = `
      const app = new App({ broker: 'REDISS://127.0.0.1:${port}' });
      const double = app.task('double', {}, (value) => value * 2);
      await app.worker().start();
      console.log(String(await (await double.delay(21)).get()));
      await app.close();`;
    const run = await runProgram(program, { NODE_EXTRA_CA_CERTS: certificate.certFile });
    expect(run).toEqual({ exitCode: 0, output: '42' });
  });

  test('a certificate that is not trusted is refused, without waiting for sendTimeout', async () => {
    const { port } = await ownTlsRedis();
    const error = await failureOf(appAt(`rediss://127.0.0.1:${port}`, { sendTimeout: 3_600 }).sendTask('task'));
    expect(error).toBeInstanceOf(ConnectError);
    expect(error.message).toMatch(/^TLS to Redis at .* failed: self.signed certificate/);
  });

  test('a function in the options serves a caller, and a worker refuses it by name', async () => {
    const { port, certificate } = await ownTlsRedis();
    const app = appAt({ host: '127.0.0.1', port, tls: { ca: certificate.cert, checkServerIdentity: () => undefined } });
    await app.sendTask('task', [1]);
    const error = await failureOf(serveDoubles(app));
    expect(error).toBeInstanceOf(OptionError);
    expect(error.message).toMatch(/cannot be sent "checkServerIdentity"/);
  });
});

test("ioredis's own retry functions are ignored, so they neither stop a worker nor its reconnecting", async () => {
  const redis = await ownRedis();
  const app = appAt({ host: '127.0.0.1', port: redis.port, retryStrategy: () => null, reconnectOnError: () => 2 });
  const { task } = await serveDoubles(app);
  await redis.client.call('CLIENT', 'KILL', 'USER', 'default', 'SKIPME', 'yes');
  expect(await (await task.delay(1)).get()).toBe(2);
});

test('a worker connects through a Unix socket', async () => {
  const redis = await ownRedis(({ dir }) => ['--unixsocket', join(dir, 'redis.sock')]);
  await expectToWork(appAt(`unix://${join(redis.dir, 'redis.sock')}?db=2`));
  expect(await redis.client.info('keyspace')).toContain('db2');
});

test('a caller opens one connection, get() a second, and a worker a third, for any number of tasks', async () => {
  const redis = await ownRedis();
  const app = appAt({ host: '127.0.0.1', port: redis.port, connectionName: 'counted' });
  const count = async () => (await redis.client.client('LIST')).match(/name=counted/g).length;
  const tasks = ['a', 'b', 'c'].map((name) => app.task(name, {}, () => {}));
  const results = await Promise.all(tasks.map((task) => task.delay()));
  expect(await count()).toBe(1);
  const ends = Promise.all(results.map((result) => result.get()));
  await expect.poll(count).toBe(2);
  await startWorker(app);
  await ends;
  expect(await count()).toBe(3);
});

describe('an ACL user', () => {
  const rule = aclRule();

  async function appAs(redis, permissions, options = {}) {
    await redis.client.acl('SETUSER', 'sheaf', 'on', '>secret', ...permissions);
    return appAt(`redis://sheaf:secret@127.0.0.1:${redis.port}/1`, { prefix: 'sheaf', ...options });
  }

  test("with the manual's rule can call, serve and operate tasks, and is denied nothing", async () => {
    const redis = await ownRedis(QUICK_SYNC);
    await ownReplica(redis);
    const app = await appAs(redis, rule, { replicas: 1 });
    const options = { groupBy: ({ args }) => String(args[0] % 2), exclusive: true, rateLimit: { requests: '1000/s' } };
    const task = app.batches(
      'keyed',
      { ...options, flushInterval: 0.01, maxRetries: 1, retryDelay: 0.01 },
      (requests) => {
        for (const request of requests) if (request.args[0] === 3) request.retry();
      },
    );
    const later = await task.applyAsync([4], { countdown: 3_600, id: 'later' });
    const group = await sendAll(task, [1, 2, 3]);
    const worker = await startWorker(app);
    await group.settled();
    await Promise.all([task.pause(), task.flush(), task.status(), task.history(), app.taskNames()]);
    expect((await task.deadLetters.list()).items).toHaveLength(1);
    await task.deadLetters.retry('all');
    await later.revoke();
    await later.forget();
    expect(await task.purge()).toBe(1);
    await worker.stop();
    await expectToWork(app);

    // ioredis offers its name and version with CLIENT, and needs no answer.
    const denied = JSON.stringify(await redis.client.acl('LOG')).match(/(?<="object"[,:]")[^"]+/g) ?? [];
    expect(denied.filter((command) => !command.startsWith('client'))).toEqual([]);
  });

  test("with the manual's rule may run every command that a script names", async () => {
    const redis = await ownRedis();
    await appAs(redis, rule);
    const sources = import.meta.glob('../../src/**/*.lua', { query: '?raw', import: 'default', eager: true });
    const named = new Set(
      Object.values(sources)
        .join('')
        .match(/(?<=(?:call|bulk\.write|bulk\.read)\(')[A-Z]+(?=')/g),
    );
    const groups = rule.filter((word) => word.startsWith('+@')).map((word) => redis.client.acl('CAT', word.slice(2)));
    const allowed = [...rule.map((word) => word.slice(1)), ...(await Promise.all(groups)).flat()];
    expect(named).toContain('XADD');
    const isAllowed = (name) => allowed.some((command) => command.split('|')[0] === name.toLowerCase());
    expect([...named].filter((name) => !isAllowed(name))).toEqual([]);
  });

  test('without the keys is told what was refused', async () => {
    const app = await appAs(await ownRedis(), ['~other:*', '&*', '+@all']);
    await expect(app.sendTask('task')).rejects.toThrow(/refused a command: NOPERM.*key/);
  });

  test('without the channels cannot start a worker, and is told why', async () => {
    const app = await appAs(await ownRedis(), ['~*', 'resetchannels', '+@all']);
    await expect(serveDoubles(app)).rejects.toThrow(/refused a command: NOPERM.*channel/);
  });

  test('without INFO works, with a warning that the server is unchecked', async () => {
    const app = await appAs(await ownRedis(), ['~*', '&*', '+@all', '-info']);
    await app.sendTask('task');
    expect(app.logged).toEqual([expect.stringMatching(/may not run INFO/)]);
  });
});
