import { AsyncLocalStorage } from 'node:async_hooks';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { CampaignError, ClosedError, OptionError, SchemaError } from 'sheaf';
import { describe, expect, test, vi } from 'vitest';
import { z } from 'zod';
import { gate, makeApp, range, recorder, sendAll, startWorker, useRedis } from '../support/harness.js';
import { appIn, MODES, toCall } from './support.js';

const redis = useRedis();
const waiting = async (task) => (await task.stats()).waiting;

describe.each(MODES)('%s', (mode) => {
  test('a tenant travels from every kind of call to its handler', async () => {
    const { app, finish } = appIn(mode, redis);
    const tenant = new AsyncLocalStorage();
    const task = app.task('task', {}, () => tenant.getStore());
    app.use({
      send(call, next) {
        call.headers.tenant = `${tenant.getStore()} ${call.task} ${call.campaign}`;
        return next();
      },
      batch: ([request], _, next) => tenant.run(request.headers.tenant, next),
    });
    const headers = { own: true };

    const sent = await tenant.run('ada', async () => {
      await task.campaign('a/b').add([1], () => ({ args: [], id: 'one' }));
      const { results } = await task.delayMany([1], toCall);
      return [await task.delay(), await task.applyAsync([], { headers }), await app.sendTask('task'), ...results];
    });

    const results = await finish(task.result('a%2Fb/one'), ...sent);
    expect(results.map(({ value }) => value)).toEqual(['ada task a/b', ...sent.map(() => 'ada task undefined')]);
    expect(headers).toEqual({ own: true });
  });

  test('the first middleware is outermost, and a method keeps its `this`', async () => {
    const { app, finish } = appIn(mode, redis);
    const steps = { send: [], batch: [] };
    class Tracer {
      constructor(readonly name) {}
      send(_call, next) {
        return this.trace(steps.send, next);
      }
      batch(_requests, _batch, next) {
        return this.trace(steps.batch, next);
      }
      async trace(list, next) {
        list.push(`${this.name} in`);
        await next();
        list.push(`${this.name} out`);
      }
    }
    app.use(new Tracer('a'));
    const task = app.task('task', {}, () => 'value');
    app.use(new Tracer('b'));

    expect(await finish(await task.delay())).toEqual([{ state: 'SUCCESS', value: 'value' }]);
    expect(steps).toEqual({ send: ['a in', 'b in', 'b out', 'a out'], batch: ['a in', 'b in', 'b out', 'a out'] });
  });

  test("an error after a plain task's function fails the request, which is retried through the middleware", async () => {
    const { app, finish } = appIn(mode, redis);
    app.use({
      async batch([request], _, next) {
        if ((await next()) < 2) throw new Error(`commit ${request.retries} failed`);
      },
    });
    const options = { autoRetry: true, retryDelay: 0 };
    const [patient, hasty] = [2, 1].map((maxRetries) =>
      app.task(`task ${maxRetries}`, { ...options, maxRetries }, function () {
        return this.request.retries;
      }),
    );

    expect(await finish(await patient.delay(), await hasty.delay())).toMatchObject([
      { state: 'SUCCESS', value: 2 },
      { state: 'FAILURE', error: { message: 'commit 1 failed' } },
    ]);
  });
});

