// Runs the user's module. Node runs the JavaScript that it can, and jiti finds and runs the rest.
import { existsSync, readFileSync, realpathSync, statSync } from 'node:fs';
import { pathToFileURL } from 'node:url';
import { isEsModule } from './package-type.js';

const JAVASCRIPT = /\.[cm]?js$/;
const MODULE_SYNTAX = /^\s*(import\s*[\w{*'"]|export\s*[\w{*]).*/m;
// What Node says of JavaScript that was written for a bundler: an import with no extension, an alias, an import of
// TypeScript or JSON, `require` in an ES module, and so on.
const NEEDS_COMPILING =
  /MODULE_NOT_FOUND$|^ERR_(UNKNOWN_FILE|UNSUPPORTED|IMPORT|REQUIRE|PACKAGE|INVALID_MODULE|AMBIGUOUS)/;
const NODES_LOADER = /node:internal\/modules\//;
const COMMONJS_NAME = /^(require|module|exports|__dirname|__filename) is not defined/;

// The compilers take longer to load than most modules do, so plain JavaScript does without them.
const compiler = (): Promise<typeof import('./compile.js')> => import('./compile.js');

/** The file that an absolute path means. The path may leave out the extension, or name a folder with an index. */
export async function findModule(path: string): Promise<string | undefined> {
  if (JAVASCRIPT.test(path) && existsSync(path) && statSync(path).isFile()) return realpathSync(path);
  return (await compiler()).resolveModule(path);
}

/** Runs a file, and gives its exports. */
export async function importModule(filename: string): Promise<unknown> {
  if (!JAVASCRIPT.test(filename)) return (await compiler()).loaderFor(filename).import(filename);

  const source = readFileSync(filename, 'utf8');
  if (!isEsModule(filename) && MODULE_SYNTAX.test(source))
    return (await compiler()).loaderFor(filename).import(filename);
  try {
    return await import(pathToFileURL(filename).href);
  } catch (error) {
    if (!needsCompiling(error)) throw error;
    return (await compiler()).loaderFor(filename).evalModule(source, { filename, async: true, forceTranspile: true });
  }
}

/** Whether Node could not load the module. If its own code threw, a second run would repeat its side effects. */
function needsCompiling(error: unknown): boolean {
  if (!(error instanceof Error)) return false;
  const { code = '' } = error as NodeJS.ErrnoException;
  // `JSON.parse()` and the like throw this kind of error too.
  const isUnreadable = error instanceof SyntaxError && NODES_LOADER.test(error.stack?.split('\n    at ')[1] ?? '');
  return isUnreadable || NEEDS_COMPILING.test(code) || COMMONJS_NAME.test(error.message);
}
