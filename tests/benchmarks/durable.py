"""Keyed durable calls to a back end that does nothing: CPU beside Envoy's plain calls, rate beside DBOS and Celery."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import celery_peer
import dbos_peer
import proxies
from keyed_calls import await_answer, calls_per_second, load
from measure import benchmark_site, cpu_seconds, interleave, parse_options, report
from processes import Server, Site
from proxy import Unary

MESSAGE_BYTES = 64
TEXT = "x" * MESSAGE_BYTES
# Calls in flight, and how many Tidegate and a peer each get in a round.
LOADS = [(256, 20_000, 1000), (1, 1000, 200)]
FIRST_NUMBERS = itertools.count(1, 1_000_000)


def rate(site: Site, gateway: Server, calls: int, in_flight: int) -> float:
    return calls_per_second(site, gateway, calls, first=next(FIRST_NUMBERS), in_flight=in_flight)


def microseconds_each(servers: Sequence[Server], calls: int, make: Callable[[int], object]) -> float:
    pids = [server.process.pid for server in servers]
    before = cpu_seconds(*pids)
    make(calls)
    return (cpu_seconds(*pids) - before) / calls * 1e6


def main() -> None:
    options = parse_options(__doc__)
    with benchmark_site() as site, dbos_peer.start(site) as workers:
        backend = site.backend("--no-record").address
        up, started = site.up("--backend", backend), len(site.servers)
        gateway = site.separate_roles("--backend", backend)
        roles, envoy = site.servers[started:], proxies.envoy(site, backend)
        for server in [up, gateway]:
            await_answer(site, server)

        def keyed(server: Server, calls: int) -> None:
            load(site, server, calls=calls, first=next(FIRST_NUMBERS))

        cost = partial(microseconds_each, calls=options.scaled(20_000))
        costs: dict[str, Callable[[], float]] = {
            "Tidegate": partial(cost, [up], make=partial(keyed, up)),
            "Four processes": partial(cost, roles, make=partial(keyed, gateway)),
            "Envoy, plain": partial(cost, [envoy], make=partial(Unary(site, MESSAGE_BYTES), envoy)),
        }
        report("Calls with their results, 256 in flight", "CPU µs each", interleave(options, costs))

        celery_peer.start(site)
        celery_peer.calls_per_second(TEXT, 20, 4)
        dbos = partial(dbos_peer.workflows_per_second, workers, TEXT, steps=1)
        dbos(options.scaled(200))
        for in_flight, ours, theirs in LOADS:
            rates: dict[str, Callable[[], float]] = {
                "Tidegate": partial(rate, site, up, options.scaled(ours), in_flight),
                "Four processes": partial(rate, site, gateway, options.scaled(ours), in_flight),
                "Celery": partial(celery_peer.calls_per_second, TEXT, options.scaled(theirs), in_flight),
            }
            if in_flight > 1:
                rates["DBOS"] = partial(dbos, options.scaled(theirs))
            report(f"Calls with their results, {in_flight} in flight", "calls/s", interleave(options, rates))


if __name__ == "__main__":
    main()
