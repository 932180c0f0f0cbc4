/** A worker's estimate of the clock of Sheaf's tasks, against which Redis checks the deadline of a delivery. */
export class TaskClock {
  #offsetMs = 0;

  /** The time this long from now. */
  after(lengthMs: number): number {
    return Date.now() + this.#offsetMs + lengthMs;
  }

  /** Corrects the estimate from a reply. Otherwise a worker whose clock is slow would miss every deadline. */
  follow(redisNowMs: number): void {
    this.#offsetMs = redisNowMs - Date.now();
  }
}
