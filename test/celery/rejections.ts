import { describe, expect, test } from 'vitest';
import { startWorker, testPrefix } from '../support/harness.js';
import { defineEcho } from './support.js';

/** What the real Celery client is told of a message that Sheaf cannot run, on either broker. */
export function describeRejections(servers, python) {
  /** What a dead letter must hold of the one message in the queue. RabbitMQ has no text for a message. */
  const peek = async () =>
    servers.rabbit
      ? expect.stringMatching(/^{"body":"[^"]+".*"headers":{"lang":"py"/)
      : servers.celery.client.lindex(testPrefix(), 0);

  describe('rejections', () => {
    test.each([
      ['a pickle', 'echo.apply_async([1], serializer="pickle")', /is a pickle, which is never loaded/],
      ['bzip2', 'echo.apply_async([1], compression="bzip2")', /is not compressed with zlib/],
      [
        'a chain whose next step goes by an exchange',
        'chain(echo.s(1), echo.s().set(exchange="e", routing_key="k"))()',
        /give that step queue=/,
      ],
      ['a link of a custom type', 'echo.apply_async([1], link=dict(echo.s(), subtask_type="own"))', /a custom type/],
    ])('%s is kept whole, its caller is told why, and the queue goes on', async (_kind, call, cause) => {
      await python(`result = ${call}`);
      const sent = await peek();
      const task = await servers.serveEcho();
      expect(await python('outcome(result)')).toMatch(cause);
      expect(await python('echo.delay(2).get(timeout=30)')).toEqual([2]);
      expect((await task.deadLetters.list()).items).toMatchObject([
        { raw: sent, error: { message: expect.stringMatching(cause) } },
      ]);

      await task.deadLetters.retry('all');
      const again = expect.stringMatching(/a Celery message that was rejected when it came/);
      await expect
        .poll(async () => (await task.deadLetters.list()).items)
        .toMatchObject([{ raw: sent, error: { message: again } }]);
      expect(task.values()).toEqual([2]);
    });

    test('a pickle of protocol 1, whose task cannot be read, still reaches its caller', async () => {
      await servers.serveEcho();
      await python.configure('task_protocol=1');
      expect(await python('outcome(echo.apply_async(serializer="pickle"))')).toMatch(/is a pickle/);
    });

    test('an unknown task raises NotRegistered, and can be replayed once it exists', async () => {
      await python('result = app.send_task("later", [1], {"y": 2})');
      const sent = await peek();
      await servers.serveEcho();
      expect(await python('outcome(result)')).toMatch(/^celery.exceptions.NotRegistered: .*define "later"/);

      const app = servers.app();
      expect(await app.taskNames()).toContain('later');
      const later = defineEcho(app, {}, 'later');
      expect((await later.deadLetters.list()).items).toMatchObject([
        { args: [1], kwargs: { y: 2 }, headers: { celeryMessage: sent } },
      ]);
      await startWorker(app);
      await later.deadLetters.retry('all');
      // The first Celery app remembers the failure that it saw.
      await python.configure('task_protocol=2');
      await expect.poll(() => python('app.backend.get_task_meta(result.id)["result"]')).toEqual([1]);
    });
  });
}
