import { ClosedError, TimeoutError } from 'sheaf';
import { describe, expect, test } from 'vitest';
import { setClock } from '../support/clock.js';
import {
  baseOf,
  gate,
  keysOf,
  makeApp,
  range,
  recorder,
  sendAll,
  serve,
  startWorker,
  testPrefix,
  useRedis,
} from '../support/harness.js';

const redis = useRedis();
const echo = (requests) => {
  for (const request of requests) request.resolve(request.args[0]);
};

describe('tasks', () => {
  test('a plain task returns its result, and sees its request', async () => {
    const app = makeApp(redis);
    const add = app.task('add', {}, function (x, y) {
      return [x + y, this.request.kwargs, this.signal.aborted];
    });
    await startWorker(app);
    expect(await (await add.applyAsync([1, 2], { kwargs: { round: true } })).get()).toEqual([
      3,
      { round: true },
      false,
    ]);
  });

  test('a task that one process only declares is run by another', async () => {
    const declared = makeApp(redis).batches('task', { flushEvery: 1 });
    const result = await declared.delay('hello');
    await serve(redis, { flushEvery: 1 }, echo);
    expect(await makeApp(redis).taskNamed('task').result(result.id).get()).toBe('hello');
  });

  test('any name is safe, and tasks with like names stay apart', async () => {
    const names = ['a', 'a}:stream', '{a}', '%7Ba%7D', 'a b\n*', '日本語', '__proto__'];
    const app = makeApp(redis);
    const tasks = names.map((name) => app.task(name, {}, () => name));
    await startWorker(app);
    expect(await Promise.all(tasks.map(async (task) => (await task.delay()).get()))).toEqual(names);
    expect(await makeApp(redis).taskNames()).toEqual(names.toSorted());
  });

  test('a worker serves only the tasks that it is given', async () => {
    const app = makeApp(redis);
    const [served, other] = ['served', 'other'].map((name) => app.task(name, {}, () => name));
    app.task('declared', {});
    await startWorker(app, { tasks: [served] });
    expect(await (await served.delay()).get()).toBe('served');
    await expect((await other.delay()).get({ timeout: 0.1 })).rejects.toThrow('The task has no worker');
    await expect(startWorker(app, { tasks: ['servd'] })).rejects.toThrow('Did you mean "served"?');
    await expect(startWorker(app, { tasks: ['declared'] })).rejects.toThrow('no handler');
  });
});

describe('delayMany()', () => {
  test('a source that stalls does not hold back what it has given', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 1 }, seen.handler);
    async function* source() {
      yield 1;
      await expect.poll(() => seen.values()).toEqual([1]);
      yield 2;
    }
    expect(await sendAll(task, source())).toMatchObject({ accepted: 2, duplicates: 0 });
  });

  test('a bad value stops it there, and the error says what was sent', async () => {
    const task = makeApp(redis).batches('task', {});
    const error = await sendAll(task, [...range(2500), new Map(), 'after']).catch((error) => error);
    expect(error).toMatchObject({ name: 'EncodeError', sent: { accepted: 2500 } });
    expect(await task.stats()).toMatchObject({ waiting: 2500 });
    await expect(task.delayMany([1], (n) => [n])).rejects.toThrow('({ args: [value] })');
  });

  test('the group gives values, outcomes and progress in the order sent', async () => {
    const task = await serve(redis, { flushEvery: 3, flushInterval: 3600 }, (requests) => {
      requests[1].reject(new Error('second'));
      echo(requests);
    });
    const group = await sendAll(task, range(4));
    await expect(group.get()).rejects.toThrow('second');
    expect(await group.progress()).toEqual({ total: 4, pending: 1, succeeded: 2, failed: 1, revoked: 0 });
    await group.results[3].revoke();
    expect(await group.settled()).toMatchObject([
      { value: 0 },
      { state: 'FAILURE' },
      { value: 2 },
      { state: 'REVOKED' },
    ]);
    expect(await (await sendAll(task, [])).get()).toEqual([]);
  });
});

