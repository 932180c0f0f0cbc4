// The page says only what is so, and does only what was chosen.
import { describe, expect, test } from 'vitest';
import { HELD, shiftClock } from '../support/engine.js';
import { gate, makeApp, range, sendAll, serve, startWorker, useRedis } from '../support/harness.js';
import { spawnWorker } from '../support/processes.js';
import { ownProxy } from '../support/servers.js';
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
import { http, post, startDashboard, withDeadLetters, withSupersededLetter } from './support.js';

const redis = useRedis();
const open = useBrowser();

/** A page whose dashboard reaches Redis through a proxy, and soon gives up on it. */
async function openThroughProxy() {
  const proxy = await ownProxy(redis.server);
  const page = await open(await startDashboard(proxy, {}, { sendTimeout: 0.5 }));
  await shows(page.getByRole('banner'), 'Live');
  return { proxy, page };
}

/** The names of the changes that a page asks for from now on. */
function postsOf(page) {
  const posts = [];
  page.on('request', (request) => request.method() === 'POST' && posts.push(/api\/([\w-]+)/.exec(request.url())[1]));
  return posts;
}

/** Clicks twice in one place, as a hand does. The page has time to act on the first click, and to redraw. */
async function doubleClick(page, target, untilDone) {
  await target.hover();
  for (const clickCount of [1, 2]) {
    await page.mouse.down({ clickCount });
    await page.mouse.up({ clickCount });
    await untilDone();
  }
}

