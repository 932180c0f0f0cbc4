import { App } from 'sheaf';

export const app = new App({
  celery: { broker: String(process.env.RABBITMQ_URL), backend: 'rpc://', queues: ['sheaf'] },
});

app.batches<[candidate: number], boolean>('primes.is_prime', { flushEvery: 50, flushInterval: 1 }, (requests) => {
  // The divisors are found once for the whole batch.
  const divisors = primesUpTo(Math.sqrt(Math.max(...requests.map(({ args }) => args[0]))));
  console.log(`node:   ${requests.length} numbers share one list of ${divisors.length} divisors`);
  for (const request of requests) {
    const [candidate] = request.args;
    request.resolve(candidate > 1 && divisors.every((divisor) => divisor === candidate || candidate % divisor !== 0));
  }
});

function primesUpTo(limit: number): number[] {
  const primes: number[] = [];
  for (let number = 2; number <= limit; number++) {
    if (primes.every((prime) => number % prime !== 0)) primes.push(number);
  }
  return primes;
}
