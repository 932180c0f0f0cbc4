// The page, in a browser, in the places where it is deployed.
import { once } from 'node:events';
import { createServer, request as forward } from 'node:http';
import { createServer as createTlsServer } from 'node:https';
import { dashboardHandler } from 'sheaf/dashboard';
import { expect, onTestFinished, test } from 'vitest';
import { makeCertificate } from '../support/certificate.js';
import { ownCluster } from '../support/cluster.js';
import { makeApp, range, startWorker, useRedis } from '../support/harness.js';
import { answer, button, lookUp, region, shows, tells, useBrowser } from './browser.js';
import { http, post, startDashboard } from './support.js';

const redis = useRedis();
const open = useBrowser();

async function listen(server) {
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void server.close().closeAllConnections());
  return server.address().port;
}

/** Starts a campaign with one failure and one request that waits, on a worker of this app. */
async function startMailing(app, name = 'task', options = {}) {
  const task = app.batches(name, { flushEvery: 2, flushInterval: 600, ...options }, ([first]) =>
    first.reject(new Error('boom')),
  );
  await task.campaign('spring').add(range(3), (n) => ({ args: [n], id: `row-${n}` }));
  return task;
}

/** Makes a read, a change and a download, from a page that shows the tasks. */
async function operate(page, task) {
  await region(page, 'Campaigns')
    .getByRole('link', { name: `spring ${task.name}`, exact: true })
    .click();
  await shows(region(page, 'Campaign'), 'Succeeded1Failed1Revoked0Pending1');
  await button(page, 'Pause').click();
  await tells(page, 'Paused spring.');
  expect((await task.campaign('spring').progress()).paused).toBe(true);
  const [file] = await Promise.all([page.waitForEvent('download'), button(page, 'Download outcomes').click()]);
  expect(await file.failure()).toBeNull();
}

test("under a base path, the site's own session lets a browser in, until it ends", async () => {
  const app = makeApp(redis);
  const task = await startMailing(app);
  await startWorker(app);
  const sessions = new Set(['session=ada']);
  const authorize = async ({ headers }) => sessions.has(headers.cookie);
  const dashboard = dashboardHandler(makeApp(redis), { basePath: '/ops/queues', authorize });
  const site = createServer((request, response) => {
    if (request.url.startsWith('/ops/queues')) dashboard(request, response);
    else response.writeHead(302, { 'set-cookie': 'session=ada; Path=/', location: '/ops/queues' }).end();
  });
  const url = `http://127.0.0.1:${await listen(site)}/`;
  for (const path of ['', 'main.js', 'api/overview', 'api/outcomes?task=task&campaign=spring']) {
    expect((await http(url, `ops/queues/${path}`)).status).toBe(403);
  }
  expect((await post(url, 'ops/queues/api/cancel-campaign?task=task&campaign=spring')).status).toBe(403);

  const page = await open(`${url}sign-in`);
  expect(page.url()).toBe(`${url}ops/queues/`);
  await operate(page, task);

  sessions.clear();
  await shows(page.getByRole('alert'), 'You may not use this dashboard.');
  expect(await page.getByRole('main').textContent()).toBe('');
});

test.each([
  ['keeps the Host', (headers) => headers],
  ['rewrites the Host', ({ host, ...headers }) => ({ ...headers, 'x-forwarded-host': host })],
])('behind a TLS proxy that takes a path off and %s', async (_, rewrite) => {
  const app = makeApp(redis);
  const task = await startMailing(app);
  await startWorker(app);
  const inner = await startDashboard(redis, { token: 'secret' });
  let givesUp = false;
  const proxy = createTlsServer(makeCertificate(redis.server.dir), (request, response) => {
    const headers = { ...rewrite(request.headers), 'x-forwarded-for': '192.0.2.1', 'x-forwarded-proto': 'https' };
    const outgoing = forward(
      inner + request.url.slice('/queues/'.length),
      { method: request.method, headers },
      (reply) => {
        if (givesUp && request.method === 'POST') response.writeHead(504).end('<h1>Gateway Timeout</h1>');
        else reply.pipe(response.writeHead(reply.statusCode, reply.headers));
      },
    );
    request.pipe(outgoing.on('error', () => response.destroy()));
  });
  const page = await open(`https://127.0.0.1:${await listen(proxy)}/queues/`, { ignoreHTTPSErrors: true });
  await page.getByLabel('Token').fill('secret');
  await page.keyboard.press('Enter');
  await operate(page, task);

  givesUp = true;
  await button(page, 'Resume').click();
  await tells(page, 'Resuming spring was not confirmed, so this may have been done.');
});

test('on a Cluster, with tasks on every node', async () => {
  const cluster = await ownCluster();
  const { broker } = cluster;
  const names = ['a', 'b', 'c'];
  expect(new Set(await Promise.all(names.map(cluster.homeOf))).size).toBe(3);
  const app = makeApp(redis, { broker });
  const options = { rateLimit: app.limit('provider', { requests: '100/h' }), groupBy: () => 'key' };
  const tasks = await Promise.all(names.map((name) => startMailing(app, name, options)));
  await app.saveSchedule('yearly', { task: 'c', cron: '0 0 1 1 *' });
  const worker = await startWorker(app);
  const page = await open(await startDashboard(redis, {}, { broker }));
  await shows(region(page, 'Limits'), '6 of 100 requests/h');
  await shows(region(page, 'Schedules'), 'yearly');

  await button(region(page, 'Waiting'), 'Purge').click();
  await answer(page, 'Purge');
  await tells(page, 'Purged 1 waiting request under key.');
  await operate(page, tasks[1]);
  await shows(await lookUp(page, 'spring/row-2'), /REVOKED in a.*PENDING in b, waiting.*PENDING in c, waiting/s);

  await worker.stop();
  await tasks[0].campaign('spring').seal();
  await tasks[0].deadLetters.remove('all');
  await tasks[0].forget();
  await page.getByRole('link', { name: 'Tasks' }).click();
  await expect.poll(() => page.locator('tbody a').allTextContents()).toEqual(['b', 'c']);
});
