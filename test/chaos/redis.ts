import { spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Redis } from 'ioredis';
import { findRedisServer, startRedis } from '../../scripts/redis-server.js';
import { auditAll } from '../support/audit.js';
import { nowMs, type Span } from './journal.js';

/** As docs/guarantees.md says, for a Redis that keeps every write that it has acknowledged. */
const DURABLE = {
  appendonly: 'yes',
  appendfsync: 'always',
  // Redis's own repair of a torn write can leave half a script in the file, which the start after next then applies.
  'aof-load-truncated': 'no',
  // A rewrite forks a process, which would outlive a killed Redis. So `crash()` asks for rewrites, and waits for them.
  'auto-aof-rewrite-percentage': '0',
};

const AUDIT_EVERY_MS = 1_000;
// Redis takes about a second to load this much of an append-only file.
const REWRITE_BYTES = 30_000_000;

/** The private Redis of a run. It is durable, or else keeps only what `save()` wrote. */
export class ChaosRedis {
  /** For each restart from a snapshot, the time whose writes may be lost: from before the SAVE until after the kill. */
  readonly rollbacks: Span[] = [];
  readonly discrepancies = new Set<string>();
  audits = 0;
  readonly #client: Redis;
  #savedAtMs = 0;

  private constructor(
    readonly server: Awaited<ReturnType<typeof startRedis>>,
    readonly hasSnapshotsOnly: boolean,
  ) {
    this.#client = new Redis(server.url, { retryStrategy: () => 50, maxRetriesPerRequest: null }).on('error', () => {});
  }

  static async start(hasSnapshotsOnly: boolean): Promise<ChaosRedis> {
    const settings = Object.entries(hasSnapshotsOnly ? {} : DURABLE);
    return new ChaosRedis(
      await startRedis(settings.flatMap(([name, value]) => [`--${name}`, value])),
      hasSnapshotsOnly,
    );
  }

  async save(): Promise<void> {
    this.#savedAtMs = nowMs();
    await this.#client.save();
  }

  /** Kills it, and starts it again from its files. */
  async crash(awayMs: number): Promise<void> {
    if (!this.hasSnapshotsOnly) await this.#shortenLog();
    await this.server.kill();
    await sleep(awayMs);
    if (this.hasSnapshotsOnly) {
      // By now, the replies that were on their way at the kill have arrived.
      this.rollbacks.push({ fromMs: this.#savedAtMs, toMs: nowMs() });
    } else {
      const manifest = join(this.server.dir, 'appendonlydir', 'appendonly.aof.manifest');
      // The server's program is also the repair tool, when it is run under that name.
      spawnSync(String(findRedisServer()?.program), ['--fix', manifest], { argv0: 'redis-check-aof', input: 'y\n' });
    }
    await this.server.start();
  }

  /** Checks every task's counters and indexes against its keys. */
  async audit(): Promise<void> {
    const found = await auditAll(this.#client).catch((error) => [`the audit threw ${error}`]);
    for (const discrepancy of found) this.discrepancies.add(discrepancy);
    this.audits++;
  }

  /** Whether any task's outbox has a callback that is not known to be delivered. */
  async hasCallbacks(): Promise<boolean> {
    return (await this.#client.keys('*:callbacks')).length > 0;
  }

  /** Audits at intervals. An audit holds Redis, so those of a large store are further apart. */
  async keepAuditing(signal: AbortSignal): Promise<void> {
    for (let waitMs = AUDIT_EVERY_MS; await sleep(waitMs, true, { signal }).catch(() => false); ) {
      const startedAtMs = nowMs();
      await this.audit();
      waitMs = AUDIT_EVERY_MS + 5 * (nowMs() - startedAtMs);
    }
  }

  async stop(): Promise<void> {
    this.#client.disconnect();
    await this.server.stop();
  }

  async #shortenLog(): Promise<void> {
    const read = async (field: string): Promise<number> =>
      Number(new RegExp(`^${field}:(\\d+)`, 'm').exec(await this.#client.info('persistence'))?.[1]);
    if ((await read('aof_current_size')) - (await read('aof_base_size')) < REWRITE_BYTES) return;
    await this.#client.bgrewriteaof();
    while (await read('aof_rewrite_in_progress')) await sleep(50);
  }
}
