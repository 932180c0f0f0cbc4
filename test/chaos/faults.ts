import { setTimeout as sleep } from 'node:timers/promises';
import type { Command, Match, RedisProxy } from '../support/proxy.js';
import type { Machine } from './fleet.js';
import { nowMs, type Span } from './journal.js';
import type { Random } from './random.js';
import { SHARED } from './rates.js';
import type { ChaosRedis } from './redis.js';
import { VERSIONS } from './workload.js';

/** The workers' lease. Faults last from a fraction of it to more than twice it. */
export const LEASE_MS = 1_000;
export const LONGEST_FAULT_MS = 2.5 * LEASE_MS;
// A trap that no command springs by then is not counted as a fault.
const TRAP_MS = 2_000;
// After a restart from a snapshot, workers are left in touch for this long, to say what they have run.
const REPORT_MS = 3_000;

/** What faults can strike. */
export interface Targets {
  readonly redis: ChaosRedis;
  readonly machines: readonly Machine[];
  /** The producer's way to Redis, and the operator's. */
  readonly producer: RedisProxy;
  readonly operator: RedisProxy;
  /** Faults add to it: when each of the operator's commands that was delivered late was held back. */
  readonly lateSteering: Span[];
}

/** One fault. `strike` resolves once it is over, with false if it never happened. */
export interface Fault {
  readonly name: string;
  /** Each of them suffers one fault at a time. */
  readonly targets: readonly object[];
  strike(): Promise<boolean>;
}

const WORKER_SCRIPTS = [
  ...['take', 'take', 'take', 'settle', 'settle', 'tick', 'heartbeat', 'outbox-page', 'call-back'],
  ...['limit-reserve', 'pace', 'schedules-advance'],
];
const PRODUCER_SCRIPTS = ['enqueue', 'enqueue-runs', 'enqueue-runs', 'campaign-add', 'campaign-steer'];

const isOnTask =
  (task: string) =>
  ({ args }: Command): boolean =>
    args.some((arg) => arg.includes(`{${task}`));
// Purges, replays and changes of rates are rare among the operator's calls, so some traps wait for those.
const STEERING_CALLS = [isOnTask(''), isOnTask('purged'), isOnTask('flaky'), isOnTask(SHARED.name)];

/** Draws the next fault. A Redis with snapshots only meets none that ends a worker, or keeps one away at a restart. */
export function drawFault({ redis, machines, producer, operator, lateSteering }: Targets, random: Random): Fault {
  const machine = random.pick(machines);
  const onWorker = [machine.proxy, random.pick(WORKER_SCRIPTS)] as const;
  const [proxy, script] = random.pick<readonly [RedisProxy, Match]>([
    [producer, random.pick(PRODUCER_SCRIPTS)],
    [operator, random.pick(STEERING_CALLS)],
    onWorker,
    onWorker,
    onWorker,
  ]);
  const outage = random.pick(['refuse', 'silence'] as const);
  const lastsMs = random.between(LEASE_MS / 5, LONGEST_FAULT_MS);
  const version = random.pick(VERSIONS);
  const killedIn = random.pick(['settle', 'settle', 'call-back']);
  const saves = random.between(0, 3) > 0;
  const [untilSaveMs, sinceSaveMs] = [random.between(0, 1_000), random.between(100, 1_500)];

  const fault = (name: string, targets: object[], strike: () => Promise<unknown>): Fault => ({
    name,
    targets,
    strike: async () => (await strike()) !== false,
  });
  const sprung = <Caught>(trap: Promise<Caught>, on = proxy): Promise<Caught | undefined> =>
    Promise.race([trap, sleep(TRAP_MS, undefined, { ref: false })]).finally(() => on.disarm());
  /** A fault that keeps whoever is behind a proxy away from Redis. `begin` gives false if it could not. */
  const absence = (name: string, way: RedisProxy, begin: () => unknown, end: () => void): Fault => {
    const isWorker = way === machine.proxy;
    const holdsRedis = isWorker && redis.hasSnapshotsOnly;
    return fault(name, holdsRedis ? [way, redis] : [way], async () => {
      if ((await begin()) === false) return false;
      const fromMs = nowMs();
      await sleep(lastsMs);
      end();
      if (isWorker) machine.noteAbsence(fromMs);
      if (!holdsRedis) return true;
      // A connection that went silent would keep the worker away for seconds more.
      way.cut();
      return sleep(LEASE_MS);
    });
  };

  const dropReply = fault('reply dropped', [proxy], async () => (await sprung(proxy.dropReply(script))) !== undefined);
  // Callbacks are rare, and anyone may deliver the next, so this trap is set on every way at once.
  const repeatCallback = fault("callback's reply dropped", [machines], async () => {
    let isSet = true;
    const isCallback = ({ name }: Command): boolean => isSet && name === 'call-back';
    const traps = [producer, ...machines.map((each) => each.proxy)].map((way) => way.dropReply(isCallback));
    const caught = await Promise.race([...traps, sleep(TRAP_MS, undefined, { ref: false })]);
    isSet = false;
    return caught !== undefined;
  });
  const survivable = [
    repeatCallback,
    dropReply,
    dropReply,
    absence(
      'worker frozen',
      machine.proxy,
      () => machine.freeze(),
      () => machine.thaw(),
    ),
    fault('connections cut', [proxy], async () => proxy.cut()),
    absence(
      'network down',
      proxy,
      () => proxy[outage](),
      () => proxy.restore(),
    ),
    absence(
      'reply dropped, network down',
      proxy,
      async () => {
        if (await sprung(proxy.dropReply(script, 'refuse'))) return true;
        // The trap may have sprung just as its time ran out.
        proxy.restore();
        return false;
      },
      () => proxy.restore(),
    ),
    fault('command delivered late', [proxy], async () => {
      const held = await sprung(proxy.holdBack(script));
      if (!held) return false;
      const fromMs = nowMs();
      proxy.cut();
      await sleep(lastsMs);
      await held.deliver();
      if (proxy === operator) lateSteering.push({ fromMs, toMs: nowMs() });
      return true;
    }),
  ];

  if (redis.hasSnapshotsOnly) {
    // Only the last snapshot before a kill matters. Without a new one, Redis goes back to the same time again.
    const rollback = fault('Redis back to a snapshot', [redis], async () => {
      await sleep(untilSaveMs);
      if (saves) await redis.save();
      await sleep(sinceSaveMs);
      await redis.crash(lastsMs / 2);
      await sleep(REPORT_MS);
    });
    return random.pick([...survivable, rollback, rollback, rollback]);
  }

  const kill = fault('worker killed', [machine.proxy], async () => {
    // A worker that is storing outcomes, or delivering a callback, has work to lose.
    await sprung(machine.proxy.next(killedIn), machine.proxy);
    await machine.replace('SIGKILL', version);
  });
  return random.pick([
    ...survivable,
    kill,
    kill,
    fault('worker stopped', [machine.proxy], () => machine.replace('SIGTERM', version)),
    fault('Redis killed', [redis], () => redis.crash(lastsMs / 2)),
  ]);
}
