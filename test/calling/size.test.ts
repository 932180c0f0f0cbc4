import fc from 'fast-check';
import { expect, test } from 'vitest';
import { encodeValue, MAX_ENCODED_BYTES } from '../../src/batch/codec.js';
import { message, useServers } from '../celery/support.js';
import { runProgram } from '../redis-faults/support.js';
import { testPrefix } from '../support/harness.js';

const servers = useServers();

/** Runs code with an `app`, under a heap that cannot hold the text of its values, and gives what it prints. */
async function underSmallHeap(code) {
  const program = `
    const app = new App({ broker: '${servers.sheaf.url}', prefix: '${testPrefix()}', logger: { warn() {}, error() {} } });
    const text = 'x'.repeat(20_000);
    const rows = (row, count = 20_000) => Array(count).fill(row);
    const report = (work) => work.then(() => 'accepted', (error) => error.name + ': ' + error.message).then(console.log);
    ${code}
    await app.close();`;
  const { exitCode, output } = await runProgram(program, { NODE_OPTIONS: '--max-old-space-size=256' });
  expect(exitCode, output).toBe(0);
  return output;
}

const TOO_LARGE = /^EncodeError: task "task": .{0,200}past the limit of 4 MiB/;

test.each([
  ['a string', '[rows({ text })]'],
  ['a long key', '[rows({ [text]: 1 })]'],
  ['a Buffer', '[rows(Buffer.from(text))]'],
  ['a bigint', '[rows(1n << 80_000n)]'],
  ['a string in kwargs', '[], { kwargs: { rows: rows(text) } }'],
  ['a string in headers', '[], { headers: { rows: rows(text) } }'],
  ['a list of Dates', '[rows(rows(new Date(), 100))]'],
  ['a list of lists, and one undefined', '[undefined, rows(rows([[[[]]]], 25))]'],
  ['a list of long numbers, in three places', '[numbers], { kwargs: { numbers }, headers: { numbers } }'],
  ['a key that is itself too long', "[rows({ ['k'.repeat(5e6)]: 1 }, 100)]"],
])('a call whose rows share %s is refused before it fills the heap', async (_, call) => {
  const code = `
    const numbers = rows(rows(-Math.PI * 1e-200, 100));
    await report(app.taskNamed('task').applyAsync(${call}));`;
  expect(await underSmallHeap(code)).toMatch(TOO_LARGE);
});

test.each([
  ['whose rows share a string', 'rows({ text })'],
  ['that is one vast Buffer', 'Buffer.alloc(250e6)'],
])('a result %s is refused, and its worker goes on', async (_, result) => {
  const output = await underSmallHeap(`
    const task = app.task('task', {}, (isLarge) => (isLarge ? ${result} : 1));
    await app.worker().start();
    for (const isLarge of [true, false]) await report((await task.delay(isLarge)).get());`);
  expect(output.split('\n')).toEqual([expect.stringMatching(/result.* past the limit of 4 MiB/), 'accepted']);
});

test('a value of any shape that takes just 4 MiB is encoded', () => {
  const anyValue = fc.anything({ withBigInt: true, withSparseArray: true, withNullPrototype: true });
  const rare = fc.oneof(fc.uint8Array(), fc.date({ noInvalidDate: true }), fc.bigInt(), fc.constant(-0));
  const encode = (value) => encodeValue(value, 'value', true);
  const property = fc.property(fc.array(fc.oneof(anyValue, rare)), (values) => {
    const padding = 'x'.repeat(MAX_ENCODED_BYTES - Buffer.byteLength(encode([...values, ''])));
    expect(Buffer.byteLength(encode([...values, padding]))).toBe(MAX_ENCODED_BYTES);
  });
  fc.assert(property, { numRuns: 50 });
});

test('a Celery message that is too large is still kept whole, as an EncodeError', async () => {
  const task = await servers.serveEcho();
  await servers.push(message({ id: 'large', args: ['x'.repeat(4_200_000)] }), message({ args: [1] }));
  await expect.poll(task.values).toEqual([1]);
  expect((await task.deadLetters.get('large')).error.name).toBe('EncodeError');
});

test('a Celery message of 5 MB that is not text does not hold up its queue', async () => {
  const task = await servers.serveEcho();
  await servers.push(Buffer.alloc(5e6, 255), message({ args: [1] }));
  await expect.poll(task.values).toEqual([1]);
});
