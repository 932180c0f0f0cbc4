import { execFile, spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { dirname, join } from 'node:path';
import { json } from 'node:stream/consumers';
import { promisify } from 'node:util';
import { beforeAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import { createProgram } from '../../dist/cli/program.js';
import * as sheaf from '../../dist/index.js';
import { VERSION } from '../../dist/store/format.js';
import { makeApp, useRedis } from '../support/harness.js';

const redis = useRedis();
const root = join(import.meta.dirname, '../..');
// Inside the package, so that 'sheaf' resolves.
const scratch = join(root, 'build/manual');
const { scripts } = JSON.parse(readFileSync(join(root, 'package.json'), 'utf8'));

const pages = [
  'README.md',
  ...readdirSync(join(root, 'docs'))
    .filter((name) => name.endsWith('.md'))
    .map((name) => `docs/${name}`),
];
const textOf = (page) => readFileSync(join(root, page), 'utf8');
const blocks = pages.flatMap((page) =>
  [...textOf(page).matchAll(/^```(\w*)\n(.*?)^```$/gms)].map(([, language, code], index) => ({
    page,
    index,
    language,
    code,
  })),
);
const blocksIn = (language) => blocks.filter((block) => block.language === language);

beforeAll(() => {
  rmSync(scratch, { recursive: true, force: true });
  for (const page of pages) mkdirSync(join(scratch, page), { recursive: true });
  for (const { page, index, code } of blocksIn('ts')) {
    writeFileSync(join(scratch, page, /^\/\/ ([\w-]+\.ts)\n/.exec(code)?.[1] ?? `block-${index}.ts`), code);
  }
});

test('every block is of a kind that is checked here, or is data', () => {
  // test/applications/deployment.test.ts runs the last three.
  const known = ['ts', 'sh', 'python', 'text', 'csv', 'promql', 'ini', 'dockerfile', 'yaml'];
  expect(blocks.filter(({ language }) => !known.includes(language))).toEqual([]);
});

test('every TypeScript block compiles', () => {
  const compilerOptions = {
    strict: true,
    noEmit: true,
    module: 'nodenext',
    target: 'es2023',
    types: ['node'],
    skipLibCheck: true,
  };
  writeFileSync(join(scratch, 'tsconfig.json'), JSON.stringify({ compilerOptions }));
  const { stdout, status } = spawnSync('npx', ['tsc', '--project', scratch], { encoding: 'utf8' });
  expect({ stdout, status }).toEqual({ stdout: '', status: 0 });
});

// The tutorial has a database of its own, since the page on campaigns uses the same names.
const brokerFor = (page) => new URL(page === 'docs/tutorial.md' ? '/1' : '/0', redis.url).href;
const optionsFor = (page) => ({ cwd: join(scratch, page), env: { ...process.env, SHEAF_BROKER_URL: brokerFor(page) } });

/** Runs one of a page's programs, and gives what it printed. */
async function run(page, file) {
  const { stdout } = await promisify(execFile)(join(root, 'node_modules/.bin/jiti'), [file], optionsFor(page));
  return stdout;
}

/** Starts `sheaf worker` on one of a page's modules. */
function startWorker(page, file) {
  const child = spawn(process.execPath, [join(root, 'dist/cli/main.js'), '-A', file, 'worker'], optionsFor(page));
  onTestFinished(() => child.kill('SIGKILL'));
  let printed = '';
  child.stdout.setEncoding('utf8').on('data', (text) => {
    printed += text;
  });
  return {
    printed: () => printed,
    untilPrinted: (text) => expect.poll(() => printed, { timeout: 30_000 }).toContain(text),
    async stop() {
      child.kill('SIGTERM');
      expect(await once(child, 'close')).toEqual([0, null]);
    },
  };
}

test("the README's programs run", { timeout: 60_000 }, async () => {
  const worker = startWorker('README.md', 'tasks.ts');
  expect(await run('README.md', 'send.ts')).toBe('Hello, north\nHello, south\nHello, east\n');
  expect(await run('README.md', 'campaign.ts')).toBe('finished: 3 of 3\n');
  await worker.stop();
  expect(worker.printed().match(/one batch of \d+/g)).toEqual(['one batch of 3', 'one batch of 3']);
});

test('the tutorial prints what it shows, from its first email to its replay', { timeout: 120_000 }, async () => {
  const page = 'docs/tutorial.md';
  const outputs = blocksIn('text').filter((block) => block.page === page);
  const nextShown = () => outputs.shift().code;
  // `campaign wait` exits with 1 when a request has failed.
  const command = (line) =>
    promisify(execFile)(process.execPath, [join(root, 'dist/cli/main.js'), ...line.split(' ')], optionsFor(page))
      .catch((failure) => failure)
      .then(({ stdout }) => stdout);
  async function expectWorkerToPrint(worker, lines) {
    await expect.poll(() => worker.printed().replace(/^\{.*\n/gm, ''), { timeout: 30_000 }).toBe(lines);
    await worker.stop();
  }

  let worker = startWorker(page, 'tasks.ts');
  expect(await run(page, 'welcome.ts')).toBe(nextShown());
  await expectWorkerToPrint(worker, nextShown());

  expect(await run(page, 'newsletter.ts')).toBe(nextShown());
  expect(await run(page, 'newsletter.ts')).toBe(nextShown());
  expect(await command('campaign show send-email spring')).toBe(nextShown());
  worker = startWorker(page, 'tasks.ts');
  expect(await command('campaign wait send-email spring')).toBe(nextShown());
  await expectWorkerToPrint(worker, nextShown());

  expect(await command('dead list send-email')).toMatch(/spring\/reader7@example.com .* The mailbox is full/);
  const provider = join(scratch, page, 'provider.ts');
  writeFileSync(provider, readFileSync(provider, 'utf8').replace("['reader7@example.com']", '[]'));
  worker = startWorker(page, 'tasks.ts');
  const replayed = await command('dead retry send-email --campaign spring --yes');
  expect(replayed + (await command('campaign wait send-email spring'))).toBe(nextShown());
  await expectWorkerToPrint(worker, nextShown());
  expect(outputs).toEqual([]);
});

describe('the page on errors', () => {
  const text = textOf('docs/errors.md');

  test('has a section for each exported error', () => {
    const errors = Object.entries(sheaf).flatMap(([name, value]) => (value.prototype instanceof Error ? name : []));
    expect(errors).toContain('SheafError');
    expect(errors.filter((name) => !text.includes(`\n### \`${name}\`\n`))).toEqual([]);
  });

  test('quotes only words that are in the source', () => {
    const source = readdirSync(join(root, 'src'), { recursive: true })
      .filter((name) => name.endsWith('.ts'))
      .map((name) => textOf(join('src', name)))
      .join('');
    const quotes = [...text.matchAll(/^\| the (?:message|line) has .*\n(?:\|.*\n)+/gm)].flatMap(([table]) =>
      [...table.matchAll(/^\| `(.*?)`/gm)].map(([, quote]) => quote),
    );
    expect(quotes).toContain('Redis lost writes');
    expect(quotes.filter((quote) => !source.includes(quote))).toEqual([]);
  });
});

describe('the page on campaigns', { timeout: 90_000 }, () => {
  const page = 'docs/campaigns.md';

  test('its mailing is sent, repeated, followed and replayed, and calls back once for each round', async () => {
    const worker = startWorker(page, 'tasks.ts');
    const shown = blocksIn('text').find((block) => block.page === page).code;
    expect(await run(page, 'send.ts')).toBe('3 added, 0 already there\n2 of 3 sent\n');
    await worker.untilPrinted(shown);
    expect(await run(page, 'send.ts')).toBe('0 added, 3 already there\n2 of 3 sent\n');
    expect(await run(page, 'follow.ts')).toBe('finished: 3 of 3\nspring/eve@example.invalid: No such mailbox\n');
    expect(await run(page, 'replay.ts')).toBe('1 sent again in round 2\n');
    await worker.untilPrinted('round 2');
    await worker.stop();
    expect(worker.printed().match(/(?<=spring is finished in )round \d/g)).toEqual(['round 1', 'round 2']);
  });

  test('its campaign is cancelled with no worker', async () => {
    expect(await run(page, 'cancel.ts')).toBe('cancelled, with 2 revoked\n');
  });

  test('its urgent email is sent', async () => {
    startWorker(page, 'tasks.ts');
    expect(await run(page, 'urgent.ts')).toBe('sent\n');
  });

  test('its pipeline saves all sales in one batch, and then reports', async () => {
    const worker = startWorker(page, 'pipeline.ts');
    await makeApp(redis, { prefix: 'sheaf' }).sendTask('start-report', ['monday']);
    await worker.untilPrinted('the report of');
    expect(worker.printed().match(/^(saving|the report).*/gm)).toEqual([
      'saving 6 sales',
      'the report of monday covers 6 sales',
    ]);
  });

  test('its eager campaign calls back', async () => {
    expect(await run(page, 'eager.ts')).toBe('3 doubled\n');
  });
});

describe('the page on limits', { timeout: 90_000 }, () => {
  const page = 'docs/limits.md';

  /** Starts an HTTP server on loopback that answers with `answer(path, body, response)`, and gives its URL. */
  async function serve(answer) {
    const server = createServer(async (request, response) => answer(request.url, await json(request), response));
    await once(server.listen(0, '127.0.0.1'), 'listening');
    onTestFinished(() => server.close());
    return `http://127.0.0.1:${server.address().port}`;
  }

  /** Starts a worker for the page's email tasks, with the provider at `url`. */
  function startSender(url) {
    vi.stubEnv('EMAIL_API_URL', url);
    onTestFinished(() => vi.unstubAllEnvs());
    startWorker(page, 'tasks.ts');
    return makeApp(redis, { prefix: 'sheaf' });
  }

  test('its override is set and ended', async () => {
    expect(await run(page, 'override.ts')).toBe('5/s and 50000/d\n14/s and 50000/d\n');
  });

  test('its email outlasts more 429s than it has retries, and then a long rest is shown', async () => {
    const waits = [1, 1, 1, 1, undefined, 3600];
    const app = startSender(
      await serve((_path, emails, response) => {
        const wait = waits.shift();
        if (wait) response.writeHead(429, { 'retry-after': wait }).end();
        else response.end(JSON.stringify(emails.map(({ to }) => ({ id: `sent to ${to}` }))));
      }),
    );
    expect(await (await app.sendTask('reset', ['ada'])).get()).toBe('sent to ada');

    await app.sendTask('newsletter', ['bob']);
    await expect
      .poll(async () => (await app.taskNamed('newsletter').status()).resting, { timeout: 30_000 })
      .toMatchObject({ reason: 'throttle' });
    expect(await run(page, 'why.ts')).toMatch(
      /^resting for a throttle until .*\n\d used of 14\/s\n6 used of 50000\/d\n$/,
    );
  });

  test('its webhook that answers 429 holds up no other', async () => {
    const url = await serve((path, _events, response) =>
      response.writeHead(path === '/busy' ? 429 : 200, { 'retry-after': 3600 }).end(),
    );
    startWorker(page, 'webhooks.ts');
    const webhook = makeApp(redis, { prefix: 'sheaf' }).taskNamed('webhook');
    await webhook.delay(`${url}/busy`, 'paid');
    await expect
      .poll(async () => (await webhook.status()).restingKeys.first, { timeout: 30_000 })
      .toMatchObject([{ key: `${url}/busy`, reason: 'throttle' }]);
    await (await webhook.delay(`${url}/free`, 'paid')).get();
    expect(await webhook.stats()).toMatchObject({ waiting: 1, dead: 0 });
  });

  describe.each([
    ['the page', join(scratch, page, 'retry-after.ts')],
    ['the example', join(root, 'examples/email-api/retry-after.ts')],
  ])('the reading of Retry-After in %s', (_where, file) => {
    test.each([
      ['120', 120],
      ['1.5', 1.5],
      ['0', 1],
      ['99999999999', 86_400],
      ['Wed, 30 Sep 2026 12:01:30 GMT', 90],
      ['Wed, 30 Sep 2026 11:00:00 GMT', 1],
      ['soon', 5],
      ['', 5],
      [undefined, 5],
    ])('takes %j as %d s', async (header, seconds) => {
      const { retryAfter } = await import(file);
      const now = vi.spyOn(Date, 'now').mockReturnValue(Date.parse('2026-09-30T12:00:00Z'));
      onTestFinished(() => now.mockRestore());
      expect(retryAfter(new Response(null, { headers: header === undefined ? {} : { 'retry-after': header } }))).toBe(
        seconds,
      );
    });
  });
});

test('the page on calling runs only the latest request', { timeout: 60_000 }, async () => {
  expect(await run('docs/calling.md', 'latest.ts')).toBe('saving "Hello"\nREVOKED\n');
});

test('the page on schedules saves, lists and removes one', { timeout: 60_000 }, async () => {
  const printed = await run('docs/schedules.md', 'saved.ts');
  expect(printed).toContain('report for ada: 0 9 * * 1 in Asia/Tokyo\n');
  expect(printed).toMatch(/\ntrue\n$/);
});

describe('shell blocks', () => {
  /** The commands of a block, as bash would run them. None is run. */
  function commandsOf(code) {
    const record = 'PATH=/nonexistent; command_not_found_handle() { local IFS=$\'\\x1f\'; printf "%s\\0" "$*" >&3; };';
    const cd = 'mkdir() { made=$1; }; cd() { test "$1" = "$made" || test -d "$CLONE/$1"; };';
    const { output, status } = spawnSync('bash', ['-e', '-c', `${record}${cd}\n${code}`], {
      cwd: scratch,
      env: { ...process.env, CLONE: root },
      encoding: 'utf8',
      stdio: ['ignore', 'ignore', 'pipe', 'pipe'],
    });
    expect({ status, errors: output[2] }).toEqual({ status: 0, errors: '' });
    return output[3].split('\0').map((line) => line.replace('npx\x1f', '').split('\x1f'));
  }

  function withoutActions(command) {
    if (command.commands.length === 0) command.action(() => {});
    command.commands.forEach(withoutActions);
    return command.configureOutput({ writeOut: () => {} });
  }

  test.each(blocksIn('sh'))('$page, block $index, has only real commands and flags', ({ code }) => {
    for (const [program, ...args] of commandsOf(code)) {
      if (program === 'sheaf' && !args.includes('--help'))
        withoutActions(createProgram()).parse(args, { from: 'user' });
      if (program === 'npm' && !['install', 'init', 'pack', 'pkg'].includes(args[0]))
        expect(scripts).toHaveProperty([args[0] === 'run' ? args[1] : args[0]]);
      if (program === 'npm' && args[1] === 'example' && args[2])
        expect(readdirSync(join(root, 'examples'))).toContain(args[2]);
    }
  });
});

test('every Python block compiles', ({ skip }) => {
  const compile = (code) =>
    spawnSync('python3', ['-c', 'import sys; compile(sys.stdin.read(), "block", "exec")'], {
      input: code,
      encoding: 'utf8',
    });
  skip(Boolean(compile('').error) && !process.env.CI, 'python3 is not on PATH');
  expect(
    blocksIn('python')
      .map(({ code }) => compile(code).stderr)
      .filter((errors) => errors !== ''),
  ).toEqual([]);
});

test('every link between pages leads somewhere', () => {
  const anchorsOf = (path) =>
    [...readFileSync(path, 'utf8').matchAll(/^#+ (.*)/gm)].map(([, title]) =>
      title
        .toLowerCase()
        .replace(/[^\w -]/g, '')
        .replaceAll(' ', '-'),
    );
  const generated = readdirSync(join(root, 'docs/api'), { recursive: true }).filter((name) => name.endsWith('.md'));
  const broken = [...pages, ...generated.map((name) => `docs/api/${name}`)].flatMap((page) =>
    [...textOf(page).matchAll(/\]\((?!https?:)([^)#]*)#?([^)]*)\)/g)].flatMap(([link, file, anchor]) => {
      const path = file ? join(root, dirname(page), file) : join(root, page);
      // TypeDoc numbers its anchors and writes some as HTML, so only the files of its links are checked.
      const hasAnchor = () => !anchor || page.startsWith('docs/api/') || anchorsOf(path).includes(anchor);
      return existsSync(path) && hasAnchor() ? [] : `${page}: ${link}`;
    }),
  );
  expect(broken).toEqual([]);
});

test('the changelog names the stored format', () => {
  expect(textOf('CHANGELOG.md')).toContain(`It stores its data in format ${VERSION}.`);
});
