import { describe, expect, test } from 'vitest';
import { makeApp, range, recorder, serve, startWorker, useRedis } from '../support/harness.js';
import { ask, project, run, start } from './support.js';

const redis = useRedis();
const SOON = { flushEvery: 100, flushInterval: 0.05 };
const PATIENT = { timeout: 45_000 };
const PEOPLE = 'zip,name\n00123,Zoë\n00124,Al\n00123,Zoë\n00125,Bo\n';
const FIRST_THREE = ['--last-line', '4'];

const enqueue = (...flags) => ['enqueue', 'task', '-', '--campaign', 'spring', ...flags];
const unserved = () => makeApp(redis).taskNamed('task');

/** Leaves the campaign as an import that stopped part-way would: open, with the requests that these flags give. */
async function begun(input, flags) {
  const { requests } = await ask(redis, enqueue('--dry-run', ...flags), { input });
  const campaign = unserved().campaign('spring');
  await campaign.add(requests, (call) => call);
  return campaign;
}

test.each([
  ['with', ['--id-column', 'n'], (at) => at],
  ['without', [], (at) => at % 2_500],
])('an import %s --id-column that is killed and run again runs each row once', async (_, flags, numberAt) => {
  const seen = recorder();
  const task = await serve(redis, { ...SOON, maxWaiting: 3_000 }, seen.handler);
  await task.pause();
  const numbers = range(6_000).map(numberAt);
  const input = `n,name\n${numbers.map((n) => `${n},Zoë\n`).join('')}`;
  const first = start(redis, enqueue(...flags), { input });
  await expect.poll(async () => (await task.stats()).waiting, PATIENT).toBe(3_000);
  first.child.kill('SIGKILL');
  await first.ended;
  expect(await task.campaign('spring').progress()).toMatchObject({ state: 'open', total: 3_000 });
  await task.resume();

  const second = await ask(redis, enqueue(...flags, '--wait'), { input });
  expect(second).toMatchObject({ accepted: 3_000, duplicates: 3_000, state: 'finished', succeeded: 6_000 });
  const third = await ask(redis, enqueue(...flags, '--wait'), { input });
  expect(third).toMatchObject({ accepted: 0, duplicates: 6_000, state: 'finished', succeeded: 6_000 });
  expect(
    seen
      .values()
      .map(({ n }) => Number(n))
      .sort(),
  ).toEqual(numbers.sort());
});

test('Ctrl-C leaves the campaign open, and says to run the command again', async () => {
  const task = await serve(redis, { ...SOON, maxWaiting: 100 }, () => {});
  await task.pause();
  const command = start(redis, enqueue(), { input: '{"n":1}\n'.repeat(6_000) });
  await expect.poll(async () => (await task.stats()).waiting, PATIENT).toBe(100);
  command.child.kill('SIGINT');
  await expect.poll(() => command.stderr, PATIENT).toContain('stopping');
  await task.resume();
  expect(await command.ended).toMatchObject({ code: 130, stderr: expect.stringContaining('Run the same command') });
  expect(await task.campaign('spring').progress()).toMatchObject({ state: 'open' });
});

describe('a second run knows its rows in a file that was', () => {
  test.each([
    ['sorted', 'zip,name\n00125,Bo\n00124,Al\n00123,Zoë\n00123,Zoë\n'],
    ['saved by a spreadsheet', `\ufeff${PEOPLE.replaceAll(',', ';').replaceAll('\n', '\r\n')}`],
    ['quoted and padded', PEOPLE.replace(/[^,\n]+/g, ' "$&" ')],
    ['given other headings, in another order', PEOPLE.replace('zip,name', 'ZIP,Name').replace(/(.*),(.*)/g, '$2,$1')],
    ['converted to JSON Lines', PEOPLE.replace(/.*\n/, '').replace(/(.*),(.*)/g, '{"name":"$2","zip":"$1"}')],
  ])('%s', async (_, input) => {
    const campaign = await begun(PEOPLE, FIRST_THREE);
    expect(await ask(redis, enqueue(), { input })).toMatchObject({ accepted: 1, duplicates: 3 });
    expect(await campaign.progress()).toMatchObject({ state: 'sealed', total: 4 });
  });
});

