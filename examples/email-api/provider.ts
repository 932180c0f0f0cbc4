// A stand-in for a bulk email API. It listens on loopback, and passes no email on.
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { json } from 'node:stream/consumers';
import type { Email, Receipt } from './tasks.js';

const QUOTA = [
  { emails: 200, windowMs: 1000 },
  { emails: 50_000, windowMs: 86_400_000 },
];
const OVERLOAD = { afterEmails: 300, seconds: 2 };

/** The emails that it has accepted, in order. */
export const accepted: (Email & { atMs: number })[] = [];
/** How many calls it has answered with 429, by reason. */
export const refused = { overQuota: 0, overloaded: 0 };

let overloadEndsAtMs: number | undefined;

/** Like a real provider, it may refuse a caller who keeps to the quota: once, it is overloaded for a while. */
function refusalOf(emails: Email[]): keyof typeof refused | undefined {
  const nowMs = Date.now();
  if (accepted.length >= OVERLOAD.afterEmails) overloadEndsAtMs ??= nowMs + OVERLOAD.seconds * 1000;
  if (nowMs < (overloadEndsAtMs ?? 0)) return 'overloaded';
  const usedIn = (windowMs: number): number => accepted.filter(({ atMs }) => atMs > nowMs - windowMs).length;
  return QUOTA.some((quota) => usedIn(quota.windowMs) + emails.length > quota.emails) ? 'overQuota' : undefined;
}

function deliver(email: Email): Receipt {
  if (email.to.startsWith('unknown')) return { error: 'No such mailbox' };
  accepted.push({ ...email, atMs: Date.now() });
  return { id: `message-${accepted.length}` };
}

export const server = createServer(async (request, response) => {
  const emails = (await json(request)) as Email[];
  const refusal = refusalOf(emails);
  if (refusal) {
    refused[refusal]++;
    response.writeHead(429, { 'retry-after': String(refusal === 'overloaded' ? OVERLOAD.seconds : 1) }).end();
  } else {
    response.writeHead(200, { 'content-type': 'application/json' }).end(JSON.stringify(emails.map(deliver)));
  }
});

/** Starts the server on a free port, and gives its URL. */
export async function listen(): Promise<string> {
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}/emails`;
}
