// `sheaf worker --watch`. This process loads none of the user's code, so no mistake in that can end it. It runs the
// same command line as a child, which tells it the files that it has loaded.
import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';
import { basename, dirname, relative, resolve, sep } from 'node:path';
import { type FSWatcher, watch } from 'chokidar';
import { messageOf, stopSignal } from '../exit.js';
import { LEAVING_MS, type WorkerFlags } from '../serve/lifecycle.js';
import type { Log } from '../serve/log.js';
import { STOP, WATCHER_PID, type WatchedMessage } from './link.js';

// Saves that come this close together, as from a formatter or a compiler, cause one restart.
const QUIET_MS = 200;
const CODE = /\.[cm]?[jt]sx?$/;
const SETTINGS = /^(package\.json|tsconfig.*\.json|\.env(\..+)?)$/;

/** Runs the worker, and restarts it when the user's files change, until a signal says to stop. */
export async function watchWorker(module: string, flags: WorkerFlags, log: Log): Promise<void> {
  const signalled = stopSignal();
  const watcher = new Watcher(resolve(module), flags, log);
  await Promise.race([watcher.start(), signalled]);
  await signalled;
  await watcher.stop();
}

class Watcher {
  /** The folders in which every source file is watched, since any of them may mend a worker that does not load. */
  readonly #roots: string[];
  readonly #files: FSWatcher;
  /** The files that any run has loaded. Those of earlier runs are kept, since a run that fails early loads few. */
  readonly #loaded = new Set<string>();
  /** The files that have changed since the last run began. */
  readonly #changed = new Set<string>();
  #child: ChildProcess | undefined;
  #timer: NodeJS.Timeout | undefined;
  /** Set while a child that was told to stop has not ended. */
  #ending: Promise<void> | undefined;
  #isStopped = false;

  constructor(
    module: string,
    private readonly flags: WorkerFlags,
    private readonly log: Log,
  ) {
    this.#roots = isIn(process.cwd(), module) ? [process.cwd()] : [process.cwd(), dirname(module)];
    this.#files = watch(this.#roots, {
      ignoreInitial: true,
      ignorePermissionErrors: true,
      followSymlinks: false,
      ignored: (path, stats) => !this.#loaded.has(path) && !this.#isInProject(path, stats?.isFile()),
    });
    for (const event of ['add', 'change', 'unlink'] as const) this.#files.on(event, (file) => this.#onChange(file));
    this.#files.on('error', (error) => log.write('warn', `some files are not watched: ${messageOf(error)}`));
    process.on('exit', () => this.#child?.kill('SIGKILL'));
  }

  async start(): Promise<void> {
    await new Promise<void>((ready) => this.#files.once('ready', ready));
    this.#run();
  }

  async stop(): Promise<void> {
    this.#isStopped = true;
    await Promise.all([this.#endChild(), this.#files.close()]);
  }

  /** @param isFile Undefined until chokidar has looked at the path. */
  #isInProject(path: string, isFile: boolean | undefined): boolean {
    const root = this.#roots.find((folder) => isIn(folder, path));
    if (root === undefined) return false;
    const names = relative(root, path).split(sep);
    if (names.some((name) => name === 'node_modules' || (name.startsWith('.') && !SETTINGS.test(name)))) return false;
    return !isFile || CODE.test(path) || path.endsWith('.json') || SETTINGS.test(basename(path));
  }

  #run(): void {
    if (this.#isStopped) return;
    this.#changed.clear();
    const [command = '', ...args] = process.argv.slice(1);
    const child = fork(command, args, { env: { ...process.env, [WATCHER_PID]: String(process.pid) } });
    this.#child = child;
    child.on('message', (message: WatchedMessage | null) => {
      // The user's own code may send messages too.
      if (typeof message?.sheafLoaded === 'string') this.#onLoaded(message.sheafLoaded);
    });
    child.on('error', (error) => this.log.write('error', `the worker's process failed: ${error.message}`));
    child.on('exit', (code, signal) => {
      this.#child = undefined;
      if (this.#ending) return;
      // The cause may have been mended while the worker was failing, in a file that it never got to load.
      const mended = [...this.#changed].find((file) => CODE.test(file));
      if (mended) return this.#restartSoon(mended);
      const how = signal ? `was killed by ${signal}` : `exited with code ${code}`;
      this.log.write('error', `the worker ${how}. It starts again when a file changes.`);
    });
  }

  #onLoaded(file: string): void {
    if (this.#loaded.has(file) || this.#isStopped) return;
    this.#loaded.add(file);
    // A file outside the project's folders, as in a linked package, is not watched yet.
    if (!this.#isInProject(file, true)) this.#files.add(file);
    // It may have been saved between being read and being reported.
    if (this.#changed.has(file)) this.#restartSoon(file);
  }

  /** A running worker restarts only for what it has loaded, so a file that a handler writes does not restart it. */
  #onChange(file: string): void {
    this.#changed.add(file);
    const isSettings = SETTINGS.test(basename(file)) && this.#isAboveCode(dirname(file));
    if (!this.#child || this.#loaded.has(file) || isSettings) this.#restartSoon(file);
  }

  #isAboveCode(folder: string): boolean {
    return folder === process.cwd() || [...this.#loaded].some((file) => isIn(folder, file));
  }

  #restartSoon(file: string): void {
    // A restart is under way, and the new worker will load the changed file.
    if (this.#ending) return;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(async () => {
      if (this.#isStopped) return;
      const name = relative(process.cwd(), file);
      this.log.write('info', this.log.isTerminal ? `restarting, because ${name} changed` : 'restarting', {
        file: name,
      });
      await this.#endChild();
      this.#run();
    }, QUIET_MS);
  }

  /** Stops the child with a message. After a signal, a Ctrl-C would count as a second one, and kill its batches. */
  async #endChild(): Promise<void> {
    const child = this.#child;
    if (!child) return;
    const end = async (): Promise<void> => {
      const killLate = (): void => {
        this.log.write('error', 'killing the worker, which missed the shutdown deadline.');
        child.kill('SIGKILL');
      };
      // A supervisor takes `LEAVING_MS` before it kills its own children.
      const killer = setTimeout(killLate, this.flags.shutdownTimeout * 1000 + 2 * LEAVING_MS);
      child.send(STOP, () => {});
      await once(child, 'exit').catch(() => {});
      clearTimeout(killer);
      this.#ending = undefined;
    };
    this.#ending ??= end();
    await this.#ending;
  }
}

function isIn(folder: string, path: string): boolean {
  return path === folder || path.startsWith(folder.endsWith(sep) ? folder : folder + sep);
}
