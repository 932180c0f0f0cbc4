// The watchdog is a thread in each child of a supervisor. It kills the child when the child's own event loop is blocked
// past a time limit, or when the supervisor is gone. The main thread imports this file too, for what the two share.
import { writeSync } from 'node:fs';
import { isMainThread, parentPort, workerData } from 'node:worker_threads';

/** The pipe on which a child tells its supervisor why it is being killed. Its IPC channel needs a free event loop. */
export const KILL_REASON_FD = 4;

/** How often each thread of a child makes its checks. */
export const CHECK_MS = 250;

/** The indexes of the numbers that a child's main thread writes to shared memory, and its watchdog reads. */
export const SHARED = {
  /** Keeps rising while the event loop is not blocked. */
  heartbeat: 0,
  /** When the code that is running now counts as stuck, in seconds of `process.uptime()`. */
  stuckAt: 1,
  /** The index of that code's task. */
  task: 2,
} as const;

/** What the watchdog is started with. */
export interface WatchdogData {
  supervisorPid: number;
  shared: Float64Array;
}

// Time is counted in checks, so that a process that was suspended as a whole is not mistaken for a blocked one.
const GRACE_CHECKS = 2_000 / CHECK_MS;

/** Tells the supervisor why, and kills this process. Either thread may call it. */
export function killProcess(reason: string): void {
  try {
    writeSync(KILL_REASON_FD, reason);
  } finally {
    process.kill(process.pid, 'SIGKILL');
  }
}

function watch({ supervisorPid, shared }: WatchdogData): void {
  let reasons: string[] = [];
  let lastHeartbeat: number | undefined;
  let checksBlocked = 0;
  let checksOrphaned = 0;

  parentPort?.once('message', (reasonForEachTask: string[]) => {
    reasons = reasonForEachTask;
  });

  setInterval(() => {
    // An orphan whose event loop is free is already stopping by itself, so it gets a moment to store its outcomes.
    if (process.ppid !== supervisorPid && ++checksOrphaned >= GRACE_CHECKS) process.kill(process.pid, 'SIGKILL');

    const isOverdue = process.uptime() > Number(shared[SHARED.stuckAt]);
    checksBlocked = isOverdue && shared[SHARED.heartbeat] === lastHeartbeat ? checksBlocked + 1 : 0;
    lastHeartbeat = shared[SHARED.heartbeat];
    if (checksBlocked >= GRACE_CHECKS) killProcess(String(reasons[Number(shared[SHARED.task])]));
  }, CHECK_MS);
}

if (!isMainThread) watch(workerData as WatchdogData);
