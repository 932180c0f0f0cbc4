import { execFile } from 'node:child_process';
import { cpSync, existsSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';

export const root = join(import.meta.dirname, '../..');
const manifest = JSON.parse(readFileSync(join(root, 'package.json'), 'utf8'));

/** The environment for a program that uses the registry. vitest.config.ts keeps these authorities from all others. */
export const FOR_REGISTRY = { NODE_EXTRA_CA_CERTS: process.env.REGISTRY_CA_CERTS };

/** Runs a program to its end, and gives its output. It rejects with all that the program said if it fails. */
export async function run(cwd, [program, ...args], env = {}) {
  try {
    return (await promisify(execFile)(program, args, { cwd, env: { ...process.env, ...env } })).stdout;
  } catch (error) {
    throw new Error(`${error.message}\n${error.stdout}`);
  }
}

/** Packs the package as it is built now, and gives the tarball's path and the files in it. */
export async function pack(folder) {
  // Other tests are using dist/, so it must not be rebuilt. Some versions of npm run `prepare` even with
  // --ignore-scripts, so this packs a copy that has no scripts.
  const copy = join(folder, 'copy');
  for (const name of ['dist', 'docs', 'CHANGELOG.md', 'README.md', 'LICENSE', '.gitignore', 'src', 'scripts']) {
    if (existsSync(join(root, name))) cpSync(join(root, name), join(copy, name), { recursive: true });
  }
  writeFileSync(join(copy, 'package.json'), JSON.stringify({ ...manifest, scripts: {} }));
  const [{ filename, files }] = JSON.parse(await run(copy, ['npm', 'pack', '--json', '--loglevel=error']));
  return { tarball: join(copy, filename), files: files.map((file) => file.path) };
}

/** Installs packages in a folder. The projects that are then made inside it share them. */
export async function install(folder, packages) {
  writeFiles(folder, { 'package.json': '{ "private": true }' });
  const flags = ['--prefer-offline', '--no-audit', '--no-fund', '--loglevel=error'];
  await run(folder, ['npm', 'install', ...packages, ...flags], FOR_REGISTRY);
}

/** Writes these files in a folder, and gives the folder. */
export function writeFiles(folder, files) {
  mkdirSync(folder, { recursive: true });
  for (const [name, text] of Object.entries(files)) writeFileSync(join(folder, name), text);
  return folder;
}
