import { describe, expect, test } from 'vitest';
import { readState } from '../support/audit.js';
import { setClock } from '../support/clock.js';
import { BUFFERS, decline, drain, HELD, HOUR_MS, ONE_KEY, startTask, untilEmpty } from '../support/engine.js';
import { gate, makeApp, range, recorder, sendAll, startWorker, testPrefix, useRedis } from '../support/harness.js';
import { ownRedis } from '../support/servers.js';
import { caller, EMPTY, echo, makeProxy } from '../support/stage.js';

const redis = useRedis();

/** More requests than a steering call deals with in one step. */
const MANY = 2_500;

const BACKLOGS = [
  ['waiting', {}, {}],
  ['waiting under a key', ONE_KEY, {}],
  ['delayed', {}, { countdown: 600 }],
];

/** Matches the command at this place, from 1, among those about a task. */
function nthCommand(taskName, place) {
  let count = 0;
  return ({ args }) => args.some((arg) => arg.includes(`{${taskName}}`)) && ++count === place;
}

/** Makes a call on a task, and cuts its caller off for good once Redis has run `steps` commands of it. */
async function cutOff(taskName, steps, call) {
  const proxy = await makeProxy(redis);
  const app = makeApp(proxy, { sendTimeout: 1 });
  await app.connect();
  const cut = proxy.dropReply(nthCommand(taskName, steps), 'refuse');
  await Promise.race([cut, call(app.taskNamed(taskName)).catch(() => {})]);
  proxy.refuse();
}

describe('purge()', () => {
  test.each(BACKLOGS)('that is cut off leaves each request purged or still %s', async (_, options, callOptions) => {
    const app = makeApp(redis);
    const stages = range(4, 1).map((steps) => {
      const seen = recorder();
      return { steps, seen, task: app.batches(`task${steps}`, { ...HELD, acksLate: true, ...options }, seen.handler) };
    });
    await startWorker(app);
    for (const { steps, seen, task } of stages) {
      const group = await sendAll(task, range(MANY), callOptions);
      await expect.poll(() => task.status()).toMatchObject({ keys: options.groupBy ? 1 : 0 });
      await cutOff(task.name, steps, (byName) => byName.purge());
      const { waiting, delayed, running, dead } = await task.stats();
      expect({ running, dead }).toEqual({ running: 0, dead: 0 });
      expect(await group.progress()).toMatchObject({ pending: waiting + delayed, revoked: MANY - waiting - delayed });

      await setClock(redis.client, `${testPrefix()}:{${task.name}}:`, HOUR_MS);
      await drain(task);
      const results = await group.settled({ timeout: 10 });
      expect(seen.values()).toEqual(range(MANY).filter((value) => results[value].state !== 'REVOKED'));
      expect(seen.values()).toHaveLength(waiting + delayed);
    }
  });

  test.each(BACKLOGS)('ends all that was %s when it began, and nothing sent since', async (_, options, callOptions) => {
    const proxy = await makeProxy(redis);
    const { task, values } = await startTask(redis, { ...HELD, ...options });
    const old = await sendAll(task, range(MANY), callOptions);
    const holding = proxy.holdBack(nthCommand('task', 2));
    const purging = caller(proxy).purge();
    await Promise.race([holding, purging]);
    await sendAll(task, range(3, MANY));
    await task.applyAsync([MANY + 3], { countdown: 300 });
    proxy.cut();
    expect(await purging).toBe(MANY);
    expect(await old.progress()).toMatchObject({ revoked: MANY });
    await drain(task);
    expect(values()).toEqual(range(3, MANY));
    expect(await task.stats()).toMatchObject({ ...EMPTY, delayed: 1 });
  });

  test.each(BUFFERS)('leaves a running batch alone, and ends a retry that waits, %s', async (_, buffer) => {
    const busy = gate();
    const { task, values } = await startTask(redis, { flushEvery: 1, ...buffer }, async ([request]) => {
      if (request.args[0] === 'retried') return request.retry({ countdown: 600 });
      await busy.opened;
      request.resolve('done');
    });
    const [retried, running] = (await sendAll(task, ['retried', 'running'])).results;
    await expect.poll(values).toHaveLength(2);
    await expect.poll(() => task.stats()).toMatchObject({ delayed: 1, running: 1 });
    expect(await task.purge()).toBe(1);
    busy.open();
    expect(await running.get()).toBe('done');
    expect(await retried.state()).toBe('REVOKED');
  });
});

