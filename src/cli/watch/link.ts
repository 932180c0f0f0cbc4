// The link between `sheaf worker --watch` and the worker that it runs, and the worker's end of it.

/** The variable that holds the watcher's process id. It tells the worker not to become a watcher itself. */
export const WATCHER_PID = 'SHEAF_WATCHER_PID';

/** The message that stops a watched worker. */
export const STOP = 'sheaf:stop';

/** What a worker tells its watcher. */
export interface WatchedMessage {
  /** The path of a file that it has loaded. */
  sheafLoaded?: string;
}

/** Whether a watcher started this process. A program that a handler starts has the variable too, and another parent. */
export function isWatched(): boolean {
  return process.env[WATCHER_PID] === String(process.ppid);
}

/** Resolves when the watcher says to stop, or is gone. */
export function stopFromWatcher(): Promise<void> {
  return new Promise((stop) => process.on('disconnect', stop).on('message', (message) => message === STOP && stop()));
}

/** Has the watcher restart the worker when this file changes. */
export function tellWatcher(file: string): void {
  process.send?.({ sheafLoaded: file } satisfies WatchedMessage, () => {});
}
