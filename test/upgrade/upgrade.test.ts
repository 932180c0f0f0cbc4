// Opens a store that the release of format 1 wrote. See write-fixture.ts for how it came about.
import { readFileSync } from 'node:fs';
import { describe, expect, test } from 'vitest';
import { auditAll } from '../support/audit.js';
import { setClock } from '../support/clock.js';
import { makeApp, range, startWorker } from '../support/harness.js';
import { ownProxy, ownRedis } from '../support/servers.js';
import {
  addSchedule,
  CELERY_QUEUE,
  celeryOptions,
  DAY_MS,
  describeStore,
  LONG_WAIT_MS,
  labelsOf,
  optionsOf,
  RESULT_EXPIRES_MS,
  RICH,
  restoreKeys,
  TASK_NAMES,
} from './fixture.js';

const read = (name) => JSON.parse(readFileSync(new URL(`format-1/${name}.json`, import.meta.url), 'utf8'));
const keys = read('keys');
const { savedAtMs, cohorts, description } = read('manifest');

const cohortNamed = (name) => cohorts.find((cohort) => cohort.name === name);
const cohortsOf = (task) => cohorts.filter((cohort) => cohort.task === task);

/** Restores the store in a fresh Redis. Every task's clock is set to when it was saved, so the fixture never ages. */
async function restore() {
  const redis = await ownRedis();
  await restoreKeys(redis.client, keys);
  // Celery's broker has no clock to set, so the lost worker's turn at its chunk is ended by hand.
  await redis.client.hset(`sheaf:celery:${CELERY_QUEUE}:state`, 'turnEnd', 0);
  const setAge = async (ageMs) => {
    for (const task of TASK_NAMES) {
      await setClock(redis.client, `sheaf:{${encodeURIComponent(task)}}:`, savedAtMs + ageMs - Date.now());
    }
  };
  await setAge(0);
  const open = ({ url } = redis, options = {}) =>
    makeApp({ url }, { prefix: 'sheaf', resultExpires: RESULT_EXPIRES_MS / 1000, sendTimeout: 30, ...options });
  return { redis, setAge, open, app: open(), seen: [] };
}

/** Starts a worker for every task. It has one slot, so that `store.seen` is in the order of the takes. */
async function serve(store) {
  const app = store.open(store.redis, { celery: celeryOptions(store.redis.url) });
  for (const task of TASK_NAMES) {
    app.batches(task, optionsOf(task), (requests, { key }) => {
      for (const request of requests) {
        const { id, args, kwargs, headers, retries } = request;
        store.seen.push({ task, key, id, label: args[0], args, kwargs, headers, retries });
        request.resolve(args[0]);
      }
    });
  }
  addSchedule(app);
  await startWorker(app, { concurrency: 1, lease: 2 });
}

const peekAll = ({ app }, { task, ids }) => Promise.all(ids.map((id) => app.taskNamed(task).result(id).peek()));

/** Checks that each cohort is in the state that `stateOf` gives, if it gives one. */
async function expectStates(store, stateOf) {
  for (const cohort of cohorts.filter(stateOf)) {
    const state = stateOf(cohort);
    const hasError = cohort.error && state === cohort.ends;
    const resultOf = (value) => ({
      state,
      ...(state === 'SUCCESS' && { value }),
      ...(hasError && { error: { name: cohort.error } }),
    });
    await expect
      .poll(() => peekAll(store, cohort), { message: `${cohort.task}: ${cohort.name}`, interval: 100 })
      .toMatchObject(labelsOf(cohort).map(resultOf));
  }
}

async function expectOpensWhole(store) {
  expect(await describeStore(store.app)).toMatchObject(description);
  await expectStates(store, (cohort) => cohort.opens);
  expect(await auditAll(store.redis.client)).toEqual([]);
}

/** Checks that the handlers saw the cohorts that run at these times once each and in order, and no others. */
function expectRuns({ seen }, ...times) {
  for (const task of TASK_NAMES.filter((name) => name !== 'scheduled')) {
    const due = cohortsOf(task).filter(({ runs }) => times.includes(runs));
    const runs = seen.filter((run) => run.task === task);
    const expected = due.flatMap((cohort) => labelsOf(cohort).map((label, at) => `${label}: ${cohort.ids[at]}`));
    expect(runs.map(({ label, id }) => `${label}: ${id}`).sort(), task).toEqual(expected.sort());
    for (const first of due) {
      const line = due.filter((cohort) => cohort.line === first.line && cohort.runs === first.runs).flatMap(labelsOf);
      const ranInLine = runs.map(({ label }) => label).filter((label) => line.includes(label));
      expect(ranInLine, task).toEqual(line);
    }
  }
}

