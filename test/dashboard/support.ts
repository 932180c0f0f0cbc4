import { once } from 'node:events';
import { request } from 'node:http';
import { text } from 'node:stream/consumers';
import { serveDashboard } from 'sheaf/dashboard';
import { expect, onTestFinished } from 'vitest';
import { makeApp, sendAll, serve, startWorker } from '../support/harness.js';

/** Serves a dashboard until the test ends. Its app has no task of its own, as with `sheaf -b URL dashboard`. */
export async function startDashboard(redis, options = {}, appOptions = {}) {
  const dashboard = await serveDashboard(makeApp(redis, appOptions), { port: 0, ...options });
  onTestFinished(() => dashboard.close());
  return dashboard.url;
}

/** One HTTP exchange. Unlike `fetch`, it sends the Host and the path as they are given. */
export async function http(url, path, { method = 'GET', headers = {} } = {}) {
  const { hostname, port, pathname } = new URL(url);
  const outgoing = request({ hostname, port, path: pathname + path, method, headers, agent: false });
  const [response] = await once(outgoing.end(), 'response');
  const body = await text(response);
  const isJson = response.headers['content-type']?.startsWith('application/json');
  return { status: response.statusCode, headers: response.headers, body: isJson && body ? JSON.parse(body) : body };
}

/** A POST as the dashboard's own page sends it. */
export function post(url, path, headers = {}) {
  return http(url, path, { method: 'POST', headers: { origin: new URL(url).origin, ...headers } });
}

/** A served task named "task" with a dead letter for each value. It succeeds once `task.mend()` is called. */
export async function withDeadLetters(redis, values, errorFor = () => new Error('boom'), options = {}) {
  let isMended = false;
  const succeeded = [];
  const task = await serve(redis, { flushEvery: 100, flushInterval: 0, ...options }, (requests) => {
    for (const request of requests) {
      if (isMended) succeeded.push(request.args[0]);
      else request.reject(errorFor(request.args[0]));
    }
  });
  await sendAll(task, values);
  await expect.poll(async () => (await task.stats()).dead).toBe(values.length);
  const mend = () => {
    isMended = true;
  };
  return Object.assign(task, { succeeded, mend });
}

/** A served task named "task" on which an id failed, expired, was sent again and succeeded with "done". */
export async function withSupersededLetter(redis, id) {
  const define = (app) =>
    app.batches('task', { flushEvery: 1 }, ([request]) =>
      request.args[0] ? request.resolve('done') : request.reject(new Error('boom')),
    );
  const forgetful = makeApp(redis, { resultExpires: 0.05 });
  const first = define(forgetful);
  await startWorker(forgetful);
  await first.applyAsync([false], { id });
  await expect.poll(async () => (await first.stats()).dead).toBe(1);
  await forgetful.close();

  const app = makeApp(redis);
  const task = define(app);
  await startWorker(app);
  await expect.poll(async () => (await task.applyAsync([true], { id })).duplicate).toBe(false);
  await expect.poll(() => task.result(id).state()).toBe('SUCCESS');
  return task;
}
