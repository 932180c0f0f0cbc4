// A worker process that tells the demo of each batch of emails that it has run.
import { app, sendEmail } from './tasks.js';

const worker = app.worker({ concurrency: 1 });
worker.on('batchEnd', (batch) => {
  if (batch.task === sendEmail.name) process.send?.(batch);
});
process.once('disconnect', () => app.close());
await worker.start();
