import { App, type AsyncResult, type Campaign, type CampaignEnding, type Request } from 'sheaf';
import { expectTypeOf } from 'vitest';
import { z } from 'zod';

const app = new App({ eager: true });
type Email = { to: string };
type Receipt = { id: number };

// Declared types flow to delay(), request.args, resolve() and get().
const send = app.batches<[email: Email], Receipt>('send', { groupBy: ({ args }) => args[0].to }, async (requests) => {
  for (const request of requests) {
    expectTypeOf(request.args).toEqualTypeOf<[email: Email]>();
    request.resolve({ id: 1 });
    // @ts-expect-error The result has another type.
    request.resolve('sent');
    // @ts-expect-error The result is required.
    request.resolve();
  }
});
expectTypeOf(await (await send.delay({ to: 'a' })).get()).toEqualTypeOf<Receipt>();
expectTypeOf(await (await send.delayMany(['a'], (to) => ({ args: [{ to }] }))).get()).toEqualTypeOf<Receipt[]>();
expectTypeOf((await send.deadLetters.list()).items[0]?.args).toEqualTypeOf<[email: Email] | undefined>();
// @ts-expect-error The argument has another type.
await send.delay('a');
// @ts-expect-error An option is misspelt.
app.batches('misspelt', { flush_every: 5 });

// @ts-expect-error What a handler returns is not its requests' result.
app.batches<[Email], Receipt>('returns', {}, async (requests) => requests.map(() => ({ id: 1 })));

// With no result type, a handler may return anything. Its own annotation gives the arguments.
const log = app.batches('log', {}, (requests: Request<[line: string]>[]) => requests.length);
expectTypeOf(log.delay).parameters.toEqualTypeOf<[line: string]>();

// A declared task types the handler that comes later.
app.batches<[count: number]>('count', {}).handle(([request]) => {
  expectTypeOf(request?.args[0]).toEqualTypeOf<number | undefined>();
  request?.resolve();
});

// A plain task's types come from its function.
const add = app.task('add', {}, async function (x: number, y: number) {
  expectTypeOf(this.signal).toEqualTypeOf<AbortSignal>();
  return x + y;
});
expectTypeOf(await add.delay(1, 2)).toEqualTypeOf<AsyncResult<number>>();
// @ts-expect-error An argument is missing.
await add.delay(1);

// With schemas, callers send the input and the handler gets the output. For the result it is the other way round.
const toNumber = z.string().transform(Number);
const parse = app.batches(
  'parse',
  { schema: [toNumber], resultSchema: toNumber, groupBy: ({ args }) => args[0].toFixed() },
  ([request]) => {
    expectTypeOf(request?.args).toEqualTypeOf<[number] | undefined>();
    request?.resolve('1');
  },
);
expectTypeOf(parse.delay).parameters.toEqualTypeOf<[string]>();
expectTypeOf(await (await parse.delay('1')).get()).toEqualTypeOf<number>();

const half = app.task('half', { schema: [toNumber] }, (n) => n / 2);
expectTypeOf(await half.delay('8')).toEqualTypeOf<AsyncResult<number>>();

app.schedule('sum', { task: add, args: [1, 2], every: 60 });
app.schedule('digest', { flush: send, cron: '0 9 * * *' });
// @ts-expect-error The arguments must suit the task.
app.schedule('wrong', { task: add, args: ['1'], every: 60 });

app.worker({ tasks: [send, 'add'] }).on('batchEnd', (event) => expectTypeOf(event.succeeded).toBeNumber());

// A campaign has its task's types.
const tell = app.task('tell', {}, (ending: CampaignEnding, owner: string) => `${owner}: ${ending.state}`);
const spring = send.campaign('spring', { onEnd: { task: tell, args: ['owner'] }, priority: 'low' });
expectTypeOf(spring).toEqualTypeOf<Campaign<[email: Email], Receipt>>();
await spring.add(['a'], (to) => ({ args: [{ to }], id: to, priority: 'high' }));
declare const addresses: AsyncIterable<string>;
await spring.add(addresses, (to) => {
  expectTypeOf(to).toBeString();
  return { args: [{ to }] };
});
// @ts-expect-error The argument has another type.
await spring.add(['a'], (to) => ({ args: [to] }));
// @ts-expect-error An argument is missing.
await add.campaign('sums').add([1], (x) => ({ args: [x] }));
for await (const { value } of spring.results()) expectTypeOf(value).toEqualTypeOf<Receipt | undefined>();
expectTypeOf(await spring.wait()).toEqualTypeOf<CampaignEnding>();
// @ts-expect-error There is no such priority.
send.campaign('spring', { priority: 'urgent' });

// With schemas, add() takes the input and results() gives the output.
await parse.campaign('numbers').add(['1'], (text) => ({ args: [text] }));
// @ts-expect-error This is the schema's output.
await parse.campaign('numbers').add([1], (number) => ({ args: [number] }));
for await (const { value } of parse.campaign('numbers').results()) {
  expectTypeOf(value).toEqualTypeOf<number | undefined>();
}

// A task that is known only by name takes any arguments.
expectTypeOf(app.taskNamed('send').campaign('spring')).toEqualTypeOf<Campaign<unknown[], unknown>>();
