import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { App, Batch, BatchesOptions, Priority, Request } from 'sheaf';
import { type Note, nowMs } from './journal.js';
import { KEY_LIMITED, KEYS, ratesOf, SHARED, type Speeds } from './rates.js';

/** Each request has one argument, its number, which is also its result. */
export type Args = [number: number];
type Requests = Request<Args, number>[];
type Changes = Omit<BatchesOptions<Args>, 'resultSchema'>;

/** How the requests are shared between the tasks. */
export const SHARES = {
  plain: 2,
  batch: 5,
  delayed: 2,
  retried: 2,
  keyed: 3,
  exclusive: 2,
  turns: 2,
  regrouped: 2,
  limited: 1,
  split: 2,
  flaky: 2,
  purged: 2,
  mail: 3,
  reset: 1,
  webhook: 3,
  latest: 2,
  'latest-keyed': 2,
};

/** The tasks whose requests have collapse keys. */
export const COLLAPSING = ['latest', 'latest-keyed'];

/** The schedules in code, and those that are saved. */
export const SCHEDULES = ['every', 'cron', 'saved', 'skipping'];

// One batch in this many is throttled, of the tasks whose handlers do that.
const THROTTLE_EVERY = 12;
const REST_MS = 200;

/** What differs between the versions of the tasks that workers are deployed with. Each cron is due every second. */
export const VERSIONS = [
  { flushEvery: 100, perKey: 25, flushInterval: 0.1, hasKeys: true, cron: '* * * * * *' },
  { flushEvery: 30, perKey: 4, flushInterval: 0.05, hasKeys: false, cron: '*/1 * * * * *' },
  { flushEvery: 250, perKey: 10, flushInterval: 0.3, hasKeys: true, cron: '0-59 * * * * *' },
];

/** The `name` of the error with which some requests of the task "flaky" fail once. */
export const PLANNED_ERROR = 'PlannedError';

/** What a worker's tasks are defined with. */
export interface Deploy {
  version: (typeof VERSIONS)[number];
  acksLate: boolean;
  /** A folder with a file for each request that has had its planned failure. */
  failures: string;
  speeds: Speeds;
}

/** The countdown that a request is sent with. */
export function countdownOf(task: string, number: number): number | undefined {
  if (task === 'delayed') return (number % 10) / 10;
  return task === 'purged' ? number % 3 : undefined;
}

/** The collapse key that a request is sent with. Most versions of a key differ in their `groupBy` key. */
export function collapseKeyOf(task: string, number: number): number | undefined {
  return COLLAPSING.includes(task) ? number % 7 : undefined;
}

/** The priority of a task's requests, unless their call or their campaign has one. */
export function defaultPriorityOf(task: string): Priority {
  return task === 'reset' ? 'high' : 'normal';
}

const numberOf = ({ args }: { args: Args }): number => args[0];
const groupBy = (request: { args: Args }): string => `key${numberOf(request) % KEYS.length}`;

