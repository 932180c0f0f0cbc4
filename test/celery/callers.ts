import { describe, expect, test } from 'vitest';
import { keysOf, startWorker, testPrefix } from '../support/harness.js';
import { defineEcho } from './support.js';

/** What the real Celery client gets from Sheaf, on either broker. */
export function describeCallers(servers, python) {
  const { serveEcho } = servers;

  const REVOKED = 'celery.exceptions.TaskRevokedError: the request was revoked';

  describe('calls', () => {
    const shared = servers.shareWorker('calls', (app) => {
      let handler = () => {};
      app.task('act', {}, (...args) => handler(...args));
      const act = (next) => {
        handler = next;
      };
      return { echo: defineEcho(app), act };
    });

    test('an exception is raised in the caller, with its name, message and stack', async () => {
      shared.act(() => {
        throw new RangeError('too far');
      });
      expect(await python('result = act.delay(1); outcome(result)')).toBe('celery.exceptions.RangeError: too far');
      expect(await python('result.traceback')).toMatch(/^RangeError: too far\n.*callers\.ts/);
      const letter = await shared.app.taskNamed('act').deadLetters.get(await python('result.id'));
      expect(letter).toMatchObject({ args: [1] });
    });

    test("an error cannot become one of Python's own classes", async () => {
      shared.act((name) => {
        throw Object.assign(new Error('no'), { name });
      });
      expect(await python('outcome(act.delay("SystemExit"))')).toBe('celery.exceptions.SystemExit: no');
      expect(await python('outcome(act.delay("os.system\\0"))')).toBe('celery.exceptions.os_system_: no');
    });

    test("a revoke in Sheaf reaches Python's caller", async () => {
      const task = shared.echo;
      const id = await python('result = echo.apply_async(countdown=600); result.id');
      await expect.poll(() => task.stats()).toMatchObject({ delayed: 1 });
      await task.result(id).revoke();
      expect(await python('outcome(result)')).toBe(REVOKED);
    });

    test('a group gives its values in order', async () => {
      expect(await python('outcome(group(echo.s(n) for n in range(4))())')).toBe('[[0], [1], [2], [3]]');
    });

    test('values go back exactly', async () => {
      shared.act(() => [
        2n ** 70n,
        new Date('2030-01-02T03:04:05.999Z'),
        Uint8Array.of(255),
        NaN,
        -Infinity,
        -0,
        2 ** 64,
        { gone: undefined },
        'é\ud800',
      ]);
      const readsBytes = await python('import celery; celery.VERSION[:2] >= (5, 3)');
      const bytes = readsBytes ? "b'\\xff'" : "{'__type__': 'base64', '__value__': '/w=='}";
      expect(await python('outcome(act.delay())')).toBe(
        `[1180591620717411303424, '2030-01-02T03:04:05.999000+00:00', ${bytes}, ` +
          "nan, -inf, -0.0, 1.8446744073709552e+19, {'gone': None}, 'é\\ud800']",
      );
    });

    test('no value is None, and one that cannot be sent raises the reason', async () => {
      shared.act((isMap) => (isMap ? new Map() : undefined));
      expect(await python('outcome(act.delay(False))')).toBe('None');
      expect(await python('outcome(act.delay(True))')).toMatch(/EncodeError: .*is a Map instance/);
    });

    test.each([2, 1])('protocol %i carries args, kwargs, id, retries and a countdown', async (protocol) => {
      const task = shared.echo;
      await python.configure(`task_protocol=${protocol}`);
      const sentAtMs = Date.now();
      await python('echo.apply_async([1], {"y": 2}, task_id="own id", retries=2, countdown=0.2)');
      await expect.poll(() => task.seen).toMatchObject([{ id: 'own id', args: [1], kwargs: { y: 2 }, retries: 2 }]);
      expect(task.seen[0].atMs - sentAtMs).toBeGreaterThanOrEqual(199);
    });

    test("only the caller's own headers arrive, and a time limit is passed over", async () => {
      const task = shared.echo;
      await python(
        'echo.apply_async(headers={"tenant": "a", "big": 2**40}, time_limit=30, soft_time_limit=20).get(timeout=30)',
      );
      expect(task.seen[0].headers).toEqual({ tenant: 'a', big: 2 ** 40 });
    });

    test.each([
      ['text', '["é 日本 😀 \\t\\n\\0", "NaN 12345678901234567890"]', ['é 日本 😀 \t\n\0', 'NaN 12345678901234567890']],
      [
        'numbers',
        '[2**63 + 1, -2**53, 2**53 - 1, float("nan"), float("inf"), -float("inf"), 1.0, 1e22, 0.1234567890123456]',
        [2n ** 63n + 1n, -(2n ** 53n), 2 ** 53 - 1, NaN, Infinity, -Infinity, 1, 1e22, 0.1234567890123456],
      ],
      [
        'times, decimals and UUIDs',
        '[datetime(2030, 1, 2, 3, 4, 5, 678901), Decimal("1.10"), UUID(int=1)]',
        ['2030-01-02T03:04:05.678901', '1.10', '00000000-0000-0000-0000-000000000001'],
      ],
    ])('values arrive exactly: %s', async (_kind, args, expected) => {
      const task = shared.echo;
      await python(`outcome(echo.apply_async(${args}))`);
      expect(task.seen[0].args).toEqual(expected);
    });

    test('an eta may have a space in place of the T', async () => {
      const task = shared.echo;
      const id = await python('echo.apply_async(eta="2100-01-02 03:04:05+01:00").id');
      await expect.poll(() => task.result(id).peek()).toMatchObject({ dueAt: new Date('2100-01-02T02:04:05Z') });
      await task.result(id).revoke();
    });

    test('a zlib body is unpacked', async () => {
      expect(await python('echo.apply_async([1, 2], compression="zlib").get(timeout=30)')).toEqual([1, 2]);
    });

    test("an eta with an offset, one without, and a countdown are waited for, whatever the apps' zones", async () => {
      await python.configure('timezone="America/New_York"');
      const dueAtMs = await python(
        'soon = datetime.now(timezone.utc) + timedelta(seconds=0.3); int(soon.timestamp() * 1000)',
      );
      const options = [
        'eta=soon.astimezone(timezone(timedelta(hours=-5)))',
        'eta=soon.replace(tzinfo=None)',
        'countdown=0.3',
      ];
      await python(`[outcome(result) for result in [${options.map((option) => `echo.apply_async(${option})`)}]]`);
      expect(shared.echo.seen.map(({ atMs }) => atMs >= dueAtMs)).toEqual([true, true, true]);
    });

    test.each([
      ['seconds', 'minutes * 60'],
      ['a time with an offset', 'datetime.now(timezone(timedelta(hours=9))) + timedelta(minutes=minutes)'],
      // As text, because Celery 5.2 cannot compare such a time with its clock.
      ['a time without one', '(datetime.utcnow() + timedelta(minutes=minutes)).isoformat()'],
    ])('an expiry in %s revokes a late request only', async (_kind, expires) => {
      const task = shared.echo;
      await python(`def send(minutes):
      sent = app.amqp.as_task_v2(f"${testPrefix()} {minutes}", "echo", [minutes], expires=${expires})
      with app.producer_or_acquire() as producer: app.amqp.send_task_message(producer, "echo", sent)
      return outcome(app.AsyncResult(sent.headers["id"]))`);
      expect(await python('[send(-1), send(10)]')).toEqual([
        'celery.exceptions.TaskRevokedError: the request expired',
        '[10]',
      ]);
      expect(task.values()).toEqual([10]);
    });

    test('a call that expires during its countdown is revoked', async () => {
      expect(await python('outcome(echo.apply_async(countdown=0.15, expires=0.1))')).toMatch(/TaskRevokedError/);
    });

    test("Python's own retry reuses the id, and is a new request", async () => {
      const task = shared.echo;
      const id = await python('result = echo.delay("first"); result.get(timeout=30); result.id');
      await python(
        `echo.push_request(id="${id}", args=["second"], kwargs={}, called_directly=False, delivery_info={})`,
      );
      await python('echo.retry(countdown=0, throw=False)');
      await expect
        .poll(() => task.seen)
        .toMatchObject([
          { id, retries: 0 },
          { id, retries: 1 },
        ]);
      await expect.poll(() => servers.result(id)).toMatchObject({ result: ['second'] });
    });

    test('a revoke ends every call with its id, and no other', async () => {
      const task = shared.echo;
      await python('for id in ["same"] * 3 + ["same#other"] * 2: echo.apply_async(task_id=id, countdown=600)');
      await expect.poll(() => task.stats()).toMatchObject({ delayed: 5 });
      await python('app.control.revoke("same")');
      await expect.poll(() => task.stats()).toMatchObject({ delayed: 2 });
      await python('app.control.revoke("same#other")');
      await expect.poll(() => task.stats()).toMatchObject({ delayed: 0 });
      await python('[outcome(echo.delay()) for _ in range(2)]');
      expect(await servers.sheaf.client.keys('calls:*:celery-copies')).toEqual([]);
    });

    test('a delayed call is revoked at the end of a long list, and so is a whole group', async () => {
      const task = shared.echo;
      await python(
        'one = echo.apply_async(countdown=600); many = group(echo.s(n) for n in range(3)).apply_async(countdown=600)',
      );
      await expect.poll(() => task.stats()).toMatchObject({ delayed: 4 });
      await python('app.control.revoke([f"other {n}" for n in range(300)] + [one.id]); many.revoke()');
      expect(await python('[outcome(one), outcome(many[2])]')).toEqual([REVOKED, REVOKED]);
      await expect.poll(() => task.stats()).toMatchObject({ delayed: 0, waiting: 0 });
      expect(task.seen).toEqual([]);
    });
  });

  describe('results', () => {
    test('three calls make one batch, and each caller gets its own value', async () => {
      const app = servers.app();
      const sizes = [];
      app.batches('echo', { flushEvery: 3, flushInterval: 600 }, (requests) => {
        sizes.push(requests.length);
        for (const request of requests) request.resolve(request.args[0] * 10);
      });
      await startWorker(app);
      expect(await python('[result.get(timeout=30) for result in [echo.delay(n) for n in (1, 2, 3)]]')).toEqual([
        10, 20, 30,
      ]);
      expect(sizes).toEqual([3]);
      expect(app.logged).toEqual([]);
    });

    test('a get() that is already waiting is woken, and the result expires', async () => {
      const id = await python('result = echo.delay(1); result.id');
      const waiting = python('result.get(timeout=30)');
      const channel = `celery-task-meta-${id}`;
      await expect.poll(() => servers.celery.client.pubsub('NUMSUB', channel)).toEqual([channel, 1]);
      await serveEcho();
      expect(await waiting).toEqual([1]);
      expect(await servers.resultTtl(id)).toBeGreaterThan(86_000);
      expect(await python('abs(datetime.now(timezone.utc) - result.date_done) < timedelta(minutes=1)')).toBe(true);
    });

    test("the backend may be another database of Sheaf's own server", async () => {
      const backend = `${servers.sheaf.url}/5`;
      await serveEcho({}, servers.app({ backend }));
      await python.configure('', { backend });
      expect(await python('app.send_task("echo", [1]).get(timeout=30)')).toEqual([1]);
      expect(await servers.sheaf.client.keys('celery-task-meta-*')).toEqual([]);
    });

    test('a retry shows as RETRY, and then ends', async () => {
      const app = servers.app();
      const task = app.batches('echo', { flushEvery: 1 }, async ([request]) => {
        if (request.retries > 0) return request.resolve('done');
        await task.pause();
        request.retry({ error: new Error('later'), countdown: 0 });
      });
      await startWorker(app);
      await python('result = echo.delay()');
      await expect.poll(() => python('[result.state, str(result.info)]')).toEqual(['RETRY', 'later']);
      await task.resume();
      expect(await python('result.get(timeout=30)')).toBe('done');
    });

    test('with resultExtended, a result names its call', async () => {
      await serveEcho({}, servers.app({ resultExtended: true }));
      await python('result = echo.apply_async([1, "é"], {"y": 2}, retries=1); result.get(timeout=30)');
      const fields = await python('[result.name, result.args, result.kwargs, result.retries, result.queue]');
      expect(fields).toEqual(['echo', [1, 'é'], { y: 2 }, 1, testPrefix()]);
    });

    test("rpc:// carries values, errors and rejections, with no Redis of Celery's to store them", async () => {
      const app = servers.app({ backend: 'rpc://' });
      app.task('echo', {}, (value) => {
        if (value < 0) throw new RangeError('too low');
        return value;
      });
      await startWorker(app);
      await python.configure('', { backend: 'rpc://' });
      expect(await python('[outcome(result) for result in [echo.delay(n) for n in (1, -1, 2)]]')).toEqual([
        '1',
        'celery.exceptions.RangeError: too low',
        '2',
      ]);
      expect(await python('outcome(app.send_task("absent"))')).toMatch(/NotRegistered/);
      expect(await python('chain(echo.s(3), echo.s())().get(timeout=30)')).toBe(3);
    });

    test('ignore_result, on either side, stores nothing', async () => {
      const app = servers.app();
      const [echo, quiet] = [defineEcho(app), defineEcho(app, { ignoreResult: true }, 'quiet')];
      await startWorker(app);
      const ids = await python('[echo.apply_async([1], ignore_result=True).id, app.send_task("quiet", [2]).id]');
      await expect.poll(() => [...echo.values(), ...quiet.values()]).toEqual([1, 2]);
      await app.close();
      expect(await Promise.all(ids.map(servers.result))).toEqual([null, null]);
    });
  });

  describe('routes', () => {
    test('one task_routes line sends a task to Sheaf, and other queues are left alone', async () => {
      await Promise.all(['first', 'second'].map(servers.declare));
      const task = await serveEcho({}, servers.app({ queues: ['first', 'second'] }));
      await python.configure('task_routes={"echo": {"queue": "second"}}');
      await python(
        'app.send_task("stays"); echo.delay(1).get(timeout=30); echo.apply_async([2], queue="first").get(timeout=30)',
      );
      expect(task.values()).toEqual([1, 2]);
      expect(await servers.queued()).toBe(1);
    });
  });

  describe('revokes', () => {
    test('a revoke that comes before its message is remembered, also by a later worker', async () => {
      const first = await serveEcho();
      const id = `${testPrefix()}-early`;
      await python(`app.control.revoke("${id}")`);
      await expect.poll(() => keysOf(servers.sheaf, 'echo')).toContain('celery-revoked');
      await first.app.close();
      await python(`results = [echo.delay(1), echo.apply_async([2], task_id="${id}"), echo.delay(3)]`);
      const task = await serveEcho();
      expect(await python('[outcome(result) for result in results]')).toEqual(['[1]', REVOKED, '[3]']);
      expect(task.values()).toEqual([1, 3]);
      expect(await task.result(id).state()).toBe('REVOKED');
    });

    test('a revoke for named Python workers, and other commands, are passed over', async () => {
      const task = await serveEcho({}, servers.app({ controlExchange: 'own' }));
      await python.configure('control_exchange="own"');
      await python('kept, revoked = [echo.apply_async(countdown=600) for _ in range(2)]');
      await expect.poll(() => task.stats()).toMatchObject({ delayed: 2 });
      await python(
        'app.control.revoke(kept.id, destination=["w1@host"]); app.control.broadcast("ping"); revoked.revoke()',
      );
      await expect.poll(async () => task.result(await python('revoked.id')).state()).toBe('REVOKED');
      expect(await task.stats()).toMatchObject({ delayed: 1 });
      expect(task.app.logged).toEqual([]);
    });
  });

  test('what Celery would serve before its default is high, and what it would serve after is low', async () => {
    const task = await serveEcho({ flushEvery: 1 }, servers.app({ defaultPriority: 4 }));
    await task.pause();
    await python.configure('task_default_priority=4');
    await python('app.send_task("echo", [4], priority=4); [echo.apply_async([n], priority=n) for n in (9, 0)]');
    await expect.poll(() => task.stats()).toMatchObject({ waiting: 3 });
    await task.resume();
    await expect.poll(() => task.seen.length).toBe(3);
    expect(task.values()).toEqual(servers.rabbit ? [9, 4, 0] : [0, 4, 9]);
  });
}
