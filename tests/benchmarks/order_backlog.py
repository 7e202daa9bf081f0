"""What a backlog over a million order keys costs `tidegate up`, beside the same backlog over ten thousand.

TIDEGATE_ORDER_KEYS gives other numbers of keys, the largest first, such as 200000,10000.
"""

import time
from functools import partial

from keyed_calls import Up, await_answer, calls_per_second, sizes
from measure import Samples, benchmark_site, cpu_seconds, interleave, memory_mib, parse_options, report

KEYS = sizes("TIDEGATE_ORDER_KEYS", [1_000_000, 10_000])
# A round delivers one call for so many of the keys.
KEYS_PER_DELIVERY = 20


def accept(up: Up, calls: int, keys: int) -> float:
    """Builds the backlog under a pause, and returns the CPU time for each call, in microseconds."""
    await_answer(up.site, up.server, first=calls)
    up.pause()
    before = cpu_seconds(up.server.process.pid)
    calls_per_second(up.site, up.server, calls, mode="async", order_keys=keys)
    return 1e6 * (cpu_seconds(up.server.process.pid) - before) / calls


def deliver(up: Up, calls: int, backlog: int, rates: list[float]) -> float:
    """Lifts the pause for about so many calls, notes their rate, and returns the CPU time for each, in microseconds."""
    earlier, before, began = up.deliveries(), cpu_seconds(up.server.process.pid), time.perf_counter()
    if earlier + calls > backlog:
        raise RuntimeError("the backlog ran out before the last round; give more keys")
    up.resume_for(calls)
    up.pause()
    delivered = up.deliveries() - earlier
    rates.append(delivered / (time.perf_counter() - began))
    return 1e6 * (cpu_seconds(up.server.process.pid) - before) / delivered


def main() -> None:
    options = parse_options(__doc__)
    keys = {f"{count:,} keys": count for count in ([200, 10] if options.quick else KEYS)}
    in_a_round = max(keys.values()) // KEYS_PER_DELIVERY
    # So each call that is delivered has another behind it, and every key keeps a backlog to the end.
    calls = max(keys.values()) + options.rounds * in_a_round
    with benchmark_site() as site:
        backend = site.backend("--no-record").address
        ups = {name: Up(site, "--backend", backend) for name in keys}

        def memory(field: str) -> Samples:
            return {name: [memory_mib(up.server.process.pid, field)] for name, up in ups.items()}

        accepting = {name: [accept(up, calls, keys[name])] for name, up in ups.items()}
        report(f"CPU to accept each of {calls:,} calls", "µs", accepting)
        report("Resident with that backlog", "MiB", memory("VmRSS"))
        rates: Samples = {name: [] for name in ups}
        contenders = {name: partial(deliver, up, in_a_round, calls, rates[name]) for name, up in ups.items()}
        report("CPU to deliver each call", "µs", interleave(options, contenders))
        report("Draining", "calls/s", rates)
        report("Resident at the peak", "MiB", memory("VmHWM"))


if __name__ == "__main__":
    main()
