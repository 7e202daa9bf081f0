"""What ten million ended keyed calls cost `tidegate up`, beside an empty directory, and how fast they are searched.

TIDEGATE_HISTORY gives other numbers of calls to measure at, such as 100000,3000000.
TIDEGATE_BASELINE names the `tidegate` of another release, to measure that on an empty directory too.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from keyed_calls import Up, await_answer, calls_per_second, sizes
from measure import Options, benchmark_site, interleave, memory_mib, parse_options, report
from processes import Site
from searches import History, report_look_ups, report_scans

SIZES = sizes("TIDEGATE_HISTORY", [1_000_000, 10_000_000])
CALLS_IN_A_ROUND = 50_000
# Numbers of calls that the fill does not reach.
NEW_CALLS = count(10**9, CALLS_IN_A_ROUND)


def rate_when_empty(site: Site, backend: str, program: Path, calls: int) -> float:
    up = Up(site, "--backend", backend, program=program)
    await_answer(site, up.server)
    rate = calls_per_second(site, up.server, calls, first=1)
    up.server.kill()
    return rate


def takeover_seconds(site: Site, backend: str, directory: Path, options: Options) -> list[float]:
    """From `kill -9` of the active manager until the standby has answered the oldest key and a new one."""
    started = len(site.servers)
    journal = site.serve("journal", "--data-dir", directory).address
    addresses, gateway_address = [site.address(), site.address()], site.address()
    manager = partial(site.serve, "resource-manager", "--journal", journal)
    active = manager(address=addresses[0])
    managers = ("--resource-manager", ",".join(addresses))
    site.serve("task-executor", "--data-dir", "executor", *managers, "--gateway", gateway_address)
    gateway = site.serve("gateway", "--journal", journal, *managers, "--backend", backend, address=gateway_address)
    await_answer(site, gateway, first=next(NEW_CALLS))
    samples = []
    for number in range(options.rounds):
        standby = manager(address=addresses[(number + 1) % 2])
        calls_per_second(site, gateway, options.scaled(5000), first=next(NEW_CALLS))
        began = time.perf_counter()
        active.kill()
        if not await_answer(site, gateway, first=0):
            raise RuntimeError("the oldest key was forgotten")
        await_answer(site, gateway, first=next(NEW_CALLS))
        samples.append(time.perf_counter() - began)
        active = standby
    for server in reversed(site.servers[started:]):
        server.kill()
    return samples


def main() -> None:
    options = parse_options(__doc__)
    with benchmark_site() as site:
        backend = site.backend("--no-record").address
        up, calls = Up(site, "--backend", backend), options.scaled(CALLS_IN_A_ROUND)
        history = History(up, options)

        def rate_with_history(calls: int, **load: int) -> float:
            return calls_per_second(site, up.server, calls, first=next(NEW_CALLS), **load)

        for size in [1000] if options.quick else SIZES:
            rate, pid = history.fill(size), up.server.process.pid
            print(f"\n{size:,} ended calls, made at {rate:,.0f} a second: {up.disk_bytes() / size:.0f} B of disk each,")
            print(f"{memory_mib(pid):.0f} MiB resident, {memory_mib(pid, 'VmHWM'):.0f} MiB at the peak")
            contenders: dict[str, Callable[[], float]] = {
                "With history": partial(rate_with_history, calls),
                "Empty": partial(rate_when_empty, site, backend, site.tidegate, calls),
            }
            if baseline := os.environ.get("TIDEGATE_BASELINE"):
                contenders["Baseline, empty"] = partial(rate_when_empty, site, backend, Path(baseline), calls)
            report("New keyed calls, 256 in flight", "calls/s", interleave(options, contenders))
            # The restarts empty the caches that finding these calls has filled.
            known = history.some_calls()
            restarts = [1000 * up.restart_seconds(first=0) for _ in range(options.rounds)]
            report("From kill -9 until the oldest key joins", "ms", {"Restart": restarts})
            report_look_ups(history, known)
            if options.quick or size == SIZES[-1]:
                report_scans(up, options, rate_with_history, calls)
            up.server.kill()
            takeovers = takeover_seconds(site, backend, up.directory, options)
            report("From kill -9 of the active manager", "ms", {"Takeover": [1000 * each for each in takeovers]})
            up.start()
            await_answer(site, up.server)


if __name__ == "__main__":
    main()
