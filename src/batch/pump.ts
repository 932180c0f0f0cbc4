import { deferred } from './deferred.js';

const RETRY_MS = 500;

/** Repeats a step until it is stopped. The step gives how long to rest: 0 to go on, or `Infinity` until woken. */
export class Pump {
  isResting = false;
  #isStopping = false;
  #wakeUp = deferred();
  readonly #ended: Promise<void>;

  constructor(
    private readonly step: (isStopping: boolean) => Promise<number>,
    private readonly onError: (error: unknown) => void,
  ) {
    this.#ended = Promise.resolve().then(() => this.#run());
  }

  get isStopping(): boolean {
    return this.#isStopping;
  }

  /** Ends the rest, or the next one if a step is under way. */
  wake(): void {
    this.#wakeUp.resolve();
  }

  /** Makes last steps, until one fails or asks for a rest. */
  stop(): Promise<void> {
    this.#isStopping = true;
    this.wake();
    return this.#ended;
  }

  async #run(): Promise<void> {
    let isFailing = false;
    for (;;) {
      const isLast = this.#isStopping;
      this.#wakeUp = deferred();
      let restMs = RETRY_MS;
      try {
        restMs = await this.step(isLast);
        isFailing = false;
      } catch (error) {
        // An outage is reported once.
        if (!isFailing) this.onError(error);
        isFailing = true;
      }
      if (restMs === 0) continue;
      if (isLast) return;
      const timer = restMs === Infinity ? undefined : setTimeout(() => this.wake(), restMs);
      this.isResting = true;
      await this.#wakeUp.promise;
      this.isResting = false;
      clearTimeout(timer);
    }
  }
}
