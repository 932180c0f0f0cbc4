// One worker process of a chaos run.
import { setTimeout as sleep } from 'node:timers/promises';
import { App } from 'sheaf';
import type { WorkerOrders } from './fleet.js';
import { openJournal } from './journal.js';
import { defineWorkload, saveSchedules } from './workload.js';

const { broker, journal, leaseMs, ...deploy }: WorkerOrders = JSON.parse(process.argv[2] ?? '');
const note = openJournal(journal);
const log = (message: string): void => {
  if (message.includes('refused a command')) note('refusal', { message });
  if (message.includes('Redis lost writes')) note('lostWrites', { message });
};
const app = new App({ broker, logger: { warn: log, error: log } });
defineWorkload(app, deploy, note);

const worker = app.worker({ lease: leaseMs / 1000, shutdownTimeout: 2 });
worker.on('error', ({ message }) => log(message));
worker.on('requestFailure', ({ id, error }) => error.name === 'WorkerLostError' && note('declaredLost', { id }));
process.on('disconnect', () => process.exit());
process.on('SIGTERM', () => app.close().then(() => process.exit()));

// A fault may keep Redis away just now.
while (await worker.start().catch(() => sleep(100, true)));
while (await saveSchedules(app, deploy).catch(() => sleep(100, true)));
process.send?.('started');
