// What the writer of a fixture and the tests that open it agree on.
import { brotliCompressSync, brotliDecompressSync } from 'node:zlib';
import type { Redis } from 'ioredis';
import type { App, BatchesOptions, CeleryOptions, State, TaskStats } from 'sheaf';

export const DAY_MS = 86_400_000;
/** The wait of the requests that are still delayed when the store is opened. */
export const LONG_WAIT_MS = 30 * DAY_MS;
export const RESULT_EXPIRES_MS = 365 * DAY_MS;

/** A value of each kind that needs a tag, and others that a careless decoder would change. */
export const RICH = {
  at: new Date('2020-02-29T12:00:00.123Z'),
  big: 2n ** 70n,
  bytes: Buffer.from([0, 9, 10, 255]),
  holes: [undefined, [], {}],
  exact: 0.1 + 0.2,
  text: 'tab\t newline\n "relay":true é 🌾',
};

/** A request's first argument is its label, such as "ann 2". The label's first word is its key. */
const groupBy = ({ args }: { args: unknown[] }): string => String(args[0]).replace(/ .*/, '');

const OPTIONS = {
  waiting: { flushEvery: 20 },
  delayed: {},
  'returned: é': {},
  keyed: { groupBy, exclusive: true, flushEvery: 3 },
  partitioned: { groupBy },
  checkpointed: { trackStarted: true },
  'checkpointed-late': { acksLate: true },
  orphaned: {},
  'orphaned-late': { acksLate: true },
  results: {},
  revoked: {},
  letters: {},
  paused: {},
  limited: { flushEvery: 5, rateLimit: { requests: '5/h' } },
  scheduled: {},
  large: { flushEvery: 50, acksLate: true },
  'large-keyed': { groupBy, flushEvery: 50 },
  relayed: {},
  'handed-over': { flushEvery: 5, maxWaiting: 5 },
} satisfies Record<string, BatchesOptions<unknown[]>>;

export type TaskName = keyof typeof OPTIONS;
export const TASK_NAMES = Object.keys(OPTIONS) as TaskName[];

export function optionsOf(task: TaskName): BatchesOptions<unknown[]> {
  return { flushEvery: 10, flushInterval: 0, ...OPTIONS[task] };
}

export function addSchedule(app: App): void {
  app.schedule('each second', { task: 'scheduled', args: ['tick'], every: 1 });
}

export const CELERY_QUEUE = 'from-python';

/** Celery's broker and backend share the store's Redis. */
export function celeryOptions(broker: string, backend = broker): CeleryOptions {
  return { broker, backend, queues: [CELERY_QUEUE] };
}

/** What must become of some requests. */
export interface Expectation {
  /** Their state when the store is opened. It is left out where a lost worker's lease decides it. */
  opens?: State;
  /** Their state once workers have run all that they may. */
  ends: State;
  /** The `name` of the error that they end with. */
  error?: string;
  /** Whether they run at once, or later: after a resume, a rate limit's window, or `LONG_WAIT_MS`. */
  runs: 'now' | 'later' | 'never';
  /** Those of a task with the same `line` run in the order of the manifest. */
  line?: string;
}

/** Requests that were sent together. Their labels are `name` and a count from 0, and a handler's result is the label. */
export interface Cohort extends Expectation {
  task: TaskName;
  name: string;
  ids: string[];
}

export const labelsOf = ({ name, ids }: Pick<Cohort, 'name' | 'ids'>): string[] => ids.map((_, at) => `${name} ${at}`);

/** The tasks whose counts depend on when a lost worker is noticed, or on when a revoked request is dropped. */
const UNSETTLED: readonly TaskName[] = [
  'keyed',
  'partitioned',
  'checkpointed',
  'checkpointed-late',
  'orphaned',
  'orphaned-late',
  'large',
  'revoked',
];

/** What the public API says of a store that no worker serves, as JSON. */
export async function describeStore(app: App): Promise<Record<string, unknown>> {
  const stats: Record<string, Omit<TaskStats, 'oldestWaiting'>> = {};
  for (const name of TASK_NAMES.filter((task) => !UNSETTLED.includes(task))) {
    const { waiting, delayed, running, dead, paused } = await app.taskNamed(name).stats();
    stats[name] = { waiting, delayed, running, dead, paused };
  }
  const { deadLetters } = app.taskNamed('letters');
  // Which of an id's letters has the plain id is the release's own choice.
  const letters = (await deadLetters.list()).items.map((letter) => {
    const { id, args, kwargs, headers, error, group, retries, enqueuedAt, failedAt, mayHaveRun } = letter;
    return {
      id: id.replace(/#.*/, ''),
      args,
      kwargs,
      headers,
      error,
      group,
      retries,
      enqueuedAt,
      failedAt,
      mayHaveRun,
    };
  });
  const description = {
    tasks: await app.taskNames(),
    stats,
    letters,
    letterGroups: await deadLetters.groups(),
    history: (await app.taskNamed('results').history()).filter(({ batches }) => batches > 0),
    schedules: await app.schedules(),
  };
  return JSON.parse(JSON.stringify(description));
}

/** The manifest of a fixture. */
export interface Manifest {
  savedAtMs: number;
  cohorts: Cohort[];
  /** What the release that wrote the store said of it, through `describeStore`. */
  description: Record<string, unknown>;
}

/** A key, the lifetime that it had left (0 for no end), and its DUMP, compressed and in base64. */
export type StoredKey = [key: string, ttlMs: number, dump: string];

export async function dumpKeys(client: Redis): Promise<StoredKey[]> {
  const dump = async (key: string): Promise<StoredKey[]> => {
    const [ttlMs, payload] = await Promise.all([client.pttl(key), client.dumpBuffer(key)]);
    return payload ? [[key, Math.max(ttlMs, 0), brotliCompressSync(payload).toString('base64')]] : [];
  };
  return (await Promise.all((await client.keys('*')).sort().map(dump))).flat();
}

export async function restoreKeys(client: Redis, keys: readonly StoredKey[]): Promise<void> {
  await Promise.all(
    keys.map(([key, ttlMs, dump]) => client.restore(key, ttlMs, brotliDecompressSync(Buffer.from(dump, 'base64')))),
  );
}
