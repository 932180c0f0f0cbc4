import { App, type Call, type Request } from 'sheaf';
import { CELERY_BACKEND_DB, type Contender, type Load, type Payload, TASK } from '../load.js';

function define(app: App, load: Load, handle: (payload: Payload) => number) {
  const { batchSize, keys, results, concurrency, flushInterval = 1 } = load;
  if (concurrency) return app.task(TASK, { ignoreResult: !results }, handle);
  const groupBy = keys ? ({ args }: { args: [Payload] }): string => String(args[0].n % keys) : undefined;
  return app.batches(
    TASK,
    { flushEvery: batchSize, flushInterval, ignoreResult: !results, groupBy },
    (requests: Request<[Payload]>[]) => {
      for (const request of requests) request.resolve(handle(request.args[0]));
    },
  );
}

export const sheaf: Contender = {
  async producer(load) {
    const app = new App({ broker: load.url });
    const task = app.taskNamed<[Payload]>(TASK);
    const { ownIds, countdown } = load;
    const toCall = (payload: Payload): Call<[Payload]> => {
      if (ownIds) return { args: [payload], id: `recipient-${1e7 + payload.n}@example.com` };
      return countdown ? { args: [payload], countdown } : { args: [payload] };
    };
    // A build that has no campaigns is given the same requests without one.
    const isInCampaign = load.campaign && 'campaign' in task;
    await app.connect();
    return {
      sendBulk: (payloads) =>
        isInCampaign ? task.campaign('newsletter').add(payloads, toCall) : task.delayMany(payloads, toCall),
      sendOne: (payload) => task.delay(payload),
      close: () => app.close(),
    };
  },

  async consumer(load, handle, onStored) {
    const backend = `${load.url}/${CELERY_BACKEND_DB}`;
    const celery = load.celery ? { celery: { broker: load.rabbitUrl ?? load.url, backend, queues: ['celery'] } } : {};
    const app = new App({ broker: load.url, ...celery });
    const task = define(app, load, handle);
    const worker = app.worker({ concurrency: load.concurrency });
    worker.on('batchEnd', ({ succeeded }) => onStored(succeeded));
    await task.pause();
    await worker.start();
    return { go: () => task.resume(), close: () => app.close() };
  },
};
