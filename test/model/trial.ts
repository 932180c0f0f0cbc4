// One seed: it makes each step on the real task and on the model, and waits until the two agree.
import { setTimeout as sleep } from 'node:timers/promises';
import { Random } from '../chaos/random.js';
import { tend } from './campaigns.js';
import { compareCampaigns, compareLimit, compareRequests, compareSchedules, compareStats, same } from './compare.js';
import { featuresOf, OVERTAKEN, type Step, show } from './draw.js';
import { Model } from './model.js';
import { forgetTurnsOfNew } from './order.js';
import { checkNothingIsDue, Difference, follow, type Sighting } from './rules.js';
import { drainingStep, drawStep } from './steps.js';
import type { Subject } from './subject.js';

/** A seed on which the engine and the model disagreed. */
export interface Failure {
  seed: number;
  steps: string[];
  difference: string;
}

// A busy machine makes few looks in much time, so a trial gives up only after both.
const LEAST_LOOKS = 15;
const CALL_TIMEOUT_MS = 30_000;
const MOST_RACING_SIGHTINGS = 6;
// How many other seeds may start a batch while one makes a step.
const MOST_RIVALS = 15;

const CATCHING_UP: Step = {
  text: 'the clock waits, since a worker has acted',
  real: async () => undefined,
  model: () => undefined,
};

export class Trial {
  /**
   * Patience counts from the last step of any seed. The workers share an event loop with the models of all the seeds,
   * and while those keep it busy, a worker takes for one task at a time, which can take seconds.
   */
  static #lastStepAtMs = 0;

  failure: Failure | undefined;
  /** How many steps were made, and how many batches were checked. */
  readonly counts = { steps: 0, batches: 0 };
  #model = new Model();
  readonly #log: string[] = [];
  #isDraining = false;

  /**
   * @param hasFreeSlot Says whether a worker could start a batch now, even if up to `rivals` other seeds each started
   * one first. They use its slots too.
   */
  constructor(
    readonly seed: number,
    readonly subject: Subject,
    private readonly patienceMs: number,
    private readonly hasFreeSlot: (worker: number, rivals?: number) => boolean,
  ) {}

