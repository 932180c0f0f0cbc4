import { ResultExpiredError, RevokedError } from 'sheaf';
import { describe, expect, test } from 'vitest';
import { enqueue } from '../../dist/store/scripts.js';
import {
  BUFFERS,
  decline,
  drain,
  HELD,
  HOUR_MS,
  ONE_KEY,
  shiftClock,
  startTask,
  untilEmpty,
} from '../support/engine.js';
import { gate, keysOf, makeApp, range, sendAll, startWorker, useRedis } from '../support/harness.js';
import { runScript } from '../support/scripts.js';
import { caller, EMPTY, echo, outcomes } from '../support/stage.js';

const redis = useRedis();

const SHORT_RESULTS = { app: { resultExpires: 0.2 } };

/** Waits until Redis has no result of a request that succeeded. */
async function untilExpired(task, result) {
  await untilEmpty(task);
  await expect.poll(() => result.state()).not.toBe('SUCCESS');
}

/** Sends a request under an id as soon as the id is free again. */
const sendAgain = (task, id, value, options = {}) =>
  expect.poll(async () => (await task.applyAsync([value], { id, ...options })).duplicate).toBe(false);

describe.each([
  ['no value', 'invoice', undefined],
  ['a short value', 'invoice', 'é\t\n'],
  ['a long value', 'invoice', 'x'.repeat(200)],
  ['an id that ends like a generated one', 'invoice.2f', 7],
])('the result of an own id, with %s', (_, id, value) => {
  test('wakes get(), and forget() drops it but keeps the id taken', async () => {
    const { task } = await startTask(redis, HELD, echo);
    const result = await task.applyAsync([value], { id });
    const getting = result.get();
    await task.flush();
    expect(await getting).toBe(value);
    expect(await task.result(id).state()).toBe('SUCCESS');

    await result.forget();
    expect(await result.peek()).toMatchObject({ state: 'PENDING', stage: 'unknown' });
    expect((await task.applyAsync([value], { id })).duplicate).toBe(true);
  });

  test('expires with its claim, and is not taken for that of the next request', async () => {
    const { task } = await startTask(redis, HELD, echo);
    const first = await task.applyAsync([value], { id });
    await drain(task);
    await shiftClock(redis, 25 * HOUR_MS);
    expect(await first.state()).toBe('PENDING');

    const second = await task.applyAsync(['second'], { id });
    expect(await second.peek()).toMatchObject({ state: 'PENDING', stage: 'waiting' });
    await drain(task);
    expect(await second.get()).toBe('second');
  });
});

test('the expired result of an own id does not hide that its next request is being retried', async () => {
  const { task } = await startTask(redis, HELD, ([request]) => {
    if (request.args[0] === 'second') request.retry({ countdown: 3_600 });
  });
  await task.applyAsync(['first'], { id: 'invoice' });
  await drain(task);
  await shiftClock(redis, 25 * HOUR_MS);
  const second = await task.applyAsync(['second'], { id: 'invoice' });
  await task.flush();
  await expect.poll(() => task.stats()).toMatchObject({ delayed: 1 });
  expect(await second.state()).toBe('RETRY');
});

describe('revoking an id that was never sent', () => {
  describe.each([
    ['waiting', {}, {}],
    ['waiting under a key', ONE_KEY, {}],
    ['delayed', {}, { countdown: 3_600 }],
  ])('while another request is %s', (_, options, otherOptions) => {
    test('gives false, and a request that is sent under it at once or later runs', async () => {
      const { task, values } = await startTask(redis, { ...HELD, ...options }, echo);
      await task.applyAsync(['other'], otherOptions);
      expect(await task.result('at once').revoke()).toBe(false);
      expect(await task.result('later').revoke()).toBe(false);

      for (const id of ['at once', 'later']) {
        const result = await task.applyAsync([id], { id });
        expect(result.duplicate).toBe(false);
        await drain(task);
        expect(await result.get()).toBe(id);
        expect(await result.revoke()).toBe(false);
      }
      expect(values().filter((value) => value !== 'other')).toEqual(['at once', 'later']);
    });
  });

  test('leaves nothing in Redis', async () => {
    const task = caller(redis);
    await task.delay('other');
    const before = await keysOf(redis, 'task');
    await task.result('mine').revoke();
    expect(await keysOf(redis, 'task')).toEqual(before);
    expect(await task.result('mine').peek()).toMatchObject({ state: 'PENDING', stage: 'unknown' });
  });
});

