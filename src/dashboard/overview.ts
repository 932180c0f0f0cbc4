import type { App, TaskStatus } from '../index.js';
import { isAway, isNamed } from './reply.js';
import type { Overview, WorkerView } from './wire.js';

/** Reads the status of every task, the live workers and the schedules. */
export async function readOverview(app: App, readOnly: boolean): Promise<Overview> {
  const [names, schedules] = await Promise.all([app.taskNames(), readSchedules(app)]);
  const found = await Promise.all(names.map((name) => readStatus(app, name)));
  const statuses = found.filter((status) => 'workers' in status);
  return {
    nowMs: Date.now(),
    broker: app.brokerLabel,
    readOnly,
    tasks: statuses.map((status) => ({ ...status, workers: status.workers.length })),
    unreadable: found.filter((status) => 'reason' in status),
    workers: gatherWorkers(statuses),
    schedules,
  };
}

// One task that a newer Sheaf wrote must not hide the others.
async function readStatus(app: App, name: string): Promise<TaskStatus | Overview['unreadable'][number]> {
  try {
    return await app.taskNamed(name).status();
  } catch (error) {
    if (isAway(error)) throw error;
    return { name, reason: (error as Error).message };
  }
}

async function readSchedules(app: App): Promise<Overview['schedules']> {
  try {
    return (await app.schedules()).map(({ nextRun, lastRun, ...schedule }) => ({
      ...schedule,
      nextRunMs: nextRun.getTime(),
      lastRunMs: lastRun?.getTime() ?? null,
    }));
  } catch (error) {
    // They are stored with their tasks, so one unreadable task fails the listing.
    if (isNamed(error, 'FormatError')) return null;
    throw error;
  }
}

function gatherWorkers(statuses: TaskStatus[]): WorkerView[] {
  const workers = new Map<string, WorkerView>();
  for (const status of statuses) {
    for (const { startedAt, ...details } of status.workers) {
      const worker = workers.get(details.id) ?? { ...details, startedAtMs: startedAt.getTime(), tasks: [] };
      worker.tasks.push(status.name);
      workers.set(worker.id, worker);
    }
  }
  return [...workers.values()].sort((a, b) => a.hostname.localeCompare(b.hostname) || a.startedAtMs - b.startedAtMs);
}
