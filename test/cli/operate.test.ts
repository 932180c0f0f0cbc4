import { describe, expect, onTestFinished, test } from 'vitest';
import { startRedis } from '../../scripts/redis-server.js';
import { withSupersededLetter } from '../dashboard/support.js';
import { gate, makeApp, range, sendAll, serve, startWorker, useRedis } from '../support/harness.js';
import { appModule, ask, project, run, start } from './support.js';

const redis = useRedis();
const NEVER = { flushEvery: 10, flushInterval: 600 };
const cells = (line) => line.trim().split(/ {2,}/);

describe('status', () => {
  test('agrees with what is in Redis', async () => {
    const task = await serve(redis, NEVER, (requests) => requests[0].reject(new Error('no')));
    await (await sendAll(task, range(20))).settled();
    await sendAll(task, range(3));
    await sendAll(task, range(4), { countdown: 600 });

    const [status] = await ask(redis, ['status']);
    expect(status).toMatchObject({
      name: 'task',
      waiting: 3,
      delayed: 4,
      running: 0,
      dead: 2,
      paused: false,
      batchFill: 1,
    });
    expect(status.workers).toMatchObject([{ id: task.worker.id }]);
    expect(status.throughput).toBeGreaterThan(0);
    const { stdout } = await run(redis, ['status', 'task']);
    const [titles, row] = stdout.split('\n').map(cells);
    const shown = Object.fromEntries(titles.map((title, at) => [title, row[at]]));
    expect(shown).toMatchObject({ WAITING: '3', DELAYED: '4', RUNNING: '0', DEAD: '2', FILL: '100%', WORKERS: '1' });
    expect(shown.STATE).toMatch(/^flush in/);
    expect(stdout).toContain('10 requests or 10 min');
  });

  test('shows the age of a task that no worker serves, and that it has no worker', async () => {
    await makeApp(redis).sendTask('orphan', [1]);
    const { stdout } = await run(redis, ['status']);
    const age = expect.stringMatching(/^[\d.]+ m?s$/);
    expect(cells(stdout.split('\n')[1])).toEqual(['orphan', '1', '0', '0', '0', age, '0', '-', '0', 'no worker']);
  });

  test('says when a task is rate-limited', async () => {
    const task = await serve(redis, { flushEvery: 1, rateLimit: { batches: '1/h' } }, () => {});
    await sendAll(task, range(3));
    await expect.poll(async () => (await task.status()).rateLimited).toBe(true);
    expect((await run(redis, ['status'])).stdout).toMatch(/rate-limited until \S+Z$/m);
  });

  test('--watch follows the counts until it is stopped', async () => {
    const app = makeApp(redis);
    await app.sendTask('task');
    const watch = start(redis, ['status', '--watch', '--json', '--interval', '0.1']);
    await expect.poll(() => watch.records().at(-1)?.[0].waiting).toBe(1);
    await app.sendTask('task');
    await expect.poll(() => watch.records().at(-1)?.[0].waiting).toBe(2);
    watch.child.kill('SIGINT');
    expect((await watch.ended).code).toBe(0);
  });

  test('--watch ends when its reader leaves', async () => {
    const watch = start(redis, ['status', '--watch', '--interval', '0.1']);
    watch.child.stdout.once('data', () => watch.child.stdout.destroy());
    expect(await watch.ended).toMatchObject({ code: 0, stderr: '' });
  });

  test('works on a Redis that may evict, where sending needs a flag', async () => {
    const evicting = await startRedis(['--maxmemory-policy', 'allkeys-lru']);
    onTestFinished(() => evicting.stop());
    expect(await run(evicting, ['call', 'task'])).toMatchObject({
      code: 3,
      stderr: expect.stringContaining('allkeys-lru'),
    });
    await ask(evicting, ['call', 'task', '--allow-eviction']);
    expect(await ask(evicting, ['status'])).toMatchObject([{ waiting: 1 }]);
  });
});

