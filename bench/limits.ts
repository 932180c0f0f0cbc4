import { setTimeout as sleep } from 'node:timers/promises';
import { App, type BatchesOptions } from 'sheaf';
import { currentBuild } from './builds.js';
import { type Payload, TASK } from './load.js';
import type { Rig } from './rig.js';
import { note, type Row, type Settings, sheafRow } from './row.js';
import { countUnfinished, Stage, succeed } from './stage.js';

// How much of a limit is used, and what limits, collapse keys and saved schedules cost.

const LIMIT = 100;
const RATE = { requests: `${LIMIT}/s` } as const;
const WINDOWS = 8;
const BATCH_SIZES = [1, 30, 60];
const TRIES = 200;
const WATCH_MS = 20_000;

/** For each kind of limit: how many tasks are under one, and their options. */
const LIMITED: Record<string, [tasks: number, (app: App, name: string) => BatchesOptions]> = {
  "a task's own limit": [1, () => ({ rateLimit: RATE })],
  'a limit that two tasks share': [2, (app, name) => ({ rateLimit: app.limit(name, RATE) })],
  "a key's limit": [1, () => ({ groupBy: () => 'key', keyLimit: RATE })],
};

/** Runs the rows of `--limits`. */
export async function measureLimits(rig: Rig, settings: Settings): Promise<Row[]> {
  const rows = [];
  for (const measure of [measureUse, measureRestingKeys, measureCollapsing, measureSavedSchedules]) {
    rows.push(...(await measure(rig, settings)));
  }
  return rows;
}

/** How much of a limit four workers use with a backlog, and the most that they start in any one second. */
async function measureUse(rig: Rig, { only }: Settings): Promise<Row[]> {
  const rows: Row[] = [];
  for (const [kind, [taskCount, optionsOf]] of Object.entries(LIMITED)) {
    const name = `a backlog under ${kind}`;
    if (!only.test(name)) continue;
    note(name);
    await rig.redis.flushdb();
    const startsMs = new Map(BATCH_SIZES.map((size) => [size, [] as number[]]));
    const apps = Array.from({ length: 4 }, () => new App({ broker: rig.url }));
    const [tasks = []] = apps.map((app) =>
      [...startsMs].flatMap(([flushEvery, times]) => {
        const options = { flushEvery, ...optionsOf(app, String(flushEvery)) };
        const handler = ({ length }: unknown[]): unknown => times.push(...Array(length).fill(performance.now()));
        return Array.from({ length: taskCount }, (_, n) => app.batches(`${flushEvery} ${n}`, options, handler));
      }),
    );
    await Promise.all(apps.map((app) => app.worker().start()));
    for (const task of tasks) await task.delayMany(Array(2 * LIMIT * WINDOWS), () => ({ args: [] }));
    while ([...startsMs.values()].some((times) => times.length <= LIMIT * WINDOWS)) await sleep(100);
    await Promise.all(apps.map((app) => app.close()));

    for (const [size, times] of startsMs) {
      const seconds = (Number(times[LIMIT * WINDOWS]) - Number(times[0])) / 1000;
      const busiest = Math.max(...times.map((from) => times.filter((at) => at >= from && at < from + 1000).length));
      rows.push(
        sheafRow(`${name}, batches of ${size}`, '% of the limit', (100 * WINDOWS) / seconds),
        sheafRow('its busiest second', '% of the limit', (100 * busiest) / LIMIT),
      );
    }
  }
  return rows;
}

/** Redis's time for a batch of one key, while other keys have requests waiting and no allowance for an hour. */
async function measureRestingKeys(rig: Rig, { payloadBytes, only }: Settings): Promise<Row[]> {
  const rows: Row[] = [];
  const options: BatchesOptions<[Payload]> = {
    flushEvery: 100,
    flushInterval: 0,
    groupBy: ({ args }) => String(args[0].n),
    keyLimit: { batches: '1/h' },
  };
  for (const keys of [0, 100_000]) {
    const name = `a batch, with ${keys.toLocaleString('en')} keys resting`;
    if (!only.test(name)) continue;
    note(name);
    await Stage.run(rig, currentBuild, { options, payloadBytes }, async (stage) => {
      await stage.send(keys);
      await stage.drain(succeed);
      await stage.send(keys);
      await stage.task.setKeyLimit('-1', { batches: '1000000/h' });
      await stage.startWorker({ concurrency: 1 });
      await rig.untilQuiet(200);
      await stage.send(100 * (TRIES + 2), undefined, () => -1);
      await stage.untilHeld(1);
      await rig.untilQuiet(100);
      const batchUs = await rig.medianBusyUs(TRIES, async () => {
        await stage.endBatch(await stage.untilHeld(1), succeed);
        await stage.untilHeld(1);
      });
      const { count } = (await stage.task.status()).restingKeys;
      if (count !== keys) throw new Error(`${count} keys were resting`);
      rows.push(sheafRow(name, 'Redis µs', batchUs));
    });
  }
  return rows;
}

/** What Redis holds while a thousand documents are updated again and again, and no worker runs. */
async function measureCollapsing(rig: Rig, { count, payloadBytes, only }: Settings): Promise<Row[]> {
  if (!only.test('updates to 1,000 collapse keys')) return [];
  note('collapsing');
  const rows: Row[] = [];
  await Stage.run(rig, currentBuild, { options: { ignoreResult: true }, payloadBytes }, async (stage) => {
    const emptyBytes = await rig.memoryBytes();
    let sent = 0;
    for (const total of [count / 2, 5 * count]) {
      const name = `${total.toLocaleString('en')} updates to 1,000 collapse keys`;
      const startedAtMs = performance.now();
      await stage.send(total - sent, (n) => ({ collapseKey: String(n % 1000) }));
      rows.push(
        sheafRow(name, 'requests/s', ((total - sent) / (performance.now() - startedAtMs)) * 1000),
        sheafRow('requests that are left', 'count', await countUnfinished(stage.task)),
        sheafRow('keys in Redis', 'count', await rig.redis.dbsize()),
        sheafRow('memory in Redis', 'MB', ((await rig.memoryBytes()) - emptyBytes) / 1e6),
      );
      sent = total;
    }
  });
  return rows;
}

/** What an idle worker costs while saved schedules are not due. */
async function measureSavedSchedules(rig: Rig, { only }: Settings): Promise<Row[]> {
  const rows: Row[] = [];
  for (const schedules of [10, 10_000]) {
    const name = `an idle worker with ${schedules.toLocaleString('en')} saved schedules`;
    if (!only.test(name)) continue;
    note(name);
    await rig.redis.flushdb();
    const app = new App({ broker: rig.url });
    const task = app.task(TASK, {}, () => {});
    for (let n = 0; n < schedules; n++) await app.saveSchedule(String(n), { task, every: 366 * 86_400 });
    await app.worker().start();
    // A worker looks at each schedule once after it is saved.
    await rig.untilQuiet(300);
    await rig.redis.config('RESETSTAT');
    const before = process.cpuUsage();
    await sleep(WATCH_MS);
    const { user, system } = process.cpuUsage(before);
    const { scripts, busyUs } = await rig.commandStats();
    await app.close();
    const seconds = WATCH_MS / 1000;
    rows.push(
      sheafRow(name, 'scripts/s', scripts / seconds),
      sheafRow("Redis's time in them", 'µs/s', busyUs / seconds),
      sheafRow("the worker's time", 'µs/s', (user + system) / seconds),
    );
  }
  return rows;
}
