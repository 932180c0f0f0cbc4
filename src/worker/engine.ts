// What a worker needs only once it starts. It is loaded then, so a program that only calls tasks never loads it.
import type { Definition } from '../batch/definition.js';
import { BufferingConsumer } from './buffering-consumer.js';
import { LoopWatch } from './loop-watch.js';
import { Membership, type WorkerParts } from './membership.js';
import { Memory, Slots, Suspects } from './slots.js';

export { Leases } from './leases.js';

// Distance does not explain a slower answer, even if it is a new worker's quickest so far.
const LONGEST_TRIP_MS = 500;

/** Makes the parts that all of a worker's tasks share. */
export function makeParts(
  worker: Pick<WorkerParts, 'id' | 'leaseMs' | 'broker' | 'events'>,
  concurrency: number,
): WorkerParts {
  const memory = new Memory();
  const slots = new Slots(concurrency, memory);
  return {
    ...worker,
    slots,
    memory,
    suspects: new Suspects(),
    loop: new LoopWatch(),
    trips: { quickestMs: LONGEST_TRIP_MS },
  };
}

/** Lists a worker with a task in Redis, and gives its consumer, which has not started. */
export async function join(task: Definition, parts: WorkerParts): Promise<BufferingConsumer> {
  const membership = new Membership(task, parts);
  await membership.join();
  return new BufferingConsumer(membership);
}
