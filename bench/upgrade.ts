import { setTimeout as sleep } from 'node:timers/promises';
import type { BatchesOptions } from 'sheaf';
import { type Build, currentBuild } from './builds.js';
import { type Load, nowMs, type Payload, TASK } from './load.js';
import type { Rig } from './rig.js';
import { note, type Row, type Settings, sheafRow } from './row.js';
import { countUnfinished, fail, Stage } from './stage.js';
import { drain } from './trials.js';

/** One way in which the old build leaves its requests. */
interface Variant {
  name: string;
  /** Spreads the requests over this many keys. */
  keys?: number;
  /** Adds dead letters, as a share of the waiting requests. */
  deadShare?: number;
  write(stage: Stage, load: Load): Promise<unknown>;
}

const KEYS = 1_000;
/** Slower than requests are written and migrated, so that most delayed ones are not yet due when the store is opened. */
const DELAYED_PER_SECOND = 20_000;
const MIGRATION_TIMEOUT_SECONDS = 600;

function variants(rig: Rig, old: Build): Variant[] {
  return [
    { name: 'sent in bulk', write: (stage, { count }) => stage.send(count) },
    { name: 'sent singly', write: (_, load) => rig.team(old, 0).producer.sendSingly(load, 8) },
    { name: 'with own ids', write: (stage, { count }) => stage.send(count, (n) => ({ id: `order-${n}` })) },
    {
      name: 'delayed',
      write: (stage, { count }) => stage.send(count, () => ({ countdown: count / DELAYED_PER_SECOND })),
    },
    {
      name: `under ${KEYS.toLocaleString('en')} keys`,
      keys: KEYS,
      async write(stage, { count }) {
        await stage.startWorker();
        await stage.send(count);
        await rig.untilQuiet(500);
      },
    },
    { name: 'with a tenth as many dead letters', deadShare: 0.1, write: (stage, { count }) => stage.send(count) },
  ];
}

/**
 * The old build writes five times `--count` requests. The current build then opens the store and drains it. Throws
 * unless the counts are the same after opening, and each request runs exactly once.
 */
export async function measureUpgrade(rig: Rig, old: Build, settings: Settings): Promise<Row[]> {
  const { batchSize, payloadBytes, workers, only } = settings;
  const count = settings.count * 5;
  const team = rig.team(currentBuild, workers);
  const rows: Row[] = [];
  for (const { name, keys, deadShare = 0, write } of variants(rig, old)) {
    const title = `${count.toLocaleString('en')} ${name}`;
    if (!only.test(title)) continue;
    const dead = Math.ceil(count * deadShare);
    const load = { url: rig.url, count, batchSize, payloadBytes, results: true, keys };

    note(`${title}: ${old.label} writes them`);
    // Under keys, no buffer may come due while the old worker partitions them.
    const options: BatchesOptions<[Payload]> = keys
      ? { flushEvery: Infinity, flushInterval: 3600, groupBy: ({ args }) => String(args[0].n % keys) }
      : { flushEvery: batchSize, flushInterval: 0.1 };
    await Stage.run(rig, old, { options, payloadBytes }, async (stage) => {
      if (dead > 0) await stage.send(dead, undefined, (n) => count + n).then(() => stage.drain(fail));
      await write(stage, load);
    });

    note(`${title}: the current build opens and drains them`);
    const app = new currentBuild.App({ broker: rig.url, sendTimeout: MIGRATION_TIMEOUT_SECONDS });
    try {
      const task = app.taskNamed(TASK);
      const [[found, openMs], longestToOpenMs] = await rig.longestScriptDuring(async () => {
        const startedAtMs = nowMs();
        return [await task.stats(), nowMs() - startedAtMs] as const;
      });
      expectCount(`${title}: requests after opening`, found.waiting + found.delayed, count);
      expectCount(`${title}: dead letters after opening`, found.dead, dead);

      while ((await task.stats()).delayed > 0) await sleep(250);
      const [drained, longestToDrainMs] = await rig.longestScriptDuring(async () => {
        if (dead > 0) await task.deadLetters.retry('all');
        return drain(rig, team, { ...load, count: count + dead });
      });
      // The drain stops at the last request that it expects, so a copy of one would still be here.
      expectCount(`${title}: requests after the drain`, await countUnfinished(task), 0);
      rows.push(
        sheafRow(`${title}: time to open`, 'ms', openMs),
        sheafRow('longest script while opening', 'ms', longestToOpenMs),
        sheafRow('drain, each run exactly once', 'requests/s', drained.value),
        sheafRow('longest script while draining', 'ms', longestToDrainMs),
      );
    } finally {
      await app.close();
    }
  }
  return rows;
}

function expectCount(what: string, found: number, expected: number): void {
  if (found !== expected) throw new Error(`${what}: there are ${found}, and there should be ${expected}`);
}
