import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { App, Batch, BatchesOptions, Request } from 'sheaf';
import { type Note, nowMs } from './journal.js';

/** Each request has one argument, its number, which is also its result. */
export type Args = [number: number];
type Requests = Request<Args, number>[];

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
};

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
}

/** The countdown that a request is sent with. */
export function countdownOf(task: string, number: number): number | undefined {
  if (task === 'delayed') return (number % 10) / 10;
  return task === 'purged' ? number % 3 : undefined;
}

const numberOf = ({ args }: { args: Args }): number => args[0];
const groupBy = (request: { args: Args }): string => `key${numberOf(request) % 5}`;

/** Defines the tasks of `SHARES`, and two schedules. Left alone or replayed, every request succeeds in the end. */
export function defineWorkload(app: App, { version, acksLate, failures }: Deploy, note: Note): void {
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
  const define = (
    name: string,
    changes: Omit<BatchesOptions<Args>, 'resultSchema'>,
    handler: (requests: Requests, batch: Batch) => Promise<void> = (requests) => work(requests),
  ): void => {
    const options = { flushEvery, flushInterval, acksLate, retryDelay: 0.1, ...changes };
    app.batches<Args, number>(name, options, async (requests, batch) => {
      noteCampaigns(requests, batch.id);
      // A version without `groupBy` still runs what another has filed under a key.
      const isKeyed = options.groupBy !== undefined || batch.key !== undefined;
      if (isKeyed && requests.some((request) => groupBy(request) !== batch.key)) throw new Error('a batch mixes keys');
      if (!options.exclusive) return handler(requests, batch);
      const count = lockCount++;
      note('locked', { atMs: nowMs(), batch: count, lock: `${name} ${batch.key ?? ''}`.trim() });
      await handler(requests, batch);
      note('unlocked', { atMs: nowMs(), batch: count });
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
  const tick = app.task('tick', {}, function () {
    const { schedule, scheduledAt } = this.request.headers;
    note('tick', { schedule: String(schedule), scheduledAt: Number(scheduledAt) });
  });
  app.schedule('every', { task: tick, every: 0.25 });
  app.schedule('cron', { task: tick, cron });
}
