import { once } from 'node:events';
import { MaxRetriesError, Retry, RevokedError, TimeLimitError } from 'sheaf';
import { describe, expect, test } from 'vitest';
import { z } from 'zod';
import { enqueue } from '../../dist/store/scripts.js';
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
  useRedis,
} from '../support/harness.js';
import { runScript } from '../support/scripts.js';

const redis = useRedis();
const states = async (group) => (await group.settled()).map((result) => result.state);
const boom = () => {
  throw new Error('boom');
};

describe('outcomes', () => {
  test('each request gets its own, the first stands, and open ones succeed with no value', async () => {
    const task = await serve(redis, { flushEvery: 3 }, ([first, second]) => {
      first.resolve('yes');
      first.reject(new Error('ignored'));
      second.reject(Object.assign(new RangeError('no'), { code: 550 }));
      return 'not a result';
    });
    const [first, second, third] = (await sendAll(task, range(3))).results;
    expect(await first.get()).toBe('yes');
    await expect(second.get()).rejects.toMatchObject({ name: 'RangeError', message: 'no', code: 550 });
    expect(await third.peek()).toEqual({ state: 'SUCCESS' });
  });

  test('a throw at request 4 of 10 keeps 3 successes and makes 7 dead letters', async () => {
    const task = await serve(redis, {}, (requests) => {
      for (const request of requests) request.resolve(request.args[0] === 3 ? boom() : 'sent');
    });
    expect(await states(await sendAll(task, range(10)))).toEqual([
      ...Array(3).fill('SUCCESS'),
      ...Array(7).fill('FAILURE'),
    ]);
    const { items } = await task.deadLetters.list();
    expect(items.map((letter) => letter.args[0])).toEqual([9, 8, 7, 6, 5, 4, 3]);
    expect(items[0]).toMatchObject({
      mayHaveRun: false,
      error: { message: 'boom', stack: expect.stringContaining('boom') },
    });
  });

  test.each([
    ['text', 'text'],
    [undefined, 'undefined'],
    [{ status: 503 }, '{ status: 503 }'],
    [{ message: 'like an error' }, 'like an error'],
    [Object.create(null), '[Object: null prototype] {}'],
    [new Error('half \ud83d pair'), 'half \ud83d pair'],
  ])('a thrown value is recorded sensibly (%#)', async (thrown, message) => {
    const task = await serve(redis, { flushEvery: 1 }, () => Promise.reject(thrown));
    await expect((await task.delay()).get()).rejects.toMatchObject({ name: 'Error', message });
  });

  test('an outcome after the handler has ended is logged', async () => {
    const task = await serve(redis, { flushEvery: 1 }, ([request]) => void setTimeout(() => request.reject('late')));
    expect(await (await task.delay()).get()).toBeUndefined();
    await expect.poll(() => task.app.logged).toEqual([expect.stringContaining('Is an await missing?')]);
  });

  test('a result that cannot be encoded stays a success, and get() says why', async () => {
    const task = await serve(redis, { flushEvery: 1 }, ([request]) => request.resolve({ rows: [new Map()] }));
    const result = await task.delay();
    await expect(result.get()).rejects.toThrow('result.rows[0] is a Map instance');
    expect(await result.state()).toBe('SUCCESS');
    expect(await task.stats()).toMatchObject({ dead: 0 });
  });

  test('outcomes are stored at a checkpoint, and soon even without one', async () => {
    const [checked, done] = [gate(), gate()];
    const task = await serve(redis, { flushEvery: 3 }, async ([first, second], { checkpoint }) => {
      first.resolve(1);
      await checkpoint();
      checked.open(await task.result(first.id).state());
      second.resolve(2);
      await done.opened;
    });
    const { results } = await sendAll(task, range(3));
    expect(await checked.opened).toBe('SUCCESS');
    expect(await results[1].get()).toBe(2);
    expect(await task.stats()).toMatchObject({ running: 1 });
    done.open();
  });

  test('a batch of 10,000 failures settles whole', async () => {
    const task = await serve(redis, { flushEvery: 10_000 }, boom);
    expect(new Set(await states(await sendAll(task, range(10_000))))).toEqual(new Set(['FAILURE']));
    await expect.poll(() => task.stats()).toMatchObject({ dead: 10_000, running: 0 });
  });

  test.each(['{broken', '[]\t{broken', '"no list"'])(
    'a stored request that cannot be decoded becomes a dead letter by itself (%j)',
    async (text) => {
      const seen = recorder();
      const app = makeApp(redis);
      const task = app.batches('task', { flushEvery: 3 }, seen.handler);
      await task.delay('before');
      await runScript(redis, enqueue, { caller: 'test', number: 1, runs: [{ count: 1, lines: `id\tf\t${text}` }] });
      const last = await task.delay('after');
      await startWorker(app);
      await last.get();
      expect(seen.batches).toMatchObject([{ values: ['before', 'after'] }]);
      const { items } = await task.deadLetters.list();
      expect(items).toMatchObject([{ error: { name: 'DecodeError' }, raw: text }]);
    },
  );
});

