import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { makeApp, useRedis } from '../support/harness.js';
import { appModule, project, run, start } from './support.js';

const redis = useRedis();

/** The names of the packages that a command loads, from V8's record of the scripts that ran. */
async function packagesLoadedBy(args) {
  const folder = join(project({}), 'coverage');
  expect((await run(redis, args, { env: { NODE_V8_COVERAGE: folder } })).code).toBe(0);
  const scripts = readdirSync(folder).flatMap((name) => JSON.parse(readFileSync(join(folder, name), 'utf8')).result);
  return [...new Set(scripts.flatMap(({ url }) => /.*node_modules\/([^/]+)/.exec(url)?.[1] ?? []))];
}

test('--help loads no package but the argument parser', async () => {
  expect(await packagesLoadedBy(['--help'])).toEqual(['commander']);
});

test('a simple command does not load the packages of the others', async () => {
  const loaded = await packagesLoadedBy(['status', '--json']);
  expect(loaded).toContain('ioredis');
  for (const name of ['jiti', '@swc', 'csv-parse', 'cli-progress', 'prom-client']) expect(loaded).not.toContain(name);
});

const tsconfig = (compilerOptions, rest = {}) => JSON.stringify({ compilerOptions, ...rest });

/** Ends a module: it prints a value, and exports an app. */
const show = (value) => appModule(`console.error(JSON.stringify(${value}));`);

const load = (files, type = 'module', entry = Object.keys(files)[0]) =>
  run(redis, ['-A', entry, 'status', '--json'], { cwd: project(files, { type }) });