test.each(BUFFERS)('revoke() keeps the order of the rest, and leaves no batch short, %s', async (_, buffer) => {
  const group = await sendAll(caller(redis), range(13));
  for (const value of [0, 6, 12]) expect(await group.results[value].revoke()).toBe(true);
  const { task, batches } = await startTask(redis, { flushEvery: 5, exclusive: true, ...buffer });
  await drain(task);
  expect(batches.map(({ values }) => values.join())).toEqual(['1,2,3,4,5', '7,8,9,10,11']);
});

describe('replaying all dead letters', () => {
  async function failAll() {
    const staged = await startTask(redis, { flushEvery: 500, exclusive: true }, decline);
    await (await sendAll(staged.task, range(MANY))).settled();
    return staged;
  }

  test('replays each once and in order, though they fail again meanwhile', async () => {
    const { task, values } = await failAll();
    expect(await task.deadLetters.retry('all')).toEqual({ retried: MANY, skipped: 0 });
    await untilEmpty(task);
    expect(values()).toEqual([...range(MANY), ...range(MANY)]);
  });

  test('leaves each a letter or waiting, if it is cut off', async () => {
    const { task } = await failAll();
    await task.pause();
    for (const steps of [1, 2]) {
      await cutOff('task', steps, (byName) => byName.deadLetters.retry('all'));
      const { waiting, dead, running } = await task.stats();
      expect([waiting + dead, running]).toEqual([MANY, 0]);
    }
    expect((await task.stats()).waiting).toBeGreaterThan(0);
  });
});

/** Leaves the task named "task" with a dead letter, three waiting requests and a delayed one, and no worker. */
async function stageBacklog(server, options = {}) {
  const { task, worker } = await startTask(server, { ...HELD, ...options }, decline);
  await task.applyAsync([0], { id: 'failed' });
  await drain(task);
  await task.delayMany(range(3), (value) => ({ args: [value], id: `waiting-${value}` }));
  await task.applyAsync([0], { id: 'delayed', countdown: 600 });
  await expect.poll(() => task.status()).toMatchObject({ keys: options.groupBy ? 1 : 0 });
  await worker.stop();
  return task;
}

/** Each steering call, with what `status()` says after it and the calls before it. */
const STEERING = [
  [(task) => task.result('delayed').revoke(), { delayed: 0 }],
  [(task) => task.flush(), { flushIn: 0 }],
  [(task) => task.pause(), { paused: true }],
  [(task) => task.resume(), { paused: false }],
  [(task) => task.result('waiting-1').revoke(), { waiting: 2 }],
  [(task) => task.purge(), { waiting: 0 }],
  [(task) => task.deadLetters.retry('all'), { waiting: 1, dead: 0 }],
];

test.each(BUFFERS)('every steering call works on a full Redis, %s', async (_, buffer) => {
  const full = await ownRedis();
  const task = await stageBacklog(full, buffer);
  await full.client.config('SET', 'maxmemory', 1);
  for (const [call, status] of STEERING) {
    await call(task);
    expect(await task.status()).toMatchObject(status);
  }
});

