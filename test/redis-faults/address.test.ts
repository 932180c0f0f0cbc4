import { Redis } from 'ioredis';
import { App, ConnectError, OptionError } from 'sheaf';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { ownRedis } from '../support/servers.js';
import { appAt, expectToWork, failureOf, serveDoubles, spelledOut } from './support.js';

const SECRET = 'hunter2';

function refusalOf(broker) {
  try {
    new App({ broker });
  } catch (error) {
    return error;
  }
  return expect.unreachable('it should have been refused');
}

describe('a doubtful broker is refused, and its password is not quoted', () => {
  test.each([
    ['', /is empty/],
    ['  ', /is empty/],
    [`redis://:${SECRET}#x@example.com`, /percent-encoded/],
    [`redis://:${SECRET}/x@example.com`, /percent-encoded/],
    [`redis://user:123/${SECRET}@example.com`, /percent-encoded/],
    [`redis://user:123?${SECRET}@example.com`, /percent-encoded/],
    [`redis://user:123#${SECRET}@example.com`, /percent-encoded/],
    [`redis://:${SECRET}%@example.com`, /stray %/],
    [`redis://:${SECRET}@example.com:99999`, /malformed/],
    [`redis://:${SECRET}@example.com/one`, /database number/],
    [`redis://example.com?password=${SECRET}`, /only the parameters db, family, ca and servername/],
    ['redis://example.com?enableOfflineQueue=true', /only the parameters db, family, ca and servername/],
    [`redis://:${SECRET}@example.com?ca=ca.pem`, /must start with rediss:/],
    [`rediss://example.com?ca=${SECRET}`, /ca file that cannot be read \(ENOENT\)/],
    [`rediss://:${SECRET}@example.com?ca=package.json`, /holds no certificate/],
    ['rediss://example.com?servername=', /empty servername/],
    ['redis://example.com?family=5', /family of 0, 4 or 6/],
    [`http://:${SECRET}@example.com`, /must start with redis:/],
    ['example.com:6379', /must start with redis:/],
    ['redis://', /has no host/],
    ['unix://run/redis.sock', /needs a full path/],
    [{ url: `redis://:${SECRET}@example.com` }, /no "url" option/],
    [{ host: `redis://:${SECRET}@example.com` }, /cannot hold a URL/],
    [{ password: SECRET, keyPrefix: 'a:' }, /app's prefix option/],
    [{ password: SECRET, sentinels: [{ host: 'example.com' }] }, /master's name/],
    [{ cluster: [] }, /a node or more/],
    [{ cluster: [null] }, /each node must be/],
    [{ cluster: [`redis://:${SECRET}@example.com/3`] }, /only database 0/],
    [{ cluster: [{ host: `:${SECRET}@example.com`, port: 1 }] }, /cannot hold a URL/],
    [null, /must be a URL/],
  ])('%j', (broker, message) => {
    const error = refusalOf(broker);
    expect(error).toBeInstanceOf(OptionError);
    expect(error.message).toMatch(message);
    expect(spelledOut(error)).not.toContain(SECRET);
  });

  test('a URL in place of the options', () => {
    expect(() => new App(`redis://:${SECRET}@example.com`)).toThrow(/^App: options must be an object, not text\.$/);
  });

  test('a client of ioredis', () => {
    expect(refusalOf(new Redis({ lazyConnect: true })).message).toMatch(/opens its own connections/);
  });

  test('an empty SHEAF_BROKER_URL', () => {
    vi.stubEnv('SHEAF_BROKER_URL', '');
    onTestFinished(() => vi.unstubAllEnvs());
    expect(refusalOf(undefined).message).toMatch(/^SHEAF_BROKER_URL: the URL is empty/);
  });
});

test.each([
  [`redis://user:${SECRET}@example.com`, 'example.com:6379'],
  ['valkeys://example.com:7000/2', 'example.com:7000 (database 2)'],
  ['redis://example.com?db=3&family=6', 'example.com:6379 (database 3)'],
  ['redis://[::1]:7000', '[::1]:7000'],
  ['unix:///run/redis.sock?db=1', '/run/redis.sock (database 1)'],
  [new URL(`redis://:${SECRET}@example.com:7000`), 'example.com:7000'],
  [{ cluster: [`redis://:${SECRET}@example.com:7000`] }, 'the Cluster of example.com:7000'],
])('%j is known as %s', (broker, label) => {
  expect(new App({ broker }).brokerLabel).toBe(label);
});

test('valkey:// leads to a host, and an encoded password arrives as it is', async () => {
  const password = 'a#b/c?d%e@f';
  const redis = await ownRedis(['--requirepass', password], { password });
  await expectToWork(appAt(`valkey://:${encodeURIComponent(password)}@127.0.0.1:${redis.port}`));
});

test('all keys are in the database that the URL names', async () => {
  const redis = await ownRedis();
  await expectToWork(appAt(`${redis.url}/3`));
  expect((await redis.client.info('keyspace')).match(/db\d+/g)).toEqual(['db3']);
});

test('a database out of range is an error, and nothing is written to database 0', async () => {
  const redis = await ownRedis();
  const app = appAt(`${redis.url}/99`);
  await expect(app.sendTask('task', [1])).rejects.toThrow(/database 99.*out of range/);
  await expect(serveDoubles(app)).rejects.toThrow(/database 99.*out of range/);
  expect(await redis.client.dbsize()).toBe(0);
});

test.each([
  ['wrong', `:${SECRET}@`],
  ['missing', ''],
])('a %s password is named as the cause, without waiting for sendTimeout', async (_, credentials) => {
  const redis = await ownRedis(['--requirepass', 'right'], { password: 'right' });
  const app = appAt(`redis://${credentials}127.0.0.1:${redis.port}`, { sendTimeout: 3_600 });
  const task = app.task('task', {}, () => {});
  const uses = [() => app.connect(), () => task.delay(), () => task.result('id').get(), () => app.worker().start()];
  for (const use of uses) {
    const error = await failureOf(use());
    expect(error).toBeInstanceOf(ConnectError);
    expect(error.message).toMatch(/needs another user name or password/);
    expect(spelledOut([error, app, task, task.deadLetters])).not.toContain(SECRET);
  }
});

test('a server that quotes the password in a refusal is not repeated', async () => {
  const redis = await ownRedis(['--rename-command', 'HELLO', '', '--rename-command', 'AUTH', '']);
  const error = await failureOf(appAt(`redis://:${SECRET}@127.0.0.1:${redis.port}`).connect());
  expect(error.message).toMatch(/unknown command/);
  expect(spelledOut(error)).not.toContain(SECRET);
});

test('a worker whose password stops working logs why, and goes on once it works again', async () => {
  const redis = await ownRedis(['--requirepass', SECRET], { password: SECRET });
  const app = appAt(`redis://:${SECRET}@127.0.0.1:${redis.port}`);
  const { task, worker } = await serveDoubles(app, { lease: 2 });
  const errors = [];
  worker.on('error', (error) => errors.push(error));
  await redis.client.config('SET', 'requirepass', 'another');
  await redis.client.call('CLIENT', 'KILL', 'USER', 'default', 'SKIPME', 'yes');
  await expect.poll(() => String(errors)).toMatch(/needs another user name or password/);

  await redis.client.config('SET', 'requirepass', SECRET);
  await expect.poll(() => app.connect().then(() => worker.isHealthy)).toBe(true);
  expect(await (await task.delay(1)).get()).toBe(2);
  expect(spelledOut([errors, app.logged])).not.toContain(SECRET);
});