/** Loads the first of these files with -A, and gives what it showed. */
async function shownBy(...args) {
  const { code, stderr } = await load(...args);
  expect(code, stderr).toBe(0);
  // From version 22, Node first tries TypeScript by itself, and may warn of that.
  return JSON.parse(stderr.replace(/^\((node:\d+\)|Use `node).*\n/gm, ''));
}

describe.each(['module', 'commonjs'])('-A in a project of type "%s"', (type) => {
  test('runs legacy decorators on fields and parameters, with their metadata', async () => {
    const files = {
      'tasks.ts': `
        import { Mailer, Settings } from './mailer.js';
        const seen: unknown[] = [];
        (Reflect as any).metadata = (key: string, value: any) => () => {
          seen.push([key, [value].flat().map((kind) => kind.name)]);
        };
        const Inject = (token: string) => (target: any, field?: string, index?: number) => {
          if (field) target[field] = token;
          else seen.push([token, index]);
        };
        class Service {
          @Inject('CFG') cfg!: string;
          constructor(mailer: Mailer, @Inject('SETTINGS') settings: Settings) {}
        }
        ${show('[new Service(new Mailer(), {}).cfg, seen]')}`,
      'mailer.ts': 'export class Mailer {}\nexport interface Settings {}',
      'tsconfig.json': tsconfig({ target: 'es2021', experimentalDecorators: true, emitDecoratorMetadata: true }),
    };
    expect(await shownBy(files, type)).toEqual([
      'CFG',
      expect.arrayContaining([
        ['design:type', ['String']],
        ['design:paramtypes', ['Mailer', 'Object']],
        ['SETTINGS', 1],
      ]),
    ]);
  });

  test('runs standard decorators', async () => {
    const files = {
      'tasks.ts': `
        const twice = (method: any, context: ClassMethodDecoratorContext) => () => context.kind + 2 * method();
        const plusOne = (_: unknown, context: ClassAccessorDecoratorContext) => ({ init: (n: number) => n + 1 });
        class Sums {
          @twice answer() { return 21; }
          @plusOne accessor count = 1;
        }
        ${show('[new Sums().answer(), new Sums().count, Sums.name]')}`,
    };
    expect(await shownBy(files, type)).toEqual(['method42', 2, 'Sums']);
  });

  test('gives import and require() one copy of the library', async () => {
    const files = {
      'tasks.ts': `import other from './other.cjs';\nimport typed = require('sheaf');\n${show('[other.App === App, typed.App === App]')}`,
      'other.cjs': "module.exports = require('sheaf');",
    };
    expect(await shownBy(files, type)).toEqual([true, true]);
  });

  test('sees an export change, and follows a cycle of imports', async () => {
    const files = {
      'tasks.ts': `import { count, add } from './count';\nconst before = count;\nadd();\n${show('[before, count]')}`,
      'count.ts':
        "import step from './step';\nexport let count = 0;\nexport default 5;\nexport const add = () => { count += step(); };",
      'step.ts': "import size from './count';\nexport default () => size;",
    };
    expect(await shownBy(files, type)).toEqual([0, 5]);
  });

  test.each(['ts', 'js'])('accepts what bundlers accept, in a .%s file', async (extension) => {
    const files = {
      [`tasks.${extension}`]: `#!/usr/bin/env node
        import data, { size } from './data.json';
        import { computed } from './computed.cjs';
        import { inFolder } from './folder';
        import { aliased } from '@/aliased';
        const late = await import('./late');
        const paths = [__dirname, import.meta.dirname, require('node:path').dirname(new URL(import.meta.url).pathname)];
        ${show('[data.size, size, computed, inFolder, aliased, late.default, new Set(paths).size]')}`,
      'data.json': '{ "size": 1 }',
      'computed.cjs': "Object.assign(exports, { ['comp' + 'uted']: 2 });",
      'folder/index.ts': 'export const inFolder: number = 3;',
      'lib/aliased.ts':
        'const enum Size { Four = 4 }\nnamespace Sizes { export const four = Size.Four; }\nexport const aliased = Sizes.four;',
      'late.ts': 'export default await Promise.resolve(5);',
      'tsconfig.json': tsconfig({ paths: { '@/*': ['./lib/*'] } }),
    };
    expect(await shownBy(files, type)).toEqual([1, 1, 2, 3, 4, 5, 1]);
  });

  test('takes the default of a compiled CommonJS package as tsc does there', async () => {
    const files = {
      'tasks.ts': `import client from './client.cjs';\n${show('client')}`,
      'client.cjs': "Object.defineProperty(exports, '__esModule', { value: true });\nexports.default = { port: 1 };",
    };
    expect(await shownBy(files, type)).toEqual(type === 'module' ? { default: { port: 1 } } : { port: 1 });
  });

  test("gives a handler's stack trace the lines and columns of its source", async () => {
    const files = {
      'tasks.ts': appModule("import { Mailer } from './mailer.js';\napp.task('send', {}, () => new Mailer().send());"),
      'mailer.ts': [
        'interface Letter {\n  to: string;\n}',
        'const logged = (method: any) => method;',
        'export class Mailer {\n  @logged\n  send(letter?: Letter) {',
        "    throw new Error('no stamp');",
        '  }\n}',
      ].join('\n'),
    };
    await start(redis, ['-A', 'tasks.ts', 'worker'], { cwd: project(files, { type }) }).until('ready');
    const error = await (await makeApp(redis).sendTask('send')).get().catch((error) => error);
    expect(error.stack).toMatch(/^Error: no stamp\n +at Mailer.send \(.*mailer.ts:8:11\)\n.*tasks.ts:4:41/);
  });
});

describe('-A follows tsconfig.json', () => {
  const FIELDS = `class Base { name = 'kept'; }\nclass Child extends Base { name!: string; }\n${show('new Child().name ?? "wiped"')}`;

  test.each([
    [{ target: 'es2021' }, 'kept'],
    [{ target: 'es2022' }, 'wiped'],
    [{ module: 'nodenext' }, 'wiped'],
    [{ target: 'esnext', useDefineForClassFields: false }, 'kept'],
  ])('with %j, a field that is declared again is %s', async (options, expected) => {
    expect(await shownBy({ 'tasks.ts': FIELDS, 'tsconfig.json': tsconfig(options) })).toBe(expected);
  });

  test.each([
    ['5.9.3', 'kept'],
    ['7.0.0', 'wiped'],
  ])('with no target and TypeScript %s, that field is %s', async (version, expected) => {
    const files = {
      'src/tasks.ts': FIELDS,
      'tsconfig.json': tsconfig({}),
      'src/node_modules/typescript/package.json': JSON.stringify({ version }),
    };
    expect(await shownBy(files)).toBe(expected);
  });

  test('of the package that each file is in', async () => {
    const files = {
      'shop/tasks.ts': `import { name } from '@/name';\nimport { other } from '../mail/index';\n${show('[name, other]')}`,
      'shop/name.ts': "export const name = 'shop';",
      'shop/tsconfig.json': tsconfig({ paths: { '@/*': ['./*'] } }),
      'mail/index.ts': "export const other = require('@/name').name;",
      'mail/name.ts': "export const name = 'mail';",
      'mail/tsconfig.json': tsconfig({ paths: { '@/*': ['./*'] } }),
    };
    expect(await shownBy(files)).toEqual(['shop', 'mail']);
  });

  test('through extends, and through references to the project that includes the file', async () => {
    const files = {
      'src/tasks.ts': `import 'src/nothing';\n${FIELDS}`,
      'src/nothing.ts': '',
      'tsconfig.json': tsconfig({}, { files: [], references: [{ path: './tsconfig.app.json' }] }),
      'tsconfig.app.json': tsconfig({ baseUrl: '.' }, { extends: './base.json', include: ['src'] }),
      'base.json': `// A comment.\n${tsconfig({ target: 'es2020' })}`,
    };
    expect(await shownBy(files)).toBe('kept');
  });

  test.each([
    [{ jsx: 'react-jsx', jsxImportSource: 'markup' }, 'automatic'],
    [{ jsx: 'preserve', jsxImportSource: 'markup' }, 'automatic'],
    [{ jsx: 'react', jsxFactory: 'h' }, 'classic'],
  ])('with %j, .tsx uses the %s runtime', async (options, runtime) => {
    const files = {
      'src/tasks.ts': `import { letter } from './letter.js';\n${show("letter(<string>'Ada')")}`,
      'src/letter.tsx': "import { h } from './h';\nexport const letter = (name: string) => <p>{name}</p>;",
      'src/h.ts': "export const h = (tag: string, _: unknown, child: string) => ['classic', tag, child];",
      'src/node_modules/markup/jsx-runtime.js': "exports.jsx = (tag, { children }) => ['automatic', tag, children];",
      'tsconfig.json': tsconfig(options),
    };
    expect(await shownBy(files)).toEqual([runtime, 'p', 'Ada']);
  });
});

