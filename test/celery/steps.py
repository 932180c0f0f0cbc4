"""Tasks for workflows. Run as a program, it is a real Celery worker. Arguments: the broker, the backend and its queue.

Each task is there twice. Those named `py.` go to that worker, and so do those named `twin.`, which stand in for Sheaf's
`js.` tasks to show what Python workers alone give."""

import sys
from types import SimpleNamespace

from celery import Celery, current_app


def add(a, b=0):
    return a + b


def total(values):
    return sum(values)


def keep(*args):
    return args[0] if len(args) == 1 else args


def show(*args, **kwargs):
    return repr([args, kwargs])


def fail(*args):
    raise ValueError("no")


def caught(task_id):
    return task_id


def explain(task_id):
    failed = current_app.AsyncResult(task_id)
    return [str(failed.result), failed.traceback]


def define(app, family):
    tasks = [add, total, keep, show, fail, caught, explain]
    return SimpleNamespace(**{fn.__name__: app.task(fn, name=f"{family}.{fn.__name__}", shared=False) for fn in tasks})


if __name__ == "__main__":
    broker, backend, queue = sys.argv[1:]
    app = Celery(broker=broker, backend=backend)
    app.conf.update(task_default_queue=queue, task_routes={"js.*": {"queue": "workflows"}}, worker_prefetch_multiplier=100)
    define(app, "py"), define(app, "twin")
    app.worker_main(["worker", "--pool=solo", "--loglevel=critical", "--without-mingle", "--without-gossip", "--without-heartbeat"])
