import fc from 'fast-check';
import { App, CampaignError, EncodeError, OptionError, SchemaError, SendError } from 'sheaf';
import { describe, expect, onTestFinished, test } from 'vitest';
import { z } from 'zod';
import { keysOf, makeApp, range, startWorker, useRedis } from '../support/harness.js';
import { caller, echo, makeProxy } from '../support/stage.js';
import { decline, ended, REPORTS, resultsOf, sorted, startTask, toCall, withId } from './support.js';

const redis = useRedis();

describe('adding again', () => {
  test('after a crash runs each row once, also once the campaign is sealed or has ended', async () => {
    const { task, values } = await startTask(redis, { flushEvery: 100 });
    async function* rows(crashesAt) {
      for (const row of range(2_500)) yield row === crashesAt ? Promise.reject(new Error('crash')) : row;
    }
    const script = async (crashesAt) => {
      const spring = caller(redis).campaign('spring', { priority: 'low' });
      const sent = await spring.add(rows(crashesAt), withId);
      await spring.seal();
      return sent;
    };
    await expect(script(1_234)).rejects.toMatchObject({ sent: { accepted: 1_234, duplicates: 0 } });
    expect(await script()).toEqual({ accepted: 1_266, duplicates: 1_234 });
    expect(await script()).toEqual({ accepted: 0, duplicates: 2_500 });
    await task.campaign('spring').wait();
    expect(await script()).toEqual({ accepted: 0, duplicates: 2_500 });
    expect(sorted(values())).toEqual(range(2_500));
  });

  test.each([withId, toCall])('with anything new is refused by a sealed campaign (%#)', async (call) => {
    const spring = caller(redis).campaign('spring');
    await spring.add([1], withId);
    await spring.seal();
    await expect(spring.add([2], call)).rejects.toThrow(CampaignError);
    await expect(spring.add([1, 2], call)).rejects.toThrow('campaign "spring" is sealed, so it takes no new requests');
    expect(await spring.progress()).toMatchObject({ total: 1 });
  });

  test('is harmless after a reply is lost', async () => {
    const proxy = await makeProxy(redis);
    const spring = caller(proxy).campaign('spring');
    const dropped = proxy.dropReply('campaign-add');
    expect(await spring.add(range(10), toCall)).toEqual({ accepted: 10, duplicates: 0 });
    await dropped;
    expect(await spring.progress()).toMatchObject({ total: 10 });
  });

  test('by resend() puts the requests in their campaign', async () => {
    const proxy = await makeProxy(redis);
    const spring = makeApp(proxy, { sendTimeout: 0.3 }).taskNamed('task').campaign('spring');
    proxy.refuse();
    const error = await spring.add(range(10), toCall).catch((error) => error);
    expect(error).toBeInstanceOf(SendError);
    proxy.restore();
    await expect.poll(() => error.resend().then(() => spring.progress())).toMatchObject({ total: 10 });
  });
});

