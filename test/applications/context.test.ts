import { AsyncLocalStorage } from 'node:async_hooks';
import { TimeoutError } from 'sheaf';
import { expect, test } from 'vitest';
import { makeApp, range, sendAll, startWorker, useRedis } from '../support/harness.js';
import { appIn, MODES, toCall } from './support.js';

const redis = useRedis();
const storage = new AsyncLocalStorage();
const seen = () => storage.getStore() ?? 'none';
const inRequest = (work) => storage.run('request', work);

test.each(MODES)('%s: neither a handler nor groupBy sees the context of the caller', async (mode) => {
  const { app, finish } = appIn(mode, redis);
  const task = app.batches('task', { flushEvery: 1, groupBy: seen }, ([request], { key }) =>
    request.resolve([key, seen()]),
  );

  const results = await inRequest(async () => {
    const [result] = await finish(await task.delay());
    expect(seen()).toBe('request');
    return [result, ...(await task.runBatch([[]]))];
  });

  expect(results.map(({ value }) => value)).toEqual(range(2).map(() => ['none', 'none']));
});

test.each(MODES)('%s: what a middleware enters stays within its batch', async (mode) => {
  const { app, finish } = appIn(mode, redis);
  app.use({
    batch([{ args }], _, next) {
      if (args[0]) storage.enterWith(args[0]);
      return next();
    },
  });
  const task = app.task('task', {}, seen);
  const tenants = range(20).map((at) => (at % 2 ? undefined : `tenant ${at}`));

  const results = await finish(...(await sendAll(task, tenants)).results);

  expect(results.map(({ value }) => value)).toEqual(tenants.map((tenant) => tenant ?? 'none'));
});

test('what an eager handler enters reaches neither its caller nor the next handler', async () => {
  const app = makeApp(redis, { eager: true });
  await app.task('enter', {}, () => storage.enterWith('handler')).delay();
  expect([seen(), await (await app.task('look', {}, seen).delay()).get()]).toEqual(['none', 'none']);
});

test.each([
  ['get()', async (task) => (await task.delay()).get({ timeout: 0.05 })],
  [
    "a campaign's wait()",
    async (task) => {
      await task.campaign('spring').add([1], toCall);
      await task.campaign('spring').wait({ timeout: 0.05 });
    },
  ],
])('a connection that %s opened within a request gives a worker no context', async (_, wait) => {
  const app = makeApp(redis);
  const task = app.task('task', {}, seen);
  await expect(inRequest(() => wait(app.task('unserved', {})))).rejects.toThrow(TimeoutError);
  await startWorker(app);

  for (const _ of range(3)) expect(await (await task.delay()).get()).toBe('none');
});

test('a task that gets its handler within a request does not keep that context', async () => {
  const app = makeApp(redis);
  app.task('first', {}, seen);
  await startWorker(app);
  const task = app.task('second', {});
  const result = await task.delay();

  inRequest(() => task.handle(seen));

  expect(await result.get()).toBe('none');
});

test("a listener does not see a handler's context", async () => {
  const app = makeApp(redis).use({ batch: (_, __, next) => inRequest(next) });
  const task = app.batches('task', { flushEvery: 1 }, ([request], { checkpoint }) => {
    request.resolve();
    return checkpoint();
  });
  const heard = [];
  app.on('requestSuccess', () => heard.push(seen())).on('batchEnd', () => heard.push(seen()));
  await startWorker(app);

  await task.delay();

  await expect.poll(() => heard).toEqual(['none', 'none']);
});
