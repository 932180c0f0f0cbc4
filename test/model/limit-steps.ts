// The random steps that override a limit, throttle, or act on one key.
import { chance, drawRates, KEYS, type Kind, type Scene, type Step, show } from './draw.js';
import { rest, WHOLE_TASK } from './limits.js';
import type { Request } from './terms.js';

export const LIMIT_KINDS: Kind[] = [
  [5, drawOverride],
  [7, drawThrottle],
  [4, drawKeyFlush],
  [3, drawKeyPurge],
];

function drawOverride({ random, features: { limit }, model, subject }: Scene): Step | undefined {
  if (!limit || limit.kind === 'task' || model.workers.size === 0) return undefined;
  const scope = limit.kind === 'key' ? random.pick(KEYS) : WHOLE_TASK;
  // It keeps to the code's measures and window, since a new one would count only from when it is first used.
  const measures = (['requests', 'batches'] as const).filter((measure) => limit.rates[measure]);
  const ends = chance(random, model.overrides.has(scope) ? 50 : 10);
  const rates = ends ? null : drawRates(random, random.pick([measures, [random.pick(measures)]]));
  return {
    text: `set the limit of ${scope} to ${show(rates)}`,
    real: () => subject.override(limit, scope, rates),
    model(model) {
      if (rates) model.overrides.set(scope, rates);
      else model.overrides.delete(scope);
    },
  };
}

function drawThrottle({ random, features, model, subject }: Scene): Step | undefined {
  if (model.batches.length === 0) return undefined;
  const batch = random.pick(model.batchesInOrder());
  const isForKey = features.keyedPercent === 100 && chance(random, 65);
  const days = random.pick([1, 1, 2]);
  return {
    text: `in the batch [${batch.serials}]: throttle ${isForKey ? 'its key' : 'the task'} for ${days} days, return`,
    real: () => subject.throttle(batch.id, days, isForKey),
    model(model) {
      rest(model, isForKey ? String(batch.key) : WHOLE_TASK, days);
      model.endBatch(batch.id, { kind: 'release' });
    },
  };
}

function drawKeyFlush(scene: Scene): Step | undefined {
  const key = drawKey(scene);
  if (key === undefined) return undefined;
  return {
    text: `flush the key ${key}`,
    real: () => scene.subject.task.flush({ key }),
    model: (model) => model.flush(key),
  };
}

function drawKeyPurge(scene: Scene): Step | undefined {
  const { model, subject, hasSlotsToSpare } = scene;
  const key = drawKey(scene);
  // The count has only what has reached the key, which the model does not know of requests that cannot move.
  if (key === undefined || model.isPaused || !hasSlotsToSpare) return undefined;
  const isStuck = (request: Request): boolean => model.campaignOf(request)?.isPaused === true;
  // A tick's delayed request would end as it falls due, in a race with the next tick, which may skip for it.
  const isLastTick = ({ id }: Request): boolean => model.schedules.some(({ lastId }) => lastId === id);
  const inDoubt = [...model.inStage('waiting').filter(isStuck), ...model.inStage('delayed').filter(isLastTick)];
  if (inDoubt.some((request) => request.key === key)) return undefined;
  return {
    text: `purge the key ${key}`,
    real: () => subject.task.purge({ key }),
    model: (model) => model.purgeKey(key),
    hidesRequests: () => true,
  };
}

/** Gives a key, if the task is known to have `groupBy` on every worker. */
function drawKey({ random, features, model }: Scene): string | undefined {
  return features.keyedPercent === 100 && model.workers.size > 0 ? random.pick(KEYS) : undefined;
}
