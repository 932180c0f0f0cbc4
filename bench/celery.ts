import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { CELERY_BACKEND_DB, inCalls, type Load, makePayloads, nowMs, type Payload, TASK } from './load.js';
import type { Rig, Team } from './rig.js';
import { type Drained, drain, STALL_MS } from './trials.js';

/** Drains a list of messages as Celery writes them. With results, the clock stops when Celery's backend has them all. */
export async function drainCelery(rig: Rig, team: Team, load: Load): Promise<Drained> {
  const { redis } = rig;
  const backend = redis.duplicate({ db: CELERY_BACKEND_DB });
  const payloads = makePayloads(0, load.count, load.payloadBytes);
  await inCalls(payloads, (call) => redis.lpush('staged', ...call.map((payload) => message(payload, load.results))));
  const feed = async (): Promise<number> => {
    const startedAtMs = nowMs();
    await redis.rename('staged', 'celery');
    return startedAtMs;
  };
  const finish = async (): Promise<number> => {
    const givesUpAtMs = nowMs() + STALL_MS;
    while ((await backend.dbsize()) < load.count && nowMs() < givesUpAtMs) await sleep(5);
    return nowMs();
  };
  const drained = await drain(
    rig,
    team,
    { ...load, celery: true },
    { feed, finish: load.results ? finish : undefined },
  );
  const stored = (await backend.keys('celery-task-meta-*')).length;
  await backend.flushdb();
  await backend.quit();
  if (stored !== (load.results ? load.count : 0)) throw new Error(`Celery's backend has ${stored} results`);
  return drained;
}

/** The body and the headers of a call, as Celery writes them. */
export function celeryCall(payload: Payload, wantsResult: boolean) {
  const id = randomUUID();
  const body = [[payload], {}, { callbacks: null, errbacks: null, chain: null, chord: null }];
  const headers = {
    lang: 'py',
    task: TASK,
    id,
    shadow: null,
    eta: null,
    expires: null,
    group: null,
    group_index: null,
    retries: 0,
    timelimit: [null, null],
    root_id: id,
    parent_id: null,
    argsrepr: `(${JSON.stringify(payload).slice(0, 1024)},)`,
    kwargsrepr: '{}',
    origin: 'gen1@bench',
    ignore_result: !wantsResult,
  };
  return { id, body: Buffer.from(JSON.stringify(body)), headers };
}

function message(payload: Payload, wantsResult: boolean): string {
  const { id, body, headers } = celeryCall(payload, wantsResult);
  return JSON.stringify({
    body: body.toString('base64'),
    'content-encoding': 'utf-8',
    'content-type': 'application/json',
    headers,
    properties: {
      correlation_id: id,
      reply_to: id,
      delivery_mode: 2,
      delivery_info: { exchange: '', routing_key: 'celery' },
      priority: 0,
      body_encoding: 'base64',
      delivery_tag: id,
    },
  });
}