describe('-A with a tsconfig.json that extends a missing package', () => {
  const broken = { 'tsconfig.json': JSON.stringify({ extends: '@tsconfig/node20/tsconfig.json' }) };

  test.each([
    ['an ES module', 'module', show('1')],
    ['CommonJS', 'commonjs', "exports.app = new (require('sheaf').App)();\nconsole.error(1 + '');"],
    ['JavaScript that needs compiling', 'commonjs', show('1')],
  ])('loads %s', async (_, type, code) => {
    expect(await shownBy({ 'dist/tasks.js': code, ...broken }, type)).toBe(1);
  });

  test('refuses TypeScript, and names the package', async () => {
    expect(await load({ 'tasks.ts': show('1'), ...broken })).toMatchObject({
      code: 2,
      stderr: expect.stringMatching(/^sheaf: cannot load tasks.ts: .*@tsconfig\/node20.*\n$/),
    });
  });
});

test('JavaScript that Node can run is given to no compiler', async () => {
  const loaded = await packagesLoadedBy(['-A', join(project({ 'tasks.js': appModule('') }), 'tasks.js'), 'status']);
  expect(loaded).toContain('ioredis');
  for (const name of ['jiti', '@swc', 'get-tsconfig']) expect(loaded).not.toContain(name);
});

