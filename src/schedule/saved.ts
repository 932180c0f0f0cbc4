// Saves and removes schedules. Each is stored in the keys of its task, so that firing a tick is one atomic step. A caller
// gives only a name to remove one, so a separate list says which task each name belongs to.
import { encodeValue } from '../batch/codec.js';
import type { Broker } from '../store/broker.js';
import * as scripts from '../store/scripts.js';
import { encodeSpec } from './listing.js';
import type { Schedule } from './options.js';

/** The list of names, and also the channel on which workers hear of a save. */
export const namesKey = ({ settings }: Broker): string => `${settings.prefix}:schedules`;

// The list is in another Cluster slot than the schedules, so no script can change both, and a call may be interrupted or
// overlap another. To keep every saved schedule listed, a save lists its name both before and after, and a removal
// checks afterwards that the schedule has not been saved again.
function list(broker: Broker, name: string, task: string): Promise<unknown> {
  return broker.connection.request((client) => client.zadd(namesKey(broker), 0, `${name}\t${task}`));
}

async function tasksListing(broker: Broker, name: string): Promise<string[]> {
  const members = await broker.connection.request((client) =>
    client.zrangebylex(namesKey(broker), `[${name}\t`, `(${name}\n`),
  );
  return members.map((member) => member.slice(name.length + 1));
}

async function isSavedIn(broker: Broker, name: string, task: string): Promise<boolean> {
  return (await broker.store(task).run(scripts.hasSchedule, { name })).isSaved;
}

async function removeFrom(broker: Broker, name: string, task: string): Promise<boolean> {
  const { wasSaved } = await broker.store(task).run(scripts.removeSchedule, { name }, { replicated: true });
  await broker.connection.request((client) => client.zrem(namesKey(broker), `${name}\t${task}`));
  if (await isSavedIn(broker, name, task)) await list(broker, name, task);
  return wasSaved;
}

/** Saves a schedule, in the place of any that is saved under its name. */
export async function saveSchedule(broker: Broker, schedule: Schedule): Promise<void> {
  const { name, task, timetable, call } = schedule;
  const texts = {
    spec: encodeSpec(schedule),
    timetable: JSON.stringify(timetable),
    call: encodeValue(call ?? null, 'args'),
  };
  for (const other of await tasksListing(broker, name)) if (other !== task) await removeFrom(broker, name, other);
  await list(broker, name, task);
  await broker
    .store(task)
    .run(scripts.saveSchedule, { name, task, channel: namesKey(broker), ...texts }, { replicated: true });
  await list(broker, name, task);
  await broker.listTask(task);

  // Overlapping calls may have saved this name under several tasks. Each of those calls keeps the first, by task name.
  let isKept = false;
  const listing = await tasksListing(broker, name);
  for (const other of listing.length > 1 ? listing : []) {
    if (isKept) await removeFrom(broker, name, other);
    else isKept = await isSavedIn(broker, name, other);
  }
}

/** Removes a saved schedule, and gives whether there was one. */
export async function removeSchedule(broker: Broker, name: string): Promise<boolean> {
  let wasSaved = false;
  for (const task of await tasksListing(broker, name)) wasSaved = (await removeFrom(broker, name, task)) || wasSaved;
  return wasSaved;
}
