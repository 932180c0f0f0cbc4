import { spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { makeApp, range, testPrefix, useRedis } from '../support/harness.js';
import { appModule, project } from './support.js';

const redis = useRedis();
const main = join(import.meta.dirname, '../../dist/cli/main.js');
const FAILED = { status: 1, stderr: expect.stringMatching(/^sheaf: the output could not be written: EFBIG.*\n$/) };

/** Runs the command with its output in a file that cannot grow past so many blocks. */
function runWithRoomFor(blocks, args, files = {}) {
  const script = `ulimit -f ${blocks}; exec "$@" > out`;
  const { status, stderr } = spawnSync('sh', ['-c', script, 'sh', process.execPath, main, ...args], {
    cwd: project(files),
    env: { ...process.env, SHEAF_BROKER_URL: redis.url },
    encoding: 'utf8',
    timeout: 30_000,
    killSignal: 'SIGKILL',
  });
  return { status, stderr };
}

test.each([[['status']], [['status', '--watch']], [['--help']]])('%j fails with one line', (args) => {
  expect(runWithRoomFor(0, ['--prefix', testPrefix(), ...args])).toEqual(FAILED);
});

test.each([50, 2_000])('an export of %i results that is cut short fails with one line', async (count) => {
  const campaign = makeApp(redis).taskNamed('task').campaign('spring');
  await campaign.add(range(count), (value) => ({ args: [value] }));
  await campaign.cancel();
  expect(runWithRoomFor(1, ['--prefix', testPrefix(), 'campaign', 'export', 'task', 'spring'])).toEqual(FAILED);
});

test('a worker that cannot write its log stops, and says why', () => {
  const files = { 'tasks.js': appModule(`app.task('task', {}, () => {});`) };
  expect(runWithRoomFor(0, ['-A', 'tasks.js', 'worker'], files)).toEqual(FAILED);
});
