// Sends a newsletter to each row of a CSV file. One mailbox is busy at first, and one does not exist.
import { startMailServer } from '../support/mail-server.js';
import { emptyOutputFolder } from '../support/output.js';
import { sheaf, withWorker } from '../support/sheaf-command.js';
import { untilDrained, untilServed } from '../support/until.js';
import { app, sendEmail } from './tasks.js';

const mailbox = emptyOutputFolder('bulk-email');
const mailServer = await startMailServer(mailbox);
process.env.SMTP_URL = mailServer.url;

await withWorker(import.meta.dirname, '-A tasks.ts worker', async () => {
  await untilServed(sendEmail, 1);
  // With each address as its request's id, running the import twice would send nothing twice.
  await sheaf(import.meta.dirname, '-A tasks.ts enqueue send-email recipients.csv --id-column email');
  await untilDrained(sendEmail);
});

console.log(`\nThe mail server got ${mailServer.received} emails. They are in ${mailbox}`);
for (const { args, error } of (await sendEmail.deadLetters.list()).items) {
  console.log(`Dead letter for ${args[0].email}: ${error.message}`);
}

mailServer.close();
await app.close();
