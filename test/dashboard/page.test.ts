import { hostname } from 'node:os';
import { expect, onTestFinished, test } from 'vitest';
import { startRedis } from '../../scripts/redis-server.js';
import { gate, makeApp, range, recorder, sendAll, serve, startWorker, useRedis } from '../support/harness.js';
import {
  answer,
  button,
  lookUp,
  openFirstGroup,
  openFirstLetter,
  region,
  shows,
  skipAhead,
  tells,
  useBrowser,
} from './browser.js';
import { startDashboard, withDeadLetters } from './support.js';

const redis = useRedis();
const open = useBrowser();

const HTML = '<img src=x onerror="document.title=1"><b>bold</b>';

const untilReady = (locator) => locator.click({ trial: true });
const stat = (task, name) => expect.poll(async () => (await task.stats())[name]);

test('a buffer is seen to fill and to flush', async () => {
  const { handler, sizes } = recorder();
  const task = await serve(redis, { flushEvery: 5, flushInterval: 600 }, handler);
  const page = await open(await startDashboard(redis));
  const buffer = region(page, 'Buffer');
  await shows(buffer, '0 of 5');

  await sendAll(task, range(3));
  await shows(buffer, /3 of 5Flush in (10m|9m)/);
  expect(await buffer.getByRole('meter').getAttribute('value')).toBe('0.6');

  await sendAll(task, range(2));
  await shows(buffer, '0 of 5');
  await skipAhead(page, 5_000);
  await shows(region(page, 'Flushed by'), 'count 100%');
  await shows(page.getByRole('figure', { name: 'Batch fill' }), '100%');
  expect(sizes()).toEqual([5]);
  expect(await page.locator('figure canvas').count()).toBe(3);
});

test('a dead letter whose arguments hold HTML is shown as text, and replayed', async () => {
  const task = await withDeadLetters(redis, [HTML], () => new Error(HTML));
  const page = await open(await startDashboard(redis));
  const letter = await openFirstLetter(page);

  await shows(region(letter, 'Arguments'), HTML);
  await shows(region(letter, 'Error'), `Error: ${HTML}\n    at `);
  expect(await page.locator('main img, main b').count()).toBe(0);
  expect(await page.title()).toBe('Sheaf');

  task.mend();
  await button(letter, 'Replay').click();
  await tells(page, 'Replayed 1 dead letter.');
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
  await tells(page, 'Nothing was replayed. Skipped 1: a letter is skipped if it may have run');

  const letter = await openFirstGroup(page);
  await shows(letter, 'May have run');
  await button(letter, 'Replay').click();
  await shows(dialog, 'its work may already be done');
  expect(values()).toEqual(['slow']);
  await button(dialog, 'Replay anyway').click();
  await expect.poll(values).toEqual(['slow', 'slow']);
});

test('removal asks first, and older letters come a page at a time with the focus kept', async () => {
  const task = await withDeadLetters(redis, range(12));
  const page = await open(await startDashboard(redis));
  const letters = region(page, 'Dead letters');
  const letter = await openFirstGroup(page);
  await button(letters, 'Show older').press('Enter');
  await shows(letters, 'Showing 12 of 12');
  await shows(page.locator(':focus'), /^Showing 12 of 12/);

  await button(letters, 'Remove').first().click();
  await shows(page.getByRole('dialog'), 'Remove 12 dead letters?');
  await page.keyboard.press('Escape');
  await button(letter, 'Remove').click();
  await answer(page, 'Remove');
  await shows(letter, 'Removed');
  expect((await task.stats()).dead).toBe(11);
});

test('a refresh keeps focus, selected text and open details', async () => {
  const task = await withDeadLetters(redis, ['first'], (value) => new Error(value));
  const page = await open(await startDashboard(redis));
  const letter = await openFirstLetter(page);
  const toggle = letter.getByRole('button', { expanded: true });
  await toggle.focus();
  await region(page, 'Arguments').locator('pre').selectText();

  await sendAll(task, ['first', 'other', 'other', 'other']);
  await task.app.sendTask('another task');
  await shows(region(page, 'Dead letters'), /Now 2: reload.*3Error other/);
  await shows(region(page, 'Tasks'), 'another task');

  expect(await toggle.evaluate((element) => element === document.activeElement)).toBe(true);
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
  await untilReady(button(panel, 'Resume'));
  await page.keyboard.press('Enter');
  await tells(page, 'Resumed task.');
  await untilReady(button(panel, 'Flush now'));
  await button(panel, 'Flush now').press('Enter');
  await expect.poll(() => batches).toMatchObject([{ values: ['waiting'], trigger: 'manual' }]);
});

