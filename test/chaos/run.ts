import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { App, type CampaignEnding, type CampaignSummary, type DeadLetter, type TaskStats } from 'sheaf';
import { startProxy } from '../support/proxy.js';
import { type Accounts, isExplained, settleAccounts } from './accounts.js';
import { CALLBACK_TASK, type ChaosCampaign } from './campaign.js';
import type { Callback } from './campaign-accounts.js';
import { drawFault, LEASE_MS, type Targets } from './faults.js';
import { Machine } from './fleet.js';
import { meets, nowMs, readJournal, type Span } from './journal.js';
import { Operator } from './operator.js';
import { Producer } from './producer.js';
import { Random } from './random.js';
import { KEY_LIMITED, KEYS, type Speeds } from './rates.js';
import { ChaosRedis } from './redis.js';
import { TakeTimes } from './takes.js';
import { PLANNED_ERROR, SHARES, VERSIONS } from './workload.js';

/** What to run. The seed fixes the draw of faults and requests, but not how they fall in time. */
export interface Plan {
  seed: number;
  requests: number;
  faults: number;
  acksLate: boolean;
  /** Redis keeps snapshots only, and every worker lives to the end. */
  snapshots: boolean;
}

/** What a run did and found. */
export interface Report extends Accounts {
  /** How often each kind of fault struck. */
  faults: Record<string, number>;
  sendErrors: number;
  steeringCalls: number;
  /** The steering calls that met a fault, so that their effect is unknown. */
  unansweredCalls: number;
  /** Ticks of the cron that did not run, in a few seconds without faults. */
  skippedTicks: number;
  /** Ticks that `overlap: 'skip'` dropped. */
  droppedTicks: number;
  /** How many log lines said that Redis lost writes. */
  lostWritesLines: number;
  audits: number;
  discrepancies: string[];
  /** How each worker process that ended by itself did so. */
  crashes: string[];
  /** Errors of workers and steering calls that no fault here should cause. */
  refusals: string[];
  /** The stats of each task whose requests stopped moving before they had ended. */
  stuck: string[];
}

const STEP_MS = 200;
// Requests that have not moved for this long never will.
const STUCK_MS = 30_000;
const CALM_TICKS = 4;
// About how long the run takes for each fault.
const FAULT_SECONDS = { durable: 0.8, snapshots: 2 };

