import { type Command, RedisProxy } from '../support/proxy.js';
import { nowMs } from './journal.js';

/** When each take passed a proxy on its way to Redis, which cannot have run it earlier. */
export class TakeTimes {
  readonly #askedAtMs = new Map<string, number>();

  /** Starts a proxy for a worker, whose takes are noted here. The caller stops it. */
  startProxy(redisPort: number): Promise<RedisProxy> {
    return new WatchedProxy(redisPort, ({ name, args: [, metaKey, , worker, number] }) => {
      if (name === 'take') this.#askedAtMs.set(`${metaKey} ${worker}.${number}`, nowMs());
    }).start();
  }

  /** When a batch was asked for. A batch's id is that of its take, a dot and a count. */
  askedAtMs(task: string, batchId: string): number {
    const atMs = this.#askedAtMs.get(`sheaf:{${task}}:meta ${batchId.slice(0, batchId.lastIndexOf('.'))}`);
    if (atMs === undefined) throw new Error(`No proxy saw the take of batch ${batchId} of ${task}.`);
    return atMs;
  }
}

/** A proxy whose first trap sees every command, and never springs. */
class WatchedProxy extends RedisProxy {
  constructor(
    redisPort: number,
    private readonly watch: (command: Command) => void,
  ) {
    super(redisPort);
    this.disarm();
  }

  override disarm(): void {
    super.disarm();
    void this.next((command) => {
      this.watch(command);
      return false;
    });
  }
}
