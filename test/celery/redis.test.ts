import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { freePort } from '../../scripts/redis-server.js';
import { ownTlsRedis } from '../support/certificate.js';
import { startWorker, testPrefix } from '../support/harness.js';
import { spawnWorker } from '../support/processes.js';
import { ownSentinel } from '../support/sentinel.js';
import { ownRedis } from '../support/servers.js';
import { describeCallers } from './callers.js';
import { describeRejections } from './rejections.js';
import { defineEcho, message, numbered, proxyTo, usePython, useServers } from './support.js';
import { describeWorkflows } from './workflows.js';

const servers = useServers();
const python = usePython(servers);
const { serveEcho } = servers;

describeCallers(servers, python);
describeRejections(servers, python);
describeWorkflows(servers, python);

describe('lists and keys', () => {
  test('the priority lists are served in order', async () => {
    await python('for priority in (9, 5, 0, 6, 2, 3): echo.apply_async([priority], priority=priority)');
    const task = await serveEcho();
    await expect.poll(task.values).toEqual([0, 2, 5, 3, 6, 9]);
  });

  test("the broker's key prefix is used as it is, and the backend's gains its separator", async () => {
    await serveEcho({}, servers.app({ keyPrefix: 'pre:', backendKeyPrefix: 'results' }));
    await python.configure('broker_transport_options={"global_keyprefix": "pre:"}');
    const id = await python('echo.apply_async([1], priority=3).id');
    await python(`app.backend.task_keyprefix = b"results_celery-task-meta-"`);
    expect(await python(`app.AsyncResult("${id}").get(timeout=30)`)).toEqual([1]);
  });

  const GUIDE = 'broker_transport_options={"priority_steps": list(range(10)), "sep": ":"}';

  test("the priority steps of Celery's routing guide are served", async () => {
    await python.configure(GUIDE);
    await python('results = [echo.apply_async([n], priority=n) for n in (5, 1, 0)]');
    const transportOptions = { prioritySteps: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], sep: ':' };
    const task = await serveEcho({}, servers.app({ transportOptions }));
    await expect.poll(task.values).toEqual([0, 1, 5]);
    expect(task.app.logged).toEqual([]);
  });

  test('without the option, the worker names the list and the option', async () => {
    await python.configure(GUIDE);
    await python('echo.apply_async(priority=5).id');
    const { app } = await serveEcho();
    await expect.poll(() => app.logged.join()).toMatch(/list "test\d+:5".*celery.transportOptions/);
  });

  test("a header keeps any of Python's numbers", async () => {
    const task = await serveEcho();
    await python('echo.apply_async(headers={"big": 2**64, "odd": float("nan")}).get(timeout=30)');
    expect(task.seen[0].headers).toEqual({ big: 2n ** 64n, odd: NaN });
  });

  test('a step whose queue is another kind of key fails, and holds up no other', async () => {
    await servers.celery.client.set(`${testPrefix()}-text`, 'kept');
    await serveEcho();
    const sent = `chain(echo.s(1), echo.s().set(queue="${testPrefix()}-text"))()`;
    expect(await python(`outcome(${sent})`)).toMatch(/SendError: .*is no list/);
    expect(await python('outcome(chain(echo.s(1), echo.s())())')).toBe('[[1]]');
  });

  test('the rpc:// results of a caller that has gone expire', async () => {
    await serveEcho({}, servers.app({ backend: 'rpc://' }, { resultExpires: 60 }));
    await python.configure('', { backend: 'rpc://' });
    await python('echo.apply_async([1], reply_to="gone").id');
    await expect.poll(() => servers.celery.client.ttl('gone')).toBeGreaterThan(50);
  });

  test.each([
    ['a day', 'result_expires=60', 86_400],
    ["Celery's result_expires", 'result_expires=200_000', 200_000],
    ['ever, if Celery keeps them so', 'result_expires=None', -1],
  ])("whatever resultExpires is, a chord's parts are kept for %s", async (_time, setting, seconds) => {
    await python.configure(setting);
    const id = await python('chord([echo.s(1), echo.s(2).set(countdown=600)], echo.s())().parent.id');
    await serveEcho({}, servers.app({}, { resultExpires: 1 }));
    const ttl = (end) => servers.inBackend((multi) => multi.ttl(`celery-taskset-meta-${id}.${end}`));
    await expect.poll(() => ttl('j')).not.toBe(-2);
    for (const end of ['j', 's']) expect(await ttl(end)).toBeCloseTo(seconds, -2);
  });

  test('a worker is busy until its outcomes have reached Celery, so that a burst leaves none behind', async () => {
    const proxy = await proxyTo(servers.celery);
    const holding = proxy.holdBack('celery-store');
    const app = servers.app({ backend: `${proxy.url}/1` });
    app.task('echo', {}, () => 1);
    const worker = await startWorker(app);
    const id = await python('echo.delay().id');
    await holding;
    await app.taskNamed('echo').stats();
    expect(worker.isBusy).toBe(true);
    proxy.cut();
    await expect.poll(() => worker.isBusy).toBe(false);
    await expect.poll(() => servers.result(id)).toMatchObject({ result: 1 });
  });

  test('a backend that is sharded behind one endpoint gets its results', async () => {
    // One Cluster node that has every slot refuses keys of several slots as such a service does. Only INFO tells them apart.
    const node = await ownRedis((server) => ['--cluster-enabled', 'yes', '--cluster-port', server.sparePort]);
    await node.client.call('CLUSTER', 'ADDSLOTSRANGE', 0, 16383);
    await expect.poll(() => node.client.call('CLUSTER', 'INFO')).toContain('cluster_state:ok');
    await node.client.call('ACL', 'SETUSER', 'front', 'on', '>secret', '~*', '&*', '+@all', '-info');
    await servers.push(...numbered(50));
    const task = await serveEcho({}, servers.app({ backend: `redis://front:secret@127.0.0.1:${node.port}` }));
    await expect.poll(() => node.client.dbsize()).toBe(50);
    expect(task.app.logged.join()).not.toContain('CROSSSLOT');
  });
});

