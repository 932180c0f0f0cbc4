import { once } from 'node:events';
import { createServer } from 'node:http';
import { OptionError } from 'sheaf';
import { dashboardHandler, serveDashboard } from 'sheaf/dashboard';
import { describe, expect, onTestFinished, test } from 'vitest';
import { makeApp, useRedis } from '../support/harness.js';
import { http, post, startDashboard, withDeadLetters } from './support.js';

const redis = useRedis();

const pathsOf = (names, query) => names.split(' ').map((name) => `api/${name}?task=task&${query}`);
const ACTIONS = [
  ...pathsOf('flush pause resume replay remove', 'all=true'),
  ...pathsOf('flush-key purge-key', 'key=%22key%22'),
  ...pathsOf('pause-campaign resume-campaign cancel-campaign replay remove', 'campaign=spring'),
];
const READS = [
  ...pathsOf('overview history backlog campaigns groups letters letter request', 'id=first'),
  ...pathsOf('campaign outcomes groups letters', 'campaign=spring'),
];
const statusesOf = async (paths, call) => (await Promise.all(paths.map(call))).map((reply) => reply.status);

/** A task with a dead letter and no worker, so that only the dashboard could change Redis. */
async function stillTask() {
  const task = await withDeadLetters(redis, ['a'], undefined, { groupBy: () => 'key' });
  await (await task.applyAsync(['b'], { id: 'first' })).get().catch(() => {});
  await task.worker.stop();
  await task.campaign('spring').add(['c'], (value) => ({ args: [value] }));
  return task;
}

const writesSoFar = async () => /rdb_changes_since_last_save:(\d+)/.exec(await redis.client.info('persistence'))[1];

async function listen(handler) {
  const server = createServer(handler).listen(0, '127.0.0.1');
  onTestFinished(() => void server.close());
  await once(server, 'listening');
  return `http://127.0.0.1:${server.address().port}/`;
}

describe('serving', () => {
  test('it listens on loopback, under a policy that allows nothing inline or from outside', async () => {
    const url = await startDashboard(redis);
    const { status, headers } = await http(url, '');
    expect(url).toMatch(/^http:\/\/127\.0\.0\.1:\d+\/$/);
    expect(status).toBe(200);
    expect(headers['content-security-policy']).toMatch(/default-src 'none'.*frame-ancestors 'none'/);
    expect(headers['content-security-policy']).not.toMatch(/unsafe|\*|http|data:/);
  });

  test.each(['0.0.0.0', '::'])('the host %s is refused without a token', async (host) => {
    await expect(serveDashboard(makeApp(redis), { host, port: 0 })).rejects.toThrow(/needs a token/);
  });

  test.each([
    [{ readonly: true }, /Did you mean "readOnly"/],
    [{ readOnly: 'yes' }, /readOnly must be true or false/],
    [{ token: '' }, /token must be/],
    [{ token: 'my secret' }, /^(?!.*my secret).*token must be/],
    [{ host: '' }, /host must be/],
    [{ port: 70_000 }, /port must be/],
    [{ allowedHosts: ['https://ops.example.com'] }, /no scheme or port/],
  ])('the options %j are refused', async (options, message) => {
    await expect(serveDashboard(makeApp(redis), { port: 0, ...options })).rejects.toThrow(message);
  });

  test('a port that is in use is refused, and is free again after close()', async () => {
    const app = makeApp(redis);
    const first = await serveDashboard(app, { port: 0 });
    const port = Number(new URL(first.url).port);
    await expect(serveDashboard(app, { port })).rejects.toThrow(OptionError);
    await first.close();
    expect(await startDashboard(redis, { port })).toBe(first.url);
  });

  test("only the page's own files are served", async () => {
    const url = await startDashboard(redis);
    const paths = ['../handler.js', '..%2fhandler.js', 'tsconfig.json', '/', '%', 'api/constructor', 'api/'];
    expect(await statusesOf(paths, (path) => http(url, path))).toEqual(paths.map(() => 404));
  });
});

describe('who is let in', () => {
  test('a Host that is neither loopback nor listed is refused', async () => {
    const url = await startDashboard(redis, { allowedHosts: ['Ops.example.com'] });
    const ask = (host) => http(url, 'api/overview', { headers: { host } });
    expect(await statusesOf(['localhost:1', '[::1]:1', 'ops.example.com'], ask)).toEqual([200, 200, 200]);
    const others = ['example.com', 'localhost.example.com', '127.0.0.1.example.com'];
    expect(await statusesOf(others, ask)).toEqual([403, 403, 403]);
  });

  test("a change needs the dashboard's own Origin", async () => {
    const task = await stillTask();
    const url = await startDashboard(redis);
    const origins = ['https://example.com', 'null', 'http://127.0.0.1:1'];
    const pause = 'api/pause?task=task';
    expect(await statusesOf(origins, (origin) => post(url, pause, { origin }))).toEqual([403, 403, 403]);
    expect((await http(url, pause, { method: 'POST' })).status).toBe(403);
    expect((await http(url, 'api/overview', { headers: { origin: origins[0] } })).status).toBe(403);
    expect((await task.stats()).paused).toBe(false);

    expect((await post(url, pause)).status).toBe(200);
    expect((await task.stats()).paused).toBe(true);
  });

  test("behind a proxy that rewrites Host, the browser's word on the origin decides", async () => {
    await stillTask();
    const url = await startDashboard(redis, { token: 'secret' });
    const headers = { authorization: 'Bearer secret', origin: 'https://ops.example.com' };
    const from = (site) => post(url, 'api/pause?task=task', { ...headers, 'sec-fetch-site': site });
    expect(await statusesOf(['same-origin', 'same-site', 'cross-site'], from)).toEqual([200, 403, 403]);
  });

  test('with a token, every call for data needs it', async () => {
    await stillTask();
    const url = await startDashboard(redis, { token: 'secret' });
    const callAll = async (headers) => [
      ...(await statusesOf(READS, (path) => http(url, path, { headers }))),
      ...(await statusesOf(ACTIONS, (path) => post(url, path, headers))),
    ];
    expect(url).not.toContain('secret');
    expect(new Set(await callAll({}))).toEqual(new Set([401]));
    expect(new Set(await callAll({ authorization: 'Bearer secre' }))).toEqual(new Set([401]));
    expect(new Set(await callAll({ authorization: 'Bearer secret' }))).toEqual(new Set([200]));
  });

  test('with no token, a request that a proxy forwarded is refused', async () => {
    const url = await startDashboard(redis);
    const { status, body } = await http(url, 'api/overview', { headers: { 'x-forwarded-for': '192.0.2.1' } });
    expect([status, body.error]).toEqual([403, expect.stringContaining('give it a token')]);
  });

  test('authorize decides in place of a token, and one that throws lets nobody in', async () => {
    const authorize = async ({ headers }) => JSON.parse(headers['x-admin']);
    const url = await startDashboard(redis, { authorize });
    const ask = (answer) => http(url, '', { headers: { 'x-admin': answer, 'x-forwarded-for': '192.0.2.1' } });
    expect(await statusesOf(['true', 'false', '"yes"', '{'], ask)).toEqual([200, 403, 403, 500]);
  });
});

