// The random steps on saved schedules. Their ticks come with the steps of the clock.
import { chance, drawPriority, KEYS, type Kind, type Scene, type Step, show } from './draw.js';
import { remove, save } from './schedules.js';
import type { Subject } from './subject.js';
import type { ScheduleOptions } from './terms.js';

const NAMES = ['digest', 'report'];

export const SCHEDULE_KINDS: Kind[] = [
  [40, (scene) => (scene.model.schedules.length === 0 ? drawSave(scene) : undefined)],
  [5, drawSave],
  [1, ({ random, subject }) => removal(subject, random.pick(NAMES))],
];

export function removal(subject: Subject, name: string): Step {
  return {
    text: `remove the schedule ${name}`,
    real: () => subject.schedules.remove(name),
    model: (model) => remove(model, name),
  };
}

function drawSave({ random, features, model, subject, serial }: Scene): Step {
  const name = random.pick(NAMES);
  const saved = model.schedules.find((schedule) => schedule.name === name);
  const drawn: ScheduleOptions = {
    name,
    serial,
    key: random.pick(KEYS),
    periodDays: random.pick([1, 1, 1, 2, 3]),
    overlap: random.pick(['allow', 'skip', 'skip']),
    priority: drawPriority(random, features, 40),
  };
  const options = saved && chance(random, 40) ? saved : drawn;
  return {
    text: options === saved ? `save the schedule ${name} unchanged` : `save the schedule ${show(options)}`,
    real: () => subject.schedules.save(options),
    model: (model) => save(model, options),
  };
}
