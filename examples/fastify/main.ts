// A Fastify server takes 120 sign-ups, runs them in its own worker, and is then asked for its metrics and dashboard.
import { randomUUID } from 'node:crypto';
import { until } from '../support/until.js';
import { createServer } from './server.js';

const token = randomUUID();
const server = createServer(token);
const origin = await server.listen({ host: '127.0.0.1', port: 0 });
const statusOf = async (path: string): Promise<number> => (await fetch(origin + path)).status;
const metrics = async (): Promise<string> => (await fetch(`${origin}/metrics`)).text();

/** Does what a button of the dashboard does. */
async function press(action: string): Promise<void> {
  const headers = { origin, authorization: `Bearer ${token}` };
  const response = await fetch(`${origin}/queues/api/${action}?task=welcome`, { method: 'POST', headers });
  if (!response.ok) throw new Error(`The dashboard refused to ${action}: ${await response.text()}`);
}

for (let number = 1; number <= 120; number++) {
  const body = JSON.stringify({ email: `user${number}@example.${number === 7 ? 'invalid' : 'com'}` });
  await fetch(`${origin}/sign-ups`, { method: 'POST', headers: { 'content-type': 'application/json' }, body });
}
await press('flush');
await until(async () => (await metrics()).includes('sheaf_batch_size_sum{task="welcome"} 120'));

console.log(`\nFrom ${origin}/metrics:`);
console.log((await metrics()).match(/^sheaf_(requests_total|batches_total|backlog|healthy).*/gm)?.join('\n'));

const [page, data] = [await statusOf('/queues'), await statusOf('/queues/api/overview')];
console.log(`\nThe dashboard answers ${page}, and its data ${data} without the token`);
await press('pause');
const isPaused = (await metrics()).includes('sheaf_paused{task="welcome"} 1');
console.log(`After a pause from the dashboard, the task is paused: ${isPaused}`);
await press('resume');

if (process.argv.includes('serve')) {
  console.log(`\nOpen ${origin}/queues/ and give the token ${token}. Ctrl-C ends this.`);
} else {
  await server.close();
}
