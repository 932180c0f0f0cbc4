import { ConnectError, recogniseAcrossCopies } from '../batch/errors.js';

/** Redis did not take a call within `sendTimeout`. */
export class SendError extends ConnectError {
  override name = 'SendError';
  #send: () => Promise<void>;
  #sending: Promise<void> | undefined;

  /** @internal */
  constructor(
    message: string,
    /** True if Redis may have the requests. Calling `delay()` again could then run them twice; `resend()` cannot. */
    readonly mayBeStored: boolean,
    /** The ids of the requests, for `task.result(id)`. */
    readonly ids: readonly string[],
    send: () => Promise<void>,
  ) {
    super(message);
    this.#send = send;
  }

  /** Stores whichever of the requests Redis does not have. Call it, as often as it takes, within an hour. */
  resend(): Promise<void> {
    this.#sending = this.#sending?.catch(() => this.#attempt()) ?? this.#attempt();
    return this.#sending;
  }

  async #attempt(): Promise<void> {
    try {
      await this.#send();
    } catch (error) {
      // From here on, only the new error knows how far things got.
      if (error instanceof SendError) this.#send = () => error.resend();
      throw error;
    }
  }
}

recogniseAcrossCopies({ SendError });
