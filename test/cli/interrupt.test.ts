import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { expect, onTestFinished, test } from 'vitest';
import { gate, makeApp, range, sendAll, serve, useRedis } from '../support/harness.js';
import { appModule, ask, project, start } from './support.js';

const redis = useRedis();
// More than Redis changes in one step.
const COUNT = 12_000;

/** Starts a command whose connections to Redis stall once `hasBegun()` is true, and signals it then. */
async function interrupt(args, signal, hasBegun, options = {}) {
  const stalled = gate();
  const relay = createServer(async (client) => {
    const server = connect(Number(new URL(redis.url).port), '127.0.0.1').on('error', () => {});
    server.pipe(client.on('error', () => {}).on('close', () => server.destroy()));
    try {
      for await (const bytes of client) {
        if (await hasBegun()) stalled.open();
        else server.write(bytes);
      }
    } catch {
      server.destroy();
    }
  });
  await once(relay.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void relay.close());
  const command = start({ url: `redis://127.0.0.1:${relay.address().port}` }, [...args, '--yes'], options);
  await stalled.opened;
  command.child.kill(signal);
  return command.ended;
}

const stoppedBy = (signal, code) => ({
  code,
  stdout: '',
  stderr: expect.stringMatching(new RegExp(`^sheaf: stopped part-way by ${signal}\\. .*\n$`)),
});

async function backlog() {
  const task = makeApp(redis).taskNamed('task');
  await sendAll(task, range(COUNT));
  return { task, hasBegun: async () => (await task.stats()).waiting < COUNT };
}

test.each([
  ['SIGINT', 130],
  ['SIGTERM', 143],
])('%s ends a purge part-way, and says so', async (signal, code) => {
  const { task, hasBegun } = await backlog();
  expect(await interrupt(['purge', 'task'], signal, hasBegun)).toEqual(stoppedBy(signal, code));
  const stats = await task.stats();
  expect(stats.waiting).toBeGreaterThan(0);
  expect(stats).toMatchObject({ running: 0, dead: 0 });
});

test("the module's own signal listener neither delays an interrupted purge nor hides it", async () => {
  const { hasBegun } = await backlog();
  const cwd = project({
    'tasks.js': appModule(`process.on('SIGINT', () => app.close().then(() => process.exit(0)));`),
  });
  const ended = await interrupt(['-A', 'tasks.js', 'purge', 'task'], 'SIGINT', hasBegun, { cwd });
  expect(ended).toEqual(stoppedBy('SIGINT', 130));
});

test('Ctrl-C ends a cancel part-way, and running it again revokes the rest', async () => {
  const campaign = makeApp(redis).taskNamed('task').campaign('spring');
  await campaign.add(range(COUNT), (value) => ({ args: [value] }));
  const hasBegun = async () => (await campaign.progress()).revoked > 0;
  const args = ['campaign', 'cancel', 'task', 'spring'];

  expect(await interrupt(args, 'SIGINT', hasBegun)).toEqual(stoppedBy('SIGINT', 130));
  expect((await campaign.progress()).pending).toBeGreaterThan(0);
  expect(await ask(redis, [...args, '--yes'])).toMatchObject({ state: 'cancelled', revoked: COUNT });
});

test.each([
  ['retry', (dead) => COUNT - dead],
  ['remove', () => 0],
])('Ctrl-C ends dead %s part-way, and the other letters stay', async (action, waitingBeside) => {
  const task = await serve(redis, { flushEvery: 1_000 }, () => Promise.reject(new Error('no')));
  await (await sendAll(task, range(COUNT))).settled();
  await task.worker.stop();
  const hasBegun = async () => (await task.stats()).dead < COUNT;

  expect(await interrupt(['dead', action, 'task', '--all'], 'SIGINT', hasBegun)).toEqual(stoppedBy('SIGINT', 130));
  const { dead, waiting } = await task.stats();
  expect(dead).toBeGreaterThan(0);
  expect(waiting).toBe(waitingBeside(dead));
});
