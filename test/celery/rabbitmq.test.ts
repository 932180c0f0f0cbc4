import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { freePort } from '../../scripts/redis-server.js';
import { launch } from '../examples/launch.js';
import { makeCertificate } from '../support/certificate.js';
import { keysOf, range, startWorker, testPrefix } from '../support/harness.js';
import { describeCallers } from './callers.js';
import { describeRabbitFaults } from './rabbitmq-faults.js';
import { describeRejections } from './rejections.js';
import { usePython, useRabbit, useServers } from './support.js';
import { defineSteps, describeWorkflows } from './workflows.js';

const [VHOST, USER, PASSWORD] = ['shop/eu', 'clerk', 'se/cr@t%é'];
let certFile = '';

const rabbit = useRabbit(({ dir, sparePort }) => {
  ({ certFile } = makeCertificate(dir));
  const allowed = { configure: '.*', write: '.*', read: '.*' };
  const definitions = {
    vhosts: [{ name: '/' }, { name: VHOST }],
    users: [
      { name: 'guest', password: 'guest', tags: '' },
      { name: USER, password: PASSWORD, tags: '' },
      { name: 'reader', password: 'reader', tags: '' },
    ],
    permissions: [
      { user: 'guest', vhost: '/', ...allowed },
      { user: USER, vhost: VHOST, ...allowed },
      { user: 'reader', vhost: '/', configure: '^$', write: '^$', read: '.*' },
    ],
  };
  writeFileSync(join(dir, 'definitions.json'), JSON.stringify(definitions));
  return [
    `load_definitions = ${join(dir, 'definitions.json')}`,
    `listeners.ssl.1 = 127.0.0.1:${sparePort}`,
    `ssl_options.certfile = ${certFile}`,
    `ssl_options.keyfile = ${certFile.replace(/pem$/, 'key')}`,
  ];
});
const servers = useServers(rabbit);
const { serveEcho } = servers;

