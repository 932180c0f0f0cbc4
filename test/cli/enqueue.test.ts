import { expect, test } from 'vitest';
import { makeApp, range, recorder, serve, startWorker, useRedis } from '../support/harness.js';
import { appModule, ask, project, run, start } from './support.js';

const redis = useRedis();
const table = (count) =>
  `id,name\n${range(count)
    .map((at) => `${at},Zoë ${at}\n`)
    .join('')}`;
const rowsFrom = (count) => range(count).map((at) => ({ id: String(at), name: `Zoë ${at}` }));

/** Starts an import of 6,000 rows, and stops it part-way: the task's maxWaiting holds it there. */
async function interruptedImport(flags, stop) {
  const seen = recorder();
  const task = await serve(redis, { flushEvery: 100, flushInterval: 0.05, maxWaiting: 1_500 }, seen.handler);
  await task.pause();
  const cwd = project({ 'rows.csv': table(6_000) });
  const first = start(redis, ['enqueue', 'task', 'rows.csv', ...flags], { cwd });
  await expect.poll(async () => (await task.stats()).waiting, { timeout: 45_000 }).toBe(1_500);
  await stop(first);
  await task.resume();
  return { seen, cwd, ended: await first.ended };
}

test('a 6,000-row import that is killed and run again gives 6,000 runs', async () => {
  const flags = ['--id-column', 'id'];
  const { seen, cwd } = await interruptedImport(flags, ({ child, ended }) => child.kill('SIGKILL') && ended);
  const second = await ask(redis, ['enqueue', 'task', 'rows.csv', ...flags, '--wait'], { cwd });
  expect(second).toMatchObject({ rows: 6_000, accepted: 4_500, duplicates: 1_500, succeeded: 6_000, pending: 0 });
  expect(seen.values()).toEqual(rowsFrom(6_000));
});

test('after Ctrl-C, an import with no ids names the line to go on from', async () => {
  const { seen, cwd, ended } = await interruptedImport([], ({ child }) => child.kill('SIGINT'));
  expect(ended.code).toBe(130);
  await ask(
    redis,
    ['enqueue', 'task', 'rows.csv', '--first-line', /--first-line (\d+)/.exec(ended.stderr)[1], '--wait'],
    { cwd },
  );
  expect(seen.values()).toEqual(rowsFrom(6_000));
});

test('a second run with another --id-column is refused, unless it has --append or a new --id-prefix', async () => {
  const byColumn = (name, ...flags) => ['enqueue', 'task', '-', '--id-column', name, ...flags];
  const input = table(50);
  await ask(redis, byColumn('id', '--last-line', '10'), { input });
  expect(await run(redis, byColumn('name'), { input })).toMatchObject({
    code: 2,
    stderr: expect.stringMatching(/sent with "id" as their id.*Nothing was sent/),
  });
  expect(await ask(redis, byColumn('name', '--id-prefix', 'again-'), { input })).toMatchObject({ accepted: 50 });
  expect(await ask(redis, byColumn('name', '--append'), { input })).toMatchObject({ accepted: 50 });
  expect(await ask(redis, byColumn('id'), { input })).toMatchObject({ accepted: 41, duplicates: 9 });
});

test.each([
  ['refers to one earlier request', 'id,parent\n7,1\n'],
  ['repeats earlier ids', 'id,seats\n7,1\n8,2\n9,1\n'],
  ['has cells that cannot be ids', `id,note,text\n7,,${'x'.repeat(2_000)}\n8,1,y\n`],
])('a new file is not mistaken for a second run if another column %s', async (_, input) => {
  const args = ['enqueue', 'task', '-', '--id-column', 'id'];
  await ask(redis, args, { input: table(3) });
  expect(await ask(redis, args, { input })).toMatchObject({ duplicates: 0 });
});

test('standard input is checked whole before anything is sent', async () => {
  const task = makeApp(redis).taskNamed('task');
  const refused = await run(redis, ['enqueue', 'task', '-'], { input: `${table(20_000)}1,2,3\n` });
  expect(refused).toMatchObject({ code: 2, stderr: expect.stringContaining('line 20002: it has 3 cells') });
  expect(await task.stats()).toMatchObject({ waiting: 0 });

  const sent = await run(redis, ['enqueue', 'task', '-'], { input: table(20_000) });
  expect(sent).toEqual({
    code: 0,
    stdout: 'Sent 20,000 requests to "task".\n',
    stderr: expect.stringContaining('no worker'),
  });
  expect(await task.stats()).toMatchObject({ waiting: 20_000 });
});

