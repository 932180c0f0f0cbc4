// What a user's tsconfig.json and installed TypeScript say about one of their files.
import { existsSync } from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, resolve } from 'node:path';
import { createFilesMatcher, createPathsMatcher, getTsconfig, parseTsconfig, type TsConfigResult } from 'get-tsconfig';

const cache = new Map<string, string>();

/** The tsconfig.json nearest to a file, or the project that it refers to and that includes the file. */
export function tsconfigOf(file: string): TsConfigResult | undefined {
  const nearest = getTsconfig(dirname(file), 'tsconfig.json', cache);
  if (!nearest?.config.references) return nearest ?? undefined;
  const referred = nearest.config.references
    .map(({ path }) => resolve(dirname(nearest.path), path, path.endsWith('.json') ? '' : 'tsconfig.json'))
    .filter((path) => existsSync(path))
    .map((path) => ({ path, config: parseTsconfig(path, cache) }));
  return [nearest, ...referred].find((tsconfig) => createFilesMatcher(tsconfig)(file)) ?? nearest;
}

/** Gives a function from the name in an import to the places that `paths` and `baseUrl` say it may be. */
export function pathsOf(file: string): (id: string) => string[] {
  try {
    const tsconfig = tsconfigOf(file);
    return (tsconfig && createPathsMatcher(tsconfig)) ?? (() => []);
  } catch (error) {
    // A deployment's tsconfig.json often extends a package that only developers install. JavaScript can do without it.
    if (/\.[cm]?js$/.test(file)) return () => [];
    throw error;
  }
}

/** The major version of the TypeScript that a file's project has installed. */
export function typescriptVersionOf(file: string): number | undefined {
  try {
    return Number.parseInt(createRequire(file)('typescript/package.json').version, 10);
  } catch {
    return undefined;
  }
}