  /** Makes the random steps from one number up to another. */
  async play(from: number, to: number): Promise<void> {
    const features = featuresOf(this.seed);
    for (let number = from; number < to && !this.failure; number++) {
      const random = new Random(`${this.seed}/step ${number}`);
      const [model, serial] = [this.#model, 10 * (number + 1)];
      const hasSlotsToSpare = this.#hasSlot(model, MOST_RIVALS);
      await this.make(drawStep({ random, features, model, subject: this.subject, serial, hasSlotsToSpare }));
    }
  }

  /** Lets every batch succeed and moves the clock on, until no request and no campaign is left. */
  async drain(): Promise<void> {
    this.#isDraining = true;
    while (!this.failure) {
      const step = drainingStep(this.#model, this.subject);
      if (!step) return;
      await this.make(step);
    }
  }

  /** Makes a step, unless the seed has failed. It never rejects. */
  async make(step: Step): Promise<void> {
    if (this.failure) return;
    const { sightings } = this.subject;
    const earlier = sightings.splice(0);
    this.#log.push(...earlier.map(describe), step.text);
    try {
      const answer = await withTimeout(step.real());
      if (answer === OVERTAKEN) {
        this.#log.length -= earlier.length + 1;
        sightings.unshift(...earlier);
        await this.make(CATCHING_UP);
        return await this.make(step);
      }
      if (step !== CATCHING_UP) this.counts.steps++;
      if (answer !== undefined) this.#log.push(`    gave ${show(answer)}`);
      const later = await withTimeout(this.#agree(step, answer, earlier), this.patienceMs);
      this.#log.push(...later.map(describe));
      this.counts.batches += [...earlier, ...later].filter(({ kind }) => kind === 'batch').length;
      same('the audit', await this.subject.audit(), [[]]);
    } catch (error) {
      this.fail(error instanceof Difference ? error.message : String((error as Error).stack));
    }
  }

  fail(difference: string): void {
    this.failure ??= { seed: this.seed, steps: [...this.#log, ...this.subject.sightings.map(describe)], difference };
    this.subject.abandon();
  }

  /** Looks at the engine until the model explains all that it shows. Gives what workers did meanwhile. */
  async #agree(step: Step, answer: unknown, earlier: Sighting[]): Promise<Sighting[]> {
    Trial.#lastStepAtMs = performance.now();
    let lastFit = 0;
    for (let look = 0; ; look++) {
      const stats = await this.subject.look();
      const seen = [...this.subject.sightings];
      let difference: Difference | undefined;
      // Workers act at any moment, so a batch that started after the step may have been taken before it. Each bit of
      // `guess` says so of one sighting, and the last of all the rest. That is rare, so the first looks try few guesses.
      const bits = step.isAtomic ? 0 : Math.min(look >> 1, seen.length, MOST_RACING_SIGHTINGS);
      for (let guess = 0; guess < 2 ** bits; guess++) {
        const before = seen.filter((_, index) => guess & (1 << Math.min(index, MOST_RACING_SIGHTINGS - 1)));
        const after = seen.filter((sighting) => !before.includes(sighting));
        const model = this.#model.clone();
        try {
          follow(model, [...earlier, ...before], step.hidesRequests?.(this.#model) ? before : []);
          const expected = step.model(model);
          if (expected !== undefined) same('the answer', answer, [expected]);
          tend(model);
          follow(model, after);
          // Only a worker with a free slot starts to bring requests to their keys, and it may have had one for a moment.
          if (this.#hasSlot(model) || stats.waiting < model.inStage('waiting').length) model.dropPurged();
          tend(model);
          compareStats(model, stats);
          if (this.#hasSlot(model)) checkNothingIsDue(model);
          await Promise.all(
            [compareRequests, compareCampaigns, compareLimit].map((compare) => compare(model, this.subject)),
          );
          await compareSchedules(this.#model, model, this.subject);
          // The engine may have caught up only since the likelier guesses were compared, so they get another look.
          if (guess > 0 && guess !== lastFit) {
            lastFit = guess;
            break;
          }
          forgetTurnsOfNew(this.#model, model);
          model.keysBeingFreed = [];
          this.#model = model;
          return this.subject.sightings.splice(0, seen.length);
        } catch (error) {
          if (!(error instanceof Difference)) throw error;
          difference ??= error;
        }
      }
      if (look >= LEAST_LOOKS && performance.now() > Trial.#lastStepAtMs + this.patienceMs) throw difference;
      await sleep(Math.min(2 ** look, 100));
    }
  }

  /** Whether a live worker could start a batch. While all seeds drain, a slot is sure to come for one that holds none. */
  #hasSlot(model: Model, rivals = 0): boolean {
    const isSlotSure = this.#isDraining && model.batches.length === 0;
    return [...model.workers].some(
      ([worker, { isLive }]) => isLive && (isSlotSure || this.hasFreeSlot(worker, rivals)),
    );
  }
}

function describe(sighting: Sighting): string {
  if (sighting.kind === 'expired') return `    a worker drops ${sighting.serial}`;
  const { worker, serials, key } = sighting.batch;
  return `    worker ${worker} takes [${serials}]${key === undefined ? '' : ` of key ${key}`}`;
}

async function withTimeout<Value>(call: Promise<Value>, extraMs = 0): Promise<Value> {
  let timer: NodeJS.Timeout | undefined;
  const timeout = new Promise<never>((_, reject) => {
    timer = setTimeout(() => reject(new Difference('a call did not return')), CALL_TIMEOUT_MS + extraMs);
  });
  return Promise.race([call, timeout]).finally(() => clearTimeout(timer));
}