test('a look-up says whether a request is waiting, delayed, running on which worker, ended or unknown', async () => {
  const busy = gate();
  const task = await serve(redis, { flushEvery: 2, flushInterval: 600 }, async ([request]) => {
    await busy.opened;
    request.resolve({ total: 12n });
  });
  await task.applyAsync([], { id: 'order/7' });
  await task.applyAsync([], { id: 'later', eta: '2099-06-15T12:00:00Z' });
  const page = await open(await startDashboard(redis));

  await shows(await lookUp(page, 'later'), /PENDING in task, delayed until .*Jun/);
  await shows(await lookUp(page, 'order/8'), 'No task knows this id');
  await shows(await lookUp(page, 'order/7'), 'PENDING in task, waiting');
  await task.flush();
  await stat(task, 'running').toBe(1);
  await shows(await lookUp(page, 'order/7'), `running on ${hostname()}, pid ${process.pid}`);
  busy.open();
  await task.result('order/7').get();
  await button(page, 'Look again').click();
  await shows(region(page, 'Request'), 'SUCCESS in taskResult{ total: 12n }');
});

test('what waits is shown by priority and by key, and one key is flushed and another purged', async () => {
  const { handler, values } = recorder();
  const task = await serve(redis, { flushEvery: 100, flushInterval: 600, groupBy: ({ args }) => args[0] }, handler);
  await sendAll(task, ['oldest'], { priority: 'low' });
  await expect.poll(() => task.status()).toMatchObject({ keys: 1 });
  await sendAll(task, [HTML, HTML, HTML]);
  await sendAll(task, ['urgent', 'urgent'], { priority: 'high' });
  const page = await open(await startDashboard(redis));
  const card = region(page, 'Waiting');
  const rowOf = (key) => card.getByRole('listitem').filter({ hasText: key }).last();
  await shows(card, /high 2normal 3low 1<img.*3 waiting.*urgenthigh2 waiting.*oldestlow1 waiting/);
  await button(card, 'Oldest keys').click();
  await shows(card, /low 1oldestlow1 waiting/);

  await button(rowOf('urgent'), 'Flush').click();
  await answer(page, 'Flush');
  await expect.poll(values).toEqual(['urgent', 'urgent']);
  await button(rowOf('bold'), 'Purge').click();
  await shows(page.getByRole('dialog'), HTML);
  await answer(page, 'Purge');
  await tells(page, 'Purged 3 waiting requests');
  expect((await task.backlog()).largestKeys).toMatchObject([{ key: 'oldest', waiting: 1 }]);
});

test('it shows how much of each limit is used, who rests, and the ticks that a saved schedule skips', async () => {
  const app = makeApp(redis);
  const rateLimit = [app.limit('provider', { requests: '10/h' }), { requests: '2/h' }];
  const mail = app.batches('mail', { flushEvery: 1, rateLimit }, () => {});
  const hooks = app.batches('hooks', { flushEvery: 1, groupBy: () => 'slow.example' }, (_, batch) =>
    batch.throttle(600, { key: true }),
  );
  await startWorker(app);
  await Promise.all([sendAll(mail, range(3)), hooks.delay()]);
  await app.saveSchedule('ping', { task: hooks, every: 0.2, overlap: 'skip' });
  const page = await open(await startDashboard(redis));

  await shows(region(page, 'Limits'), /providershared2 of 10 requests\/h.*slow.example is throttled until \d\d:/);
  await shows(region(page, 'Limits'), /mailtask2 of 2 requests\/hRate-limited until \d\d:/);
  await shows(region(page, 'Schedules'), /ping.*Every 0.2s · savedSkipped \d+ tick/);
});

