"""What a job of 100,000 and of 1,000,000 queued tasks costs, and how soon a standby manager takes over."""

import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from measure import Options, Samples, benchmark_site, memory_mib, parse_options, report
from processes import Site, eventually

SIZES = [1_000_000, 100_000]


@contextmanager
def stopwatch(samples: list[float], scale: float) -> Iterator[None]:
    began = time.perf_counter()
    yield
    samples.append((time.perf_counter() - began) * scale)


def count_lines(site: Site, *arguments: str) -> int:
    with subprocess.Popen([site.tidegate, *arguments], env=site.environment, stdout=subprocess.PIPE) as process:
        return sum(1 for _ in process.stdout or ())


def queue_tasks(count: int, times: dict[str, Samples], memory: dict[str, Samples]) -> None:
    """Takes one job through `tidegate up`, whose executor runs no commands."""
    size, micros_each = f"{count:,}", 1e6 / count
    with benchmark_site() as site:
        (site.directory / "list").write_text(
            "".join(f"/srv/photos/2026/holiday/img-{n:07}.jpg\n" for n in range(count))
        )
        up = site.up("--no-commands")
        site.environment["TIDEGATE_ENDPOINT"] = up.address
        site.run(site.tidegate, "job", "list")

        with stopwatch(times["Submit"][size], micros_each):
            job = site.run(site.tidegate, "run", "--detach", "--each", "list", "--", "sha256sum").stdout.strip()
        with stopwatch(times["List"][size], micros_each):
            if (listed := count_lines(site, "job", "tasks", job, "--json")) != count:
                raise RuntimeError(f"{listed} of {count} tasks were listed")
        memory["Memory of `tidegate up`, queued"][size].append(memory_mib(up.process.pid))
        peak = memory_mib(up.process.pid, "VmHWM")

        up.kill()
        with stopwatch(times["Restart"][size], micros_each):
            up = site.up("--no-commands")
            site.environment["TIDEGATE_ENDPOINT"] = up.address
            site.run(site.tidegate, "job", "status", job, "--json")
        with stopwatch(times["Cancel"][size], micros_each):
            site.run(site.tidegate, "job", "cancel", job)
        if f'"cancelled":{count}' not in site.run(site.tidegate, "job", "status", job, "--json").stdout:
            raise RuntimeError("some tasks were not cancelled")
        memory["Memory of `tidegate up`, at its peak"][size].append(max(peak, memory_mib(up.process.pid, "VmHWM")))


def take_over(samples: list[float]) -> None:
    """Times a task that is submitted just as the active manager is killed."""
    with benchmark_site() as site:
        journal = site.serve("journal", "--data-dir", "journal").address
        active = site.serve("resource-manager", "--journal", journal)
        eventually("an active manager", lambda: "now the active manager" in active.log.read_text())
        standby = site.serve("resource-manager", "--journal", journal)
        managers = site.environment["TIDEGATE_ENDPOINT"] = f"{active.address},{standby.address}"
        site.serve("task-executor", "--data-dir", "executor", "--resource-manager", managers)
        site.run(site.tidegate, "run", "--", "true")
        active.kill()
        with stopwatch(samples, 1):
            site.run(site.tidegate, "run", "--", "true")


def main(options: Options) -> None:
    times: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    memory: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    takeovers: list[float] = []
    for _ in range(options.rounds):
        for size in SIZES:
            queue_tasks(options.scaled(size), times, memory)
        take_over(takeovers)
    for step, samples in times.items():
        report(step, "µs per task", samples)
    for title, samples in memory.items():
        report(title, "MiB", samples)
    report("From kill -9 of the active manager to the result of a new task", "s", {"tidegate": takeovers})


if __name__ == "__main__":
    main(parse_options(__doc__))
