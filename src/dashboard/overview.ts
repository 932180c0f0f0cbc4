import type { App, CampaignSummary, LimitStatus, TaskStatus, WorkerStatus } from '../index.js';
import { isAway, isNamed } from './reply.js';
import type { Overview, TaskView, WorkerView } from './wire.js';

const MOST_CAMPAIGNS = 4;
const MOST_SCHEDULES = 30;

/** Reads every task's status, the live workers, the shared limits, and the first few campaigns and schedules. */
export async function readOverview(app: App, readOnly: boolean): Promise<Overview> {
  const [names, limits, schedules] = await Promise.all([
    app.taskNames(),
    unlessNewerFormat(readLimits(app)),
    unlessNewerFormat(app.schedules({ limit: MOST_SCHEDULES + 1 })),
  ]);
  const found = await Promise.all(names.map((name) => readStatus(app, name)));
  const statuses = found.filter((status) => 'workers' in status);
  return {
    campaigns: await readCampaigns(app, statuses),
    now: new Date(),
    broker: app.brokerLabel,
    readOnly,
    tasks: statuses.map(presentTask),
    unreadable: found.filter((status) => 'reason' in status),
    workers: gatherWorkers(statuses),
    limits,
    schedules: schedules && { items: schedules.slice(0, MOST_SCHEDULES), hasMore: schedules.length > MOST_SCHEDULES },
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

// A task or a limit that a newer Sheaf wrote can make a whole list unreadable. The rest of the overview still works.
function unlessNewerFormat<List>(reading: Promise<List>): Promise<List | null> {
  return reading.catch((error) => (isNamed(error, 'FormatError') ? null : Promise.reject(error)));
}

async function readLimits(app: App): Promise<LimitStatus[]> {
  return Promise.all((await app.limitNames()).map((name) => app.limitNamed(name).status()));
}

async function readCampaigns(app: App, statuses: TaskStatus[]): Promise<CampaignSummary[]> {
  const pages = await Promise.all(
    statuses
      .filter(({ campaigns }) => campaigns.active > 0)
      .map(({ name }) => app.taskNamed(name).campaigns({ active: true, limit: MOST_CAMPAIGNS })),
  );
  const newestFirst = pages.flatMap(({ items }) => items).sort((a, b) => Number(b.createdAt) - Number(a.createdAt));
  return newestFirst.slice(0, MOST_CAMPAIGNS);
}

function presentTask({ workers, ...status }: TaskStatus): TaskView {
  return { ...status, workers: workers.length, stuckWorkers: workers.filter(({ stuck }) => stuck.length > 0).length };
}

function gatherWorkers(statuses: TaskStatus[]): WorkerView[] {
  const workers = new Map<string, WorkerStatus & { tasks: string[] }>();
  for (const status of statuses) {
    for (const details of status.workers) {
      const worker = workers.get(details.id) ?? { ...details, tasks: [] };
      worker.tasks.push(status.name);
      workers.set(worker.id, worker);
    }
  }
  return [...workers.values()].sort(
    (a, b) => a.hostname.localeCompare(b.hostname) || Number(a.startedAt) - Number(b.startedAt),
  );
}
