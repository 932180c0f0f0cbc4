import { spawnSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import sqlite from 'node-sqlite3-wasm';
import { expect, test } from 'vitest';
import { range } from '../support/harness.js';
import { complete, filesOf, launch, outputOf, recipientsOf, root } from './launch.js';

const read = (path) => readFileSync(join(root, path), 'utf8');
const total = (batches, count) => batches.reduce((sum, batch) => sum + batch[count], 0);

function query(file, sql) {
  const db = new sqlite.Database(file, { readOnly: true });
  const rows = db.all(sql);
  db.close();
  return rows;
}

test('bulk-email delivers each row once, retries a 450, and keeps a 550 as a dead letter', async () => {
  const { output, batches } = await complete('example', 'bulk-email');

  const addresses = read('examples/bulk-email/recipients.csv').match(/^.+@example\.com/gm);
  expect(addresses).toContain('busy@example.com');
  expect(recipientsOf('bulk-email')).toEqual(addresses.filter((address) => address !== 'unknown@example.com').sort());
  expect(filesOf('bulk-email')).toContainEqual(expect.stringContaining('Hello Sales, Example Ltd,'));
  expect([total(batches, 'retried'), total(batches, 'failed')]).toEqual([1, 1]);
  expect(output.match(/^Dead letter.*/gm)).toEqual([expect.stringMatching(/unknown@example.com: .*550/)]);
});

test('email-api gets through a 429 with no retry, lets a reset overtake, and has a result for each reader', async () => {
  const { output, batches } = await complete('example', 'email-api');

  const results = readFileSync(outputOf('email-api', 'results.txt'), 'utf8');
  expect(new Set(results.match(/^harvest\/reader\d+@/gm)).size).toBe(599);
  expect(new Set(results.match(/message-\d+$/gm)).size).toBe(599);
  expect(results).toContain('harvest/unknown@example.com: No such mailbox');
  expect(output).toContain('The provider accepted 600 emails');
  expect(total(batches, 'released')).toBeGreaterThanOrEqual(50);
  expect([total(batches, 'retried'), total(batches, 'failed')]).toEqual([0, 1]);
  expect(Number(/reset went out as message-(\d+)/.exec(output)[1])).toBeLessThan(600);
  // Both tasks spend one daily quota.
  expect(Number(/'50000\/d'\s*│\s*(\d+)/.exec(output)[1])).toBe(total(batches, 'size'));
});

test('search-index writes only the last version of each product, in a batch for each shop', async () => {
  const { output, batches } = await complete('example', 'search-index');

  const indexed = (shop) => query(outputOf('search-index', `${shop}.db`), 'SELECT text FROM products ORDER BY rowid');
  expect(output).toContain('86 edits left 5 requests waiting.');
  expect(
    batches
      .slice(0, 2)
      .map(({ key, size, trigger }) => [key, size, trigger])
      .sort(),
  ).toEqual([
    ['bakery', 3, 'quiet'],
    ['dairy', 2, 'quiet'],
  ]);
  expect(indexed('bakery')).toHaveLength(3);
  expect(indexed('dairy')).toEqual([{ text: 'Yoghurt with plums' }, { text: 'Salted butter' }]);
  expect(output.match(/(?<=at the dairy: ).*/g)).toEqual(['Yoghurt with honey', 'nothing']);
});

test('report-pipeline writes every sale in bulk, and then builds one report of them all', async () => {
  const { batches } = await complete('example', 'report-pipeline');

  const ofTask = (name) => batches.filter((batch) => batch.task === name);
  expect(ofTask('fetch-sales')).toHaveLength(12);
  expect(ofTask('save-sale').map((batch) => batch.size)).toEqual([1000, 1000, 400]);
  expect(ofTask('build-report')).toMatchObject([{ succeeded: 1 }]);
  expect(query(outputOf('report-pipeline', 'sales.db'), 'SELECT count(*) AS n FROM sales')).toEqual([{ n: 2400 }]);
  // Each of 12 shops sells each product 50 times.
  expect(readFileSync(outputOf('report-pipeline', '2026-09-30.txt'), 'utf8').split('\n')).toEqual([
    'Sales of 2026-09-30',
    '  3900.00 EUR  honey',
    '  2520.00 EUR  flour',
    '  1860.00 EUR  eggs',
    '  1530.00 EUR  oats',
    '',
  ]);
});

test('sqlite-insert stores every row of one batch but the bad one', async () => {
  const { output, batches } = await complete('example', 'sqlite-insert');

  const rows = query(outputOf('sqlite-insert', 'readings.db'), 'SELECT sensor FROM readings ORDER BY rowid');
  const good = range(1000).filter((index) => index !== 617);
  expect(rows).toEqual(good.map((index) => ({ sensor: `silo-${index}` })));
  expect(batches).toMatchObject([{ size: 1000, succeeded: 999, failed: 1 }]);
  expect(output.match(/^Dead letter.*/gm)).toEqual([expect.stringMatching(/silo-617.*CHECK constraint failed/)]);
});

test('click-counter counts every click that its web server took', async () => {
  const { batches } = await complete('example', 'click-counter');

  expect(query(outputOf('click-counter', 'clicks.db'), 'SELECT * FROM clicks ORDER BY link')).toEqual([
    { link: '/blog', count: 100 },
    { link: '/docs', count: 500 },
    { link: '/pricing', count: 300 },
  ]);
  expect(total(batches, 'size')).toBe(900);
  expect(batches.length).toBeLessThan(100);
});

test('primes finds the known count, in two processes', async () => {
  const { output } = await complete('example', 'primes');

  expect(output).toContain('20 of 20 ranges are ready');
  expect(output).toContain('There are 664,579 primes below 10,000,000.');
  expect(output.match(/^Process \d+ searched/gm)).toHaveLength(2);
});

test('fastify runs its sign-ups in batches, and serves the metrics and the dashboard', async () => {
  const { output } = await complete('example', 'fastify');

  expect(output.match(/(?<=^Welcoming )\d+/gm)).toEqual(['50', '50', '20']);
  expect(output).toContain('sheaf_requests_total{task="welcome",outcome="succeeded"} 119');
  expect(output).toContain('sheaf_backlog{task="welcome",state="dead"} 1');
  expect(output).toContain('sheaf_healthy 1');
  expect(output).toContain('The dashboard answers 200, and its data 401 without the token');
  expect(output).toContain('After a pause from the dashboard, the task is paused: true');
});

test('Ctrl-C leaves none of the processes of an example running', async () => {
  const run = launch('example', 'primes');
  await expect.poll(() => run.output, { timeout: 100_000 }).toContain('ranges are ready');
  process.kill(-run.pid, 'SIGINT');
  expect(await run.ended).toBe(130);
  expect(run.redisFolders()).toEqual([]);
});

test('with no name it lists the examples, and the manual gives the command of each', async () => {
  const { output } = await complete('example');

  const commands = output.match(/npm run example \S+/g);
  expect(commands).toContain('npm run example primes');
  for (const command of commands) expect(read('docs/examples.md')).toContain(command);
});

test.each(['prime', 'support', '../examples/primes'])('the name "%s" is refused, with the list', async (name) => {
  const run = launch('example', name);
  expect(await run.ended).toBe(1);
  expect(run.output).toContain(`There is no example named "${name}".`);
  expect(run.output).toContain('npm run example primes');
});

test('the examples type-check', () => {
  const tsc = spawnSync(join(root, 'node_modules/.bin/tsc'), ['-p', 'examples'], { cwd: root, encoding: 'utf8' });
  expect(tsc).toMatchObject({ stdout: '', status: 0 });
});