/** Runs the workload through the faults, on a Redis of its own, and accounts for every request. */
export async function runChaos(plan: Plan): Promise<Report> {
  const redis = await ChaosRedis.start(plan.snapshots);
  const { dir, port, url } = redis.server;
  const folders = { journal: join(dir, 'journal'), failures: join(dir, 'failures') };
  for (const folder of Object.values(folders)) mkdirSync(folder);
  const speeds = speedsFor(plan);
  const orders = { ...folders, speeds, acksLate: plan.acksLate, leaseMs: LEASE_MS };
  const takes = new TakeTimes();
  const machines = await Promise.all(VERSIONS.map(async () => new Machine(await takes.startProxy(port), orders)));
  const targets = {
    redis,
    machines,
    producer: await startProxy(port),
    operator: await startProxy(port),
    lateSteering: [],
  };
  const proxies = [targets.producer, targets.operator, ...machines.map(({ proxy }) => proxy)];
  const logger = { warn() {}, error() {} };
  // Short enough that some outages outlast them.
  const sender = new App({ broker: targets.producer.url, sendTimeout: 1.5, logger });
  const steerer = new App({ broker: targets.operator.url, sendTimeout: 1, logger });
  const observer = new App({ broker: url, sendTimeout: 60, logger });
  try {
    const callbacks = await serveCallbacks(observer);
    await Promise.all(VERSIONS.map((version, at) => machines[at]?.start(version)));
    if (plan.snapshots) await redis.save();
    const random = new Random(String(plan.seed));
    const producer = new Producer(sender, observer, random.branch());
    const operator = new Operator(steerer, observer, producer.accepted, speeds);
    const calm = new AbortController();
    const background = [operator.steer(random.branch(), calm.signal), redis.keepAuditing(calm.signal)];
    const faults = await strikeAll(plan, targets, producer, random);
    // A connection that went silent would otherwise be found only after seconds.
    for (const proxy of proxies) proxy.cut();
    await producer.finish();
    calm.abort();
    await Promise.all(background);
    await operator.resumeAll();
    await operator.raiseRates();
    const mayBeUndone = (span: Span): boolean => redis.rollbacks.some((rollback) => meets(span, rollback));
    for (const campaign of producer.campaigns) await campaign.release(observer, mayBeUndone);

    const endedAtMs = new Map(machines.flatMap((machine) => [...machine.endedAtMs]));
    const suffered = { endedAtMs, absences: machines.flatMap(({ absences }) => absences), rollbacks: redis.rollbacks };
    const skippedTicks = await countSkippedTicks(folders.journal);
    const cancelled = new Set(producer.campaigns.flatMap(({ name, cancel }) => (cancel ? name : [])));
    const isFinal = (letter: DeadLetter): boolean =>
      isExplained(letter, suffered) || (letter.error.name === PLANNED_ERROR && cancelled.has(letter.campaign ?? ''));
    const stuck = await untilQuiet(observer, operator, isFinal);
    await untilCalledBack(observer, redis, producer.campaigns, callbacks);
    await Promise.all(machines.map((machine) => machine.stop('SIGTERM')));
    await redis.audit();
    const [letters, journal] = [await readDeadLetters(observer), readJournal(folders.journal)];
    const { acksLate } = plan;
    const ofCampaigns = { campaigns: await readCampaigns(observer), callbacks, takes };
    return {
      ...(await settleAccounts({
        ...suffered,
        ...ofCampaigns,
        freezes: machines.flatMap(({ freezes }) => freezes),
        lateSteering: targets.lateSteering,
        speeds,
        acksLate,
        accepted: producer.accepted,
        high: producer.high,
        operator,
        letters,
        journal,
      })),
      faults,
      sendErrors: producer.sendErrors,
      steeringCalls: operator.calls,
      unansweredCalls: operator.unansweredCalls,
      skippedTicks,
      droppedTicks: (await observer.schedules()).reduce((sum, { skipped }) => sum + skipped, 0),
      lostWritesLines: journal.lostWrites.length,
      audits: redis.audits,
      discrepancies: [...redis.discrepancies],
      crashes: machines.flatMap((machine) => machine.crashes),
      refusals: [...new Set(journal.refusal.map(({ message }) => message)), ...operator.errors],
      stuck,
    };
  } finally {
    await Promise.all(machines.map((machine) => machine.stop('SIGKILL')));
    await Promise.all([sender.close(), steerer.close(), observer.close()]);
    await Promise.all([...proxies.map((proxy) => proxy.stop()), redis.stop()]);
  }
}

/** Rates somewhat below those at which the limited tasks are sent requests, so that they mostly have a backlog. */
function speedsFor({ requests, faults, snapshots }: Plan): Speeds {
  const seconds = Math.max(faults, 1) * FAULT_SECONDS[snapshots ? 'snapshots' : 'durable'];
  const allShares = Object.values(SHARES).reduce((sum, share) => sum + share);
  const speedOf = (share: number): number => Math.max(Math.ceil((0.7 * requests * share) / allShares / seconds), 4);
  return { shared: speedOf(SHARES.mail + SHARES.reset), perKey: speedOf(SHARES[KEY_LIMITED] / KEYS.length) };
}

/** Spreads the requests over the faults. Faults on different targets overlap. */
async function strikeAll(plan: Plan, all: Targets, producer: Producer, random: Random): Promise<Report['faults']> {
  const counts: Report['faults'] = {};
  const underway = new Map<object, Promise<void>>();
  let struck = 0;
  while (struck < plan.faults || (plan.snapshots && all.redis.rollbacks.length === 0)) {
    const { name, targets, strike } = drawFault(all, random);
    await Promise.all(targets.map((target) => underway.get(target)));
    // Some are held back, for faults that are drawn in place of those that never happened.
    producer.send(Math.ceil((plan.requests - producer.count) / (Math.max(plan.faults - struck, 0) + 2)));
    await sleep(random.between(0, STEP_MS / 2));
    const striking = strike().then((happened) => {
      if (!happened) return;
      struck++;
      counts[name] = (counts[name] ?? 0) + 1;
    });
    for (const target of targets) underway.set(target, striking);
    await sleep(STEP_MS / 2);
  }
  producer.send(plan.requests - producer.count);
  await Promise.all(underway.values());
  return counts;
}

