import { fork } from 'node:child_process';
import { once } from 'node:events';
import { Agent, request } from 'node:http';
import { join } from 'node:path';
import { App, type Request } from 'sheaf';
import { makePayloads, type Payload, TASK } from './load.js';
import type { Rig } from './rig.js';
import type { Experiment } from './rounds.js';
import type { Sample, Settings } from './row.js';

type Post = (payloads: Payload[]) => Promise<void>;

const CALL_MS = 20;
const CONCURRENCY = 8;

/**
 * Sends a campaign with own ids through a stand-in for a bulk API. The ideal is the same calls, as many at once, from a
 * list in memory.
 */
export function realJobExperiment(rig: Rig, { count, batchSize, payloadBytes }: Settings): Experiment {
  const batches = CONCURRENCY * Math.ceil(count / 2 / batchSize / CONCURRENCY);

  async function withNoQueue(payloads: Payload[], post: Post): Promise<void> {
    let next = 0;
    const caller = async (): Promise<void> => {
      while (next < batches) await post(payloads.slice(next * batchSize, ++next * batchSize));
    };
    await Promise.all(Array.from({ length: CONCURRENCY }, caller));
  }

  async function measure(post: Post): Promise<Sample[]> {
    await rig.redis.flushdb();
    const payloads = makePayloads(0, batches * batchSize, payloadBytes);
    const idealMs = await timeOf(() => withNoQueue(payloads, post));

    const app = new App({ broker: rig.url });
    const task = app.batches(TASK, { flushEvery: batchSize }, (requests: Request<[Payload]>[]) =>
      post(requests.map(({ args }) => args[0])),
    );
    const campaign = task.campaign('newsletter');
    await task.pause();
    await campaign.add(payloads, (payload) => ({ args: [payload], id: `recipient-${payload.n}@example.com` }));
    await campaign.seal();
    await app.worker({ concurrency: CONCURRENCY }).start();
    const tookMs = await timeOf(async () => {
      await task.resume();
      const { succeeded } = await campaign.wait();
      if (succeeded !== payloads.length) throw new Error(`${succeeded} of ${payloads.length} requests succeeded`);
    });
    await app.close();
    return [{ value: (payloads.length / tookMs) * 1000 }, { value: (100 * idealMs) / tookMs }];
  }

  return {
    rows: [
      { name: 'a real job', unit: 'requests/s' },
      { name: 'a real job, its share of the ideal rate', unit: '%' },
    ],
    runners: { sheaf: () => withStandIn(measure) },
  };
}

async function withStandIn<Result>(work: (post: Post) => Promise<Result>): Promise<Result> {
  const server = fork(join(import.meta.dirname, 'stand-in.js'), [String(CALL_MS)]);
  const [port] = await once(server, 'message');
  const agent = new Agent({ keepAlive: true });
  const to = { host: '127.0.0.1', port, method: 'POST', agent };
  try {
    return await work(async (payloads) => {
      const [reply] = await once(request(to).end(JSON.stringify(payloads)), 'response');
      await reply.toArray();
    });
  } finally {
    agent.destroy();
    server.disconnect();
  }
}

async function timeOf(work: () => Promise<void>): Promise<number> {
  const startedAtMs = performance.now();
  await work();
  return performance.now() - startedAtMs;
}
