"""Celery on Redis, with a task that does nothing. Like a durable call, it outlasts its worker and keeps its result.

Redis keeps its default of syncing nothing, which favours Celery.
"""

import os
import sys
import time
from collections import deque

from celery import Celery
from celery.result import AsyncResult

from processes import PATIENCE, Site

app = Celery(__name__)
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=32)


def echo(message: str) -> str:
    return message


task = app.task(echo)


def start(site: Site) -> None:
    """Starts Redis, and a worker with a process for each core."""
    address = site.address()
    host, port = address.split(":")
    site.start(address, "redis-server", "--bind", host, "--port", port)
    url = f"redis://{address}"
    app.conf.update(broker_url=url, result_backend=url)
    flags = ["--app", __name__, "--broker", url, "--result-backend", url]
    worker = [
        "worker",
        f"--concurrency={os.cpu_count()}",
        "--without-gossip",
        "--without-mingle",
        "--without-heartbeat",
    ]
    site.start(address, "celery", *flags, *worker, env={"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))})


def calls_per_second(message: str, calls: int, at_once: int) -> float:
    """Sends calls, with up to `at_once` of them unanswered, and checks each result."""
    began = time.perf_counter()
    pending: deque[AsyncResult] = deque()
    for sent in range(1, calls + 1):
        pending.append(task.delay(message))
        while len(pending) >= (at_once if sent < calls else 1):
            if pending.popleft().get(timeout=PATIENCE) != message:
                raise RuntimeError("Celery gave a wrong result")
    return calls / (time.perf_counter() - began)
