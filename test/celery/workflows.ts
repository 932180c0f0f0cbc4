import { type ChildProcess, spawn } from 'node:child_process';
import { join } from 'node:path';
import { afterAll, beforeEach, describe, expect, test } from 'vitest';
import { gate, keysOf, range, startWorker, testPrefix } from '../support/harness.js';
import { OUTBOX_TURN_MS, proxyTo } from './support.js';

const fail = () => {
  throw Object.assign(new Error('no'), { name: 'ValueError' });
};

/** The Sheaf side of steps.py. `app.ran` has each call. */
export function defineSteps(app, changes = {}) {
  const steps = {
    add: (a, b = 0) => a + b,
    total: (values) => values.reduce((sum, value) => sum + value, 0),
    keep: (...args) => (args.length === 1 ? args[0] : args),
    caught: (id) => id,
    fail,
    ...changes,
  };
  const [ran, sizes] = [[], []];
  for (const [name, step] of Object.entries(steps)) {
    const run = (...args) => {
      ran.push([name, ...args]);
      return step(...args);
    };
    // One is a batch task, and the others are plain.
    if (name !== 'add') app.task(`js.${name}`, {}, run);
    else {
      app.batches('js.add', { flushEvery: 100, flushInterval: 0 }, (requests) => {
        sizes.push(requests.length);
        for (const request of requests) request.resolve(run(...request.args));
      });
    }
  }
  return Object.assign(app, { ran, sizes });
}

