import { execFile, spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { promisify } from 'node:util';
import { beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { createProgram } from '../../dist/cli/program.js';
import { VERSION } from '../../dist/store/format.js';
import { useRedis } from '../support/harness.js';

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
  expect(blocks.filter(({ language }) => !['ts', 'sh', 'python', 'text', 'csv', 'promql'].includes(language))).toEqual(
    [],
  );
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

test("the README's first program runs", async () => {
  const options = { cwd: join(scratch, 'README.md'), env: { ...process.env, SHEAF_BROKER_URL: redis.url } };
  const worker = spawn(process.execPath, [join(root, 'dist/cli/main.js'), '-A', 'tasks.ts', 'worker'], options);
  onTestFinished(() => worker.kill('SIGKILL'));
  const printed = worker.stdout.toArray();
  const { stdout } = await promisify(execFile)(join(root, 'node_modules/.bin/jiti'), ['send.ts'], options);
  expect(stdout).toBe('Hello, north\nHello, south\nHello, east\n');
  worker.kill('SIGTERM');
  expect(await once(worker, 'exit')).toEqual([0, null]);
  expect((await printed).join('')).toContain('one batch of 3');
});

describe('shell blocks', () => {
  /** The commands of a block, as bash would run them. None is run. */
  function commandsOf(code) {
    const record = 'PATH=/nonexistent; command_not_found_handle() { local IFS=$\'\\x1f\'; printf "%s\\0" "$*" >&3; };';
    const { output, status } = spawnSync('bash', ['-e', '-c', `${record}\n${code}`], {
      cwd: scratch,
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
      if (program === 'npm' && args[0] !== 'install')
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
  const broken = pages.flatMap((page) =>
    [...textOf(page).matchAll(/\]\((?!https?:)([^)#]*)#?([^)]*)\)/g)].flatMap(([link, file, anchor]) => {
      const path = file ? join(root, dirname(page), file) : join(root, page);
      return existsSync(path) && (!anchor || anchorsOf(path).includes(anchor)) ? [] : `${page}: ${link}`;
    }),
  );
  expect(broken).toEqual([]);
});

test('the changelog names the stored format', () => {
  expect(textOf('CHANGELOG.md')).toContain(`It stores its data in format ${VERSION}.`);
});
