// Sends a newsletter within a provider's quota. Halfway the provider answers 429, and someone asks for a password reset.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { emptyOutputFolder } from '../support/output.js';
import { withWorker } from '../support/sheaf-command.js';
import { until } from '../support/until.js';
import { accepted, listen, refused, server } from './provider.js';
import { app, newsletter, quota, reset } from './tasks.js';

process.env.EMAIL_API_URL = await listen();

const readers = Array.from({ length: 600 }, (_, index) => `${index === 77 ? 'unknown' : `reader${index}`}@example.com`);
const harvest = newsletter.campaign('harvest');
await harvest.add(readers, (to) => ({ args: [{ to, subject: 'The harvest is in' }], id: to }));
await harvest.seal();

const { succeeded, total } = await withWorker(import.meta.dirname, '-A tasks.ts worker', async () => {
  await until(() => refused.overloaded > 0);
  console.log('The provider answers 429. A password reset is sent, and waits with the newsletter.');
  const urgent = await reset.delay({ to: 'forgetful@example.com', subject: 'Reset your password' });
  console.log(`The password reset went out as ${await urgent.get()}.`);
  return harvest.wait();
});

const file = join(emptyOutputFolder('email-api'), 'results.txt');
const lines: string[] = [];
for await (const { id, value, error } of harvest.results()) lines.push(`${id}: ${value ?? error?.message}\n`);
writeFileSync(file, lines.join(''));

console.log(`\n${succeeded} of ${total} newsletters were sent. The result for each reader is in ${file}`);
console.log(`The provider accepted ${accepted.length} emails, and refused these calls:`, refused);
console.table((await quota.status()).windows, ['rate', 'used']);

server.close();
await app.close();