test("with -A, a row that breaks the task's schema stops the whole file", async () => {
  const schema = 'z.object({ email: z.email() })';
  const cwd = project({
    'tasks.js': appModule(`import { z } from 'zod';\napp.task('task', { schema: [${schema}] });`),
  });
  const refused = await run(redis, ['-A', 'tasks.js', 'enqueue', 'task', '-'], {
    cwd,
    input: 'email\nuser1@example.com\nnobody\n',
  });
  expect(refused).toMatchObject({ code: 2, stderr: expect.stringMatching(/line 3: .*email/) });
  expect(await makeApp(redis).taskNamed('task').stats()).toMatchObject({ waiting: 0 });
});

test('--wait exits non-zero if a request failed, and a large integer arrives exact', async () => {
  const seen = recorder((requests) => requests[0].reject(new Error('no')));
  await serve(redis, { flushEvery: 2 }, seen.handler);
  const ended = await run(redis, ['enqueue', 'task', '-', '--wait'], { input: '{"n":1}\n{"n":9007199254740993}\n' });
  expect(ended).toMatchObject({ code: 1, stdout: 'Sent 2 requests to "task".\n1 succeeded, 1 failed.\n' });
  expect(seen.values()).toEqual([{ n: 1 }, { n: 9007199254740993n }]);
});

test('--wait ends at its timeout, and when results have expired', async () => {
  const timedOut = await run(redis, ['enqueue', 'idle', '-', '--timeout', '0.1'], { input: table(3) });
  expect(timedOut).toMatchObject({ code: 4, stdout: expect.stringContaining('3 with no result') });

  const app = makeApp(redis, { resultExpires: 0.001 });
  app.batches('forgetful', { flushEvery: 3, flushInterval: 600 }, () => {});
  await startWorker(app);
  const waiting = start(redis, ['enqueue', 'forgetful', '-', '--wait'], { input: table(2) });
  await expect.poll(() => waiting.stdout, { timeout: 45_000 }).toContain('Sent 2');
  // The command is held still, so that it cannot see the results in their one millisecond.
  waiting.child.kill('SIGSTOP');
  const task = app.taskNamed('forgetful');
  await task.flush();
  await expect.poll(() => task.stats()).toMatchObject({ waiting: 0, running: 0 });
  // Another caller's request keeps the task from being empty.
  await task.applyAsync([], { countdown: 600 });
  waiting.child.kill('SIGCONT');
  expect(await waiting.ended).toMatchObject({
    code: 4,
    stdout: expect.stringContaining('2 ended with an expired result'),
    stderr: expect.stringContaining('results expired'),
  });
});

test('--wait on a task with ignoreResult is refused before anything is sent', async () => {
  const task = await serve(redis, { flushEvery: 10, ignoreResult: true }, () => {});
  const refused = await run(redis, ['enqueue', 'task', '-', '--wait'], { input: table(3) });
  expect(refused).toMatchObject({ code: 2, stderr: expect.stringContaining('ignoreResult') });
  expect(await task.stats()).toMatchObject({ waiting: 0 });
});

test('a file that is larger than the heap is streamed', async () => {
  const cwd = project({ 'rows.jsonl': `${JSON.stringify({ text: 'x'.repeat(10_000) })}\n`.repeat(6_000) });
  const env = { NODE_OPTIONS: '--max-old-space-size=48' };
  expect(await ask(redis, ['enqueue', 'task', 'rows.jsonl'], { cwd, env })).toMatchObject({ accepted: 6_000 });
});

test('a list with repeated ids is refused with a way on, which sends the first row of each', async () => {
  const seen = recorder();
  const task = await serve(redis, { flushEvery: 1_000, flushInterval: 0.05 }, seen.handler);
  const again = range(12_000).map((at) => `${at} ,Again\n`);
  const input = `${table(12_000)}${again.join('')}7,Once more\n`;
  const args = ['enqueue', 'task', '-', '--id-column', 'id'];
  const refused = await run(redis, args, { input });
  expect(refused).toMatchObject({ code: 2, stderr: expect.stringMatching(/12,001 rows repeat an id.*--skip-repeats/) });
  expect(refused.stderr.match(/is also on line/g)).toHaveLength(10);
  expect(await task.stats()).toMatchObject({ waiting: 0, running: 0 });

  const sent = await ask(redis, [...args, '--skip-repeats', '--wait'], { input });
  expect(sent).toMatchObject({ rows: 24_001, repeats: 12_001, accepted: 12_000, duplicates: 0, succeeded: 12_000 });
  expect(seen.values().sort((one, other) => one.id - other.id)).toEqual(rowsFrom(12_000));
});

test('--skip-repeats tells apart two ids whose hashes start alike', async () => {
  // The SHA-1 hashes of these ids share their first 48 bits.
  const input = 'id\nu4851978\nu5902852\nu5902852\nu4851978\n';
  const args = ['enqueue', 'task', '-', '--id-column', 'id', '--skip-repeats', '--dry-run'];
  const { repeats, requests } = await ask(redis, args, { input });
  expect({ repeats, ids: requests.map(({ id }) => id) }).toEqual({ repeats: 2, ids: ['u4851978', 'u5902852'] });
});
