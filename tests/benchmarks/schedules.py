"""What schedules cost `tidegate up` while none is due, and how soon a tick is submitted."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.request import Request, urlopen

from keyed_calls import Up, await_answer
from measure import Samples, benchmark_site, cpu_seconds, memory_mib, parse_options, report
from processes import TOKEN, eventually

JOB = {"tasks": [{"call": {"method": "/test.echo.v1.EchoService/Echo", "body": {"text": "tick"}}}]}
IDLE_SECONDS = 10


def call(up: Up, path: str, request: object = None) -> Any:
    headers = {"authorization": f"Bearer {TOKEN}", "content-type": "application/json"}
    method, body = ("PUT", json.dumps(request).encode()) if request else ("GET", None)
    with urlopen(Request(f"http://{up.address}/tidegate/v1/{path}", body, headers, method=method)) as response:
        return json.load(response)


def set_schedules(up: Up, prefix: str, count: int, **when: str) -> list[str]:
    paths = [f"schedules/{prefix}-{number}" for number in range(count)]
    with ThreadPoolExecutor(32) as threads:
        list(threads.map(lambda path: call(up, path, {"job": JOB, **when}), paths))
    return paths


def delays_ms(up: Up, path: str, runs: int) -> list[float]:
    """From each of a schedule's last ticks until its job was submitted, once it has had so many."""
    ticks = eventually("ticks", lambda: (found := call(up, path)["schedule"].get("runs", []))[runs - 1 :] and found)
    times = [(tick["time"], call(up, f"jobs/{tick['jobId']}")["job"]["submitTime"]) for tick in ticks]
    return [(datetime.fromisoformat(end) - datetime.fromisoformat(due)).total_seconds() * 1000 for due, end in times]


def main() -> None:
    options = parse_options(__doc__)
    count, seconds = options.scaled(10_000), IDLE_SECONDS / (100 if options.quick else 1)
    with benchmark_site() as site:
        backend = site.backend("--no-record").address
        full, empty = ups = [Up(site, "--backend", backend) for _ in range(2)]
        for up in ups:
            await_answer(site, up.server)
        far = datetime.now(UTC) + timedelta(days=180)
        set_schedules(full, "idle", count, cron=f"0 3 1 {far.month} *", timeZone="Europe/Berlin")

        pids = {f"{count:,} schedules": full.server.process.pid, "None": empty.server.process.pid}
        idle: Samples = {name: [] for name in pids}
        for _ in range(options.rounds):
            before = {name: cpu_seconds(pid) for name, pid in pids.items()}
            time.sleep(seconds)
            for name, pid in pids.items():
                idle[name].append((cpu_seconds(pid) - before[name]) / seconds * 1000)
        report("CPU of all roles while nothing is due", "thousandths of a core", idle)
        report("Memory", "MiB", {name: [memory_mib(pid)] for name, pid in pids.items()})

        paths = set_schedules(full, "often", 20, every="1s", overlap="OVERLAP_ALLOW")
        delays = [delay for path in paths for delay in delays_ms(full, path, 1 if options.quick else 10)]
        report("From a tick to its job, beside those schedules", "ms", {"One at a time": delays})
        for together in [] if options.quick else [1000, 10_000]:
            due = datetime.now(UTC) + timedelta(seconds=90)
            paths = set_schedules(empty, "together", together, cron=f"{due.minute} {due.hour} * * *")
            time.sleep((due.replace(second=10) - datetime.now(UTC)).total_seconds())
            delays = [delays_ms(empty, path, 1)[0] for path in paths]
            report("From a tick to its job", "ms", {f"{together:,} at once": delays})


if __name__ == "__main__":
    main()