test('the ids made from rows never change, since a later version may finish an import', async () => {
  const { requests } = await ask({ url: 'unix:///nowhere/redis.sock' }, enqueue('--dry-run'), { input: PEOPLE });
  // The start of the SHA-256 hash of {"name":"Zoë","zip":"00123"}.
  expect([requests[0].id, requests[2].id]).toEqual(['04a1a260baa263962c58fa26', '04a1a260baa263962c58fa26-2']);
});

describe('an open campaign refuses a run that would send its rows again', () => {
  const BY_NAME = ['--id-column', 'name', '--skip-repeats'];
  const BY_ZIP = ['--id-column', 'zip', '--skip-repeats'];
  test.each([
    ['a spreadsheet dropped the zeros', [], PEOPLE.replaceAll('00', ''), [], /has 3 requests that match no row/],
    ['a row that was sent is edited', [], PEOPLE.replace('Al', 'Alf'), [], /has 1 request that matches no row/],
    ['--id-column is dropped', BY_NAME, PEOPLE, [], /has 2 requests that match no row/],
    ['--id-column is another', BY_NAME, PEOPLE, BY_ZIP, /has 2 requests that match no row/],
    ['--id-prefix is added', BY_NAME, PEOPLE, [...BY_NAME, '--id-prefix', 'x'], /has 2 requests that match no row/],
    ['the ids lost their zeros', BY_ZIP, PEOPLE.replaceAll('00', ''), BY_ZIP, /has 2 requests that match no row/],
    ['--id-column is added', [], PEOPLE, BY_NAME, /was begun without --id-column/],
  ])('when %s', async (_, firstFlags, input, flags, message) => {
    const campaign = await begun(PEOPLE, [...FIRST_THREE, ...firstFlags]);
    const before = await campaign.progress();
    expect(await run(redis, enqueue(...flags), { input })).toMatchObject({
      code: 2,
      stderr: expect.stringMatching(message),
    });
    expect(await campaign.progress()).toEqual(before);
  });

  test('unless it is told to --append', async () => {
    const campaign = await begun(PEOPLE, []);
    expect(await ask(redis, enqueue('--append'), { input: 'zip,name\n00126,Cy\n' })).toMatchObject({ accepted: 1 });
    expect(await campaign.progress()).toMatchObject({ state: 'sealed', total: 5 });
  });
});

test('with --id-column, a row that was edited between runs is not sent again, and the command says so', async () => {
  await begun('id,name\n1,Al\n', ['--id-column', 'id']);
  const sent = await run(redis, enqueue('--id-column', 'id', '--json'), { input: 'id,name\n1,Alf\n2,Bo\n' });
  expect(JSON.parse(sent.stdout)).toMatchObject({ accepted: 1, duplicates: 1 });
  expect(sent.stderr).toContain('its new values were not sent');
});

test('a sealed campaign refuses a file with a new row', async () => {
  expect((await run(redis, enqueue(), { input: PEOPLE })).stdout).toBe(
    'Sent 4 requests to campaign "spring" of "task".\n',
  );
  expect(await run(redis, enqueue(), { input: `${PEOPLE}00126,Cy\n` })).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('is sealed, and lacks the row on line 6. Nothing was sent.'),
  });
  expect(await unserved().campaign('spring').progress()).toMatchObject({ total: 4 });
});

test('an id that a request outside the campaign has stops the import, until that request has ended', async () => {
  const outsider = await unserved().applyAsync([], { id: 'spring/bob' });
  const [flags, input] = [enqueue('--id-column', 'name'), 'name\nada\nbob\neve\n'];
  const { stderr } = await run(redis, flags, { input });
  expect(stderr).toMatch(/cannot take "spring\/bob".* Redis has 1 of 3 rows.* Run the same command again/);
  await outsider.revoke();
  expect(await ask(redis, flags, { input })).toMatchObject({ accepted: 2, duplicates: 1 });
});

test('a second run does not revive a cancelled campaign', async () => {
  await ask(redis, enqueue(), { input: PEOPLE });
  await unserved().campaign('spring').cancel();
  expect(await run(redis, enqueue('--wait'), { input: PEOPLE })).toMatchObject({
    code: 1,
    stdout: expect.stringContaining('4 revoked'),
    stderr: expect.stringContaining('was cancelled'),
  });
});

test('--skip-repeats sends identical rows once', async () => {
  const sent = await ask(redis, enqueue('--skip-repeats'), { input: PEOPLE });
  expect(sent).toEqual({ task: 'task', campaign: 'spring', rows: 4, repeats: 1, accepted: 3, duplicates: 0 });
});

