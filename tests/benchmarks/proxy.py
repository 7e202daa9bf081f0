"""CPU per proxied call and added latency, beside HAProxy, nginx and Envoy."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import h2load
import proxies
from frames import Connection, message
from measure import Options, Samples, benchmark_site, cpu_seconds, interleave, parse_options, report
from processes import Server, Site

SERVICE = "test.mirror.v1.MirrorService"
CONNECTIONS = 16
STREAMS = 16
SMALL = message(64)
TOKEN = "Bearer " + "t" * 500

# Makes about so many calls through a proxy, and returns how many it made.
Work = Callable[[Server, int], int]


@dataclass(frozen=True)
class Unary:
    site: Site
    message_bytes: int
    connections: int = CONNECTIONS
    streams: int = STREAMS
    scheme: str = "http"

    def __call__(self, server: Server, calls: int) -> int:
        calls = max(calls, self.connections)
        h2load.mirror(self.site, server, self.message_bytes, calls, self.connections, self.streams, scheme=self.scheme)
        return calls


def in_waves(server: Server, count: int, send: Callable[[Connection, int, int], None], ends_calls: bool) -> int:
    """Lets `send` queue a small message for each connection, wave and lane, and waits for a wave to come back."""
    waves = max(count // (CONNECTIONS * STREAMS), 1)
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(Connection(server.address))) for _ in range(CONNECTIONS)]
        for wave in range(waves):
            for connection in connections:
                for lane in range(STREAMS):
                    send(connection, wave, lane)
                connection.flush()
            for connection in connections:
                connection.expect(STREAMS * len(SMALL), endings=STREAMS if ends_calls else 0)
    return waves * CONNECTIONS * STREAMS


def call_with_changing_headers(connection: Connection, wave: int, lane: int) -> None:
    unique = f"{id(connection):016x}{wave:012x}{lane:04x}"
    metadata = {
        "authorization": TOKEN,
        "grpc-timeout": f"{60_000 + wave * STREAMS + lane}m",
        "traceparent": f"00-{unique}-{unique[16:-1]}1-00",
        "x-request-id": unique,
    }
    connection.write(connection.open(metadata.items()), SMALL, last=True)


def streamed_message(connection: Connection, wave: int, lane: int) -> None:
    connection.write(connection.open() if wave == 0 else 2 * lane + 1, SMALL)


def compare_cpu(options: Options, title: str, servers: Mapping[str, Server], work: Work, count: int) -> Samples:
    def microseconds_each(server: Server) -> float:
        before = cpu_seconds(server.process.pid)
        made = work(server, options.scaled(count))
        return (cpu_seconds(server.process.pid) - before) / made * 1e6

    for server in servers.values():
        work(server, options.scaled(count) // 20)
    samples = interleave(options, {name: partial(microseconds_each, server) for name, server in servers.items()})
    report(title, "CPU µs each", samples)
    return samples


def compare_sizes(options: Options, site: Site, servers: Mapping[str, Server], tuned: Server, bare: Server) -> None:
    """`tuned` is HAProxy with large buffers. It loses parts of replies at 1 MiB, so it is left out there."""
    more = {**servers, "HAProxy, 128 KiB": tuned}
    sizes = [
        compare_cpu(options, "Unary calls of 64 B", more | {"Bare h2": bare}, Unary(site, 64), 12_000),
        compare_cpu(options, "Unary calls of 4 KiB", more, Unary(site, 4 << 10), 8_000),
        compare_cpu(options, "Unary calls of 1 MiB", servers, Unary(site, 1 << 20, connections=4, streams=4), 160),
    ]
    # No one peer is the cheapest at every size, so a mean against any one of them would flatter.
    rivals = [[size[name] for name in size if name.startswith(("HAProxy", "Envoy"))] for size in sizes]
    cheapest = [min(of_one_size, key=statistics.median) for of_one_size in rivals]
    means = {
        name: [statistics.geometric_mean(one_round) for one_round in zip(*rounds, strict=True)]
        for name, rounds in {"Tidegate": [size["Tidegate"] for size in sizes], "Cheapest": cheapest}.items()
    }
    report("The geometric mean, beside the cheapest of HAProxy and Envoy at each size", "CPU µs each", means)


def compare_latency(options: Options, backend: str, servers: Mapping[str, Server]) -> None:
    def added_microseconds(server: Server) -> float:
        times: list[list[float]] = [[], []]
        with closing(Connection(server.address)) as proxied, closing(Connection(backend)) as direct:
            for _ in range(options.scaled(1000)):
                for connection, taken in zip([proxied, direct], times, strict=True):
                    started = time.perf_counter()
                    connection.call(SMALL)
                    taken.append(time.perf_counter() - started)
        return (statistics.median(times[0]) - statistics.median(times[1])) * 1e6

    runs = {name: partial(added_microseconds, server) for name, server in servers.items()}
    report("One call at a time", "µs added to the median", interleave(options, runs))


def compare_tables(options: Options, site: Site, backend: str) -> None:
    def route(service: str) -> str:
        return f"[[routes]]\nservice = '{service}'\nbackend = 'backend-1'\n"

    others = [f"other.v1.Service{number}" for number in range(9_999)]
    configs = {
        "10,000 routes": "".join(map(route, [*others, SERVICE])),
        "1,000 services": f"[backends.wide]\naddresses = ['{backend}']\nservices = {[*others[:999], SERVICE]}",
    }
    plain = proxies.tidegate(site, backend, config=route(SERVICE))
    for name, config in configs.items():
        servers = {name: proxies.tidegate(site, backend, config=config), "one route": plain}
        compare_cpu(options, f"Tidegate with {name}, 64 B", servers, Unary(site, 64), 40_000)


def main() -> None:
    options = parse_options(__doc__)
    with benchmark_site() as site:
        backend = site.backend("--no-record").address
        plain = {
            "Tidegate": proxies.tidegate(site, backend),
            "HAProxy": proxies.haproxy(site, backend),
            "Envoy": proxies.envoy(site, backend),
        }
        every = plain | {"nginx": proxies.nginx(site, backend)}
        tuned = proxies.haproxy(site, backend, buffer=128 << 10)
        compare_sizes(options, site, every, tuned, proxies.bare_relay(site, backend))
        compare_latency(options, backend, every)

        changing = partial(in_waves, send=call_with_changing_headers, ends_calls=True)
        compare_cpu(options, "Calls of 64 B with a long token and changing headers", plain, changing, 8_000)
        streamed = partial(in_waves, send=streamed_message, ends_calls=False)
        compare_cpu(options, "Streamed messages of 64 B, there and back", plain, streamed, 40_000)
        compare_tables(options, site, backend)

        tls = proxies.certificate(site)
        secure = {
            "Tidegate": proxies.tidegate(site, backend, tls=tls),
            "HAProxy": proxies.haproxy(site, backend, tls=tls),
            "Envoy": proxies.envoy(site, backend, tls=tls),
        }
        compare_cpu(options, "Unary calls of 64 B over TLS", secure, Unary(site, 64, scheme="https"), 12_000)


if __name__ == "__main__":
    main()