describe('an id', () => {
  test('need be unique only within its campaign, and is one request under its full id', async () => {
    const { task, values } = await startTask(redis, { flushEvery: 1 });
    for (const name of ['a', 'b']) await task.campaign(name).add([1], withId);
    await task.applyAsync([1], { id: '1' });
    await expect.poll(values).toEqual([1, 1, 1]);
    await task.result('a/1').get();
    expect((await task.applyAsync([2], { id: 'a/1' })).duplicate).toBe(true);
  });

  test('starts with the name of the campaign, whatever characters the two have', async () => {
    const text = fc.string({ unit: fc.constantFrom(...'/%2F."!\\ é😀1a#@:{}'), minLength: 1, maxLength: 12 });
    const { task } = await startTask(
      redis,
      { flushEvery: 1, groupBy: ({ campaign }) => campaign },
      ([request], { key }) => request.resolve([request.campaign, key]),
    );
    const used = new Set();
    const property = fc.asyncProperty(text, text, async (name, id) => {
      fc.pre(!used.has(name) && used.add(name));
      const campaign = task.campaign(name);
      await campaign.add([id], withId);
      await campaign.seal();
      const fullId = `${name.replaceAll('%', '%25').replaceAll('/', '%2F')}/${id}`;
      expect(await task.result(fullId).get()).toEqual([name, name]);
      expect(await campaign.wait()).toMatchObject({ name });
      expect(await resultsOf(campaign)).toEqual([{ id: fullId, state: 'SUCCESS', value: [name, name] }]);
    });
    await fc.assert(property, { seed: 1, numRuns: 60 });
  });

  test('that Sheaf made can be looked up and revoked', async () => {
    const ids = [];
    const handler = (requests) => ids.push(...requests.map(({ id }) => id));
    const { task } = await startTask(redis, { flushEvery: 3, flushInterval: 600 }, handler);
    const spring = task.campaign('spring');
    await spring.add(range(5), toCall);
    await expect.poll(() => spring.progress()).toMatchObject({ succeeded: 3 });
    const waiting = task.result(ids[0].replace(/00$/, '03'));
    expect(await task.result(ids[2]).peek()).toEqual({ state: 'SUCCESS' });
    expect(await waiting.peek()).toEqual({ state: 'PENDING', stage: 'waiting' });
    expect([await waiting.revoke(), await waiting.revoke(), await task.result(ids[2]).revoke()]).toEqual([
      true,
      true,
      false,
    ]);
    await spring.seal();
    expect(await spring.wait()).toMatchObject(ended(4, 0, 1));
    expect((await resultsOf(spring)).map(({ id }) => id.slice(-2))).toEqual(['00', '01', '02', '03', '04']);
  });
});

describe('options', () => {
  const OPTIONS = { onEnd: { task: 'report', args: [1] }, priority: 'low', abandonAfter: 60 };

  test.each([
    ['onEnd', { task: 'report', args: [2] }],
    ['priority', 'normal'],
    ['abandonAfter', 61],
  ])('another %s is refused and changes nothing, while none or the same are fine', async (name, value) => {
    const task = caller(redis);
    for (const options of [OPTIONS, OPTIONS, undefined, {}]) await task.campaign('spring', options).add([1], toCall);
    const other = task.campaign('spring', { ...OPTIONS, [name]: value });
    await expect(other.add([1], toCall)).rejects.toThrow(`exists with another ${name}.`);
    await expect(other.seal()).rejects.toThrow(CampaignError);
    expect(await other.progress()).toMatchObject({ state: 'open', total: 4 });
  });

  test.each([
    ['', {}, OptionError, "a campaign's name must be text of 1 to 200 characters"],
    ['a\nb', {}, OptionError, 'with no control characters'],
    [7, {}, OptionError, 'not 7'],
    ['spring', { onend: {} }, OptionError, 'Did you mean "onEnd"?'],
    ['spring', { onEnd: () => {} }, OptionError, 'onEnd must be like { task: report, args: [] }'],
    ['spring', { onEnd: { task: function report() {} } }, OptionError, 'onEnd.task must be a task or its name'],
    ['spring', { onEnd: { task: 'report', args: 'owner' } }, OptionError, 'args must be an array'],
    ['spring', { onEnd: { task: 'report', args: [() => {}] } }, EncodeError, 'onEnd.args[0]'],
    ['spring', { onEnd: { task: 'report', args: ['x'.repeat(300_000)] } }, EncodeError, 'past the limit of 256 KiB'],
    ['spring', { abandonAfter: 0 }, OptionError, 'abandonAfter must be a number of seconds'],
  ])('a bad name or option is refused before any I/O (%#)', async (name, options, errorClass, message) => {
    expect(() => caller(redis).campaign(name, options)).toThrow(errorClass);
    expect(() => caller(redis).campaign(name, options)).toThrow(message);
    expect(await keysOf(redis, 'task')).toEqual([]);
  });
});

