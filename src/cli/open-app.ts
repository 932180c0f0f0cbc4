// Gives a command its app. The library and the loader are imported on first use, so that `sheaf --help` loads neither.
import type { App, Logger } from '../index.js';
import type { GlobalFlags } from './command.js';
import { CommandError } from './exit.js';

interface OpenOptions {
  /** An app that has a logger of its own keeps it. */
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
  const { loadApp } = await import('./load/load-app.js');
  const app = await loadApp(path);
  app.configure({ broker, defaultLogger: logger });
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
