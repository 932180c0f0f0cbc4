import { once } from 'node:events';
import { parse } from 'csv-parse/sync';
import { describe, expect, test } from 'vitest';
import { gate, makeApp, range, recorder, sendAll, serve, useRedis } from '../support/harness.js';
import { ask, project, run, start, startOnTerminal } from './support.js';

const redis = useRedis();
const SOON = { flushEvery: 100, flushInterval: 0.05 };
const PATIENT = { timeout: 45_000 };

const spring = (action, ...flags) => ['campaign', action, 'task', 'spring', ...flags];
const unserved = (name = 'task') => makeApp(redis).taskNamed(name);

/** An open campaign with a request for each value. The ids are the values' positions. */
async function opened(task, values, name = 'spring', options = {}) {
  const campaign = task.campaign(name, options);
  await campaign.add(values, (value, at) => ({ args: [value], id: String(at) }));
  return campaign;
}

async function finished(task, values, name = 'spring') {
  const campaign = await opened(task, values, name);
  await campaign.seal();
  await campaign.wait();
  return campaign;
}

/** Gives each request its argument as its value, or fails it if the argument has an `error`. */
function echo(requests) {
  for (const request of requests) {
    const [value] = request.args;
    if (value?.error) request.reject(new Error(value.error));
    else request.resolve(value);
  }
}

describe('list', () => {
  test("pages through one task's campaigns, newest first", async () => {
    const task = unserved();
    for (const name of ['one', 'two', 'three']) await opened(task, [1, 2], name);
    await opened(unserved('other'), [1], 'elsewhere');
    const first = await ask(redis, ['campaign', 'list', 'task', '--limit', '2']);
    const second = await ask(redis, ['campaign', 'list', 'task', '--limit', '2', '--cursor', first.cursor]);
    expect([...first.items, ...second.items].map(({ name }) => name)).toEqual(['three', 'two', 'one']);
    expect([first.more, second.more, second.cursor]).toEqual([true, false, null]);
  });

  test('covers every task if none is named, and says when it leaves some out', async () => {
    expect((await run(redis, ['campaign', 'list'])).stdout).toBe('No campaigns.\n');
    await (await opened(unserved('mail'), range(1_200))).pause();
    await opened(unserved('report'), [], 'tonight');
    const { stdout } = await run(redis, ['campaign', 'list']);
    expect(stdout).toMatch(/^mail +spring +open, paused +1,200 +1,200 +0 +0 +0 +\d{4}-/m);
    expect(stdout).toMatch(/^report +tonight +open +0 /m);
    expect((await run(redis, ['campaign', 'list', '--limit', '1'])).stdout).toContain('There are more.');
  });
});

test('show prints the progress, as a sentence or as JSON', async () => {
  const campaign = await finished(await serve(redis, SOON, echo), [1, 2, { error: 'no' }]);
  expect(await ask(redis, spring('show'))).toEqual(await campaign.progress());
  expect(await run(redis, spring('show'))).toEqual({
    code: 0,
    stdout: 'Campaign "spring" is finished. Of 3 requests, 2 succeeded, 1 failed.\n',
    stderr: '',
  });
});

test.each(['show', 'pause', 'resume', 'seal', 'cancel', 'wait', 'export'])(
  '%s suggests a name for a misspelt campaign, and creates none',
  async (action) => {
    const task = unserved();
    await opened(task, [1]);
    expect(await run(redis, ['campaign', action, 'task', 'sprnig'])).toEqual({
      code: 2,
      stdout: '',
      stderr: 'sheaf: task "task" has no campaign named "sprnig". Did you mean "spring"?\n',
    });
    expect((await task.campaigns()).items).toMatchObject([{ name: 'spring', state: 'open' }]);
  },
);

test('pause holds back one campaign until resume, and seal lets it finish', async () => {
  const seen = recorder();
  const task = await serve(redis, SOON, seen.handler);
  const campaign = await opened(task, []);
  expect(await ask(redis, spring('pause'))).toMatchObject({ paused: true });
  await opened(task, ['held']);
  await (await task.delay('free')).get();
  expect(await ask(redis, spring('seal'))).toMatchObject({ state: 'sealed', pending: 1 });
  expect(seen.values()).toEqual(['free']);

  expect(await ask(redis, spring('resume'))).toMatchObject({ paused: false });
  expect(await campaign.wait()).toMatchObject({ state: 'finished', succeeded: 1 });
});

