// Has a built release of format 1 write a store, and saves it in format-1/ with what the tests are to expect of it:
//
//   npx jiti test/upgrade/write-fixture.ts <the release's folder>
//   npx biome check --write test/upgrade
//
// A worker is lost by cutting it off for good, which leaves in Redis just what a kill leaves.
import assert from 'node:assert/strict';
import { mkdirSync, writeFileSync } from 'node:fs';
import { syncBuiltinESMExports } from 'node:module';
import os from 'node:os';
import { join, resolve } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { pathToFileURL } from 'node:url';
import { Redis } from 'ioredis';
import type * as Sheaf from 'sheaf';
import { startRedis } from '../../scripts/redis-server.js';
import { type RedisProxy, startProxy } from '../support/proxy.js';
import {
  addSchedule,
  CELERY_QUEUE,
  type Cohort,
  celeryOptions,
  describeStore,
  dumpKeys,
  type Expectation,
  LONG_WAIT_MS,
  labelsOf,
  type Manifest,
  optionsOf,
  RESULT_EXPIRES_MS,
  RICH,
  type TaskName,
} from './fixture.js';

type Handler = Sheaf.BatchHandler<unknown[], unknown>;

const LEASE_MS = 1_000;
const LONG_WAIT = LONG_WAIT_MS / 1000;
// Fifty requests of this size are more than one step of a migration, and compress to almost nothing.
const PADDING = 'x'.repeat(60_000);

const WAITS: Expectation = { opens: 'PENDING', ends: 'SUCCESS', runs: 'now' };
const HELD: Expectation = { opens: 'PENDING', ends: 'PENDING', runs: 'later' };
const DONE: Expectation = { opens: 'SUCCESS', ends: 'SUCCESS', runs: 'never' };
const FAILED: Expectation = { opens: 'FAILURE', ends: 'FAILURE', runs: 'never' };
const REVOKED: Expectation = { opens: 'REVOKED', ends: 'REVOKED', error: 'RevokedError', runs: 'never' };
const LOST: Expectation = { ends: 'FAILURE', error: 'WorkerLostError', runs: 'never' };
// Others may run before the lost worker is noticed.
const RECOVERED: Expectation = { ends: 'SUCCESS', runs: 'now', line: 'recovered' };

const folder = process.argv[2];
assert(folder, 'Give the folder of a built release.');
const { App }: typeof Sheaf = await import(pathToFileURL(resolve(folder, 'dist/index.js')).href);
// Errors and workers are stored, and would name the folders and the machine of whoever runs this.
Error.stackTraceLimit = 0;
os.hostname = () => 'old-host';
syncBuiltinESMExports();

const server = await startRedis(['--rdbcompression', 'no']);
const client = new Redis(server.url);
const cohorts: Cohort[] = [];
const forever = new Promise<void>(() => {});

const makeApp = (options: Sheaf.AppOptions = {}): Sheaf.App =>
  new App({
    broker: server.url,
    resultExpires: RESULT_EXPIRES_MS / 1000,
    logger: { warn() {}, error() {} },
    ...options,
  });
const caller = makeApp();
const task = (name: TaskName): Sheaf.TaskClient => caller.taskNamed(name);

async function until(isSo: () => unknown): Promise<void> {
  for (const endsAtMs = Date.now() + 20_000; !(await isSo()); await sleep(10)) {
    assert(Date.now() < endsAtMs, `This never came true: ${isSo}`);
  }
}

function untilStats(name: TaskName, wanted: Partial<Sheaf.TaskStats>): Promise<void> {
  return until(async () => {
    const stats = await task(name).stats();
    return Object.entries(wanted).every(([field, value]) => stats[field as keyof Sheaf.TaskStats] === value);
  });
}

/** Sends a cohort in one call, and gives its ids. An `id` in the options stands for own ids, which are the labels. */
async function send(
  name: TaskName,
  cohortName: string,
  count: number,
  expectation: Expectation,
  { args = [], id, ...options }: Partial<Sheaf.Call<unknown[]>> = {},
): Promise<string[]> {
  const labels = labelsOf({ name: cohortName, ids: Array(count).fill('') });
  const sent = await task(name).delayMany(labels, (label) => ({ args: [label, ...args], id: id && label, ...options }));
  assert.equal(sent.accepted, count);
  cohorts.push({ task: name, name: cohortName, ...expectation, ids: [...sent.ids] });
  return [...sent.ids];
}

const OWN = { id: 'own' };