/** Defines the tasks of `SHARES`, and the schedules in code. Left alone or replayed, every request succeeds in the end. */
export function defineWorkload(app: App, { version, acksLate, failures, speeds }: Deploy, note: Note): void {
  const { flushEvery, flushInterval, perKey, hasKeys, cron } = version;
  const noteFailing = (requests: Requests): void =>
    note('ran', { atMs: nowMs(), requests: requests.map((request) => [numberOf(request), request.retries]) });
  const noteCampaigns = (
    requests: readonly Pick<Request<Args>, 'id' | 'args' | 'campaign'>[],
    batch?: string,
  ): void => {
    for (const campaign of new Set(requests.flatMap((request) => request.campaign ?? []))) {
      const own = requests.filter((request) => request.campaign === campaign);
      note('held', { atMs: nowMs(), campaign, batch, requests: own.map((request) => [numberOf(request), request.id]) });
    }
  };
  // Work takes a while, so that faults find batches running.
  const work = async (requests: Requests, atMs = nowMs()): Promise<void> => {
    note('ran', { atMs, requests: requests.map((request) => [numberOf(request), 'last']) });
    await sleep(Math.min(requests.length, 30));
    for (const request of requests) request.resolve(numberOf(request));
  };
  const workAfterRetries = async (requests: Requests): Promise<void> => {
    const fails = (request: Request<Args>): boolean => request.retries < numberOf(request) % 3;
    noteFailing(requests.filter(fails));
    for (const request of requests.filter(fails)) request.retry({ error: new Error('not yet') });
    await work(requests.filter((request) => !fails(request)));
  };

  let lockCount = 0;
  const alone = async (lock: string, run: () => Promise<void>, tickId?: string): Promise<void> => {
    const batch = lockCount++;
    note('locked', { atMs: nowMs(), batch, lock, tickId });
    await run();
    note('unlocked', { atMs: nowMs(), batch });
  };
  const define = (
    name: string,
    changes: Changes,
    handler: (requests: Requests, batch: Batch, calledAtMs: number) => Promise<void> = (requests) => work(requests),
  ): void => {
    const options = { flushEvery, flushInterval, acksLate, retryDelay: 0.1, ...changes };
    app.batches<Args, number>(name, options, async (requests, batch) => {
      const calledAtMs = nowMs();
      noteCampaigns(requests, batch.id);
      // A version without `groupBy` still runs what another has filed under a key.
      const isKeyed = options.groupBy !== undefined || batch.key !== undefined;
      if (isKeyed && requests.some((request) => groupBy(request) !== batch.key)) throw new Error('a batch mixes keys');
      if (!options.exclusive) return handler(requests, batch, calledAtMs);
      await alone(`${name} ${batch.key ?? ''}`.trim(), () => handler(requests, batch, calledAtMs));
    });
  };

  /** Defines a task whose handler notes each start, and at times throttles the task or its key in place of working. */
  const defineThrottling = (task: string, changes: Changes, handler: (requests: Requests) => Promise<void>): void => {
    let starts = 0;
    define(task, changes, async (requests, batch, atMs) => {
      note('started', { atMs, task, batch: batch.id, key: batch.key, numbers: requests.map(numberOf) });
      if (++starts % THROTTLE_EVERY !== 0) return handler(requests);
      const key = starts % (3 * THROTTLE_EVERY) === 0 ? undefined : batch.key;
      const fromMs = nowMs();
      await batch.throttle(REST_MS / 1000, { key: key !== undefined });
      note('throttled', { task, key, fromMs, toMs: nowMs(), untilMs: fromMs + REST_MS });
    });
  };

  app.task<Args, number>('plain', { acksLate }, function (number) {
    noteCampaigns([this.request]);
    note('ran', { atMs: nowMs(), requests: [[number, 'last']] });
    return number;
  });

  define('batch', {}, async (requests, { checkpoint, signal }) => {
    const fromMs = nowMs();
    const half = requests.splice(0, requests.length / 2);
    await work(half, fromMs);
    await checkpoint();
    if (!signal.aborted) note('checkpointed', { fromMs, toMs: nowMs(), numbers: half.map(numberOf) });
    await work(requests, fromMs);
  });

  const keysOfSome = hasKeys ? { groupBy } : {};
  define('delayed', { trackStarted: true });
  define('retried', {}, workAfterRetries);
  define('keyed', { ...keysOfSome, flushEvery: perKey });
  define('exclusive', { exclusive: true });
  define('turns', { groupBy, exclusive: true, flushEvery: perKey }, workAfterRetries);
  define('regrouped', { ...keysOfSome, exclusive: true }, workAfterRetries);
  define('limited', { rateLimit: { requests: '1000/s' } });
  define('purged', {});

  const rateLimit = app.limit(SHARED.name, { ...ratesOf(speeds.shared), reserve: SHARED.reserve });
  defineThrottling('mail', { rateLimit, flushEvery: perKey }, work);
  defineThrottling('reset', { rateLimit, flushEvery: perKey, priority: defaultPriorityOf('reset') }, work);
  defineThrottling(KEY_LIMITED, { groupBy, keyLimit: ratesOf(speeds.perKey), flushEvery: perKey }, work);
  defineThrottling('latest', {}, workAfterRetries);
  defineThrottling('latest-keyed', { groupBy, flushEvery: perKey }, workAfterRetries);

  // All or nothing, like a transaction: a call that throws has done no work.
  define('split', { splitOnError: true, autoRetry: true }, async (requests) => {
    if (requests.some((request) => numberOf(request) % 97 === 0 && request.retries === 0)) throw new Error('bad row');
    await work(requests);
  });

  // A replayed request looks new, so a file tells it from its first attempt.
  define('flaky', {}, async (requests) => {
    const fileOf = (request: Request<Args>): string => join(failures, String(numberOf(request)));
    const failing = requests.filter((request) => numberOf(request) % 5 === 0 && !existsSync(fileOf(request)));
    noteFailing(failing);
    for (const request of failing) {
      writeFileSync(fileOf(request), '');
      request.reject(Object.assign(new Error('it fails once'), { name: PLANNED_ERROR }));
    }
    await work(requests.filter((request) => !failing.includes(request)));
  });

  // Never acksLate, so a tick that is seen twice was fired twice.
  const tick = app.task('tick', {}, async function () {
    const { schedule, scheduledAt } = this.request.headers;
    note('tick', { schedule: String(schedule), scheduledAt: Number(scheduledAt) });
    // It outlasts the time to its next tick.
    if (schedule === 'skipping') await alone('the skipping schedule', () => sleep(400), this.request.id);
  });
  app.schedule('every', { task: tick, every: 0.25 });
  app.schedule('cron', { task: tick, cron });
}

/** Saves two schedules, as every worker does when it starts. Some versions save them with another call. */
export async function saveSchedules(app: App, { version }: Deploy): Promise<void> {
  const options = { task: 'tick', every: 0.25, priority: version.hasKeys ? 'normal' : 'high' } as const;
  await app.saveSchedule('saved', options);
  await app.saveSchedule('skipping', { ...options, overlap: 'skip' });
}
