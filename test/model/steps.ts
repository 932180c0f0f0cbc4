// The random steps. A feature joins the test with an entry in `KINDS` or a field of a call, and its effect in model.ts.
import type { DeadLetterSelection } from 'sheaf';
import { CAMPAIGN_KINDS, NAMES, nextRound, steering } from './campaign-steps.js';
import { selectedBy } from './campaigns.js';
import { chance, drawCalls, type Kind, OVERTAKEN, type Scene, type Step, show } from './draw.js';
import { LIMIT_KINDS } from './limit-steps.js';
import type { Model } from './model.js';
import { OWN_IDS } from './real.js';
import { removal, SCHEDULE_KINDS } from './schedule-steps.js';
import type { Ending, Subject } from './subject.js';
import type { Batch, Letter, Outcome } from './terms.js';

const ERRORS = ['red', 'blue'];
// The hours of more mistakes could add up to a day of the model's.
const MOST_CLOCK_MISTAKES = 3;

const KINDS: Kind[] = [
  [12, drawSend],
  // The backlog of a paused campaign must not make other requests due.
  [
    12,
    (scene) => (scene.model.takeable().length < scene.model.inStage('waiting').length ? drawSend(scene) : undefined),
  ],
  [14, drawHandling],
  // A campaign ends only once its batches have, so seeds with campaigns handle more.
  [22, (scene) => (scene.features.campaigns ? drawHandling(scene) : undefined)],
  [5, drawRevoke],
  [6, drawClock],
  // Only time brings ticks, frees a window and ends a rest.
  [8, (scene) => (scene.features.throttles || scene.features.schedules ? drawClock(scene) : undefined)],
  [4, drawReplay],
  [1, drawRemoval],
  [1, ({ subject }) => purge(subject)],
  [3, ({ subject }) => flush(subject)],
  [1, ({ subject }) => setPaused(subject, true)],
  [8, ({ subject, model }) => (model.isPaused ? setPaused(subject, false) : undefined)],
  [12, ({ subject }) => (subject.clock.isFast ? setFast(subject, false) : undefined)],
];

// A schedule that skips must also fire again, which needs its last request to end and another day to come.
const TOWARDS_TICKS: Kind = [20, (scene) => drawHandling(scene) ?? drawClock(scene)];

export function drawStep(scene: Scene): Step {
  const { campaigns, throttles, schedules } = scene.features;
  const kinds = KINDS.concat(
    campaigns ? CAMPAIGN_KINDS : [],
    throttles ? LIMIT_KINDS : [],
    schedules ? [...SCHEDULE_KINDS, TOWARDS_TICKS] : [],
  );
  const draws = kinds.flatMap(([weight, draw]) => Array<typeof draw>(weight).fill(draw));
  return scene.random.pick(draws)(scene) ?? drawStep(scene);
}

/** The next step towards an empty task, if it is not empty yet. */
export function drainingStep(model: Model, subject: Subject): Step | undefined {
  if (subject.clock.isFast) return setFast(subject, false);
  if (model.isPaused) return setPaused(subject, false);
  if (model.schedules[0]) return removal(subject, model.schedules[0].name);
  if (model.batches[0]) return handling(subject, model.batches[0], [], 'return');
  const paused = model.campaigns.find(({ isPaused }) => isPaused);
  if (paused) return steering(subject, paused.name, {}, 'resume');
  if (model.requests.length + model.campaigns.length === 0) return undefined;
  return nextRound(model, subject) ?? advance(model, subject, 3);
}

function drawSend(scene: Scene): Step {
  const { random, subject } = scene;
  const isBulk = chance(random, 50);
  const sent = drawCalls(scene, isBulk ? random.between(1, 7) : random.pick([1, 1, 1, 2]), isBulk);
  return {
    text: `${isBulk ? 'delayMany' : 'applyAsync'} ${sent.map(show).join(' ')}`,
    real: () => subject.send(sent, isBulk),
    model: (model) => sent.map((call) => model.send(call)),
  };
}

function drawHandling({ random, model, subject, serial }: Scene): Step | undefined {
  if (model.batches.length === 0) return undefined;
  const batch = random.pick(model.batchesInOrder());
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
  // An id that Sheaf makes in a campaign is not known until a handler has seen it.
  const live = model.requests.filter(({ id }) => subject.ids.has(id));
  const isLive = live.length > 0 && chance(random, 60);
  const id = isLive ? random.pick(live).id : random.pick([...subject.ids.keys()]);
  return {
    text: `revoke ${id}`,
    real: () => subject.task.result(subject.ids.get(id) as string).revoke(),
    model: (model) => model.revoke(id),
  };
}

function drawClock({ random, model, subject }: Scene): Step | undefined {
  const { isFast, mistakes } = subject.clock;
  if (isFast) return undefined;
  // A worker that is stopping fires ticks until the batches of all seeds have ended, which this seed cannot know.
  if (model.schedules.length > 0 && model.workers.size > 0 && model.liveOptions().length === 0) return undefined;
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

function drawSelection({ random, features, model, subject }: Scene): {
  which: DeadLetterSelection;
  select(letter: Letter): boolean;
} {
  const kind = random.pick(['all', 'group', 'ids', ...(features.campaigns ? ['campaign', 'campaign', 'both'] : [])]);
  if (kind === 'all') return { which: 'all', select: () => true };
  const error = random.pick([...ERRORS, 'thrown']);
  if (kind === 'group') return { which: { group: `Error: ${error}` }, select: (letter) => letter.error === error };
  if (kind !== 'ids') {
    const campaign = random.pick([...NAMES, ...model.letters.flatMap(({ request }) => request.campaign ?? [])]);
    const isIn = selectedBy(model, campaign);
    if (kind === 'campaign') return { which: { campaign }, select: isIn };
    return {
      which: { campaign, group: `Error: ${error}` },
      select: (letter) => isIn(letter) && letter.error === error,
    };
  }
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

/** It removes requests a few at a time. */
function purge({ task }: Subject): Step {
  return { text: 'purge', real: () => task.purge(), model: (model) => model.purge(), hidesRequests: () => true };
}

function flush({ task }: Subject): Step {
  return { text: 'flush', real: () => task.flush(), model: (model) => model.flush() };
}

/**
 * No batch may be on its way while the clock moves. To the engine its worker would have been frozen for days, and the
 * model could not know on which day the batch counts against a limit, or the results of its expired requests begin.
 */
function advance(model: Model, subject: Subject, days: number): Step {
  const day = model.today + days;
  return {
    text: `the clock goes to day ${day}`,
    real: async () => ((await subject.advanceTo(day)) ? undefined : OVERTAKEN),
    model(model) {
      [model.dayBefore, model.today] = [model.today, day];
    },
    isAtomic: true,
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
