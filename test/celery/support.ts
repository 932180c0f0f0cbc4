import { type ChildProcess, spawn, spawnSync } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { connect as connectTcp, createServer } from 'node:net';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { connect } from 'amqplib';
import { afterAll, beforeAll, beforeEach, onTestFinished } from 'vitest';
import { rabbitIsMissing, startRabbit } from '../../scripts/rabbitmq-server.js';
import { keysOf, makeApp, range, startWorker, testPrefix, useRedis } from '../support/harness.js';
import { startProxy } from '../support/proxy.js';

// Debian's packages are for its own Python, which may not be the first on PATH.
const findPython = () =>
  (process.env.SHEAF_PYTHON ? [process.env.SHEAF_PYTHON] : ['/usr/bin/python3', 'python3']).find(
    (program) => spawnSync(program, ['-c', 'import celery, redis']).status === 0,
  );

const told = new Set();

/** In CI, a test whose program is missing fails. */
function skipFor(reason, skip) {
  if (process.env.CI) throw new Error(reason);
  // The default reporter only counts what is skipped.
  if (!told.has(reason)) process.stderr.write(`Skipped: ${reason}.\n`);
  told.add(reason);
  skip(reason);
}

/** Starts one RabbitMQ node for the tests of a file. Each test has a new `channel`, and a queue as Celery declares it. */
export function useRabbit(configure = undefined) {
  let connection: Awaited<ReturnType<typeof connect>>;
  const rabbit = {
    node: undefined,
    channel: undefined,
    async connect() {
      connection = (await connect(rabbit.node.url)).on('error', () => {});
      rabbit.channel = (await connection.createConfirmChannel()).on('error', () => {});
    },
    /** Publishes what `message()` gives, and waits until RabbitMQ has it. */
    async publish(queue, messages) {
      for (const { body, headers, properties } of messages.map((text) => JSON.parse(text))) {
        const options = { headers, correlationId: properties.correlation_id, contentType: 'application/json' };
        rabbit.channel.sendToQueue(queue, Buffer.from(body, 'base64'), { ...options, persistent: true });
      }
      await rabbit.channel.waitForConfirms();
    },
  };
  beforeAll(async () => {
    if (!rabbitIsMissing) rabbit.node = await startRabbit(configure);
  }, 120_000);
  beforeEach(async ({ skip }) => {
    if (rabbitIsMissing) skipFor(rabbitIsMissing, skip);
    await rabbit.connect();
    await rabbit.channel.assertQueue(testPrefix());
    return () => connection.close();
  });
  afterAll(() => rabbit.node?.stop());
  return rabbit;
}

/**
 * Starts a Redis for Sheaf and another for Celery, whose backend is in database 1. That is Celery's broker too, unless
 * `rabbit` is given. Each test has its own queue.
 */
export function useServers(rabbit = undefined) {
  const sheaf = useRedis();
  const celery = useRedis();
  const options = () => ({
    broker: rabbit?.node.url ?? celery.url,
    backend: `${celery.url}/1`,
    queues: [testPrefix()],
  });
  const inBackend = async (command) => (await command(celery.client.multi().select(1)).select(0).exec())[1][1];
  const makeCeleryApp = (changes = {}, appOptions = {}) =>
    makeApp(sheaf, { celery: { ...options(), ...changes }, ...appOptions });
  return {
    sheaf,
    celery,
    rabbit,
    options,
    inBackend,
    app: makeCeleryApp,
    // The lease is short so that the marks of chunks expire soon.
    serveEcho: async (taskOptions = {}, app = makeCeleryApp()) => {
      const task = defineEcho(app, taskOptions);
      await startWorker(app, { lease: 3 });
      return Object.assign(task, { app });
    },
    push: (...messages) => rabbit?.publish(testPrefix(), messages) ?? celery.client.lpush(testPrefix(), messages),
    /** The keys that the hand-over and the relay have in either Redis. */
    leftovers: async () => [
      ...(await celery.client.keys(`${testPrefix()}:*`)),
      ...(await keysOf(sheaf, 'echo')).filter((key) => /celery|outbox/.test(key)),
    ],
    queued: async (queue = testPrefix()) =>
      rabbit ? (await rabbit.channel.checkQueue(queue)).messageCount : celery.client.llen(queue),
    declare: (queue) => rabbit?.channel.assertQueue(queue),
    result: async (id) => JSON.parse(await inBackend((multi) => multi.get(`celery-task-meta-${id}`))),
    resultTtl: (id) => inBackend((multi) => multi.ttl(`celery-task-meta-${id}`)),
  };
}

