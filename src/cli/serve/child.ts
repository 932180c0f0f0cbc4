// One worker process of `sheaf worker --processes`. Its supervisor does its logging and serves its metrics.

import { isDeepStrictEqual } from 'node:util';
import type { App } from '../../index.js';
import { exit, exitCodeOf, messageOf } from '../exit.js';
import { openApp } from '../open-app.js';
import { toJson } from '../text.js';
import {
  catchUncaught,
  type Health,
  makeWorker,
  type Report,
  reportingLogger,
  reportWork,
  tasksOf,
  type WorkerFlags,
} from './reports.js';
import { TimeLimitEnforcer } from './time-limits.js';
import { CHECK_MS } from './watchdog.js';

/** What a supervisor tells its child. */
export type SupervisorMessage = { kind: 'start'; flags: WorkerFlags } | { kind: 'stop' };

/** What a child tells its supervisor. */
export type ChildMessage =
  | Report
  | { kind: 'listening' | 'ready' }
  | { kind: 'health'; health: Health }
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

async function connect(flags: WorkerFlags): Promise<App> {
  const app = await openApp(flags, { logger: reportingLogger(send) });
  await app.connect();
  return app;
}

async function serve(flags: WorkerFlags): Promise<void> {
  const app = await Promise.race([connect(flags), mustStop]);
  if (!app) return;
  const worker = makeWorker(app, flags);
  reportWork(worker, flags, send);
  timeLimits.follow(worker, tasksOf(app, worker));

  let lastSent: Health | undefined;
  const sendHealth = (): void => {
    const health = { isHealthy: worker.isHealthy, stuck: worker.stuck };
    if (!isDeepStrictEqual(health, lastSent)) send({ kind: 'health', health });
    lastSent = health;
  };
  const sendReady = (): void => {
    sendHealth();
    send({ kind: 'ready' });
  };
  setInterval(sendHealth, CHECK_MS);
  // With a backlog, a handler may block or kill the process before start() has resolved.
  worker.once('batchStart', sendReady);
  if (await Promise.race([worker.start().then(() => true), mustStop])) sendReady();

  await mustStop;
  await worker.stop();
  await app.close();
}

send({ kind: 'listening' });
try {
  const flags = await Promise.race([toldToStart, mustStop]);
  if (flags) await serve(flags);
} catch (error) {
  process.exitCode = exitCodeOf(error);
  send({ kind: 'failed', message: messageOf(error), exitCode: process.exitCode });
}
await lastSend;
await exit();