test('a part whose worker was given up for lost, and then ends it after all, is counted once', async () => {
  const frozen = spawnWorker(
    servers.sheaf,
    ({ app, tell, cue }) =>
      app.task('echo', {}, async () => {
        tell('running');
        await cue();
        return 'late';
      }),
    { lease: 1 },
  );
  await frozen.started;
  const app = servers.app();
  const task = defineEcho(app);
  app.task('other', {}, () => {});
  await startWorker(app, { tasks: ['other'] });
  const [body, chord, part] = await python(
    'result = chord([echo.s(), echo.s().set(queue="unread")], echo.s())(); [result.id, result.parent.id, result.parent[0].id]',
  );
  await expect.poll(() => frozen.told).toEqual(['running']);
  frozen.freeze();
  await startWorker(app, { lease: 1 });
  await expect.poll(() => servers.result(part)).toMatchObject({ result: { exc_type: 'WorkerLostError' } });
  frozen.cue();
  frozen.thaw();
  await expect.poll(() => servers.result(part)).toMatchObject({ status: 'SUCCESS', result: 'late' });
  await app.close();
  const parts = await servers.inBackend((multi) => multi.zrange(`celery-taskset-meta-${chord}.j`, 0, -1));
  expect(parts).toEqual([expect.stringContaining('WorkerLostError')]);
  expect([await servers.result(body), await servers.queued(), task.seen]).toEqual([null, 0, []]);
});

test("any JSON in a later step reaches that step's queue unchanged", async () => {
  const numeral = fc.oneof(
    fc.bigInt({ min: -(10n ** 30n), max: 10n ** 30n }).map(String),
    fc.double().map((value) => (Number.isFinite(value) ? value.toExponential() : String(value))),
    fc.integer().map((value) => `${value}.0`),
  );
  const { text } = fc.letrec((tie) => ({
    text: fc.oneof(
      { maxDepth: 3 },
      numeral,
      fc.string({ unit: 'binary' }).map((value) => JSON.stringify(value)),
      fc.array(tie('text')).map((items) => `[${items.join(',')}]`),
      tie('text').map((value) => `{"__type__":"datetime","__value__":${value}}`),
    ),
  }));
  const values = fc.sample(text, { seed: 14, numRuns: 200 });
  const queue = `${testPrefix()}-next`;
  const step = (value) => `{"task": "next", "args": [${value}], "immutable": true, "options": {"queue": "${queue}"}}`;
  await serveEcho();
  await servers.push(...values.map((value) => message({ body: `[[], {}, {"chain": [${step(value)}]}]` })));
  await expect.poll(() => servers.queued(queue)).toBe(values.length);
  const sent = (await servers.celery.client.lrange(queue, 0, -1)).map((text) => JSON.parse(text).body);
  const args = sent.map((body) => /^\[\[(.*)\],{},{"callbacks"/s.exec(Buffer.from(body, 'base64').toString())[1]);
  expect(args.toSorted()).toEqual(values.toSorted());
});

describe("Celery's URLs", () => {
  async function expectServed(broker, client, options = {}) {
    const app = servers.app({ broker, backend: broker, ...options });
    defineEcho(app);
    await startWorker(app);
    await client.lpush(testPrefix(), message({ id: 'by-url' }));
    await expect.poll(() => client.get('celery-task-meta-by-url')).toContain('SUCCESS');
    await app.close();
    await client.del('celery-task-meta-by-url');
  }

  test('rediss:// takes the ssl_ parameters, and checks the certificate unless told not to', async () => {
    const { port, client, certificate } = await ownTlsRedis(() => []);
    const own = `ssl_certfile=${certificate.certFile}&ssl_keyfile=${certificate.certFile.replace(/pem$/, 'key')}`;
    const url = `rediss://127.0.0.1:${port}/0?${own}&socket_timeout=5`;
    await expectServed(
      `${url}&ssl_cert_reqs=required&ssl_ca_certs=${encodeURIComponent(certificate.certFile)}`,
      client,
    );
    await expectServed(`${url}&ssl_cert_reqs=CERT_NONE`, client);
    await expect(serveEcho({}, servers.app({ broker: `${url}&ssl_cert_reqs=required` }))).rejects.toThrow(
      /certificate/,
    );
  });

  test.each(['redis+socket', 'socket'])('%s:// takes its database from virtual_host', async (scheme) => {
    const { dir, client } = await ownRedis((server) => ['--unixsocket', `${server.dir}/socket`], { db: 3 });
    await expectServed(`${scheme}://${dir}/socket?virtual_host=3`, client);
  });

  test('sentinel:// names several Sentinels, of which the first may be away', async () => {
    const { master, sentinel } = await ownSentinel(1);
    await master.client.select(2);
    const urls = [await freePort(), sentinel.port].map((port) => `sentinel://127.0.0.1:${port}/2`);
    await expectServed(urls.join(';'), master.client, { transportOptions: { masterName: 'main' } });
  });
});
