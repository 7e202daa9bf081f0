"""What every benchmark shares: its options, CPU clocks, interleaved rounds and the report."""

import argparse
import ctypes
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from processes import ROOT, Site

Samples = dict[str, list[float]]


@dataclass(frozen=True)
class Options:
    rounds: int
    quick: bool

    def scaled(self, count: int) -> int:
        """The size of a workload, which a quick run cuts to a hundredth."""
        return max(count // 100, 1) if self.quick else count


def parse_options(description: str | None) -> Options:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean nothing")
    arguments = parser.parse_args()
    return Options(rounds=1 if arguments.quick else arguments.rounds, quick=arguments.quick)


@contextmanager
def benchmark_site() -> Iterator[Site]:
    """A site that runs the optimised programs, with its files on a real disk."""
    binaries = Path(os.environ.get("TIDEGATE_BINARIES", ROOT / "target/release"))
    with tempfile.TemporaryDirectory(dir=binaries) as directory, Site(Path(directory), binaries) as site:
        yield site


def cpu_seconds(*pids: int) -> float:
    """The CPU time of some processes, including that of threads that have ended."""
    total = 0.0
    for pid in pids:
        clock = ctypes.c_int()
        if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        total += time.clock_gettime(clock.value)
    return total


def memory_mib(pid: int, field: str = "VmRSS") -> float:
    """Resident memory now, or at its peak with `VmHWM`."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def interleave(options: Options, contenders: Mapping[str, Callable[[], float]]) -> Samples:
    """Runs each contender once per round, starting with a different one each time."""
    names = list(contenders)
    samples: Samples = {name: [] for name in names}
    for number in range(options.rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(contenders[name]())
    return samples


def report(title: str, unit: str, samples: Samples) -> None:
    """Prints medians and spread, and the first contender's ratio to each other one.

    That is the median of the rounds' own ratios, which a host that changes its speed between rounds does not skew.
    """
    ours, *_ = samples
    print(f"\n{title} ({unit})")
    for name, values in samples.items():
        median = statistics.median(values)
        ratios = [first / other for first, other in zip(samples[ours], values, strict=True) if other]
        ratio = f"  {ours} / {name} = {statistics.median(ratios):.2f}" if ratios and name != ours else ""
        print(f"  {name:<16}{median:>10.1f}  [{min(values):.1f} to {max(values):.1f}]{ratio}")
    sys.stdout.flush()