describe.each([
  ['was retried', {}, 1],
  ['was marked as started', { trackStarted: true }, 0],
])('a request that %s leaves no record of that beside its outcome', (_, options, retries) => {
  const inCampaign = (task, call) => task.campaign('spring').add([call], (same) => same);
  test.each([
    ['with its own id', (task) => task.applyAsync(['sent'], { id: 'mine' })],
    ['in a campaign', (task) => inCampaign(task, { args: ['sent'] })],
    ['in a campaign, with its own id', (task) => inCampaign(task, { args: ['sent'], id: 'mine' })],
    ['in a campaign, where it fails', (task) => inCampaign(task, { args: ['fails'], id: 'mine' })],
  ])('%s', async (_, send) => {
    let id = '';
    const { task } = await startTask(redis, { flushEvery: 1, ...options }, ([request]) => {
      id = request.id;
      if (request.retries < retries) request.retry({ countdown: 0 });
      else if (request.args[0] === 'fails') request.reject(new RangeError());
      else request.resolve('sent');
    });
    await send(task);
    await expect.poll(() => id && task.result(id).state()).toMatch(/SUCCESS|FAILURE/);
    expect((await keysOf(redis, 'task')).filter((key) => key.startsWith('result:'))).toEqual([]);
  });
});

describe('revoking a request that has ended, while another waits', () => {
  test.each([
    ['its task has ignoreResult', { ignoreResult: true }, {}],
    ['its keyed task has ignoreResult', { ignoreResult: true, ...ONE_KEY }, {}],
    ['it has its own id and ignoreResult', { ignoreResult: true }, { id: 'mine' }],
    ['it was delayed and has ignoreResult', {}, { ignoreResult: true, countdown: 0.01 }],
  ])('gives false when %s', async (_, options, callOptions) => {
    const { task, values } = await startTask(redis, { flushEvery: 1, ...options });
    const { id } = await task.applyAsync([1], callOptions);
    await untilEmpty(task);
    await task.pause();
    await task.delay(2);
    expect(await task.result(id).revoke()).toBe(false);
    expect(await caller(redis).result(id).revoke()).toBe(false);
    expect(values()).toEqual([1]);
    expect(await task.stats()).toMatchObject({ waiting: 1 });
  });

  test('gives false when its result has expired or was forgotten', async () => {
    const { task } = await startTask(redis, { flushEvery: 1 }, echo, SHORT_RESULTS);
    const [expired, forgotten] = (await sendAll(task, [1, 2])).results;
    await untilEmpty(task);
    await task.pause();
    await task.delay(3);
    await forgotten.forget();
    expect(await forgotten.revoke()).toBe(false);
    await expect.poll(() => expired.state()).not.toBe('SUCCESS');
    expect(await expired.revoke()).toBe(false);
  });
});

