import { expect, test } from 'vitest';
import { makeCertificate, ownTlsFront, ownTlsRedis } from '../support/certificate.js';
import { ownRedis } from '../support/servers.js';
import { appModule, ask, project, run, startWorkerCommand } from './support.js';

const TASKS = `app.task('add', {}, (x, y) => x + y);`;
const UNUSED = { url: 'not a URL, which -b replaces' };

test.each([
  ['SHEAF_BROKER_URL', (url) => [{ url }, []]],
  ['-b', (url) => [UNUSED, ['-b', url]]],
])('a self-signed Redis whose authority is named in %s serves commands and worker processes', async (_, via) => {
  const { port, certificate } = await ownTlsRedis();
  const cwd = project({ 'tasks.js': appModule(TASKS), 'my ca.pem': certificate.cert });
  const [redis, flags] = via(`rediss://127.0.0.1:${port}?ca=my%20ca.pem`);
  // A worker is ready only once its lease thread has reached Redis.
  await Promise.all([[], ['--processes', '1']].map((more) => startWorkerCommand(redis, cwd, [...flags, ...more])));

  const called = await run(redis, [...flags, '-A', 'tasks.js', 'call', 'add', '2', '3', '--wait'], { cwd });
  expect(called).toMatchObject({ code: 0, stdout: expect.stringContaining('5') });
  expect((await ask(redis, [...flags, 'status'], { cwd }))[0].workers).toHaveLength(2);
});

test('with no authority or another one, the command says how to name it', async () => {
  const { port, dir } = await ownTlsRedis();
  for (const query of ['', `?ca=${makeCertificate(dir).certFile}`]) {
    expect(await run({ url: `rediss://127.0.0.1:${port}${query}` }, ['status'])).toMatchObject({
      code: 3,
      stderr: expect.stringMatching(/^sheaf: TLS to .*self-signed.*\?ca=/),
    });
  }
});

test('the name in the certificate is still checked, against servername if the URL has one', async () => {
  const front = await ownTlsFront(await ownRedis(), 'redis.internal');
  const cwd = project({ 'ca.pem': front.cert });
  const url = `rediss://127.0.0.1:${front.port}?ca=ca.pem`;
  expect(await run({ url }, ['status'], { cwd })).toMatchObject({ code: 3, stderr: expect.stringMatching(/match/) });
  expect(await ask({ url: `${url}&servername=redis.internal` }, ['status'], { cwd })).toEqual([]);
});
