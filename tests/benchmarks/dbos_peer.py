"""DBOS on PostgreSQL, with a workflow whose steps each pass on the last one's result.

The steps call nothing and the workflows skip DBOS's queues, both of which favour DBOS.
"""

import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from dbos import DBOS

from processes import Site, eventually

PROCESSES = os.cpu_count() or 1
# In each process.
THREADS = 4
# PostgreSQL refuses to run as root.
AS_A_USER = ["unshare", "--map-user=1000"]


@DBOS.step()
def step(text: str) -> str:
    return text


@DBOS.workflow()
def workflow(text: str, steps: int) -> str:
    for _ in range(steps):
        text = step(text)
    return text


def launch(url: str) -> None:
    DBOS(config={"name": "peer", "system_database_url": url, "log_level": "ERROR", "executor_id": str(os.getpid())})
    DBOS.launch()


def run(text: str, count: int, steps: int) -> None:
    with ThreadPoolExecutor(THREADS) as threads:
        if set(threads.map(workflow, [text] * count, [steps] * count)) != {text}:
            raise RuntimeError("DBOS gave a wrong result")


def start(site: Site) -> ProcessPoolExecutor:
    """Starts PostgreSQL, and a worker for each core."""
    programs, address = max(Path("/usr/lib/postgresql").glob("*/bin")), site.address()
    host, port = address.split(":")
    site.run(*AS_A_USER, programs / "initdb", "--username=dbos", "--encoding=UTF8", "--no-sync", "postgres")
    (site.directory / "postgres/pg_hba.conf").write_text("host all all 127.0.0.0/8 trust\n")
    site.start(address, *AS_A_USER, programs / "postgres", "-D", "postgres", "-h", host, "-p", port, "-k", "")
    eventually(
        "PostgreSQL", lambda: site.run(programs / "pg_isready", "-h", host, "-p", port, check=False).returncode == 0
    )
    url = f"postgresql://dbos@{address}/postgres"
    site.run("dbos", "migrate", "--sys-db-url", url)
    return ProcessPoolExecutor(PROCESSES, get_context("spawn"), launch, (url,))


def workflows_per_second(workers: ProcessPoolExecutor, text: str, count: int, steps: int = 3) -> float:
    each = max(count // PROCESSES, 1)
    began = time.perf_counter()
    list(workers.map(run, [text] * PROCESSES, [each] * PROCESSES, [steps] * PROCESSES))
    return each * PROCESSES / (time.perf_counter() - began)