describe('retries', () => {
  test('request.retry() runs it again with its arguments, until maxRetries', async () => {
    const attempts = [];
    const task = await serve(redis, { flushEvery: 1, maxRetries: 2, retryDelay: 0.01 }, ([request]) => {
      attempts.push([request.retries, request.args[0].n++, request.kwargs, request.enqueuedAt.getTime()]);
      request.retry({ error: new Error('later') });
    });
    await expect((await task.applyAsync([{ n: 0 }], { kwargs: { a: 1n } })).get()).rejects.toThrow('later');
    expect(attempts).toEqual(range(3).map((retries) => [retries, 0, { a: 1n }, attempts[0][3]]));
  });

  test('a thrown Retry retries the open requests, and shows as RETRY', async () => {
    const task = await serve(redis, { flushEvery: 2 }, ([first]) => {
      first.resolve();
      throw new Retry({ countdown: 3600 });
    });
    const { results } = await sendAll(task, range(2));
    await results[0].get();
    expect(await results[1].state()).toBe('RETRY');
    expect(await task.stats()).toMatchObject({ delayed: 1, running: 0 });
  });

  test('with no retries left and no error given, the failure is MaxRetriesError', async () => {
    const task = await serve(redis, { flushEvery: 1, maxRetries: 0 }, ([request]) => request.retry());
    await expect((await task.delay()).get()).rejects.toBeInstanceOf(MaxRetriesError);
  });

  test('autoRetry follows its predicate, and waits double with jitter', async () => {
    const options = { flushEvery: 1, retryDelay: 0.04, autoRetry: (error) => error.message === 'busy' };
    const task = await serve(redis, options, ([request]) => Promise.reject(new Error(request.args[0])));
    const waits = [];
    task.worker.on('requestRetry', (event) => waits.push(event.countdown / 0.04 / 2 ** event.retries));
    await (await sendAll(task, ['busy', 'bad'])).settled();
    expect(waits).toHaveLength(3);
    for (const wait of waits) expect(wait).toSatisfy((ratio) => ratio >= 1 && ratio <= 1.26);
  });

  test('a retry keeps its age, so it does not wait a second flushInterval', async () => {
    const task = await serve(redis, { flushInterval: 3600 }, ([request]) => {
      if (request.retries === 0) request.retry({ countdown: 0 });
    });
    const result = await task.delay();
    await setClock(redis.client, baseOf('task'), 3_000_000);
    await task.flush();
    await expect.poll(() => result.state()).toBe('RETRY');
    expect((await task.status()).flushIn).toSatisfy((seconds) => seconds > 500 && seconds <= 600);
    await setClock(redis.client, baseOf('task'), 3_600_000);
    await result.get();
  });

  test('release() spends no retry and keeps the place in the order', async () => {
    const seen = recorder((requests) => {
      if (seen.batches.length === 1) for (const request of requests.slice(1)) request.release();
    });
    const task = await serve(
      redis,
      { flushEvery: 3, flushInterval: 0.2, maxRetries: 0, exclusive: true },
      seen.handler,
    );
    await (await sendAll(task, range(5))).get();
    expect(seen.batches.map((batch) => batch.values)).toEqual([[0, 1, 2], [1, 2, 3], [4]]);
  });
});

