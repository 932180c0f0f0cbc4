import { spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { connect as connectTcp, createServer } from 'node:net';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { connect } from 'amqplib';
import { App } from 'sheaf';
import { afterAll, afterEach, beforeAll, beforeEach, expect, onTestFinished, vi } from 'vitest';
import { rabbitIsMissing, startRabbit } from '../../scripts/rabbitmq-server.js';
import { auditAll } from '../support/audit.js';
import { setClock } from '../support/clock.js';
import { baseOf, keysOf, makeApp, range, startWorker, testPrefix, useRedis } from '../support/harness.js';
import { ownProxy } from '../support/servers.js';

/** How long other workers leave a page of the outbox to the worker that has it. */
export const OUTBOX_TURN_MS = 2_000;

const told = new Set();

/** In CI, a test whose program is missing fails. */
function skipFor(reason, skip) {
  if (process.env.CI) throw new Error(reason);
  // The default reporter only counts what is skipped.
  if (!told.has(reason)) process.stderr.write(`Skipped: ${reason}.\n`);
  told.add(reason);
  skip(reason);
}

/** Starts one RabbitMQ node for the tests of a file. Each test has a queue as Celery declares it. */
export function useRabbit(configure = undefined) {
  const rabbit = {
    node: undefined,
    channel: undefined,
    async connect() {
      const connection = (await connect(rabbit.node.url, { noDelay: true })).on('error', () => {});
      rabbit.channel = (await connection.createConfirmChannel()).on('error', () => {});
      rabbit.channel.on('close', () => {
        rabbit.channel = undefined;
      });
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
    if (rabbitIsMissing) return;
    rabbit.node = await startRabbit(configure);
    await rabbit.connect();
  }, 120_000);
  beforeEach(async ({ skip }) => {
    if (rabbitIsMissing) skipFor(rabbitIsMissing, skip);
    if (!rabbit.channel) await rabbit.connect();
    await rabbit.channel.assertQueue(testPrefix());
  });
  afterAll(() => rabbit.node?.stop());
  return rabbit;
}

/**
 * Starts a Redis for Sheaf and another for Celery, whose backend is in database 1. That is Celery's broker too, unless
 * `rabbit` is given. Each test has its own queue, unless it shares a worker.
 */
export function useServers(rabbit = undefined) {
  const sheaf = useRedis();
  const celery = useRedis();
  let sharedQueue: string | undefined;
  const queue = () => sharedQueue ?? testPrefix();
  const options = () => ({
    broker: rabbit?.node.url ?? celery.url,
    backend: `${celery.url}/1`,
    queues: [queue()],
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
    /** Starts one worker on the queue `name` for all tests of a `describe`. `define` gives the app its tasks. */
    shareWorker(name, define, changes = {}) {
      const shared = { app: undefined, logged: [] };
      beforeAll(async () => {
        if (rabbit && rabbitIsMissing) return;
        sharedQueue = name;
        await rabbit?.channel.assertQueue(name);
        const log = (line) => shared.logged.push(line);
        const logger = { warn: log, error: log };
        // No time that Celery sends may depend on this zone.
        shared.app = new App({
          broker: sheaf.url,
          prefix: name,
          timezone: 'Asia/Tokyo',
          logger,
          celery: { ...options(), ...changes },
        });
        Object.assign(shared, define(shared.app));
        await startWorker(shared.app);
      });
      afterEach(async () => {
        shared.logged.length = 0;
        if (shared.echo) shared.echo.seen.length = 0;
        expect(await auditAll(sheaf.client, name)).toEqual([]);
      });
      afterAll(() => {
        sharedQueue = undefined;
        return shared.app?.close();
      });
      return shared;
    },
    /** Starts a worker that moves messages, and leaves running them to others. */
    async startMover(celeryOptions = {}, appOptions = {}, workerOptions = {}) {
      const app = makeCeleryApp(celeryOptions, appOptions);
      app.batches('echo', {});
      app.task('other', {}, () => {});
      return Object.assign(app, { running: await startWorker(app, workerOptions) });
    },
    // The lease is short so that the marks of chunks expire soon.
    serveEcho: async (taskOptions = {}, app = makeCeleryApp()) => {
      const task = defineEcho(app, taskOptions);
      await startWorker(app, { lease: 3 });
      return Object.assign(task, { app });
    },
    push: (...messages) => rabbit?.publish(queue(), messages) ?? celery.client.lpush(queue(), messages),
    /** The keys that the hand-over and the relay have in either Redis. */
    leftovers: async () => [
      ...(await celery.client.keys(`${testPrefix()}:*`)),
      ...(await keysOf(sheaf, 'echo')).filter((key) => /celery|outbox/.test(key)),
    ],
    queued: async (name = queue()) =>
      rabbit ? (await rabbit.channel.checkQueue(name)).messageCount : celery.client.llen(name),
    declare: (name) => rabbit?.channel.assertQueue(name),
    /** Moves a task's clock forward, so that a test need not wait for a turn or a deadline to end. */
    skipAhead: (ms, task = 'echo') => setClock(sheaf.client, baseOf(task), ms),
    result: async (id) => JSON.parse(await inBackend((multi) => multi.get(`celery-task-meta-${id}`))),
    resultTtl: (id) => inBackend((multi) => multi.ttl(`celery-task-meta-${id}`)),
  };
}

/**
 * Starts the real Celery, and gives a function that runs Python code and resolves to its last value. In each test,
 * `app` is a Celery app that sends to the test's queue, and `echo` and `act` are its tasks.
 */
export function usePython(servers) {
  // It starts while the servers do.
  const starting = startCaller();
  let configured = '';
  const python = async (code) => {
    const { child, lines } = await starting;
    child.stdin.write(`${JSON.stringify(code)}\n`);
    const { value, error } = JSON.parse((await lines.next()).value);
    if (error) throw new Error(error);
    return value;
  };
  python.configure = async (settings = '', changes = {}) => {
    const { broker, backend, queues } = { ...servers.options(), ...changes };
    const code = `app, echo, act = connect("${broker}", "${backend}", "${queues[0]}", ${settings})`;
    if (code !== configured) await python(code);
    configured = code;
  };
  beforeEach(async ({ skip }) => {
    const reason = 'this test needs Python with the packages celery and redis (Debian: python3-celery, python3-redis)';
    python.program = (await starting)?.program ?? skipFor(reason, skip);
    await python.configure();
  });
  afterAll(async () => (await starting)?.child.kill('SIGKILL'));
  return python;
}

/** Gives nothing if no Python has the packages. */
async function startCaller() {
  // Debian's packages are for its own Python, which may not be the first on PATH.
  for (const program of process.env.SHEAF_PYTHON ? [process.env.SHEAF_PYTHON] : ['/usr/bin/python3', 'python3']) {
    const child = spawn(program, ['-B', join(import.meta.dirname, 'caller.py')], {
      stdio: ['pipe', 'pipe', 'inherit'],
    });
    const lines = createInterface({ input: child.on('error', () => {}).stdout })[Symbol.asyncIterator]();
    if ((await lines.next()).value === 'ready') return { program, child, lines };
  }
  return undefined;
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

/** Runs `start`, and makes the worker that it starts do its periodic sweeps five times a second. */
export function withQuickSweeps(start) {
  const every = setInterval;
  const timers = vi.spyOn(globalThis, 'setInterval').mockImplementation((run, ms) => every(run, Math.min(ms, 200)));
  return start().finally(() => timers.mockRestore());
}

/** A proxy to a Redis that lasts for one test. */
export const proxyTo = (redis) => ownProxy(redis.server);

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
