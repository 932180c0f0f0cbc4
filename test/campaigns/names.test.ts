import { App, CampaignError } from 'sheaf';
import { describe, expect, test } from 'vitest';
import { HOUR_MS, shiftClock } from '../support/engine.js';
import { makeApp, useRedis } from '../support/harness.js';
import { decline, HELD, startTask, withId } from './support.js';

const redis = useRedis();

describe('a request outside a campaign that has one of its full ids', () => {
  test.each([
    ['with Redis', () => makeApp(redis), {}],
    ['while it is delayed', () => makeApp(redis), { countdown: 60 }],
    ['in an app that records', () => new App({ record: true }), {}],
  ])('makes add() stop there with an error, until it has ended: %s', async (_, appOf, options) => {
    const task = appOf().batches('task', HELD, () => {});
    const outsider = await task.applyAsync(['outside'], { id: 'spring/bob', ...options });
    const adding = () => task.campaign('spring').add(['ada', 'bob', 'eve'], withId);
    const error = await adding().catch((error) => error);
    expect(error).toBeInstanceOf(CampaignError);
    expect(error).toMatchObject({ message: expect.stringContaining('"spring/bob"'), sent: { accepted: 1 } });
    await outsider.revoke();
    expect(await adding()).toEqual({ accepted: 2, duplicates: 1 });
    expect(await task.campaign('spring').progress()).toMatchObject({ total: 3, pending: 3 });
  });
});

test('a name that is used again selects only the letters of its new campaign, until that has expired too', async () => {
  const { task } = await startTask(redis, HELD, decline);
  const [weekly, { deadLetters }] = [{ campaign: 'weekly' }, task];
  const listed = async () => (await deadLetters.list(weekly)).items.map(({ args }) => args[0]);
  const run = async (values) => {
    await task.campaign('weekly').add(values, withId);
    await task.campaign('weekly').seal();
    await task.campaign('weekly').wait();
  };
  await run(['ada']);
  await shiftClock(redis, 25 * HOUR_MS);
  await run(['bob']);
  expect(await listed()).toEqual(['bob']);
  expect(await deadLetters.groups(weekly)).toEqual([{ group: 'Error: declined', count: 1 }]);
  expect(await deadLetters.retry(weekly)).toEqual({ retried: 1, skipped: 0 });
  await task.flush();
  await task.campaign('weekly').wait();

  await shiftClock(redis, 50 * HOUR_MS);
  expect(await listed()).toEqual(['bob', 'ada']);
  expect(await deadLetters.remove(weekly)).toBe(2);
});
