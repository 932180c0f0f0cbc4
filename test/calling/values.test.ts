import { runInNewContext, runInThisContext } from 'node:vm';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { decodeValue, encodeValue } from '../../src/batch/codec.js';
import { makeApp, serve, useRedis } from '../support/harness.js';

const redis = useRedis();

const { value: sendable } = fc.letrec((tie) => ({
  value: fc.oneof(
    { maxDepth: 4 },
    fc.constantFrom(null, undefined, true, -0, '~', '\t\n\u001c', '\ud800', ['date', 0], ['array', []]),
    fc.string({ unit: 'binary' }),
    fc.double({ noNaN: true, noDefaultInfinity: true }),
    fc.bigInt(),
    fc.date({ noInvalidDate: true }),
    fc.uint8Array(),
    fc.uint8Array().map((bytes) => Buffer.from(bytes)),
    fc.array(tie('value')),
    fc.array(fc.tuple(fc.oneof(fc.string(), fc.constant('__proto__')), tie('value'))).map(Object.fromEntries),
  ),
}));

test('any sendable value is decoded as it was encoded, from text with no control characters', () => {
  const property = fc.property(sendable, (value) => {
    const text = encodeValue(value, 'value');
    expect([...text].filter((character) => character < ' ')).toEqual([]);
    expect(decodeValue(text)).toStrictEqual(value);
  });
  fc.assert(property, { seed: 1, numRuns: 1000 });
});

test('arguments, kwargs, headers and results go through Redis unchanged', async () => {
  const task = await serve(redis, { flushInterval: 0.01 }, (requests) => {
    for (const request of requests) request.resolve([request.args, request.kwargs, request.headers]);
  });
  const values = fc.sample(sendable, { seed: 2, numRuns: 300 });
  const group = await task.delayMany(values, (value) => ({ args: [value], kwargs: { value }, headers: { value } }));
  expect(await group.get()).toStrictEqual(values.map((value) => [[value], { value }, { value }]));
});

test('a request is as it was when sent, and a result as it was when given', async () => {
  const task = await serve(redis, { flushEvery: 1 }, ([request]) => {
    request.resolve(request.args[0]);
    request.args[0].push('by the handler');
  });
  const list = ['sent'];
  const sending = task.delay(list);
  list.push('by the caller');
  expect(await (await sending).get()).toEqual(['sent']);
});

class User {}
const cycle = { items: [] };
cycle.items.push(cycle);
const nested = (depth) => (depth === 0 ? 1 : [nested(depth - 1)]);
const doubling = (depth) => (depth === 0 ? 1 : Array(2).fill(doubling(depth - 1)));

test.each([
  ['an instance', { user: new User() }, 'task "task": args[0].user is a User instance, which cannot be sent'],
  ['a Map', { 'a b': [new Map()] }, 'args[0]["a b"][0] is a Map instance'],
  ['a function', [1, () => {}], 'args[0][1] is a function'],
  ['a symbol', Symbol('s'), 'args[0] is a symbol'],
  ['NaN', { total: Number.NaN }, 'args[0].total is NaN'],
  ['an invalid date', new Date(Number.NaN), 'args[0] is an invalid Date'],
  ['another typed array', new Int32Array(1), 'args[0] is a Int32Array instance'],
  ['a cycle', cycle, 'args[0].items[0] contains itself'],
  ['too deep', nested(101), 'more than 100 levels deep'],
  ['too large', 'é'.repeat(2_100_000), 'past the limit of 4 MiB'],
  ['vast by repetition', doubling(60), 'past the limit of 4 MiB'],
])('%s is refused with its path, and nothing is sent', async (_, value, message) => {
  const task = makeApp(redis).batches('task', {});
  await expect(task.delay(value)).rejects.toMatchObject({
    name: 'EncodeError',
    message: expect.stringContaining(message),
  });
  expect(await task.stats()).toMatchObject({ waiting: 0 });
});

test('a request of 100 levels and one of nearly 4 MiB are sent', async () => {
  const task = await serve(redis, { flushEvery: 2 }, (requests) => {
    for (const request of requests) request.resolve(request.args[0]);
  });
  const values = [nested(100), 'x'.repeat(4 * 1024 * 1024 - 100)];
  expect(await (await task.delayMany(values, (value) => ({ args: [value] }))).get()).toEqual(values);
});

test('values from another realm are encoded as those of this one are', () => {
  const source =
    '({ at: new Date(5), bytes: new Uint8Array([1, 2]), list: [{ n: 1n }, [undefined]], plain: { a: [1] } })';
  expect(encodeValue(runInNewContext(source), 'value')).toBe(encodeValue(runInThisContext(source), 'value'));
  expect(() => encodeValue(runInNewContext('new Date(NaN)'), 'value')).toThrow('value is an invalid Date');
  expect(() => encodeValue(runInNewContext('new Map()'), 'value')).toThrow('value is a Map instance');
});

test('a Date from another realm is a time, and an error from there keeps its message and code', async () => {
  const task = await serve(redis, { flushEvery: 1 }, () => {
    throw runInNewContext("Object.assign(new RangeError('too far'), { code: 'E_FAR' })");
  });
  const result = await task.applyAsync([], { eta: runInNewContext('new Date()') });
  await expect(result.get()).rejects.toMatchObject({ name: 'RangeError', message: 'too far', code: 'E_FAR' });
});