describe("a caller's id", () => {
  test('is accepted once, from any process, before and after its request runs', async () => {
    const seen = recorder(echo);
    const task = await serve(redis, { flushEvery: 3 }, seen.handler);
    const id = 'invoice "7" é.0a';
    const calls = await Promise.all(range(4).map(() => makeApp(redis).sendTask('task', ['first'], { id })));
    expect(calls.filter((call) => !call.duplicate)).toHaveLength(1);
    const group = await task.delayMany(['a', id, 'a', 'b'], (id) => ({ args: [id], id }));
    expect(group).toMatchObject({ accepted: 2, duplicates: 2 });
    expect(await group.get()).toEqual(['a', 'first', 'a', 'b']);
    expect(await task.applyAsync(['again'], { id })).toMatchObject({ duplicate: true });
    expect(seen.values()).toEqual(['first', 'a', 'b']);
  });

  test('is held for as long as its request waits, and is free resultExpires after it ends', async () => {
    const app = makeApp(redis, { resultExpires: 600 });
    const task = app.batches('task', { flushEvery: 1 }, echo);
    const sendAgain = async () => (await task.applyAsync([2], { id: 'a' })).duplicate;
    const result = await task.applyAsync([1], { id: 'a' });
    await setClock(redis.client, baseOf('task'), 1_000_000);
    expect(await sendAgain()).toBe(true);
    await startWorker(app);
    await result.get();
    await setClock(redis.client, baseOf('task'), 1_500_000);
    expect(await sendAgain()).toBe(true);
    await setClock(redis.client, baseOf('task'), 1_600_000);
    expect(await sendAgain()).toBe(false);
  });
});

describe('results', () => {
  test('10,000 waiting calls need no more connections than one', async () => {
    const task = makeApp(redis).batches('task', {});
    const connections = async () => (await redis.client.client('LIST')).trim().split('\n').length;
    const { results } = await sendAll(task, range(10_000));
    const waits = [results[0].get()];
    await expect.poll(() => redis.client.pubsub('CHANNELS', `${testPrefix()}:*`)).toHaveLength(1);
    const forOne = await connections();
    waits.push(...results.slice(1).map((result) => result.get()));
    await task.stats();
    expect(await connections()).toBeLessThanOrEqual(forOne);
    await serve(redis, { flushEvery: 100 }, echo);
    expect(await Promise.all(waits)).toEqual(range(10_000));
  });

  test('a result goes at resultExpires, even while one that shares its hash stays', async () => {
    const app = makeApp(redis, { resultExpires: 1 });
    const task = app.batches('task', { flushEvery: 1 }, echo);
    await startWorker(app);
    const [early, late] = (await task.delayMany([0, 0.8], (countdown) => ({ args: [countdown], countdown }))).results;
    await late.get();
    await expect.poll(() => early.state()).toBe('PENDING');
    await expect.poll(async () => (await keysOf(redis, 'task')).filter((key) => key.startsWith('result:'))).toEqual([]);
  });

  test('forget() deletes one result', async () => {
    const group = await sendAll(await serve(redis, { flushEvery: 2 }, echo), range(2));
    await group.get();
    await group.results[0].forget();
    expect(await Promise.all(group.results.map((result) => result.ready()))).toEqual([false, true]);
  });

  test('with ignoreResult nothing is stored and get() rejects, unless the call says otherwise', async () => {
    const task = await serve(redis, { flushEvery: 3, ignoreResult: true }, echo);
    const [ignored, byName] = [await task.delay(1), await makeApp(redis).sendTask('task', [2])];
    await expect(ignored.get()).rejects.toThrow('ignoreResult');
    await expect(byName.get()).rejects.toThrow('ignoreResult');
    expect(await (await task.applyAsync([3], { ignoreResult: false })).get()).toBe(3);
    expect(await ignored.state()).toBe('PENDING');
  });

  test('trackStarted shows STARTED while a request runs', async () => {
    const [started, held] = [gate(), gate()];
    const task = await serve(redis, { flushEvery: 1, trackStarted: true }, () => {
      started.open();
      return held.opened;
    });
    const result = await task.delay();
    await started.opened;
    expect(await result.state()).toBe('STARTED');
    await expect(result.get({ timeout: 0 })).rejects.toThrow('It is running');
    held.open();
    await result.get();
    expect(await result.get({ timeout: 0 })).toBeUndefined();
  });

  test('a wait ends at its timeout, its signal, or the closing of the app', async () => {
    const app = makeApp(redis);
    const result = await app.sendTask('task');
    await expect(result.get({ timeout: 0.05 })).rejects.toBeInstanceOf(TimeoutError);
    await expect(result.get({ signal: AbortSignal.timeout(20) })).rejects.toBeInstanceOf(DOMException);
    const waiting = result.get().catch((error) => error);
    await app.close();
    expect(await waiting).toBeInstanceOf(ClosedError);
    await expect(app.sendTask('task')).rejects.toBeInstanceOf(ClosedError);
  });
});

test('close() finishes the calls that nobody awaited', async () => {
  const app = makeApp(redis);
  const task = app.batches('task', {});
  for (const n of range(5000)) void task.delay(n);
  void sendAll(task, range(20_000));
  await app.close();
  expect(await makeApp(redis).taskNamed('task').stats()).toMatchObject({ waiting: 25_000 });
});
