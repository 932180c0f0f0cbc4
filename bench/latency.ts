import type { Build } from './builds.js';
import type { Load } from './load.js';
import type { Rig, Team } from './rig.js';
import type { Experiment } from './rounds.js';
import { percentile, type Sample, type Settings } from './row.js';
import { drain } from './trials.js';

/** A kind of flush to time. */
interface Plan {
  name: string;
  flushes: number;
  /** The requests in each flush. */
  groupSize: number;
  pauseMs: number;
  /** The wait that is asked for, which is not counted. */
  dueAfterMs: number;
  load: Partial<Load>;
}

const INTERVAL_MS = 10;
// The first flushes are left out, since they load scripts and compile code.
const WARM_UP = 20;

/** Times single flushes on an idle worker, from just before the call in the producer's process. */
export function latencyExperiments(rig: Rig, builds: readonly Build[], settings: Settings): Experiment[] {
  const { batchSize, payloadBytes, workers } = settings;
  const plans: Plan[] = [
    {
      name: 'from the request that fills a buffer to its handler',
      flushes: 400,
      groupSize: batchSize,
      pauseMs: 2,
      dueAfterMs: 0,
      load: { flushInterval: 30 },
    },
    {
      name: 'lateness of an interval flush',
      flushes: 200,
      groupSize: 1,
      pauseMs: INTERVAL_MS,
      dueAfterMs: INTERVAL_MS,
      load: { batchSize: 1000, flushInterval: INTERVAL_MS / 1000 },
    },
  ];

  async function measure(team: Team, plan: Plan): Promise<Sample[]> {
    const { flushes, groupSize, pauseMs, dueAfterMs } = plan;
    await rig.redis.flushdb();
    const count = (flushes + WARM_UP) * groupSize;
    const load = { url: rig.url, count, batchSize, payloadBytes, results: true, ...plan.load };
    let sentAtMs: number[] = [];
    const feed = async (): Promise<number> => {
      sentAtMs = await team.producer.sendSpaced(load, groupSize, pauseMs);
      return 0;
    };
    const { tallies } = await drain(rig, team, load, { feed, isTimed: true });
    const handledAtMs = (n: number): number => Math.max(...tallies.map((tally) => tally.handledAtMs[n] ?? 0));
    const waitsMs = sentAtMs.map((atMs, flush) => handledAtMs(flush * groupSize) - atMs - dueAfterMs).slice(WARM_UP);
    return [{ value: percentile(waitsMs, 0.5) }, { value: percentile(waitsMs, 0.99) }];
  }

  const teams = builds.map((build) => [build.name, rig.team(build, workers)] as const);
  return plans.map((plan) => ({
    rows: [
      { name: `${plan.name}, median`, unit: 'ms' },
      { name: `${plan.name}, p99`, unit: 'ms' },
    ],
    runners: Object.fromEntries(teams.map(([name, team]) => [name, () => measure(team, plan)])),
  }));
}
