import { App, type AsyncResult, type Campaign, type CampaignEnding, type Limit, type Rate, type Request } from 'sheaf';
import { expectTypeOf } from 'vitest';
import { z } from 'zod';
import './application.js';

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

// A rate is a count and a window, alone or in a list.
const rates = ['14/s', '100/10s', '1/8m', '500/h', '50000/d'] as const satisfies readonly Rate[];
const provider = app.limit('provider', { requests: rates, batches: '2/s', reserve: 0.1 });
expectTypeOf(provider).toEqualTypeOf<Limit>();
expectTypeOf((await provider.status()).windows[0]?.rate).toEqualTypeOf<Rate | undefined>();
// @ts-expect-error There is no such unit.
app.limit('weekly', { requests: '14/w' });
// @ts-expect-error One rate of the list has no window.
app.limit('bare', { requests: ['14/s', '50000'] });
await provider.set({ requests: ['5/s', '50000/d'] });
await provider.set(null);
// @ts-expect-error An override has no reserve.
await provider.set({ reserve: 0.5 });
await send.setKeyLimit('a', { batches: ['1/s', '10/m'] });

// rateLimit takes rates, a shared limit, or a list of both. keyLimit takes only rates.
app.batches('own', { rateLimit: { requests: ['100/s', '1000/h'] } });
app.batches('shared', { rateLimit: provider });
app.task('both', { rateLimit: [provider, { batches: '1/s' }] }, function () {
  expectTypeOf(this.throttle(5)).toEqualTypeOf<Promise<void>>();
});
// @ts-expect-error A bare rate does not say what it counts.
app.batches('bare', { rateLimit: '14/s' });
// @ts-expect-error A limit is given as itself, not by its name.
app.batches('named', { rateLimit: ['provider'] });
// @ts-expect-error Keys cannot share a limit.
app.batches('keyed', { groupBy: () => 'a', keyLimit: provider });

// A saved schedule's arguments must suit its task, unless that is given by name.
await app.saveSchedule('sum', { task: add, args: [1, 2], every: 60, overlap: 'skip', expires: 30, priority: 'low' });
await app.saveSchedule('by name', { task: 'add', args: ['anything'], cron: '0 9 * * *' });
await app.saveSchedule('parse', { task: parse, args: ['1'], every: 60 });
// @ts-expect-error The argument has another type.
await app.saveSchedule('wrong', { task: add, args: [1, '2'], every: 60 });
// @ts-expect-error An argument is missing.
await app.saveSchedule('short', { task: add, args: [1], every: 60 });
// @ts-expect-error This is the schema's output.
await app.saveSchedule('output', { task: parse, args: [1], every: 60 });
expectTypeOf(await app.removeSchedule('sum')).toBeBoolean();
