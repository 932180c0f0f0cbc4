import { setTimeout as sleep } from 'node:timers/promises';
import type { Build } from './builds.js';
import { OPERATIONS, type Operation, type Scene, SITUATIONS, type Situation } from './cost-plan.js';
import type { Rig } from './rig.js';
import { note, percentile, type Settings } from './row.js';
import { fail, Stage } from './stage.js';

/** Redis's time for an operation, with the small crowd and with the large one. */
export interface Cost {
  smallUs: number;
  largeUs: number;
  ratio: number;
  /** The time grew far more than is expected. */
  exceeds: boolean;
}

/** One line of the cost table. */
export interface CostRow {
  situation: string;
  operation: string;
  expected: Operation['expected'];
  sizes: [small: number, large: number];
  costs: Partial<Record<Build['name'], Cost>>;
}

const GROWTH = 10;
/** A cost exceeds what is expected when it grows this many times as much, and by more than the noise. */
export const COST_TOLERANCE = 3;
const NOISE_US = 200;
const FLAT_TRIES = 5;
/** The small crowd as a share of `--count`. */
const SHARES = { flat: 0.04, linear: 0.02 };
/** Short, so that a heartbeat comes soon. */
const LEASE_SECONDS = 2;

/** Measures each operation in each situation. For `--only`, a row is named "cost: <operation>, <situation>". */
export async function measureCosts(rig: Rig, builds: readonly Build[], settings: Settings): Promise<CostRow[]> {
  const rows: CostRow[] = [];
  for (const situation of SITUATIONS) {
    const chosen = OPERATIONS.filter(
      ({ name, needs }) =>
        (!needs || situation.traits.includes(needs)) && settings.only.test(`cost: ${name}, ${situation.name}`),
    );
    if (chosen.length === 0) continue;
    note(`costs, ${situation.name}`);
    const groups = [
      chosen.filter(({ expected }) => expected === 'flat'),
      ...chosen.filter(({ expected }) => expected === 'linear').map((operation) => [operation]),
    ];
    for (const group of groups) rows.push(...(await measureGroup(rig, builds, settings, situation, group)));
  }
  return rows;
}

/** Measures operations that can share a scene. */
async function measureGroup(
  rig: Rig,
  builds: readonly Build[],
  { count, payloadBytes, rounds }: Settings,
  situation: Situation,
  operations: readonly Operation[],
): Promise<CostRow[]> {
  if (!operations[0]) return [];
  const { expected, startsEmpty = false } = operations[0];
  const isFlat = expected === 'flat';
  // Whole thousands, so that the crowd divides into whole batches.
  const small = 1000 * Math.ceil((count * SHARES[expected] * (isFlat ? (situation.scale ?? 1) : 1)) / 1000);
  const [scenes, triesInScene] = isFlat ? [1, FLAT_TRIES] : [rounds, 1];

  async function mediansUs(build: Build, size: number): Promise<number[]> {
    const tries = operations.map((operation) => ({ operation, timesUs: [] as number[] }));
    const options = { flushInterval: 3600, ...situation.options(size) };
    for (let made = 0; made < scenes; made++) {
      await Stage.run(rig, build, { options, payloadBytes }, async (stage) => {
        const scene = await setScene(rig, stage, situation, size, startsEmpty);
        for (const { operation, timesUs } of tries) {
          while (timesUs.length < (made + 1) * triesInScene) timesUs.push(await timeOnce(rig, scene, operation));
        }
      });
    }
    return tries.map(({ timesUs }) => percentile(timesUs, 0.5));
  }

  const rows = operations.map(
    ({ name }): CostRow => ({
      situation: situation.name,
      operation: name,
      expected,
      sizes: [small, small * GROWTH],
      costs: {},
    }),
  );
  for (const build of builds) {
    const [smallTimes, largeTimes] = [await mediansUs(build, small), await mediansUs(build, small * GROWTH)];
    for (const [place, row] of rows.entries()) {
      const [smallUs, largeUs] = [Number(smallTimes[place]), Number(largeTimes[place])];
      const expectedUs = smallUs * (isFlat ? 1 : GROWTH);
      const exceeds = largeUs > expectedUs * COST_TOLERANCE && largeUs > expectedUs + NOISE_US;
      row.costs[build.name] = { smallUs, largeUs, ratio: largeUs / smallUs, exceeds };
    }
  }
  return rows;
}

/** Starts the worker and, unless the scene is to start empty, puts the crowd in place. */
async function setScene(rig: Rig, stage: Stage, situation: Situation, size: number, isEmpty: boolean): Promise<Scene> {
  const { traits, countdown, concurrency = 1, runningBatches } = situation;
  const startWorker = (): Promise<unknown> => stage.startWorker({ concurrency, lease: LEASE_SECONDS });
  const sendCrowd = async (): Promise<string[]> => {
    const ids = await stage.send(size, () => ({ countdown }));
    // Under keys, the worker may still be partitioning them.
    if (stage.options.groupBy) await rig.untilQuiet(100);
    return ids;
  };

  let ids: string[] = [];
  if (traits.includes('dead')) {
    ids = await sendCrowd();
    await stage.drain(fail);
    await startWorker();
  } else {
    await startWorker();
    if (!isEmpty) ids = await sendCrowd();
  }
  if (runningBatches) await stage.untilHeld(runningBatches);

  let picked = size / 2;
  const nextScript = async (): Promise<void> => {
    while ((await rig.commandStats()).scripts === 0) await sleep(10);
  };
  return { stage, situation, size, sendCrowd, pick: () => String(ids[picked++]), nextScript };
}

/** Redis's time for one try, including what the worker does at once in answer to it. */
async function timeOnce(rig: Rig, scene: Scene, operation: Operation): Promise<number> {
  try {
    const act = await operation.prepare(scene);
    await rig.untilQuiet(1);
    await rig.redis.config('RESETSTAT');
    await act();
    await rig.untilQuiet(1);
    return (await rig.commandStats()).busyUs;
  } catch (cause) {
    throw new Error(`could not measure "${operation.name}, ${scene.situation.name}" at ${scene.size}`, { cause });
  }
}
