// What random steps are made of: the features of a seed, the options of its workers, and calls.
import { inspect } from 'node:util';
import type { Priority } from 'sheaf';
import { Random } from '../chaos/random.js';
import type { Model } from './model.js';
import { OWN_IDS } from './real.js';
import type { Subject } from './subject.js';
import type { Call, Options } from './terms.js';

/** What a seed uses. A task that has neither takes shorter ways through the engine, which need seeds too. */
export interface Features {
  priorities: boolean;
  campaigns: boolean;
}

/** One action, on the real task and on the model. The two must answer alike, unless the model gives `undefined`. */
export interface Step {
  text: string;
  real(): Promise<unknown>;
  model(model: Model): unknown;
  /** It removes requests a few at a time, so a batch that is taken meanwhile has whatever is left. */
  isGradual?: boolean;
}

/** What a step is drawn from. */
export interface Scene {
  random: Random;
  features: Features;
  model: Model;
  subject: Subject;
  /** The first of the ten serials that are kept for this step. */
  serial: number;
}

/** A kind of step, with its weight. It gives nothing where it does not apply. */
export type Kind = [weight: number, draw: (scene: Scene) => Step | undefined];

const KEYS = ['a', 'a', 'b', 'c'];

export function featuresOf(seed: number): Features {
  const kind = new Random(`${seed}/features`).pick(['', '', '', 'p', 'c', 'pc', 'pc', 'pc']);
  return { priorities: kind.includes('p'), campaigns: kind.includes('c') };
}

/** Gives a way to draw each worker's options. In some seeds all workers agree on `groupBy` or `exclusive`. */
export function optionsSource(random: Random, features: Features): () => Options {
  const [keyed, exclusive] = [random.pick([0, 0, 50, 100, 100]), random.pick([0, 0, 50, 100, 100])];
  const flushEvery = [0, 1, 2].map(() => random.pick([1, 2, 2, 3, 3, 5, 10, Infinity]));
  const priority = drawPriority(random, features, 25);
  return () => ({
    flushEvery: random.pick(flushEvery),
    intervalDays: random.pick([0, 1, 1, 1, 2, 2, 3, 3]),
    isKeyed: chance(random, keyed),
    exclusive: chance(random, exclusive),
    acksLate: chance(random, 50),
    maxRetries: random.between(0, 3),
    retryDays: random.between(1, 2),
    priority,
  });
}

export function drawCalls(scene: Scene, count: number, isBulk: boolean): Call[] {
  const calls = Array.from({ length: count }, (_, index) => drawCall(scene, scene.serial + index));
  // Bulk sends often give every request the same options, which the engine may store as one run.
  const isUniform = isBulk && chance(scene.random, 40);
  return calls.map(({ serial, id, key, ...own }) => ({ ...(isUniform ? calls[0] : own), serial, id, key }));
}

function drawCall({ random, features, model: { today } }: Scene, serial: number): Call {
  const call: Call = { serial, id: chance(random, 45) ? random.pick(OWN_IDS) : `r${serial}`, key: random.pick(KEYS) };
  if (chance(random, 15)) call.countdownDays = random.between(1, 2);
  else if (chance(random, 12)) call.etaDay = today + random.pick([-1, 1, 2]);
  // With an eta, a relative `expires` is counted on the caller's clock, which the test does not shift.
  if (chance(random, 10)) call.expiresOnDay = today + random.pick([-1, 1, 1, 2, 3]);
  else if (chance(random, 12) && call.etaDay === undefined) call.expiresAfterDays = random.between(1, 3);
  if (chance(random, 12)) call.ignoreResult = true;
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
