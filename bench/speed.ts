import type { Build } from './builds.js';
import { drainCelery } from './celery.js';
import type { Load } from './load.js';
import type { Rig, Team } from './rig.js';
import { type Experiment, measureInRounds } from './rounds.js';
import { type ContenderName, note, type Row, type Sample, type Settings } from './row.js';
import { drain, drainBacklog, enqueueBulk, enqueueSingly, flowThrough, memoryFor, sendAndDrain } from './trials.js';

type Trial = (rig: Rig, team: Team, load: Load) => Promise<Sample>;

/** Every build of Sheaf has the same share. */
type Shares = { sheaf: number; bullmq?: number; loop?: number };

/** A row to measure. */
interface Plan {
  name: string;
  unit?: string;
  trial: Trial;
  load?: Partial<Load>;
  /** The share of `--count` that each contender is given, so that each trial takes a like time. */
  shares: Shares;
  /** BullMQ has no such thing, and is shown with its figure from this row. */
  bullmqFrom?: string;
  /** It is measured without `--all`. */
  isMain?: boolean;
}

const DRAIN = 'drain, no results';
const DRAIN_RESULTS = 'drain, results';
const BULLMQ_CONCURRENCIES = [25, 50, 100, 200, 400, 800];

const MAILINGS: Record<string, Partial<Load>> = {
  'own ids': { ownIds: true },
  'own ids in a campaign': { ownIds: true, campaign: true },
  '1,000 keys': { keys: 1000, flushInterval: 0 },
  'one countdown': { countdown: 1 },
};

function plans(distantUrl: string): Plan[] {
  const all = { sheaf: 1, bullmq: 0.05, loop: 0.5 };
  const headline = { sheaf: 5, bullmq: 0.2, loop: 1.5 };
  const [results, isMain] = [{ results: true }, true];
  const few = { sheaf: 0.05, bullmq: 0.05, loop: 0.05 };
  const plain = { sheaf: 0.2, bullmq: 0.08 };
  const bytes = { unit: 'bytes', shares: { sheaf: 0.025, bullmq: 0.025, loop: 0.025 } };
  const drainSingles = drainSentSingly();
  const memoryOf =
    (trial: Trial): Trial =>
    (rig, team, load) =>
      memoryFor(rig, load, () => trial(rig, team, load));
  return [
    { name: DRAIN, trial: drainBacklog, shares: headline, isMain },
    { name: `${DRAIN}, sent one at a time`, trial: drainSingles, shares: { sheaf: 1, loop: 0.5 }, bullmqFrom: DRAIN },
    { name: DRAIN_RESULTS, trial: drainBacklog, load: results, shares: { ...headline, loop: 0.75 }, isMain },
    {
      name: `${DRAIN_RESULTS}, sent one at a time`,
      trial: drainSingles,
      load: results,
      shares: { sheaf: 1 },
      bullmqFrom: DRAIN_RESULTS,
    },
    { name: 'bulk enqueue', trial: enqueueBulk, shares: { ...all, loop: 0.2 }, isMain },
    { name: 'enqueue, one awaited call at a time', trial: enqueueSingly, shares: few, isMain },
    {
      name: 'plain tasks, concurrency 8',
      trial: drainBacklog,
      load: { ...results, concurrency: 8 },
      shares: plain,
      isMain,
    },
    {
      name: 'plain tasks, concurrency 100',
      trial: drainBacklog,
      load: { ...results, concurrency: 100 },
      shares: plain,
    },
    {
      name: 'producer and worker together',
      trial: flowThrough,
      shares: { sheaf: 0.5, bullmq: 0.025, loop: 0.2 },
      isMain,
    },
    {
      name: 'drain, batches of 10',
      trial: drainBacklog,
      load: { batchSize: 10 },
      shares: { sheaf: 0.25, loop: 0.1 },
      bullmqFrom: DRAIN,
    },
    {
      name: 'drain, batches of 1,000',
      trial: drainBacklog,
      load: { batchSize: 1000 },
      shares: { sheaf: 1, loop: 0.25 },
      bullmqFrom: DRAIN,
    },
    {
      name: 'drain, 10 KB payloads',
      trial: drainBacklog,
      load: { payloadBytes: 10_000 },
      shares: { sheaf: 0.025, bullmq: 0.01, loop: 0.025 },
      isMain,
    },
    {
      name: 'drain, 1 ms of network delay',
      trial: drainBacklog,
      load: { url: distantUrl },
      shares: { sheaf: 0.5, bullmq: 0.025, loop: 0.1 },
    },
    {
      name: 'drain, 1,000 keys',
      trial: drainBacklog,
      load: { keys: 1000, flushInterval: 0 },
      shares: { sheaf: 0.5 },
      bullmqFrom: DRAIN,
    },
    ...Object.entries(MAILINGS).map(([kind, load]) => ({
      name: `sent and drained, ${kind}`,
      trial: sendAndDrain,
      load: { ...results, ...load },
      shares: { sheaf: 0.5 },
      isMain,
    })),
    { name: 'drain from Celery, no results', trial: drainCelery, shares: { sheaf: 0.15 }, bullmqFrom: DRAIN },
    {
      name: 'drain from Celery, results',
      trial: drainCelery,
      load: results,
      shares: { sheaf: 0.1 },
      bullmqFrom: DRAIN_RESULTS,
    },
    { name: 'memory of a waiting request', trial: memoryOf(enqueueBulk), ...bytes },
    {
      name: 'memory of a waiting request, sent alone',
      trial: memoryOf(enqueueSingly),
      unit: 'bytes',
      shares: { sheaf: 0.025 },
      bullmqFrom: 'memory of a waiting request',
    },
    {
      name: 'memory of a result',
      trial: memoryOf(drainBacklog),
      load: results,
      unit: 'bytes',
      // Sheaf's results are so small that a few thousand are lost in the noise of Redis's own buffers.
      shares: { ...bytes.shares, sheaf: 1 },
    },
    {
      name: 'memory of a result and its own id',
      trial: memoryOf(drainBacklog),
      load: { ...results, ownIds: true },
      unit: 'bytes',
      shares: { sheaf: 0.25 },
    },
  ];
}

