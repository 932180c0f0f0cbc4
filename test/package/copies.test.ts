// A process may hold two copies of the library: two installed versions, or one installed and one in a bundle.
import { createRequire } from 'node:module';
import { serveDashboard } from 'sheaf/dashboard';
import { registerMetrics } from 'sheaf/metrics';
import { expect, onTestFinished, test } from 'vitest';
import { makeApp, testPrefix, useRedis } from '../support/harness.js';

const redis = useRedis();
const own = await import('sheaf');
const require = createRequire(import.meta.url);
const required = require('sheaf');
for (const path of Object.keys(require.cache)) if (path.includes('/dist/cjs/')) delete require.cache[path];
const other = require('sheaf');

function otherApp() {
  const app = new other.App({ broker: redis.url, prefix: testPrefix() });
  onTestFinished(() => app.close());
  return app;
}

test('import and require() give one copy', () => {
  expect({ ...required }).toEqual({ ...own });
  expect(other.App).not.toBe(own.App);
});

test("instanceof says the same of either copy's errors", () => {
  const names = Object.keys(own).filter((name) => own[name].prototype instanceof Error);
  expect(names).toEqual(expect.arrayContaining(['SheafError', 'SendError', 'Retry']));
  for (const name of names) {
    const error = new other[name]();
    const ancestors = names.filter((parent) => Object.prototype.isPrototypeOf.call(other[parent].prototype, error));
    expect(names.filter((parent) => error instanceof own[parent])).toEqual(ancestors);
  }
});

test("instanceof still tells a user's subclass, and other errors of the same name, from Sheaf's", () => {
  class Slow extends own.TimeoutError {}
  expect(new Slow()).toBeInstanceOf(other.TimeoutError);
  expect(new Slow()).toBeInstanceOf(Slow);
  for (const value of [new own.TimeoutError(), null]) expect(value).not.toBeInstanceOf(Slow);
  for (const value of [new DOMException('', 'TimeoutError'), null, 'text'])
    expect(value).not.toBeInstanceOf(own.TimeoutError);
});

test("a handler may throw the other copy's Retry", async () => {
  const app = makeApp(redis);
  const task = app.batches('task', { flushEvery: 1 }, ([request]) => {
    if (request.retries === 0) throw new other.Retry({ countdown: 0 });
    request.resolve(request.retries);
  });
  await app.worker().start();
  expect(await (await task.delay()).get()).toBe(1);
});

test("a task may use the other copy's limit, and a schedule and a campaign its tasks", async () => {
  const [app, theirs] = [makeApp(redis), otherApp()];
  const heard = new Set();
  const report = theirs.task('report', {}, (word) => void heard.add(typeof word === 'string' ? word : 'ended'));
  const limit = theirs.limit('provider', { requests: '100/d' });
  const send = app.task('send', { rateLimit: limit }, () => {});
  app.schedule('often', { task: report, args: ['ticked'], every: 0.1 });
  await Promise.all([app.worker().start(), theirs.worker().start()]);

  const campaign = send.campaign('spring', { onEnd: { task: report } });
  await campaign.add([1], () => ({ args: [] }));
  await campaign.seal();
  await expect.poll(() => [...heard].sort()).toEqual(['ended', 'ticked']);
  expect(JSON.stringify(await limit.status())).toContain('"used":1');
});

test("the metrics take the other copy's app", async () => {
  const app = otherApp();
  await app.task('theirs', {}, () => {}).delay();
  expect(await registerMetrics(app, { backlog: 'all' }).metrics()).toContain('task="theirs"');
});

test("the dashboard shows the other copy's app", async () => {
  const app = otherApp();
  await app.sendTask('theirs');
  const dashboard = await serveDashboard(app, { port: 0 });
  onTestFinished(() => dashboard.close());
  expect(await (await fetch(`${dashboard.url}api/overview`)).text()).toContain('"theirs"');
});
