import { describe, expect, test } from 'vitest';
import { makeApp, range, recorder, sendAll, serve, startWorker, useRedis } from '../support/harness.js';
import { appModule, ask, project, rowsOf, run, stamp, start } from './support.js';

const redis = useRedis();
const byFirstArgument = ({ args }) => args[0];

/** A served task that runs each request alone, under a shared limit named "provider". */
async function onProvider(rates, handler = () => {}) {
  const app = makeApp(redis);
  const limit = app.limit('provider', rates);
  const task = app.batches('task', { flushEvery: 1, rateLimit: limit }, handler);
  await startWorker(app);
  return { app, limit, task };
}

const stateOf = async () => rowsOf((await run(redis, ['status'])).stdout)[0].STATE;

describe('a shared limit', () => {
  test('list shows what is used of each window, when more is free, and who waits', async () => {
    expect((await run(redis, ['limit', 'list'])).stdout).toBe('No shared limits.\n');
    const { limit, task } = await onProvider({ requests: ['4/10m', '50000/d'], batches: '900/h', reserve: 0.25 });
    await sendAll(task, range(5));
    await expect.poll(() => task.status()).toMatchObject({ rateLimited: true, waiting: 2, running: 0 });

    const status = await limit.status();
    const common = { LIMIT: 'provider', USED: '3', RESERVE: '25%', STATE: '-', 'TASKS WAITING': 'task' };
    expect(rowsOf((await run(redis, ['limit', 'list'])).stdout)).toEqual(
      ['4 requests/10m', '50,000 requests/d', '900 batches/h'].map((RATE, at) => ({
        ...common,
        RATE,
        'MORE FREE AT': stamp(status.windows[at].freeAt),
      })),
    );
    expect(await ask(redis, ['limit', 'list', 'provider'])).toEqual([JSON.parse(JSON.stringify(status))]);
    expect(await stateOf()).toMatch(/^rate-limited on "provider" until \S+Z$/);
  });

  test('set lets a waiting backlog go on, and clear brings back the rates in the code', async () => {
    const { limit, task } = await onProvider({ requests: ['2/h', '50000/d'] });
    const group = await sendAll(task, range(5));
    await expect.poll(() => task.status()).toMatchObject({ rateLimited: true, waiting: 3 });

    expect(await run(redis, ['limit', 'set', 'provider', '--requests', '5/h', '900/d', '--batches', '9/10s'])).toEqual({
      code: 0,
      stdout: 'Limit "provider" now allows 5 requests/h and 900 requests/d and 9 batches/10s.\n',
      stderr: '',
    });
    expect(await group.get()).toHaveLength(5);
    expect(rowsOf((await run(redis, ['limit', 'list'])).stdout)[0]).toMatchObject({ USED: '5', STATE: 'overridden' });

    expect(await ask(redis, ['limit', 'clear', 'provider'])).toMatchObject({ overridden: false });
    expect((await limit.status()).windows).toMatchObject([{ rate: '2/h', used: 5 }, { rate: '50000/d' }]);
    expect((await run(redis, ['limit', 'clear', 'provider'])).stdout).toContain('nothing was changed');
  });

  test('set warns of a window that it lifts', async () => {
    await onProvider({ requests: ['14/s', '50000/d'] });
    const { code, stderr } = await run(redis, ['limit', 'set', 'provider', '--requests', '5/s']);
    expect({ code, stderr }).toEqual({
      code: 0,
      stderr: expect.stringContaining('no longer held to 50,000 requests/d.'),
    });
  });

  test('a misspelt name or a bad rate changes nothing', async () => {
    const { app, limit } = await onProvider({ requests: '14/s' });
    for (const [args, message] of [
      [['set', 'provder', '--requests', '5/s'], 'Did you mean "provider"?'],
      [['clear', 'provder'], 'Did you mean "provider"?'],
      [['list', 'something-else'], 'The limits are: provider.'],
      [['set', 'task', '--requests', '5/s'], 'add --key'],
      [['set', 'provider'], 'give --requests or --batches'],
      [['set', 'provider', '--requests', '5/s', '5/week'], 'a whole count and a unit'],
    ]) {
      expect(await run(redis, ['limit', ...args])).toEqual({
        code: 2,
        stdout: '',
        stderr: expect.stringContaining(message),
      });
    }
    expect(await app.limitNames()).toEqual(['provider']);
    expect(await limit.status()).toMatchObject({ overridden: false });
  });

  test('it can be set before its first worker, with -A or --new-limit', async () => {
    const cwd = project({ 'tasks.js': appModule(`app.limit('mail', { requests: '14/s' });`) });
    await ask(redis, ['-A', 'tasks.js', 'limit', 'set', 'mail', '--requests', '2/s,100/d'], { cwd });
    await ask(redis, ['limit', 'set', 'provider', '--requests', '1/h', '--new-limit']);
    const { task } = await onProvider({ requests: '14/s' });
    await sendAll(task, range(3));
    await expect.poll(() => task.status()).toMatchObject({ rateLimited: true, waiting: 2 });
    const rates = rowsOf((await run(redis, ['limit', 'list'])).stdout).map(({ LIMIT, RATE }) => `${LIMIT} ${RATE}`);
    expect(rates).toEqual(['mail 2 requests/s', 'mail 100 requests/d', 'provider 1 request/h']);
  });

  test('list and status say until when it is throttled', async () => {
    const { limit, task } = await onProvider({ requests: '14/s' }, (_, batch) => batch.throttle(600));
    await task.delay();
    await expect.poll(() => task.status()).toMatchObject({ resting: { reason: 'throttle' }, running: 0 });
    const [row] = rowsOf((await run(redis, ['limit', 'list'])).stdout);
    expect(row.STATE).toBe(`throttled until ${stamp((await limit.status()).throttledUntil)}`);
    expect(await stateOf()).toMatch(/^throttled (on "provider" )?until \S+Z$/);
  });
});

