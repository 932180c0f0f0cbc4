// Sets up jiti to find, compile and run the user's files that Node cannot run as they are.
import { Module } from 'node:module';
import { fileURLToPath, pathToFileURL } from 'node:url';
import { createJiti, type Jiti, type TransformOptions, type TransformResult } from 'jiti';
import { LINK, link } from './link.js';
import { compileTypeScript } from './typescript.js';

const EXTENSIONS = ['.js', '.mjs', '.cjs', '.ts', '.tsx', '.mts', '.cts', '.mtsx', '.ctsx', '.jsx'];
const INLINE_MAP = /\n\/\/# sourceMappingURL=data:application\/json;(?:charset=utf-8;)?base64,(.*)\s*$/;

const plainJiti = createJiti(import.meta.url, { fsCache: false });
// Node keeps a source map only as long as its module.
const mapHolders: Module[] = [];

/** The file that an absolute path means, if there is one. */
export function resolveModule(path: string): string | undefined {
  const url = createJiti(path, { fsCache: false, extensions: EXTENSIONS }).esmResolve(path, { try: true });
  return url && fileURLToPath(url);
}

/** A loader for this file and all that it imports. */
export function loaderFor(entry: string): Jiti {
  return createJiti(entry, {
    transform,
    extensions: EXTENSIONS,
    interopDefault: false,
    virtualModules: { [LINK]: link },
    // The cache may be in the shared temporary folder, where another user could plant code.
    fsCache: false,
  });
}

/** Turns a file into a script. TypeScript is compiled first, and then jiti turns imports and exports into calls. */
function transform(options: TransformOptions): TransformResult {
  const { source, filename = '', ts } = options;
  const common = { ...options, ts: false, jsx: false, interopDefault: true };
  const opening = `return (${options.async ? 'async ' : ''}(require, jitiImport, jitiESMResolve) => {`;
  const closing = `\n})(...require('${LINK}')(__filename, require, jitiImport, jitiESMResolve));`;
  // JavaScript keeps its lines, and so needs no map.
  if (!ts && !filename.endsWith('.jsx')) return { code: opening + plainJiti.transform(common) + closing };

  const { code, map = '' } = compileTypeScript(source, filename);
  const babel = { sourceMaps: 'inline', inputSourceMap: JSON.parse(map) };
  const script = plainJiti.transform({ ...common, source: code, babel });
  const finalMap = INLINE_MAP.exec(script)?.[1];
  if (finalMap) mapStackTraces(filename, JSON.parse(Buffer.from(finalMap, 'base64').toString()));
  return { code: `${opening}\n${script.replace(INLINE_MAP, '')}${closing}` };
}

/** Makes stack traces give the places in a file's source, for a script that starts on its second line. */
function mapStackTraces(filename: string, { mappings }: { mappings: string }): void {
  // Without its names, a map changes a frame's place and leaves its function as V8 named it.
  const map = { version: 3, sources: [pathToFileURL(filename).href], names: [], mappings: `;${mappings}` };
  const url = `data:application/json;base64,${Buffer.from(JSON.stringify(map)).toString('base64')}`;
  // Node reads maps from the modules that it compiles, and jiti runs a script by itself. So Node is given an empty
  // module of the same name.
  process.setSourceMapsEnabled(true);
  const holder = new Module(filename) as Module & { _compile(code: string, filename: string, format: string): void };
  holder._compile(`//# sourceMappingURL=${url}`, filename, 'commonjs');
  mapHolders.push(holder);
}