describe.each(BUFFERS)('%s', (_, buffer) => {
  test.each([
    ['waiting', {}],
    ['waiting with its own id', { id: 'mine' }],
    ['delayed', { countdown: 600 }],
    ['delayed with its own id', { countdown: 600, id: 'mine' }],
  ])('a request that is revoked while %s leaves at once, and never runs', async (_, callOptions) => {
    const { task, values } = await startTask(redis, { ...HELD, ...buffer });
    await task.delay(0);
    const result = await task.applyAsync([1], callOptions);
    await task.delay(2);
    expect(await caller(redis).result(result.id).revoke()).toBe(true);
    expect(await task.stats()).toMatchObject({ ...EMPTY, waiting: 2 });
    await expect(result.get()).rejects.toThrow(RevokedError);
    expect(await result.revoke()).toBe(true);
    await shiftClock(redis, HOUR_MS);
    await drain(task);
    expect(values()).toEqual([0, 2]);
  });

  test.each([
    ['retried', (request) => request.retry({ countdown: 600 })],
    ['handed back', (request) => request.release()],
    ['replayed', (request) => request.reject(new Error('declined'))],
  ])('a request that was %s can be revoked, and does not run again', async (_, end) => {
    const { task, values } = await startTask(redis, { flushEvery: 1, ...buffer }, async ([request]) => {
      await task.pause();
      end(request);
    });
    const result = await task.delay(1);
    await expect.poll(() => task.stats()).toMatchObject({ paused: true, running: 0 });
    await task.deadLetters.retry('all');
    expect(await result.revoke()).toBe(true);
    expect(await task.stats()).toMatchObject(EMPTY);
    expect(await result.state()).toBe('REVOKED');
    expect(values()).toEqual([1]);
  });

  test('revoking running requests gives false, and they are neither retried nor handed back', async () => {
    const busy = gate();
    const { task, values } = await startTask(redis, { flushEvery: 3, flushInterval: 0.1, ...buffer }, async (all) => {
      await busy.opened;
      all[0].retry({ countdown: 0 });
      all[1].release();
      all[2].resolve(2);
    });
    const group = await sendAll(task, range(3));
    await expect.poll(values).toEqual(range(3));
    expect(await Promise.all(group.results.map((result) => result.revoke()))).toEqual([false, false, false]);
    busy.open();
    await untilEmpty(task);
    expect(await outcomes(group)).toEqual(['RevokedError', 'RevokedError', 2]);
    expect(values()).toEqual(range(3));
  });

  test('peek() says whether a request is waiting, delayed, running or unknown', async () => {
    const busy = gate();
    const { task, values } = await startTask(redis, { ...HELD, ...buffer }, () => busy.opened);
    const eta = new Date(Date.now() + HOUR_MS);
    const waiting = [await task.delay(0), await task.applyAsync([1], { id: 'now' })];
    const delayed = [await task.applyAsync([2], { eta }), await task.applyAsync([3], { eta, id: 'later' })];
    const byName = caller(redis);
    const peekAll = (results) => Promise.all(results.map(({ id }) => byName.result(id).peek()));
    const both = (expected) => [expected, expected];

    expect(await peekAll(waiting)).toMatchObject(both({ state: 'PENDING', stage: 'waiting' }));
    expect(await peekAll(delayed)).toMatchObject(both({ state: 'PENDING', stage: 'delayed', dueAt: eta }));
    expect(await byName.result('never sent').peek()).toMatchObject({ state: 'PENDING', stage: 'unknown' });
    await task.flush();
    await expect.poll(values).toEqual([0, 1]);
    expect(await peekAll(waiting)).toMatchObject(both({ state: 'PENDING', stage: 'running' }));
    busy.open();
    await drain(task);
    expect((await peekAll(waiting)).map(({ state, stage }) => [state, stage])).toEqual(both(['SUCCESS', undefined]));
  });

  test('peek() shows a retry as delayed, and as waiting once it is due', async () => {
    const { task } = await startTask(redis, { flushEvery: 1, ...buffer }, ([one]) => one.retry({ countdown: 600 }));
    const sentAtMs = Date.now();
    const result = await task.delay(1);
    await expect.poll(() => result.peek()).toMatchObject({ state: 'RETRY', stage: 'delayed' });
    expect((await result.peek()).dueAt.getTime()).toSatisfy(
      (ms) => ms >= sentAtMs + 600_000 && ms <= Date.now() + 600_000,
    );
    await task.pause();
    await shiftClock(redis, HOUR_MS);
    expect(await result.peek()).toMatchObject({ state: 'RETRY', stage: 'waiting' });
  });
});

