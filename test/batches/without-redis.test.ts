import { App, Retry } from 'sheaf';
import { describe, expect, test } from 'vitest';

describe('an eager app', () => {
  const app = new App({ eager: true });

  test('runs the handler on a batch of one before delay() resolves, with no waits', async () => {
    const sizes = [];
    const task = app.batches('double', { flushEvery: 100 }, (requests) => {
      sizes.push(requests.length);
      requests[0].resolve(requests[0].args[0] * 2);
    });
    const result = await task.applyAsync([21], { countdown: 3600 });
    expect(sizes).toEqual([1]);
    expect(await result.state()).toBe('SUCCESS');
    expect(await task.result(result.id).get()).toBe(42);
    expect(await (await task.delayMany([1, 2], (n) => ({ args: [n] }))).get()).toEqual([2, 4]);
  });

  test('retries at once, and fails as a worker would', async () => {
    const attempts = [];
    const task = app.task('flaky', { maxRetries: 2 }, function () {
      attempts.push(this.request.retries);
      throw new Retry({ error: new TypeError('still down'), countdown: 3600 });
    });
    await expect((await task.delay()).get()).rejects.toMatchObject({ name: 'TypeError', message: 'still down' });
    expect(attempts).toEqual([0, 1, 2]);
  });

  test('accepts an id once, and refuses what Redis could not hold', async () => {
    let runs = 0;
    const task = app.task('once', {}, () => ++runs);
    await task.applyAsync([], { id: 'a' });
    expect(await task.applyAsync([], { id: 'a' })).toMatchObject({ duplicate: true });
    await expect(task.delay(new Map())).rejects.toThrow('Map instance');
    expect(runs).toBe(1);
  });

  test('says what needs Redis or a handler', async () => {
    expect(() => app.worker()).toThrow('this app is eager');
    await expect(app.taskNamed('once').stats()).rejects.toThrow('this app is eager');
    await expect(app.sendTask('unknown')).rejects.toThrow('no handler');
  });
});

describe('runBatch()', () => {
  const app = new App({ eager: true });

  test('gives the state of each request of one batch', async () => {
    const error = new Error('bounced');
    const task = app.batches('send', {}, ([first, second, third, fourth]) => {
      first.resolve('sent');
      second.reject(error);
      third.retry({ error });
      fourth.release();
    });
    expect(await task.runBatch([[1], [2], [3], [4], [5]])).toEqual([
      { state: 'SUCCESS', value: 'sent' },
      { state: 'FAILURE', error },
      { state: 'RETRY', error },
      { state: 'PENDING' },
      { state: 'SUCCESS' },
    ]);
  });

  test('runs one batch for each key', async () => {
    const task = app.batches('digest', { groupBy: ({ args }) => args[0] }, (requests, { key }) => {
      for (const request of requests) request.resolve(`${key}: ${requests.length}`);
    });
    expect((await task.runBatch([['a'], ['b'], ['a']])).map((result) => result.value)).toEqual([
      'a: 2',
      'b: 1',
      'a: 2',
    ]);
  });

  test('runs a plain task once for each list of arguments', async () => {
    const task = app.task('divide', {}, (x, y) => x / y);
    expect(
      await task.runBatch([
        [6n, 3n],
        [1n, 0n],
        [8n, 2n],
      ]),
    ).toMatchObject([{ value: 2n }, { state: 'FAILURE' }, { value: 4n }]);
  });

  test('never calls the handler on an empty batch', async () => {
    expect(await app.batches('never', {}, () => expect.unreachable()).runBatch([])).toEqual([]);
  });
});
