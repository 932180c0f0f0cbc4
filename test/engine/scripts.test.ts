import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { describe, expect, onTestFinished, test } from 'vitest';
import * as format from '../../dist/store/format.js';
import { bundleLua } from '../../scripts/bundle-lua.js';
import { auditTask } from '../support/audit.js';
import { baseOf, range, sendAll, useRedis } from '../support/harness.js';
import { caller } from '../support/stage.js';

const redis = useRedis();

test('a Lua error names its source file and line', async () => {
  const task = caller(redis);
  await task.delay();
  await redis.client.set(`${baseOf('task')}letters`, 'no stream');
  const { message } = await task.stats().catch((error) => error);
  await redis.client.del(`${baseOf('task')}letters`);
  const [, file, line] = /(src\/\S+\.lua):(\d+)/.exec(message);
  const source = readFileSync(new URL(`../../${file}`, import.meta.url), 'utf8');
  expect(source.split('\n')[line - 1]).toContain("call('XLEN', keys.letters)");
});

describe('the build refuses', () => {
  function bundle(body, hotNames = {}) {
    const root = mkdtempSync(join(tmpdir(), 'sheaf-lua-'));
    onTestFinished(() => rmSync(root, { recursive: true }));
    mkdirSync(join(root, 'lua'));
    const start = "local keys = require('keys')\nlocal M = {}\nlocal total = 0 local totals = { total }\n";
    writeFileSync(join(root, 'lua/job.lua'), `${start}function M.run(args)\n${body}\nend\nreturn M\n`);
    const fields = { args: { count: { kind: 'number' } }, reply: { sum: { kind: 'number' } } };
    return bundleLua(root, ['lua'], format, [{ name: 'job', entry: 'job.run', keys: {}, ...fields }], hotNames);
  }

  test.each([
    ['an argument that is not declared', 'return { sum = args.cuont }', 'does not declare cuont'],
    ['a part of a reply that is not declared', 'return { sums = 1 }', 'does not declare sums'],
    ['an unknown key', 'return { sum = keys.straem }', 'no key is named straem'],
    ['an unknown field of meta', 'return { sum = meta.steamed }', 'no field "steamed"'],
    ['a field of meta that would lack its default', 'return { sum = M.meta.streamed }', 'only as meta.name'],
    ['an unknown function', 'return M.walk()', 'job exports no walk'],
    ['a local that hides a top-level name', 'local total = 1', 'total would hide'],
  ])('%s, and says where', (_, body, message) => {
    expect(() => bundle(body)).toThrow(new RegExp(`^lua/job.lua:5: .*${message}`));
  });

  test('a hot name that its module lacks', () => {
    expect(() => bundle('', { job: 'M.run sum' })).toThrow('the hot name sum is not in the Lua module job');
  });

  test('a hot variable that is made from another', () => {
    expect(() => bundle('', { job: 'totals' })).toThrow('lua/job.lua:3: a hot variable may hold only constants');
  });
});

test.each([
  ['a lost index entry', 'blocks', 'the index of ids'],
  ['a lost delayed request', 'parked', 'the index of ids'],
  ['a lost stream', 'lane', 'meta.streamed'],
])('the audit finds %s', async (_, name, fault) => {
  const key = baseOf('task') + name;
  await sendAll(caller(redis), range(300));
  await sendAll(caller(redis), range(3), { countdown: 60 });
  await redis.client.rename(key, 'aside');
  const faults = await auditTask(redis.client, baseOf('task'));
  await redis.client.rename('aside', key);
  expect(faults).toContainEqual(expect.stringContaining(fault));
});