describe('splitOnError', () => {
  const allOrNothing = (bad) => recorder((requests) => void (requests.some(({ args }) => args[0] === bad) && boom()));

  test('one bad row in 1,000 costs about 20 more calls, and fails alone', async () => {
    const seen = allOrNothing(617);
    const task = await serve(redis, { flushEvery: 1000, splitOnError: true }, seen.handler);
    const results = await states(await sendAll(task, range(1000)));
    expect(results.flatMap((state, n) => (state === 'FAILURE' ? n : []))).toEqual([617]);
    expect(seen.batches.length).toBeLessThanOrEqual(21);
  });

  test('with autoRetry: true it splits first, and retries the single request', async () => {
    const seen = allOrNothing(0);
    const options = {
      flushEvery: 4,
      flushInterval: 0.2,
      splitOnError: true,
      autoRetry: true,
      maxRetries: 1,
      retryDelay: 0,
    };
    await (await sendAll(await serve(redis, options, seen.handler), range(4))).settled();
    expect(seen.batches.map((batch) => batch.values)).toEqual([[0, 1, 2, 3], [0, 1], [0], [1], [2, 3], [0]]);
  });

  test('an autoRetry predicate comes before a split', async () => {
    const seen = allOrNothing(0);
    const options = {
      flushEvery: 2,
      splitOnError: true,
      autoRetry: () => true,
      maxRetries: 1,
      retryDelay: 0,
      retryBackoff: false,
    };
    await (await sendAll(await serve(redis, options, seen.handler), range(2))).settled();
    expect(seen.sizes()).toEqual([2, 2]);
  });

  test('splits share one timeLimit, and those that never started are not marked as maybe run', async () => {
    const task = await serve(redis, { flushEvery: 2, splitOnError: true, timeLimit: 0.1 }, (requests, { signal }) =>
      requests.length > 1 ? boom() : once(signal, 'abort'),
    );
    await (await sendAll(task, range(2))).settled();
    expect((await task.deadLetters.list()).items).toMatchObject([
      { args: [1], mayHaveRun: false, error: { name: 'TimeLimitError' } },
      { args: [0], mayHaveRun: true, error: { name: 'TimeLimitError' } },
    ]);
  });
});

describe('timeLimit', () => {
  test('a handler that ignores its signal fails on time, and holds its lock until it returns', async () => {
    const stuck = gate();
    const seen = recorder(([request]) => request.args[0] === 0 && stuck.opened);
    const task = await serve(redis, { flushEvery: 1, timeLimit: 0.1, exclusive: true }, seen.handler, 2);
    const { results } = await sendAll(task, range(2));
    await expect(results[0].get()).rejects.toBeInstanceOf(TimeLimitError);
    await expect(results[1].get({ timeout: 0.2 })).rejects.toThrow('has not ended');
    stuck.open();
    await results[1].get();
    expect(await results[0].state()).toBe('FAILURE');
  });
});

describe('a handler that throws when told that its worker is stopping', () => {
  async function interrupt(options) {
    const started = gate();
    const task = await serve(redis, { flushEvery: 1, ...options }, (_, { signal }) => {
      started.open();
      return once(signal, 'abort').then(() => signal.throwIfAborted());
    });
    await task.delay();
    await started.opened;
    await task.worker.stop();
    return task;
  }

  test('leaves a dead letter that may have run', async () => {
    const { items } = await (await interrupt({})).deadLetters.list();
    expect(items).toMatchObject([{ mayHaveRun: true, error: { name: 'WorkerLostError' } }]);
  });

  test('runs again with acksLate', async () => {
    expect(await (await interrupt({ acksLate: true })).stats()).toMatchObject({ waiting: 1, dead: 0 });
  });
});

