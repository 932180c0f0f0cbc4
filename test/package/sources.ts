// The files of the projects that install the package.

const SHOUT = `(requests) => {
  for (const request of requests) request.resolve(request.args[0].toUpperCase() + ' of ' + requests.length);
}`;

/** The same small project, in either kind of module. */
export function projectOf(type) {
  const isModule = type === 'module';
  const load = (names, from) =>
    isModule ? `import { ${names} } from '${from}';` : `const { ${names} } = require('${from}');`;
  const loadApp = load('App', 'sheaf');
  return {
    'package.json': JSON.stringify({ type }),
    'tasks.ts': `
      import { App } from 'sheaf';
      export const app = new App();
      export const shout = app.batches<[word: string], string>('shout', { flushEvery: 3 }, ${SHOUT});`,
    'tasks-in-js.js': `
      ${loadApp}
      const app = new App();
      app.batches('shout', { flushEvery: 3 }, ${SHOUT});
      ${isModule ? 'export { app };' : 'module.exports = { app };'}`,
    'call.js': `
      ${loadApp}
      const app = new App();
      app.taskNamed('shout').delayMany(['oats', 'rye', 'wheat'], (word) => ({ args: [word] }))
        .then((results) => results.get({ timeout: 40 }))
        .then((values) => console.log(JSON.stringify(values)))
        .finally(() => app.close());`,
    'call-once.js': `
      ${loadApp}
      const app = new App();
      app.task('unserved', {}).delay(1).finally(() => app.close());`,
    'embed.js': `
      ${loadApp}
      const app = new App();
      const add = app.task('add', {}, (x, y) => x + y);
      app.worker().start().then(() => add.delay(2, 3)).then((result) => result.get())
        .then((sum) => console.log(String(sum)))
        .finally(() => app.close());`,
    'types.ts': `
      import * as dashboard from 'sheaf/dashboard';
      import * as metrics from 'sheaf/metrics';
      import { app, shout } from './tasks.js';
      export const value: Promise<string> = shout.delay('oats').then((result) => result.get());
      export const handler = dashboard.dashboardHandler(app);
      // @ts-expect-error
      shout.delay(1);
      // @ts-expect-error
      dashboard.nothingOfTheKind;
      // @ts-expect-error
      metrics.nothingOfTheKind;`,
    'mixed.mts': `
      import type { App } from 'sheaf';
      import { app } from './mixed-app.cjs';
      export const same: App = app;`,
    'mixed-app.cts': `
      import { App } from 'sheaf';
      export const app = new App();`,
    // A worker with all that a bundle could lose: the lease thread, libraries that load late, and the dashboard's page.
    'everything.js': `
      ${loadApp}
      ${load('serveDashboard', 'sheaf/dashboard')}
      ${load('readFileSync, writeSync', 'node:fs')}
      async function main() {
        const app = new App({ prefix: process.argv[2], timezone: 'Europe/Paris' });
        const task = app.batches('block', { flushEvery: 2 }, (requests) => {
          // This blocks until the test closes standard input, so only the thread can renew the lease.
          writeSync(1, 'blocked\\n');
          readFileSync(0);
          for (const request of requests) request.resolve(requests.length);
        });
        app.schedule('yearly', { flush: task, cron: '0 0 1 1 *' });
        await app.worker({ lease: 1 }).start();
        const sizes = await (await task.delayMany([1, 2], (n) => ({ args: [n] }))).get({ timeout: 40 });
        const dashboard = await serveDashboard(app, { port: 0 });
        const pages = await Promise.all(['', 'main.js'].map(async (path) => (await fetch(dashboard.url + path)).status));
        console.log(JSON.stringify({ sizes, pages }));
        await dashboard.close();
        await app.close();
      }
      main();`,
  };
}

/** A CommonJS project that gives Jest no configuration. */
export const JEST_PROJECT = {
  'package.json': '{}',
  'queue.test.js': `
    const { readFile } = require('node:fs/promises');
    const { App, Retry } = require('sheaf');
    const { serveDashboard } = require('sheaf/dashboard');

    jest.setTimeout(40_000);
    let app;
    beforeEach(() => {
      const { hostname: host, port } = new URL(process.env.SHEAF_BROKER_URL);
      // This object is of Node's realm, and not of the test's.
      app = new App({ prefix: 'jest', broker: structuredClone({ host, port: Number(port) }) });
    });
    afterEach(() => app.close());

    test('a batch runs, with a retry', async () => {
      const handler = jest.fn(${SHOUT}).mockRejectedValueOnce(new Retry({ countdown: 0 }));
      const shout = app.batches('shout', { flushEvery: 2 }, handler);
      app.schedule('yearly', { flush: shout, cron: '0 0 1 1 *', timezone: 'Asia/Tokyo' });
      await app.worker().start();
      const results = await shout.delayMany(['oats', 'rye'], (word) => ({ args: [word] }));
      expect(await results.get()).toEqual(['OATS of 2', 'RYE of 2']);
    });

    test("values of Node's realm are sent", async () => {
      const echo = app.task('echo', {}, (value) => value);
      await app.worker().start();
      const value = { at: new Date(5), list: [{ big: 1n }], bytes: new Uint8Array([1]) };
      const result = await echo.applyAsync([structuredClone(value)], { eta: structuredClone(new Date()) });
      expect(await result.get()).toStrictEqual(value);
    });

    test("an error of Node's realm reaches listeners as it is, and callers with its code", async () => {
      const thrown = await readFile('missing').catch((error) => error);
      const read = app.task('read', {}, () => Promise.reject(thrown));
      const worker = app.worker();
      const heard = new Promise((resolve) => worker.on('batchEnd', resolve));
      await worker.start();
      await expect((await read.delay()).get()).rejects.toMatchObject({ code: 'ENOENT' });
      expect((await heard).error).toBe(thrown);
    });

    test('the dashboard is served, and the metrics load', async () => {
      const dashboard = await serveDashboard(app, { port: 0 });
      expect((await fetch(dashboard.url)).status).toBe(200);
      await dashboard.close();
      expect(Object.values(require('sheaf/metrics'))).toContainEqual(expect.any(Function));
    });`,
};