test('add() waits while the task is at maxWaiting, and stops at a value that fails its schema', async () => {
  const { task, values } = await startTask(redis, { flushEvery: 5, maxWaiting: 10, schema: [z.number()] });
  const adding = task.campaign('spring').add([...range(100), 'text', 101], toCall);
  await expect(adding).rejects.toThrow(SchemaError);
  await expect(adding).rejects.toMatchObject({ sent: { accepted: 100 } });
  await expect.poll(() => sorted(values())).toEqual(range(100));
});

describe('results()', () => {
  const handler = (requests) => {
    decline(requests.filter(({ args }) => args[0] % 100 === 7));
    echo(requests.filter(({ args }) => args[0] % 2 === 0));
  };

  test.each([
    ['own ids', withId, false],
    ['ids that Sheaf made', toCall, false],
    ['ignoreResult', toCall, true],
  ])('gives each request once, over many pages, with %s', async (_, call, ignoreResult) => {
    const { task } = await startTask(redis, { flushEvery: 70, ignoreResult }, handler);
    const spring = task.campaign('spring');
    await spring.add(range(3_000), call);
    await spring.seal();
    expect(await spring.wait()).toMatchObject(ended(2_970, 30));
    const results = await resultsOf(spring);
    expect(new Set(results.map(({ id }) => id)).size).toBe(3_000);
    expect(results.flatMap(({ error }) => error?.message ?? [])).toEqual(Array(30).fill('declined'));
    const evens = ignoreResult ? [] : range(1_500).map((half) => 2 * half);
    expect(sorted(results.flatMap(({ value }) => value ?? []))).toEqual(evens);
    expect(results).toHaveLength(3_000);
  });

  test.each([withId, toCall])(
    'keeps the state of a result that was forgotten, and the others whole (%#)',
    async (call) => {
      const { task } = await startTask(redis, { flushEvery: 3 }, echo);
      const spring = task.campaign('spring');
      await spring.add(['a', 'b', 'c'.repeat(100)], call);
      await spring.seal();
      await spring.wait();
      const [first, second, third] = await resultsOf(spring);
      await task.result(first.id).forget();
      await expect(task.result(first.id).get()).rejects.toThrow('the result was forgotten');
      expect(await task.result(second.id).get()).toBe('b');
      expect(await resultsOf(spring)).toEqual([
        { id: first.id, state: 'SUCCESS', error: expect.any(Error) },
        second,
        third,
      ]);
    },
  );
});

test('campaigns() lists them in pages, newest first', async () => {
  const task = caller(redis);
  for (const name of range(5)) await task.campaign(`a/${name}`, { priority: 'low' }).add(range(name), toCall);
  await task.campaign('a/0').seal();
  const first = await task.campaigns({ limit: 3 });
  const second = await task.campaigns({ limit: 2, cursor: first.cursor });
  expect([...first.items, ...second.items].map(({ name, total }) => `${name} ${total}`)).toEqual(
    [4, 3, 2, 1, 0].map((name) => `a/${name} ${name}`),
  );
  expect(second).toMatchObject({ items: [{ endedAt: undefined }, { endedAt: expect.any(Date), priority: 'low' }] });
  expect(second.cursor).toBeUndefined();
});

