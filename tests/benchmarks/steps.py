"""Jobs of three dependent calls on `tidegate up`, beside single durable calls and beside DBOS with three steps."""

import json
import time
from functools import partial

import dbos_peer
import h2load
from frames import field
from keyed_calls import Up
from measure import benchmark_site, interleave, parse_options, report
from processes import TOKEN, Site, eventually

TEXT = "x" * 62
METHOD = "test.echo.v1.EchoService/Echo"
SUBMIT = "tidegate.tasks.v1.TaskService/SubmitJob"
CONNECTIONS, STREAMS = 4, 64


def task(name: str, text: str) -> bytes:
    """A job's entry for a call, by the field numbers of SubmitJobRequest, TaskSpec and Call."""
    call = field(1, f"/{METHOD}".encode()) + field(4, json.dumps({"text": text}).encode())
    return field(2, field(2, call) + field(3, name.encode()))


def jobs_per_second(site: Site, up: Up, jobs: int) -> float:
    """Until the last job's last call has been answered."""
    job = task("a", TEXT) + task("b", "${a.text}") + task("c", "${b.text}")
    goal, succeeded = up.deliveries() + 3 * jobs, up.succeeded_tasks() + 3 * jobs
    began = time.perf_counter()
    h2load.post(site, up.server, SUBMIT, job, jobs, CONNECTIONS, STREAMS, f"authorization: Bearer {TOKEN}")
    eventually("every call to be delivered", lambda: up.deliveries() >= goal)
    seconds = time.perf_counter() - began
    eventually("every call to have succeeded", lambda: up.succeeded_tasks() == succeeded)
    return jobs / seconds


def calls_per_second(site: Site, up: Up, calls: int) -> float:
    succeeded, began = up.succeeded_tasks() + calls, time.perf_counter()
    h2load.post(site, up.server, METHOD, field(1, TEXT.encode()), calls, CONNECTIONS, STREAMS, "tidegate-durable: wait")
    seconds = time.perf_counter() - began
    eventually("every call to have succeeded", lambda: up.succeeded_tasks() == succeeded)
    return calls / seconds


def main() -> None:
    options = parse_options(__doc__)
    with benchmark_site() as site, dbos_peer.start(site) as workers:
        up = Up(site, "--backend", site.backend("--no-record").address)
        eventually("a job to run", lambda: site.run(*up.command("run"), "true", check=False).returncode == 0)
        eventually("that to be counted", up.succeeded_tasks)
        contenders = {
            "Three calls": partial(jobs_per_second, site, up, options.scaled(10_000)),
            "One call": partial(calls_per_second, site, up, options.scaled(30_000)),
            "DBOS": partial(dbos_peer.workflows_per_second, workers, TEXT, options.scaled(1000)),
        }
        dbos_peer.workflows_per_second(workers, TEXT, options.scaled(200))
        report("Jobs, durable calls and workflows", "a second", interleave(options, contenders))


if __name__ == "__main__":
    main()
