import { readFile } from 'node:fs/promises';
import { expect, test } from 'vitest';
import { HELD, shiftClock } from '../support/engine.js';
import { gate, makeApp, range, recorder, serve, useRedis } from '../support/harness.js';
import { answer, button, openFirstLetter, region, shows, tells, useBrowser } from './browser.js';
import { startDashboard, withDeadLetters } from './support.js';

const redis = useRedis();
const open = useBrowser();

const add = (campaign, values) => campaign.add(values, (value) => ({ args: [value], id: String(value) }));
const openCampaign = async (campaign, options = {}) =>
  open(`${await startDashboard(redis, options)}#${new URLSearchParams({ task: 'task', campaign })}`);

test('a campaign is followed from its start to its end', async () => {
  const task = await serve(redis, { ...HELD, flushEvery: 60 }, (requests) => {
    for (const request of requests) if (request.args[0] < 3) request.reject(new Error('No such mailbox'));
  });
  const page = await open(`${await startDashboard(redis)}#view=campaigns`);
  await shows(region(page, 'Campaigns'), 'None.');

  const spring = task.campaign('spring & <b>/50%');
  await add(spring, range(40));
  const row = region(page, 'Campaigns of task').getByRole('listitem');
  await shows(row, /^spring & <b>\/50%Under way0 of 40$/);
  await add(spring, range(60, 40));
  await shows(row, /60 of 1003 failed[\d.]+\/s · \d+(\.\d)?s left$/);
  expect(await row.getByRole('progressbar').getAttribute('aria-valuenow')).toBe('60');

  await row.click();
  const panel = region(page, 'Campaign');
  await shows(panel, /not sealed.*60% 60 of 100 so farSucceeded57Failed3Revoked0Pending40Pace[\d.]+\/sTime left\d/);
  await spring.seal();
  await shows(panel, /Finished.*Download outcomes100% 100 of 100Succeeded97Failed3Revoked0Pending0Pace–Took\d/);
  await shows(region(page, 'Failures'), '3Error No such mailbox');
});

test('a campaign is paused, resumed and cancelled, and no other is', async () => {
  const busy = gate();
  const { handler, values } = recorder(() => busy.opened);
  const task = await serve(redis, { ...HELD, flushEvery: 2 }, handler, 1, { concurrency: 1 });
  const [spring, autumn] = [task.campaign('spring'), task.campaign('autumn')];
  await add(spring, range(10));
  await expect.poll(values).toEqual([0, 1]);
  await add(autumn, ['a', 'b']);
  const page = await openCampaign('spring');
  const panel = region(page, 'Campaign');

  await button(panel, 'Pause').click();
  await shows(panel, /^springPaused/);
  expect([(await spring.progress()).paused, (await autumn.progress()).paused]).toEqual([true, false]);
  await button(panel, 'Resume').click();
  await tells(page, 'Resumed spring.');
  expect((await spring.progress()).paused).toBe(false);

  await button(panel, 'Cancel').click();
  await shows(page.getByRole('dialog'), 'Of its 10 pending requests');
  await answer(page, 'Cancel campaign');
  await tells(page, 'Cancelled spring. 2 requests had already started.');
  await shows(panel, /^springCancelling.*Download outcomesWhat has started will finish.*2 requests left/);
  busy.open();
  await shows(panel, /^springCancelled.*Succeeded2Failed0Revoked8Pending0/);
  await expect.poll(values).toEqual([0, 1, 'a', 'b']);
});

test('cancelling a campaign that has ended meanwhile says that nothing was changed', async () => {
  const task = await serve(redis, HELD, () => {});
  await add(task.campaign('spring'), range(3));
  const page = await openCampaign('spring');
  await button(page, 'Cancel').click();
  await task.campaign('spring').seal();
  await task.campaign('spring').wait();
  await answer(page, 'Cancel campaign');
  await tells(page, 'Nothing was changed: spring had already ended.');
});

test("a campaign's failures are replayed in a second round, and its outcomes downloaded with the token", async () => {
  const task = await withDeadLetters(redis, ['outside']);
  const spring = task.campaign('=spring');
  await add(spring, ['ada', 'bob']);
  await spring.seal();
  await spring.wait();
  const page = await openCampaign('=spring', { token: 'secret' });
  await page.getByLabel('Token').fill('secret');
  await page.keyboard.press('Enter');
  const download = async () => {
    const [file] = await Promise.all([page.waitForEvent('download'), button(page, 'Download outcomes').click()]);
    return [file.suggestedFilename(), ...(await readFile(await file.path(), 'utf8')).trim().split('\n').sort()];
  };
  await shows(await openFirstLetter(page, 'Failures'), '=spring/bob');
  expect(await download()).toEqual([
    '=spring.csv',
    "'=spring/ada,FAILURE,,Error: boom",
    "'=spring/bob,FAILURE,,Error: boom",
    'id,state,value,error',
  ]);

  task.mend();
  await button(page, 'Replay all').click();
  await shows(page.getByRole('dialog'), 'Replay 2 dead letters?task › =spring');
  await answer(page, 'Replay');
  await shows(region(page, 'Campaign'), /Finished.*round 2.*Succeeded2Failed0/);
  expect([task.succeeded, (await task.stats()).dead]).toEqual([['ada', 'bob'], 1]);
  expect(await download()).toContain("'=spring/ada,SUCCESS,,");
});

test('a campaign that expires on show goes, and the next of its name lists none of its failures', async () => {
  const task = await withDeadLetters(redis, ['outside']);
  await add(task.campaign('weekly'), ['ada']);
  await task.campaign('weekly').seal();
  await task.campaign('weekly').wait();
  const page = await openCampaign('weekly');
  await shows(region(page, 'Failures'), /^Failures1Replay allRemove all1Error boom/);

  await task.worker.stop();
  await shiftClock(redis, 90_000_000);
  await shows(region(page, 'Campaign'), 'does not exist');
  expect(await page.getByRole('button').count()).toBe(0);
  await add(task.campaign('weekly'), ['bob']);
  await shows(region(page, 'Campaign'), 'not sealed');
  await shows(
    region(page, 'Failures'),
    'None. A request that fails for good is kept here until it is replayed or removed.',
  );
});

test('among 1,000 campaigns, one is found by paging, by not having ended, and by its name', async () => {
  const task = makeApp(redis).taskNamed('task');
  await add(task.campaign('oldest'), range(2));
  await Promise.all(range(999).map((index) => task.campaign(`c${index}`).seal()));
  const page = await open(`${await startDashboard(redis)}#view=campaigns`);
  const list = region(page, 'Campaigns of task');
  const first = list.getByRole('link').first();
  await shows(first, /^c998$/);
  expect(await list.getByRole('listitem').count()).toBe(15);

  await button(list, 'Older').click();
  await shows(first, /^c983$/);
  await button(list, 'Newer').click();
  await shows(first, /^c998$/);
  await button(list, 'Not ended 1').click();
  await shows(list, /oldestNo worker0 of 2$/);
  await list.getByLabel('Open by name').fill('c500');
  await page.keyboard.press('Enter');
  await shows(region(page, 'Campaign'), /^c500Finished.*100% 0 of 0/);
});
