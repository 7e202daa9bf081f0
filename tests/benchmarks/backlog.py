"""What two million calls of 1 KB cost `tidegate up` while their back end is away, and how fast they drain."""

import time

from keyed_calls import Up, await_answer, calls_per_second, load
from measure import benchmark_site, cpu_seconds, memory_mib, parse_options, report

CALLS = 2_000_000
MESSAGE_BYTES = 1000


def main() -> None:
    options = parse_options(__doc__)
    calls, sample = (2000, 500) if options.quick else (CALLS, 100_000)
    with benchmark_site() as site:
        backend = site.backend("--no-record")
        up = Up(site, "--backend", backend.address)
        await_answer(site, up.server, first=2 * CALLS)
        usual = calls_per_second(site, up.server, sample, first=CALLS, bytes=MESSAGE_BYTES)
        backend.kill()

        rate = calls_per_second(site, up.server, calls, bytes=MESSAGE_BYTES, mode="async")
        pid = up.server.process.pid
        print(f"\n{calls:,} calls, accepted at {rate:,.0f} a second: {up.disk_bytes() / calls:.0f} B of disk each,")
        print(f"{memory_mib(pid):.0f} MiB resident, {memory_mib(pid, 'VmHWM'):.0f} MiB at the peak")
        restarts = [1000 * up.restart_seconds(bytes=MESSAGE_BYTES, mode="async") for _ in range(options.rounds)]
        report("From kill -9 until the oldest key joins", "ms", {"Restart": restarts})

        pid, window = up.server.process.pid, 0.1 if options.quick else 10
        before = cpu_seconds(pid)
        time.sleep(window)
        print(f"\nWhile they wait: {(cpu_seconds(pid) - before) / window:.1%} of a core")

        site.backend("--no-record", address=backend.address)
        began = time.perf_counter()
        while up.pending_calls():
            time.sleep(0.2)
        drain = calls / (time.perf_counter() - began)
        report("Calls of 1 KB", "calls/s", {"Draining": [drain], "With no backlog": [usual]})
        print(f"{memory_mib(pid, 'VmHWM'):.0f} MiB resident at the peak since the restart")
        if load(site, up.server, calls=sample, bytes=MESSAGE_BYTES) != sample:
            raise RuntimeError("a call of the backlog was forgotten")


if __name__ == "__main__":
    main()