/**
 * Starts the real Celery, and gives a function that runs Python code and resolves to its last value. In each test,
 * `app` is a Celery app that sends to the test's queue, and `echo` is one of its tasks.
 */
export function usePython(servers) {
  const program = findPython();
  let child: ChildProcess;
  let lines: AsyncIterator<string>;
  const python = async (code) => {
    child.stdin.write(`${JSON.stringify(code)}\n`);
    const { value, error } = JSON.parse((await lines.next()).value);
    if (error) throw new Error(error);
    return value;
  };
  python.program = program;
  python.configure = (settings = '', changes = {}) => {
    const { broker, backend, queues } = { ...servers.options(), ...changes };
    return python(
      `app = connect("${broker}", "${backend}", "${queues[0]}", ${settings})\n` +
        '@app.task(name="echo", shared=False)\ndef echo(*args, **kwargs): pass',
    );
  };
  beforeAll(() => {
    if (!program) return;
    child = spawn(program, ['-B', join(import.meta.dirname, 'caller.py')], { stdio: ['pipe', 'pipe', 'inherit'] });
    lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  });
  beforeEach(async ({ skip }) => {
    const reason = 'this test needs Python with the packages celery and redis (Debian: python3-celery, python3-redis)';
    if (!program) skipFor(reason, skip);
    await python.configure();
  });
  afterAll(() => child?.kill('SIGKILL'));
  return python;
}

/** A message of protocol 2, for what the real Celery cannot be made to write, or not in such numbers. */
export function message({ args = [], body = JSON.stringify([args, {}, {}]), ...headers } = {}) {
  return JSON.stringify({
    body: Buffer.from(body).toString('base64'),
    'content-encoding': 'utf-8',
    'content-type': 'application/json',
    headers: { task: 'echo', id: randomUUID(), ...headers },
    properties: { correlation_id: headers.id, body_encoding: 'base64' },
  });
}

/** Messages whose only argument counts up, and ends their id. */
export const numbered = (count, from = 0) =>
  range(count, from).map((value) => message({ id: `${testPrefix()}-${value}`, args: [value] }));

/** Defines a task named "echo" that answers with its arguments. `seen` has what its handler was given. */
export function defineEcho(app, options = {}, name = 'echo') {
  const seen = [];
  const task = app.batches(name, { flushEvery: 100, flushInterval: 0, ...options }, (requests) => {
    for (const request of requests) {
      const { id, args, kwargs, headers, retries } = request;
      seen.push({ id, args, kwargs, headers, retries, atMs: Date.now() });
      request.resolve(args);
    }
  });
  return Object.assign(task, { seen, values: () => seen.map(({ args }) => args[0]) });
}

/** A proxy to a Redis that lasts for one test. */
export async function proxyTo(redis) {
  const proxy = await startProxy(redis.server.port);
  onTestFinished(() => proxy.stop());
  return proxy;
}

/** A proxy to RabbitMQ that lasts for one test. */
export async function proxyToRabbit({ node }) {
  const sockets = new Set();
  let trap: { match(bytes: Buffer): boolean; spring(): void } | undefined;
  let isRefusing = false;
  const listener = createServer({ noDelay: true }, (client) => {
    const server = connectTcp({ port: node.port, host: '127.0.0.1', noDelay: true });
    for (const [socket, other] of [
      [client, server],
      [server, client],
    ]) {
      sockets.add(socket.on('error', () => {}).on('close', () => other.end()));
    }
    if (isRefusing) client.destroy();
    server.on('data', (bytes) => client.write(bytes));
    client.on('data', (bytes) => {
      if (!trap?.match(bytes)) return server.write(bytes);
      const { spring } = trap;
      trap = undefined;
      client.removeAllListeners('data');
      spring();
    });
  });
  await once(listener.listen(0, '127.0.0.1'), 'listening');
  const cut = () => {
    for (const socket of sockets) socket.destroy();
  };
  onTestFinished(() => {
    listener.close();
    cut();
  });
  return {
    url: `amqp://127.0.0.1:${listener.address().port}`,
    cut,
    /** Cuts every connection, and each new one. */
    refuse() {
      isRefusing = true;
      cut();
    },
    /** Keeps the next bytes from a client that `match`, and all that follow on their connection, from RabbitMQ. */
    holdBack: (match) =>
      new Promise((resolve) => {
        trap = { match, spring: resolve };
      }),
  };
}

/** Matches bytes that have the frame of an AMQP method of the class `basic`. */
export const basic = (method) => (bytes) =>
  bytes.includes(Buffer.of(0, 0, 0, 13, 0, 60, 0, { ack: 80, reject: 90 }[method]));