describe.each(['module', 'commonjs'])('JavaScript of type "%s"', (type) => {
  test.each(["throw new Error('no database')", "process.env.UNSET.split(',')", 'JSON.parse(process.env.UNSET)'])(
    'is run once if it fails at %s',
    async (mistake) => {
      const { stderr } = await load({ 'tasks.js': `console.error('ran');\n${mistake};` }, type);
      expect(stderr).toMatch(/^ran\nsheaf: cannot load tasks.js: .* \(at tasks.js:2\)\n$/);
    },
  );
});

test.each([
  ['a name that Node cannot find in CommonJS', 'module', `import { one } from './one.cjs';\n${show('one')}`],
  [
    'TypeScript',
    'commonjs',
    "exports.app = new (require('sheaf').App)();\nconsole.error('' + require('./one.ts').one);",
  ],
])('JavaScript that imports %s is compiled', async (_, type, code) => {
  const others = { 'one.cjs': "exports['o' + 'ne'] = 1;", 'one.ts': 'export const one: number = 1;' };
  expect(await shownBy({ 'tasks.js': code, ...others }, type)).toBe(1);
});

test('a syntax error is one line, with its place', async () => {
  const files = { 'tasks.ts': "import './broken.js';", 'broken.ts': 'const a = 1;\n\nconst b: = 2;\nconst c = 3;' };
  expect(await load(files)).toMatchObject({
    code: 2,
    stderr: expect.stringMatching(/^sheaf: cannot load tasks.ts: Unexpected token.* \(at broken.ts:3\)\n$/),
  });
});

test.each([
  ['tasks', 'tasks.ts'],
  ['queue', 'queue/index.js'],
])('-A %s finds %s', async (path, file) => {
  expect(await shownBy({ [file]: show('1') }, 'module', path)).toBe(1);
});

describe('what the module exports', () => {
  const MAKE = "const make = async () => { const app = new App(); app.task('made', {}); return app; };";
  const inModule = (code) => `import { App } from 'sheaf';\n${MAKE}\n${code}`;
  const inCommonJs = (code) => `const { App } = require('sheaf');\n${MAKE}\n${code}`;

  test.each([
    ['tasks.ts', 'export const app = make();', inModule],
    ['tasks.ts', 'export default make();', inModule],
    ['tasks.ts', 'export default make;', inModule],
    ['tasks.ts', 'export const queue = await make(); export default () => process.exit(9);', inModule],
    ['tasks.cts', 'export = make;', inCommonJs],
    ['tasks.js', 'export function app() { return make(); }', inModule],
    ['tasks.cjs', 'module.exports = make;', inCommonJs],
    ['tasks.cjs', 'module.exports = make();', inCommonJs],
    ['tasks.cjs', 'exports.__esModule = true; exports.default = make;', inCommonJs],
  ])('%s with `%s` gives its app', async (file, code, wrap) => {
    expect(await load({ [file]: wrap(code) })).toMatchObject({ code: 0, stdout: expect.stringContaining('"made"') });
  });

  test.each([
    ['export default () => 1;', 'tasks.ts exports no App, and its function does not give one. Return the App from it.'],
    [
      'export const app = Promise.resolve();',
      'tasks.ts exports no App, and its promise does not give one. Return the App from it.',
    ],
    [
      "export default async () => {\n  throw new Error('no database');\n};",
      'cannot load tasks.ts: no database (at tasks.ts:2)',
    ],
    [
      "export const app = Promise.reject(new Error('no database'));",
      'cannot load tasks.ts: no database (at tasks.ts:1)',
    ],
  ])('`%s` is refused in one line', async (code, message) => {
    expect(await load({ 'tasks.ts': code })).toMatchObject({ code: 2, stderr: `sheaf: ${message}\n` });
  });

  test('a promise that can never settle is refused in one line', async () => {
    const cwd = project({ 'tasks.js': 'export const app = new Promise(() => {});' });
    expect(await start(redis, ['-A', 'tasks.js', 'status'], { cwd }).ended).toMatchObject({
      code: 2,
      stderr: 'sheaf: cannot load tasks.js: it waits for a promise that can never settle.\n',
    });
  });
});
