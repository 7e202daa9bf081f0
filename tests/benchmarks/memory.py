"""The gateway's memory: idle and with idle connections, beside other proxies; then alone over a 10-minute soak."""

import resource
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import proxies
from frames import Connection, message
from measure import Options, benchmark_site, interleave, memory_mib, parse_options, report
from processes import Server, Site

SMALL = message(64)
PEERS: dict[str, Callable[[Site, str], Server]] = {
    "Tidegate": proxies.tidegate,
    "HAProxy": proxies.haproxy,
    "Envoy": proxies.envoy,
    "Bare h2": proxies.bare_relay,
}


def kib_per_connection(site: Site, backend: str, peer: str, count: int, idle_mib: list[float]) -> float:
    """Starts the proxy afresh, and adds its size after one call to `idle_mib`. Each connection makes one call."""
    proxy = PEERS[peer](site, backend)
    with ExitStack() as stack:
        stack.callback(proxy.kill)
        for number in range(count + 1):
            connection = stack.enter_context(closing(Connection(proxy.address)))
            connection.call(SMALL)
            if number == 0:
                idle_mib.append(memory_mib(proxy.process.pid))
        return (memory_mib(proxy.process.pid) - idle_mib[-1]) * 1024 / count


def soak(options: Options, gateway: Server) -> None:
    """Connections come and go, each with calls that finish and streams that are abandoned."""
    sizes, calls = [], 0
    for _ in range(10):
        until = time.monotonic() + options.scaled(6000) / 100
        while time.monotonic() < until:
            with closing(Connection(gateway.address)) as connection:
                for number in range(50):
                    connection.write(connection.open(), SMALL, last=number >= 5)
                connection.expect(50 * len(SMALL), endings=45)
            calls += 50
            time.sleep(0.02)
        sizes.append(memory_mib(gateway.process.pid))
    print(f"\nTidegate after each tenth of a soak of {calls} calls (MiB)\n ", *(f"{size:.1f}" for size in sizes))


def main() -> None:
    options = parse_options(__doc__)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # HAProxy sets two files aside for each connection.
    counts = {
        peer: options.scaled(min(10_000, most_files // 2 - 100) if peer == "HAProxy" else 10_000) for peer in PEERS
    }
    with benchmark_site() as site:
        backend = site.backend("--no-record").address
        idle: dict[str, list[float]] = {peer: [] for peer in PEERS}
        runs = {peer: partial(kib_per_connection, site, backend, peer, counts[peer], idle[peer]) for peer in PEERS}
        connected = interleave(options, runs)
        report("Idle", "MiB", idle)
        report(f"Each of {counts['Tidegate']} idle connections", "KiB", connected)
        soak(options, proxies.tidegate(site, backend))


if __name__ == "__main__":
    main()
