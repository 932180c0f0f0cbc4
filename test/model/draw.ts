// What random steps are made of: the features of a seed, the options of its workers, and calls.
import { inspect } from 'node:util';
import type { Priority } from 'sheaf';
import { Random } from '../chaos/random.js';
import type { Model } from './model.js';
import { OWN_IDS } from './real.js';
import type { Subject } from './subject.js';
import type { Call, Limit, Options, Rates } from './terms.js';

/** What a seed uses. A task that has none of them takes shorter ways through the engine, which need seeds too. */
export interface Features {
  priorities: boolean;
  campaigns: boolean;
  collapsing: boolean;
  schedules: boolean;
  /** Handlers throttle, and operators override limits and act on single keys. */
  throttles: boolean;
  limit: Limit | undefined;
  /** The chance that a worker has `groupBy`. */
  keyedPercent: number;
}

/** One action, on the real task and on the model. The two must answer alike, unless the model gives `undefined`. */
export interface Step {
  text: string;
  real(): Promise<unknown>;
  model(model: Model): unknown;
  /** Whether a batch that is taken meanwhile may find only some of the requests that were waiting. */
  hidesRequests?(model: Model): boolean;
  /** No worker races with it, because `real` does nothing and gives `OVERTAKEN` if one has acted since the last look. */
  isAtomic?: boolean;
}

export const OVERTAKEN = Symbol('overtaken');

/** What a step is drawn from. */
export interface Scene {
  random: Random;
  features: Features;
  model: Model;
  subject: Subject;
  /** The first of the ten serials that are kept for this step. */
  serial: number;
  /** A live worker has so many free slots that the other seeds will not fill them during this step. */
  hasSlotsToSpare: boolean;
}

/** A kind of step, with its weight. It gives nothing where it does not apply. */
export type Kind = [weight: number, draw: (scene: Scene) => Step | undefined];

export const KEYS = ['a', 'a', 'b', 'c'];

export function featuresOf(seed: number): Features {
  const random = new Random(`${seed}/features`);
  const kind = random.pick(['', '', '', 'p', 'c', 'pc', 'pc', 'pc']);
  const throttles = chance(random, 45);
  const limit = throttles && chance(random, 85) ? drawLimit(random) : undefined;
  return {
    priorities: kind.includes('p'),
    campaigns: kind.includes('c'),
    // By the seed's number, so that the few seeds of a quick run have their full share.
    collapsing: seed % 3 === 0,
    schedules: seed % 7 < 2,
    throttles,
    limit,
    keyedPercent: limit?.kind === 'key' ? 100 : random.pick([0, 0, 50, 100, 100]),
  };
}

function drawLimit(random: Random): Limit {
  const measures = random.pick<(keyof Rates)[]>([['requests'], ['requests'], ['batches'], ['requests', 'batches']]);
  const kind = random.pick<Limit['kind']>(['task', 'key', 'shared']);
  return { kind, rates: drawRates(random, measures), windowDays: random.pick([1, 1, 2]) };
}

export function drawRates(random: Random, measures: (keyof Rates)[]): Rates {
  const counts = { requests: random.pick([1, 2, 3, 4, 5, 6, 8]), batches: random.between(1, 3) };
  return Object.fromEntries(measures.map((measure) => [measure, counts[measure]]));
}

/** Gives a way to draw each worker's options. In some seeds all workers agree on `groupBy` or `exclusive`. */
export function optionsSource(random: Random, features: Features): () => Options {
  const { limit, keyedPercent } = features;
  const exclusive = random.pick([0, 0, 50, 100, 100]);
  const flushEvery = [0, 1, 2].map(() => random.pick([1, 2, 2, 3, 3, 5, 10, Infinity]));
  const priority = drawPriority(random, features, 25);
  const quietDays = chance(random, 20) ? 1 : undefined;
  // A task is refused if its own rate is below its `flushEvery`.
  const largestBatch = (limit?.kind === 'task' && limit.rates.requests) || Infinity;
  return () => ({
    flushEvery: Math.min(random.pick(flushEvery), largestBatch),
    intervalDays: random.pick([0, 1, 1, 1, 2, 2, 3, 3]),
    isKeyed: chance(random, keyedPercent),
    exclusive: chance(random, exclusive),
    acksLate: chance(random, 50),
    maxRetries: random.between(0, 3),
    retryDays: random.between(1, 2),
    priority,
    quietDays,
    limit,
  });
}

export function drawCalls(scene: Scene, count: number, isBulk: boolean): Call[] {
  if (isBulk && chance(scene.random, 5)) return drawPack(scene);
  const calls = Array.from({ length: count }, (_, index) => drawCall(scene, scene.serial + index));
  // Bulk sends often give every request the same options, which the engine may store as one run.
  const isUniform = isBulk && chance(scene.random, 40);
  return calls.map(({ serial, id, key, collapseKey, ...own }) => {
    const call: Call = { ...(isUniform ? calls[0] : own), serial, id, key, collapseKey };
    // With an eta or a collapse key, a relative `expires` is counted on the caller's clock, which the test does not shift.
    return call.etaDay === undefined && collapseKey === undefined ? call : { ...call, expiresAfterDays: undefined };
  });
}

/** Ten requests that are delayed together, which the engine stores as one. */
function drawPack({ random, features, serial }: Scene): Call[] {
  const shared = { countdownDays: random.between(1, 2), priority: drawPriority(random, features, 40) };
  return Array.from({ length: 10 }, (_, at) => ({
    ...shared,
    serial: serial + at,
    id: `r${serial + at}`,
    key: random.pick(KEYS),
  }));
}

function drawCall({ random, features, model: { today } }: Scene, serial: number): Call {
  const call: Call = { serial, id: chance(random, 45) ? random.pick(OWN_IDS) : `r${serial}`, key: random.pick(KEYS) };
  if (chance(random, 15)) call.countdownDays = random.between(1, 2);
  else if (chance(random, 12)) call.etaDay = today + random.pick([-1, 1, 2]);
  if (chance(random, 10)) call.expiresOnDay = today + random.pick([-1, 1, 1, 2, 3]);
  else if (chance(random, 12)) call.expiresAfterDays = random.between(1, 3);
  if (chance(random, 12)) call.ignoreResult = true;
  if (features.collapsing && chance(random, 50)) {
    call.collapseKey = call.key + random.pick([1, 1, 2]);
    // A countdown of 0 keeps a replacement from taking the old one's place.
    if (call.etaDay === undefined && chance(random, 8)) call.countdownDays = 0;
  }
  call.priority = drawPriority(random, features, 40);
  return call;
}

export function drawPriority(random: Random, { priorities }: Features, percent: number): Priority | undefined {
  return priorities && chance(random, percent) ? random.pick(['high', 'high', 'normal', 'low', 'low']) : undefined;
}

export function chance(random: Random, percent: number): boolean {
  return random.between(1, 100) <= percent;
}

/** Spells a value on one line, without the fields that are `undefined`. */
export function show(value: unknown): string {
  return inspect(value, { breakLength: Infinity, compact: true, depth: 4 }).replace(
    /, \w+: undefined|\w+: undefined,? /g,
    '',
  );
}
