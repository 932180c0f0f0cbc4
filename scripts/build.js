// Builds dist/. With --check, it only checks the types.
//
// Users run the bundles in dist/cjs/, and the command in dist/cli/. The other compiled modules stay in dist/ for the
// tests of single parts, and "files" in package.json leaves them out of the package.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import * as fs from 'node:fs';
import { createRequire } from 'node:module';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { addCommonJs, addLeaseSource, addNotices } from './build/bundles.js';
import { filesUnder } from './build/files.js';
import { HOT_LUA } from './build/hot-lua.js';
import { addPage } from './build/page.js';
import { addTypes } from './build/types.js';
import { bundleLua } from './bundle-lua.js';

const root = join(import.meta.dirname, '..');
const dist = join(root, 'dist');
const { resolve } = createRequire(import.meta.url);
const tsc = join(dirname(resolve('typescript/package.json')), 'bin/tsc');
const PAGE = 'dashboard/page';
const COMMAND = join('cli', 'main.js');
const LUA_FOLDERS = ['store', 'celery'];
/** The package's entry points: for the name of each in dist/cjs/, its compiled module. */
const ENTRIES = { index: 'index.js', dashboard: 'dashboard/index.js', metrics: 'metrics/index.js' };
const UNFINISHED = '.unfinished';

/** Compiles the library and the dashboard's browser code side by side, and exits if either has an error. */
async function compile(libraryArgs, pageArgs) {
  const run = (project, args) =>
    once(spawn(process.execPath, [tsc, '--project', project, ...args], { cwd: root, stdio: 'inherit' }), 'exit');
  const exits = await Promise.all([run('.', libraryArgs), run(`src/${PAGE}`, pageArgs)]);
  if (exits.some(([code]) => code !== 0)) process.exit(1);
}

/** Bundles the Lua by the declarations in a compiled library, and adds it there. */
async function addLua(library) {
  // Node must read the compiled files as ES modules, though they are outside the package.
  const manifest = join(library, '..', 'package.json');
  fs.writeFileSync(manifest, '{"type":"module"}');
  const load = (path) => import(pathToFileURL(join(library, path)).href);
  const modules = await Promise.all(['store/scripts.js', 'store/limits.js', 'celery/scripts.js'].map(load));
  const declarations = modules.flatMap(Object.values).filter(({ entry }) => entry);
  const folders = LUA_FOLDERS.map((folder) => `src/${folder}/lua`);
  fs.mkdirSync(join(library, 'store/lua'));
  fs.writeFileSync(
    join(library, 'store/lua/bundle.js'),
    bundleLua(root, folders, await load('store/format.js'), declarations, HOT_LUA),
  );
}

/** Makes dist/ match a folder. A running program may be loading from it, so a file is replaced whole or not at all. */
function publish(folder) {
  const names = new Set(filesUnder(folder));
  for (const name of names) {
    const target = join(dist, name);
    const content = fs.readFileSync(join(folder, name));
    if (fs.existsSync(target) && content.equals(fs.readFileSync(target))) continue;
    const draft = `${target}.${process.pid}${UNFINISHED}`;
    fs.mkdirSync(dirname(target), { recursive: true });
    fs.writeFileSync(draft, content, { mode: name === COMMAND ? 0o755 : 0o644 });
    fs.renameSync(draft, target);
  }
  for (const name of filesUnder(dist)) {
    if (!names.has(name) && !name.endsWith(UNFINISHED)) fs.rmSync(join(dist, name), { force: true });
  }
}

if (process.argv.includes('--check')) {
  await compile(['--noEmit'], ['--noEmit']);
} else {
  const stage = fs.realpathSync(fs.mkdtempSync(join(tmpdir(), 'sheaf-build-')));
  process.on('exit', () => fs.rmSync(stage, { recursive: true, force: true }));
  const [library, browser] = [join(stage, 'library'), join(stage, 'browser')];
  // The compiled files find their dependencies through this link.
  fs.symlinkSync(join(root, 'node_modules'), join(stage, 'node_modules'), 'junction');
  await compile(['--outDir', library], ['--outDir', browser]);
  const inPage = await addPage(library, join(root, 'src', PAGE), join(browser, PAGE));
  await addLua(library);
  const copied = [...(await addLeaseSource(library)), ...(await addCommonJs(library, ENTRIES))];
  addNotices(library, [...copied, ...inPage]);
  addTypes(library, ENTRIES);
  publish(library);
}