describe('one key', () => {
  const KEYED = { flushEvery: 10, flushInterval: 600, groupBy: byFirstArgument };

  test('its limit is set and cleared, and holds no other key', async () => {
    const seen = recorder();
    const task = await serve(redis, { ...KEYED, flushEvery: 1 }, seen.handler);
    expect(await ask(redis, ['limit', 'set', 'task', '--key', '007', '--requests', '1/h'])).toEqual({
      task: 'task',
      key: '007',
      override: { requests: ['1/h'] },
    });
    const group = await sendAll(task, ['007', '007', '007', 7, 7, 7]);
    await expect.poll(() => task.status()).toMatchObject({ waiting: 2, running: 0, restingKeys: { count: 1 } });
    expect(seen.batches.map(({ key }) => key).sort()).toEqual(['007', '7', '7', '7']);

    expect(await ask(redis, ['limit', 'clear', 'task', '--key', '007'])).toMatchObject({ override: null });
    expect(await group.get()).toHaveLength(6);
  });

  test('flush runs that key alone', async () => {
    const seen = recorder();
    const task = await serve(redis, KEYED, seen.handler);
    await sendAll(task, ['a', 'b', 'a']);
    expect(await ask(redis, ['flush', 'task', '--key', 'a'])).toEqual({ task: 'task', key: 'a' });
    await expect.poll(() => seen.batches).toMatchObject([{ key: 'a', values: ['a', 'a'], trigger: 'manual' }]);
    expect(await task.stats()).toMatchObject({ waiting: 1 });
  });

  test('purge asks about that key, and leaves the others', async () => {
    const task = await serve(redis, KEYED, () => {});
    await sendAll(task, ['a', 'b', 'a']);
    expect(await run(redis, ['purge', 'task', '--key', 'a'])).toMatchObject({
      code: 2,
      stderr: expect.stringContaining('every waiting and delayed request under the key "a" of "task". Add --yes'),
    });
    // An empty shell variable must not stand for every key.
    expect(await ask(redis, ['purge', 'task', '--key', '', '--yes'])).toEqual({ task: 'task', key: '', purged: 0 });
    expect(await run(redis, ['purge', 'task', '--key', 'a', '--yes'])).toEqual({
      code: 0,
      stdout: 'Purged 2 requests under the key "a" of "task".\n',
      stderr: '',
    });
    expect(await task.stats()).toMatchObject({ waiting: 1 });
  });

  test('purge says when its count may leave requests out', async () => {
    const task = await serve(redis, KEYED, () => {});
    await task.pause();
    const request = await task.delay('a');
    expect((await run(redis, ['purge', 'task', '--key', 'a', '--yes'])).stderr).toContain('the count leaves out');
    await task.resume();
    await expect.poll(() => request.state()).toBe('REVOKED');
  });

  test('--key is refused for a task with no groupBy', async () => {
    const task = await serve(redis, { flushEvery: 10, flushInterval: 600 }, () => {});
    await task.delay('a');
    for (const args of [
      ['purge', 'task'],
      ['flush', 'task'],
      ['limit', 'set', 'task', '--requests', '1/s'],
    ]) {
      const refused = await run(redis, [...args, '--key', 'a']);
      expect(refused).toMatchObject({ code: 2, stderr: expect.stringContaining('has no groupBy') });
    }
    expect(await task.stats()).toMatchObject({ waiting: 1 });
  });
});