describe.each([
  ['is connected', (app) => app.connect()],
  ['has yet to connect', () => {}],
])('close() on an app that %s', (_, prepare) => {
  async function callAndClose(call) {
    const app = makeApp(redis);
    await prepare(app);
    const [value] = await Promise.all([call(app.taskNamed('task'), app), app.close()]);
    return value;
  }

  test('finishes a steering call that was just made', async () => {
    const task = await stageBacklog(redis);
    for (const [call, status] of STEERING) {
      await callAndClose(call);
      expect(await task.status()).toMatchObject(status);
    }
  });

  test('finishes a purge of many steps', async () => {
    await sendAll(caller(redis), range(MANY));
    expect(await callAndClose((task) => task.purge())).toBe(MANY);
  });

  test('finishes a read or a removal that was just asked for', async () => {
    const failed = (await stageBacklog(redis)).result('failed');
    expect(await callAndClose((task) => task.status())).toMatchObject({ waiting: 3 });
    expect(await callAndClose((task) => task.result('failed').state())).toBe('FAILURE');
    expect(await callAndClose((task) => task.deadLetters.list())).toMatchObject({ items: [{ id: 'failed' }] });
    expect(await callAndClose((_, app) => app.taskNames())).toEqual(['task']);
    expect(await callAndClose((task) => task.deadLetters.remove('all'))).toBe(1);
    await callAndClose((task) => task.result('failed').forget());
    expect(await failed.state()).toBe('PENDING');
  });
});

describe.each([
  ['is connected', false],
  ['is reconnecting', true],
])('a started worker that %s serves', (_, isAway) => {
  /** Calls `add` with the app of a started worker, and gives what it returns. */
  async function addLate(add) {
    const proxy = await makeProxy(redis);
    const staged = await startTask(proxy, { flushEvery: 1 });
    if (isAway) proxy.refuse();
    await expect.poll(() => staged.worker.isHealthy).toBe(!isAway);
    add(staged.app);
    proxy.restore();
    return staged;
  }

  test.each([
    ['a plain task', (app) => app.task('late', {}, (value) => value)],
    ['a keyed batch task', (app) => app.batches('late', { flushEvery: 1, ...ONE_KEY }, echo)],
  ])('%s that is defined then', async (_, add) => {
    const { worker } = await addLate(add);
    const late = makeApp(redis).taskNamed('late');
    expect(await (await late.delay(1)).get({ timeout: 10 })).toBe(1);
    expect(worker.tasks).toEqual(['task', 'late']);
    await expect.poll(() => late.status()).toMatchObject({ workers: [{ id: worker.id }] });
  });

  test('a schedule that is defined then', async () => {
    const { values } = await addLate((app) => app.schedule('late', { task: 'task', args: ['tick'], every: 0.1 }));
    await expect.poll(values, { timeout: 10_000 }).toContain('tick');
  });
});

test('a handler that is given after start() is served, unless the tasks option leaves its task out', async () => {
  const app = makeApp(redis);
  app.task('task', {}, () => {});
  const declared = app.task('declared', {});
  const [narrow, wide] = [await startWorker(app, { tasks: ['task'] }), await startWorker(app)];
  const result = await declared.delay(1);
  declared.handle((value) => value);
  expect(await result.get({ timeout: 10 })).toBe(1);
  expect([narrow.tasks, wide.tasks]).toEqual([['task'], ['task', 'declared']]);
});

test('purge() ends the rest of a stream entry that a batch has begun', async () => {
  const { task, sizes } = await startTask(redis, { flushEvery: 7, flushInterval: 3_600 });
  const group = await sendAll(task, range(10));
  await expect.poll(sizes).toEqual([7]);
  expect(await task.purge()).toBe(3);
  expect((await group.settled()).slice(6).map(({ state }) => state)).toEqual(['SUCCESS', ...Array(3).fill('REVOKED')]);
});

test("any number of flushes leaves the task's clock with Redis's", async () => {
  const task = caller(redis);
  await Promise.all(range(5_000).map(() => task.flush()));
  const result = await task.applyAsync([], { countdown: 60 });
  expect(await readState(redis.client, `${testPrefix()}:{task}:`, 'clockOffset')).toBeNull();
  expect((await result.peek()).stage).toBe('delayed');
});

test('a task that is paused before its first call is listed', async () => {
  await makeApp(redis).taskNamed('task').pause();
  expect(await makeApp(redis).taskNames()).toEqual(['task']);
});
