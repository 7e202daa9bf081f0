"""What a tap costs a proxied call: with none open, with one whose reader has stalled, and with one that is read.

TIDEGATE_BASELINE names the `tidegate` of another release, to measure that too.
"""

import os
import socket
import subprocess
import time
from contextlib import ExitStack
from functools import partial

import proxies
from measure import benchmark_site, interleave, parse_options, report
from processes import TOKEN, Server
from proxy import Unary, compare_cpu, compare_latency

# Many short rounds show a small difference better than a few long ones.
CALLS = 8_000


def stalled_tap(server: Server) -> socket.socket:
    host, port = server.address.split(":")
    reader = socket.create_connection((host, int(port)))
    reader.sendall(
        f"GET /tidegate/v1/gateway/tap HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {TOKEN}\r\n\r\n".encode()
    )
    if not reader.recv(1024).startswith(b"HTTP/1.1 200"):
        raise RuntimeError("the tap was refused")
    return reader


def main() -> None:
    options = parse_options(__doc__)
    with benchmark_site() as site, ExitStack() as stack:
        backend = site.backend("--no-record").address
        servers = {name: proxies.tidegate(site, backend) for name in ["No tap", "Stalled", "Read"]}
        if baseline := os.environ.get("TIDEGATE_BASELINE"):
            address = site.address()
            flags = ["--threads", "1", "--listen", address, "--backend", backend]
            servers["Baseline"] = site.start(address, baseline, "serve", "gateway", *flags)
        stack.enter_context(stalled_tap(servers["Stalled"]))
        tap = [str(site.tidegate), "tap", "--endpoint", servers["Read"].address]
        quiet = subprocess.DEVNULL
        stack.callback(
            stack.enter_context(subprocess.Popen(tap, env=site.environment, stdout=quiet, stderr=quiet)).kill
        )
        work, calls = Unary(site, 64), options.scaled(CALLS)
        # Enough to fill the stalled one's buffers.
        work(servers["Stalled"], 10 * calls)

        def rate(server: Server) -> float:
            began = time.perf_counter()
            return work(server, calls) / (time.perf_counter() - began)

        compare_cpu(options, "Unary calls of 64 B", servers, work, CALLS)
        rates = {name: partial(rate, server) for name, server in servers.items()}
        report("The same, 256 in flight", "calls a second", interleave(options, rates))
        compare_latency(options, backend, servers)


if __name__ == "__main__":
    main()
