import { setTimeout as sleep } from 'node:timers/promises';
import { App } from 'sheaf';
import type { Rig } from './rig.js';
import { note, type Row, type Settings, sheafRow } from './row.js';

// Many tasks or many workers in this process: what they cost at rest, and how well they share work.

const WATCH_MS = 30_000;

/** What a worker costs while its 200 tasks have nothing to do. */
export async function measureIdleTasks(rig: Rig, { only }: Settings): Promise<Row[]> {
  if (!only.test('200 idle tasks')) return [];
  note('watching 200 idle tasks');
  await rig.redis.flushdb();
  const clientsBefore = Number(await rig.info('connected_clients'));
  const app = new App({ broker: rig.url });
  for (let n = 0; n < 200; n++) app.batches(`task ${n}`, {}, () => {});
  await app.worker().start();
  await sleep(10_000);
  const before = process.cpuUsage();
  const [, redisUs] = await rig.cpuDuring(() => sleep(WATCH_MS));
  const { user, system } = process.cpuUsage(before);
  const connections = Number(await rig.info('connected_clients')) - clientsBefore;
  await app.close();
  const percent = (us: number): number => us / WATCH_MS / 10;
  return [
    sheafRow('200 idle tasks, connections', 'count', connections),
    sheafRow('200 idle tasks, the worker', '% of a core', percent(user + system)),
    sheafRow('200 idle tasks, Redis', '% of a core', percent(redisUs)),
  ];
}

/** How many scripts a batch costs when twenty workers could take it, beyond enqueues and what idling costs. */
export async function measureIdleWorkers(rig: Rig, { only }: Settings): Promise<Row[]> {
  const name = 'scripts for each batch, twenty idle workers';
  if (!only.test(name)) return [];
  note('counting scripts on twenty workers');
  await rig.redis.flushdb();
  const [batches, batchSize] = [500, 5];
  const apps = Array.from({ length: 20 }, () => new App({ broker: rig.url }));
  const [task] = apps.map((app) => app.batches('bench', { flushEvery: batchSize }, () => {}));
  await Promise.all(apps.map((app) => app.worker().start()));

  const scriptsDuring = async (work: () => Promise<unknown>): Promise<number> => {
    await rig.redis.config('RESETSTAT');
    await Promise.all([work(), sleep(10_000)]);
    return (await rig.commandStats()).scripts;
  };
  const whileIdle = await scriptsDuring(async () => {});
  const whileBusy = await scriptsDuring(async () => {
    for (let n = 0; n < batches * batchSize; n++) await Promise.all([task?.delay(n), sleep(2)]);
  });
  await Promise.all(apps.map((app) => app.close()));
  return [sheafRow(name, 'count', (whileBusy - whileIdle - batches * batchSize) / batches)];
}