describeRabbitFaults(servers);
describe('with Python', () => {
  const python = usePython(servers);

  describeCallers(servers, python);
  describeRejections(servers, python);
  describeWorkflows(servers, python);

  describe('queues', () => {
    test.each([
      ['with priorities', 'max_priority=9'],
      ['of the quorum type', 'queue_arguments={"x-queue-type": "quorum"}'],
      ['behind a topic exchange', 'exchange=Exchange("topics", "topic"), routing_key="a.b"'],
    ])('a worker that starts first waits for Celery to declare a queue %s', async (_kind, declaration) => {
      const queue = `${testPrefix()}-late`;
      const task = await serveEcho({}, servers.app({ queues: [queue] }));
      await expect.poll(() => task.app.logged).toEqual([expect.stringMatching(/has no queue "test\d+-late" yet/)]);
      await python('from kombu import Exchange, Queue');
      await python.configure(`task_queues=[Queue("${queue}", ${declaration})]`, { queues: [queue] });
      expect(await python('echo.delay(1).get(timeout=30)')).toEqual([1]);
      expect(task.seen[0].headers).toEqual({});
      expect(task.app.logged).toHaveLength(1);
    });

    test('a message that a caller sends twice under one id runs twice', async () => {
      const task = await serveEcho();
      await python('for _ in range(2): echo.apply_async([1], task_id="twice")');
      await expect.poll(task.values).toEqual([1, 1]);
    });

    test('a step for a queue that does not exist fails, with the reason, and holds up no other', async () => {
      const app = defineSteps(servers.app());
      await startWorker(app);
      await python('py, js = define(app, "py"), define(app, "js")');
      const lost = 'chain(js.add.s(1), py.add.s(1).set(queue="absent"), js.add.s(1))()';
      expect(await python(`outcome(app.AsyncResult(${lost}.id))`)).toMatch(/SendError: .*"py.add".* no queue "absent"/);
      const huge = 'chain(js.add.s(1), js.add.s(1).set(headers={"h": "x" * 70000}))()';
      expect(await python(`outcome(app.AsyncResult(${huge}.id))`)).toMatch(/SendError: .*cannot take its message/);
      // RabbitMQ closes the channel for a CC that is no list.
      const links =
        '[js.add.s(1).set(task_id="copied", headers={"CC": "a@example.com"}), js.add.s(1).set(task_id="beside")]';
      await python(`js.add.apply_async([1], link=${links}).id`);
      expect(await python('[outcome(app.AsyncResult(id)) for id in ("copied", "beside")]')).toEqual([
        expect.stringMatching(/SendError: .*cannot take its message \(invalid message.*CC/),
        '2',
      ]);
      expect(await python('outcome(chain(js.add.s(1), js.add.s(1))())')).toBe('2');
      expect(app.logged).toHaveLength(3);
    });

    test("a step for one of Sheaf's queues that nobody has declared goes by another", async () => {
      const later = `${testPrefix()}-later`;
      await serveEcho({}, servers.app({ queues: [later, testPrefix()] }));
      expect(await python(`outcome(chain(echo.s(1), echo.s(), echo.s().set(queue="${later}"))())`)).toBe('[[[1]]]');
    });

    test('a user who may only read serves plain calls, and refuses a chain before its handler runs', async () => {
      const broker = `amqp://reader:reader@127.0.0.1:${rabbit.node.port}`;
      const task = await serveEcho({}, servers.app({ broker }));
      const link = 'echo.s().set(task_id="told")';
      expect(await python(`outcome(chain(echo.s(1).on_error(${link}), echo.s())())`)).toMatch(
        /UnsupportedMessageError: .*must let Sheaf declare and use "test\d+.steps.test\d+" \(access to .* refused/,
      );
      expect(await python('outcome(app.AsyncResult("told"))')).toMatch(/SendError: .*must let Sheaf declare/);
      expect(await python('echo.delay(2).get(timeout=30)')).toEqual([2]);
      expect(task.values()).toEqual([2]);
      expect(task.app.logged).toEqual([
        expect.stringMatching(/this worker rejects calls in a chain/),
        expect.stringMatching(/revokes cannot be heard: access to exchange 'celery.pidbox'/),
        expect.stringMatching(/could not be sent/),
      ]);
    });

    test("a step's own headers arrive, and none of RabbitMQ's", async () => {
      const task = await serveEcho();
      await python('chain(echo.s(), echo.s().set(headers={"share": 0.5, "odd": {"!": [1]}}))().get(timeout=30)');
      expect(task.seen[1].headers).toEqual({ share: 0.5, odd: { '!': [1] } });
      await python('echo.apply_async(headers={"at": datetime(2030, 1, 2), "price": Decimal("-1.10")}).get(timeout=30)');
      expect(task.seen[2].headers).toEqual({ at: '2030-01-02T00:00:00.000Z', price: '-1.10' });
    });

    test('large messages arrive whole and in order, and a worker that stops leaves none unacknowledged', async () => {
      await python('for n in range(20): echo.apply_async([n, "x" * 500_000], ignore_result=True)');
      const task = await serveEcho();
      await expect.poll(task.values).toEqual(range(20));
      await task.app.close();
      expect(await rabbit.channel.checkQueue(testPrefix())).toMatchObject({ messageCount: 0, consumerCount: 0 });
      expect(await keysOf(servers.sheaf, 'echo')).toContain('celery-seen');
    });
  });

  describe('URLs', () => {
    const login = (password = PASSWORD) => `${USER}:${encodeURIComponent(password)}@127.0.0.1`;
    const vhost = encodeURIComponent(VHOST);

    test('a virtual host, a password and TLS', async () => {
      const broker = `amqps://${login()}:${rabbit.node.sparePort}/${vhost}?ssl_ca_certs=${certFile}`;
      await python.configure('', { broker: `amqp://${login()}:${rabbit.node.port}/${vhost}` });
      await python('result = echo.delay(1)');
      await serveEcho({}, servers.app({ broker }));
      expect(await python('result.get(timeout=30)')).toEqual([1]);
    });

    test("of several servers, the first that answers is used, under any of Celery's spellings", async () => {
      const broker = `amqp://127.0.0.1:${await freePort()};pyamqp://guest@127.0.0.1:${rabbit.node.port}//`;
      await serveEcho({}, servers.app({ broker }));
      expect(await python('echo.delay(1).get(timeout=30)')).toEqual([1]);
    });

    test.each([
      [
        'a wrong password',
        ({ port }) => `amqp://${login('hunter2')}:${port}/${vhost}`,
        /refused the user or the password/,
      ],
      ['a wrong virtual host', ({ port }) => `amqp://${login()}:${port}/other`, /"other".*virtual host does not exist/],
      [
        'an unknown certificate',
        ({ sparePort }) => `amqps://${login()}:${sparePort}/${vhost}`,
        /self.signed certificate/,
      ],
    ])('a worker does not start with %s, and says so without the password', async (_kind, url, reason) => {
      const error = await serveEcho({}, servers.app({ broker: url(rabbit.node) })).catch((thrown) => thrown);
      expect(error).toMatchObject({ name: 'ConnectError', message: expect.stringMatching(reason) });
      expect(error.stack).not.toMatch(/hunter2|cr(@|%40)t/);
    });
  });

  test('the example finds its primes', async () => {
    const run = launch('example', 'celery', 'rabbitmq');
    expect(await run.ended).toBe(0);
    expect(run.output).toContain('are [1000003, 1000033, 1000037, 1000039, 1000081, 1000099]');
    expect(run.output).toContain('50 numbers share one list of 168 divisors');
  });
});
