import { setTimeout as sleep } from 'node:timers/promises';
import type { Commands } from './agent.js';
import type { Load } from './load.js';
import type { Rig, Team } from './rig.js';
import type { Sample } from './row.js';

/** What the workers of one drain did. */
export interface Drained extends Sample {
  tallies: Awaited<ReturnType<Commands['close']>>[];
}

/** How long a trial waits for progress before it fails. */
export const STALL_MS = 30_000;

/** Requests a second, sent in bulk. */
export async function enqueueBulk(rig: Rig, team: Team, load: Load): Promise<Sample> {
  const [{ tookMs }, cpuUs] = await rig.cpuDuring(() => team.producer.sendBulk(load));
  return rate(load, tookMs, cpuUs);
}

/** Requests a second, each awaited before the next. */
export async function enqueueSingly(rig: Rig, team: Team, load: Load): Promise<Sample> {
  const [{ tookMs }, cpuUs] = await rig.cpuDuring(() => team.producer.sendSingly(load, 1));
  return rate(load, tookMs, cpuUs);
}

/** How a drain differs from the usual. */
interface DrainOptions {
  /** Runs once the workers have started, and gives when the clock starts. */
  feed?: () => Promise<number>;
  /** Runs once the workers are done, and gives when the clock stops. */
  finish?: () => Promise<number>;
  /** Notes when each request is handled. */
  isTimed?: boolean;
}

/** Requests a second, from the workers' start until Redis has every outcome. Throws unless each was handled once. */
export async function drain(rig: Rig, { workers }: Team, load: Load, options: DrainOptions = {}): Promise<Drained> {
  await Promise.all(workers.map((worker) => worker.open(load, options.isTimed)));
  const [[startedAtMs, finishedAtMs], cpuUs] = await rig.cpuDuring(async () => {
    const goneAtMs = Math.min(...(await Promise.all(workers.map((worker) => worker.go()))));
    const startedAtMs = (await options.feed?.()) ?? goneAtMs;
    await untilStored(workers, load.count);
    return [startedAtMs, (await options.finish?.()) ?? 0] as const;
  });
  const tallies = await Promise.all(workers.map((worker) => worker.close()));
  for (let n = 0; n < load.count; n++) {
    const times = tallies.reduce((sum, { handled }) => sum + (handled[n] ?? 0), 0);
    if (times !== 1) throw new Error(`request ${n} was handled ${times} times`);
  }
  const endedAtMs = Math.max(finishedAtMs, ...tallies.map((tally) => tally.lastStoredAtMs));
  return { ...rate(load, endedAtMs - startedAtMs, cpuUs), tallies };
}

/** Sends a backlog in bulk, and drains it. */
export async function drainBacklog(rig: Rig, team: Team, load: Load): Promise<Drained> {
  await team.producer.sendBulk({ ...load, url: rig.url });
  return drain(rig, team, load);
}

/** Sends a backlog in bulk and then drains it, and times both. The wait for a countdown is left out. */
export async function sendAndDrain(rig: Rig, team: Team, load: Load): Promise<Sample> {
  const sent = await enqueueBulk(rig, team, load);
  await sleep(1000 * (load.countdown ?? 0));
  const drained = await drain(rig, team, load);
  return { value: 1 / (1 / sent.value + 1 / drained.value), redisUs: Number(sent.redisUs) + Number(drained.redisUs) };
}

/** Drains while a producer sends. */
export function flowThrough(rig: Rig, team: Team, load: Load): Promise<Drained> {
  return drain(rig, team, load, { feed: async () => (await team.producer.sendBulk(load)).startedAtMs });
}

/** The bytes that Redis gains for each request during `work`. */
export async function memoryFor(rig: Rig, load: Load, work: () => Promise<unknown>): Promise<Sample> {
  // Redis keeps each new script, and statistics on each new command. A first run leaves those out of the figure.
  await work();
  await rig.redis.flushdb();
  const before = await rig.memoryBytes();
  await work();
  return { value: ((await rig.memoryBytes()) - before) / load.count };
}

/** Waits until the workers have stored `count` outcomes in all. */
export async function untilStored(workers: Team['workers'], count: number): Promise<void> {
  let last = { stored: 0, atMs: Date.now() };
  while (last.stored < count) {
    await sleep(25);
    const stored = (await Promise.all(workers.map((worker) => worker.progress()))).reduce((a, b) => a + b);
    if (stored > last.stored) last = { stored, atMs: Date.now() };
    if (Date.now() - last.atMs > STALL_MS) throw new Error(`the workers stopped at ${stored} of ${count} requests`);
  }
}

function rate({ count }: Load, tookMs: number, cpuUs: number): Sample {
  return { value: (count / tookMs) * 1000, redisUs: cpuUs / count };
}
