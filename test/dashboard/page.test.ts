import { expect, onTestFinished, test } from 'vitest';
import { startRedis } from '../../scripts/redis-server.js';
import { gate, makeApp, range, recorder, sendAll, serve, useRedis } from '../support/harness.js';
import { useBrowser } from './browser.js';
import { startDashboard, withDeadLetters, withSupersededLetter } from './support.js';

const redis = useRedis();
const open = useBrowser();

const HTML = '<img src=x onerror="document.title=1"><b>bold</b>';

const region = (page, name) => page.getByRole('region', { name, exact: true });
const button = (scope, name) => scope.getByRole('button', { name, exact: true });
const shows = (locator, text) => expect.poll(() => locator.textContent(), { interval: 50 }).toMatch(text);
const stat = (task, name) => expect.poll(async () => (await task.stats())[name]);

/** Opens the first group of dead letters, and gives the row of its newest letter. */
async function openFirstGroup(page) {
  const group = region(page, 'Dead letters').getByRole('listitem').first();
  await group.getByRole('button', { expanded: false }).click();
  return group.getByRole('listitem').first();
}

test('a buffer is seen to fill and to flush', async () => {
  const { handler, sizes } = recorder();
  const task = await serve(redis, { flushEvery: 5, flushInterval: 600 }, handler);
  const page = await open(await startDashboard(redis));
  const buffer = page.getByRole('group', { name: 'Buffer' });
  await shows(buffer, '0 of 5');

  await sendAll(task, range(3));
  await shows(buffer, /3 of 5Flush in (10m|9m)/);
  expect(await buffer.getByRole('meter').getAttribute('aria-valuenow')).toBe('60');

  await sendAll(task, range(2));
  await shows(buffer, '0 of 5');
  await shows(page.getByRole('group', { name: 'Flushed by' }), 'count 100%');
  await shows(page.getByRole('figure', { name: 'Batch fill' }), '100%');
  expect(sizes()).toEqual([5]);
  expect(await page.locator('figure canvas').count()).toBe(3);
});

test('a dead letter whose arguments hold HTML is shown as text, and replayed', async () => {
  const task = await withDeadLetters(redis, [HTML], () => new Error(HTML));
  const page = await open(await startDashboard(redis));
  const letter = await openFirstGroup(page);
  await letter.getByRole('button', { expanded: false }).click();

  await shows(letter.getByRole('group', { name: 'Arguments' }), HTML);
  await shows(letter.getByRole('group', { name: 'Error' }), `Error: ${HTML}\n    at `);
  expect(await page.locator('main img, main b').count()).toBe(0);
  expect(await page.title()).toBe('Sheaf');

  task.mend();
  await button(letter, 'Replay').click();
  await shows(page.getByRole('status'), 'Replayed 1 dead letter.');
  await expect.poll(() => task.succeeded).toEqual([HTML]);
  await shows(region(page, 'Dead letters'), 'None.');
});

test('a request that may have run is replayed only after a warning', async () => {
  const hang = gate();
  const { handler, values } = recorder(() => hang.opened);
  const task = await serve(redis, { flushEvery: 1, timeLimit: 0.05 }, handler);
  await task.delay('slow');
  await stat(task, 'dead').toBe(1);
  hang.open();
  const page = await open(await startDashboard(redis));
  const dialog = page.getByRole('dialog');

  await button(region(page, 'Dead letters'), 'Replay').click();
  await button(dialog, 'Replay').click();
  await shows(page.getByRole('status'), 'Replayed 0 dead letters. Skipped 1 that may have run or was superseded.');

  const letter = await openFirstGroup(page);
  await shows(letter, 'May have run');
  await button(letter, 'Replay').click();
  await shows(dialog, 'its work may already be done');
  expect(values()).toEqual(['slow']);
  await button(dialog, 'Replay anyway').click();
  await expect.poll(values).toEqual(['slow', 'slow']);
});

test('removal asks first, and older letters come a page at a time', async () => {
  const task = await withDeadLetters(redis, range(12));
  const page = await open(await startDashboard(redis));
  const letters = region(page, 'Dead letters');
  const letter = await openFirstGroup(page);
  await button(letters, 'Show older').click();
  await shows(letters, 'Showing 12 of 12');

  await button(letters, 'Remove').first().click();
  await shows(page.getByRole('dialog'), 'Remove 12 dead letters?');
  await page.keyboard.press('Escape');
  await button(letter, 'Remove').click();
  await button(page.getByRole('dialog'), 'Remove').click();
  await shows(letters, 'Showing 11 of 11');
  expect((await task.stats()).dead).toBe(11);
});

test('a refresh keeps focus, selected text and open details', async () => {
  const task = await withDeadLetters(redis, ['first'], (value) => new Error(value));
  const page = await open(await startDashboard(redis));
  await (await openFirstGroup(page)).getByRole('button', { expanded: false }).click();
  const args = page.getByRole('group', { name: 'Arguments' });
  await args.focus();
  await args.selectText();

  await sendAll(task, ['first', 'other', 'other', 'other']);
  await task.app.sendTask('another task');
  await shows(region(page, 'Dead letters'), /Now 2: reload.*3Error other/);
  await shows(region(page, 'Tasks'), 'another task');

  expect(await args.evaluate((element) => element === document.activeElement)).toBe(true);
  expect(await page.evaluate(() => String(getSelection()))).toBe("[ 'first' ]");
});

