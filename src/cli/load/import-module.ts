// Runs the user's module. Node runs the JavaScript that it can, and jiti finds and runs the rest.
import { readFileSync } from 'node:fs';
import { fileURLToPath, pathToFileURL } from 'node:url';
import { createJiti, type Jiti } from 'jiti';
import { LINK, link } from './link.js';
import { isEsModule } from './project.js';
import { transform } from './transform.js';

const EXTENSIONS = ['.js', '.mjs', '.cjs', '.ts', '.tsx', '.mts', '.cts', '.mtsx', '.ctsx', '.jsx'];
const JAVASCRIPT = /\.[cm]?js$/;
const MODULE_SYNTAX = /^\s*(import\s*[\w{*'"]|export\s*[\w{*]).*/m;
// What Node says of JavaScript that was written for a bundler: an import with no extension, an alias, an import of
// TypeScript or JSON, `require` in an ES module, and so on.
const NEEDS_COMPILING =
  /MODULE_NOT_FOUND$|^ERR_(UNKNOWN_FILE|UNSUPPORTED|IMPORT|REQUIRE|PACKAGE|INVALID_MODULE|AMBIGUOUS)/;
const NODES_LOADER = /node:internal\/modules\//;
const COMMONJS_NAME = /^(require|module|exports|__dirname|__filename) is not defined/;

/** The file that an absolute path means. The path may leave out the extension, or name a folder with an index. */
export function findModule(path: string): string | undefined {
  const url = createJiti(path, { fsCache: false, extensions: EXTENSIONS }).esmResolve(path, { try: true });
  return url && fileURLToPath(url);
}

/** Runs a file, and gives its exports. */
export async function importModule(filename: string): Promise<unknown> {
  if (!JAVASCRIPT.test(filename)) return loaderFor(filename).import(filename);

  const source = readFileSync(filename, 'utf8');
  if (!isEsModule(filename) && MODULE_SYNTAX.test(source)) return loaderFor(filename).import(filename);
  try {
    return await import(pathToFileURL(filename).href);
  } catch (error) {
    if (!needsCompiling(error)) throw error;
    return loaderFor(filename).evalModule(source, { filename, async: true, forceTranspile: true });
  }
}

/** Whether Node refused the module. One that failed by itself must not run again, since it may have done things. */
function needsCompiling(error: unknown): boolean {
  if (!(error instanceof Error)) return false;
  const { code = '' } = error as NodeJS.ErrnoException;
  // `JSON.parse()` and the like throw this kind of error too.
  const isUnreadable = error instanceof SyntaxError && NODES_LOADER.test(error.stack?.split('\n    at ')[1] ?? '');
  return isUnreadable || NEEDS_COMPILING.test(code) || COMMONJS_NAME.test(error.message);
}

function loaderFor(entry: string): Jiti {
  return createJiti(entry, {
    transform,
    extensions: EXTENSIONS,
    interopDefault: false,
    virtualModules: { [LINK]: link },
    // The cache may be in the shared temporary folder, where another user could plant code.
    fsCache: false,
  });
}
