import { inOwnScope } from './async-context.js';
import { OptionError } from './errors.js';
import type { HandlerCall } from './handler-call.js';
import type { Batch, Request } from './request.js';

/** Wraps one call of a handler. `next()` runs the handler, and resolves to what it returned. */
export type BatchMiddleware = (requests: Request[], batch: Batch, next: () => Promise<unknown>) => unknown;

/** One middleware, bound to all its arguments but the value that it may change and `next`. */
type Layer<Given, Result> = (given: Given, next: (changed?: Given) => Promise<Result>) => unknown;

/** What some middleware is wrapped around. */
interface Core<Given, Result> {
  /** The start of a message about a misuse of `next()`. */
  readonly subject: string;
  run(given: Given): Promise<Result>;
  /** Gives the result for a middleware that returned without calling `next()`, or throws. */
  skip(): Result;
}

/**
 * Runs layers around a core, the first outermost. A layer may fail the work or replace its error, but can neither hide
 * a failure nor repeat the work: either would turn a slip, such as a missing `await`, into lost or doubled requests.
 */
export async function runLayers<Given, Result>(
  layers: readonly Layer<Given, Result>[],
  given: Given,
  core: Core<Given, Result>,
  at = 0,
): Promise<Result> {
  const layer = layers[at];
  if (!layer) return core.run(given);
  let inner: Promise<Result> | undefined;
  let isOver = false;
  const next = (changed = given): Promise<Result> => {
    const misuse = inner ? 'twice' : isOver ? 'after it had returned' : undefined;
    const result = misuse
      ? Promise.reject(new OptionError(`${core.subject} called next() ${misuse}.`))
      : runLayers(layers, changed, core, at + 1);
    if (!misuse) inner = result;
    // The layer may never look at it.
    result.catch(() => {});
    return result;
  };
  try {
    await inOwnScope(() => layer(given, next));
  } catch (error) {
    isOver = true;
    await inner?.catch(() => {});
    throw error;
  }
  isOver = true;
  return inner ?? core.skip();
}

/** Calls a handler through middleware. A request to which one of them gives an outcome goes no further. */
export function runBatchMiddleware(
  middleware: readonly BatchMiddleware[],
  where: string,
  call: HandlerCall,
  batch: Batch,
  handler: (requests: Request[], batch: Batch) => unknown,
): Promise<unknown> {
  const stillOpen = call.watchOpen();
  const layers = middleware.map((wrap): Layer<undefined, unknown> => {
    return (_, next) => {
      const open = stillOpen();
      return open.length > 0 ? wrap(open, batch, () => next()) : undefined;
    };
  });
  const subject = `${where}: a batch middleware`;
  return runLayers(layers, undefined, {
    subject,
    async run() {
      const open = stillOpen();
      return open.length > 0 ? handler(open, batch) : undefined;
    },
    skip() {
      if (stillOpen().length === 0) return;
      throw new OptionError(`${subject} returned without calling next(). Await it, or give each request an outcome.`);
    },
  });
}