const succeed: Handler = (requests) => {
  for (const request of requests) request.resolve(request.args[0]);
};

/** Starts a worker for one task, with one slot. */
async function serve(name: TaskName, handler: Handler, app = makeApp(), changes = {}): Promise<Sheaf.App> {
  app.batches(name, { ...optionsOf(name), ...changes }, handler);
  await app.worker({ concurrency: 1, lease: LEASE_MS / 1000 }).start();
  return app;
}

/** Runs all that is ready. */
async function drain(name: TaskName, handler = succeed, app = makeApp()): Promise<void> {
  await serve(name, handler, app);
  await untilStats(name, { waiting: 0, running: 0 });
  await app.close();
}

/** Runs one batch, and leaves the rest waiting. */
async function runOneBatch(name: TaskName, handler: Handler): Promise<void> {
  const app = await serve(name, async (requests, batch) => {
    await task(name).pause();
    await handler(requests, batch);
  });
  await untilStats(name, { paused: true, running: 0 });
  await app.close();
  await task(name).resume();
}

/** Starts a worker that takes one batch and never ends it. Gives the proxy that is to cut it off. */
async function hang(name: TaskName, first: Handler = () => {}): Promise<RedisProxy> {
  const proxy = await startProxy(server.port);
  let isHanging = false;
  const handler: Handler = async (requests, batch) => {
    await first(requests, batch);
    isHanging = true;
    await forever;
  };
  await serve(name, handler, makeApp({ broker: proxy.url }));
  await until(() => isHanging);
  return proxy;
}

/** Starts a worker that is lost as it sends this script. */
async function loseAt(script: string, name: TaskName): Promise<void> {
  const proxy = await startProxy(server.port);
  const held = proxy.holdBack(script).then(() => proxy.refuse());
  // Its start may never end.
  serve(name, () => forever, makeApp({ broker: proxy.url })).catch(() => {});
  await held;
}

async function writeWaiting(): Promise<void> {
  // One call, whose first entry of 50 is left partly taken.
  const labels = [...Array(70).keys()].map((at) => (at < 20 ? `taken ${at}` : `bulk ${at - 20}`));
  const { ids } = await task('waiting').delayMany(labels, (label) => ({ args: [label] }));
  cohorts.push({ task: 'waiting', name: 'taken', ...DONE, ids: ids.slice(0, 20) });
  cohorts.push({ task: 'waiting', name: 'bulk', ...WAITS, ids: ids.slice(20) });
  await runOneBatch('waiting', succeed);

  const single = await task('waiting').delay('single 0');
  cohorts.push({ task: 'waiting', name: 'single', ...WAITS, ids: [single.id] });
  await send('waiting', 'rich', 1, WAITS, { args: [RICH], kwargs: { rich: RICH }, headers: { rich: RICH } });
  await send('waiting', 'ignored', 2, { ...WAITS, ends: 'PENDING' }, { ignoreResult: true });
  await send('waiting', 'expired', 2, { ...REVOKED, opens: 'PENDING' }, { expires: 0.5 });
  await send('waiting', 'expiring', 2, WAITS, { expires: LONG_WAIT });
  await send('waiting', 'expiring-at', 1, WAITS, { expires: new Date(Date.now() + 1000 * LONG_WAIT_MS) });
  await send('waiting', 'own-waiting', 3, WAITS, OWN);
}

async function writeDelayed(): Promise<void> {
  await send('delayed', 'before', 2, WAITS);
  await send('delayed', 'due', 3, WAITS, { countdown: 0.05 });
  await untilStats('delayed', { delayed: 0 });
  await send('delayed', 'after', 2, WAITS);
  await send('delayed', 'eta', 2, HELD, { eta: new Date(Date.now() + LONG_WAIT_MS / 2) });
  await send('delayed', 'own-delayed', 2, HELD, { ...OWN, countdown: LONG_WAIT });
}

async function writeReturned(): Promise<void> {
  const name = 'returned: é';
  await send(name, 'released', 3, WAITS);
  await send(name, 'retry-due', 3, { ...WAITS, opens: 'RETRY', line: 'retried' });
  await send(name, 'retry-later', 4, { opens: 'RETRY', ends: 'RETRY', runs: 'later' });
  await send(name, 'behind', 3, WAITS);
  await runOneBatch(name, (requests) => {
    for (const request of requests) {
      const label = String(request.args[0]);
      if (label.startsWith('released')) request.release();
      else request.retry({ error: new Error('not yet'), countdown: label.startsWith('retry-due') ? 0.05 : LONG_WAIT });
    }
  });
}