/** Watches a few ticks of the cron once the faults are over. During them, one run may stand for several ticks. */
async function countSkippedTicks(journalFolder: string): Promise<number> {
  const firstAt = Math.ceil(Date.now() / 1000) * 1000 + 2 * LEASE_MS;
  const due = Array.from({ length: CALM_TICKS }, (_, count) => firstAt + count * 1000);
  const laterAt = firstAt + CALM_TICKS * 1000;
  await sleep(laterAt - Date.now());
  for (; ; await sleep(500)) {
    const ran = readJournal(journalFolder).tick.flatMap((tick) => (tick.schedule === 'cron' ? tick.scheduledAt : []));
    const skipped = due.filter((at) => !ran.includes(at)).length;
    if (skipped === 0 || ran.some((at) => at > laterAt) || Date.now() > laterAt + STUCK_MS) return skipped;
  }
}

/** Waits until no request is open, and no dead letter is yet to be corrected or replayed; or until nothing moves. */
async function untilQuiet(app: App, operator: Operator, isFinal: (letter: DeadLetter) => boolean): Promise<string[]> {
  const names = Object.keys(SHARES);
  const openIn = ({ waiting, delayed, running }: TaskStats): number => waiting + delayed + running;
  let last = { open: -1, atMs: 0 };
  for (let isDraining = true; ; ) {
    await operator.replayAll();
    // Letters come first: a correction moves a request from there to the buffer. But reading them all slows a drain.
    const doubtful: number = isDraining ? 1 : (await readDeadLetters(app)).filter((letter) => !isFinal(letter)).length;
    const stats = await Promise.all(names.map((name) => app.taskNamed(name).stats()));
    const open = stats.reduce((sum, task) => sum + openIn(task), doubtful);
    isDraining = open > doubtful;
    if (open !== last.open) last = { open, atMs: nowMs() };
    else if (open === 0 || nowMs() - last.atMs > STUCK_MS) {
      return stats.flatMap((task, at) => (openIn(task) === 0 ? [] : `${names[at]} ${JSON.stringify(task)}`));
    }
    await sleep(500);
  }
}

/** Runs the campaigns' callbacks here, where no fault ends a worker, so one that runs twice was sent twice. */
async function serveCallbacks(app: App): Promise<Callback[]> {
  const callbacks: Callback[] = [];
  app.task(CALLBACK_TASK, {}, (ending: CampaignEnding, name: string) => {
    callbacks.push({ atMs: nowMs(), ending, name });
  });
  await app.worker().start();
  return callbacks;
}

/** Waits until each campaign has called back, and no callback is on its way; or until that seems never to come. */
async function untilCalledBack(
  app: App,
  redis: ChaosRedis,
  campaigns: readonly ChaosCampaign[],
  callbacks: readonly Callback[],
): Promise<void> {
  for (const giveUpAtMs = nowMs() + STUCK_MS; nowMs() < giveUpAtMs; await sleep(100)) {
    // Reading a campaign ends it if that is due, which would hide that no worker did.
    const called = new Set(callbacks.map(({ name }) => name));
    if (!campaigns.every(({ name }) => called.has(name))) continue;
    const areEnded = [...(await readCampaigns(app)).values()].every(({ endedAt }) => endedAt);
    if (!areEnded || (await redis.hasCallbacks())) continue;
    const { waiting, running } = await app.taskNamed(CALLBACK_TASK).stats();
    if (waiting + running === 0) return;
  }
}

/** The campaigns of every task, by name. */
async function readCampaigns(app: App): Promise<Map<string, CampaignSummary>> {
  const campaigns = new Map<string, CampaignSummary>();
  for (const name of Object.keys(SHARES)) {
    let cursor: string | undefined;
    do {
      const page = await app.taskNamed(name).campaigns({ limit: 1_000, cursor });
      for (const campaign of page.items) campaigns.set(campaign.name, campaign);
      cursor = page.cursor;
    } while (cursor);
  }
  return campaigns;
}

/** The dead letters of every task that requests are sent to. */
async function readDeadLetters(app: App): Promise<DeadLetter[]> {
  const letters: DeadLetter[] = [];
  for (const name of Object.keys(SHARES)) {
    let cursor: string | undefined;
    do {
      const page = await app.taskNamed(name).deadLetters.list({ limit: 1_000, cursor });
      letters.push(...page.items);
      cursor = page.cursor;
    } while (cursor);
  }
  return letters;
}
