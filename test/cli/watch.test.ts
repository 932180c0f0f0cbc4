import { mkdirSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { expect, test } from 'vitest';
import { makeApp, useRedis } from '../support/harness.js';
import { appModule, project, start } from './support.js';

const redis = useRedis();

const TASKS = `import { existsSync, writeFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { version } from './lib/version.js';
const say = (message) => console.log(JSON.stringify({ message }));
app.task('version', {}, () => version);
app.task('held', {}, async () => { say('held'); while (!existsSync('open')) await sleep(10); return version; });
app.task('write', {}, () => { for (const name of ['out.json', 'out.js', 'out.log']) writeFileSync(name, '1'); });
app.task('lazy', {}, async () => (await import('./lib/lazy.js')).version);
app.onClose(() => say('closed ' + version));`;

const versionFile = (version) => `export const version = ${JSON.stringify(version)};`;

function startWatching({ extension = 'js', files = {}, flags = [], ...options } = {}) {
  const entry = `tasks.${extension}`;
  const cwd = project({
    [entry]: appModule(TASKS),
    [`lib/version.${extension}`]: versionFile(1),
    [`lib/lazy.${extension}`]: versionFile(1),
    ...files,
  });
  const watcher = start(redis, ['-A', entry, 'worker', '--watch', ...flags], { cwd, ...options });
  const app = makeApp(redis);
  return Object.assign(watcher, {
    cwd,
    app,
    call: async (name) => (await app.sendTask(name)).get(),
    save(name, text) {
      mkdirSync(dirname(join(cwd, name)), { recursive: true });
      writeFileSync(join(cwd, name), text);
    },
    restartedFor: () => watcher.logged('restarting').map(({ file }) => file),
  });
}

test.each([
  ['JavaScript', 'js', []],
  ['TypeScript', 'ts', []],
  ['JavaScript in child processes', 'js', ['--processes', '1']],
])('%s is reloaded, also a file that only a handler imports', async (_, extension, flags) => {
  const watcher = startWatching({ extension, flags });
  expect(await watcher.call('version')).toBe(1);
  watcher.save(`lib/version.${extension}`, versionFile(2));
  await watcher.until('ready', 2);
  expect([await watcher.call('version'), await watcher.call('lazy')]).toEqual([2, 1]);

  // Many editors save by renaming a new file over the old.
  watcher.save('lib/draft', versionFile(3));
  renameSync(join(watcher.cwd, 'lib/draft'), join(watcher.cwd, `lib/lazy.${extension}`));
  await watcher.until('ready', 3);
  expect(await watcher.call('lazy')).toBe(3);

  watcher.child.kill('SIGTERM');
  expect(await watcher.ended).toMatchObject({ code: 0, stderr: '' });
  expect(watcher.restartedFor()).toEqual([`lib/version.${extension}`, `lib/lazy.${extension}`]);
});

test('a running batch finishes on the old code, and all the saves meanwhile cause one restart', async () => {
  const watcher = startWatching();
  const held = await watcher.app.sendTask('held');
  await watcher.until('held');
  for (const version of [2, 3, 4]) watcher.save('lib/version.js', versionFile(version));
  await watcher.until('stopping');
  watcher.save('lib/version.js', versionFile(5));
  const next = await watcher.app.sendTask('version');
  watcher.save('open', '');
  expect([await held.get(), await next.get()]).toEqual([1, 5]);
  expect(watcher.logged('closed')).toEqual([{ message: 'closed 1' }]);
  expect(watcher.restartedFor()).toHaveLength(1);
});

test.each(['js', 'ts'])(
  'a syntax error or a missing file in .%s is reported, and mending it starts the worker',
  async (extension) => {
    const [version, added] = [`lib/version.${extension}`, `new/added.${extension}`];
    const watcher = startWatching({ extension, files: { [version]: 'export const = ;' } });
    await watcher.until('starts again when a file changes');
    expect(watcher.stderr).toMatch(/^sheaf: cannot load tasks/);

    watcher.save(version, `export { version } from '../new/added.js';`);
    await watcher.until('starts again when a file changes', 2);
    watcher.save(added, versionFile(2));
    expect(await watcher.call('version')).toBe(2);

    rmSync(join(watcher.cwd, added));
    await watcher.until('starts again when a file changes', 3);
    watcher.child.kill('SIGINT');
    expect(await watcher.ended).toMatchObject({ code: 0 });
  },
);

test('files that a handler writes, files that are not loaded and node_modules cause no restart', async () => {
  const watcher = startWatching({ files: { 'lib/version.js': 'export const = ;' } });
  await watcher.until('starts again');
  watcher.save('node_modules/dep/index.js', 'exports.version = 1;');
  watcher.save('lib/version.js', `export { version } from 'dep';`);
  await watcher.call('write');
  await watcher.call('write');
  watcher.save('node_modules/dep/index.js', 'exports.version = 2;');
  watcher.save('unrelated.js', '');
  // The batch outlasts the pause in which a restart would have begun.
  const held = await watcher.app.taskNamed('version').applyAsync([], { countdown: 1 });
  expect(await held.get()).toBe(1);
  expect(watcher.restartedFor()).toEqual(['lib/version.js']);
});

test('imported JSON, a file outside the folder and the settings are watched', async () => {
  const outside = join(project({ 'shared.js': versionFile('a') }), 'shared.js');
  const version = `import { createRequire } from 'node:module';
    import { version as letter } from ${JSON.stringify(outside)};
    export const version = letter + createRequire(import.meta.url)('./number.json');`;
  const watcher = startWatching({ files: { 'lib/version.js': version, 'lib/number.json': '1' } });
  expect(await watcher.call('version')).toBe('a1');
  watcher.save('lib/number.json', '2');
  await watcher.until('ready', 2);
  writeFileSync(outside, versionFile('b'));
  await watcher.until('ready', 3);
  expect(await watcher.call('version')).toBe('b2');
  watcher.save('.env', 'A=1');
  await watcher.until('ready', 4);
});

test('Ctrl-C during a restart still lets the batch finish, and starts no new worker', async () => {
  const watcher = startWatching({ detached: true });
  const held = await watcher.app.sendTask('held');
  await watcher.until('held');
  watcher.save('lib/version.js', versionFile(2));
  await watcher.until('stopping');
  process.kill(-watcher.child.pid, 'SIGINT');
  watcher.save('open', '');
  expect(await held.get()).toBe(1);
  expect(await watcher.ended).toMatchObject({ code: 0 });
  expect(watcher.logged('starting').filter(({ message }) => message === 'starting')).toHaveLength(1);
});

test('the worker stops when its watcher is killed', async () => {
  const watcher = startWatching();
  await watcher.until('ready');
  watcher.child.kill('SIGKILL');
  await watcher.ended;
  expect(watcher.logged('stopped')).toHaveLength(1);
});
