// How a compiled file finds and sees the modules that it imports.
import { isBuiltin } from 'node:module';
import type { Jiti } from 'jiti';
import { isEsModule } from './package-type.js';
import { pathsOf } from './tsconfig.js';

type Exports = Record<PropertyKey, unknown>;

/** The functions through which a file that jiti runs reaches other modules. */
type Links = [require: Jiti, importModule: Jiti['import'], resolve: Jiti['esmResolve']];

/** The name under which a compiled file requires `link`. */
export const LINK = 'sheaf:link';

/** Wraps the functions that jiti gives a file, so that they follow its tsconfig.json. */
export function link(filename: string, ...[require, importModule, resolve]: Links): unknown[] {
  const paths = pathsOf(filename);
  const isEs = isEsModule(filename);
  const find = (id: string): string | undefined => resolve(id, { try: true });
  // jiti reads "./a.js" as "./a.ts", but not as "./a.tsx".
  const findTsx = (id: string): string | undefined => (id.endsWith('.js') ? find(id.replace(/js$/, 'tsx')) : undefined);
  const locate = (id: string): string => {
    if (isBuiltin(id)) return id;
    const aliased = paths(id).map((path) => find(path) ?? findTsx(path));
    return aliased.find(Boolean) ?? (id.endsWith('.js') && !find(id) ? (findTsx(id) ?? id) : id);
  };
  return [
    Object.assign((id: string) => require(locate(id)), require, {
      resolve: Object.assign((id: string, options?: object) => require.resolve(locate(id), options), require.resolve),
    }),
    async (id: string | URL) => viewOf(await importModule(locate(String(id))), isEs),
    (id: string, options?: object) => resolve(locate(id), options),
  ];
}

/** Gives a live view of a module's exports. jiti's own view keeps each first value, so an `export let` never changes. */
function viewOf(exported: unknown, isEs: boolean): unknown {
  if (!hasMembers(exported)) return exported;
  return new Proxy(exported, {
    get(_, name) {
      if (name === '__esModule') return true;
      if (name === 'default') return defaultOf(exported, isEs);
      if (name in exported) return exported[name];
      // Node finds only some of a CommonJS module's names. The rest are in its default. A `then` there would make
      // the import wait for it.
      const whole = exported.default;
      if (name === 'then' || !hasMembers(whole)) return undefined;
      const member = whole[name];
      const isMethod = typeof member === 'function' && !Object.hasOwn(whole, name);
      return isMethod ? member.bind(whole) : member;
    },
  });
}

function defaultOf(exported: Exports, isEs: boolean): unknown {
  if (!('default' in exported)) return exported;
  const whole = exported.default;
  if (!hasMembers(whole) || !whole.__esModule || !('default' in whole)) return whole;
  // This is CommonJS that was compiled from an ES module. A default import gives its `exports.default` in CommonJS, as
  // under tsc, and its whole `exports` in an ES module, as under Node. A default function is given in both cases.
  return !isEs || typeof whole.default === 'function' ? whole.default : whole;
}

function hasMembers(value: unknown): value is Exports {
  return typeof value === 'function' || (typeof value === 'object' && value !== null);
}
