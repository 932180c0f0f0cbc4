import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';
import { type AddressInfo, connect, createServer } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Redis } from 'ioredis';
import { startRedis } from '../scripts/redis-server.js';
import type { Commands } from './agent.js';
import { type Build, currentBuild } from './builds.js';
import { percentile } from './row.js';

/** A process to give commands to, one at a time. */
export type Agent = Commands;

/** The processes of one contender. */
export interface Team {
  producer: Agent;
  workers: Agent[];
}

/** A build of Sheaf, or one of its rivals. */
type Entrant = Build | 'bullmq' | 'loop' | 'amqplib';

const BUSY_LIMIT_MS = 300_000;

/** A private Redis, and the processes that use it. */
export class Rig {
  readonly redis: Redis;
  readonly #children: ChildProcess[] = [];

  private constructor(private readonly server: Awaited<ReturnType<typeof startRedis>>) {
    this.redis = new Redis(server.url);
  }

  static async start(): Promise<Rig> {
    return new Rig(await startRedis());
  }

  get url(): string {
    return this.server.url;
  }

  /** Each process starts when it is given its first command. */
  team(contender: Entrant, workers: number): Team {
    return { producer: this.#agent(contender), workers: Array.from({ length: workers }, () => this.#agent(contender)) };
  }

  /** A field of INFO. */
  async info(field: string): Promise<string> {
    return new RegExp(`^${field}:(.*)`, 'm').exec(await this.redis.info('everything'))?.[1]?.trim() ?? '';
  }

  async memoryBytes(): Promise<number> {
    // Buffers of connections are not the queue's.
    return Number(await this.info('used_memory')) - Number(await this.info('mem_clients_normal'));
  }

  /** Runs `work`, and gives the processor time that Redis spent meanwhile. */
  async cpuDuring<T>(work: () => Promise<T>): Promise<[result: T, cpuUs: number]> {
    const cpuUs = async (): Promise<number> =>
      (Number(await this.info('used_cpu_user')) + Number(await this.info('used_cpu_sys'))) * 1e6;
    const before = await cpuUs();
    const result = await work();
    return [result, (await cpuUs()) - before];
  }

  /** The scripts that Redis has run since `CONFIG RESETSTAT`, and its time in commands other than the rig's own. */
  async commandStats(): Promise<{ scripts: number; busyUs: number }> {
    const stats = await this.redis.info('commandstats');
    let [scripts, scriptUs, commandUs] = [0, 0, 0];
    for (const [, name = '', calls, us] of stats.matchAll(/^cmdstat_(.+):calls=(\d+),usec=(\d+)/gm)) {
      if (/^(eval|fcall)/.test(name)) {
        scripts += Number(calls);
        scriptUs += Number(us);
      } else if (!/^(info|config)/.test(name)) {
        commandUs += Number(us);
      }
    }
    // A command that a script calls is counted by itself and also in the script, so the sum would count it twice.
    return { scripts, busyUs: Math.max(scriptUs, commandUs) };
  }

  /** The median of Redis's time in commands, over some tries of `work`. */
  async medianBusyUs(tries: number, work: () => Promise<unknown>): Promise<number> {
    const timesUs = [];
    while (timesUs.length < tries) {
      await this.redis.config('RESETSTAT');
      await work();
      timesUs.push((await this.commandStats()).busyUs);
    }
    return percentile(timesUs, 0.5);
  }

  /** Waits until Redis has run no script for this long. */
  async untilQuiet(quietMs: number): Promise<void> {
    const givesUpAtMs = Date.now() + BUSY_LIMIT_MS;
    while (Date.now() < givesUpAtMs) {
      const { scripts } = await this.commandStats();
      await sleep(quietMs);
      if ((await this.commandStats()).scripts === scripts) return;
    }
    throw new Error(`Redis was never quiet for ${quietMs} ms in ${BUSY_LIMIT_MS / 1000} seconds`);
  }

  /** Runs `work`, and gives the longest that a command held Redis meanwhile, or 0 if none took half a millisecond. */
  async longestScriptDuring<T>(work: () => Promise<T>): Promise<[result: T, longestMs: number]> {
    await this.redis.config('SET', 'slowlog-log-slower-than', 500, 'slowlog-max-len', 1_000_000);
    await this.redis.slowlog('RESET');
    const result = await work();
    const log = (await this.redis.slowlog('GET', -1)) as [id: number, at: number, us: number][];
    return [result, log.reduce((longest, [, , us]) => Math.max(longest, us), 0) / 1000];
  }

  /** The URL of a way to Redis on which every round trip takes a millisecond more. */
  async distantUrl(): Promise<string> {
    const proxy = createServer({ noDelay: true }, (client) => {
      const server = connect({ host: '127.0.0.1', port: this.server.port, noDelay: true });
      client.on('data', (chunk) => setTimeout(() => server.write(chunk), 1));
      server.pipe(client);
      client.on('close', () => server.destroy()).on('error', () => server.destroy());
      server.on('error', () => client.destroy());
    });
    await once(proxy.listen(0, '127.0.0.1').unref(), 'listening');
    return `redis://127.0.0.1:${(proxy.address() as AddressInfo).port}`;
  }

  async stop(): Promise<void> {
    for (const child of this.#children) child.removeAllListeners('exit').kill();
    this.redis.disconnect();
    await this.server.stop();
  }

  #fork(contender: Entrant): ChildProcess {
    const [{ root }, kind, label] =
      typeof contender === 'string' ? [currentBuild, contender, contender] : [contender, 'sheaf', contender.label];
    const child = fork(join(root, 'build/bench/agent.js'), [kind], { serialization: 'advanced' });
    this.#children.push(child);
    return child.on('exit', () => {
      throw new Error(`a process of ${label} ended during the benchmark`);
    });
  }

  #agent(contender: Entrant): Agent {
    let child: ChildProcess | undefined;
    const command =
      (name: string) =>
      async (...args: unknown[]) => {
        child ??= this.#fork(contender);
        child.send([name, args]);
        return (await once(child, 'message'))[0].value;
      };
    return new Proxy({} as Agent, { get: (_, name: string) => command(name) });
  }
}