/** Sheaf's tasks beside a real Python worker, on either broker. */
export function describeWorkflows(servers, python) {
  const ROUTES = 'task_routes={"js.*": {"queue": "workflows"}}, task_default_queue="python"';
  let worker: ChildProcess | undefined;

  const makeApp = (changes = {}, appOptions = {}) =>
    servers.app({ queues: ['workflows'], defaultQueue: 'python', ...changes }, appOptions);
  const serve = async (steps = {}, app = makeApp()) => {
    await startWorker(defineSteps(app, steps));
    return app;
  };
  /** Runs code in which `x` is a family of tasks and `run` calls a workflow. Ids and Python's modules are blanked. */
  const play = async (family, code) =>
    JSON.stringify(await python(`x = ${family}; e = uuid()\n${code}`))
      .replace(/[0-9a-f-]{36}/g, 'ID')
      .replace(/(builtins|celery\.exceptions)\./g, '');

  describe('workflows', () => {
    beforeEach(async () => {
      const { broker, backend } = servers.options();
      await Promise.all(['workflows', 'python'].map(servers.declare));
      worker ??= spawn(python.program, ['-B', join(import.meta.dirname, 'steps.py'), broker, backend, 'python'], {
        stdio: 'ignore',
      });
      await python(
        `from celery import uuid\napp.conf.update(${ROUTES})\n` +
          'py, twin, js = [define(app, family) for family in ("py", "twin", "js")]\n' +
          'run = lambda workflow: outcome(workflow.apply_async())',
      );
    });
    afterAll(() => worker?.kill('SIGKILL'));

    describe('with one worker', () => {
      const shared = servers.shareWorker('workflows', (app) => void defineSteps(app), { defaultQueue: 'python' });
      beforeEach(() => {
        shared.app.ran.length = 0;
      });

      test.each([
        ['a chain', 'run(chain(x.add.s(1, 2), py.add.s(10), x.add.s(100), x.add.s(1000), py.keep.s()))', '1113'],
        ['an immutable step', 'run(chain(x.add.s(1), py.keep.si("own")))', "'own'"],
        [
          "the values in Python's own steps",
          'run(chain(x.keep.s(1), py.show.s(1.0, 2**70, float("inf"), "é", k=1e22)))',
          `"[(1, 1.0, 1180591620717411303424, inf, 'é'), {'k': 1e+22}]"`,
        ],
        [
          'a countdown',
          'run(chain(x.add.s(1), py.add.s(1).set(countdown=0.2, expires=600, priority=3, time_limit=9.5)))',
          '2',
        ],
        ['a chain that ends in a group', 'run(chain(x.add.s(1), group(py.add.s(1), x.add.s(2))))', '[2, 3]'],
        [
          'a chord within a chain',
          'run(chain(x.add.s(1), group(py.add.s(1), x.add.s(2)), x.total.s(), py.add.s(10)))',
          '15',
        ],
        [
          'a chord of both kinds of part',
          'run(chord([x.add.s(1), py.add.s(2), x.keep.s(3)], py.keep.s()))',
          '[1, 2, 3]',
        ],
        ['a chord whose body is in Sheaf', 'run(chord([py.add.s(1), py.add.s(2)], x.total.s()))', '3'],
        ['a chord whose body is a chain', 'run(chord([x.add.s(1), x.add.s(2)], chain(py.total.s(), x.add.s(4))))', '7'],
        [
          'a chord whose body is a group',
          'run(chord([x.add.s(1), x.add.s(2)], group(py.total.s(), x.keep.s())))',
          '[3, [1, 2]]',
        ],
        [
          'a chord of chains',
          'run(chord([x.add.s(n) | py.add.s(1) | x.add.s(1) for n in (1, 2)], py.keep.s()))',
          '[3, 4]',
        ],
        [
          'a chord of chains that Sheaf begins',
          'run(chain(x.add.s(1), chord([py.add.s(n) | x.add.s(1) for n in (1, 2)], py.keep.s())))',
          '[3, 4]',
        ],
        [
          'a chord of chords',
          'run(chord([chord([x.add.s(1), x.add.s(2)], x.total.s()), x.add.s(4)], py.keep.s()))',
          '[3, 4]',
        ],
        [
          'a part whose result is ignored',
          'run(chord([x.add.s(1).set(ignore_result=True), x.add.s(2)], py.total.s()))',
          '3',
        ],
        [
          'links',
          'x.add.apply_async([1], link=[py.add.s(1).set(task_id=e), x.add.s(2).set(task_id=e + "2")])\n' +
            '[outcome(app.AsyncResult(id)) for id in (e, e + "2")]',
          ['2', '3'],
        ],
        [
          'a link to a chain that has no ids',
          'x.add.apply_async([1], link=chain(py.add.s(1), group(x.add.s(1), py.add.s(2)), py.total.s().set(task_id=e)))\n' +
            'outcome(app.AsyncResult(e))',
          '7',
        ],
        [
          'a failing step',
          'result = chain(x.fail.s(), py.keep.s(), py.keep.s()).apply_async(link_error=py.caught.s().set(task_id=e))\n' +
            '[outcome(app.AsyncResult(result.id)), app.AsyncResult(e).get(timeout=30) == result.parent.parent.id]',
          ['ValueError: no', true],
        ],
        [
          'a failing part',
          'outcome(app.AsyncResult(chord([x.add.s(1), x.fail.s()], py.keep.s())().id))',
          "ChordError: Dependency ID raised ValueError('no')",
        ],
        [
          'a part that fails before its last step',
          'outcome(app.AsyncResult(chord([x.fail.s() | py.keep.s(), x.add.s(1)], py.keep.s())().id))',
          "ChordError: Dependency ID raised ValueError('no')",
        ],
        [
          'a revoked part',
          'result = chord([x.add.s(1), x.add.s(2).set(countdown=1, task_id=e)], py.keep.s())()\n' +
            'app.control.revoke(e)\n' +
            '[outcome(app.AsyncResult(id)).split("(")[0].split(": ")[:2 if id != e else 1] for id in (result.id, e)]',
          [['ChordError', 'Dependency ID raised TaskRevokedError'], ['TaskRevokedError']],
        ],
      ])('%s gives what Python workers alone give', async (_kind, code, expected) => {
        const { app, logged } = shared;
        // What Python's workers give does not depend on the broker.
        if (!servers.rabbit) expect(await play('twin', code)).toBe(JSON.stringify(expected));
        expect(app.ran).toEqual([]);
        expect(await play('js', code)).toBe(JSON.stringify(expected));
        expect(app.ran).not.toEqual([]);
        expect(logged.filter((line) => !line.includes('the handler failed'))).toEqual([]);
      });

      test('a chord of 1,000 parts runs in batches, gives its values in order, and leaves no key behind', async () => {
        const { app } = shared;
        const add = app.taskNamed('js.add');
        await add.pause();
        const id = await python(
          'result = chord([js.add.s(n, 1) for n in range(1000)], py.keep.s())(); result.parent.id',
        );
        await expect.poll(() => add.stats()).toMatchObject({ waiting: 1_000 });
        app.sizes.length = 0;
        await add.resume();
        expect(await python('app.AsyncResult(result.id).get(timeout=30)')).toEqual(range(1_000, 1));
        expect(app.sizes).toEqual(Array(10).fill(100));
        await expect.poll(() => servers.inBackend((multi) => multi.keys(`celery-taskset-meta-${id}*`))).toEqual([]);
      });

      test("a failing part calls the body's errback with the body's id", async () => {
        const code = 'result = chord([x.add.s(1), x.fail.s()], py.keep.s().on_error(py.caught.s().set(task_id=e)))()';
        expect(await play('js', `${code}\napp.AsyncResult(e).get(timeout=30) == result.id`)).toBe('true');
      });

      test('an errback can read the error and its stack by the id that it is given', async () => {
        const code =
          'js.fail.apply_async(link_error=py.explain.s().set(task_id=e)); app.AsyncResult(e).get(timeout=30)';
        expect(await play('js', code)).toMatch(/^\["no",".*workflows\.ts/);
      });

      // A Python worker with the solo pool hangs on this, so there is no twin.
      test('a group inside a part gives the body a list inside its list', async () => {
        const part = 'chord([js.add.s(2)], group(js.total.s(), js.keep.s()))';
        expect(await python(`outcome(app.AsyncResult(chord([js.add.s(1), ${part}], py.keep.s())().id))`)).toBe(
          '[1, [2, [2]]]',
        );
      });

      test('an unknown task fails the rest of its chain and its chord, and calls its errback', async () => {
        const absent = 'app.signature("js.absent").on_error(py.caught.s().set(task_id=e))';
        const code = `result = chord([${absent} | py.keep.s(), py.add.s(1)], py.keep.s())()
[outcome(app.AsyncResult(id)) for id in (result.id, e)]`;
        expect(await play('js', code)).toMatch(
          /^\["ChordError: Dependency ID raised .*no task of this name.*,"'ID'"\]$/,
        );
      });
    });

    test("a step goes to its own queue, or by a route, or to Sheaf's queue if the task is the app's", async () => {
      const [own, exact, matched] = ['own', 'exact', 'matched'].map((name) => `${testPrefix()}-${name}`);
      await Promise.all([own, exact, matched].map(servers.declare));
      await serve({}, makeApp({ routes: { 'py.*': matched, 'py.add': exact } }));
      await python(
        'js.add.apply_async([1], link=[py.add.s(), py.keep.s(), py.show.s(), js.keep.s().set(task_id="routed")]).id',
      );
      await python(`js.add.apply_async([1], link=py.add.s().set(queue="${own}")).id`);
      await expect
        .poll(() => Promise.all([own, exact, matched].map((queue) => servers.queued(queue))))
        .toEqual([1, 1, 2]);
      await expect.poll(() => servers.result('routed')).toMatchObject({ result: 1 });
    });

    test('a retry is not returned as a part, and calls no errback', async () => {
      const app = makeApp();
      app.batches('js.flaky', { flushEvery: 1 }, ([request]) =>
        request.retries > 0 ? request.resolve(5) : request.retry({ countdown: 0 }),
      );
      await serve({}, app);
      const part = 'app.signature("js.flaky").on_error(js.caught.s())';
      expect(await python(`run(chord([${part}, js.add.s(1)], py.total.s()))`)).toBe('6');
      expect(app.ran).toEqual([['add', 1]]);
    });

    test.each([
      ['a part', 'js.fail.s()'],
      ['the first step of a part', 'js.fail.s() | py.keep.s()'],
    ])('a replay of %s does not count as another part', async (_kind, part) => {
      const last = gate();
      let isMended = false;
      const app = await serve({ fail: () => (isMended ? 1 : fail()), keep: () => last.opened });
      const failing = app.taskNamed('js.fail');
      const [id, chord] = await python(
        `result = chord([${part}, js.keep.s()], js.total.s())(); [result.id, result.parent.id]`,
      );
      const parts = () => servers.inBackend((multi) => multi.zrange(`celery-taskset-meta-${chord}.j`, 0, -1));
      await expect.poll(parts).toHaveLength(1);
      const [letter] = (await failing.deadLetters.list()).items;
      isMended = true;
      await failing.deadLetters.retry('all');
      await expect.poll(() => servers.result(letter.id)).toMatchObject({ status: 'SUCCESS' });
      await expect.poll(() => keysOf(servers.sheaf, 'js.fail')).not.toContain('outbox');
      expect(await python('py.keep.delay(1).get(timeout=30)')).toBe(1);
      expect(await parts()).toEqual([expect.stringContaining('FAILURE')]);
      expect(await servers.result(id)).toBe(null);
      last.open(2);
      await expect.poll(() => servers.result(id)).toMatchObject({ result: { exc_type: 'ChordError' } });
    });

    test('a replay that succeeds takes up its chain', async () => {
      let isMended = false;
      const app = await serve({ fail: () => (isMended ? 1 : fail()) });
      const id = await python('chain(js.fail.s(), py.add.s(1))().id');
      await expect.poll(() => servers.result(id)).toMatchObject({ status: 'FAILURE' });
      isMended = true;
      await app.taskNamed('js.fail').deadLetters.retry('all');
      await expect.poll(() => servers.result(id)).toMatchObject({ status: 'SUCCESS', result: 2 });
    });

    test.each([
      ['returned the last part', 'dropReply', 'celery-return-parts'],
      ['sent the body', 'holdBack', 'del'],
      ['cleared the chord away', 'dropReply', 'del'],
    ])('the body is sent once if a worker vanishes when it has %s', async (_when, fault, command) => {
      const queue = `${testPrefix()}-body`;
      await servers.declare(queue);
      const proxy = await proxyTo(servers.celery);
      const vanished = proxy[fault](command, 'refuse').then(() => proxy.refuse());
      const first = await serve({}, makeApp({ backend: `${proxy.url}/1` }, { sendTimeout: 0.5 }));
      await python(`chord([js.keep.s(1)], py.keep.s().set(queue="${queue}"))().id`);
      await vanished;
      await first.close();
      await servers.skipAhead(OUTBOX_TURN_MS, 'js.keep');

      const second = await serve();
      await expect.poll(() => keysOf(servers.sheaf, 'js.keep')).not.toContain('outbox');
      // What is sent later shows that nothing is still on its way.
      expect(await python('run(chain(js.add.s(1), py.add.s(1)))')).toBe('2');
      expect(await servers.queued(queue)).toBe(1);
      expect(second.ran).toEqual([['add', 1]]);
    });

    test('without a Redis backend a chain goes on, and a chord is refused before its handler runs', async () => {
      const app = await serve({}, makeApp({ backend: undefined }));
      expect(await python('app.AsyncResult(chain(js.add.s(1), py.add.s(1))().id).get(timeout=30)')).toBe(2);
      await python('chord([js.keep.s(1)], py.keep.s())().id');
      const letters = async () => (await app.taskNamed('js.keep').deadLetters.list()).items;
      await expect
        .poll(letters)
        .toMatchObject([{ error: { message: expect.stringMatching(/needs a chord.*celery.backend/) } }]);
      expect(app.ran).toEqual([['add', 1]]);
    });
  });
}
