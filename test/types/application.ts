import pino from 'pino';
import { App, type BatchEndEvent, type Drained, type Middleware, type SentCall, type Worker } from 'sheaf';
import { expectTypeOf } from 'vitest';
import winston from 'winston';

// The usual loggers fit as they are.
for (const logger of [console, pino(), pino().child({}), winston.createLogger()]) new App({ logger });

const app = new App({ record: true });

// An event's name gives the type of its listener.
app.on('batchEnd', function (event) {
  expectTypeOf(event).toEqualTypeOf<BatchEndEvent>();
  expectTypeOf(this).toEqualTypeOf<Worker>();
});
app.on('error', async (error) => expectTypeOf(error).toEqualTypeOf<Error>());
// @ts-expect-error There is no such event.
app.on('batchFailed', () => {});

const middleware: Middleware = {
  async send(call, next) {
    call.headers.tenant = 'ada';
    // @ts-expect-error A call cannot be sent to another task.
    call.task = 'other';
    expectTypeOf(await next({ ...call, priority: 'low' })).toEqualTypeOf<SentCall>();
  },
  batch: (_requests, _batch, next) => next(),
};
app.use(middleware).onClose(async () => {});

expectTypeOf(app.batches<[to: string]>('send', {}).recorded[0]?.args).toEqualTypeOf<[to: string] | undefined>();
expectTypeOf(await app.drain()).toEqualTypeOf<Drained>();