describe('what may change', () => {
  test('no GET writes to Redis', async () => {
    await stillTask();
    const url = await startDashboard(redis);
    const before = await writesSoFar();
    expect(await statusesOf(READS, (path) => http(url, path))).toEqual(READS.map(() => 200));
    expect(await statusesOf(ACTIONS, (path) => http(url, path))).toEqual(ACTIONS.map(() => 405));
    expect(await writesSoFar()).toBe(before);
  });

  test('read-only refuses every action', async () => {
    await stillTask();
    const url = await startDashboard(redis, { readOnly: true });
    const before = await writesSoFar();
    expect(await statusesOf(ACTIONS, (path) => post(url, path))).toEqual(ACTIONS.map(() => 403));
    expect(await writesSoFar()).toBe(before);
  });

  test('bad input is named, and changes nothing', async () => {
    const cases = [
      [post, 'api/pause?task=tsak', 404, /No task is named "tsak"/],
      [post, 'api/pause', 400, /"task" is missing/],
      [post, 'api/remove?task=task', 400, /Choose the dead letters/],
      [post, 'api/remove?task=task&group=', 400, /"group" is missing/],
      [post, 'api/remove?task=task&all=false', 400, /Choose the dead letters/],
      [post, 'api/remove?task=task&id=x&all=true', 400, /Choose the dead letters/],
      [post, 'api/remove?task=task&campaign=', 400, /"campaign" is missing/],
      [post, 'api/remove?task=task&campaign=spring&all=true', 400, /Choose the dead letters/],
      [post, 'api/purge-key?task=task', 400, /"key" is missing/],
      [post, 'api/cancel-campaign?task=task', 400, /"campaign" is missing/],
      [post, 'api/pause-campaign?task=task&campaign=sprung', 404, /"sprung" does not exist/],
      [post, 'api/purge-key?task=task&key=ada', 400, /must be JSON/],
      [post, 'api/purge-key?task=task&key=null', 400, /key must be text/],
      [http, 'api/outcomes?task=task&campaign=sprung', 404, /"sprung" does not exist/],
      [http, 'api/campaigns?task=task&cursor=x', 400, /cursor/],
      [http, 'api/letters?task=task&cursor=%ff', 400, /cursor/],
      [http, 'api/history?task=task&minutes=1e9', 400, /minutes/],
      [http, 'api/request?id=a%00b', 400, /id must be/],
      [http, 'api/letter?task=task&id=gone', 404, /replayed or removed/],
    ];
    await stillTask();
    const url = await startDashboard(redis);
    const before = await writesSoFar();
    for (const [call, path, status, message] of cases) {
      expect(await call(url, path), path).toMatchObject({
        status,
        body: { error: expect.stringMatching(message), mayBeDone: false },
      });
    }
    expect(await writesSoFar()).toBe(before);
  });
});

describe('mounting', () => {
  async function expectMounted(url) {
    expect(await http(url, 'ops/queues?x=1')).toMatchObject({ status: 302, headers: { location: './queues/' } });
    const links = [...(await http(url, 'ops/queues/')).body.matchAll(/(?:src|href)="(.*?)"/g)].map((match) => match[1]);
    expect(links).toContain('main.js');
    const paths = [...links, 'api/overview'];
    expect(await statusesOf(paths, (path) => http(url, `ops/queues/${path}`))).toEqual(paths.map(() => 200));
  }

  test('under basePath in a plain server', async () => {
    const url = await listen(dashboardHandler(makeApp(redis), { basePath: '/ops/queues' }));
    await expectMounted(url);
    expect(await statusesOf(['api/overview', 'ops/queues2/'], (path) => http(url, path))).toEqual([404, 404]);
  });

  test('with the mount path taken off the URL, as Express does', async () => {
    const handler = dashboardHandler(makeApp(redis));
    const url = await listen((request, response) => {
      request.originalUrl = request.url;
      request.url = request.url.replace(/^\/ops\/queues\/?/, '/');
      handler(request, response);
    });
    await expectMounted(url);
  });
});