describe('resume --throttle', () => {
  test.each([
    ['a task', [], {}],
    ['a key', ['--key', 'a'], { key: true }],
  ])('ends the rest of %s', async (_, flags, scope) => {
    const task = await serve(redis, { flushEvery: 1, groupBy: byFirstArgument }, async ([request], batch) => {
      request.resolve();
      if (request.args[1] === 'first') await batch.throttle(600, scope);
    });
    await (await task.delay('a', 'first')).get();
    const held = await task.delay('a', 'second');
    expect(await run(redis, ['resume', 'task', '--key', 'a'])).toMatchObject({
      code: 2,
      stderr: expect.stringContaining('add --throttle'),
    });
    expect(await held.state()).toBe('PENDING');

    expect(await ask(redis, ['resume', 'task', '--throttle', ...flags])).toMatchObject({ throttled: false });
    await expect.poll(() => held.state()).toBe('SUCCESS');
  });
});

describe('status', () => {
  test('says until when a task is throttled, and so does call', async () => {
    const task = await serve(redis, { flushEvery: 1 }, (_, batch) => batch.throttle(600));
    await task.delay();
    await expect.poll(() => task.status()).toMatchObject({ resting: { reason: 'throttle' }, running: 0 });
    const rest = `throttled until ${stamp((await task.status()).resting.until)}`;
    expect(await stateOf()).toBe(rest);
    expect((await run(redis, ['call', 'task'])).stderr).toBe(`sheaf: task "task" is ${rest}.\n`);
  });

  test('lists the keys that rest, as text, with why and until when', async () => {
    const odd = '\x1b[2J';
    const options = { flushEvery: 1, groupBy: byFirstArgument, keyLimit: { requests: '1/h' } };
    const task = await serve(redis, options, async (_, batch) => {
      if (batch.key === odd) await batch.throttle(600, { key: true });
    });
    await task.setKeyLimit(odd, { requests: '100/s' });
    await sendAll(task, [odd, ...range(11), ...range(11)]);
    await expect.poll(() => task.status()).toMatchObject({ running: 0, restingKeys: { count: 12 } });

    const { first } = (await task.status()).restingKeys;
    const [tasks, keys] = (await run(redis, ['status'])).stdout.split('\n\n');
    expect(rowsOf(tasks)[0].STATE).toBe('12 keys resting');
    expect(rowsOf(keys).slice(0, 2)).toEqual([
      { 'RESTING KEY': '\\u001b[2J', TASK: 'task', WHY: 'throttled', UNTIL: stamp(first[0].until) },
      { 'RESTING KEY': first[1].key, TASK: 'task', WHY: 'at its limit', UNTIL: stamp(first[1].until) },
    ]);
    expect(keys).toMatch(/\nand 2 more keys of task\n$/);
  });

  test('call --wait does not advise a flush for a key that rests', async () => {
    const options = { flushEvery: 1, groupBy: byFirstArgument, keyLimit: { requests: '1/h' } };
    const task = await serve(redis, options, () => {});
    await sendAll(task, [1, 1]);
    await expect.poll(() => task.status()).toMatchObject({ running: 0, restingKeys: { count: 1 } });
    const waiting = start(redis, ['call', 'task', '1', '--wait']);
    await expect.poll(() => waiting.stderr, { timeout: 45_000 }).toContain('has 1 key resting');
  });

  test("calls nothing due, and flush counts nothing, while only a paused campaign's requests wait", async () => {
    const task = await serve(redis, { flushEvery: 10, flushInterval: 600 }, () => {});
    const campaign = task.campaign('spring');
    await campaign.add(range(3), (value) => ({ args: [value] }));
    await campaign.pause();
    expect(await stateOf()).toBe('campaign paused');
    expect(await ask(redis, ['flush', 'task'])).toEqual({ task: 'task', flushed: 0 });
    await task.delay();
    expect(await stateOf()).toMatch(/^flush in/);
  });

  test('spells out every part of a rule', async () => {
    const app = makeApp(redis);
    const rateLimit = [{ requests: ['14/s', '50000/d'], batches: '1/8m' }, app.limit('provider', { requests: '99/s' })];
    const options = { flushEvery: 10, flushInterval: 60, flushQuiet: 2, groupBy: byFirstArgument, priority: 'high' };
    app.batches('task', { ...options, rateLimit, keyLimit: { requests: '100/10s' } }, () => {});
    await startWorker(app);
    expect((await run(redis, ['status', 'task'])).stdout).toContain(
      'Flush rule of task: 10 requests or 60 s, or after 2 s of quiet, for each key, ' +
        'at most 14 requests/s and 50,000 requests/d and 1 batch/8m, each key at most 100 requests/10s, ' +
        'shares the limit "provider", high priority\n',
    );
  });
});
