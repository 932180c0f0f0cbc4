// The random steps on campaigns, which join those of steps.ts in the seeds that have campaigns.
import { type Action, add, named, selectedBy, steer } from './campaigns.js';
import { chance, drawCalls, drawPriority, type Kind, type Scene, type Step, show } from './draw.js';
import type { Model } from './model.js';
import type { Subject } from './subject.js';
import type { Campaign, CampaignOptions } from './terms.js';

// The last is spelled differently in an id.
export const NAMES = ['spring', 'fall', '5%/off'];

export const CAMPAIGN_KINDS: Kind[] = [
  [16, drawAdd],
  [10, drawAddToPaused],
  [5, (scene) => drawSteering(scene, 'seal', ({ endsAs }) => !endsAs)],
  [5, (scene) => drawSteering(scene, 'pause', (campaign) => has(scene.model, campaign, 'waiting'))],
  [3, (scene) => drawSteering(scene, 'pause', ({ endsAs }) => !endsAs)],
  [4, (scene) => drawSteering(scene, 'resume', ({ isPaused }) => isPaused)],
  [1, (scene) => drawSteering(scene, 'cancel', ({ endedDay }) => endedDay === undefined)],
  [4, (scene) => drawSteering(scene, 'cancel', (campaign) => has(scene.model, campaign, 'running'))],
  [20, ({ model, subject }) => nextRound(model, subject)],
];

export function steering(subject: Subject, name: string, options: CampaignOptions, action: Action): Step {
  return {
    text: `${action} ${name} ${show(options)}`,
    real: () => subject.campaigns.steer(name, options, action),
    model: (model) => steer(model, name, options, action),
  };
}

/** Replays the dead letters of a campaign that has ended, if there is one with letters that can run again. */
export function nextRound(model: Model, subject: Subject): Step | undefined {
  const campaign = model.letters
    .map(({ request, superseded }) => (superseded ? undefined : model.campaignOf(request)))
    .find((campaign) => campaign?.endedDay !== undefined && campaign.endsAs !== 'cancelled')?.name;
  if (campaign === undefined) return undefined;
  return {
    text: `replay all of ${campaign}`,
    real: () => subject.task.deadLetters.retry({ campaign }, { includeMayHaveRun: true }),
    model: (model) => model.replay(model.letters.filter(selectedBy(model, campaign)), true),
  };
}

function drawAdd(scene: Scene): Step {
  const { random, model } = scene;
  const open = NAMES.filter((name) => !named(model, name)?.endsAs);
  return drawAddTo(scene, random.pick([...NAMES, ...open, ...open, ...open]));
}

function drawAddToPaused(scene: Scene): Step | undefined {
  const paused = scene.model.campaigns.find(({ isPaused, endsAs }) => isPaused && !endsAs);
  return paused && drawAddTo(scene, paused.name);
}

function drawAddTo(scene: Scene, name: string): Step {
  const { random, subject } = scene;
  const options = drawOptions(scene, name);
  const drawn = drawCalls(scene, random.between(0, 7), true);
  const calls = drawn.map((call) => ({ ...call, id: `${name}/${call.id}`, campaign: name }));
  return {
    text: `add to ${name} ${show(options)}: ${calls.map(show).join(' ')}`,
    real: () => subject.campaigns.add(name, options, calls),
    model: (model) => add(model, name, options, calls),
  };
}

/** Mostly acts on a campaign that the action would change, and sometimes on any name. */
function drawSteering(scene: Scene, action: Action, isChanged: (campaign: Campaign) => boolean): Step | undefined {
  const { random, model, subject } = scene;
  const names = chance(random, 10) ? NAMES : model.campaigns.filter(isChanged).map(({ name }) => name);
  if (names.length === 0) return undefined;
  const name = random.pick(names);
  return steering(subject, name, action === 'seal' ? drawOptions(scene, name) : {}, action);
}

/** For a campaign that exists, they are mostly some of its own. */
function drawOptions({ random, features, model }: Scene, name: string): CampaignOptions {
  const some = <Value>(percent: number, value: Value): Value | undefined =>
    chance(random, percent) ? value : undefined;
  const stored = named(model, name);
  if (stored && chance(random, 88)) {
    const { owner, priority, abandonDays } = stored;
    return { owner: some(50, owner), priority: some(50, priority), abandonDays: some(50, abandonDays) };
  }
  return {
    owner: some(80, random.pick(['pat', 'sam'])),
    priority: drawPriority(random, features, 40),
    abandonDays: some(75, random.pick([1, 2, 4, 6])),
  };
}

function has(model: Model, campaign: Campaign, stage: 'waiting' | 'running'): boolean {
  return model.inStage(stage).some((request) => model.campaignOf(request) === campaign);
}
