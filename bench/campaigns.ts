import type { BatchesOptions } from 'sheaf';
import { currentBuild } from './builds.js';
import { type Load, makePayloads, type Payload } from './load.js';
import type { Rig } from './rig.js';
import { note, percentile, type Row, type Settings, sheafRow } from './row.js';
import { Stage, succeed } from './stage.js';
import { drainBacklog } from './trials.js';

// What campaigns and priorities cost.

type Options = BatchesOptions<[Payload]>;

const MILLION = 1_000_000;
const TRIES = 200;

const DRAINS: Record<string, [share: number, Partial<Load>]> = {
  'no results': [5, {}],
  results: [3, { results: true }],
  'own ids and results': [1, { results: true, ownIds: true }],
  '1,000 keys': [1, { keys: 1_000, flushInterval: 0 }],
};

const BUFFERS: Record<string, Options> = {
  'no keys': {},
  '50 keys': { groupBy: ({ args }) => String(Math.abs(args[0].n) % 50) },
};

/** Runs the rows of `--campaigns`. */
export async function measureCampaigns(rig: Rig, settings: Settings): Promise<Row[]> {
  const rows = [];
  for (const measure of [measureDrains, measureManyCampaigns, measureUrgent, measureCancels, measureAdding]) {
    rows.push(...(await measure(rig, settings)));
  }
  return rows;
}

/** Drains the same requests in a campaign and outside any, by turns. */
async function measureDrains(rig: Rig, { count, batchSize, payloadBytes, rounds, only }: Settings): Promise<Row[]> {
  const team = rig.team(currentBuild, 1);
  const rows = [];
  for (const [kind, [share, changes]] of Object.entries(DRAINS)) {
    const name = `drain, ${kind}`;
    if (!only.test(name)) continue;
    note(name);
    const rateOf = async (campaign: boolean): Promise<number> => {
      await rig.redis.flushdb();
      const load = { url: rig.url, count: count * share, batchSize, payloadBytes, results: false, campaign };
      return (await drainBacklog(rig, team, { ...load, ...changes })).value;
    };
    const [outside, inside]: [number[], number[]] = [[], []];
    // The first round only warms up.
    for (let round = 0; round <= rounds; round++) {
      for (const isInside of round % 2 ? [false, true] : [true, false]) {
        const rate = await rateOf(isInside);
        if (round > 0) (isInside ? inside : outside).push(rate);
      }
    }
    rows.push(
      sheafRow(`${name}, outside a campaign`, 'requests/s', ...outside),
      sheafRow(`${name}, in a campaign`, 'requests/s', ...inside),
      sheafRow(`${name}, in ÷ outside`, '%', ...inside.map((rate, at) => (100 * rate) / Number(outside[at]))),
    );
  }
  return rows;
}

/** Redis's time for a batch and for `progress()`, while every campaign is open and has whole batches waiting. */
async function measureManyCampaigns(rig: Rig, { payloadBytes, only }: Settings): Promise<Row[]> {
  const rows: Row[] = [];
  // With one key, all the campaigns share that key's buffer.
  for (const [kind, keys] of Object.entries({ 'no keys': {}, 'one key': { groupBy: (): string => 'key' } })) {
    for (const campaigns of [10, 10_000]) {
      const name = `${campaigns.toLocaleString('en')} open campaigns, ${kind}`;
      if (!only.test(name)) continue;
      note(name);
      await Stage.run(rig, currentBuild, { options: { flushEvery: 100, ...keys }, payloadBytes }, async (stage) => {
        for (let number = 0; number < campaigns; number++) await stage.add(`c${number}`, MILLION / campaigns);
        await stage.startWorker({ concurrency: 1 });
        await stage.untilHeld(1);
        await rig.untilQuiet(100);
        const batchUs = await rig.medianBusyUs(TRIES, async () => {
          await stage.endBatch(await stage.untilHeld(1), succeed);
          await stage.untilHeld(1);
        });
        const progressUs = await rig.medianBusyUs(TRIES, () => stage.task.campaign('c5').progress());
        rows.push(
          sheafRow(`a batch, ${name}`, 'Redis µs', batchUs),
          sheafRow(`progress(), ${name}`, 'Redis µs', progressUs),
        );
      });
    }
  }
  return rows;
}