describe('around a call', () => {
  const WAYS = [
    ['delay()', (task, value) => task.delay(value)],
    ['delayMany()', (task, value) => sendAll(task, [value])],
  ];

  describe.each(WAYS)('%s', (_, send) => {
    const taskWith = (middleware, options = {}) => makeApp(redis).use({ send: middleware }).task('task', options);

    test('next() resolves once Redis has the call, as it was changed', async () => {
      const seen = [];
      const task = taskWith(async (call, next) => {
        seen.push([await next({ ...call, id: 'own' }), await waiting(task)]);
      });
      for (const value of [1, 2]) await send(task, value);
      expect(seen).toEqual([false, true].map((duplicate) => [{ id: 'own', duplicate }, 1]));
    });

    test('the schema checks the changed arguments', async () => {
      const task = taskWith((call, next) => next({ ...call, args: [call.args[0].id] }), { schema: [z.number()] });
      await send(task, { id: 1 });
      await expect(send(task, { id: 'one' })).rejects.toThrow(SchemaError);
      expect(await waiting(task)).toBe(1);
    });

    test.each([
      ['throws', () => Promise.reject(new Error('no tenant')), 'no tenant', 0],
      ['throws after next()', (_, next) => next().then(() => Promise.reject(new Error('late'))), 'late', 1],
      ['does not call next()', () => {}, 'returned without calling next()', 0],
      ['calls next() twice', (_, next) => next().then(() => next()), 'called next() twice', 1],
      ['hides an error', (call, next) => next({ ...call, args: [Number.NaN] }).catch(() => {}), 'NaN', 0],
      ['changes the task', (call, next) => next({ ...call, task: 'other' }), "must keep the call's task", 0],
      ['sets an unknown option', (call, next) => next({ ...call, tenant: 1 }), 'unknown option "tenant"', 0],
    ])('the call rejects if the middleware %s', async (_, middleware, message, stored) => {
      const task = taskWith(middleware);
      await expect(send(task, 1)).rejects.toThrow(message);
      expect(await waiting(task)).toBe(stored);
    });

    test('a next() that is not awaited is still waited for, and one that comes too late sends nothing', async () => {
      let late = () => {};
      const task = taskWith(({ args }, next) => {
        if (args[0] === 'late') late = next;
        else next();
      });
      await send(task, 'not awaited');
      await expect(send(task, 'late')).rejects.toThrow(OptionError);
      await expect(late()).rejects.toThrow('after it had returned');
      expect(await waiting(task)).toBe(1);
    });
  });

  test('bad calls are refused as they are without middleware', async () => {
    const task = makeApp(redis)
      .use({ send: (_, next) => next() })
      .task('task', {});
    await expect(task.applyAsync('text')).rejects.toThrow('must be an array');
    await expect(task.applyAsync([], { campaign: 'spring' })).rejects.toThrow('unknown option "campaign"');
    await expect(task.applyAsync([], { headers: new Map() })).rejects.toThrow('Map instance');
  });

  test.each([[() => {}], [{}], [{ send: true }], [undefined]])('use() refuses %o', (given) => {
    expect(() => makeApp(redis).use(given)).toThrow('an object with send(), batch() or both');
  });
});

describe('around a bulk send', () => {
  test('calls keep their order and share round trips, however long each middleware takes', async () => {
    const app = makeApp(redis).use({
      send: ({ args }, next) => (args[0] % 500 ? next() : nextTurn().then(() => next())),
    });
    const { handler, values } = recorder();
    const task = app.batches('task', { flushEvery: 500, exclusive: true }, handler);
    await redis.client.config('RESETSTAT');

    const group = await sendAll(task, range(5_000));

    expect(Number(/evalsha:calls=(\d+)/.exec(await redis.client.info('commandstats'))[1])).toBeLessThan(30);
    await startWorker(app);
    await group.get();
    expect(values()).toEqual(range(5_000));
  });

  test('the source is not read ahead without bound while middleware is slow to return', async () => {
    const [slow, inside] = [gate(), { now: 0, most: 0 }];
    const app = makeApp(redis).use({
      async send(_, next) {
        inside.most = Math.max(inside.most, ++inside.now);
        await next();
        await slow.opened;
        inside.now--;
      },
    });
    const task = app.task('task', {});
    const adding = task.campaign('spring').add(range(10_000), toCall);
    await expect.poll(() => waiting(task)).toBe(3_000);
    slow.open();

    expect(await adding).toEqual({ accepted: 10_000, duplicates: 0 });
    expect(inside).toEqual({ now: 0, most: 3_000 });
  });

  test('a refused value stops it there, and the error tells what was sent', async () => {
    const app = makeApp(redis).use({
      send: ({ args }, next) => (args[0] === 3 ? Promise.reject(new Error('no')) : next()),
    });
    const task = app.task('task', {});
    const error = await sendAll(task, range(10)).catch((error) => error);
    expect([error.message, error.sent.accepted, await waiting(task)]).toEqual(['no', 3, 3]);
  });

  test.each([
    ['a sealed campaign', CampaignError, (_, campaign) => campaign.seal()],
    ['a closed app', ClosedError, (app) => app.close()],
  ])('with %s, every middleware that has started hears the error', async (_, errorClass, spoil) => {
    const counts = { started: 0, heard: 0 };
    const app = makeApp(redis).use({
      send(_, next) {
        counts.started++;
        return next().catch((cause) => Promise.reject(new Error(`heard ${++counts.heard}`, { cause })));
      },
    });
    const campaign = app.task('task', {}).campaign('spring');
    await spoil(app, campaign);

    const error = await campaign.add(range(10_000), toCall).catch((error) => error);

    expect(error).toMatchObject({ message: 'heard 1', cause: expect.any(errorClass), sent: { accepted: 0 } });
    expect(counts.heard).toBe(counts.started);
    expect(counts.started).toBeLessThanOrEqual(2_000);
  });

  test('it waits at maxWaiting', async () => {
    const app = makeApp(redis).use({ send: (_, next) => next() });
    const task = app.task('task', { maxWaiting: 5 }, (value) => value);
    await startWorker(app);
    expect(await (await sendAll(task, range(30))).get()).toEqual(range(30));
  });
});

