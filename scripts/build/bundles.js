// The parts of dist/ that are bundled from the compiled library. Each function that bundles gives the paths of the
// modules that it copied.
import { readdirSync, readFileSync } from 'node:fs';
import { basename, dirname, isAbsolute, join } from 'node:path';
import { rolldown } from 'rolldown';
import { write } from './files.js';

// Jest cannot require() these, since they are published only as ES modules.
const COPIED_INTO_COMMONJS = ['p-queue', 'p-timeout', 'eventemitter3'];

async function bundle(library, input, output) {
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
  write(join(library, 'worker/lease-text.cjs'), `module.exports = ${JSON.stringify(code)};\n`);
  write(join(library, 'worker/lease-source.cjs'), "exports.leaseThreadSource = () => require('./lease-text.cjs');\n");
  return moduleIds;
}

/** Adds cjs/, which is the library for a `require()` that cannot load ES modules, such as Jest's. */
export async function addCommonJs(library, entries) {
  const leaveOut = {
    name: 'leave-out',
    resolveId(id, importer) {
      // What is CommonJS already is shared with the ES build.
      if (id.endsWith('.cjs') && importer.startsWith(library)) {
        return { id: `../${basename(dirname(join(importer, '..', id)))}/${basename(id)}`, external: true };
      }
      const isPackage = !id.startsWith('.') && !isAbsolute(id);
      return isPackage && !COPIED_INTO_COMMONJS.includes(id) ? { id, external: true } : null;
    },
  };
  const input = Object.fromEntries(Object.entries(entries).map(([name, file]) => [name, `./${file}`]));
  const chunks = await bundle(
    library,
    {
      input,
      plugins: [leaveOut],
      makeAbsoluteExternalsRelative: false,
      transform: { define: { 'import.meta.url': 'moduleUrl' } },
    },
    {
      entryFileNames: '[name].cjs',
      chunkFileNames: ({ facadeModuleId }) =>
        `${facadeModuleId ? basename(dirname(facadeModuleId)) : 'shared'}-[hash].cjs`,
      // A user may bundle these files into an ES module, which has no __filename.
      intro:
        "const moduleUrl = typeof __filename === 'string' ? require('node:url').pathToFileURL(__filename).href : undefined;",
      // Jest refuses import() unless Node is given a flag.
      dynamicImportInCjs: false,
      keepNames: true,
    },
  );
  for (const { fileName, code } of chunks) write(join(library, 'cjs', fileName), code);
  return chunks.flatMap(({ moduleIds }) => moduleIds);
}

/** Adds the licences of the packages that these modules belong to. */
export function addNotices(library, modules) {
  const folders = modules.flatMap((path) => /^.*node_modules[\\/](@[^\\/]+[\\/])?[^\\/]+/.exec(path)?.[0] ?? []);
  const notices = [...new Set(folders)].map((folder) => {
    const { name, version, license } = JSON.parse(readFileSync(join(folder, 'package.json'), 'utf8'));
    const file = readdirSync(folder).find((file) => /^licen[cs]e/i.test(file));
    return `${name} ${version} (${license})\n\n${file ? readFileSync(join(folder, file), 'utf8').trim() : ''}\n`;
  });
  const heading = 'This folder holds copies of the packages below.\n';
  write(join(library, 'NOTICES.txt'), [heading, ...notices.sort()].join(`\n${'-'.repeat(80)}\n`));
}