/** Sends an urgent request behind a million, just as the worker has started on those, and several times more. */
async function measureUrgent(rig: Rig, { payloadBytes, only }: Settings): Promise<Row[]> {
  const rows: Row[] = [];
  for (const [kind, keys] of Object.entries(BUFFERS)) {
    const name = `an urgent request behind a million, ${kind}`;
    if (!only.test(name)) continue;
    note(name);
    await Stage.run(rig, currentBuild, { options: { flushEvery: 100, ...keys }, payloadBytes }, async (stage) => {
      await stage.add('newsletter', MILLION);
      await stage.startWorker({ concurrency: 1 });
      const places = [];
      for (let attempt = 0; attempt < 20; attempt++) {
        let batch = await stage.untilHeld(1);
        const { id } = await stage.task.applyAsync([stage.payload(-attempt)], { priority: 'high' });
        let place = 0;
        for (; batch.requests[0]?.id !== id; place++) {
          await stage.endBatch(batch, succeed);
          batch = await stage.untilHeld(1);
        }
        places.push(place);
      }
      rows.push(sheafRow(`${name}: the latest batch that it was in`, 'batches', percentile(places, 1)));
    });
  }
  return rows;
}

async function measureCancels(rig: Rig, { payloadBytes, only }: Settings): Promise<Row[]> {
  const rows: Row[] = [];
  const eachItsOwn: Options = { groupBy: ({ args }) => String(args[0].n) };
  for (const [kind, keys] of Object.entries({ ...BUFFERS, 'a key each': eachItsOwn })) {
    const name = `cancel a million, ${kind}`;
    if (!only.test(name)) continue;
    note(name);
    const options = { flushEvery: Infinity, flushInterval: 3600, flushBytes: 64 * 2 ** 20, ...keys };
    await Stage.run(rig, currentBuild, { options, payloadBytes }, async (stage) => {
      await stage.add('newsletter', MILLION);
      if (options.groupBy) await stage.startWorker().then(() => rig.untilQuiet(200));
      const campaign = stage.task.campaign('newsletter');
      const startedAtMs = performance.now();
      const [, longestMs] = await rig.longestScriptDuring(() => campaign.cancel());
      const seconds = (performance.now() - startedAtMs) / 1000;
      const { revoked } = await campaign.wait();
      if (revoked !== MILLION) throw new Error(`the cancel revoked ${revoked} requests`);
      rows.push(sheafRow(`${name}: the longest script`, 'ms', longestMs), sheafRow(`${name}: in all`, 's', seconds));
    });
  }
  return rows;
}

/** The caller's heap while it adds a stream of requests with own ids, early on and at the end. */
async function measureAdding(rig: Rig, { count, payloadBytes, only }: Settings): Promise<Row[]> {
  const total = 50 * count;
  if (!only.test('adding')) return [];
  note('adding');
  const rows: Row[] = [];
  function* payloads(): Generator<Payload> {
    for (let n = 1; n <= total; n++) {
      if (n === count || n === total) {
        globalThis.gc?.();
        rows.push(sheafRow(`heap after adding ${n.toLocaleString('en')}`, 'MB', process.memoryUsage().heapUsed / 1e6));
      }
      yield* makePayloads(n, 1, payloadBytes);
    }
  }
  await Stage.run(rig, currentBuild, { options: {}, payloadBytes }, async ({ task }) => {
    const startedAtMs = performance.now();
    await task.campaign('huge').add(payloads(), (payload) => ({ args: [payload], id: String(payload.n) }));
    rows.push(sheafRow('adding with own ids', 'requests/s', (total / (performance.now() - startedAtMs)) * 1000));
  });
  return rows;
}