describe('around a handler', () => {
  async function outcomes(middleware, handler, options = {}) {
    const task = makeApp(redis, { eager: true }).use({ batch: middleware }).batches('task', options, handler);
    return (await task.runBatch([[1], [2]])).map(({ state, error }) => error?.message ?? state);
  }
  const fail = () => Promise.reject(new Error('down'));

  test.each([
    ['throws', fail, 'down', 0],
    ['does not call next()', () => {}, 'returned without calling next()', 0],
    ['calls next() twice', (_, __, next) => next().then(next), 'called next() twice', 1],
    ['gives every request an outcome', (requests) => requests.map((request) => request.resolve()), 'SUCCESS', 0],
    ['throttles', (_, batch) => batch.throttle(1), 'PENDING', 0],
  ])('a middleware that %s', async (_, middleware, outcome, calls) => {
    const handler = vi.fn();
    expect(await outcomes(middleware, handler)).toEqual(range(2).map(() => expect.stringContaining(outcome)));
    expect(handler).toHaveBeenCalledTimes(calls);
  });

  test("the handler's error stands if a middleware hides it, or does not wait for it", async () => {
    expect(await outcomes((_, __, next) => next().catch(() => {}), fail)).toEqual(['down', 'down']);
    expect(
      await outcomes(
        (_, __, next) => void next(),
        () => nextTurn().then(fail),
      ),
    ).toEqual(['down', 'down']);
  });

  test('a request that a middleware ends does not reach the handler', async () => {
    const { handler, values } = recorder();
    const middleware = ([first], _, next) => next(first.reject(new Error('suspended')));
    expect(await outcomes(middleware, handler)).toEqual(['suspended', 'SUCCESS']);
    expect(values()).toEqual([2]);
  });

  test('the time limit covers the middleware, and the handler does not start after it', async () => {
    const handler = vi.fn();
    const middleware = (_, { signal }, next) =>
      new Promise((resolve) => signal.addEventListener('abort', resolve)).then(next);
    expect((await outcomes(middleware, handler, { timeLimit: 0.01 }))[0]).toContain('timeLimit');
    expect(handler).not.toHaveBeenCalled();
  });

  test("each part of a split goes through it, with the schema's output", async () => {
    const parts = [];
    const middleware = (requests, _, next) => next(parts.push(requests.map(({ args }) => args[0])));
    const handler = (requests) => requests.some(({ args }) => args[0] === '2') && fail();
    const options = { splitOnError: true, schema: [z.coerce.string()] };
    expect(await outcomes(middleware, handler, options)).toEqual(['SUCCESS', 'down']);
    expect(parts).toEqual([['1', '2'], ['1'], ['2']]);
  });
});
