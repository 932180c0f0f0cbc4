// The calls of an operator that take several steps, or reach past the task's own keys.
import { setTimeout as sleep } from 'node:timers/promises';
import { aboutTask, SheafError } from '../batch/errors.js';
import type { Broker } from '../store/broker.js';
import { callBackNow } from '../store/campaigns.js';
import type { Values } from '../store/contract.js';
import { KEYS } from '../store/format.js';
import { PACING, steerLimit } from '../store/limits.js';
import * as scripts from '../store/scripts.js';
import type { TaskStore } from '../store/task-store.js';
import { newCallerId } from './producer.js';

/** Purges a task, or one key of it, and gives how many requests that ended. */
export async function purge(
  broker: Broker,
  store: TaskStore,
  scope: Pick<Values<typeof scripts.purge.args>, 'rule' | 'buffer'>,
): Promise<number> {
  const call = { caller: newCallerId(), resultMs: broker.settings.resultExpiresMs, ...scope };
  let [total, number] = [0, 0];
  let cursor: string | undefined;
  do {
    const step = await store.run(scripts.purge, { ...call, number: ++number, cursor }, { replicated: true });
    if (step.hasCallback) await callBackNow(broker, store);
    if (step.waitMs) await sleep(step.waitMs);
    total += step.count;
    cursor = step.cursor;
  } while (cursor);
  return total;
}

const OBSTACLES: Record<scripts.Obstacle, string> = {
  workers: 'a worker serves it. Stop that worker, or take the task out of its code',
  requests: 'it has requests that have not ended. Let a worker end them, or purge them',
  letters: 'it has dead letters. Replay or remove them',
  campaigns: 'it has a campaign that has not ended. Seal or cancel it',
  schedules: 'it has saved schedules. Remove them',
  outbox: 'a callback or an outcome of it is not delivered yet. Start one of its workers for a moment',
};

/** Removes an empty task that no worker serves. */
export async function forget(broker: Broker, store: TaskStore): Promise<void> {
  const names = Object.values(KEYS).filter((name) => !name.endsWith(':'));
  for (let hasMore = true; hasMore; ) {
    const step = await store.run(scripts.forgetTask, { names }, { replicated: true });
    if (step.refusal) throw new SheafError(`${aboutTask(store.name)} cannot be forgotten: ${OBSTACLES[step.refusal]}.`);
    hasMore = step.hasMore;
  }
  await broker.unlistTask(store.name);
  // The list is in another slot, and a caller or a worker may have brought the task back meanwhile.
  if (await store.connection.request((client) => client.exists(store.base + KEYS.meta)))
    await broker.listTask(store.name);
}

/** Ends the rest of one key; or of a task, and of the limits that it shares. */
export async function endThrottle(broker: Broker, store: TaskStore, buffer: string | undefined): Promise<void> {
  const { sharedLimits } = await store.run(scripts.endThrottle, { buffer }, { replicated: true });
  for (const name of sharedLimits) await changeLimit(broker, name, { action: 'endThrottle' });
}

/** Changes a shared limit, and has the tasks that wait for it ask again. */
export async function changeLimit(broker: Broker, name: string, change: Values<typeof steerLimit.args>): Promise<void> {
  const { waiting } = await broker.limitStore(name).run(steerLimit, change, { replicated: true });
  await askAgain(broker, waiting);
}

/** Has tasks ask their shared limits again, though they were told to wait. */
export async function askAgain(broker: Broker, askers: readonly string[]): Promise<void> {
  await Promise.all(tasksOf(askers).map((task) => broker.store(task).run(scripts.steer, { action: 'ask' })));
}

/** The tasks behind the names in a shared limit's queue. */
export function tasksOf(askers: readonly string[]): string[] {
  return [...new Set(askers.map((name) => (name.endsWith(PACING) ? name.slice(0, -PACING.length) : name)))].sort();
}