async function expectRunsOnce(store) {
  await expectStates(store, (cohort) => cohort.ends);
  expectRuns(store, 'now');
  for (const { ids } of [...cohortsOf('relayed'), ...cohortsOf('handed-over')]) {
    const inBackend = async () =>
      (await store.redis.client.mget(ids.map((id) => `celery-task-meta-${id}`))).map(JSON.parse);
    await expect.poll(inBackend).toMatchObject(ids.map((id) => ({ status: 'SUCCESS', result: id })));
  }
  for (const task of TASK_NAMES.filter((name) => !['letters', 'scheduled'].includes(name))) {
    const idsOf = (isMeant) => cohortsOf(task).flatMap((cohort) => (isMeant(cohort) ? cohort.ids : []));
    const { waiting, delayed, running } = await store.app.taskNamed(task).stats();
    expect([waiting + delayed, running], task).toEqual([idsOf(({ runs }) => runs === 'later').length, 0]);
    const { items } = await store.app.taskNamed(task).deadLetters.list();
    expect(items.map(({ id }) => id).sort(), task).toEqual(idsOf(({ ends }) => ends === 'FAILURE').sort());
    expect(items.filter(({ error, mayHaveRun }) => mayHaveRun !== (error.name === 'WorkerLostError'))).toEqual([]);
  }
  expect(await auditAll(store.redis.client)).toEqual([]);
}

