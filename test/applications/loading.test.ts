import { execFile } from 'node:child_process';
import { mkdtempSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { expect, onTestFinished, test } from 'vitest';
import { testPrefix, useRedis } from '../support/harness.js';

const redis = useRedis();

test('a program that makes one call loads only what calling needs', async () => {
  const folder = mkdtempSync(join(tmpdir(), 'sheaf-loading-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  const program = `
    import { App } from 'sheaf';
    const app = new App({ broker: '${redis.url}', prefix: '${testPrefix()}' });
    await app.batches('task', {}).delay(1);
    await app.close();`;

  // V8 lists every script that ran.
  const options = { cwd: import.meta.dirname, env: { ...process.env, NODE_V8_COVERAGE: folder } };
  await promisify(execFile)(process.execPath, ['--input-type=module', '--eval', program], options);

  const scripts = readdirSync(folder).flatMap((name) => JSON.parse(readFileSync(join(folder, name), 'utf8')).result);
  const urls = scripts.map(({ url }) => url);
  const own = urls.flatMap((url) => (url.includes('node_modules') ? [] : (/\/dist\/(.*)/.exec(url)?.[1] ?? [])));
  expect(own).toContain('client/producer.js');
  // Options are checked at once, and `Worker` is exported, so these few must be there.
  const needed = /^(\w+\/options|schedule\/timetable|worker\/(worker|events))\.js$/;
  const ofOthers = own.filter((path) => /^(cli|dashboard|metrics|celery|schedule|worker)\//.test(path));
  expect(ofOthers.filter((path) => !needed.test(path))).toEqual([]);
  expect(urls.filter((url) => /node_modules\/(luxon|cron-parser|p-queue|prom-client|jiti)\//.test(url))).toEqual([]);
});
