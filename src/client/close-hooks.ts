import { AsyncLocalStorage } from 'node:async_hooks';
import { checkValue, is } from '../batch/check.js';
import { ClosedError, recordError } from '../batch/errors.js';

const aFunction = is<() => unknown>('a function', (value) => typeof value === 'function');

/** The functions that `app.onClose()` was given. */
export class CloseHooks {
  readonly #hooks: (() => unknown)[] = [];
  readonly #inHook = new AsyncLocalStorage<true>();
  readonly #errors: unknown[] = [];
  #hasRun = false;

  /** Whether the running code is a hook, or was started by one that has not ended. */
  get isInside(): boolean {
    return this.#inHook.getStore() === true;
  }

  add(hook: unknown): void {
    if (this.#hasRun) throw new ClosedError('the app is closed, so onClose() would never call this function.');
    this.#hooks.push(checkValue('app.onClose()', 'its argument', hook, aFunction));
  }

  /** Awaits each hook in turn, the last added first, even if some fail. Gives whether there were any. */
  async run(): Promise<boolean> {
    const hasAny = this.#hooks.length > 0;
    for (let hook = this.#hooks.pop(); hook; hook = this.#hooks.pop()) {
      try {
        await this.#inHook.run(true, hook);
      } catch (error) {
        this.#errors.push(error);
      }
    }
    this.#hasRun = true;
    this.#inHook.disable();
    return hasAny;
  }

  /** Throws what the hooks threw, if any did. */
  rethrow(): void {
    const errors = this.#errors;
    if (errors.length === 0) return;
    if (errors.length === 1) throw errors[0];
    const messages = errors.map((error) => recordError(error).message).join('; ');
    throw new AggregateError(errors, `${errors.length} onClose() functions failed: ${messages}`);
  }
}
