// An install from git builds the package in the installer's own temporary folder. pnpm is the strictest about that.
import { cpSync, mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { expect, onTestFinished, test } from 'vitest';
import { makeApp, useRedis } from '../support/harness.js';
import { FOR_REGISTRY, install, root, run, writeFiles } from './project.js';
import { projectOf } from './sources.js';

const redis = useRedis();

/** Commits what the build needs, as it is now, to a new repository, and gives its URL and the commit. */
async function commitSources(repository) {
  for (const name of ['src', 'scripts', 'package.json', 'package-lock.json', 'tsconfig.json', '.gitignore']) {
    cpSync(join(root, name), join(repository, name), { recursive: true });
  }
  // A git hook that runs the tests sets variables which would point these commands at the real repository.
  const unset = Object.keys(process.env).flatMap((name) => (name.startsWith('GIT_') ? [[name, undefined]] : []));
  const env = { ...Object.fromEntries(unset), GIT_CONFIG_GLOBAL: '/dev/null' };
  const git = (...args) => run(repository, ['git', '-c', 'user.name=test', '-c', 'user.email=', ...args], env);
  await git('init');
  await git('add', '.');
  await git('commit', '--message', 'Add the sources');
  return { url: `git+${pathToFileURL(repository)}`, commit: (await git('rev-parse', 'HEAD')).trim() };
}

test("pnpm 10 installs from a git URL after the README's step, and a batch runs", { timeout: 600_000 }, async () => {
  const folder = mkdtempSync(join(tmpdir(), 'sheaf-git-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  const [{ url, commit }] = await Promise.all([
    commitSources(join(folder, 'repository')),
    install(join(folder, 'tools'), ['pnpm@10']),
  ]);
  const project = writeFiles(join(folder, 'project'), projectOf('module'));
  const add = [join(folder, 'tools/node_modules/.bin/pnpm'), 'add', url, `--store-dir=${join(folder, 'store')}`];
  await expect(run(project, add, FOR_REGISTRY)).rejects.toThrow('onlyBuiltDependencies');

  const [step] = /^onlyBuiltDependencies:\n.*\n/m.exec(readFileSync(join(root, 'README.md'), 'utf8'));
  const entry = step.replace("git+<the repository's URL>", url).replace('<the commit>', commit);
  await run(writeFiles(project, { 'pnpm-workspace.yaml': entry }), add, FOR_REGISTRY);

  const shout = makeApp(redis, { prefix: 'sheaf' }).taskNamed('shout');
  const results = await shout.delayMany(['oats', 'rye'], (word) => ({ args: [word] }));
  await run(project, ['node_modules/.bin/sheaf', '-A', 'tasks.ts', '-b', redis.url, 'worker', '--burst']);
  expect(await results.get()).toEqual(['OATS of 2', 'RYE of 2']);
});
