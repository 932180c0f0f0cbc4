import { expect, test } from 'vitest';
import { range, useRedis } from '../support/harness.js';
import { report, runRound } from './round.js';

const redis = useRedis();

test('random calls, outcomes, clock steps and deploys do what the model says', { timeout: 300_000 }, async () => {
  const trials = await runRound(redis.url, redis.client, range(20, 1), { steps: 40, patience: 20 });
  expect(trials.flatMap(report).join('\n\n')).toBe('');
  expect(trials.reduce((sum, trial) => sum + trial.counts.batches, 0)).toBeGreaterThan(trials.length);
});