describe('it says what is so', () => {
  test('the backlog chart has the peak of a burst that drains within one step', async () => {
    const task = await serve(redis, { ...HELD, flushEvery: 4_000 }, () => {});
    await (await sendAll(task, range(4_003))).results[0].get();
    await shiftClock(redis, 10_000);
    const page = await open(await startDashboard(redis));
    await shows(page.getByRole('figure', { name: 'Backlog' }), /peak 4,00[0-3]3$/);
  });

  test('an id that failed, was sent again and succeeded is a SUCCESS, with a note and no Replay', async () => {
    await withSupersededLetter(redis, 'invoice');
    const page = await open(await startDashboard(redis));
    await shows(await lookUp(page, 'invoice'), /SUCCESS in task.*This dead letter is superseded/);
    expect(await button(region(page, 'Request'), 'Replay').count()).toBe(0);
  });

  test('a flush says what happens next, for a task that is paused, limited, empty, without a worker or free', async () => {
    const app = makeApp(redis);
    const define = (name, options) => app.batches(name, { ...HELD, flushEvery: 2, ...options }, () => {});
    const [paused, free] = ['paused', 'free', 'empty'].map((name) => define(name));
    const limited = define('limited', { rateLimit: { batches: '1/h' } });
    await startWorker(app);
    await paused.pause();
    await Promise.all([paused.delay(), free.delay(), sendAll(limited, range(4)), app.sendTask('unserved')]);
    await expect.poll(() => limited.status()).toMatchObject({ rateLimited: true, waiting: 2 });
    const page = await open(await startDashboard(redis));

    for (const [name, outcome] of Object.entries({
      paused: '1 request of paused is due now. The task is paused, so no batch starts',
      limited: /2 requests of limited are due now. The task is rate-limited, so no batch starts for (1h|59m)/,
      unserved: '1 request of unserved is due now. The task has no worker',
      empty: 'Nothing was waiting in empty',
      free: /1 request of free is due now.$/,
    })) {
      await region(page, 'Tasks').getByRole('link', { name, exact: true }).click();
      await shows(region(page, 'Chosen task'), new RegExp(`^${name}`));
      await button(page, 'Flush now').click();
      await tells(page, outcome);
    }
  });

  test('a replay whose reply is lost, by Redis or by the server, may have been done', async () => {
    const task = await withDeadLetters(redis, ['a', 'b']);
    task.mend();
    const { proxy, page } = await openThroughProxy();
    const DOUBT = 'Replaying 1 dead letter of task was not confirmed, so this may have been done.';
    const newest = await openFirstGroup(page);

    await page.route('**/api/replay?*', (route) => route.fetch().then(() => route.abort()), { times: 1 });
    await button(newest, 'Replay').click();
    await tells(page, DOUBT);
    await button(page, 'Dismiss').click();

    proxy.dropReply('clear-dead', 'refuse');
    await button(region(page, 'Dead letters'), 'Replay').last().click();
    await tells(page, DOUBT);
    await expect.poll(() => task.succeeded).toEqual(['b', 'a']);
  });

  test('so may each change to a campaign or a key whose reply Redis loses', async () => {
    const task = await serve(redis, { ...HELD, groupBy: () => 'key' }, () => {});
    await task.campaign('spring').add(range(2), () => ({ args: [] }));
    const proxy = await ownProxy(redis.server);
    const url = await startDashboard(proxy, {}, { sendTimeout: 0.5 });

    for (const [action, script] of Object.entries({
      'pause-campaign': 'campaign-steer',
      'resume-campaign': 'campaign-steer',
      'cancel-campaign': 'campaign-steer',
      'flush-key': 'steer',
      'purge-key': 'purge',
    })) {
      await expect.poll(async () => (await http(url, 'api/overview')).status).toBe(200);
      proxy.dropReply(script, 'refuse');
      const reply = await post(url, `api/${action}?task=task&campaign=spring&key=%22key%22`);
      expect([action, reply.status, reply.body.mayBeDone]).toEqual([action, 503, true]);
      proxy.restore();
    }
  });

  test('the requests of several killed workers are one group', async () => {
    const task = makeApp(redis).taskNamed('task');
    await sendAll(task, range(2));
    const setup = ({ app, die }) => app.task('task', {}, die);
    await Promise.all(range(2).map(() => spawnWorker(redis, setup, { lease: 1, concurrency: 1 }).exited));
    await serve(redis, { flushEvery: 1 }, () => {}, 1, { lease: 1 });
    const page = await open(await startDashboard(redis));
    await shows(region(page, 'Dead letters'), /all2WorkerLostError task "task": worker … died.*this request\.Replay/);
  });

  test('an opened letter that is replayed and fails again shows its new details', async () => {
    let attempt = 0;
    const task = await withDeadLetters(redis, ['a', 'b'], () => new Error(`attempt ${++attempt}`));
    const page = await open(await startDashboard(redis));
    await shows(await openFirstLetter(page), 'Error: attempt 2');

    await button(region(page, 'Dead letters'), 'Replay').first().click();
    await answer(page, 'Replay');
    await tells(page, 'Replayed 2 dead letters.');
    await expect.poll(() => task.stats()).toMatchObject({ dead: 2 });
    const letter = await openFirstLetter(page);
    await shows(letter, 'Error: attempt 4');

    // Someone else replays it while it is open.
    await task.deadLetters.retry([(await task.deadLetters.list()).items[0].id]);
    await skipAhead(page, 3_000);
    await shows(letter, 'Error: attempt 5');
  });

  test("a look-up that fails shows the error, and nothing of the last id's answer", async () => {
    await makeApp(redis).taskNamed('task').applyAsync([], { id: 'first' });
    const { proxy, page } = await openThroughProxy();
    await shows(await lookUp(page, 'first'), 'PENDING in task');

    await shows(await lookUp(page, 'x'.repeat(2_000)), /xLook again[^,]*id must be text/);
    proxy.refuse();
    await shows(await lookUp(page, 'second'), /^Request secondLook againNot known. .*Redis/);
  });

  test('in an outage, what was never read is not known, and a failed action is named until Redis is back', async () => {
    const app = makeApp(redis);
    await Promise.all([app.sendTask('first'), app.sendTask('second')]);
    const { proxy, page } = await openThroughProxy();
    proxy.refuse();
    await shows(page.getByRole('alert'), 'Redis is away');

    await page.getByRole('link', { name: 'second' }).click();
    await shows(region(page, 'Chosen task'), /^second/);
    for (const name of ['Flushed by', 'Waiting', 'Dead letters']) await shows(region(page, name), 'Not known.');
    await button(page, 'Pause').click();
    await tells(page, 'Pausing second failed, and nothing was changed.');

    proxy.restore();
    await shows(region(page, 'Flushed by'), 'No batch in this range');
    await skipAhead(page, 3_000);
    await tells(page, /^$/);
    expect((await app.taskNamed('second').stats()).paused).toBe(false);
  });

  test('removing a letter that someone has just replayed says so', async () => {
    const task = await withDeadLetters(redis, ['a', 'b']);
    const page = await open(await startDashboard(redis));
    const letter = await openFirstGroup(page);
    await button(letter, 'Remove').click();
    task.mend();
    await task.deadLetters.retry([(await task.deadLetters.list()).items[0].id]);
    await answer(page, 'Remove');
    await tells(page, 'Nothing was removed: someone has already replayed or removed this dead letter.');
    await shows(letter, 'Already gone');
  });

  test('a slow action is shown as under way until it ends, and holds up no other', async () => {
    const task = await withDeadLetters(redis, ['a']);
    const page = await open(await startDashboard(redis), {});
    await page.clock.install();
    const slow = gate();
    await page.route('**/api/remove?*', (route) => slow.opened.then(() => route.continue()));
    await button(page, 'Remove all').click();
    await answer(page, 'Remove');
    await button(page, 'Pause').click();
    await tells(page, 'Paused task.');

    await page.clock.fastForward(60_000);
    await tells(page, /^Removing 1 dead letter of task…$/);
    slow.open();
    await tells(page, /^Removed 1 dead letter.$/);
    expect(await task.stats()).toMatchObject({ dead: 0, paused: true });
  });
});