test('cancel needs --yes in a script, and spares the other campaigns', async () => {
  const task = unserved();
  const [campaign, other] = [await opened(task, range(3)), await opened(task, range(2), 'summer')];
  expect(await run(redis, spring('cancel'))).toMatchObject({
    code: 2,
    stderr: expect.stringMatching(/with 3 pending requests\. Add --yes/),
  });
  expect(await campaign.progress()).toMatchObject({ state: 'open', pending: 3 });

  expect(await ask(redis, spring('cancel', '--yes'))).toMatchObject({ state: 'cancelled', revoked: 3 });
  expect(await other.progress()).toMatchObject({ state: 'open', pending: 2 });
});

test.each(['pause', 'resume', 'seal', 'cancel'])(
  '%s says that a finished campaign is left as it is',
  async (action) => {
    await finished(unserved(), []);
    expect(await run(redis, spring(action))).toMatchObject({
      code: 0,
      stdout: 'Campaign "spring" is already finished, so nothing was changed.\n',
    });
  },
);

describe('wait', () => {
  /** Starts to wait for an open campaign, and resolves once the command has found it. */
  async function waiting(...flags) {
    const command = start(redis, spring('wait', ...flags));
    await expect.poll(() => command.stderr, PATIENT).toContain('does not finish until it is sealed');
    return command;
  }

  test('exits with 0 once every request has succeeded, even if no result is stored', async () => {
    const campaign = await opened(await serve(redis, { ...SOON, ignoreResult: true }, () => {}), range(250));
    const command = await waiting('--json');
    await campaign.seal();
    expect((await command.ended).code).toBe(0);
    expect(command.records()).toEqual([
      { state: 'finished', total: 250, pending: 0, succeeded: 250, failed: 0, revoked: 0, paused: false },
    ]);
  });

  test('exits with 1 if a request failed, and gives the command that shows why', async () => {
    await finished(await serve(redis, SOON, echo), [1, { error: 'no' }], "Zoë's list");
    expect(await run(redis, ['campaign', 'wait', 'task', "Zoë's list"])).toMatchObject({
      code: 1,
      stderr: expect.stringContaining(`sheaf dead list task --campaign 'Zoë'\\''s list'`),
    });
  });

  test('exits with 1 if the campaign is cancelled, even with nothing revoked', async () => {
    const campaign = await opened(unserved(), []);
    const command = await waiting();
    await campaign.cancel();
    expect(await command.ended).toMatchObject({ code: 1, stdout: expect.stringContaining('is cancelled') });
  });

  test('prints how far it got at its timeout or at Ctrl-C, and leaves the campaign alone', async () => {
    const campaign = await opened(unserved(), range(3));
    const stdout = 'Campaign "spring" is open. Of 3 requests, 0 succeeded, 0 failed, 3 pending.\n';
    const timedOut = await run(redis, spring('wait', '--timeout', '0'));
    expect(timedOut).toEqual({ code: 4, stdout, stderr: expect.stringContaining('has no worker') });
    const command = await waiting();
    command.child.kill('SIGINT');
    expect(await command.ended).toMatchObject({ code: 130, stdout });
    expect(await campaign.progress()).toMatchObject({ state: 'open', pending: 3 });
  });

  test('draws a bar on a terminal, with the time left once requests are ending', async () => {
    const gates = [gate(), gate()];
    const task = await serve(redis, { flushEvery: 1 }, ([{ args }]) => gates[args[0]].opened);
    await (await opened(task, [0, 1])).seal();
    const command = startOnTerminal(redis, spring('wait'), { cwd: project({}) });
    await expect.poll(() => command.stderr, PATIENT).toMatch(/Running ░+ 0% {2}0 of 2/);
    expect(command.stderr).not.toContain('left');
    gates[0].open();
    await expect.poll(() => command.stderr, PATIENT).toMatch(/Running █+░+ 50% {2}1 of 2, [\d.]+ s left/);
    gates[1].open();
    expect((await command.ended).code).toBe(0);
  });
});

