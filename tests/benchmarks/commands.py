"""Short commands through `tidegate run`, beside xargs, GNU parallel and a bare spawn."""

import json
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

from measure import Options, benchmark_site, interleave, parse_options, report
from processes import TOKEN, Server, Site

SLOTS = "2"


def timed(site: Site, expected: int, *argv: str | Path) -> float:
    """The seconds that a program takes, which must succeed and print so many lines."""
    began = time.perf_counter()
    done = subprocess.run(argv, cwd=site.directory, env=site.environment, stdout=subprocess.PIPE, check=True)
    took = time.perf_counter() - began
    if (lines := done.stdout.count(b"\n")) != expected:
        raise RuntimeError(f"{argv} printed {lines} lines, not {expected}")
    return took


def many(options: Options, site: Site, program: str, prints: bool) -> None:
    def rate(count: int, *argv: str | Path) -> float:
        (site.directory / "list").write_text("input\n" * count)
        return count / timed(site, count if prints else 0, *argv, program)

    count = options.scaled(2000)
    contenders = {
        "tidegate": lambda: rate(count, site.tidegate, "run", "--each", "list", "--"),
        "xargs": lambda: rate(count, "xargs", "-a", "list", "-P", SLOTS, "-n1"),
        # It is so much slower that a share of the list takes as long.
        "GNU parallel": lambda: rate(count // 5, "parallel", "-a", "list", "-j", SLOTS),
    }
    report(f"{count} runs of `{program}` on {SLOTS} slots", "commands/s", interleave(options, contenders))


def through_the_api(connection: HTTPConnection) -> float:
    """The seconds from submitting a task to having its result."""

    def call(method: str, path: str, body: str | None = None) -> Any:
        headers = {"authorization": f"Bearer {TOKEN}", "content-type": "application/json"}
        connection.request(method, f"/tidegate/v1/{path}", body and body.encode(), headers)
        return json.load(connection.getresponse())

    began = time.perf_counter()
    job_id = call("POST", "jobs", '{"tasks": [{"command": {"argv": ["true"]}}]}')["jobId"]
    ended = call("GET", f"jobs/{job_id}/wait")
    took = time.perf_counter() - began
    if ended["job"]["state"] != "JOB_STATE_SUCCEEDED":
        raise RuntimeError(f"the task did not succeed: {ended}")
    return took


def one(options: Options, site: Site, up: Server) -> None:
    def latency(once: Callable[[], float]) -> Callable[[], float]:
        return lambda: 1000 * median(once() for _ in range(options.scaled(100)))

    with closing(HTTPConnection(up.address)) as connection:
        contenders = {
            "REST": latency(lambda: through_the_api(connection)),
            "tidegate run": latency(lambda: timed(site, 0, site.tidegate, "run", "--", "true")),
            "bare spawn": latency(lambda: timed(site, 0, "true")),
        }
        samples = interleave(options, contenders)
    for name, title in [("REST", "on an open connection"), ("tidegate run", "with the start of the command line")]:
        pair = {name: samples[name], "bare spawn": samples["bare spawn"]}
        report(f"One run of `true` from submit to result, {title}", "ms", pair)


def main() -> None:
    options = parse_options(__doc__)
    with benchmark_site() as site:
        up = site.up("--slots", SLOTS)
        site.environment["TIDEGATE_ENDPOINT"] = up.address
        site.run(site.tidegate, "run", "--each", "-", "--", "true", stdin="warm-up\n" * 20)
        (site.directory / "input").write_text("some text\n")
        one(options, site, up)
        many(options, site, "true", prints=False)
        many(options, site, "sha256sum", prints=True)


if __name__ == "__main__":
    main()