describe('expiry and revocation', () => {
  test('an expired or revoked request never reaches the handler', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushInterval: 0.3 }, seen.handler);
    const calls = [
      { expires: 0.05 },
      { expires: new Date() },
      {},
      { expires: 3600 },
      { countdown: 0.1, expires: 0.15 },
    ];
    const group = await task.delayMany(calls, (options, n) => ({ args: [n], ...options }));
    expect(await group.results[2].revoke()).toBe(true);
    await expect(group.results[2].get()).rejects.toBeInstanceOf(RevokedError);
    expect(await states(group)).toEqual(['REVOKED', 'REVOKED', 'REVOKED', 'SUCCESS', 'REVOKED']);
    expect(seen.values()).toEqual([3]);
  });

  test('a delayed request is revoked at once', async () => {
    const task = makeApp(redis).batches('task', {});
    const result = await task.applyAsync([], { countdown: 86_400 * 90 });
    await result.revoke();
    expect(await result.state()).toBe('REVOKED');
    expect(await task.stats()).toMatchObject({ delayed: 0, waiting: 0 });
  });

  test('revoking changes no request that has ended, and stops only the retry of one that runs', async () => {
    const [started, held] = [gate(), gate()];
    const task = await serve(redis, { flushEvery: 2 }, async ([first, second], batch) => {
      first.resolve();
      await batch.checkpoint();
      started.open();
      await held.opened;
      second.retry({ countdown: 0 });
    });
    const group = await sendAll(task, range(2));
    await started.opened;
    expect(await Promise.all(group.results.map((result) => result.revoke()))).toEqual([false, false]);
    held.open();
    expect(await states(group)).toEqual(['SUCCESS', 'REVOKED']);
  });

  test("a caller's short resultExpires does not cut short the results that workers stored", async () => {
    const task = await serve(redis, { flushEvery: 1 }, () => {});
    const { ids, results } = await task.delayMany([0, 3600], (countdown) => ({ args: [], countdown }));
    await results[0].get();
    await makeApp(redis, { resultExpires: 0.001 }).taskNamed('task').result(ids[1]).revoke();
    await expect.poll(() => results[1].state()).toBe('PENDING');
    expect(await results[0].state()).toBe('SUCCESS');
  });

  test('a revoke() that came too late does not stop a replay', async () => {
    const held = gate();
    const task = await serve(redis, { flushEvery: 1 }, () => (held.isOpen ? undefined : held.opened.then(boom)));
    await task.applyAsync([], { countdown: 3600 });
    const result = await task.delay({ unique: true });
    await expect.poll(() => task.stats()).toMatchObject({ running: 1 });
    expect(await result.revoke()).toBe(false);
    await task.pause();
    Object.assign(held, { isOpen: true }).open();
    await expect(result.get()).rejects.toThrow('boom');
    await task.deadLetters.retry('all');
    await task.resume();
    await result.get();
    expect(await keysOf(redis, 'task')).not.toContain('claims');
  });

  test('an id that is used again can be revoked, although its first request is a dead letter', async () => {
    const app = makeApp(redis, { resultExpires: 0.05 });
    const task = app.task('task', {}, boom);
    await startWorker(app);
    await task.applyAsync([], { id: 'again' });
    await expect.poll(() => task.applyAsync([], { id: 'again', countdown: 3600 })).toMatchObject({ duplicate: false });
    expect(await task.result('again').revoke()).toBe(true);
  });

  test('purge() ends the requests that a worker is partitioning', async () => {
    const [sorting, held] = [gate(), gate()];
    const slowSchema = z.number().refine(() => sorting.open() ?? held.opened.then(() => true));
    const task = await serve(redis, { schema: [slowSchema], groupBy: () => 'one' }, boom);
    const group = await sendAll(makeApp(redis).taskNamed('task'), range(5));
    await sorting.opened;
    setTimeout(held.open, 100);
    expect(await task.purge()).toBe(5);
    expect(await group.progress()).toMatchObject({ revoked: 5 });
  });

  test('a retry expires too', async () => {
    const task = await serve(redis, { flushEvery: 1 }, ([request]) => request.retry({ countdown: 0.5 }));
    await expect((await task.applyAsync([], { expires: 0.4 })).get()).rejects.toThrow('expired');
  });

  test('purge() revokes what is waiting, delayed or filed under a key', async () => {
    const task = await serve(redis, { flushEvery: 5000, groupBy: ({ args }) => `k${args[0] % 7}` }, boom);
    const filed = await sendAll(task, range(1200));
    await expect.poll(() => task.status()).toMatchObject({ keys: 7 });
    await task.worker.stop();
    const others = [await sendAll(task, range(1200)), await sendAll(task, range(1200), { countdown: 3600 })];
    expect(await task.purge()).toBe(3600);
    for (const group of [filed, ...others]) expect(await group.progress()).toMatchObject({ revoked: 1200 });
    expect(await task.status()).toMatchObject({ waiting: 0, delayed: 0, running: 0, keys: 0 });
  });
});