/** Measures each rate and size for each build, and for BullMQ and the loop if `withRivals`. */
export async function measureSpeed(
  rig: Rig,
  builds: readonly Build[],
  withRivals: boolean,
  settings: Settings,
  mainOnly: boolean,
): Promise<{ rows: Row[]; bullmqConcurrency?: number }> {
  const { count, batchSize, payloadBytes, workers, rounds, only } = settings;
  const known = plans(await rig.distantUrl());
  const wanted = known.filter(({ name, isMain }) => (mainOnly ? isMain : only.test(name)));
  const chosen = known.filter((plan) =>
    wanted.some((other) => other === plan || (withRivals && other.bullmqFrom === plan.name)),
  );
  if (chosen.length === 0) return { rows: [] };

  const entrants: { name: ContenderName; kind: keyof Shares; team: Team }[] = [
    ...builds.map((build) => ({ name: build.name, kind: 'sheaf' as const, team: rig.team(build, workers) })),
    ...(withRivals ? (['bullmq', 'loop'] as const) : []).map((name) => ({
      name,
      kind: name,
      team: rig.team(name, workers),
    })),
  ];
  const run = async (team: Team, trial: Trial, share: number, changes?: Partial<Load>): Promise<Sample> => {
    const load = { url: rig.url, batchSize, payloadBytes, results: false, ...changes };
    // Whole batches, so that no trial ends by waiting for the flush timer.
    const batches = Math.ceil((count * share) / load.batchSize);
    await rig.redis.flushdb();
    const { value, redisUs } = await trial(rig, team, { ...load, count: batches * load.batchSize });
    return { value, redisUs };
  };

  note(withRivals ? "warming up, and finding BullMQ's best concurrency" : 'warming up');
  let best: { concurrency: number; value: number } | undefined;
  for (const { kind, team } of entrants) {
    const isBullmq = kind === 'bullmq';
    await run(team, drainBacklog, isBullmq ? 0.05 : 0.5, isBullmq ? { concurrency: 100 } : {});
    await run(team, enqueueSingly, 0.04);
    for (const concurrency of isBullmq ? BULLMQ_CONCURRENCIES : []) {
      const { value } = await run(team, drainBacklog, 0.04, { concurrency });
      if (value > (best?.value ?? 0)) best = { concurrency, value };
    }
  }

  const experiments = chosen.map(({ name, unit = 'requests/s', trial, load, shares }): Experiment => {
    const runners: Experiment['runners'] = {};
    for (const { name: contender, kind, team } of entrants) {
      const share = shares[kind];
      const changes = kind === 'bullmq' ? { concurrency: best?.concurrency, ...load } : load;
      if (share) runners[contender] = async () => [await run(team, trial, share, changes)];
    }
    return { rows: [{ name, unit }], runners };
  });
  // A row that lends its figure is measured even if `--only` does not name it.
  const rows = await measureInRounds(experiments, { rounds, only: /./ });
  for (const [place, row] of rows.entries()) {
    const borrowed = rows.find(({ name }) => name === chosen[place]?.bullmqFrom)?.figures.bullmq;
    if (borrowed) row.figures.bullmq = borrowed;
  }
  return { rows: rows.filter(({ name }) => only.test(name)), bullmqConcurrency: best?.concurrency };
}

/** Drains a backlog that eight clients sent one request at a time. That is slow, so it is sent once and then copied. */
function drainSentSingly(): Trial {
  const copies = new Map<Team, { db: number; keys: string[] }>();
  return async (rig, team, load) => {
    const { redis } = rig;
    const copy = copies.get(team);
    if (copy) {
      const restore = redis.multi().select(copy.db);
      for (const key of copy.keys) restore.copy(key, key, 'DB', 0);
      await restore.select(0).exec();
    } else {
      await team.producer.sendSingly(load, 8);
      const made = { db: copies.size + 1, keys: await redis.keys('*') };
      for (const key of made.keys) await redis.copy(key, key, 'DB', made.db);
      copies.set(team, made);
    }
    return drain(rig, team, load);
  };
}