test('dead letters are listed, counted, replayed and removed by campaign', async () => {
  const { task, worker } = await startTask(redis, { flushEvery: 9 }, (requests) => {
    for (const request of requests) request.reject(new Error(request.args[0]));
  });
  for (const name of ['a/b', 'c']) await task.campaign(name).add(['red', 'red', 'blue'], toCall);
  await task.delayMany(['red', 'green', 'green'], toCall);
  await expect.poll(() => task.stats()).toMatchObject({ dead: 9 });
  await worker.stop();
  const { deadLetters } = task;
  expect(await deadLetters.groups({ campaign: 'a/b' })).toEqual([
    { group: 'Error: red', count: 2 },
    { group: 'Error: blue', count: 1 },
  ]);
  expect((await deadLetters.list({ campaign: 'a/b', group: 'Error: blue' })).items).toMatchObject([
    { campaign: 'a/b' },
  ]);
  expect(await deadLetters.retry({ campaign: 'a/b', group: 'Error: red' })).toEqual({ retried: 2, skipped: 0 });
  expect(await deadLetters.remove({ campaign: 'c' })).toBe(3);
  expect(await task.campaign('a/b').progress()).toMatchObject({ pending: 2, failed: 1 });
  expect(await task.campaign('c').progress()).toMatchObject({ failed: 3 });
  expect((await deadLetters.list()).items).toHaveLength(4);
});

test('a plain task with exclusive keys runs a campaign', async () => {
  const app = makeApp(redis);
  const task = app.task('task', { groupBy: ({ args }) => args[0] % 2, exclusive: true }, function (value) {
    return `${this.request.campaign} ${value}`;
  });
  await startWorker(app);
  const spring = task.campaign('spring');
  await spring.add(range(4), withId);
  await spring.seal();
  await spring.wait();
  expect((await resultsOf(spring)).map(({ value }) => value)).toEqual(range(4).map((value) => `spring ${value}`));
});

describe('an eager app', () => {
  function stage() {
    const app = new App({ eager: true });
    onTestFinished(() => app.close());
    const endings = [];
    app.task('report', {}, (ending) => void endings.push(ending));
    const task = app.batches('task', {}, (requests) =>
      requests[0].args[0] === 2 ? decline(requests) : echo(requests),
    );
    return { task, endings, spring: task.campaign('spring', REPORTS) };
  }

  test('runs a campaign as it is added, and calls back at the seal', async () => {
    const { task, endings, spring } = stage();
    expect(await spring.add([1, 2, 1], withId)).toEqual({ accepted: 2, duplicates: 1 });
    expect(await spring.progress()).toEqual({ state: 'open', paused: false, ...ended(1, 1) });
    const waiting = spring.wait();
    await spring.seal();
    await spring.seal();
    expect(endings).toEqual([await waiting]);
    expect(await resultsOf(spring)).toMatchObject([{ id: 'spring/1', value: 1 }, { state: 'FAILURE' }]);
    expect(await spring.add([1], withId)).toMatchObject({ duplicates: 1 });
    await expect(spring.add([3], withId)).rejects.toThrow('is sealed');
    await expect(task.campaign('spring', { priority: 'low' }).seal()).rejects.toThrow('another priority');
    await expect(task.campaign('autumn').progress()).rejects.toThrow('does not exist');
    expect((await task.campaigns()).items).toMatchObject([{ name: 'spring', state: 'finished' }]);
  });

  test('holds what is added under a pause, until a resume or a cancel', async () => {
    const { task, endings, spring } = stage();
    await spring.add([], toCall);
    await spring.pause();
    await spring.add([1], withId);
    expect(await spring.progress()).toMatchObject({ paused: true, pending: 1 });
    await spring.resume();
    await spring.pause();
    await task.result('spring/1').forget();
    expect(await spring.add([1, 3, 4], withId)).toEqual({ accepted: 2, duplicates: 1 });
    expect(await task.result('spring/4').peek()).toMatchObject({ stage: 'waiting' });
    expect(await task.result('spring/4').revoke()).toBe(true);
    await spring.cancel();
    expect(endings).toMatchObject([{ state: 'cancelled', ...ended(1, 0, 2) }]);
    expect(await task.result('spring/3').state()).toBe('REVOKED');
  });

  test('ends a campaign that is abandoned', async () => {
    const spring = stage().task.campaign('brief', { abandonAfter: 0.05 });
    await spring.add([1], toCall);
    expect(await spring.wait()).toMatchObject({ state: 'abandoned', ...ended(1) });
  });
});
