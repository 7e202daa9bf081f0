"""Three journal nodes beside three of etcd: CPU per write and read, and the pause at the leader's death."""

import time
from collections.abc import Callable, Mapping
from functools import partial

import grpc

from logs import RECORD, Etcd, Log, Tidegate
from measure import Options, benchmark_site, interleave, parse_options, report
from processes import eventually

ATTEMPT_SECONDS = 0.1


def compare(options: Options, logs: Mapping[str, Log], title: str, cost: Callable[[Log], tuple[float, float]]) -> None:
    """Reports the CPU per operation and the rate that `cost` gives."""
    rates: dict[str, list[float]] = {name: [] for name in logs}

    def run(name: str) -> float:
        cpu, rate = cost(logs[name])
        rates[name].append(rate)
        return cpu * 1e6

    report(title, "CPU µs each, over all nodes", interleave(options, {name: partial(run, name) for name in logs}))
    report(title, "per second", rates)


def writes(count: int, in_flight: int, log: Log) -> tuple[float, float]:
    cost = log.load(log.write(), count, in_flight, writes=1)
    return cost.cpu_seconds / count, count / cost.seconds


def reads(count: int, log: Log) -> tuple[float, float]:
    cost = log.load(log.read(), count, in_flight=64)
    if cost.received_bytes < count * len(RECORD):
        raise RuntimeError("some reads failed")
    return cost.cpu_seconds / count, count / cost.seconds


def streamed(journal: Tidegate, appends: int, _: Log) -> tuple[float, float]:
    count = appends * 100
    cost = journal.load(journal.stream(appends, records=100), count=1, in_flight=1, writes=count)
    return cost.cpu_seconds / count, count / cost.seconds


def scanned(journal: Tidegate, _: Log) -> tuple[float, float]:
    count, cost = journal.written(), journal.load(journal.read_all(), count=1, in_flight=1)
    if cost.received_bytes < count * len(RECORD):
        raise RuntimeError("the read ended early")
    return cost.cpu_seconds / count, count / cost.seconds


def failover_milliseconds(log: Log) -> float:
    leader, write = log.leader(), log.write()
    survivor = next(node for node in log.nodes if node is not leader)
    with grpc.insecure_channel(survivor.address) as channel:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{write.method}")

        def wrote() -> bool:
            try:
                call(write.messages[0], ATTEMPT_SECONDS, log.metadata)
            except grpc.RpcError:
                return False
            return True

        eventually("a write", wrote)
        began = time.perf_counter()
        leader.kill()
        eventually("writes to resume", wrote)
        took = time.perf_counter() - began
    log.restart(leader)
    log.leader()
    return took * 1000


def main() -> None:
    options = parse_options(__doc__)
    with benchmark_site() as site:
        journal = Tidegate(site, 3)
        logs: dict[str, Log] = {"Tidegate": journal, "etcd": Etcd(site, 3)}
        ours = {"Tidegate": journal}
        compare(options, logs, "Writes of 256 B, 64 in flight", partial(writes, options.scaled(20_000), 64))
        compare(options, logs, "Writes of 256 B, one in flight", partial(writes, options.scaled(500), 1))
        compare(options, logs, "Linearizable reads of one record, 64 in flight", partial(reads, options.scaled(10_000)))
        compare(
            options, ours, "Records in a stream of batches of 100", partial(streamed, journal, options.scaled(2000))
        )
        compare(options, ours, "Records in one read of the whole journal", partial(scanned, journal))
        pauses = {name: partial(failover_milliseconds, log) for name, log in logs.items()}
        report("From kill -9 of the leader to the next write", "ms", interleave(options, pauses))


if __name__ == "__main__":
    main()