describe('schemas', () => {
  const schema = [z.object({ to: z.email(), count: z.string().transform(Number) })];

  test('a bad call is refused with its path, and the others run on what the schema gives', async () => {
    const seen = recorder();
    const task = await serve(redis, { flushEvery: 4, schema }, seen.handler);
    const emails = ['a@x.org', 'b@x.org', 'nope', 'c@x.org', 'd@x.org'];
    const calls = await Promise.allSettled(emails.map((to) => task.delay({ to, count: '07' })));
    expect(calls[2].reason).toMatchObject({ name: 'SchemaError', message: expect.stringContaining('args[0].to') });
    await calls[0].value.get();
    expect(seen.values()).toEqual(emails.toSpliced(2, 1).map((to) => ({ to, count: 7 })));
  });

  test('a bad request that was sent by name fails alone', async () => {
    const task = await serve(redis, { flushEvery: 2, schema }, () => {});
    const group = await sendAll(makeApp(redis).taskNamed(task.name), [5, { to: 'a@x.org', count: '1' }]);
    expect(await states(group)).toEqual(['FAILURE', 'SUCCESS']);
  });

  test('with resultSchema, a wrong result and a request left open both fail', async () => {
    const task = await serve(redis, { flushEvery: 3, resultSchema: z.string().trim() }, ([good, wrong]) => {
      good.resolve(' ok ');
      wrong.resolve(5);
    });
    expect(await (await sendAll(task, range(3))).settled()).toMatchObject([
      { value: 'ok' },
      { error: { name: 'SchemaError' } },
      { error: { message: expect.stringContaining('no result') } },
    ]);
  });
});

describe('dead letters', () => {
  async function failAll(values) {
    const state = { isBroken: true };
    const task = await serve(redis, { flushEvery: 50, flushInterval: 0.01, maxRetries: 1 }, (requests) => {
      for (const request of requests) {
        if (!state.isBroken) request.resolve(request.retries);
        else
          request.retry({
            countdown: 0,
            error: new Error(request.args[0] % 2 ? `550 no user${request.id}@x.org` : 'down'),
          });
      }
    });
    const group = await sendAll(task, values);
    await group.settled();
    return { task, group, state };
  }

  test('pages give each letter once, for all or for one kind of error', async () => {
    const { task } = await failAll(range(251));
    expect(await task.deadLetters.groups()).toEqual([
      { group: 'Error: down', count: 126 },
      { group: 'Error: 550 no …', count: 125 },
    ]);
    for (const [group, count] of [
      [undefined, 251],
      ['Error: down', 126],
    ]) {
      let page = await task.deadLetters.list({ limit: 42, group });
      const letters = [...page.items];
      while (page.cursor) {
        page = await task.deadLetters.list({ limit: 42, group, cursor: page.cursor });
        letters.push(...page.items);
      }
      expect(letters).toHaveLength(count);
      expect(new Set(letters.map((letter) => letter.id)).size).toBe(count);
    }
  });

  test('a replay runs them afresh under the same ids', async () => {
    const { task, group, state } = await failAll(range(1200));
    state.isBroken = false;
    expect(await task.deadLetters.retry([group.ids[0], 'unknown'])).toEqual({ retried: 1, skipped: 0 });
    expect(await task.deadLetters.retry('all')).toEqual({ retried: 1199, skipped: 0 });
    expect(await group.get()).toEqual(Array(1200).fill(0));
    expect(await task.deadLetters.groups()).toEqual([]);
  });

  test('removal takes them by id, by kind of error, or all', async () => {
    const { task, group } = await failAll(range(10));
    expect(await task.deadLetters.remove([group.ids[1]])).toBe(1);
    expect(await task.deadLetters.get(group.ids[1])).toBeUndefined();
    expect(await task.deadLetters.remove({ group: 'Error: down' })).toBe(5);
    expect(await task.deadLetters.remove('all')).toBe(4);
  });

  test('one that may have run is replayed only when asked', async () => {
    const task = await serve(redis, { flushEvery: 1, timeLimit: 0.02 }, (_, { signal }) => once(signal, 'abort'));
    await (await sendAll(task, [1])).settled();
    expect(await task.deadLetters.retry('all')).toEqual({ retried: 0, skipped: 1 });
    expect(await task.deadLetters.retry('all', { includeMayHaveRun: true })).toEqual({ retried: 1, skipped: 0 });
  });
});