test('--wait needs neither stored results nor a full batch, and exits with 1 if a request failed', async () => {
  const options = { flushEvery: 100, flushInterval: 600, ignoreResult: true };
  await serve(redis, options, (requests) =>
    requests.find(({ args }) => args[0].name === 'Bo')?.reject(new Error('no')),
  );
  expect(await run(redis, enqueue('--wait'), { input: PEOPLE })).toMatchObject({
    code: 1,
    stdout: expect.stringContaining('is finished. Of 4 requests, 3 succeeded, 1 failed.'),
  });
});

test('--timeout ends the wait with 4', async () => {
  const { code, stdout } = await run(redis, enqueue('--timeout', '0.1', '--json'), { input: PEOPLE });
  expect({ code, ...JSON.parse(stdout) }).toMatchObject({ code: 4, accepted: 4, state: 'sealed', pending: 4 });
});

test('a campaign that code has created calls back when the file is done', async () => {
  const app = makeApp(redis);
  const endings = [];
  const report = app.task('report', {}, (ending) => void endings.push(ending));
  const task = app.batches('task', SOON, () => {});
  await task.campaign('spring', { onEnd: { task: report } }).add([], () => ({ args: [] }));
  await startWorker(app);
  await ask(redis, enqueue(), { input: PEOPLE });
  await expect.poll(() => endings, PATIENT).toMatchObject([{ name: 'spring', succeeded: 4 }]);
});

test('a file with no rows makes a campaign that is finished', async () => {
  expect(await ask(redis, enqueue('--wait'), { input: 'zip,name\n' })).toMatchObject({ state: 'finished', total: 0 });
});

test.each([
  ['a dry run', enqueue('--dry-run'), PEOPLE, 0],
  ['a bad row', enqueue(), `${PEOPLE}1,2,3\n`, 2],
  ['an empty name', ['enqueue', 'task', '-', '--campaign', ''], PEOPLE, 2],
  ['an unknown priority', enqueue('--priority', 'urgent'), PEOPLE, 2],
  ['--append without ids', ['enqueue', 'task', '-', '--append'], PEOPLE, 2],
  ['--skip-repeats without ids', ['enqueue', 'task', '-', '--skip-repeats'], PEOPLE, 2],
])('%s leaves Redis as it was', async (_, args, input, code) => {
  expect((await run(redis, args, { input })).code).toBe(code);
  expect(await makeApp(redis).taskNames()).toEqual([]);
});

test('a file that is larger than the heap is streamed', async () => {
  const lines = range(6_000).map((n) => `${JSON.stringify({ n: n % 3_000, text: 'x'.repeat(10_000) })}\n`);
  const options = { cwd: project({ 'rows.jsonl': lines.join('') }), env: { NODE_OPTIONS: '--max-old-space-size=48' } };
  const sent = await ask(redis, ['enqueue', 'task', 'rows.jsonl', '--campaign', 'spring'], options);
  expect(sent).toMatchObject({ accepted: 6_000 });
});

describe('--priority', () => {
  test('orders a campaign, a plain import and a call', async () => {
    await ask(redis, enqueue('--priority', 'low'), { input: '{"from":"campaign"}' });
    await ask(redis, ['enqueue', 'task', '-', '--priority', 'low'], { input: '{"from":"import"}' });
    await ask(redis, ['call', 'task', '{"from":"normal call"}']);
    await ask(redis, ['call', 'task', '{"from":"high call"}', '--priority', 'high']);
    const seen = recorder();
    await serve(redis, { flushEvery: 4 }, seen.handler);
    await expect.poll(() => seen.values(), PATIENT).toHaveLength(4);
    expect(seen.values().slice(0, 2)).toEqual([{ from: 'high call' }, { from: 'normal call' }]);
  });

  test('is refused for a campaign that has another', async () => {
    await ask(redis, enqueue('--priority', 'low'), { input: PEOPLE });
    expect(await run(redis, enqueue('--priority', 'high'), { input: PEOPLE })).toMatchObject({
      code: 2,
      stderr: expect.stringContaining('priority'),
    });
    expect((await unserved().campaigns()).items).toMatchObject([{ priority: 'low', total: 4 }]);
  });
});