describe('a store of format 1', () => {
  test('opens with its states, counts, dead letters, history and schedules', async () => {
    await expectOpensWhole(await restore());
  });

  test('keeps the values and errors of its results', async () => {
    const results = (await restore()).app.taskNamed('results');
    expect(await results.result('rich').get()).toEqual(RICH);
    await expect(results.result('own-failed 0').get()).rejects.toMatchObject({ message: 'too far', code: 'E_FAR' });
    expect(await results.result('unencodable').state()).toBe('SUCCESS');
    await expect(results.result('unencodable').get()).rejects.toThrow(/Map/);
  });

  test('runs what it holds once and in order, with all that was sent', async () => {
    const store = await restore();
    await serve(store);
    await expectRunsOnce(store);

    const runOf = (label) => store.seen.find((run) => run.label === label);
    expect(runOf('rich 0')).toMatchObject({ args: ['rich 0', RICH], kwargs: { rich: RICH }, headers: { rich: RICH } });
    expect([runOf('released 0').retries, runOf('retry-due 0').retries]).toEqual([0, 1]);
    const keyed = store.seen.filter(({ task }) => optionsOf(task).groupBy);
    expect(keyed.map(({ key }) => key)).toEqual(keyed.map(({ label }) => label.split(' ')[0]));
  });

  test('runs what it held back when the time comes', async () => {
    const store = await restore();
    await serve(store);
    await expectRunsOnce(store);
    await store.app.taskNamed('paused').resume();
    await store.setAge(LONG_WAIT_MS + DAY_MS);
    await expectStates(store, ({ runs }) => runs === 'later' && 'SUCCESS');
    expectRuns(store, 'now', 'later');
    expect(await auditAll(store.redis.client)).toEqual([]);
  });

  test('takes none of its own ids again, before they have run or after', async () => {
    const store = await restore();
    const sendAgain = async () => {
      for (const { task, name, ids } of cohorts.filter((cohort) => /^(own|invoice)/.test(cohort.name))) {
        const { accepted } = await store.app.taskNamed(task).delayMany(ids, (id) => ({ args: ['again'], id }));
        expect(accepted, `${task}: ${name}`).toBe(0);
      }
    };
    await sendAgain();
    await serve(store);
    await expectRunsOnce(store);
    await sendAgain();
  });

  test('goes on with its schedule from the first tick that was missed', async () => {
    const store = await restore();
    await serve(store);
    const [{ lastRun, nextRun }] = description.schedules;
    const ticks = () => store.seen.filter(({ label }) => label === 'tick').map(({ headers }) => +headers.scheduledAt);
    const { waiting } = description.stats.scheduled;
    await expect.poll(() => ticks().length).toBeGreaterThan(waiting + 1);
    expect(ticks()[waiting - 1]).toBeLessThanOrEqual(Date.parse(lastRun));
    expect(ticks()[waiting]).toBe(Date.parse(nextRun));
    expect(new Set(ticks()).size).toBe(ticks().length);
  });

  test('says where each request is, and counts no revoked one as waiting', async () => {
    const store = await restore();
    const first = async (name) => (await peekAll(store, cohortNamed(name)))[0];
    for (const name of ['bulk', 'single', 'own-waiting', 'released', 'ann filed', 'chunk']) {
      expect(await first(name), name).toMatchObject({ stage: 'waiting' });
    }
    for (const name of ['own-delayed', 'retry-later']) {
      const { stage, dueAt } = await first(name);
      expect([stage, Math.round((dueAt - savedAtMs) / DAY_MS)], name).toEqual(['delayed', LONG_WAIT_MS / DAY_MS]);
    }
    expect(await store.app.taskNamed('revoked').stats()).toMatchObject({ waiting: 4, delayed: 0 });
  });

  test('lets its waiting and delayed requests be revoked', async () => {
    const store = await restore();
    const chosen = ['bulk', 'own-waiting', 'due', 'released', 'bob filed'].map(cohortNamed);
    for (const { task, ids } of chosen) expect(await store.app.taskNamed(task).result(ids[1]).revoke()).toBe(true);
    await serve(store);
    await expectStates(store, (cohort) => !chosen.includes(cohort) && cohort.ends);
    for (const cohort of chosen) {
      const ran = () => store.seen.map(({ label }) => label).filter((label) => labelsOf(cohort).includes(label));
      await expect.poll(ran).toEqual(labelsOf(cohort).toSpliced(1, 1));
    }
    expect(await auditAll(store.redis.client)).toEqual([]);
  });

  test('replays its dead letters, but not those of an id that has succeeded since', async () => {
    const store = await restore();
    const { deadLetters } = store.app.taskNamed('letters');
    expect(await deadLetters.retry('all')).toEqual({ retried: 4, skipped: 6 });
    expect(await deadLetters.retry('all', { includeMayHaveRun: true })).toEqual({ retried: 4, skipped: 2 });
    expect((await deadLetters.list()).items).toMatchObject([
      { id: 'invoice 0', args: ['second attempt'], superseded: true },
      { id: expect.stringMatching(/^invoice 0#/), args: ['first attempt'], superseded: true },
    ]);
    await serve(store);
    await expectStates(store, ({ task }) => task === 'letters' && 'SUCCESS');
    const replayed = store.seen.filter(({ task }) => task === 'letters').map(({ label }) => label);
    expect(replayed).toEqual(['refused', 'own-spent', 'provisional'].map(cohortNamed).flatMap(labelsOf));
    expect(await auditAll(store.redis.client)).toEqual([]);
  });
});

describe('a migration ends the same', () => {
  /** Migrates one task after another, with a fault at every other step. Gives the steps that met one. */
  async function migrateThrough(store, stage) {
    const proxy = await ownProxy(store.redis);
    const met = [];
    let count = 0;
    const match = ({ name }) => name === 'migrate' && count++ % 2 === 0;
    const arm = () => stage(proxy, match).then((step) => met.push(step) && arm());
    arm();
    const app = store.open(proxy);
    for (const task of TASK_NAMES) await app.taskNamed(task).stats();
    return met;
  }

  async function expectTheSame(store) {
    await expectOpensWhole(store);
    await serve(store);
    await expectRunsOnce(store);
  }

  test('when replies to its steps are lost', async () => {
    const store = await restore();
    const met = await migrateThrough(store, (proxy, match) => proxy.dropReply(match));
    await expectTheSame(store);
    expect(met.length).toBeGreaterThan(TASK_NAMES.length / 2);
  });

  test('when its steps are cut off, and arrive after it is over', async () => {
    const store = await restore();
    const met = await migrateThrough(store, (proxy, match) => proxy.holdBack(match).finally(() => proxy.cut()));
    for (const step of met) await step.deliver();
    await expectTheSame(store);
    expect(met.length).toBeGreaterThan(TASK_NAMES.length / 2);
  });

  test('when each step is the last of its process', async () => {
    const store = await restore();
    let lostProcesses = 0;
    for (const task of TASK_NAMES) {
      for (let isDone = false; !isDone; ) {
        const proxy = await ownProxy(store.redis);
        const lost = proxy.dropReply('migrate', 'refuse').then(() => false);
        // The app that is cut off gives up soon, so that it does not hold up the end of the test.
        const stats = store.open(proxy, { sendTimeout: 2 }).taskNamed(task).stats();
        isDone = await Promise.race([lost, stats.then(Boolean)]);
        if (!isDone) lostProcesses++;
      }
    }
    await expectTheSame(store);
    expect(lostProcesses).toBeGreaterThan(TASK_NAMES.length);
  });

  test('when several callers and a worker make it at once', async () => {
    const store = await restore();
    const look = (app) => Promise.all(TASK_NAMES.map((task) => app.taskNamed(task).stats()));
    await Promise.all([...range(4).map(() => look(store.open())), serve(store)]);
    await expectRunsOnce(store);
  });
});
