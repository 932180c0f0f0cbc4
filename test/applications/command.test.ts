import { expect, test } from 'vitest';
import { project, startWorkerCommand } from '../cli/support.js';
import { makeApp, testPrefix, useRedis } from '../support/harness.js';

const redis = useRedis();

test.each([[[]], [['--processes', '1']]])(
  "sheaf worker %j keeps the app's listeners, middleware, logger and onClose()",
  async (flags) => {
    const module = `
      import { App } from 'sheaf';
      const say = (message) => console.log(JSON.stringify({ message: 'app: ' + message }));
      export const app = new App({ prefix: '${testPrefix()}', logger: { warn: say, error: say } });
      let hasRun = false;
      app.task('task', {}, () => { hasRun = true; });
      app.use({ batch: (requests, batch, next) => next(say('middleware')) });
      app.on('batchEnd', () => Promise.reject(new Error('heard')));
      app.onClose(async () => hasRun && say(await new Promise((resolve) => setImmediate(resolve, 'closed'))));`;
    const worker = await startWorkerCommand(redis, project({ 'tasks.js': module }), flags);
    await makeApp(redis).sendTask('task');
    await worker.until('heard');

    worker.child.kill('SIGTERM');

    expect((await worker.ended).code).toBe(0);
    expect(worker.logged('app: ').map(({ message }) => message)).toEqual([
      'app: middleware',
      'app: a listener for "batchEnd" threw Error: heard',
      'app: closed',
    ]);
  },
);