describe('it does what was chosen', () => {
  test("a double click on a letter's Replay replays that letter, whose row stays", async () => {
    const task = await withDeadLetters(redis, ['a', 'b', 'c']);
    task.mend();
    const page = await open(await startDashboard(redis));
    const posts = postsOf(page);
    const letter = await openFirstGroup(page);
    await doubleClick(page, button(letter, 'Replay'), () => tells(page, 'Replayed 1 dead letter.'));

    await shows(letter, /^'c'.*Replayed$/);
    await expect.poll(() => task.succeeded).toEqual(['c']);
    expect(posts).toEqual(['replay']);
  });

  test('a double click on Pause, two quick taps or a held key pause or resume once', async () => {
    const task = await serve(redis, HELD, () => {});
    const page = await open(await startDashboard(redis));
    const posts = postsOf(page);
    const untilItOffers = (name) => button(page, name).click({ trial: true });

    await doubleClick(page, button(page, 'Pause'), () => untilItOffers('Resume'));
    await button(page, 'Resume').evaluate((element) => [element.click(), element.click()]);
    await untilItOffers('Pause');
    await button(page, 'Pause').focus();
    for (const _ of range(2)) {
      await page.keyboard.down('Enter');
      await untilItOffers('Resume');
    }
    expect(posts).toEqual(['pause', 'resume', 'pause']);
    expect((await task.stats()).paused).toBe(true);
  });

  test('a double click on Download outcomes saves one file', async () => {
    const spring = makeApp(redis).taskNamed('task').campaign('spring');
    await spring.add(range(2), () => ({ args: [] }));
    await spring.cancel();
    const page = await open(`${await startDashboard(redis, { readOnly: true })}#task=task&campaign=spring`);
    const asked = [];
    page.on('request', (request) => request.url().includes('api/outcomes') && asked.push(request));
    const download = button(page, 'Download outcomes');
    await doubleClick(page, download, () => tells(page, 'Downloaded').then(() => download.click({ trial: true })));
    expect(asked).toHaveLength(1);
  });

  test('keys that would look alike are told apart, and a purge gets just the one that was chosen', async () => {
    const task = await serve(redis, { ...HELD, groupBy: ({ args }) => args[0] }, () => {});
    const halfEmoji = '😀'.slice(0, 1);
    await sendAll(task, ['', ' ', 'a b', 'a b ', 'a\nb', 'a+&=%41#', '\ufffd', halfEmoji]);
    const page = await open(await startDashboard(redis));
    const rows = region(page, 'Waiting').getByRole('listitem');
    await expect
      .poll(async () => (await rows.locator('code').allTextContents()).sort())
      .toEqual(['" "', '""', '"\\u{d83d}"', '"a b "', '"a\\u{a}b"', 'a b', 'a+&=%41#', '\ufffd']);

    for (const name of ['"\\u{d83d}"', '""', 'a+&=%41#']) {
      await button(rows.filter({ hasText: name }), 'Purge').click();
      await answer(page, 'Purge');
      await tells(page, `Purged 1 waiting request under ${name}.`);
    }
    const left = (await task.backlog()).largestKeys.map(({ key }) => key);
    expect(left.sort()).toEqual([' ', 'a\nb', 'a b', 'a b ', '\ufffd']);
  });

  test('the second half of a double click does not answer the question that the first half asked', async () => {
    await withDeadLetters(redis, ['a']);
    const page = await open(await startDashboard(redis));
    const posts = postsOf(page);
    await button(page, 'Remove all').click();
    await button(page.getByRole('dialog'), 'Remove').hover();
    await page.mouse.down({ clickCount: 2 });
    await page.mouse.up({ clickCount: 2 });
    await answer(page, 'Go back');
    await shows(page.locator(':focus'), 'Remove all');
    expect(posts).toEqual([]);
  });

  test.each([
    ['task=tsak', 'No task is named “tsak”.'],
    ['task=task&campaign=sprung', 'campaign "sprung" does not exist'],
  ])('a link to %s, which does not exist, says so and offers no action', async (route, message) => {
    await withDeadLetters(redis, ['a']);
    const page = await open(`${await startDashboard(redis)}#${route}`);
    await shows(page.getByRole('main'), message);
    expect(await page.getByRole('button', { name: /Replay|Remove|Flush|Pause|Cancel/ }).count()).toBe(0);
  });
});
