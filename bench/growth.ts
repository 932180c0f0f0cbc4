import { setTimeout as sleep } from 'node:timers/promises';
import type { BatchesOptions } from 'sheaf';
import { currentBuild } from './builds.js';
import type { Payload } from './load.js';
import type { Rig } from './rig.js';
import { note, percentile, type Row, type Settings, sheafRow } from './row.js';
import { fail, Stage, succeed } from './stage.js';
import { drainBacklog } from './trials.js';

// One task with a huge number of requests.

const MILLION = 1_000_000;

const SCENARIOS: Record<string, [BatchesOptions<[Payload]>, (stage: Stage) => Promise<unknown>]> = {
  'batches of 10,000': [{ flushEvery: 10_000 }, (stage) => stage.send(200_000).then(() => stage.drain(succeed))],
  'batches of 10,000 that all fail': [
    { flushEvery: 10_000 },
    (stage) => stage.send(100_000).then(() => stage.drain(fail)),
  ],
  'batches of 10,000 under keys': [
    { flushEvery: 10_000, groupBy: ({ args }) => String(args[0].n % 10) },
    (stage) => stage.send(200_000).then(() => stage.drain(succeed)),
  ],
  'a million due at once, in batches of 10,000': [
    { flushEvery: 10_000 },
    async (stage) => {
      const eta = new Date(Date.now() + 20_000);
      await stage.send(MILLION, () => ({ eta }));
      await sleep(Number(eta) - Date.now());
      await stage.drain(succeed);
    },
  ],
  'a purge of a million': [{}, (stage) => stage.send(MILLION).then(() => stage.task.purge())],
  'a replay of a million': [
    { flushEvery: 1_000, ignoreResult: true },
    async (stage) => {
      await stage.send(MILLION);
      await stage.drain(fail);
      await stage.task.deadLetters.retry('all');
    },
  ],
};

/** Drains a backlog of `--count` and one of ten times that, each in a worker process that does nothing else. */
export async function measureBacklogs(
  rig: Rig,
  { count, batchSize, payloadBytes, rounds, only }: Settings,
): Promise<Row[]> {
  if (!only.test('backlog')) return [];
  const sizes = [count, count * 10].map((size) => ({
    size,
    team: rig.team(currentBuild, 1),
    rates: [] as number[],
    laps: [] as number[],
    peaks: [] as number[],
  }));
  for (let round = 1; round <= rounds; round++) {
    note(`backlogs, round ${round} of ${rounds}`);
    for (const { size, team, rates, laps, peaks } of sizes) {
      const load = { url: rig.url, count: size, lap: count, batchSize, payloadBytes, results: false };
      // A process that has sat idle starts slowly, which would weigh on the small backlog alone.
      for (const warmUp of [count * 3, count]) {
        await rig.redis.flushdb();
        await drainBacklog(rig, team, { ...load, count: warmUp });
      }
      await rig.redis.flushdb();
      const { value, tallies } = await drainBacklog(rig, team, load);
      rates.push(value);
      laps.push((count / (tallies[0]?.lapMs ?? Number.NaN)) * 1000);
      peaks.push((tallies[0]?.peakRssBytes ?? Number.NaN) / 1e6);
    }
  }
  return sizes.flatMap(({ size, rates, laps, peaks }) => [
    sheafRow(`drain, backlog of ${size.toLocaleString('en')}`, 'requests/s', ...rates),
    sheafRow(`its first ${count.toLocaleString('en')} requests`, 'requests/s', ...laps),
    sheafRow(`worker's peak memory, backlog of ${size.toLocaleString('en')}`, 'MB', ...peaks),
  ]);
}

/** The longest that any script holds Redis in each scenario, from Redis's own slow log. */
export async function measureLongestScripts(rig: Rig, { payloadBytes, only }: Settings): Promise<Row[]> {
  const rows = [];
  for (const [scenario, [options, play]] of Object.entries(SCENARIOS)) {
    const name = `longest script, ${scenario}`;
    if (!only.test(name)) continue;
    note(name);
    const [, longestMs] = await Stage.run(rig, currentBuild, { options, payloadBytes }, (stage) =>
      rig.longestScriptDuring(() => play(stage)),
    );
    rows.push(sheafRow(name, 'ms', longestMs));
  }
  return rows;
}

/** How long the reads behind `sheaf status` and the dashboard take, on a small task and on a huge one. */
export async function measureStatus(rig: Rig, { payloadBytes, only }: Settings): Promise<Row[]> {
  if (!only.test('status')) return [];
  const rows: Row[] = [];
  for (const [waiting, dead] of [
    [100, 100],
    [MILLION, 100_000],
  ] as const) {
    await Stage.run(rig, currentBuild, { options: { flushEvery: 100 }, payloadBytes }, async (stage) => {
      const { task } = stage;
      await stage.send(dead);
      await stage.drain(fail);
      await stage.send(waiting);
      const timesMs = [];
      for (let count = 0; count < 200; count++) {
        const startedAtMs = performance.now();
        await Promise.all([
          task.status(),
          task.history(),
          task.deadLetters.groups(),
          task.deadLetters.list({ limit: 20 }),
        ]);
        timesMs.push(performance.now() - startedAtMs);
      }
      rows.push(
        sheafRow(
          `status, ${waiting.toLocaleString('en')} waiting and ${dead.toLocaleString('en')} dead`,
          'ms',
          percentile(timesMs, 0.5),
        ),
      );
    });
  }
  return rows;
}