describe('call and result', () => {
  test('a request arrives as it was typed, and its result comes back whole', async () => {
    await serve(redis, { flushEvery: 1 }, ([request]) => {
      request.resolve({ args: request.args, types: request.args.map((arg) => typeof arg), kwargs: request.kwargs });
    });
    const sent = await run(redis, ['call', 'task', '-1', '"two"', '9007199254740993', '--kwargs', '{"k":null}']);
    const value = '{"args":[-1,"two",9007199254740993],"types":["number","string","bigint"],"kwargs":{"k":null}}';
    expect(await run(redis, ['result', 'task', sent.stdout.trim(), '--wait'])).toEqual({
      code: 0,
      stdout: `SUCCESS ${value}\n`,
      stderr: '',
    });
    const waited = await ask(redis, ['call', 'task', '--args', '[5]', '--wait']);
    expect(waited).toMatchObject({ state: 'SUCCESS', value: { args: [5] } });
  });

  test('--collapse-key replaces the waiting request that has that key', async () => {
    const task = makeApp(redis).taskNamed('task');
    const old = await task.applyAsync([1], { collapseKey: 42 });
    await ask(redis, ['call', 'task', '2', '--collapse-key', '042']);
    expect(await old.state()).toBe('PENDING');
    await ask(redis, ['call', 'task', '3', '--collapse-key', '42']);
    expect(await old.peek()).toMatchObject({ state: 'REVOKED', error: { name: 'SupersededError' } });
    expect(await task.stats()).toMatchObject({ waiting: 2 });
  });

  test('the exit code tells a failure from a request that has not ended', async () => {
    await serve(redis, { flushEvery: 1 }, ([request]) => request.reject(new TypeError('no')));
    expect(await run(redis, ['call', 'task', '--wait'])).toMatchObject({ code: 1, stdout: 'FAILURE TypeError: no\n' });
    const later = ['call', 'task', '--countdown', '600', '--id', 'later'];
    expect(await ask(redis, later)).toEqual({ id: 'later', duplicate: false });
    expect(await ask(redis, later)).toEqual({ id: 'later', duplicate: true });
    expect(await run(redis, ['result', 'task', 'later'])).toMatchObject({
      code: 4,
      stdout: expect.stringMatching(/^PENDING \(delayed until \S+\)\n$/),
    });
    const timedOut = await run(redis, ['result', 'task', 'later', '--timeout', '0.1']);
    expect(timedOut).toMatchObject({ code: 4, stderr: expect.stringContaining('has not ended after 0.1 s') });
  });

  test.each([false, true])(
    'result tells a waiting, a delayed and a running id apart: ignoreResult %s',
    async (ignoreResult) => {
      const [started, held] = [gate(), gate()];
      const task = await serve(redis, { ...NEVER, ignoreResult }, () => {
        started.open();
        return held.opened;
      });
      await task.applyAsync([], { id: 'running' });
      await task.flush();
      await started.opened;
      await task.pause();
      await task.applyAsync([], { id: 'waiting' });
      await task.applyAsync([], { id: 'delayed', eta: '2099-01-01T00:00:00Z' });

      for (const [id, text, more] of [
        ['running', `running on ${task.worker.id}`, { worker: task.worker.id }],
        ['waiting', 'waiting', {}],
        ['delayed', 'delayed until 2099-01-01T00:00:00Z', { dueAt: '2099-01-01T00:00:00.000Z' }],
      ]) {
        expect(await run(redis, ['result', 'task', id])).toEqual({
          code: 4,
          stdout: `PENDING (${text})\n`,
          stderr: '',
        });
        const { stdout } = await run(redis, ['result', 'task', id, '--json']);
        expect(JSON.parse(stdout)).toEqual({ id, state: 'PENDING', stage: id, ...more });
      }
      held.open();
    },
  );

  test('result says that an id is unknown, or that its task keeps no results', async () => {
    const app = makeApp(redis);
    app.batches('task', NEVER, () => {});
    app.batches('silent', { ...NEVER, ignoreResult: true }, () => {});
    await startWorker(app);
    expect(await run(redis, ['result', 'task', 'other'])).toMatchObject({
      code: 4,
      stdout: expect.stringMatching(/^PENDING \(unknown: /),
    });
    expect(await run(redis, ['result', 'silent', 'other'])).toMatchObject({
      code: 2,
      stderr: expect.stringContaining('ignoreResult'),
    });
  });

  test('with -A, arguments are checked against the schema', async () => {
    const cwd = project({
      'tasks.js': appModule(`import { z } from 'zod';\napp.task('task', { schema: [z.number()] });`),
    });
    const refused = await run(redis, ['-A', 'tasks.js', 'call', 'task', '"one"'], { cwd });
    expect(refused).toMatchObject({ code: 2, stderr: expect.stringContaining('args[0]') });
    expect(await makeApp(redis).taskNamed('task').stats()).toMatchObject({ waiting: 0 });
  });

  test('a misspelt task gets a suggestion and no request', async () => {
    const app = makeApp(redis);
    await app.sendTask('send-email');
    for (const command of ['call', 'pause', 'status']) {
      const refused = await run(redis, [command, 'send-emial']);
      expect(refused).toMatchObject({ code: 2, stderr: expect.stringContaining('Did you mean "send-email"?') });
    }
    expect(await app.taskNames()).toEqual(['send-email']);
    expect((await run(redis, ['call', 'send-email2', '--new-task'])).stderr).toContain('has no worker');
    expect(await app.taskNames()).toEqual(['send-email', 'send-email2']);
  });
});

describe('steering', () => {
  test('pause, flush and resume', async () => {
    const task = await serve(redis, NEVER, () => {});
    const group = await sendAll(task, range(3));
    await ask(redis, ['pause', 'task']);
    expect(await ask(redis, ['flush', 'task'])).toEqual({ task: 'task', flushed: 3 });
    expect((await run(redis, ['status'])).stdout).toContain('paused');
    expect(await task.stats()).toMatchObject({ waiting: 3, paused: true });
    await ask(redis, ['resume', 'task']);
    expect(await group.get()).toHaveLength(3);
  });

  test('purge and revoke need --yes', async () => {
    const task = makeApp(redis).taskNamed('task');
    const { ids } = await sendAll(task, range(3));
    const delayed = await task.applyAsync([], { countdown: 600 });
    await task.applyAsync([], { countdown: 600 });
    for (const args of [
      ['purge', 'task'],
      ['revoke', 'task', delayed.id],
    ]) {
      expect(await run(redis, args)).toMatchObject({ code: 2, stderr: expect.stringContaining('--yes') });
    }
    expect(await task.stats()).toMatchObject({ waiting: 3, delayed: 2 });

    expect(await ask(redis, ['revoke', 'task', delayed.id, '--yes'])).toEqual([{ id: delayed.id, revoked: true }]);
    expect(await ask(redis, ['purge', 'task', '--yes'])).toEqual({ task: 'task', purged: 4 });
    expect(await task.result(ids[0]).state()).toBe('REVOKED');
    expect((await run(redis, ['revoke', 'task', 'unknown', '--yes'])).code).toBe(1);
  });

  test('schedules lists what a worker stored', async () => {
    const app = makeApp(redis);
    app.schedule('nightly', { flush: app.batches('task', NEVER, () => {}), cron: '0 3 * * *' });
    await startWorker(app);
    await expect.poll(() => app.schedules()).toHaveLength(1);
    const [{ nextRun }] = await app.schedules();
    expect(await ask(redis, ['schedules'])).toMatchObject([{ name: 'nightly', nextRun: nextRun.toISOString() }]);
    expect((await run(redis, ['schedules'])).stdout).toMatch(
      /nightly +flush task +0 3 \* \* \* \(UTC\) +\S+T03:00:00Z/,
    );
  });
});

describe('dead letters', () => {
  /** A task with no worker, whose requests all failed with the messages that are their arguments. */
  async function failed(messages) {
    const task = await serve(redis, { flushEvery: messages.length }, (requests) => {
      for (const request of requests) request.reject(new Error(request.args[0]));
    });
    const group = await sendAll(task, messages);
    await group.settled();
    await task.worker.stop();
    return { task, ids: group.ids };
  }

  test('list pages through them, and export gives them all', async () => {
    const { ids } = await failed(range(250).map((at) => (at < 50 ? 'full' : 'refused')));
    const first = await ask(redis, ['dead', 'list', 'task', '--limit', '200']);
    const second = await ask(redis, ['dead', 'list', 'task', '--limit', '200', '--cursor', first.cursor]);
    expect([...first.items, ...second.items].map(({ id }) => id)).toEqual(ids.toReversed());
    expect(second.cursor).toBeNull();
    expect(await ask(redis, ['dead', 'groups', 'task'])).toMatchObject([{ count: 200 }, { count: 50 }]);
    const exported = start(redis, ['dead', 'export', 'task']);
    await exported.ended;
    expect(exported.records()).toEqual([...first.items, ...second.items]);
  });

  test('a group that is mistyped does not pass for a task with no dead letters', async () => {
    await failed(['full']);
    expect((await run(redis, ['dead', 'list', 'task', '--group', 'ful'])).stdout).toMatch(/^None in that group/);
  });

  test('retry and remove act on ids, a group or all, and only with --yes', async () => {
    const { task, ids } = await failed(['full', 'full', 'refused', 'refused', 'refused', 'other']);
    for (const args of [
      ['retry', 'task', '--all'],
      ['remove', 'task', '--all'],
      ['remove', 'task', '--yes'],
    ]) {
      expect((await run(redis, ['dead', ...args])).code).toBe(2);
    }
    const { group } = await ask(redis, ['dead', 'show', 'task', ids[0]]);
    expect(await ask(redis, ['dead', 'retry', 'task', '--group', group, '--yes'])).toMatchObject({ retried: 2 });
    const partly = await run(redis, ['dead', 'remove', 'task', ids[2], 'unknown', '--yes']);
    expect(partly).toEqual({
      code: 1,
      stdout: 'Removed 1 dead letter of "task".\n',
      stderr: 'sheaf: 1 id has no dead letter.\n',
    });
    expect(await ask(redis, ['dead', 'remove', 'task', '--all', '--yes'])).toMatchObject({ removed: 3 });
    expect(await task.stats()).toMatchObject({ waiting: 2, dead: 0 });
  });

  test('one that may have run is retried only when included', async () => {
    const untilAborted = (_, { signal }) => new Promise((resolve) => signal.addEventListener('abort', resolve));
    const task = await serve(redis, { flushEvery: 1, timeLimit: 0.05 }, untilAborted);
    await (await sendAll(task, [1])).settled();
    await task.worker.stop();
    const retry = ['dead', 'retry', 'task', '--all', '--yes'];
    expect(await ask(redis, retry)).toMatchObject({ retried: 0, skipped: 1 });
    expect(await ask(redis, [...retry, '--include-may-have-run'])).toMatchObject({ retried: 1, skipped: 0 });
  });

  test('one that is superseded is marked, and no retry sends it back', async () => {
    const task = await withSupersededLetter(redis, 'invoice');
    const { stdout } = await run(redis, ['dead', 'list', 'task']);
    const [titles, row] = stdout.split('\n').map(cells);
    expect(row[titles.indexOf('SUPERSEDED')]).toBe('yes');
    expect(stdout).toContain('always skips superseded ones');
    expect((await run(redis, ['dead', 'show', 'task', 'invoice'])).stdout).toMatch(/^superseded +yes/m);

    const retry = ['dead', 'retry', 'task', 'invoice', '--yes'];
    expect(await run(redis, retry)).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('skipped 1 that may have run or was superseded'),
    });
    expect(await run(redis, [...retry, '--include-may-have-run'])).toMatchObject({
      code: 1,
      stderr: 'sheaf: skipped 1 that was superseded (the id has been sent again) or in a cancelled campaign.\n',
    });
    expect(await task.stats()).toMatchObject({ dead: 1 });
  });

  test("control characters in users' text are spelt out", async () => {
    const text = '\x1b[2J\x9b\r\u202e';
    const { ids } = await failed([text]);
    const commands = [
      ['dead', 'list', 'task'],
      ['dead', 'show', 'task', ids[0]],
      ['result', 'task', ids[0]],
      ['dead', 'export', 'task'],
    ];
    const outputs = await Promise.all(commands.map(async (args) => (await run(redis, args)).stdout));
    for (const output of outputs) {
      expect(output).toContain('\\u001b[2J\\u009b');
      expect(output.replaceAll('\n', '')).not.toMatch(/[\p{Cc}\u202e]/u);
    }
    expect(JSON.parse(outputs[3]).args).toEqual([text]);
  });
});

test.each([
  ['call', 'task'],
  ['enqueue', 'task', '-'],
])('%s --wait says when a buffer that is not full will be flushed', async (...args) => {
  const task = await serve(redis, NEVER, () => {});
  const waiting = start(redis, [...args, '--wait'], { input: '{"n":1}\n' });
  await expect.poll(() => waiting.stderr, { timeout: 45_000 }).toMatch(/flushes its buffer in [\d.]+ min/);
  await task.flush();
  expect((await waiting.ended).code).toBe(0);
});