test('a link scrolls to its row, long names are shown whole, and the filter ignores accents', async () => {
  const app = makeApp(redis);
  const long = `z${'long.'.repeat(30)}`;
  const names = [...range(40).map((index) => `task ${index}`), `${long}1`, `${long}2`, 'İstanbul', 'cafe\u0301'];
  await Promise.all(names.map((name) => app.sendTask(name)));
  const page = await open(`${await startDashboard(redis)}#task=${long}2`);
  const isWhollySeen = (link) => {
    const { left, right, top, bottom } = link.getBoundingClientRect();
    const isOnTop = (y) => document.elementFromPoint((left + right) / 2, y) === link;
    return (
      isOnTop(top + 1) &&
      isOnTop(bottom - 1) &&
      link.scrollHeight <= link.clientHeight &&
      link.scrollWidth <= link.clientWidth
    );
  };
  expect(await page.getByRole('link', { name: `${long}2` }).evaluate(isWhollySeen)).toBe(true);

  for (const [typed, found] of [
    ['istanbul', 'İstanbul'],
    ['CAFÉ', 'cafe\u0301'],
  ]) {
    await page.getByLabel('Filter tasks').fill(typed);
    await expect.poll(() => page.locator('tbody a').allTextContents()).toEqual([found]);
  }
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

test('it asks for the token, keeps the focus in the page, and offers no action when read-only', async () => {
  const task = await withDeadLetters(redis, []);
  await task.campaign('spring').add(['a'], (value) => ({ args: [value] }));
  const keyed = task.app.batches('with keys', { flushEvery: 9, flushInterval: 600, groupBy: () => 'key' }, () => {});
  await keyed.delay();
  const page = await open(await startDashboard(redis, { token: 'secret', readOnly: true }));
  await page.getByLabel('Token').fill('wrong');
  await button(page, 'Sign in').click();
  await shows(page.getByRole('alert'), 'not accepted');
  await page.getByLabel('Token').fill('secret');
  await page.keyboard.press('Enter');
  await shows(page.locator('main:focus'), 'Tasks');

  const actions = page.getByRole('button', { name: /Replay|Remove|Flush|Purge|Pause|Cancel/ });
  await shows(await openFirstGroup(page), "'a'");
  expect(await actions.count()).toBe(0);
  await page.getByRole('link', { name: 'with keys' }).click();
  await shows(region(page, 'Waiting'), 'key1 waiting');
  expect(await actions.count()).toBe(0);
  await page.getByRole('link', { name: 'spring' }).click();
  await shows(region(page, 'Failures'), 'boom');
  expect(await actions.count()).toBe(0);
});

test('at 320 px, every view stays within the screen, whatever its text', async () => {
  const long = 'x'.repeat(100);
  const app = makeApp(redis);
  const options = {
    flushEvery: 2,
    flushInterval: 600,
    groupBy: ({ args }) => args[0],
    rateLimit: app.limit(long, { requests: '9/h' }),
  };
  const task = app.batches(long, options, () => Promise.reject(new Error(long.repeat(50))));
  await startWorker(app);
  await task.campaign(long).add([long, long, long.repeat(10)], (value, index) => ({ args: [value], id: long + index }));
  await app.saveSchedule(long, { task, every: 86_400 });
  const page = await open(await startDashboard(redis), { viewport: { width: 320, height: 640 }, colorScheme: 'dark' });
  const edges = (elements) => elements.map((element) => element.getBoundingClientRect().right);
  const expectToFit = async (locator) => {
    await locator.waitFor();
    // A card hides what overflows it, and ends 10 px before the screen does.
    expect(Math.max(...(await page.locator('.card *').evaluateAll(edges)))).toBeLessThanOrEqual(310);
    expect(await page.evaluate(() => document.documentElement.scrollWidth)).toBe(320);
  };

  await openFirstLetter(page);
  await button(page, 'Purge').waitFor();
  await expectToFit(region(page, 'Arguments'));
  await page.getByRole('link', { name: 'Campaigns', exact: true }).click();
  await expectToFit(region(page, `Campaigns of ${long}`).getByRole('link'));
  await region(page, `Campaigns of ${long}`).getByRole('link').click();
  await expectToFit(button(page, 'Replay all'));
  await expectToFit(region(await lookUp(page, `${long}/${long}0`), 'Arguments'));
});
