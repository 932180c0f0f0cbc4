import { spawnSync } from 'node:child_process';
import { cpSync, existsSync, mkdirSync, mkdtempSync, readFileSync, realpathSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { describe, expect, onTestFinished, test } from 'vitest';

const redisOf = (version) => `echo "Redis server v=${version} sha=00000000:0 bits=64"`;

/** The body of a stand-in that puts another program on PATH. */
const installs = (program, version) =>
  `printf '#!/bin/sh\\n%s\\n' '${redisOf(version)}' > "$BIN/${program}"; /bin/chmod +x "$BIN/${program}"`;

const APT = {
  'apt-get': `echo Reading package lists; if [ "$1" = install ]; then ${installs('redis-check-rdb', '7.0.15')}; fi`,
  'apt-cache': 'echo "Version: 5:7.0.15-1~deb12u1"',
};

/** A checkout with the real set-up and a stand-in build, whose PATH has only `programs`, given as shell scripts. */
function checkout(programs, { installed = ['ioredis', 'typescript'] } = {}) {
  const root = realpathSync(mkdtempSync(join(tmpdir(), 'sheaf setup-')));
  onTestFinished(() => rmSync(root, { recursive: true }));
  const write = (path, text) => {
    mkdirSync(dirname(join(root, path)), { recursive: true });
    writeFileSync(join(root, path), text, { mode: 0o755 });
  };
  cpSync(join(import.meta.dirname, '../../scripts'), join(root, 'scripts'), { recursive: true });
  write('scripts/build.js', 'console.log("built");');
  write('package.json', '{"type":"module","dependencies":{"ioredis":"*"},"devDependencies":{"typescript":"*"}}');
  for (const name of installed) write(`node_modules/${name}/package.json`, '{}');
  for (const [name, body] of Object.entries(programs)) {
    write(`bin/${name}`, `#!/bin/sh\n[ "$1" = --version ] || echo "${name} $*" >> "$CALLS"\n${body}\n`);
  }

  function setUp({ uid = 0, node = process.versions.node, env = {} } = {}) {
    write('calls', '');
    write(
      'pretend.cjs',
      `process.getuid = () => ${uid}; Object.defineProperty(process.versions, 'node', { value: '${node}' });`,
    );
    const bin = join(root, 'bin');
    const ended = spawnSync(process.execPath, ['-r', join(root, 'pretend.cjs'), join(root, 'scripts/setup.js')], {
      cwd: tmpdir(),
      env: { PATH: bin, BIN: bin, CALLS: join(root, 'calls'), ...env },
      encoding: 'utf8',
    });
    expect(ended.stdout).toBe('');
    const calls = readFileSync(join(root, 'calls'), 'utf8').split('\n').slice(0, -1);
    return { status: ended.status, stderr: ended.stderr, calls };
  }
  return { root, write, setUp };
}

test.each(['redis-server', 'valkey-server'])('with the dependencies and %s in place, it only builds', (server) => {
  const { setUp } = checkout({ [server]: redisOf('8.0.1'), npm: '', brew: '', ...APT });
  expect(setUp()).toEqual({ status: 0, stderr: 'built\n', calls: [] });
});

test('a failed build fails the set-up, with what the compiler said', () => {
  const { setUp, write } = checkout({ 'redis-server': redisOf('7.0.0') });
  write('scripts/build.js', 'console.log("error TS2322"); process.exit(1);');
  expect(setUp()).toMatchObject({ status: 1, stderr: 'error TS2322\nsetup: the build failed.\n' });
});

describe('Node', () => {
  test.each(['18.20.4', '20.18.3', '21.7.3', '22.11.0'])('%s is refused before anything is installed', (node) => {
    expect(checkout({ npm: '', ...APT }, { installed: [] }).setUp({ node })).toEqual({
      status: 1,
      stderr: `setup: Sheaf needs Node 20.19 or a later 20, or 22.12 or later, and this is Node ${node}.\n`,
      calls: [],
    });
  });

  test.each(['20.19.0', '22.12.0', '24.0.0'])('%s is accepted', (node) => {
    expect(checkout({ 'redis-server': redisOf('7.0.0') }).setUp({ node }).status).toBe(0);
  });
});

describe('the dependencies', () => {
  test.each([[[]], [['ioredis']]])('are installed, dev ones too, when only %j is there', (installed) => {
    const { setUp } = checkout({ 'redis-server': redisOf('7.0.0'), npm: 'echo added 2 packages' }, { installed });
    const { status, stderr, calls } = setUp({ env: { NODE_ENV: 'production' } });
    expect(calls).toEqual([expect.stringMatching(/^npm ci --include=dev /)]);
    expect(stderr).toBe('setup: installing the dependencies with npm ci.\nadded 2 packages\nbuilt\n');
    expect(status).toBe(0);
  });

  test('stop the set-up if they cannot be installed', () => {
    const { status, stderr } = checkout({ npm: 'exit 1' }, { installed: [] }).setUp();
    expect(stderr).toMatch(/could not be installed. Run `npm ci --include=dev` to retry.\n$/);
    expect(status).toBe(1);
  });
});

describe('a missing Redis', () => {
  test('comes from apt, announced first, in the package that has no service', () => {
    const { root, setUp } = checkout({ ...APT, brew: '' });
    const { status, stderr, calls } = setUp();
    expect(stderr).toMatch(/^setup: no redis-server .* apt-get install -y -qq redis-tools\nReading package lists/);
    expect(calls.filter((call) => !call.startsWith('apt-cache'))).toEqual([
      'apt-get update -qq',
      'apt-get install -y -qq redis-tools',
    ]);
    expect(realpathSync(join(root, 'node_modules/.bin/redis-server'))).toBe(join(root, 'bin/redis-check-rdb'));
    expect(status).toBe(0);
  });

  test('is installed once, even if node_modules loses its link', () => {
    const { root, setUp } = checkout(APT);
    setUp();
    expect(setUp()).toEqual({ status: 0, stderr: 'built\n', calls: [] });
    rmSync(join(root, 'node_modules/.bin'), { recursive: true });
    expect(setUp()).toEqual({ status: 0, stderr: 'built\n', calls: [] });
    expect(existsSync(join(root, 'node_modules/.bin/redis-server'))).toBe(true);
  });

  test('is installed although one of the sources of apt is broken', () => {
    const { setUp } = checkout({ ...APT, 'apt-get': `${APT['apt-get']}; [ "$1" = install ]` });
    expect(setUp().status).toBe(0);
  });

  test('is installed through sudo for a user who is not root', () => {
    const { status, calls } = checkout({ ...APT, sudo: '"$@"' }).setUp({ uid: 1000 });
    expect(calls).toContain('sudo apt-get install -y -qq redis-tools');
    expect(status).toBe(0);
  });

  test('comes from Homebrew where there is one, with no sudo', () => {
    const { setUp } = checkout({ ...APT, sudo: '"$@"', brew: `echo Pouring; ${installs('redis-server', '8.2.1')}` });
    const { status, stderr, calls } = setUp({ uid: 501 });
    expect(stderr).toMatch(/^setup: no redis-server .* brew install redis\nPouring\nbuilt\n$/);
    expect(calls).toEqual(['brew install redis']);
    expect(status).toBe(0);
  });

  test.each([
    ['there is no sudo', APT, 'as root, and try again:\n  apt-get update -qq && apt-get install -y -qq redis-tools\n'],
    [
      'sudo refuses',
      { ...APT, sudo: 'exit 1' },
      'try again:\n  sudo apt-get update -qq && sudo apt-get install -y -qq redis-tools\n',
    ],
    ['Homebrew fails', { brew: 'exit 1' }, 'try again:\n  brew install redis\n'],
    ['the install leaves no server', { brew: '' }, 'even after the install. Install Redis 7.0 or later'],
    ['there is no package manager', {}, 'sudo dnf install valkey'],
  ])('is left to the user, with the command, when %s', (_, programs, advice) => {
    const { status, stderr } = checkout(programs).setUp({ uid: 1000 });
    expect(stderr).toContain(advice);
    expect(stderr).not.toContain('built');
    expect(status).toBe(1);
  });

  test('is not replaced when SHEAF_REDIS_SERVER names it', () => {
    expect(checkout(APT).setUp({ env: { SHEAF_REDIS_SERVER: 'my-redis' } })).toEqual({
      status: 1,
      stderr: 'setup: SHEAF_REDIS_SERVER names "my-redis", which does not run as a Redis server.\n',
      calls: [],
    });
  });
});

describe('a Redis older than 7.0', () => {
  test('is refused by name', () => {
    const { status, stderr, calls } = checkout({ 'redis-server': redisOf('6.2.14'), ...APT }).setUp();
    expect(stderr).toMatch(/^setup: redis-server is version 6\.2\.14, which is too old\. Install Redis 7\.0 or later/);
    expect({ status, calls }).toEqual({ status: 1, calls: [] });
  });

  test('is not installed from apt', () => {
    const { status, stderr, calls } = checkout({ ...APT, 'apt-cache': 'echo "Version: 5:6.0.16-1ubuntu1"' }).setUp();
    expect(stderr).toContain('apt has only Redis 6.0.16, which is too old.');
    expect(calls.join('\n')).not.toContain('apt-get install');
    expect(status).toBe(1);
  });
});
