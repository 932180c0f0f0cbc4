import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { useRedis } from '../support/harness.js';
import { project, run } from './support.js';

const redis = useRedis();

/** The names of the packages that a command loads, from V8's record of the scripts that ran. */
async function packagesLoadedBy(args) {
  const folder = join(project({}), 'coverage');
  expect((await run(redis, args, { env: { NODE_V8_COVERAGE: folder } })).code).toBe(0);
  const scripts = readdirSync(folder).flatMap((name) => JSON.parse(readFileSync(join(folder, name), 'utf8')).result);
  return [...new Set(scripts.flatMap(({ url }) => /.*node_modules\/([^/]+)/.exec(url)?.[1] ?? []))];
}

test('--help loads no package but the argument parser', async () => {
  expect(await packagesLoadedBy(['--help'])).toEqual(['commander']);
});

test('a simple command does not load the packages of the others', async () => {
  const loaded = await packagesLoadedBy(['status', '--json']);
  expect(loaded).toContain('ioredis');
  for (const name of ['jiti', 'csv-parse', 'cli-progress', 'prom-client']) expect(loaded).not.toContain(name);
});
