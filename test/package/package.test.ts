import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { cpSync, existsSync, mkdtempSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { basename, dirname, join } from 'node:path';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { publint } from 'publint';
import semver from 'semver';
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { baseOf, makeApp, testPrefix, useRedis } from '../support/harness.js';
import { install, pack, root, run, writeFiles } from './project.js';
import { JEST_PROJECT, projectOf } from './sources.js';

const INSTALL_TIMEOUT_MS = 600_000;
const SHOUTED = ['OATS of 3', 'RYE of 3', 'WHEAT of 3'];
const EXAMPLE = join(root, 'examples/nestjs');

const redis = useRedis();
const folder = mkdtempSync(join(tmpdir(), 'sheaf-package-'));
const installed = join(folder, 'projects');
let packed = { tarball: '', files: [] };

const bin = (name) => join(installed, 'node_modules/.bin', name);
const runIn = (project, command, env = {}) => run(project, command, { SHEAF_BROKER_URL: redis.url, ...env });

beforeAll(async () => {
  packed = await pack(folder);
  // The example brings NestJS, Jest and TypeScript 5.9.
  const { dependencies, devDependencies } = JSON.parse(readFileSync(join(EXAMPLE, 'package.json'), 'utf8'));
  const others = Object.entries({ ...dependencies, ...devDependencies, esbuild: '^0.28.2' });
  await install(installed, [packed.tarball, ...others.map(([name, range]) => `${name}@${range}`)]);
}, INSTALL_TIMEOUT_MS);
afterAll(() => rmSync(folder, { recursive: true }));

/** Starts the installed command's worker. The function that it gives stops the worker, and gives its output. */
function startWorker(project, file) {
  const worker = spawn(bin('sheaf'), ['-A', file, '-b', redis.url, 'worker'], {
    cwd: project,
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  const closed = once(worker, 'close');
  const output = worker.stdout.toArray();
  onTestFinished(() => void worker.kill('SIGKILL'));
  return async () => {
    worker.kill('SIGTERM');
    expect(await closed).toEqual([0, null]);
    return (await output).join('');
  };
}

/** Runs Jest, which must pass, and gives how many tests it ran. */
async function countJestTests(project) {
  const cache = `--cacheDirectory=${join(folder, 'jest-cache')}`;
  return JSON.parse(await runIn(project, [bin('jest'), '--json', cache])).numPassedTests;
}

test('the tarball has the build and the licences, and no source', () => {
  expect(packed.files).toEqual(
    expect.arrayContaining(['LICENSE', 'dist/NOTICES.txt', 'dist/index.js', 'dist/index.d.ts']),
  );
  expect(packed.files.filter((path) => !/^(dist\/|docs\/|[A-Z]+(\.md)?$|package\.json$)/.test(path))).toEqual([]);
});

// The command is not bundled, and imports each of its parts late. So only a user of that part would miss a file.
test('the tarball has every file that its scripts import', () => {
  const missing = packed.files
    .filter((path) => /^dist\/(?!cjs\/).*\.js$/.test(path))
    .flatMap((path) => {
      const text = readFileSync(join(installed, 'node_modules/sheaf', path), 'utf8');
      const imports = [...text.matchAll(/(?:from |import\(|new URL\()'(\.[^']+\.c?js)'/g)];
      return imports.map(([, id]) => join(dirname(path), id)).filter((target) => !packed.files.includes(target));
    });
  expect(missing).toEqual([]);
});

test('publint finds nothing wrong', async () => {
  const { buffer } = new Uint8Array(readFileSync(packed.tarball));
  const { messages } = await publint({ pack: { tarball: buffer }, level: 'warning' });
  expect(messages).toEqual([]);
});

test('every entry point has the right types, however TypeScript resolves it', async () => {
  const attw = join(root, 'node_modules/.bin/attw');
  expect(await run(folder, [attw, packed.tarball, '--no-definitely-typed'])).toContain('No problems found');
});

test('engines admits the Nodes that are supported, and each dependency runs on them', async () => {
  const { engines } = JSON.parse(readFileSync(join(installed, 'node_modules/sheaf/package.json'), 'utf8'));
  const admitted = ['20.18.3', '20.19.0', '21.7.3', '22.11.0', '22.12.0', '24.0.0'].filter((version) =>
    semver.satisfies(version, engines.node),
  );
  expect(admitted).toEqual(['20.19.0', '22.12.0', '24.0.0']);

  const { packages } = JSON.parse(readFileSync(join(root, 'package-lock.json'), 'utf8'));
  const isNarrower = ({ dev, engines: own }) =>
    !dev && own?.node && !admitted.every((version) => semver.satisfies(version, own.node));
  expect(Object.keys(packages).filter((name) => isNarrower(packages[name]))).toEqual([]);
});

describe.each(['module', 'commonjs'])('a project of type "%s"', (type) => {
  const project = join(installed, type);
  beforeAll(() => void writeFiles(project, projectOf(type)));

  test.each(['tasks.ts', 'tasks-in-js.js'])(
    'runs a batch from %s with the command, which stops cleanly',
    async (file) => {
      const stop = startWorker(project, file);
      expect(JSON.parse(await runIn(project, [process.execPath, 'call.js']))).toEqual(SHOUTED);
      await stop();
    },
  );

  // With no skipLibCheck, these also check the package's own declarations. They skip only TypeScript's own.
  test.each([
    ['7', 'nodenext', join(root, 'node_modules/.bin/tsc')],
    ['5.9', 'node16', bin('tsc')],
    ...(type === 'commonjs' ? [['5.9', 'commonjs', bin('tsc')]] : []),
  ])('compiles with TypeScript %s and module %s', async (_, module, tsc) => {
    const compilerOptions = { module, target: 'es2022', strict: true, noEmit: true, types: ['node'] };
    writeFiles(project, { 'check.json': JSON.stringify({ compilerOptions }) });
    expect(await run(project, [tsc, '--project', 'check.json', '--skipDefaultLibCheck'])).toBe('');
  });
});

describe.each(['module', 'commonjs'])('a program of type "%s"', (type) => {
  // The library is bundled, so its parts are known by what they define.
  const OF_A_WORKER = ['BufferingConsumer = class', 'var Scheduler = class', 'SavedScheduler = class'];
  const PARTS = [
    ...OF_A_WORKER,
    'function createProgram',
    'function dashboardHandler',
    'function registerMetrics',
    'CeleryService = class',
    'function importModule',
  ];
  const partsIn = (files) => PARTS.filter((part) => files.some((file) => readFileSync(file, 'utf8').includes(part)));

  test.each([
    ['make one call', 'call-once.js', []],
    ['run a worker', 'embed.js', OF_A_WORKER],
  ])('loads nothing of the command, the dashboard, Celery, the loader or luxon to %s', async (_, file, needed) => {
    // V8's coverage names every file that has run, in either kind of module.
    const coverage = mkdtempSync(join(folder, 'coverage-'));
    const project = writeFiles(join(installed, type), projectOf(type));
    await runIn(project, [process.execPath, file], { NODE_V8_COVERAGE: coverage });
    const loaded = readdirSync(coverage)
      .flatMap((name) => JSON.parse(readFileSync(join(coverage, name), 'utf8')).result)
      .flatMap(({ url }) => (url.startsWith('file:') ? fileURLToPath(url) : []));

    const scripts = packed.files.filter((path) => /\.c?js$/.test(path));
    expect(partsIn(scripts.map((path) => join(installed, 'node_modules/sheaf', path)))).toEqual(PARTS);
    expect(partsIn(loaded)).toEqual(needed);
    expect(loaded.filter((path) => /sheaf\/dist\/(cli\/|cjs\/lease-text)/.test(path))).toEqual([]);

    const packages = new Set(loaded.flatMap((path) => /.*node_modules\/([^/]+)/.exec(path)?.[1] ?? []));
    const unwanted = /^(commander|jiti|@swc|get-tsconfig|chokidar|cli-.*|csv-.*|prom-client|luxon|cron-parser)$/;
    expect([...packages]).toEqual(expect.arrayContaining(['sheaf', 'ioredis']));
    expect([...packages].filter((name) => unwanted.test(name))).toEqual([]);
  });
});

test('Jest runs batches with no configuration', async () => {
  expect(await countJestTests(writeFiles(join(installed, 'jest'), JEST_PROJECT))).toBe(4);
});

describe('a bundle from esbuild', () => {
  const recipe = /--banner:js="(.*)"/.exec(readFileSync(join(root, 'docs/projects.md'), 'utf8'))[1];
  const FLAGS = { cjs: ['--format=cjs'], mjs: ['--format=esm', `--banner:js=${recipe}`] };

  /** Bundles a project's file into a folder where no package is installed, and gives the bundle's path. */
  async function bundle(type, file, extension, flags = []) {
    const project = writeFiles(join(installed, type), projectOf(type));
    const path = join(folder, 'deployed', `${type}-${basename(file, '.js')}.${extension}`);
    await run(project, [
      bin('esbuild'),
      file,
      '--bundle',
      '--platform=node',
      `--outfile=${path}`,
      ...FLAGS[extension],
      ...flags,
    ]);
    return path;
  }

  test.each([
    ['module', 'cjs', []],
    ['module', 'mjs', ['--minify']],
    ['commonjs', 'cjs', ['--minify']],
    ['commonjs', 'mjs', []],
  ])(
    'of type "%s", as .%s %j, runs a worker that keeps its lease while a handler blocks',
    async (type, extension, flags) => {
      const worker = spawn(process.execPath, [await bundle(type, 'everything.js', extension, flags), testPrefix()], {
        env: { ...process.env, SHEAF_BROKER_URL: redis.url },
        stdio: ['pipe', 'pipe', 'inherit'],
      });
      onTestFinished(() => void worker.kill('SIGKILL'));
      const lines = createInterface(worker.stdout)[Symbol.asyncIterator]();
      expect((await lines.next()).value).toBe('blocked');

      const deadlineMs = async () =>
        Number((await redis.client.zrange(`${baseOf('block')}leases`, 0, 0, 'WITHSCORES')).flat()[1]);
      const firstMs = await deadlineMs();
      await expect.poll(deadlineMs).toBeGreaterThan(firstMs + 1_000);
      worker.stdin.end();
      expect(JSON.parse((await lines.next()).value)).toEqual({ sizes: [2, 2], pages: [200, 200] });
    },
  );

  test("calls a task as an ES module, by the manual's recipe", async () => {
    const stop = startWorker(writeFiles(join(installed, 'module'), projectOf('module')), 'tasks.ts');
    const caller = await bundle('module', 'call.js', 'mjs');
    expect(JSON.parse(await runIn(folder, [process.execPath, caller]))).toEqual(SHOUTED);
    await stop();
  });
});

describe('the NestJS example', () => {
  const project = join(installed, 'nestjs');
  const SENT = 'shop@example.com sends 3 emails in one call';

  beforeAll(async () => {
    cpSync(EXAMPLE, project, { recursive: true, filter: (path) => !['node_modules', 'dist'].includes(basename(path)) });
    await run(project, [bin('tsc')]);
  });

  test('runs a batch in its own process', async () => {
    expect(await runIn(project, [process.execPath, 'dist/main.js'])).toBe(
      `${SENT}\nsent to ada@example.com\nsent to bob@example.com\nsent to eve@example.com\nthe mailer is closed\n`,
    );
  });

  test.each(['src/worker.ts', 'dist/worker.js'])(
    'runs a batch under -A %s, and then closes its services',
    async (file) => {
      const stop = startWorker(project, file);
      const welcome = makeApp(redis, { prefix: 'sheaf' }).taskNamed('welcome');
      const results = await welcome.delayMany(['a', 'b', 'c'], (address) => ({ args: [address] }));
      expect(await results.get({ timeout: 40 })).toEqual(['sent to a', 'sent to b', 'sent to c']);
      expect((await stop()).match(/^(shop@|the mailer).*/gm)).toEqual([SENT, 'the mailer is closed']);
    },
  );

  test('passes its Jest tests, each of which builds its module', async () => {
    expect(await countJestTests(project)).toBe(2);
  });
});

// This one comes last, because it changes what is installed.
test.each(['module', 'commonjs'])('a project of type "%s" runs a task with no @opentelemetry/api', async (type) => {
  // prom-client, which only the metrics use, brings a copy of it.
  rmSync(join(installed, 'node_modules/@opentelemetry'), { recursive: true, force: true });
  expect(existsSync(join(installed, 'node_modules/sheaf/node_modules/@opentelemetry'))).toBe(false);
  const project = writeFiles(join(installed, type), projectOf(type));
  expect(await runIn(project, [process.execPath, 'embed.js'])).toBe('5\n');
});

test('a worker for RabbitMQ says what to install if amqplib is missing', async () => {
  const program = `
    const { App } = require('sheaf');
    const app = new App({ celery: { broker: 'amqp://127.0.0.1:1', queues: ['q'] } });
    app.task('task', {}, () => {});
    app.worker().start().catch((error) => console.log(error.message)).finally(() => app.close());`;
  expect(await runIn(installed, [process.execPath, '--input-type=commonjs', '--eval', program])).toContain(
    'npm install amqplib',
  );
});
