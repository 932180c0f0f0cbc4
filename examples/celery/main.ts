// A Python program calls a Celery task, and a Sheaf worker answers. It needs Python with the packages celery and redis.
// With the argument `rabbitmq`, Celery's broker is a private RabbitMQ node, and the program searches for primes.
import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { rabbitIsMissing, startRabbit } from '../../scripts/rabbitmq-server.js';

const onRabbit = process.argv[2] === 'rabbitmq';

const python = ['python3', '/usr/bin/python3'].find(
  (program) => spawnSync(program, ['-c', 'import celery, redis']).status === 0,
);
if (python === undefined) {
  console.error(
    'This example needs Celery: `pip install "celery[redis]"`, or Debian\'s python3-celery and python3-redis.',
  );
  process.exit(1);
}

if (onRabbit && rabbitIsMissing) {
  console.error(`The example cannot run: ${rabbitIsMissing}.`);
  process.exit(1);
}

const rabbit = onRabbit ? await startRabbit() : undefined;
if (rabbit) process.env.RABBITMQ_URL = rabbit.url;
const { app } = await (onRabbit ? import('./primes.js') : import('./tasks.js'));

await app.worker().start();
const caller = spawn(python, [join(import.meta.dirname, onRabbit ? 'primes.py' : 'caller.py')], { stdio: 'inherit' });
const [code] = await once(caller, 'exit');
await app.close();
await rabbit?.stop();
process.exitCode = code ?? 1;
