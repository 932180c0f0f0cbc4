// The random steps. A feature joins the test with an entry in `KINDS` or a field of a call, and its effect in model.ts.
import { inspect } from 'node:util';
import type { DeadLetterSelection } from 'sheaf';
import type { Random } from '../chaos/random.js';
import type { Batch, Call, Letter, Model, Options, Outcome } from './model.js';
import { type Ending, OWN_IDS, type Subject } from './subject.js';

/** One action, on the real task and on the model. The two must answer alike, unless the model gives `undefined`. */
export interface Step {
  text: string;
  real(): Promise<unknown>;
  model(model: Model): unknown;
}

/** What a step is drawn from. */
export interface Scene {
  random: Random;
  model: Model;
  subject: Subject;
  /** The first of the ten serials that are kept for this step. */
  serial: number;
}

const KEYS = ['a', 'a', 'b', 'c'];
const ERRORS = ['red', 'blue'];
// The hours of more mistakes could add up to a day of the model's.
const MOST_CLOCK_MISTAKES = 3;

/** Each kind of step, with its weight. A kind gives nothing where it does not apply. */
const KINDS: [weight: number, draw: (scene: Scene) => Step | undefined][] = [
  [12, drawSend],
  [14, drawHandling],
  [5, drawRevoke],
  [6, drawClock],
  [4, drawReplay],
  [1, drawRemoval],
  [1, ({ subject }) => ({ text: 'purge', real: () => subject.task.purge(), model: (model) => model.purge() })],
  [3, ({ subject }) => flush(subject)],
  [1, ({ subject }) => setPaused(subject, true)],
  [8, ({ subject, model }) => (model.isPaused ? setPaused(subject, false) : undefined)],
  [12, ({ subject }) => (subject.clock.isFast ? setFast(subject, false) : undefined)],
];
const DRAWS = KINDS.flatMap(([weight, draw]) => Array<typeof draw>(weight).fill(draw));

export function drawStep(scene: Scene): Step {
  return scene.random.pick(DRAWS)(scene) ?? drawStep(scene);
}

/** The next step towards an empty task, if it is not empty yet. */
export function drainingStep(model: Model, subject: Subject): Step | undefined {
  if (subject.clock.isFast) return setFast(subject, false);
  if (model.isPaused) return setPaused(subject, false);
  if (model.batches[0]) return handling(subject, model.batches[0], [], 'return');
  return model.requests.length > 0 ? advance(model, subject, 3) : undefined;
}

/** Gives a way to draw each worker's options. In some seeds all workers agree on `groupBy` or `exclusive`. */
export function optionsSource(random: Random): () => Options {
  const [keyed, exclusive] = [random.pick([0, 0, 50, 100, 100]), random.pick([0, 0, 50, 100, 100])];
  const flushEvery = [0, 1, 2].map(() => random.pick([1, 2, 2, 3, 3, 5, 10, Infinity]));
  return () => ({
    flushEvery: random.pick(flushEvery),
    intervalDays: random.pick([0, 1, 1, 1, 2, 2, 3, 3]),
    isKeyed: chance(random, keyed),
    exclusive: chance(random, exclusive),
    acksLate: chance(random, 50),
    maxRetries: random.between(0, 3),
    retryDays: random.between(1, 2),
  });
}

export function chance(random: Random, percent: number): boolean {
  return random.between(1, 100) <= percent;
}

/** Spells a value on one line, without the fields that are `undefined`. */
export function show(value: unknown): string {
  return inspect(value, { breakLength: Infinity, compact: true, depth: 4 }).replace(/, \w+: undefined/g, '');
}

function drawSend({ random, model, subject, serial }: Scene): Step {
  const isBulk = chance(random, 50);
  const count = isBulk ? random.between(1, 7) : random.pick([1, 1, 1, 2]);
  const calls = Array.from({ length: count }, (_, index) => drawCall(random, serial + index, model.today));
  // Bulk sends often give every request the same options, which the engine may store as one run.
  const isUniform = isBulk && chance(random, 40);
  const sent = calls.map(({ serial, id, key, ...own }) => ({ ...(isUniform ? calls[0] : own), serial, id, key }));
  return {
    text: `${isBulk ? 'delayMany' : 'applyAsync'} ${sent.map(show).join(' ')}`,
    real: () => subject.send(sent, isBulk),
    model: (model) => sent.map((call) => model.send(call)),
  };
}

function drawCall(random: Random, serial: number, today: number): Call {
  const call: Call = { serial, id: chance(random, 45) ? random.pick(OWN_IDS) : `r${serial}`, key: random.pick(KEYS) };
  if (chance(random, 15)) call.countdownDays = random.between(1, 2);
  else if (chance(random, 12)) call.etaDay = today + random.pick([-1, 1, 2]);
  // With an eta, a relative `expires` is counted on the caller's clock, which the test does not shift.
  if (chance(random, 10)) call.expiresOnDay = today + random.pick([-1, 1, 1, 2, 3]);
  else if (chance(random, 12) && call.etaDay === undefined) call.expiresAfterDays = random.between(1, 3);
  if (chance(random, 12)) call.ignoreResult = true;
  return call;
}

