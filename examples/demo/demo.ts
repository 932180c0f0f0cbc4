// Sends a newsletter as a campaign, through two worker processes. An urgent email overtakes it on the way.
import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';
import { readFile } from 'node:fs/promises';
import { join, relative } from 'node:path';
import type { BatchEndEvent, ErrorRecord } from 'sheaf';
import { JITI } from '../support/jiti.js';
import { startMailServer } from '../support/mail-server.js';
import { emptyOutputFolder } from '../support/output.js';
import { until, untilServed } from '../support/until.js';
import { facts, heading, showBatch, showProgress, showUrgent } from './display.js';
import { app, sendEmail, tellOwner } from './tasks.js';

const { flushEvery, flushInterval, rateLimit } = sendEmail.rule;
const readers = ['busy', 'unknown', ...Array.from({ length: 518 }, (_, index) => `user${index + 1}`)];
const newsletter = sendEmail.campaign('harvest', { onEnd: { task: tellOwner, args: ['owner@example.com'] } });
let emailsDrawn = 0;

const replyIn = (error: ErrorRecord): string => error.message.replace(/^.*: /, '');

function startWorker(name: string): ChildProcess {
  return fork(JITI, [join(import.meta.dirname, 'worker.ts')])
    .on('message', (batch: BatchEndEvent) => {
      showBatch(name, batch, Number(flushEvery));
      emailsDrawn += batch.succeeded + batch.failed;
    })
    .on('exit', (code) => {
      if (code !== 0) throw new Error(`${name} failed.`);
    });
}

/** Draws the progress bar until the campaign has ended. */
function followNewsletter(): Promise<void> {
  return until(async () => {
    const progress = await newsletter.progress();
    showProgress(progress);
    return progress.pending === 0;
  });
}

/** Sends a password reset once the campaign is under way. */
async function overtakeNewsletter(): Promise<void> {
  await until(() => emailsDrawn >= 100);
  showUrgent('a password reset joins the same buffer, with high priority');
  const email = { email: 'forgetful@example.com', name: 'Ada', subject: 'Reset your password', text: 'Code: 4711' };
  const reset = await sendEmail.applyAsync([email], { priority: 'high' });
  await reset.get();
  showUrgent(`it is sent, ahead of ${(await newsletter.progress()).pending} newsletters`);
}

heading('Sheaf', 'takes requests one by one, and runs them in batches.');
const mailbox = emptyOutputFolder('demo');
const mailServer = await startMailServer(mailbox);
process.env.SMTP_URL = mailServer.url;
const workers = ['worker 1', 'worker 2'].map(startWorker);
facts({
  Task: `${sendEmail.name}, limited to ${rateLimit?.requests}`,
  Flush: `at ${flushEvery} requests, or when the oldest has waited ${flushInterval} s`,
  Workers: `${workers.length} processes, which share one buffer`,
  Redis: `${app.brokerLabel}, started for this demo`,
  Mail: `${mailServer.url}, which passes nothing on`,
});
await untilServed(sendEmail, workers.length);

heading(`A campaign of ${readers.length} emails.`, 'One mailbox is busy at first, and one does not exist.');
await newsletter.add(readers, (name) => ({ args: [{ name, email: `${name}@example.com` }], id: name }));
await newsletter.seal();
await Promise.all([followNewsletter(), overtakeNewsletter()]);
await until(() => emailsDrawn > readers.length);

heading('Its callback', 'writes to the owner. One email fills no batch, so the interval flushes it.');
await until(() => emailsDrawn > readers.length + 1);
const lastEmail = await readFile(join(mailbox, `${mailServer.received}.eml`), 'utf8');
const { items: deadLetters } = await sendEmail.deadLetters.list({ campaign: newsletter.name });

heading('Summary');
facts({
  'The owner reads': `${lastEmail.trim().split('\n').at(-1)}`,
  'Dead letters': deadLetters.map(({ args, error }) => `${args[0].email} (${replyIn(error)})`).join(', '),
  'In all': `${mailServer.received} emails over ${mailServer.connections} SMTP connections`,
});

heading('Next');
facts({
  'The code': 'examples/demo/demo.ts, examples/bulk-email/tasks.ts',
  'The emails': relative(process.cwd(), mailbox),
  'More examples': 'npm run example',
});

for (const worker of workers) worker.disconnect();
await Promise.all([...workers.map((worker) => once(worker, 'exit')), app.close()]);
mailServer.close();