test('one of 200 tasks is found and chosen by keyboard, then paused, resumed and flushed', async () => {
  const { handler, batches } = recorder();
  const task = await serve(redis, { flushEvery: 5, flushInterval: 600 }, handler);
  await Promise.all(range(199).map((index) => task.app.sendTask(index ? `other ${index}` : `a task & ${HTML}`)));
  await task.delay('waiting');
  const page = await open(await startDashboard(redis));
  const panel = region(page, 'Chosen task');
  await shows(panel, `a task & ${HTML}No worker`);
  expect(await page.locator('tbody tr').count()).toBe(200);

  await page.keyboard.type('/task');
  await shows(region(page, 'Tasks'), '2 of 200');
  for (const key of ['Tab', 'ArrowDown', 'Enter']) await page.keyboard.press(key);
  await shows(panel, /^taskActive/);

  await button(panel, 'Pause').press('Enter');
  await shows(panel, /^taskPaused/);
  await stat(task, 'paused').toBe(true);
  await page.keyboard.press('Enter');
  await stat(task, 'paused').toBe(false);
  await button(panel, 'Flush now').press('Enter');
  await expect.poll(() => batches).toMatchObject([{ values: ['waiting'], trigger: 'manual' }]);
});

test('a request is looked up by its id', async () => {
  const task = await serve(redis, { flushEvery: 1 }, ([request]) => request.resolve({ total: 12n }));
  await (await task.applyAsync([], { id: 'order/7' })).get();
  const page = await open(await startDashboard(redis));
  const box = page.getByLabel('Look up a request id');

  await box.fill('order/7');
  await box.press('Enter');
  await shows(region(page, 'Request'), 'SUCCESS in taskResult{ total: 12n }');
  await box.fill('order/8');
  await box.press('Enter');
  await shows(region(page, 'Request'), 'PENDING');
});

test('a look-up says when a delayed request is due', async () => {
  await makeApp(redis).taskNamed('task').applyAsync([], { id: 'delayed', eta: '2099-06-15T12:00:00Z' });
  const page = await open(await startDashboard(redis));
  await page.getByLabel('Look up a request id').fill('delayed');
  await page.keyboard.press('Enter');
  await shows(region(page, 'Request'), /PENDING in task, delayed until .*Jun/);
});

test('a look-up notes a superseded letter, and offers no replay of it', async () => {
  await withSupersededLetter(redis, 'invoice');
  const page = await open(await startDashboard(redis));
  await page.getByLabel('Look up a request id').fill('invoice');
  await page.keyboard.press('Enter');
  await shows(region(page, 'Request'), /SUCCESS in task.*This dead letter is superseded/);
  expect(await button(region(page, 'Request'), 'Replay').count()).toBe(0);
});

test('it says when Redis is away or hangs, and recovers by itself', async () => {
  const server = await startRedis();
  onTestFinished(() => server.stop());
  const page = await open(await startDashboard(server));
  const top = page.getByRole('banner');
  await shows(top, 'Live');

  server.child.kill('SIGSTOP');
  await shows(page.getByRole('alert'), 'No answer has come');
  server.child.kill('SIGCONT');
  await shows(top, 'Live');

  await server.kill();
  await shows(page.getByRole('alert'), /Redis is away.*no Redis answers/);
  await server.start();
  await makeApp(server).sendTask('after the outage');
  await shows(region(page, 'Tasks'), 'after the outage');
  await expect.poll(() => page.getByRole('alert').count()).toBe(0);
});

test('it asks for the token, and offers no action when read-only', async () => {
  await withDeadLetters(redis, ['a']);
  const page = await open(await startDashboard(redis, { token: 'secret', readOnly: true }));
  await page.getByLabel('Token').fill('wrong');
  await button(page, 'Sign in').click();
  await shows(page.getByRole('alert'), 'not accepted');
  await page.getByLabel('Token').fill('secret');
  await button(page, 'Sign in').click();

  await shows(await openFirstGroup(page), "'a'");
  expect(await page.getByRole('button', { name: /Replay|Remove|Flush|Pause/ }).count()).toBe(0);
});

test('on a phone, long text stays within the screen', async () => {
  const long = 'x'.repeat(5_000);
  await withDeadLetters(redis, [long], () => new Error(long));
  const page = await open(await startDashboard(redis), { viewport: { width: 360, height: 740 }, colorScheme: 'dark' });
  await (await openFirstGroup(page)).getByRole('button', { expanded: false }).click();
  await page.getByRole('group', { name: 'Arguments' }).waitFor();

  const edges = (elements) => elements.map((element) => element.getBoundingClientRect().right);
  expect(Math.max(...(await page.locator('body *').evaluateAll(edges)))).toBeLessThanOrEqual(360);
});
