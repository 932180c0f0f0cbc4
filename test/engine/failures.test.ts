import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { ONE_KEY, startTask, untilEmpty } from '../support/engine.js';
import { range, sendAll, testPrefix, useRedis } from '../support/harness.js';
import { spawnWorker } from '../support/processes.js';
import { caller, EMPTY, echo, outcomes } from '../support/stage.js';

const redis = useRedis();

describe('an error that quotes its whole batch is stored once', () => {
  const COUNT = 2_000;
  // A dead letter takes about 200 bytes beside its request. The rest is for the request's result.
  const MOST_BYTES_EACH = 400;

  async function storedBytes() {
    const keys = await redis.client.keys(`${testPrefix()}:*`);
    const sizes = await Promise.all(keys.map((key) => redis.client.memory('USAGE', key, 'SAMPLES', 0)));
    return sizes.reduce((total, size) => total + size, 0);
  }

  const errorOf = (requests) => new Error(`deadlock in INSERT INTO rows VALUES ${requests.map(({ args }) => args[0])}`);
  const throwing = (requests) => Promise.reject(errorOf(requests));
  const rejectingEach = (requests) => {
    const error = errorOf(requests);
    for (const request of requests) request.reject(error);
  };

  test.each([
    ['it is thrown', {}, throwing, { dead: COUNT }],
    ['each request is rejected with it', {}, rejectingEach, { dead: COUNT }],
    ['the task has keys', ONE_KEY, throwing, { dead: COUNT }],
    ['the task has ignoreResult', { ignoreResult: true }, throwing, { dead: COUNT }],
    ['the requests have their own ids', {}, throwing, { dead: COUNT }, (row) => ({ id: `row-${row}` })],
    ['the requests wait for a retry', { autoRetry: true, retryDelay: 600 }, throwing, { delayed: COUNT }],
    ['the retries are spent', { autoRetry: true, maxRetries: 1, retryDelay: 0 }, throwing, { dead: COUNT }],
  ])('when %s', async (_, options, handler, ended, optionsOf = () => ({})) => {
    const task = caller(redis);
    const group = await task.delayMany(range(COUNT), (row) => ({
      args: [`(${row}, '${'x'.repeat(80)}')`],
      ...optionsOf(row),
    }));
    const requestBytes = await storedBytes();
    await startTask(redis, { flushEvery: 500, flushInterval: 0.1, ...options }, handler);
    await expect.poll(() => task.stats()).toMatchObject({ ...EMPTY, ...ended });
    expect(((await storedBytes()) - requestBytes) / COUNT).toBeLessThan(MOST_BYTES_EACH);
    const { error } = (await task.deadLetters.get(group.ids.at(-1))) ?? (await group.results.at(-1).peek());
    expect(error.message).toContain('deadlock in INSERT');
  });

  test('and stays readable until the last of its letters is gone', async () => {
    const { task } = await startTask(redis, { flushEvery: 3 }, throwing);
    const group = await sendAll(task, range(3));
    await group.settled();
    await task.pause();
    await task.deadLetters.remove([group.ids[0]]);
    await task.deadLetters.retry([group.ids[1]]);
    const message = 'deadlock in INSERT INTO rows VALUES 0,1,2';
    expect((await task.deadLetters.list()).items).toMatchObject([{ args: [2], error: { message } }]);
    await task.deadLetters.remove('all');
    await expect(group.results[0].get()).rejects.toThrow(message);
  });
});

