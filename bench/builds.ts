import { spawnSync } from 'node:child_process';
import { cpSync, existsSync, mkdtempSync, readFileSync, rmSync, symlinkSync } from 'node:fs';
import { createRequire } from 'node:module';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { App } from 'sheaf';
import { note } from './row.js';

/** A built copy of Sheaf. */
export interface Build {
  /** Its name among the contenders. */
  name: 'sheaf' | 'other';
  label: string;
  /** The folder of its package. */
  root: string;
  App: typeof App;
}

/** A commit could not be found or built. The message is for the user. */
export class BuildError extends Error {}

/** The build of this checkout. */
export const currentBuild: Build = { name: 'sheaf', label: 'Sheaf', root: join(import.meta.dirname, '../..'), App };

/** Builds a commit of this repository in a temporary folder, which is removed when the process exits. */
export async function buildCommit(ref: string): Promise<Build> {
  const commit = run(
    currentBuild.root,
    ['git', 'rev-parse', '--verify', '--quiet', '--short', '--end-of-options', `${ref}^{commit}`],
    `${JSON.stringify(ref)} is not a commit, branch or tag of this repository. A shallow clone may need \`git fetch --unshallow\`.`,
  );
  const root = mkdtempSync(join(tmpdir(), `sheaf-${commit}-`));
  process.on('exit', () => rmSync(root, { recursive: true, force: true }));
  const failure = `commit ${commit} could not be built.`;

  note(`building ${commit}`);
  run(currentBuild.root, ['git', 'archive', '--output', join(root, 'source.tar'), commit], failure);
  run(root, ['tar', '-xf', 'source.tar'], failure);
  if (!existsSync(join(root, 'package-lock.json'))) throw new BuildError(`${failure} It has no package-lock.json.`);
  if (isInstalledHere(join(root, 'package-lock.json'))) {
    symlinkSync(join(currentBuild.root, 'node_modules'), join(root, 'node_modules'), 'junction');
  } else {
    note('installing its dependencies, which differ from those of this checkout');
    run(root, ['npm', 'ci', '--include=dev', '--ignore-scripts', '--no-audit', '--no-fund'], failure);
  }
  run(root, ['npm', 'run', 'build'], failure);

  // Inside that package, `import 'sheaf'` gives that build. So both builds are driven by today's benchmark code.
  cpSync(import.meta.dirname, join(root, 'build/bench'), { recursive: true });
  const entry = createRequire(join(root, 'package.json')).resolve('sheaf');
  return { name: 'other', label: commit, root, App: (await import(pathToFileURL(entry).href)).App };
}

/** Whether this checkout has every package of a lock file installed, at the locked version. */
function isInstalledHere(lockFile: string): boolean {
  const locked: Record<string, { version: string; optional?: boolean }> = JSON.parse(
    readFileSync(lockFile, 'utf8'),
  ).packages;
  return Object.entries(locked).every(([folder, { version, optional }]) => {
    // The entry with no folder is Sheaf itself.
    if (folder === '') return true;
    const manifest = join(currentBuild.root, folder, 'package.json');
    return existsSync(manifest) ? JSON.parse(readFileSync(manifest, 'utf8')).version === version : optional;
  });
}

/** Runs a program, and gives what it printed. If it fails, the error has `failure` and then the program's output. */
function run(cwd: string, [program, ...args]: [string, ...string[]], failure: string): string {
  const { status, stdout, stderr, error } = spawnSync(program, args, { cwd, encoding: 'utf8' });
  if (status !== 0) throw new BuildError(`${failure}\n${error?.message ?? stdout + stderr}`.trim());
  return stdout.trim();
}
