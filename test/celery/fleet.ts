import { fork } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished } from 'vitest';
import { range, testPrefix } from '../support/harness.js';

/** How many messages a test with a fleet sends. SHEAF_CELERY_MESSAGES=20000 runs those tests at full size. */
export const messageCount = (usual) => Number(process.env.SHEAF_CELERY_MESSAGES ?? usual);

/** Worker processes for a test to kill, and the account of what they ran. */
export function makeFleet(servers, celery = servers.options()) {
  const folder = mkdtempSync(join(tmpdir(), 'sheaf-celery-'));
  const log = join(folder, 'ran');
  writeFileSync(log, '');
  const options = JSON.stringify({ broker: servers.sheaf.url, prefix: testPrefix(), celery });
  const children = [];
  onTestFinished(() => {
    for (const child of children) child.kill('SIGKILL');
    rmSync(folder, { recursive: true });
  });
  const startChild = async () => {
    const child = fork(new URL('./worker.js', import.meta.url), [options, log], { execArgv: [] });
    children.push(child);
    await once(child, 'message');
    return child;
  };

  /** Checks that each of `numbered(total)` ran once and succeeded, or else is known to have been lost with its worker. */
  const expectAccounted = async (task, total) => {
    const ran = readFileSync(log, 'utf8').split('\n').filter(Boolean).map(Number);
    const ranOnce = new Set(ran);
    expect(ran.length).toBe(ranOnce.size);
    const keys = range(total).map((value) => `celery-task-meta-${testPrefix()}-${value}`);
    const results = (await servers.inBackend((multi) => multi.mget(keys))).map((text) => JSON.parse(text));
    const isLost = (meta) => meta?.result?.exc_type === 'WorkerLostError';
    const hasRun = (meta, value) => meta?.status === 'SUCCESS' && meta.result === value && ranOnce.has(value);
    expect(range(total).filter((value) => !hasRun(results[value], value) && !isLost(results[value]))).toEqual([]);
    expect((await task.stats()).dead).toBe(results.filter(isLost).length);
  };
  return { startChild, expectAccounted };
}
