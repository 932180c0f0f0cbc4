import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { bundle } from './bundles.js';
import { filesUnder, write } from './files.js';

const CHART_STYLES = createRequire(import.meta.url).resolve('uplot/dist/uPlot.min.css');

/**
 * Adds the module that src/dashboard/page-files.d.ts describes, and gives the paths of the modules that it copied.
 * @param source The page's folder.
 * @param compiled The same folder, once compiled.
 */
export async function addPage(library, source, compiled) {
  const read = (path) => readFileSync(path, 'utf8');
  const input = { input: './main.js', platform: 'browser' };
  const [{ code, moduleIds }] = await bundle(compiled, input, { format: 'esm', minify: true, codeSplitting: false });
  const styles = filesUnder(join(source, 'styles')).map((name) => join(source, 'styles', name));
  const files = {
    'index.html': read(join(source, 'index.html')),
    'icon.svg': read(join(source, 'icon.svg')),
    'main.css': [CHART_STYLES, ...styles].map(read).join('\n'),
    'main.js': code,
  };
  write(join(library, 'dashboard/page-files.js'), `export const pageFiles = ${JSON.stringify(files, null, 2)};\n`);
  return moduleIds.filter((path) => !path.startsWith(compiled));
}
