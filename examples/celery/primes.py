"""Searches for primes with delay() and ready(), over RabbitMQ. Only the task_routes line knows of Sheaf."""

import os
import time

from celery import Celery

app = Celery(broker=os.environ["RABBITMQ_URL"], backend="rpc://")
app.conf.task_routes = {"primes.is_prime": {"queue": "sheaf"}}


@app.task(name="primes.is_prime")
def is_prime(number):
    """The work is done in primes.ts."""


pending = {number: is_prime.delay(number) for number in range(1_000_000, 1_000_100)}
primes = []
while pending:
    for number, result in list(pending.items()):
        if result.ready():
            del pending[number]
            if result.get():
                primes.append(number)
    time.sleep(0.1)

print(f"python: the primes from 1,000,000 to 1,000,099 are {sorted(primes)}")
