import type { Address } from '../../broker/address.js';
import { Connection } from '../../broker/connection.js';

const BLOCK_MS = 5_000;
const RETRY_MS = 500;

/** Waits for a list to hold something, and takes nothing from it. Each list needs a connection of its own. */
export class ListWatch {
  readonly #connection: Connection;
  #isArmed = false;

  /** @param onEnd Called when the list holds something, or a few seconds have passed. */
  constructor(
    address: Address,
    private readonly list: string,
    private readonly onEnd: () => void,
  ) {
    this.#connection = new Connection(address, { timeoutMs: BLOCK_MS, silenceMs: 2 * BLOCK_MS });
  }

  /** Starts a wait, unless one is under way. */
  arm(): void {
    if (this.#isArmed) return;
    this.#isArmed = true;
    const end = (): void => {
      this.#isArmed = false;
      this.onEnd();
    };
    // A full Redis refuses BLMOVE, so after an error this polls instead. The intake reports a server that is away.
    this.#block().then(end, () => setTimeout(end, RETRY_MS).unref());
  }

  close(): void {
    this.#connection.close();
  }

  async #block(): Promise<void> {
    // Sent outside request(), whose deadline would keep a fast timer running in an idle worker.
    const client = await this.#connection.request(async (connected) => connected);
    // Moving the last message to the end of its own list changes nothing.
    await client.blmove(this.list, this.list, 'RIGHT', 'RIGHT', BLOCK_MS / 1000);
  }
}
