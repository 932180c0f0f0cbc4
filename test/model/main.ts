// `npm run model`. It exits with 1 if the engine and the model disagreed on any seed.
import { Command, InvalidArgumentError } from 'commander';
import { Redis } from 'ioredis';
import { startRedis } from '../../scripts/redis-server.js';
import { type Plan, report, runRound } from './round.js';

function count(text: string): number {
  if (!/^[1-9]\d{0,8}$/.test(text)) throw new InvalidArgumentError('Give a whole number above 0.');
  return Number(text);
}

const { seeds, from, together, ...plan } = new Command('npm run model --')
  .description('Makes random calls on real workers and a private Redis, and compares each step with a model in memory.')
  .option('--seeds <count>', 'how many seeds to run', count, 200)
  .option('--from <seed>', 'the first seed', count, 1)
  .option('--steps <count>', 'the random steps of each seed', count, 40)
  .option('--together <count>', 'how many seeds run at once and share their workers', count, 50)
  // A missed wake is made up for by the slow poll in 5 s, or sometimes by a heartbeat in 2 s. More patience hides it.
  .option('--patience <seconds>', 'how long the engine has to agree with the model after a step', count, 1)
  .parse()
  .opts<Plan & { seeds: number; from: number; together: number }>();

// Exiting, rather than dying of the signal, takes the private Redis along.
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => process.exit(1));

const startedAtMs = performance.now();
const server = await startRedis();
const redis = new Redis(server.url);
const failed: number[] = [];
let [steps, batches] = [0, 0];
for (let done = 0; done < seeds; ) {
  const round = Array.from({ length: Math.min(together, seeds - done) }, (_, index) => from + done + index);
  for (const trial of await runRound(server.url, redis, round, plan)) {
    for (const text of report(trial)) console.log(`\n${text}\n`);
    if (trial.failure) failed.push(trial.seed);
    steps += trial.counts.steps;
    batches += trial.counts.batches;
  }
  await redis.flushall();
  done += round.length;
  const seconds = Math.round((performance.now() - startedAtMs) / 1000);
  console.log(`${done} seeds, ${steps} steps, ${batches} batches, ${failed.length} failed, ${seconds} s`);
}
redis.disconnect();
await server.stop();

if (failed.length === 0) console.log('PASSED');
else console.log(`FAILED: seeds ${failed.join(', ')}. Run one alone with --from ${failed[0]} --seeds 1.`);
process.exitCode = failed.length === 0 ? 0 : 1;