describe('export', () => {
  const byId = (one, other) => one.id.localeCompare(other.id, 'en', { numeric: true });

  test('gives each outcome as a line of JSON, and says how many are still to come', async () => {
    const task = await serve(redis, SOON, echo);
    const campaign = await opened(task, [{ error: 'no' }, ...range(2_500)]);
    await campaign.add(['revoked', 'later'], (id) => ({ args: [], id, countdown: 600 }));
    await task.result('spring/revoked').revoke();
    await expect.poll(() => campaign.progress(), PATIENT).toMatchObject({ pending: 1 });

    const command = start(redis, spring('export'));
    expect(await command.ended).toMatchObject({ code: 0, stderr: expect.stringContaining('1 request is pending') });
    expect(command.records().sort(byId)).toMatchObject([
      { id: 'spring/0', state: 'FAILURE', error: { name: 'Error', message: 'no' } },
      ...range(2_500).map((value) => ({ id: `spring/${value + 1}`, state: 'SUCCESS', value })),
      { id: 'spring/revoked', state: 'REVOKED' },
    ]);
  });

  test('as CSV, keeps text from being read as a formula, another cell or a terminal command', async () => {
    const cells = [
      ['=1+1', "'=1+1"],
      ['+47 555', "'+47 555"],
      ['-2+3', "'-2+3"],
      ['@SUM(A1)', "'@SUM(A1)"],
      ['\t=1', "'\t=1"],
      ['Zoë, "Z"\r\nOslo', 'Zoë, "Z"\r\nOslo'],
      ['a;b', 'a;b'],
      ['\u001b[2J\rx', '\\u001b[2J\\u000dx'],
      [-5, '-5'],
      [9007199254740993n, '9007199254740993'],
      [false, 'false'],
      [new Date(0), '1970-01-01T00:00:00.000Z'],
      [{ sent: [1] }, '{"sent":[1]}'],
    ];
    await finished(await serve(redis, SOON, echo), [{ error: 'no, never' }, ...cells.map(([value]) => value)], '=x');
    const { code, stdout } = await run(redis, ['campaign', 'export', 'task', '=x', '--format', 'csv']);
    expect(code).toBe(0);
    expect(stdout).toMatch(/^\ufeffid,state,value,error\n.*,"a;b",/s);
    expect(parse(stdout, { bom: true, columns: true }).sort(byId)).toEqual([
      { id: "'=x/0", state: 'FAILURE', value: '', error: 'Error: no, never' },
      ...cells.map(([, value], at) => ({ id: `'=x/${at + 1}`, state: 'SUCCESS', value, error: '' })),
    ]);
  });

  test('ends quietly when its reader leaves', async () => {
    await finished(await serve(redis, SOON, echo), Array(2_000).fill('x'.repeat(1_000)));
    const command = start(redis, spring('export'));
    await once(command.child.stdout, 'data');
    command.child.stdout.destroy();
    expect(await command.ended).toMatchObject({ code: 0, stderr: '' });
  });

  test('streams outcomes that are larger than the heap', async () => {
    await finished(await serve(redis, SOON, echo), Array(6_000).fill('x'.repeat(10_000)));
    const { code, stdout } = await run(redis, spring('export'), { env: { NODE_OPTIONS: '--max-old-space-size=48' } });
    expect({ code, lines: stdout.trimEnd().split('\n').length }).toEqual({ code: 0, lines: 6_000 });
  });
});

describe('dead --campaign', () => {
  async function failedIn() {
    const task = await serve(redis, SOON, echo);
    await finished(task, [{ error: 'full' }, { error: 'full' }, { error: 'refused' }]);
    await finished(task, [{ error: 'full' }], 'summer');
    await (await sendAll(task, [{ error: 'full' }])).settled();
    await task.worker.stop();
    return task;
  }
  const dead = (action, ...flags) => ['dead', action, 'task', '--campaign', 'spring', ...flags];

  test("lists, counts and exports one campaign's letters", async () => {
    await failedIn();
    const { items } = await ask(redis, dead('list'));
    expect(items.map(({ id }) => id).sort()).toEqual(['spring/0', 'spring/1', 'spring/2']);
    expect(await ask(redis, dead('groups'))).toMatchObject([{ count: 2 }, { count: 1 }]);
    const exported = start(redis, dead('export'));
    await exported.ended;
    expect(exported.records()).toEqual(items);
    expect((await run(redis, ['dead', 'show', 'task', 'spring/0'])).stdout).toMatch(/^campaign +spring$/m);
  });

  test("retries and removes one campaign's letters, or one group of them", async () => {
    const task = await failedIn();
    const [{ group }] = await task.deadLetters.groups();
    expect(await ask(redis, dead('retry', '--group', group, '--yes'))).toMatchObject({ retried: 2 });
    expect(await ask(redis, spring('show'))).toMatchObject({ state: 'sealed', pending: 2, failed: 1 });
    expect(await ask(redis, dead('remove', '--yes'))).toMatchObject({ removed: 1 });
    expect(await task.stats()).toMatchObject({ waiting: 2, dead: 2 });
  });

  test('a mistyped campaign does not pass for one with no dead letters', async () => {
    await failedIn();
    const mistyped = ['task', '--campaign', 'sprnig'];
    expect((await run(redis, ['dead', 'list', ...mistyped])).stdout).toMatch(/^None in that campaign/);
    expect(await run(redis, ['dead', 'remove', ...mistyped, '--yes'])).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('no dead letter is in campaign "sprnig"'),
    });
  });
});
