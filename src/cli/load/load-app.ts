// Finds the app in the module that -A names.
import { once } from 'node:events';
import { basename, join, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import { types } from 'node:util';
import { App } from '../../index.js';
import { CommandError, messageOf } from '../exit.js';
import { findModule, importModule } from './import-module.js';

interface Exports {
  app?: unknown;
  default?: Exports;
}

/** Imports the user's module, in TypeScript or JavaScript, and gives the app that it exports. */
export async function loadApp(path: string): Promise<App> {
  const file = await findModule(resolve(path));
  if (!file) throw new CommandError(`there is no module at ${resolve(path)}. Check the path after -A.`);
  const exported = (await runUsersCode(path, () => importModule(file))) as Exports | undefined;

  // A CommonJS module's exports may arrive as its default.
  const named = [exported?.app, exported?.default?.app, exported?.default?.default, exported?.default, exported];
  const others = [exported, exported?.default].flatMap((value) => Object.values(value ?? {}));
  const chosen = named.find(App.isApp);
  const [app, another] = chosen ? [chosen] : new Set(others.filter(App.isApp));
  if (another) throw new CommandError(`${path} exports several apps. Export the one to use under the name "app".`);
  if (app) return app;

  const source = named.find((value) => typeof value === 'function' || types.isPromise(value));
  if (!source) throw new CommandError(`${path} exports no App. Add "export const app = new App(...)" to it.`);
  const made = await runUsersCode(path, async () => (typeof source === 'function' ? source() : source));
  if (App.isApp(made)) return made;
  const kind = typeof source === 'function' ? 'function' : 'promise';
  throw new CommandError(`${path} exports no App, and its ${kind} does not give one. Return the App from it.`);
}

async function runUsersCode(path: string, run: () => Promise<unknown>): Promise<unknown> {
  const ended = new AbortController();
  // With nothing left to wait for, Node would exit without saying why.
  const stalled = once(process, 'beforeExit', { signal: ended.signal }).then(() => {
    throw new Error('it waits for a promise that can never settle.');
  });
  try {
    return await Promise.race([stalled, run()]);
  } catch (error) {
    const [reason] = messageOf(error).split('\nRequire stack:');
    throw new CommandError(`cannot load ${path}: ${reason}${placeOf(error)}`);
  } finally {
    ended.abort();
  }
}

/** Where in the user's own code an error arose. */
function placeOf(error: unknown): string {
  const library = join(import.meta.dirname, '../..');
  const frames = error instanceof Error ? (error.stack ?? '').split('\n    at ').slice(1) : [];
  const own = frames
    .map((frame) => frame.replace(/file:\/\/\/.*/, (url) => fileURLToPath(url)))
    .find((frame) => /:\d+:\d+/.test(frame) && !/node_modules|node:/.test(frame) && !frame.includes(library));
  return own ? ` (at ${basename(own).replace(/:\d+\)?$/, '')})` : '';
}