function drawHandling({ random, model, subject, serial }: Scene): Step | undefined {
  if (model.batches.length === 0) return undefined;
  const batch = random.pick(model.batches.toSorted((one, other) => Number(one.serials[0]) - Number(other.serials[0])));
  const drawOutcome = (): Outcome =>
    random.pick<Outcome>([
      { kind: 'resolve', value: serial + random.between(0, 9) },
      { kind: 'reject', error: random.pick(ERRORS) },
      { kind: 'retry', error: random.pick([undefined, ...ERRORS]), countdownDays: random.pick([undefined, 0, 1]) },
      { kind: 'release' },
    ]);
  const given = model.openIn(batch.id).filter(() => chance(random, 70));
  const outcomes = given.map(({ serial }): [number, Outcome] => [serial, drawOutcome()]);
  const ending = random.pick<Ending>([
    'checkpoint',
    'checkpoint',
    'return',
    'return',
    'return',
    'throw',
    'throw Retry',
  ]);
  return handling(subject, batch, outcomes, ending);
}

function handling(subject: Subject, batch: Batch, outcomes: [number, Outcome][], ending: Ending): Step {
  const given = outcomes.map(([serial, outcome]) => `${serial} ${show(outcome)}, `).join('');
  return {
    text: `in the batch [${batch.serials}]: ${given}${ending}`,
    real: () => subject.handle(batch.id, outcomes, ending),
    model(model) {
      for (const [serial, outcome] of outcomes) model.settle(serial, outcome);
      if (ending === 'return') model.endBatch(batch.id, { kind: 'resolve' });
      if (ending === 'throw') model.endBatch(batch.id, { kind: 'reject', error: 'thrown' });
      if (ending === 'throw Retry') model.endBatch(batch.id, { kind: 'retry' });
    },
  };
}

function drawRevoke({ random, model, subject }: Scene): Step {
  const isLive = model.requests.length > 0 && chance(random, 60);
  const id = isLive ? random.pick(model.requests).id : random.pick([...subject.ids.keys()]);
  return {
    text: `revoke ${id}`,
    real: () => subject.task.result(subject.ids.get(id) as string).revoke(),
    model: (model) => model.revoke(id),
  };
}

function drawClock({ random, model, subject }: Scene): Step | undefined {
  const { isFast, mistakes } = subject.clock;
  if (isFast) return undefined;
  if (mistakes < MOST_CLOCK_MISTAKES && chance(random, 15)) return setFast(subject, true);
  return advance(model, subject, random.pick([1, 1, 1, 2, 3]));
}

function drawReplay(scene: Scene): Step | undefined {
  if (scene.model.letters.length === 0) return undefined;
  const { which, select } = drawSelection(scene);
  const includeMayHaveRun = chance(scene.random, 50);
  return {
    text: `replay ${show(which)} ${show({ includeMayHaveRun })}`,
    real: () => scene.subject.task.deadLetters.retry(which, { includeMayHaveRun }),
    model: (model) => model.replay(model.letters.filter(select), includeMayHaveRun),
  };
}

function drawRemoval(scene: Scene): Step {
  const { which, select } = drawSelection(scene);
  return {
    text: `remove ${show(which)}`,
    real: () => scene.subject.task.deadLetters.remove(which),
    model: (model) => model.remove(model.letters.filter(select)),
  };
}

function drawSelection({ random, model, subject }: Scene): {
  which: DeadLetterSelection;
  select(letter: Letter): boolean;
} {
  const kind = random.pick(['all', 'group', 'ids']);
  if (kind === 'all') return { which: 'all', select: () => true };
  const error = random.pick([...ERRORS, 'thrown']);
  if (kind === 'group') return { which: { group: `Error: ${error}` }, select: (letter) => letter.error === error };
  const idOf = (letter: Letter): string => subject.letterIds.get(letter.request.serial) as string;
  // The own id may have no letter, or repeat one of the others.
  const ids = [...model.letters.filter(() => chance(random, 50)).map(idOf), random.pick(OWN_IDS)];
  return { which: ids, select: (letter) => ids.includes(idOf(letter)) };
}

function setPaused({ task }: Subject, isPaused: boolean): Step {
  return {
    text: isPaused ? 'pause' : 'resume',
    real: () => (isPaused ? task.pause() : task.resume()),
    model(model) {
      model.isPaused = isPaused;
    },
  };
}

function flush({ task }: Subject): Step {
  return { text: 'flush', real: () => task.flush(), model: (model) => model.flush() };
}

function advance(model: Model, subject: Subject, days: number): Step {
  // A worker could end an expired request just before the step or just after it, which would leave in doubt how long
  // its result is kept. So such a request is flushed out first.
  const mayBeTaken = !model.isPaused && model.liveOptions().length > 0;
  if (mayBeTaken && model.inStage('waiting').some((request) => model.hasExpired(request))) return flush(subject);
  const day = model.today + days;
  return {
    text: `the clock goes to day ${day}`,
    real: () => subject.advanceTo(day),
    model(model) {
      model.today = day;
    },
  };
}

/** The model does nothing: an hour either way must stall nothing and undo nothing. */
function setFast(subject: Subject, isFast: boolean): Step {
  return {
    text: `the clock goes an hour ${isFast ? 'forwards' : 'back'}`,
    real: () => subject.setFast(isFast),
    model: () => undefined,
  };
}
