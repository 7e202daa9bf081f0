"""The rate of ordered calls over 10,000 keys on `tidegate up`, beside that of calls with no order."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count

from keyed_calls import Up, await_answer, calls_per_second
from measure import benchmark_site, interleave, parse_options, report

KEYS = 10_000
CALLS_IN_A_ROUND = 50_000


def main() -> None:
    options = parse_options(__doc__)
    keys, calls = (20, 100) if options.quick else (KEYS, CALLS_IN_A_ROUND)
    firsts = count(1, calls)
    with benchmark_site() as site:
        up = Up(site, "--backend", site.backend("--no-record").address)
        await_answer(site, up.server)

        def as_they_come(**order: int) -> float:
            return calls_per_second(site, up.server, calls, first=next(firsts), **order)

        # Calls that are answered as they come seldom meet another of their key. Here most wait behind one.
        def from_a_backlog(**order: int) -> float:
            up.pause()
            calls_per_second(site, up.server, calls, first=next(firsts), mode="async", **order)
            began = time.perf_counter()
            up.resume_for(calls)
            return calls / (time.perf_counter() - began)

        rates: dict[str, Callable[..., float]] = {
            f"New calls over {keys:,} keys, 256 in flight": as_they_come,
            f"Draining {calls:,} calls over {keys:,} keys": from_a_backlog,
        }
        for title, rate in rates.items():
            contenders = {"Ordered": partial(rate, order_keys=keys), "Unordered": partial(rate)}
            report(title, "calls/s", interleave(options, contenders))


if __name__ == "__main__":
    main()