async function writeKeyed(): Promise<void> {
  await send('keyed', 'ann running', 3, LOST);
  await send('keyed', 'ann filed', 5, { ...WAITS, line: 'ann' });
  await send('keyed', 'bob filed', 4, { ...WAITS, line: 'bob' });
  (await hang('keyed')).refuse();
  assert.equal(await client.llen('sheaf:{keyed}:key:"bob"'), 4);
  assert.deepEqual(await client.smembers('sheaf:{keyed}:keys-locked'), ['"ann"']);
  await send('keyed', 'ann unfiled', 2, { ...WAITS, line: 'ann' });

  await send('partitioned', 'ann in-hand', 3, { ...WAITS, line: 'ann' });
  await send('partitioned', 'bob in-hand', 3, { ...WAITS, line: 'bob' });
  await loseAt('settle', 'partitioned');
  assert(await client.hget('sheaf:{partitioned}:meta', 'sorter'));
  await send('partitioned', 'ann behind', 2, { ...WAITS, line: 'ann' });
}

async function writeLostTakes(): Promise<void> {
  for (const [name, open, marked] of [
    ['checkpointed', LOST, LOST],
    ['checkpointed-late', RECOVERED, { ...REVOKED, opens: undefined }],
  ] as const) {
    await send(name, 'confirmed', 4, DONE);
    await send(name, 'open', 3, open);
    await send(name, 'own-open', 2, open, OWN);
    const [id = ''] = await send(name, 'revoked-running', 1, marked);
    await send(name, 'behind', 2, WAITS);
    const proxy = await hang(name, async (requests, batch) => {
      await succeed(requests.slice(0, 4), batch);
      await batch.checkpoint();
    });
    assert.equal(await task(name).result(id).revoke(), false);
    proxy.refuse();
  }

  for (const [name, open] of [
    ['orphaned', LOST],
    ['orphaned-late', RECOVERED],
  ] as const) {
    await send(name, 'orphan', 4, open);
    (await hang(name)).refuse();
    await loseAt('recover', name);
    assert.equal(await client.zcard(`sheaf:{${name}}:orphans`), 1);
    await send(name, 'behind', 2, WAITS);
  }
}

async function writeResults(): Promise<void> {
  await send('results', 'done', 3, DONE);
  await send('results', 'own-done', 2, DONE, OWN);
  await send('results', 'own-failed', 1, { ...FAILED, error: 'RangeError' }, OWN);
  await send('results', 'own-expired', 1, REVOKED, { ...OWN, expires: new Date(0) });
  for (const id of ['rich', 'unencodable']) await task('results').applyAsync([id], { id });
  await drain('results', (requests) => {
    for (const request of requests) {
      if (request.id === 'own-failed 0') request.reject(Object.assign(new RangeError('too far'), { code: 'E_FAR' }));
      else request.resolve({ rich: RICH, unencodable: new Map() }[request.id] ?? request.args[0]);
    }
  });

  await send('revoked', 'before', 2, WAITS);
  const ids = [
    ...(await send('revoked', 'marked', 2, REVOKED)),
    ...(await send('revoked', 'own-marked', 1, REVOKED, OWN)),
    ...(await send('revoked', 'was-delayed', 1, REVOKED, { countdown: LONG_WAIT })),
  ];
  await send('revoked', 'after', 2, WAITS);
  for (const id of ids) assert.equal(await task('revoked').result(id).revoke(), true);
}

async function writeLetters(): Promise<void> {
  const failWith =
    (error: Error): Handler =>
    () =>
      Promise.reject(error);
  // An id may be sent again once its result has expired.
  for (const attempt of ['first', 'second']) {
    await until(async () => !(await task('letters').applyAsync([`${attempt} attempt`], { id: 'invoice 0' })).duplicate);
    await drain('letters', failWith(new Error('the card was declined')), makeApp({ resultExpires: 1 }));
  }
  await until(async () => !(await client.exists('sheaf:{letters}:id:invoice 0')));
  await send('letters', 'invoice', 1, DONE, OWN);
  await drain('letters');

  await send('letters', 'refused', 3, { ...FAILED, error: 'TypeError' }, { kwargs: { a: [] }, headers: { b: 1 } });
  await drain('letters', failWith(new TypeError('row 17 is no address')));
  await send('letters', 'own-spent', 1, FAILED, OWN);
  const app = await serve('letters', ([request]) => request?.retry({ error: new Error('timed out'), countdown: 0 }));
  await untilStats('letters', { dead: 6 });
  await app.close();

  await send('letters', 'provisional', 4, { ...LOST, opens: 'FAILURE' });
  (await hang('letters')).refuse();
  await drain('letters');
  assert.equal(await client.zcard('sheaf:{letters}:dead-provisional'), 4);
}

