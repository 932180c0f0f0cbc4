import fc from 'fast-check';
import { expect, test } from 'vitest';
import { parseAddress } from '../../dist/broker/address.js';
import { Connection } from '../../dist/broker/connection.js';
import { giveBack, reserve } from '../../dist/store/limits.js';
import { TaskStore } from '../../dist/store/task-store.js';
import { testPrefix, useRedis } from '../support/harness.js';

const redis = useRedis();

const window = fc.record({ count: fc.integer({ min: 1, max: 40 }), windowMs: fc.constantFrom(1e4, 6e4, 36e5) });
const step = fc.record({
  waitMs: fc.constantFrom(0, 0, 0, 30, 700, 4_000, 11_000, 50_000, 1e6),
  count: fc.integer({ min: 1, max: 12 }),
  isUrgent: fc.boolean(),
  keptShare: fc.constantFrom(1, 1, 1, 0.5, 0),
});

test('whatever is asked and given back, no window is exceeded and a wait is no longer than it must be', async () => {
  const connection = new Connection(parseAddress(redis.url), { timeoutMs: 10_000 });
  const settings = { prefix: testPrefix(), resultExpiresMs: 60_000, replicas: 0 };
  const windows = fc.array(window, { minLength: 1, maxLength: 3 });
  const steps = fc.array(step, { minLength: 30, maxLength: 60 });
  let runs = 0;
  const property = fc.asyncProperty(windows, fc.constantFrom(0, 0.3), steps, async (requests, share, steps) => {
    const store = new TaskStore(connection, settings, `limit ${runs++}`, 'limit:');
    const definition = { name: store.name, rates: { requests }, reserve: share };
    const starts = [];
    const usedSince = (fromMs, measure) => starts.reduce((sum, one) => sum + (one.atMs > fromMs ? measure(one) : 0), 0);
    let shiftMs = 0;
    for (const { waitMs, count, isUrgent, keptShare } of steps) {
      shiftMs += waitMs;
      await redis.client.hset(`${store.base}meta`, 'clockShiftMs', shiftMs);
      const asked = { count, urgent: isUrgent ? count : 0, rank: 2, hasMore: false, isExact: false };
      const reply = await store.run(reserve, { definition, task: 'task', ...asked });
      if (reply.count === 0 && (isUrgent || share === 0)) {
        // A window may seem up to a hundredth and a margin longer than it is.
        const isFull = ({ count: most, windowMs }) =>
          usedSince(reply.atMs - 1.011 * windowMs - 52, (one) => one.count) + Math.min(count, most) > most;
        expect(requests.some(isFull)).toBe(true);
      }
      if (reply.count === 0) continue;
      const keptCount = Math.floor(reply.count * keptShare);
      const kept = { count: keptCount, urgent: isUrgent ? keptCount : 0 };
      if (keptShare < 1) await store.run(giveBack, { task: 'task', spent: reply, kept });
      starts.push({ ...kept, atMs: reply.atMs });
      for (const { count: most, windowMs } of requests) {
        expect(usedSince(reply.atMs - windowMs, (one) => one.count)).toBeLessThanOrEqual(most);
        const ordinary = usedSince(reply.atMs - windowMs, (one) => one.count - one.urgent);
        expect(ordinary).toBeLessThanOrEqual(Math.max(1, most * (1 - share) + 1e-9));
      }
    }
  });
  await fc.assert(property, { seed: 1, numRuns: 100 }).finally(() => connection.close());
});
