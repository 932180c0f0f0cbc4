import { AsyncResource } from 'node:async_hooks';

// Node.js has no way to ask for an empty context, so this keeps the one in which the library was loaded.
const atLoad = new AsyncResource('sheaf');

/**
 * Runs `work` where no `AsyncLocalStorage` has the caller's store. A worker in another process never sees the context
 * of a web request, so code that runs in the same process must not come to rely on it, or get another request's.
 */
export function outsideCaller<T>(work: () => T): T {
  return atLoad.runInAsyncScope(() => inOwnScope(work));
}

/** Runs `work` in the current context, so that what it sets with `enterWith()` reaches nothing that it did not start. */
export function inOwnScope<T>(work: () => T): T {
  return new AsyncResource('sheaf').runInAsyncScope(work);
}
