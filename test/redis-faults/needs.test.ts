import { ConnectError } from 'sheaf';
import { describe, expect, test, vi } from 'vitest';
import { ownCluster } from '../support/cluster.js';
import { startWorker, testPrefix } from '../support/harness.js';
import { ownProxy, ownRedis } from '../support/servers.js';
import { aclRule, appAt, expectToWork, failureOf, serveDoubles } from './support.js';

const without = (command) => ownRedis(['--rename-command', command, '']);

async function denying(...rules) {
  const redis = await ownRedis();
  await redis.client.acl('SETUSER', 'default', ...rules);
  return redis;
}

const needsIn = (error) => error.message.match(/(?<=Sheaf needs ).*(?=\.$)/gm);

describe('connecting names what the server lacks, and nothing is stored', () => {
  test.each([
    ['WAIT is unknown', () => without('WAIT'), [/^the WAIT command for the replicas option$/]],
    ['WAIT is denied', () => denying('-wait'), [/WAIT/]],
    ['TIME is unknown', () => without('TIME'), [/^the TIME command inside scripts$/]],
    ['TIME is denied', () => denying('-time'), [/TIME/]],
    ['EVAL is unknown', () => without('EVAL'), [/Lua scripts/]],
    ['EVALSHA is denied', () => denying('-evalsha'), [/EVALSHA/]],
    ['streams are denied', () => denying('-@stream'), [/streams/]],
    ['the keys are denied', () => denying('resetkeys', '~other:*'), [/^the keys test\d+:\*$/]],
    ['only the declared key is allowed', () => denying('resetkeys', '~*:probe'), [/did not declare/]],
    ['the channels are denied', () => denying('resetchannels'), [/^PUBLISH on the channels test\d+:\*$/]],
    ['TIME and WAIT are denied', () => denying('-time', '-wait'), [/TIME/, /WAIT/]],
  ])('%s', async (_, start, needs) => {
    const redis = await start();
    const app = appAt(redis.url, { replicas: 1, sendTimeout: 2 });
    for (const use of [() => app.connect(), () => serveDoubles(app), () => app.sendTask('task')]) {
      const error = await failureOf(use());
      expect(error).toBeInstanceOf(ConnectError);
      expect(needsIn(error)).toEqual(needs.map((need) => expect.stringMatching(need)));
    }
    expect(await redis.client.dbsize()).toBe(0);
  });

  test('also for a user who may not run INFO', async () => {
    const { url } = await denying('-info', '-time');
    await expect(appAt(url).connect()).rejects.toThrow(/TIME/);
  });

  test('on whichever master of a Cluster lacks it', async () => {
    const { broker, masters } = await ownCluster();
    for (const { client } of masters) {
      await client.acl('SETUSER', 'default', '-xlen');
      await expect(appAt(broker).connect()).rejects.toThrow(/Sheaf needs streams/);
      await client.acl('SETUSER', 'default', '+xlen');
    }
    await appAt(broker, { replicas: 1 }).connect();
    for (const { client } of masters) expect(await client.dbsize()).toBe(0);
  });
});

test('WAIT is not needed without replicas', async () => {
  await expectToWork(appAt((await without('WAIT')).url));
});

test('an app that was refused works once the command is allowed', async () => {
  const redis = await denying('-time');
  const app = appAt(redis.url);
  await expect(app.connect()).rejects.toThrow(/TIME/);
  await redis.client.acl('SETUSER', 'default', '+time');
  await vi.waitFor(() => app.connect(), 20_000);
  await expectToWork(app);
});

test.each([
  ['is full', ['--maxmemory', 1]],
  ['refuses writes until it has a replica', ['--min-replicas-to-write', 1]],
])('a Redis that %s is tried like any other, and is not written to', async (_, args) => {
  const redis = await ownRedis(args);
  await appAt(redis.url, { replicas: 1 }).connect();
  expect(await redis.client.info('persistence')).toContain('rdb_changes_since_last_save:0');
  await redis.client.acl('SETUSER', 'default', '-time');
  await expect(appAt(redis.url).connect()).rejects.toThrow(/TIME/);
});

test('a master that has just become a replica is not said to lack WAIT', async () => {
  const [redis, master] = await Promise.all([ownRedis(), ownRedis()]);
  await redis.client.replicaof('127.0.0.1', master.port);
  await expect(appAt(redis.url, { replicas: 1 }).connect()).resolves.toBeUndefined();
});

test("the manual's ACL rule allows all that is tried", async () => {
  const redis = await ownRedis();
  await redis.client.acl('SETUSER', 'sheaf', 'on', '>secret', ...aclRule());
  const app = appAt(`redis://sheaf:secret@127.0.0.1:${redis.port}`, { prefix: 'sheaf', replicas: 1 });
  await expect(app.connect()).resolves.toBeUndefined();
});

test('every try is sent before any is answered', async () => {
  const redis = await ownRedis();
  const proxy = await ownProxy(redis);
  // Redis is frozen just before the first script reaches it.
  const isProbe = ({ name }) => name === 'eval' && redis.child.kill('SIGSTOP');
  const tries = Promise.all([proxy.next(isProbe), proxy.next('wait')]);
  const connecting = appAt(proxy.url, { replicas: 1 }).connect();
  await Promise.race([tries, connecting.then(() => expect.unreachable('nothing was tried'))]);
  redis.child.kill('SIGCONT');
  await expect(connecting).resolves.toBeUndefined();
});

describe("Celery's servers", () => {
  async function startBeside(broker, backend) {
    const celery = { broker: broker.url, backend: backend.url, queues: [testPrefix()] };
    const app = appAt((await ownRedis()).url, { celery, replicas: 1 });
    app.task('task', {}, () => {});
    return startWorker(app);
  }

  test("need nothing that only Sheaf's own does", async () => {
    const lacking = ['-wait', '-evalsha', '-@stream'];
    const worker = await startBeside(await denying(...lacking), await denying(...lacking, '-time'));
    expect(worker.isHealthy).toBe(true);
  });

  test('are refused if the broker denies TIME, which the hand-over reads', async () => {
    await expect(startBeside(await denying('-time'), await ownRedis())).rejects.toThrow(/^Celery's broker: .*TIME/);
  });
});
