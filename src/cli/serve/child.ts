// One worker process of `sheaf worker --processes`. Its supervisor does its logging and serves its metrics.

import { isDeepStrictEqual } from 'node:util';
import type { App } from '../../index.js';
import { exit, exitCodeOf, messageOf } from '../exit.js';
import { openApp } from '../open-app.js';
import { toJson } from '../text.js';
import { catchUncaught, closeApp, type Health, makeWorker, tasksOf, type WorkerFlags } from './lifecycle.js';
import { type Report, reportingLogger, reportWork } from './reports.js';
import { TimeLimitEnforcer } from './time-limits.js';
import { CHECK_MS } from './watchdog.js';

/** What a supervisor tells its child. */
export type SupervisorMessage = { kind: 'start'; flags: WorkerFlags } | { kind: 'stop' };

/** What a child says of itself whenever it changes. */
export interface ChildState extends Health {
  readonly isBusy: boolean;
}

/** What a child tells its supervisor. */
export type ChildMessage =
  | Report
  | { kind: 'listening' | 'ready' }
  | { kind: 'joining'; workerId: string }
  | { kind: 'state'; state: ChildState }
  | { kind: 'failed'; message: string; exitCode: number };

const timeLimits = new TimeLimitEnforcer(Number(process.argv[2]));
let lastSend: Promise<unknown> = Promise.resolve();

// Ctrl-C reaches the children as well as their supervisor. A child always stops gracefully, however many signals it
// gets. On a second signal, the supervisor kills it.
const toldToStop = new Promise<void>((stop) => {
  process.on('SIGINT', stop).on('SIGTERM', stop).on('disconnect', stop);
  process.on('message', (message: SupervisorMessage) => message.kind === 'stop' && stop());
});
const toldToStart = new Promise<WorkerFlags>((start) => {
  process.on('message', (message: SupervisorMessage) => message.kind === 'start' && start(message.flags));
});

const mustStop = Promise.race([toldToStop, catchUncaught(send)]).then(() => undefined);

function send(message: ChildMessage): void {
  lastSend = new Promise((done) => process.send?.({ sheaf: toJson(message) }, done));
}

async function run(flags: WorkerFlags): Promise<void> {
  if (flags.watch) (await import('../watch/loaded.js')).reportLoadedFiles(send);
  const app = await Promise.race([openApp(flags, { logger: reportingLogger(send) }), mustStop]);
  if (!app) return;
  try {
    if (await Promise.race([app.connect().then(() => true), mustStop])) await serve(app, flags);
  } finally {
    await closeApp(app, flags, send);
  }
}

async function serve(app: App, flags: WorkerFlags): Promise<void> {
  const worker = makeWorker(app, flags);
  reportWork(app, worker, flags, send);
  timeLimits.follow(worker, tasksOf(app, worker));
  send({ kind: 'joining', workerId: worker.id });

  let hasStarted = false;
  let lastSent: ChildState | undefined;
  const sendState = (): void => {
    // `isBusy` changes often, and only a burst needs it, so it is otherwise always false.
    const isBusy = flags.burst === true && (worker.isBusy || !hasStarted);
    const state = { isHealthy: worker.isHealthy, isBusy, stuck: worker.stuck };
    if (!isDeepStrictEqual(state, lastSent)) send({ kind: 'state', state });
    lastSent = state;
  };
  const sendReady = (): void => {
    hasStarted = true;
    sendState();
    send({ kind: 'ready' });
  };
  setInterval(sendState, CHECK_MS);
  // With a backlog, a handler may block or kill the process before start() has resolved.
  worker.once('batchStart', sendReady);
  // The supervisor must not think that a child is idle while a handler blocks its event loop.
  if (flags.burst) worker.on('batchStart', () => lastSent?.isBusy || sendState());
  if (await Promise.race([worker.start().then(() => true), mustStop])) sendReady();

  await mustStop;
  await worker.stop();
}

send({ kind: 'listening' });
try {
  const flags = await Promise.race([toldToStart, mustStop]);
  if (flags) await run(flags);
} catch (error) {
  process.exitCode = exitCodeOf(error);
  send({ kind: 'failed', message: messageOf(error), exitCode: process.exitCode });
}
await lastSend;
await exit();
