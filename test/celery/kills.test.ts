import { setTimeout as sleep } from 'node:timers/promises';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { range, testPrefix } from '../support/harness.js';
import { makeFleet, messageCount } from './fleet.js';
import { numbered, useServers, withQuickSweeps } from './support.js';

const servers = useServers();
const { leftovers } = servers;

const total = messageCount(6_000);

test(`of ${total} messages, with workers killed at random, none is unaccounted for and none runs twice`, async () => {
  const rounds = total / 2_000;
  const { startChild, expectAccounted } = makeFleet(servers);

  // Each kill comes within moments of new messages, while they are being moved, run and relayed.
  const delaysMs = fc.sample(fc.noBias(fc.nat(80)), { seed: 6, numRuns: 2 * rounds });
  for (const round of range(rounds)) {
    const victims = await Promise.all([startChild(), startChild()]);
    await servers.push(...numbered(total / rounds, (round * total) / rounds));
    await Promise.all(
      victims.map((child) => sleep(delaysMs.pop() * (1 + (9 * round) / rounds)).then(() => child.kill('SIGKILL'))),
    );
  }
  await startChild();

  const task = servers.app().taskNamed('echo');
  const idle = { waiting: 0, running: 0, delayed: 0 };
  const chunks = () => servers.celery.client.keys(`${testPrefix()}:*`);
  const progress = async () => ({ queued: await servers.queued(), chunks: await chunks(), ...(await task.stats()) });
  await expect.poll(progress, { timeout: 60_000, interval: 200 }).toMatchObject({ queued: 0, chunks: [], ...idle });
  await servers.skipAhead(5_000);
  await withQuickSweeps(servers.serveEcho);
  await expect.poll(leftovers).toEqual([]);

  await expectAccounted(task, total);
}, 180_000);
