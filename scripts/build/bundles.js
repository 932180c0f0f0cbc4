// The parts of dist/ that are bundled from the compiled library. Each function that bundles gives the paths of the
// modules that it copied.
import { copyFileSync, readdirSync, readFileSync } from 'node:fs';
import { basename, dirname, isAbsolute, join, posix } from 'node:path';
import { rolldown } from 'rolldown';
import { write } from './files.js';

// p-queue is published only as an ES module, which Jest cannot require(). The others are its dependencies.
const COPIED_INTO_COMMONJS = ['p-queue', 'p-timeout', 'eventemitter3'];

/** Bundles with the settings that all of them share, and gives the chunks. A warning is an error. */
export async function bundle(library, input, output) {
  // Paths in the output start from the library, so that they do not change with the folder that it is built in.
  const build = await rolldown({
    cwd: library,
    platform: 'node',
    experimental: { attachDebugInfo: 'none' },
    onLog: (level, log, report) => report(level === 'warn' ? 'error' : level, log),
    ...input,
  });
  const { output: chunks } = await build.generate({ format: 'cjs', strict: true, ...output });
  await build.close();
  return chunks;
}

/** Adds the module that src/worker/lease-source.d.cts describes. */
export async function addLeaseSource(library) {
  const [{ code, moduleIds }] = await bundle(
    library,
    // The `debug` package uses this one if it happens to be installed.
    { input: './worker/lease-thread.js', external: ['supports-color'] },
    { minify: true, keepNames: true, codeSplitting: false },
  );
  write(join(library, 'cjs/lease-text.cjs'), `module.exports = ${JSON.stringify(code)};\n`);
  write(join(library, 'cjs/lease-source.cjs'), "exports.leaseThreadSource = () => require('./lease-text.cjs');\n");
  return moduleIds;
}

/**
 * Bundles the library into cjs/, and replaces each ES entry point with one that re-exports its bundle. So `import` and
 * `require()` give one copy, which loads in half the time that a module for each source file takes.
 */
export async function addCommonJs(library, entries) {
  const leaveOut = {
    name: 'leave-out',
    resolveId(id, importer) {
      // These hold the require() calls that must stay as they are.
      if (/\/(on-demand|lease-source)\.cjs$/.test(id)) return { id: `./${basename(id)}`, external: true };
      const isPackage = importer && !id.startsWith('.') && !isAbsolute(id);
      return isPackage && !COPIED_INTO_COMMONJS.includes(id) ? { id, external: true } : null;
    },
  };
  const chunks = await bundle(
    library,
    {
      input: { ...entries, 'lease-thread': 'worker/lease-thread.js' },
      plugins: [leaveOut],
      makeAbsoluteExternalsRelative: false,
      transform: { define: { 'import.meta.url': 'moduleUrl' } },
    },
    {
      entryFileNames: '[name].cjs',
      chunkFileNames: ({ facadeModuleId: file }) => `${file ? basename(dirname(file)) : 'shared'}-[hash].cjs`,
      // A user may bundle these files into an ES module, which has no __filename.
      intro:
        "const moduleUrl = typeof __filename === 'string' ? require('node:url').pathToFileURL(__filename).href : '';",
      // Jest refuses import() unless Node is given a flag.
      dynamicImportInCjs: false,
      // Node keeps a module's whole text in memory.
      comments: false,
      keepNames: true,
    },
  );
  for (const { fileName, code, name, isEntry, exports } of chunks) {
    write(join(library, 'cjs', fileName), asAscii(code));
    if (!isEntry || !entries[name]) continue;
    const target = posix.relative(posix.dirname(entries[name]), `cjs/${fileName}`);
    write(join(library, entries[name]), `export { ${exports.join(', ')} } from './${target}';\n`);
  }
  copyFileSync(join(library, 'batch/on-demand.cjs'), join(library, 'cjs/on-demand.cjs'));
  return chunks.flatMap(({ moduleIds }) => moduleIds);
}

/** With one character past Latin-1 in it, a module's whole text would take two bytes a character in memory. */
function asAscii(code) {
  return code.replace(/[\u0080-\uffff]/g, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`);
}

/** Adds the licences of the packages that these modules belong to. */
export function addNotices(library, modules) {
  // pnpm builds in a temporary folder that is itself inside node_modules.
  const folders = modules
    .filter((path) => !path.startsWith(library))
    .flatMap((path) => /^.*node_modules[\\/](@[^\\/]+[\\/])?[^\\/]+/.exec(path)?.[0] ?? []);
  const notices = [...new Set(folders)].map((folder) => {
    const { name, version, license } = JSON.parse(readFileSync(join(folder, 'package.json'), 'utf8'));
    const file = readdirSync(folder).find((file) => /^licen[cs]e/i.test(file));
    return `${name} ${version} (${license})\n\n${file ? readFileSync(join(folder, file), 'utf8').trim() : ''}\n`;
  });
  const heading = 'This folder holds copies of the packages below.\n';
  write(join(library, 'NOTICES.txt'), [heading, ...notices.sort()].join(`\n${'-'.repeat(80)}\n`));
}
