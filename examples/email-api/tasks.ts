import { App, type Batch, type Request } from 'sheaf';
import { retryAfter } from './retry-after.js';

export const app = new App();

export type Email = { to: string; subject: string };
/** What the provider says of one email. */
export type Receipt = { id: string } | { error: string };

// The quota is the account's, so both tasks share it. The last quarter of each window is kept for urgent emails.
export const quota = app.limit('provider', { requests: ['200/s', '50000/d'], reserve: 0.25 });

/** Sends a batch in one call to the API at EMAIL_API_URL. Each request's result is its message id. */
async function send(requests: Request<[Email], string>[], batch: Batch): Promise<void> {
  const url = process.env.EMAIL_API_URL;
  if (!url) throw new Error('EMAIL_API_URL is not set.');
  const reply = await fetch(url, {
    method: 'POST',
    headers: { 'content-type': 'application/json' },
    body: JSON.stringify(requests.map(({ args: [email] }) => email)),
    signal: batch.signal,
  });
  // The emails go back to their places, and both tasks rest on every worker.
  if (reply.status === 429) return batch.throttle(retryAfter(reply));
  if (!reply.ok) throw new Error(`The provider answered ${reply.status}.`);

  for (const [index, receipt] of ((await reply.json()) as Receipt[]).entries()) {
    if ('id' in receipt) requests[index]?.resolve(receipt.id);
    else requests[index]?.reject(new Error(receipt.error));
  }
}

// With requireOutcome, an email that the reply leaves out fails. It would otherwise count as sent.
const options = { flushEvery: 50, rateLimit: quota, requireOutcome: true, timeLimit: 30 };

export const newsletter = app.batches('newsletter', options, send);
export const reset = app.batches('password-reset', { ...options, priority: 'high', flushInterval: 0.1 }, send);
