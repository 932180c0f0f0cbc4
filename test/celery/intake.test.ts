import { hash } from 'node:crypto';
import { deflateSync } from 'node:zlib';
import { App } from 'sheaf';
import { describe, expect, onTestFinished, test } from 'vitest';
import { keysOf, makeApp, range, startWorker, testPrefix } from '../support/harness.js';
import { defineEcho, message, numbered, proxyTo, useServers, withQuickSweeps } from './support.js';

const servers = useServers();
const { sheaf, celery, serveEcho } = servers;

describe('options', () => {
  const broker = 'redis://:secret@127.0.0.1:1';
  test.each([
    [broker, /must be an object/],
    [{ queues: ['q'] }, /give broker/],
    [{ broker }, /give queues/],
    [{ broker, queues: [] }, /queues must be a list/],
    [{ broker, queues: ['q'], result_backend: broker }, /Did you mean "backend"/],
    [{ broker: 'sqs://:secret@127.0.0.1', queues: ['q'] }, /celery.broker: the URL must start with redis.* or amqp/],
    [{ broker, backend: 'amqp://:secret@127.0.0.1', queues: ['q'] }, /celery.backend: the URL must start .* or rpc/],
    [{ broker: 'amqp://me:secret/x@127.0.0.1', queues: ['q'] }, /is malformed/],
    [{ broker: 'amqp://me:secret%@127.0.0.1', queues: ['q'] }, /stray %/],
    [{ broker: 'amqp://:secret@127.0.0.1?ssl_cert_reqs=none', queues: ['q'] }, /must start with .*amqps/],
    [{ broker: 'amqps://:secret@127.0.0.1?ssl_ca_certs=/absent', queues: ['q'] }, /cannot be read \(ENOENT/],
    [{ broker: `amqp://127.0.0.1;${broker}`, queues: ['q'] }, /RabbitMQ servers only/],
    [{ broker: `${broker};${broker}`, queues: ['q'] }, /only if they are Sentinels/],
    [{ broker: 'sentinel://:secret@127.0.0.1', queues: ['q'] }, /give transportOptions.masterName/],
    [{ broker, queues: ['q'], routes: { a: { queue: 'b' } } }, /maps task names to queue names/],
    [{ broker, queues: ['q'], transportOptions: { priority_steps: [0] } }, /Did you mean "prioritySteps"/],
    [{ broker, backend: { cluster: [broker] }, queues: ['q'] }, /celery.backend cannot be a Cluster/],
  ])('%j is refused, without its password', (option, reason) => {
    const make = () => new App({ broker, celery: option });
    expect(make).toThrow(reason);
    expect(make).not.toThrow(/secret/);
  });

  test("a worker does not start without Celery's broker, and says which is missing", async () => {
    const proxy = await proxyTo(celery);
    proxy.refuse();
    await expect(serveEcho({}, servers.app({ broker: proxy.url }))).rejects.toThrow(
      /Celery's broker: .*set celery.broker/,
    );
  });

  test('without a backend, no outcome is queued', async () => {
    const task = await serveEcho({}, servers.app({ backend: undefined }));
    await servers.push('nonsense', message({ body: '?' }), message({ args: [1] }));
    await expect.poll(task.values).toEqual([1]);
    await task.app.close();
    expect(await keysOf(sheaf, 'echo')).not.toContain('outbox');
  });
});

describe('reading', () => {
  const shared = servers.shareWorker('reading', (app) => ({ echo: defineEcho(app) }));

  test("kombu's tagged types arrive as exact values, and a caller's own as they were written", async () => {
    const tag = (type, value) => ({ __type__: type, __value__: value });
    const pairs = [
      [tag('datetime', '2030-01-02T03:04:05.678901+02:00'), '2030-01-02T03:04:05.678901+02:00'],
      [tag('date', '2030-01-02'), '2030-01-02'],
      [tag('time', '03:04:05.678901'), '03:04:05.678901'],
      [tag('decimal', '1.10'), '1.10'],
      [tag('uuid', { hex: '0123456789abcdef0123456789abcdef' }), '01234567-89ab-cdef-0123-456789abcdef'],
      [tag('bytes', 'é'), Buffer.from('é')],
      [tag('base64', '/w=='), Buffer.of(255)],
      ...[tag('money', '5 EUR'), { ...tag('date', 'x'), more: 1 }].map((value) => [value, value]),
    ];
    const task = shared.echo;
    await servers.push(message({ args: pairs.map(([sent]) => sent) }));
    await expect.poll(() => task.seen[0]?.args).toEqual(pairs.map(([, received]) => received));
  });

  test.each([
    ['a body that is not JSON', { body: '[[1], {' }, /malformed/],
    ['a body that is not UTF-8', { body: Buffer.from('[["\xff"], {}, {}]', 'latin1') }, /not UTF-8/],
    ['args that are no list', { body: '[{}, {}, {}]' }, /args is not a list/],
    ['an eta that is no time', { eta: 'soon' }, /eta is not an ISO time/],
    ['retries that are no count', { retries: -1 }, /retries is not a count/],
    ['damaged zlib', { compression: 'application/x-gzip' }, /malformed/],
    ['values nested too deeply', { body: `[${'['.repeat(50_000)}NaN${']'.repeat(50_000)}, {}, {}]` }, /malformed/],
    [
      'a workflow nested too deeply',
      { body: `[[], {}, {"chain": ${'['.repeat(3_000)}${']'.repeat(3_000)}}]` },
      /nested too deeply/,
    ],
    ['a next step that is no signature', { body: '[[], {}, {"chain": [5]}]' }, /a later step is not an object/],
    ['an endless integer', { body: `[[${'9'.repeat(5_000)}], {}, {}]` }, /over 4300 digits/],
    ['a request past the limit', { args: ['x'.repeat(4_200_000)] }, /past the limit of 4 MiB/],
    ['a zlib bomb', { body: deflateSync(Buffer.alloc(13e6, 32)), compression: 'application/x-gzip' }, /past the limit/],
  ])('%s fails alone, and is kept whole', async (id, fields, cause) => {
    const task = shared.echo;
    const sent = message({ ...fields, id });
    await servers.push(message({ args: [1] }), sent, message({ args: [2] }));
    await expect.poll(task.values).toEqual([1, 2]);
    expect((await task.deadLetters.get(id)).raw === sent).toBe(true);
    await expect
      .poll(() => servers.result(id))
      .toMatchObject({ status: 'FAILURE', result: { exc_message: [expect.stringMatching(cause)] } });
  });

  test('what names no task is kept under celery.unreadable', async () => {
    const task = shared.echo;
    await servers.push('two\nlines', '[1]', '{}', Buffer.of(255), message({ args: [1] }));
    await expect.poll(task.values).toEqual([1]);
    await expect.poll(() => shared.app.taskNames()).toContain('celery.unreadable');
    const kept = async () =>
      (await shared.app.taskNamed('celery.unreadable').deadLetters.list()).items.map(({ raw }) => raw);
    await expect.poll(kept).toEqual(['~["buffer","/w=="]', '{}', '"[1]"', '"two\\nlines"']);
  });

  test('a message too large to move is set aside on the broker, and its dead letter says where', async () => {
    const task = shared.echo;
    const sent = message({ id: 'huge' }).replace('"body":"', `"body":"${'x'.repeat(34e6)}`);
    await servers.push(sent, message({ args: [1] }));
    await expect.poll(task.values).toEqual([1]);
    const [, list] = /kept in the list (\S+)/.exec((await task.deadLetters.get('huge')).error.message);
    const digest = await celery.client.eval("return redis.sha1hex(redis.call('RPOP', KEYS[1]))", 1, list);
    expect(digest).toBe(hash('sha1', sent));
  });

  test('a chunk that unpacks to many megabytes arrives whole and in order', async () => {
    const task = shared.echo;
    const packed = (value) => deflateSync(JSON.stringify([[value, 'x'.repeat(1e6)], {}, {}]));
    await servers.push(...range(6).map((value) => message({ body: packed(value), compression: 'application/x-gzip' })));
    await expect.poll(task.values).toEqual(range(6));
  });
});

describe('tasks', () => {
  test('a message waits for a task that this worker does not serve, or that is only declared', async () => {
    const app = servers.app();
    const tasks = [defineEcho(app), defineEcho(app, {}, 'unserved'), app.batches('declared', {})];
    await startWorker(app, { tasks: ['echo'] });
    await servers.push(message({ task: 'unserved' }), message({ task: 'declared' }));
    for (const task of tasks.slice(1)) await expect.poll(() => task.stats()).toMatchObject({ waiting: 1, dead: 0 });
  });

  test('a task that only another worker knows gets its message, and its result is passed on', async () => {
    const other = makeApp(sheaf);
    defineEcho(other, {}, 'newer');
    await startWorker(other);
    // Only the relay's sweep finds this outbox.
    await withQuickSweeps(serveEcho);
    await servers.push(message({ task: 'newer', id: 'newer', args: [1] }));
    await expect.poll(() => servers.result('newer')).toMatchObject({ status: 'SUCCESS', result: [1] });
  });

  test('keys and schemas apply', async () => {
    const app = servers.app();
    const batches = [];
    const validate = (value) => (value > 0 ? { value } : { issues: [{ message: 'not positive' }] });
    const options = {
      flushEvery: 2,
      flushInterval: 0.2,
      groupBy: ({ args }) => String(args[0] % 2),
      schema: [{ '~standard': { version: 1, vendor: 'test', validate } }],
    };
    app.batches('echo', options, (requests) => void batches.push(requests.map(({ args }) => args[0])));
    await servers.push(...numbered(4, 1), message({ id: 'negative', args: [-1] }));
    await startWorker(app);
    await expect
      .poll(() => batches.toSorted())
      .toEqual([
        [1, 3],
        [2, 4],
      ]);
    await expect.poll(() => servers.result('negative')).toMatchObject({ result: { exc_type: 'SchemaError' } });
  });

  test('at maxWaiting, messages wait on the broker', async () => {
    const task = await serveEcho({ maxWaiting: 120 });
    await task.pause();
    await servers.push(...numbered(300));
    await expect.poll(() => task.stats()).toMatchObject({ waiting: 120 });
    await task.resume();
    await expect.poll(task.values).toEqual(range(300));
  });

  test('order holds across several workers', async () => {
    const values = [];
    for (const app of range(3).map(() => servers.app())) {
      app.batches('echo', { flushEvery: 500, flushInterval: 0, exclusive: true, ignoreResult: true }, (requests) => {
        values.push(...requests.map(({ args }) => args[0]));
      });
      await startWorker(app);
    }
    for (const round of range(5)) await servers.push(...numbered(700, round * 700));
    await expect.poll(() => values.length).toBe(3_500);
    expect(values).toEqual(range(3_500));
  });

  test('an idle worker blocks on each priority list, and so does not poll', async () => {
    const proxy = await proxyTo(celery);
    const lists = ['', '\x06\x163', '\x06\x166', '\x06\x169'].map((suffix) => testPrefix() + suffix);
    const waits = lists.map((list) => proxy.next(({ name, args }) => name === 'blmove' && args[0] === list));
    const task = await serveEcho({}, servers.app({ broker: proxy.url }));
    await Promise.all(waits);
    for (const [value, list] of lists.entries()) {
      await celery.client.lpush(list, message({ args: [value] }));
      await expect.poll(task.values).toContain(value);
    }
  });
});

describe('a full Redis', () => {
  const setLimit = (redis, bytes) => redis.client.config('SET', 'maxmemory', bytes);
  const fill = async (redis) => {
    onTestFinished(() => setLimit(redis, 0));
    await setLimit(redis, 1);
  };

  test("if it is Sheaf's, messages wait on Celery's broker", async () => {
    const task = await serveEcho();
    await fill(sheaf);
    await servers.push(...numbered(3));
    await expect.poll(() => task.app.logged.join()).toMatch(/RedisFullError/);
    expect(task.values()).toEqual([]);
    await setLimit(sheaf, 0);
    await expect.poll(task.values).toEqual(range(3));
  });

  test("if Sheaf shares it with Celery's backlog, it still drains, and results follow when there is room", async () => {
    await servers.push(...numbered(1_100), message({ id: 'last', args: [1_100] }));
    await fill(celery);
    const task = await serveEcho({}, makeApp(celery, { celery: servers.options() }));
    await expect.poll(() => task.seen.length).toBe(1_101);
    await setLimit(celery, 0);
    await expect.poll(() => servers.result('last')).toMatchObject({ status: 'SUCCESS' });
  });
});
