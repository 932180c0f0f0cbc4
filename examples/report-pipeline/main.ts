// Starts one day's report by hand, as the schedule does each night, and waits for its file.
import { existsSync, readFileSync } from 'node:fs';
import { emptyOutputFolder } from '../support/output.js';
import { withWorker } from '../support/sheaf-command.js';
import { until } from '../support/until.js';
import { pathOf } from './database.js';
import { app, startReport } from './tasks.js';

process.env.REPORT_DIR = emptyOutputFolder('report-pipeline');
const day = '2026-09-30';
const report = pathOf(`${day}.txt`);

await startReport.delay(day);
await withWorker(import.meta.dirname, '-A tasks.ts worker', () => until(() => existsSync(report)));
console.log(`\n${report}\n${readFileSync(report, 'utf8')}`.trimEnd());

await app.close();
