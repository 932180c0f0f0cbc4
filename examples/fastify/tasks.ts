import { App, type Batches } from 'sheaf';

/** Makes the app and its task. A function, so that a test can build the server more than once. */
export function createTasks(): { app: App; welcome: Batches<[email: string], void> } {
  const app = new App();
  const welcome = app.batches<[email: string], void>('welcome', { flushEvery: 50, flushInterval: 60 }, (requests) => {
    console.log(`Welcoming ${requests.length} people`);
    for (const request of requests) {
      if (request.args[0].endsWith('.invalid')) request.reject(new Error('No such mailbox'));
    }
  });
  return { app, welcome };
}
