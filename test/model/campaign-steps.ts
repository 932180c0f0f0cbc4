// The random steps on campaigns, which join those of steps.ts in the seeds that have campaigns.
import { type Action, add, named, steer } from './campaigns.js';
import { chance, drawCalls, drawPriority, type Kind, type Scene, type Step, show } from './draw.js';
import type { Subject } from './subject.js';
import type { Campaign, CampaignOptions } from './terms.js';

// The last is spelled differently in an id.
export const NAMES = ['spring', 'fall', '5%/off'];

const isRunning = ({ endedDay }: Campaign): boolean => endedDay === undefined;

export const CAMPAIGN_KINDS: Kind[] = [
  [16, drawAdd],
  [5, (scene) => drawSteering(scene, 'seal', ({ endsAs }) => !endsAs)],
  [4, (scene) => drawSteering(scene, 'pause', isRunning)],
  [4, (scene) => drawSteering(scene, 'resume', ({ isPaused }) => isPaused)],
  [3, (scene) => drawSteering(scene, 'cancel', isRunning)],
];

export function steering(subject: Subject, name: string, options: CampaignOptions, action: Action): Step {
  return {
    text: `${action} ${name} ${show(options)}`,
    real: () => subject.campaigns.steer(name, options, action),
    model: (model) => steer(model, name, options, action),
  };
}

function drawAdd(scene: Scene): Step {
  const { random, model, subject } = scene;
  const open = NAMES.filter((name) => !named(model, name)?.endsAs);
  const name = random.pick([...NAMES, ...open, ...open, ...open]);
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
  const names = chance(random, 15) ? NAMES : model.campaigns.filter(isChanged).map(({ name }) => name);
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
