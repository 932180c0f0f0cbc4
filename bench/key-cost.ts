import type { Build } from './builds.js';
import { TASK } from './load.js';
import type { Rig, Team } from './rig.js';
import type { Experiment } from './rounds.js';
import type { Sample, Settings } from './row.js';
import { untilStored } from './trials.js';

const BATCHES = 900;
const KEY_COUNTS = [1_000, 100_000] as const;

/** What a batch costs Redis, and what the worker holds, with few keys waiting and with many. */
export function keyCostExperiments(rig: Rig, builds: readonly Build[], { payloadBytes }: Settings): Experiment[] {
  async function measure(build: Build, { producer, workers }: Team, keys: number): Promise<Sample[]> {
    const [worker] = workers;
    if (!worker) throw new Error('the cost of keys needs a worker');
    await rig.redis.flushdb();
    const app = new build.App({ broker: rig.url });
    const task = app.taskNamed(TASK);
    // Each key gets one request, and waits. Then a second request fills some of them.
    const load = { url: rig.url, count: keys, batchSize: 2, payloadBytes, results: false, keys, flushInterval: 3600 };
    await producer.sendBulk(load);
    await worker.open(load);
    await worker.go();
    while ((await task.status()).keys < keys) await worker.progress();
    await task.pause();
    await producer.sendBulk({ ...load, count: BATCHES });
    // By now the worker is at rest, with no take in its hands.
    const { heapBytes } = await worker.usage(true);
    const [, cpuUs] = await rig.cpuDuring(() => task.resume().then(() => untilStored(workers, 2 * BATCHES)));
    await worker.close();
    await app.close();
    return [{ value: cpuUs / BATCHES }, { value: heapBytes / 1e6 }];
  }

  // These processes do nothing else, so that their heaps hold nothing from other rows.
  const teams = new Map<Build, Team>();
  async function warmTeam(build: Build): Promise<Team> {
    let team = teams.get(build);
    if (!team) {
      team = rig.team(build, 1);
      teams.set(build, team);
      await measure(build, team, KEY_COUNTS[0]);
    }
    return team;
  }

  return KEY_COUNTS.map((keys) => ({
    rows: [
      { name: `take and settle, ${keys.toLocaleString('en')} keys waiting`, unit: 'Redis µs/batch' },
      { name: `worker heap, ${keys.toLocaleString('en')} keys waiting`, unit: 'MB' },
    ],
    runners: Object.fromEntries(
      builds.map((build) => [build.name, async () => measure(build, await warmTeam(build), keys)]),
    ),
  }));
}
