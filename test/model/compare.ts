// Compares what callers can read of the real task with the model. Each function throws at the first difference.
import { inspect, isDeepStrictEqual } from 'node:util';
import type { TaskStats } from 'sheaf';
import { named, progressOf, REFUSED } from './campaigns.js';
import { show } from './draw.js';
import { used } from './limits.js';
import type { Model } from './model.js';
import { Difference } from './rules.js';
import type { Subject } from './subject.js';
import type { Peek } from './terms.js';

export function compareStats(model: Model, { oldestWaiting, ...stats }: TaskStats): void {
  const [waiting, delayed, running] = (['waiting', 'delayed', 'running'] as const).map((s) => model.inStage(s).length);
  const hasOldest = model.inStage('waiting').some((request) => !model.campaignOf(request)?.isPaused);
  same('stats()', { ...stats, hasOldest: oldestWaiting !== null }, [
    { waiting, delayed, running, dead: model.letters.length, paused: model.isPaused, hasOldest },
  ]);
}

/** Compares `peek()` of every id that is known, and the dead letters. */
export async function compareRequests(model: Model, subject: Subject): Promise<void> {
  const ids = [...subject.ids.keys()];
  const [letters, peeks] = await Promise.all([subject.letters(), Promise.all(ids.map((id) => subject.peek(id)))]);
  const blank = { state: undefined, stage: undefined, dueDay: undefined, value: undefined, error: undefined };
  for (const [index, id] of ids.entries()) {
    const allowed = model.peeks(id).map((peek) => ({ ...blank, ...peek }));
    same(`peek() of ${id}`, peeks[index], allowed);
  }
  const expected = model.letters.map(({ request: { serial, id, campaign, retries }, hasSuffix, ...rest }) => {
    return { serial, id: subject.ids.get(id) + (hasSuffix ? '#' : ''), campaign, retries, ...rest };
  });
  same('the dead letters', letters, [expected.sort((one, other) => one.serial - other.serial)]);
}

/** Compares the progress and the results of every name that has been used, the list of campaigns, and the callbacks. */
export async function compareCampaigns(model: Model, subject: Subject): Promise<void> {
  const { names, callbacks } = subject.campaigns;
  if (names.size === 0) return;
  const [{ items }] = await Promise.all([
    subject.task.campaigns(),
    ...[...names].map((name) => compareCampaign(model, subject, name)),
  ]);
  const summary = ({ name, priority, round }: { name: string; priority: string; round: number }): string =>
    `${name}, ${priority}, round ${round}`;
  same('campaigns()', items.map(summary), [model.campaigns.map(summary).reverse()]);
  same('the callbacks', inAnyOrder(callbacks), [inAnyOrder(model.callbacks)]);
}

/** Compares what is used of a shared limit. Once that agrees, no worker holds a reservation. */
export async function compareLimit(model: Model, subject: Subject): Promise<void> {
  if (model.limit?.kind !== 'shared') return;
  const expected = Object.entries(used(model, undefined)).filter(([measure]) => measure in (model.limit?.rates ?? {}));
  same('what is used of the limit', await subject.usedOfLimit(), [Object.fromEntries(expected)]);
}

/** Compares the saved schedules, if a step has changed them. The list has those of every seed, so it is slow to read. */
export async function compareSchedules(before: Model, model: Model, subject: Subject): Promise<void> {
  if (isDeepStrictEqual(before.schedules, model.schedules)) return;
  const expected = model.schedules.map(({ name, overlap, nextDay, skipped }) => ({ name, overlap, nextDay, skipped }));
  same('schedules()', inAnyOrder(await subject.schedules.list()), [inAnyOrder(expected)]);
}

export function same(what: string, got: unknown, allowed: unknown[]): void {
  if (allowed.some((value) => isDeepStrictEqual(got, value))) return;
  throw new Difference(`${what}\n  engine: ${show(got)}\n  model:  ${allowed.map(show).join(' or ')}`);
}

async function compareCampaign(model: Model, { campaigns, ids }: Subject, name: string): Promise<void> {
  const campaign = named(model, name);
  const [progress, results] = await Promise.all([campaigns.progress(name), campaigns.results(name)]);
  same(`progress() of ${name}`, progress, [campaign ? progressOf(model, campaign) : REFUSED]);

  // A request whose id Sheaf made may end before any handler has seen that id.
  const known = new Set(ids.values());
  const spell = (id: string | undefined, { state, value, error }: Peek): string =>
    `${id && known.has(id) ? id : 'a made id'} ${show({ state, value, error })}`;
  const expected = campaign && [...campaign.outcomes].map(([id, peek]) => spell(ids.get(id), peek)).sort();
  const got = results === REFUSED ? results : results.map(([id, peek]) => spell(id, peek)).sort();
  same(`results() of ${name}`, got, [expected ?? REFUSED]);
}

function inAnyOrder(values: unknown[]): string[] {
  return values.map((value) => inspect(value, { sorted: true, breakLength: Infinity, compact: true })).sort();
}
