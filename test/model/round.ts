// Runs some seeds side by side, each on a task of its own. Starting a worker starts a thread, so the seeds share
// their workers, and all meet a deploy at the same step. Each seed draws which workers serve it, and with what options.
import type { Redis } from 'ioredis';
import { App, type CampaignEnding, type Worker } from 'sheaf';
import { Random } from '../chaos/random.js';
import { CALLBACK_TASK } from './campaign-subject.js';
import { chance, featuresOf, optionsSource, show } from './draw.js';
import { mayBeTaking } from './due.js';
import { type Args, DAY_SECONDS } from './real.js';
import { Subject } from './subject.js';
import { RESULT_DAYS } from './terms.js';
import { Trial } from './trial.js';

export interface Plan {
  /** How many random steps each seed makes, beside deploys and the final drain. */
  steps: number;
  /** How many seconds the engine has to agree with the model after a step. */
  patience: number;
}

/** A worker, with the seeds that it serves. */
interface Member {
  app: App;
  worker: Worker;
  trials: Trial[];
  freeSlots: number;
}

const LIVE_WORKERS = 3;
const STEPS_BETWEEN_DEPLOYS = 8;
// Workers take these by turns. Those with few slots are often full, and must leave their wakes to others.
const SLOTS_PER_SEED = [3, 2, 0.5];
// Only this worker is stopped with no time for its batches. A request that is lost twice runs alone, which the model
// does not describe.
const CUT_OFF_WORKER = 1;
// Near the longest that is allowed, so that no step of the clock ends a lease.
const LEASE_SECONDS = 24 * DAY_SECONDS;

/** Runs seeds on an empty Redis, and gives their trials. */
export async function runRound(url: string, redis: Redis, seeds: number[], plan: Plan): Promise<Trial[]> {
  const members = new Map<number, Member>();
  const lastWorker = LIVE_WORKERS + Math.ceil(plan.steps / STEPS_BETWEEN_DEPLOYS) - 2;
  const [caller, listener] = [makeApp(), makeApp()];
  const hasFreeSlot = (worker: number, rivals = 0): boolean => {
    const member = members.get(worker);
    return member !== undefined && member.freeSlots > Math.min(rivals, member.trials.length - 1);
  };
  const entries = seeds.map((seed) => {
    const random = new Random(`${seed}/workers`);
    const features = featuresOf(seed);
    const trial = new Trial(
      seed,
      new Subject(caller, redis, `seed-${seed}`, features),
      plan.patience * 1000,
      hasFreeSlot,
    );
    return { trial, random, drawOptions: optionsSource(random, features) };
  });
  const trials = entries.map(({ trial }) => trial);

  function makeApp(): App {
    // Nothing here is a fault, so no error may be logged. One that names no task fails every seed.
    const error = (message: string): void => {
      const named = trials.filter(({ subject }) => message.includes(`"${subject.task.name}"`));
      for (const trial of named.length > 0 ? named : trials) trial.fail(`an error was logged: ${message}`);
    };
    return new App({ broker: url, resultExpires: RESULT_DAYS * DAY_SECONDS, logger: { warn() {}, error } });
  }

  async function listenForCallbacks(): Promise<void> {
    listener.task(CALLBACK_TASK, { ignoreResult: true }, ({ task, ...ending }: CampaignEnding, owner: string) => {
      trials.find(({ subject }) => subject.task.name === task)?.subject.campaigns.callbacks.push([ending, owner]);
    });
    await listener.worker().start();
  }

  async function start(number: number): Promise<void> {
    // The last worker serves every seed, so that each can drain.
    const served = entries
      .map(({ trial, random, drawOptions }) => ({ trial, options: drawOptions(), serves: chance(random, 65) }))
      .filter(({ serves }) => serves || number === lastWorker);
    if (served.length === 0) return;
    const app = makeApp();
    for (const { trial, options } of served) trial.subject.define(app, number, options);
    const concurrency = Math.ceil(served.length * Number(SLOTS_PER_SEED[number % SLOTS_PER_SEED.length]));
    const shutdownTimeout = number === CUT_OFF_WORKER ? 0 : DAY_SECONDS;
    const worker = app.worker({ concurrency, lease: LEASE_SECONDS, shutdownTimeout });
    const member = { app, worker, trials: served.map(({ trial }) => trial), freeSlots: concurrency };
    members.set(number, member);

    const subjects = new Map(served.map(({ trial: { subject } }) => [subject.task.name, subject]));
    worker.on('batchStart', () => member.freeSlots--);
    worker.on('batchEnd', ({ task, id }) => {
      member.freeSlots++;
      subjects.get(task)?.onBatchEnd(id);
    });
    worker.on('requestRevoked', ({ task, args }) => {
      subjects.get(task)?.sightings.push({ kind: 'expired', serial: (args as Args)[0] });
    });
    const started = worker.start();
    const steps = served.map(({ trial, options }) =>
      trial.make({
        text: `worker ${number} starts with ${show(options)}`,
        real: () => started,
        model: (model) => model.startWorker(number, options),
      }),
    );
    await Promise.all([started, ...steps]);
  }

  async function stop(number: number): Promise<void> {
    const member = members.get(number);
    if (!member) return;
    const isCutOff = number === CUT_OFF_WORKER;
    const stopped = member.worker.stop();
    const steps = member.trials.map((trial) =>
      trial.make({
        text: `worker ${number} ${isCutOff ? 'is cut off by its shutdownTimeout' : 'stops, once its batches have ended'}`,
        real: async () => (isCutOff ? stopped : undefined),
        model: (model) => model.stopWorker(number, isCutOff),
        // It hands back a take that it has not started, and another worker may have taken younger requests by then.
        hidesRequests: mayBeTaking,
      }),
    );
    await Promise.all(steps);
    if (isCutOff) await member.app.close();
  }

  try {
    await Promise.all([listenForCallbacks(), ...trials.map(({ subject }) => subject.advanceTo(0))]);
    for (let number = 0; number < LIVE_WORKERS; number++) await start(number);
    for (let from = 0, oldest = 0; from < plan.steps; from += STEPS_BETWEEN_DEPLOYS) {
      if (from > 0) {
        await stop(oldest);
        await start(oldest++ + LIVE_WORKERS);
      }
      await Promise.all(trials.map((trial) => trial.play(from, Math.min(from + STEPS_BETWEEN_DEPLOYS, plan.steps))));
    }
    await Promise.all(trials.map((trial) => trial.drain()));
  } finally {
    for (const { subject } of trials) subject.abandon();
    await Promise.all([caller, listener, ...[...members.values()].map(({ app }) => app)].map((app) => app.close()));
  }
  return trials;
}

/** Says how a seed failed, or nothing if it passed. */
export function report({ failure }: Trial): string[] {
  return failure ? [[`seed ${failure.seed}:`, ...failure.steps, `FAILED: ${failure.difference}`].join('\n')] : [];
}
