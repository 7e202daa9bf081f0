"""Durable calls to a back end that does nothing, through `tidegate up`, beside Celery with Redis."""

import time
from functools import partial

import celery_peer
import h2load
from measure import benchmark_site, interleave, parse_options, report
from processes import Server, Site

MESSAGE_BYTES = 64
# Calls in flight, and how many Tidegate and Celery each get in a round.
LOADS = [(256, 20_000, 1000), (1, 1000, 200)]


def calls_per_second(site: Site, up: Server, calls: int, at_once: int) -> float:
    connections = min(at_once, 4)
    began = time.perf_counter()
    h2load.mirror(site, up, MESSAGE_BYTES, calls, connections, at_once // connections, "tidegate-durable: wait")
    return calls / (time.perf_counter() - began)


def main() -> None:
    options = parse_options(__doc__)
    with benchmark_site() as site:
        up = site.up("--backend", site.backend("--no-record").address)
        celery_peer.start(site)
        tidegate = partial(calls_per_second, site, up)
        celery = partial(celery_peer.calls_per_second, "x" * MESSAGE_BYTES)
        tidegate(20, 4)
        celery(20, 4)
        for at_once, ours, theirs in LOADS:
            contenders = {
                "Tidegate": partial(tidegate, options.scaled(ours), at_once),
                "Celery": partial(celery, options.scaled(theirs), at_once),
            }
            report(f"Calls with their results, {at_once} in flight", "calls/s", interleave(options, contenders))


if __name__ == "__main__":
    main()
