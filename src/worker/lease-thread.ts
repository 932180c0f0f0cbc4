import { parentPort, workerData } from 'node:worker_threads';
import { type ErrorRecord, recordError } from '../batch/errors.js';
import type { Address } from '../broker/address.js';
import { Connection } from '../broker/connection.js';
import type { Values } from '../store/contract.js';
import { heartbeat } from '../store/scripts.js';
import type { WorkerInfo } from '../store/snapshot.js';
import { type StoreSettings, TaskStore } from '../store/task-store.js';

// Renews a worker's leases. It is a thread with its own connection, so a handler that blocks the event loop keeps its
// batch, and only a process that is dead, frozen or cut off loses one.

/** A task whose lease is to be renewed. */
export interface LeasedTask {
  name: string;
  /** The `sharedSerial` of its `Reporter`. */
  seenSerial: Float64Array;
}

/** What the thread is started with. More tasks may follow as messages. */
export interface LeaseOrders {
  address: Address;
  settings: StoreSettings;
  tasks: LeasedTask[];
  leaseMs: number;
  info: WorkerInfo;
  /** The worker's event loop adds to it several times between two checks, unless it is blocked. */
  pulse: Int32Array;
}

/** What a heartbeat found that the worker should act on. */
export type HeartbeatReply = Values<typeof heartbeat.reply>;

/** What the thread tells the worker. */
export type LeaseNews =
  | { kind: 'reply'; task: string; reply: HeartbeatReply }
  /** Sent after the first heartbeat, and whenever heartbeats start or stop failing. */
  | { kind: 'health'; error?: ErrorRecord };

const PULSE_CHECK_MS = 250;
// A worker that has just blocked says so at this many checks, which gives others its wakes and what it was
// partitioning.
const URGENT_BEATS = 4;

const { address, settings, tasks, leaseMs, info, pulse } = workerData as LeaseOrders;

// A silent link must be found and replaced well inside half a lease.
const silenceMs = Math.min(Math.max(leaseMs / 6, 250), 5_000);
const connection = new Connection(address, { timeoutMs: Math.max(2 * silenceMs, 2_000), silenceMs });
const leases = tasks.map(toLease);
let wasHealthy: boolean | undefined;
let lastPulse = -1;
let blockedChecks = 0;

function toLease({ name, seenSerial }: LeasedTask) {
  const store = new TaskStore(connection, settings, name);
  return { store, seenSerial, isBeating: false, error: undefined as ErrorRecord | undefined };
}

function tell(news: LeaseNews): void {
  parentPort?.postMessage(news);
}

async function beat(lease: (typeof leases)[number]): Promise<void> {
  if (lease.isBeating) return;
  lease.isBeating = true;
  try {
    const reply = await lease.store.run(heartbeat, {
      worker: info.id,
      leaseMs,
      info: JSON.stringify(info),
      isBlocked: blockedChecks > 0,
      // The call may wait out an outage first.
      get seenSerial() {
        return lease.seenSerial[0] as number;
      },
    });
    lease.error = undefined;
    if (Object.values(reply).some(Boolean)) tell({ kind: 'reply', task: lease.store.name, reply });
  } catch (error) {
    lease.error = recordError(error);
  }
  lease.isBeating = false;
}

async function beatAll(): Promise<void> {
  await Promise.all(leases.map(beat));
  const error = leases.find((lease) => lease.error)?.error;
  if (wasHealthy !== !error) tell({ kind: 'health', error });
  wasHealthy = !error;
}

function checkPulse(): void {
  const now = Atomics.load(pulse, 0);
  blockedChecks = now === lastPulse ? blockedChecks + 1 : 0;
  lastPulse = now;
  if (blockedChecks > 0 && blockedChecks <= URGENT_BEATS) void beatAll();
}

// A top-level await would keep this file from being bundled as a script.
void beatAll().then(() => {
  parentPort?.on('message', (task: LeasedTask) => {
    leases.push(toLease(task));
    void beatAll();
  });
  // A Redis that is back holds takes until it has heard from every worker.
  connection.on('ready', beatAll);
  setInterval(beatAll, Math.min(leaseMs / 8, 2_000));
  setInterval(checkPulse, PULSE_CHECK_MS);
});
