import { spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, onTestFinished, test } from 'vitest';
import { makeApp, testPrefix, useRedis } from '../support/harness.js';
import { ownProxy } from '../support/servers.js';
import { serveDoubles } from './support.js';

const redis = useRedis();
// The freeze itself is the fault, so it has a length.
const FROZEN_MS = 3_500;

// A serverless function: its app outlives each invocation, which here is a line on standard input.
const FUNCTION = `import { createInterface } from 'node:readline';
import { App } from 'sheaf';
const app = new App({ broker: process.argv[1], prefix: process.argv[2], sendTimeout: 3 });
for await (const line of createInterface({ input: process.stdin })) {
  const call = async () => (await app.sendTask('task', [Number(line)])).get();
  if (line === 'stats') void app.taskNamed('task').stats();
  else console.log(await call().catch((error) => error.name));
}`;

async function startFunction() {
  const proxy = await ownProxy(redis.server);
  const served = await serveDoubles(makeApp(redis));
  const child = spawn(process.execPath, ['--input-type=module', '--eval', FUNCTION, proxy.url, testPrefix()]);
  onTestFinished(() => void child.kill('SIGKILL'));
  const answers = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  const invoke = async (value) => {
    child.stdin.write(`${value}\n`);
    return (await answers.next()).value;
  };
  expect(await invoke(1)).toBe('2');
  return { ...served, proxy, child, invoke };
}

describe.each([
  ['was closed', (proxy) => proxy.cut()],
  [
    'has gone silent',
    (proxy) => {
      proxy.silence();
      proxy.restore();
    },
  ],
])('a frozen caller with sendTimeout: 3 wakes, and its connection %s', (_, killLinks) => {
  test('its next call is stored once, each time', async () => {
    const { proxy, child, invoke, seen, task } = await startFunction();
    for (const value of [2, 3]) {
      child.kill('SIGSTOP');
      killLinks(proxy);
      await sleep(FROZEN_MS);
      // A platform thaws a function because an invocation is waiting.
      const answer = invoke(value);
      child.kill('SIGCONT');
      expect(await answer).toBe(String(value * 2));
    }
    expect(seen.values()).toEqual([1, 2, 3]);
    expect(await task.stats()).toMatchObject({ waiting: 0, running: 0 });
  });

  test('its next call is stored, though an old reply was still to be read', async () => {
    const { proxy, child, invoke } = await startFunction();
    const asked = proxy.next(() => true);
    child.stdin.write('stats\n');
    await asked;
    child.kill('SIGSTOP');
    await sleep(FROZEN_MS);
    killLinks(proxy);
    const answer = invoke(2);
    child.kill('SIGCONT');
    expect(await answer).toBe('4');
  });

  test('the call that was on its way is stored once, though its first copy arrives late', async () => {
    const { proxy, child, invoke, seen, task } = await startFunction();
    const holding = proxy.holdBack('enqueue');
    const answer = invoke(2);
    const firstCopy = await holding;
    child.kill('SIGSTOP');
    killLinks(proxy);
    await sleep(FROZEN_MS);
    child.kill('SIGCONT');
    expect(await answer).toBe('4');
    await firstCopy.deliver();
    expect(await invoke(3)).toBe('6');
    expect(seen.values()).toEqual([1, 2, 3]);
    expect(await task.stats()).toMatchObject({ waiting: 0, running: 0 });
  });
});