describe('a dead letter whose id has been accepted again', () => {
  const charge = ([request]) => (request.args[0] === 'good card' ? request.resolve('paid') : decline([request]));

  async function failTwice(options = {}) {
    const staged = await startTask(redis, { flushEvery: 1, ...options }, charge, SHORT_RESULTS);
    for (const card of ['first card', 'second card']) {
      await sendAgain(staged.task, 'invoice', card);
      await untilEmpty(staged.task);
    }
    return staged;
  }

  test.each([...BUFFERS, ['with ignoreResult', { ignoreResult: true }]])(
    'is skipped and counted by every way of replaying, %s',
    async (_, options) => {
      const { task, values } = await failTwice(options);
      await sendAgain(task, 'invoice', 'good card');
      await untilEmpty(task);
      const { items } = await task.deadLetters.list();
      for (const which of ['all', { group: items[0].group }, items.map(({ id }) => id)]) {
        for (const includeMayHaveRun of [false, true]) {
          expect(await task.deadLetters.retry(which, { includeMayHaveRun })).toEqual({ retried: 0, skipped: 2 });
        }
      }
      expect(items).toMatchObject([{ superseded: true }, { superseded: true }]);
      expect(await task.stats()).toMatchObject({ ...EMPTY, dead: 2 });
      expect(values()).toEqual(['first card', 'second card', 'good card']);
    },
  );

  test('gives its plain id to the newest failure, which alone is replayed', async () => {
    const { task, values } = await failTwice();
    expect((await task.deadLetters.list()).items).toMatchObject([
      { id: 'invoice', args: ['second card'], superseded: false },
      { id: expect.stringMatching(/^invoice#./), args: ['first card'], superseded: true },
    ]);
    expect(await task.deadLetters.retry('all')).toEqual({ retried: 1, skipped: 1 });
    await untilEmpty(task);
    expect(values()).toEqual(['first card', 'second card', 'second card']);
  });

  test('is skipped while the new request is delayed, and after that is revoked', async () => {
    const { task } = await failTwice();
    await sendAgain(task, 'invoice', 'good card', { countdown: 3_600 });
    expect(await task.result('invoice').peek()).toMatchObject({ state: 'PENDING', stage: 'delayed' });
    expect(await task.deadLetters.retry('all')).toEqual({ retried: 0, skipped: 2 });
    expect(await task.result('invoice').revoke()).toBe(true);
    expect(await task.deadLetters.retry('all')).toEqual({ retried: 0, skipped: 2 });
  });

  test('stays skipped once the result of the later success has expired', async () => {
    const { task } = await failTwice();
    await sendAgain(task, 'invoice', 'good card');
    await untilExpired(task, task.result('invoice'));
    expect(await task.deadLetters.retry('all')).toEqual({ retried: 0, skipped: 2 });
    expect(await task.result('invoice').state()).not.toBe('FAILURE');
    expect(await task.deadLetters.remove('all')).toBe(2);
  });
});

describe('a replay', () => {
  test.each(BUFFERS)('runs a letter whose expires has passed, be it a time or a wait, %s', async (_, buffer) => {
    let handler = decline;
    const { task } = await startTask(redis, { flushEvery: 2, flushInterval: 0.1, ...buffer }, (requests) =>
      handler(requests),
    );
    const expiries = [new Date(Date.now() + 600_000), 600];
    const group = await task.delayMany(expiries, (expires, index) => ({ args: [index], expires }));
    await group.settled();
    await shiftClock(redis, HOUR_MS);
    handler = echo;
    expect(await task.deadLetters.retry('all')).toEqual({ retried: 2, skipped: 0 });
    await untilEmpty(task);
    expect(await outcomes(group)).toEqual([0, 1]);
  });

  test('takes the id again, even after its result has expired', async () => {
    const { task } = await startTask(redis, { flushEvery: 1 }, decline, { app: { resultExpires: 60 } });
    await task.applyAsync([1], { id: 'mine' });
    await untilEmpty(task);
    await task.pause();
    await shiftClock(redis, HOUR_MS);
    await task.deadLetters.retry('all');
    expect((await task.applyAsync([2], { id: 'mine' })).duplicate).toBe(true);
    expect(await task.result('mine').peek()).toMatchObject({ state: 'PENDING', stage: 'waiting' });
  });
});

describe('a result that has expired', () => {
  describe.each([
    ['ids that Sheaf made', () => ({}), {}],
    ['own ids', (value) => ({ id: `row-${value}` }), {}],
    ['keys', () => ({}), ONE_KEY],
    ['a countdown', () => ({ countdown: 0.01 }), {}],
  ])('with %s', (_, optionsOf, buffer) => {
    test('is counted as expired and never as pending, and waiting for it ends at once', async () => {
      const { task } = await startTask(redis, { flushEvery: 5, ...buffer }, echo, SHORT_RESULTS);
      const group = await task.delayMany(range(7), (value) => ({ args: [value], ...optionsOf(value) }));
      await expect.poll(() => task.stats()).toMatchObject({ ...EMPTY, waiting: 2 });
      const stageOf = async (result) => (await result.peek()).stage;
      await expect.poll(() => Promise.all(group.results.slice(0, 5).map(stageOf))).toEqual(Array(5).fill('unknown'));
      expect(await group.progress()).toEqual({ total: 7, pending: 2, succeeded: 0, failed: 0, revoked: 0, expired: 5 });
      await expect(group.results[0].get({ timeout: 10 })).rejects.toThrow(ResultExpiredError);

      await drain(task);
      await untilExpired(task, group.results[6]);
      const expired = { state: 'EXPIRED', error: expect.any(ResultExpiredError) };
      expect(await group.settled({ timeout: 10 })).toMatchObject(Array(7).fill(expired));
      await expect(group.get({ timeout: 10 })).rejects.toThrow(ResultExpiredError);
    });
  });

  test('ends a get() on a plain task, also by its id in another app', async () => {
    const app = makeApp(redis, SHORT_RESULTS.app);
    const task = app.task('task', {}, () => 1);
    await startWorker(app);
    const result = await task.delay();
    await untilExpired(task, result);
    await expect(result.get({ timeout: 10 })).rejects.toMatchObject({ name: 'ResultExpiredError' });
    await expect(caller(redis).result(result.id).get({ timeout: 10 })).rejects.toThrow(ResultExpiredError);
    expect(await result.peek()).toMatchObject({ state: 'PENDING', stage: 'unknown' });
  });

  test('does not end a get() on an own id that is yet to be sent', async () => {
    const { task } = await startTask(redis, { flushEvery: 1 }, echo);
    const waiting = task.result('mine').get({ timeout: 20 });
    await (await task.delay('other')).get();
    await task.applyAsync([1], { id: 'mine' });
    expect(await waiting).toBe(1);
  });

  test('is still a FAILURE while its dead letter remains', async () => {
    const { task } = await startTask(redis, { flushEvery: 2 }, ([bad]) => decline([bad]), SHORT_RESULTS);
    const group = await sendAll(task, ['bad', 'good']);
    await untilExpired(task, group.results[1]);
    expect(await group.results[0].state()).toBe('FAILURE');
    await expect(group.results[0].get({ timeout: 10 })).rejects.toThrow('declined');
    expect(await group.progress()).toMatchObject({ pending: 0, failed: 1, expired: 1 });
  });
});

test('a foreign id that is sent twice names the first request, and the second gets an id of its own', async () => {
  const runs = [{ count: 2, lines: 'twice\tf\t["first"]\ntwice\tf\t["second"]' }];
  await runScript(redis, enqueue, { caller: 'test', number: 1, runs });
  expect(await caller(redis).result('twice').revoke()).toBe(true);
  const ran = [];
  const { task } = await startTask(redis, { flushEvery: 1 }, ([{ id, args }]) => void ran.push([id, ...args]));
  await untilEmpty(task);
  expect(ran).toEqual([[expect.stringMatching(/^twice#\d+$/), 'second']]);
  expect(await task.result('twice').state()).toBe('REVOKED');
});