async function writeHeld(): Promise<void> {
  await send('paused', 'paused', 3, HELD);
  await task('paused').pause();

  await send('limited', 'allowed', 5, DONE);
  await drain('limited');
  await send('limited', 'over', 3, HELD);
}

/** Enough of each kind that a migration stops in the middle of it. */
async function writeLarge(): Promise<void> {
  const padded = { args: [PADDING] };
  await send('large', 'failed', 50, FAILED, padded);
  await drain('large', () => Promise.reject(new Error('too large')));
  await send('large', 'open', 50, RECOVERED, padded);
  (await hang('large')).refuse();
  await send('large', 'waiting', 50, WAITS, padded);
  await send('large', 'delayed', 50, HELD, { ...padded, countdown: LONG_WAIT });

  await send('large-keyed', 'ann', 50, WAITS, padded);
  const app = await serve('large-keyed', succeed, makeApp(), { flushEvery: 100, flushInterval: 3_600 });
  await until(async () => (await client.llen('sheaf:{large-keyed}:key:"ann"')) === 50);
  await app.close();
}

async function writeSchedule(): Promise<void> {
  const app = makeApp();
  addSchedule(app);
  // A worker must serve some task. This one leaves the ticks waiting.
  await serve('results', succeed, app);
  await until(async () => (await task('scheduled').stats()).waiting > 0);
  await app.close();
}

/** Pushes messages as Celery's protocol 2 has them. */
async function sendFromPython(name: TaskName, cohortName: string, count: number, expected: Expectation): Promise<void> {
  const labels = labelsOf({ name: cohortName, ids: Array(count).fill('') });
  const toMessage = (label: string): string =>
    JSON.stringify({
      body: Buffer.from(JSON.stringify([[label], {}, {}])).toString('base64'),
      'content-encoding': 'utf-8',
      'content-type': 'application/json',
      headers: { task: name, id: label },
      properties: { correlation_id: label, body_encoding: 'base64' },
    });
  await client.lpush(CELERY_QUEUE, ...labels.map(toMessage));
  cohorts.push({ task: name, name: cohortName, ...expected, ids: labels });
}

async function writeCelery(): Promise<void> {
  const [backend, proxy] = [await startProxy(server.port), await startProxy(server.port)];
  backend.refuse();
  const app = makeApp({ broker: proxy.url, celery: celeryOptions(proxy.url, backend.url) });
  app.batches('handed-over', optionsOf('handed-over'));
  await serve('relayed', succeed, app);
  await sendFromPython('relayed', 'unrelayed', 3, DONE);
  await until(async () => (await client.llen('sheaf:{relayed}:outbox')) === 3);

  // `maxWaiting` lets only five of this chunk in.
  await sendFromPython('handed-over', 'chunk', 8, WAITS);
  await untilStats('handed-over', { waiting: 5 });
  proxy.refuse();
  await sendFromPython('handed-over', 'queued', 2, WAITS);
}

await writeWaiting();
await writeDelayed();
await writeReturned();
await writeKeyed();
await writeLostTakes();
await writeResults();
await writeLetters();
await writeHeld();
await writeLarge();
await writeSchedule();
await writeCelery();
// The leases of the lost workers run out, and the schedule misses a tick.
await sleep(2 * LEASE_MS);
assert.equal(await client.hget('sheaf:{waiting}:meta', 'format'), '1', 'This release does not write format 1.');

const keys = await dumpKeys(client);
const manifest: Manifest = { description: await describeStore(caller), savedAtMs: Date.now(), cohorts };
const target = join(import.meta.dirname, 'format-1');
mkdirSync(target, { recursive: true });
writeFileSync(join(target, 'keys.json'), JSON.stringify(keys));
writeFileSync(join(target, 'manifest.json'), JSON.stringify(manifest));
console.log(`Saved ${keys.length} keys and ${cohorts.flatMap(({ ids }) => ids).length} requests in ${target}.`);
// The lost workers are still trying to reach Redis, which ends with this process.
process.exit();
