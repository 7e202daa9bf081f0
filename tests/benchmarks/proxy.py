"""CPU per proxied unary call, beside HAProxy and Envoy."""

import re
from dataclasses import dataclass
from functools import partial

import proxies
from measure import benchmark_site, cpu_seconds, interleave, parse_options, report
from processes import Server, Site

METHOD = "test.mirror.v1.MirrorService/Plain"


@dataclass(frozen=True)
class Load:
    name: str
    message_bytes: int
    calls: int
    connections: int
    streams: int


LOADS = [
    Load("64 B", 64, calls=30_000, connections=16, streams=16),
    Load("4 KiB", 4 << 10, calls=15_000, connections=16, streams=16),
    Load("1 MiB", 1 << 20, calls=400, connections=4, streams=4),
]


def microseconds_per_call(site: Site, proxy: Server, load: Load, calls: int) -> float:
    message = site.directory / "message"
    size = message.write_bytes(b"\0" + load.message_bytes.to_bytes(4) + bytes(load.message_bytes))
    before = cpu_seconds(proxy.process.pid)
    output = site.run(
        "h2load",
        f"--requests={calls}",
        f"--clients={load.connections}",
        f"--max-concurrent-streams={load.streams}",
        f"--data={message}",
        "--header=content-type: application/grpc",
        "--header=te: trailers",
        f"http://{proxy.address}/{METHOD}",
    ).stdout
    spent = cpu_seconds(proxy.process.pid) - before
    # h2load ignores grpc-status, but a call that failed does not bring its message back.
    received = re.search(r"\((\d+)\) data", output)
    if f" {calls} succeeded" not in output or not received or int(received[1]) != calls * size:
        raise RuntimeError(f"some calls through {proxy.process.args!r} failed:\n{output}")
    return spent / calls * 1e6


def main() -> None:
    options = parse_options(__doc__)
    with benchmark_site() as site:
        backend = site.backend("--no-record").address
        peers = {"Tidegate": proxies.tidegate, "HAProxy": proxies.haproxy, "Envoy": proxies.envoy}
        servers = {name: start(site, backend) for name, start in peers.items()}
        for load in LOADS:
            for server in servers.values():
                microseconds_per_call(site, server, load, load.connections * load.streams)
            calls = max(options.scaled(load.calls), load.connections)
            runs = {name: partial(microseconds_per_call, site, server, load, calls) for name, server in servers.items()}
            report(f"Proxied unary calls of {load.name}", "CPU µs per call", interleave(options, runs))


if __name__ == "__main__":
    main()