describe('splitOnError', () => {
  const SPLITTING = { flushEvery: 500, flushInterval: 0.05, splitOnError: true, retryDelay: 0.01, retryBackoff: false };

  /** Sends 500 rows to a handler that inserts all of its rows, or throws if `isRefused` says so. */
  async function insert(options, isRefused) {
    const group = await sendAll(caller(redis), range(500));
    const staged = await startTask(redis, { ...SPLITTING, ...options }, (requests) => {
      if (isRefused(requests)) throw new Error('the insert failed');
      echo(requests);
    });
    await untilEmpty(staged.task);
    return { ...staged, group };
  }

  test.each([
    ['with autoRetry', { autoRetry: true }],
    ['with autoRetry, under a key', { autoRetry: true, ...ONE_KEY }],
    ['without retries', {}],
  ])('stops splitting when the database is down, %s', async (_, options) => {
    const { task, batches } = await insert(options, () => true);
    expect(batches.length).toBeLessThan(400);
    expect(await task.stats()).toMatchObject({ dead: 500 });
  });

  test('loses no row to an outage that ends before the retries do', async () => {
    const { group } = await insert({ autoRetry: true }, (requests) => requests.some(({ retries }) => retries < 2));
    expect(await outcomes(group)).toEqual(range(500));
  });

  describe.each([
    ['with autoRetry', { autoRetry: true }],
    ['without retries', {}],
  ])('%s, fails just the bad rows', (_, options) => {
    test.each([
      ['the first ten', range(10)],
      ['ten across the middle', range(10, 245)],
      ['the first ten and the last ten', [...range(10), ...range(10, 490)]],
      ['one in every ten', range(50).map((n) => n * 10)],
    ])('when they are %s', async (_, bad) => {
      const { group } = await insert(options, (requests) => requests.some(({ args }) => bad.includes(args[0])));
      const failed = (await outcomes(group)).flatMap((outcome, row) => (outcome === row ? [] : row));
      expect(failed).toEqual(bad);
    });
  });
});

test('a worker with a 256 MB heap drains 600,000 requests of a task with flushEvery: Infinity', async () => {
  const task = caller(redis);
  await sendAll(task, range(600_000));
  vi.stubEnv('NODE_OPTIONS', '--max-old-space-size=256');
  onTestFinished(() => vi.unstubAllEnvs());
  const setup = ({ app, tell }) =>
    app.batches('task', { flushEvery: Infinity, flushInterval: 0.1 }, async (requests) => {
      // Long enough for the worker to fill its other slots, if it will.
      await new Promise((resolve) => setTimeout(resolve, 500));
      tell(requests.length);
    });
  const worker = spawnWorker(redis, setup);
  const count = () => worker.told.reduce((total, size) => total + size, 0);
  const drained = vi.waitUntil(() => count() >= 600_000, 50_000).then(() => 'drained');
  expect(await Promise.race([drained, worker.exited])).toBe('drained');
  await untilEmpty(task);
  expect(count()).toBe(600_000);
  expect(Math.max(...worker.told)).toBeLessThanOrEqual(100_000);
  expect(await task.stats()).toMatchObject(EMPTY);
});

describe('splitOnError, when most rows are bad,', () => {
  const importRows = (isBad) =>
    startTask(redis, { flushEvery: 200, splitOnError: true }, (requests) => {
      const bad = requests.find(({ args }) => isBad(args[0]));
      if (bad) throw new RangeError(`bad row ${bad.args[0]}`);
      echo(requests);
    });

  test('finds the few good ones at the end', async () => {
    const { task } = await importRows((row) => row < 197);
    const results = await (await sendAll(task, range(200))).settled();
    expect(results.map(({ value, error }) => value ?? error.message)).toEqual(
      range(200).map((row) => (row < 197 ? `bad row ${row}` : row)),
    );
  });

  test("gives no row another's error as its own", async () => {
    const { task, batches } = await importRows(() => true);
    const results = await (await sendAll(task, range(200))).settled();
    const borrowed = results.filter(({ error }, row) => error.message !== `bad row ${row}`);
    expect(borrowed.length).toBeGreaterThan(100);
    for (const { error } of borrowed) expect(error.message).toMatch(/^splitting stopped/);
    expect(batches).toHaveLength(52);
  });
});

test('at the time limit, the parts of a split that have not started fail too, while the handler hangs', async () => {
  const { task } = await startTask(redis, { flushEvery: 8, splitOnError: true, timeLimit: 0.1 }, (requests) => {
    if (requests.length === 8) throw new Error('one is bad');
    return new Promise(() => {});
  });
  const results = await (await sendAll(task, range(8))).settled();
  expect(results.map(({ error }) => error.name)).toEqual(Array(8).fill('TimeLimitError'));
});
