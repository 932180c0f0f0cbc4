import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { connect } from 'node:net';
import { expect, test } from 'vitest';
import { range } from '../support/harness.js';
import { complete, launch, outputOf, recipientsOf } from './launch.js';

/** Whether the Redis that the demo named in its output still listens. */
async function isRedisUp(output) {
  const socket = connect(Number(/Redis +127\.0\.0\.1:(\d+)/.exec(output)[1]), '127.0.0.1');
  const isUp = await once(socket, 'connect').then(Boolean, () => false);
  socket.destroy();
  return isUp;
}

test('npm start sends a campaign, an urgent email that overtakes it, and the summary from its callback', async () => {
  const { output } = await complete('start');

  const names = [...range(518, 1).map((number) => `user${number}`), 'busy', 'forgetful', 'owner'];
  expect(recipientsOf('demo')).toEqual(names.map((name) => `${name}@example.com`).sort());
  // The mail server numbers its files in order of arrival.
  const arrivals = range(names.length, 1).map((number) => readFileSync(outputOf('demo', `${number}.eml`), 'utf8'));
  expect(arrivals.findIndex((email) => email.includes('Subject: Reset your password'))).toBeLessThan(450);
  expect(arrivals.at(-1)).toContain('The campaign "harvest" is finished: 519 sent, 1 failed.');

  expect(output).toMatch(/campaign +█+ +520 of 520, finished/);
  expect(output).toContain('The campaign "harvest" is finished: 519 sent, 1 failed.');
  expect(output.match(/50 by count/g)).toHaveLength(10);
  expect(output).toContain(' 1 by interval');
  expect(output).toContain('unknown@example.com (550 No such mailbox)');
  await expect.poll(() => isRedisUp(output)).toBe(false);
});

test.each([
  ['Ctrl-C', 130, (pid) => process.kill(-pid, 'SIGINT')],
  ['SIGTERM', 143, (pid) => process.kill(pid, 'SIGTERM')],
])('%s in the middle of the demo leaves nothing behind', async (_, exitCode, interrupt) => {
  const run = launch('start');
  await expect.poll(() => run.output, { timeout: 50_000 }).toContain('A campaign of 520 emails');
  expect(await isRedisUp(run.output)).toBe(true);
  expect(run.redisFolders()).toHaveLength(1);

  interrupt(run.pid);
  expect(await run.ended).toBe(exitCode);
  expect(run.output).not.toMatch(/Summary|Error/);
  expect(run.redisFolders()).toEqual([]);
  await expect.poll(() => isRedisUp(run.output)).toBe(false);
});
