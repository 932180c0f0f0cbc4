"""A real Celery caller, driven by the tests. Each line in is Python code as JSON; each line out is its last value."""

import ast
import json
import sys

try:
    from celery import Celery
    from celery.backends.asynchronous import Drainer
    from redis import ResponseError
    from redis.client import PubSub
except ModuleNotFoundError:
    sys.exit(1)

from steps import define


def read_past_nosub(self, *args, read=PubSub.parse_response, **kwargs):
    """Celery unsubscribes twice. Early Valkey 8.0 answers that with an error, whichever worker wrote the result."""
    try:
        return read(self, *args, **kwargs)
    except ResponseError as error:
        if not str(error).startswith("NOSUB"):
            raise


PubSub.parse_response = read_past_nosub
# get() waits up to a second for a message even when it has the result already.
Drainer.wait_for = lambda self, p, wait, timeout=None: wait(timeout=0.01)


def stub(*args, **kwargs):
    """The work is done in Sheaf."""


def connect(broker, backend, queue, **settings):
    app = Celery(broker=broker, backend=backend)
    app.conf.update(task_default_queue=queue, **settings)
    return app, *(app.task(stub, name=name, shared=False) for name in ("echo", "act"))


def outcome(result):
    """What get() gives, as Python prints it, or the exception that it raises."""
    try:
        return repr(result.get(timeout=30, interval=0.01))
    except Exception as error:
        return f"{type(error).__module__}.{type(error).__name__}: {error}"


scope = {"connect": connect, "outcome": outcome, "define": define}
exec("from celery import chain, chord, group; from datetime import *; from decimal import Decimal; from uuid import UUID", scope)

print("ready", flush=True)
for line in sys.stdin:
    try:
        code = ast.parse(json.loads(line))
        last = code.body.pop().value if isinstance(code.body[-1], ast.Expr) else ast.Constant(None)
        exec(compile(code, "test", "exec"), scope)
        value = eval(compile(ast.fix_missing_locations(ast.Expression(last)), "test", "eval"), scope)
        print(json.dumps({"value": value}, default=str), flush=True)
    except Exception as error:
        print(json.dumps({"error": repr(error)}), flush=True)
