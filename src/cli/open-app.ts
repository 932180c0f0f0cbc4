// Gives a command its app. The library and jiti are imported on first use, so that `sheaf --help` loads neither.
import { basename, join, resolve } from 'node:path';
import type { App, Logger } from '../index.js';
import type { GlobalFlags } from './command.js';
import { CommandError, messageOf } from './exit.js';

interface OpenOptions {
  logger?: Logger;
  /** Accepts a Redis that may evict keys. With -A, the app's own option decides instead. */
  allowEviction?: boolean;
}

/** Gives the app that the global flags name: the user's own with -A, or else one that knows only Redis. */
export async function openApp(flags: GlobalFlags, { logger, allowEviction }: OpenOptions = {}): Promise<App> {
  const { App } = await import('../index.js');
  const { app: path, broker, prefix } = flags;
  if (path === undefined) return new App({ broker, prefix, logger, allowEviction });
  if (prefix !== undefined) throw new CommandError('--prefix is for use without -A, since an app has its own.');
  if (broker !== undefined) {
    // A module may use Redis as it loads, so -b reaches it through the environment. The URL is checked first, so that
    // a bad one is not reported as an error in the module.
    await new App({ broker }).close();
    process.env.SHEAF_BROKER_URL = broker;
  }
  const app = await loadApp(path);
  app.configure({ broker, logger });
  return app;
}

/**
 * Runs a command on a connected app, and then closes the app. By default it accepts a Redis that may evict keys, since
 * an operator must be able to inspect and steer that one too.
 */
export async function withApp(
  flags: GlobalFlags,
  use: (app: App) => Promise<void>,
  options: OpenOptions = { allowEviction: true },
): Promise<void> {
  const app = await openApp(flags, options);
  try {
    await app.connect();
    await use(app);
  } finally {
    await app.close();
  }
}

/** Imports the user's module, in TypeScript or JavaScript, and gives the app that it exports. */
async function loadApp(path: string): Promise<App> {
  const { App } = await import('../index.js');
  const exported = await importModule(path);
  // A CommonJS module's exports may arrive as its default.
  const candidates = [exported, exported?.default].flatMap((value) => [value, ...Object.values(value ?? {})]);
  const named = [exported?.app, exported?.default?.app, exported?.default].find(App.isApp);
  const [app, another] = named ? [named] : new Set(candidates.filter(App.isApp));
  if (!app) throw new CommandError(`${path} exports no App. Add "export const app = new App(...)" to it.`);
  if (another) throw new CommandError(`${path} exports several apps. Export the one to use under the name "app".`);
  return app;
}

interface Exports {
  app?: unknown;
  default?: Exports;
}

async function importModule(path: string): Promise<Exports | undefined> {
  const { createJiti } = await import('jiti');
  // jiti searches for tsconfig.json from the path that it is given. Its cache is off, because the cache may be in the
  // shared temporary folder, where another user could plant code.
  const jiti = createJiti(resolve(path), { tsconfigPaths: true, fsCache: false });
  const found = jiti.esmResolve(resolve(path), { try: true });
  if (!found) throw new CommandError(`there is no module at ${resolve(path)}. Check the path after -A.`);
  try {
    return await jiti.import(found);
  } catch (error) {
    const [reason] = messageOf(error).split('\nRequire stack:');
    throw new CommandError(`cannot load ${path}: ${reason}${placeOf(error)}`);
  }
}

/** Where in the user's own code an error arose. */
function placeOf(error: unknown): string {
  const library = join(import.meta.dirname, '..');
  const frames = error instanceof Error ? (error.stack ?? '').split('\n    at ').slice(1) : [];
  const own = frames.find(
    (frame) => /:\d+:\d+/.test(frame) && !/node_modules|node:/.test(frame) && !frame.includes(library),
  );
  return own ? ` (at ${basename(own).replace(/:\d+\)?$/, '')})` : '';
}
