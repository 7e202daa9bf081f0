"""A journal node that holds 10 GiB: its memory, its restart, a new node's catch-up, and its disk after a purge."""

import os
import random
import subprocess
import time
from pathlib import Path

from logs import Tidegate
from measure import benchmark_site, memory_mib, parse_options, report
from processes import Server, eventually

MIB = 1 << 20
RECORD_BYTES = 4096


def disk_mib(directory: Path) -> float:
    total = 0
    for file in directory.rglob("*"):
        try:
            total += file.stat().st_blocks * 512
        except FileNotFoundError:
            continue
    return total / MIB


def restart_milliseconds(journal: Tidegate, directory: Path) -> float:
    """From the start of the program, with its files out of the page cache, to an acknowledged append."""
    journal.nodes[0].kill()
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    journal.restart(journal.nodes[0])
    journal.command("append", "j", "after a restart")
    return (time.perf_counter() - began) * 1000


def peak_mib(node: Server) -> list[float]:
    return [memory_mib(node.process.pid, "VmHWM")]


def main() -> None:
    options = parse_options(__doc__)
    mebibytes = options.scaled(10 << 10)
    with benchmark_site() as site:
        journal = Tidegate(site, 1)
        directory = site.directory / journal.nodes[0].address
        journal.command("append", "idle", "--create", "written once")
        records = MIB // RECORD_BYTES
        append = journal.write(random.randbytes(RECORD_BYTES), records)
        filling = journal.load(append, mebibytes, in_flight=8, writes=records)
        report(f"Appending {mebibytes} MiB to one node", "MiB/s", {"Tidegate": [mebibytes / filling.seconds]})
        report("Its peak memory meanwhile", "MiB", {"Tidegate": peak_mib(journal.nodes[0])})

        restarts = [restart_milliseconds(journal, directory) for _ in range(options.rounds)]
        report("From its start after kill -9 to the next write", "ms", {"Tidegate": restarts})

        new = site.serve("journal", "--data-dir", "new", "--peers", journal.nodes[0].address)
        began = time.perf_counter()
        # It may take longer than the patience of `site.run`.
        add = [str(site.tidegate), "--endpoint", journal.nodes[0].address, "journal", "add-node", new.address]
        subprocess.run(add, env=site.environment, stdout=subprocess.DEVNULL, check=True)
        report("A new node's catch-up", "MiB/s", {"Tidegate": [mebibytes / (time.perf_counter() - began)]})
        report("Peak memory meanwhile", "MiB", {"new node": peak_mib(new), "leader": peak_mib(journal.nodes[0])})

        before = disk_mib(directory)
        journal.command("finalize", "j")
        journal.command("purge", "j", "--before", str(journal.written() + 1))
        began = time.perf_counter()
        eventually("the space to be given back", lambda: disk_mib(directory) < 1)
        title = f"Disk use {time.perf_counter() - began:.1f} s after a purge, beside an idle journal"
        report(title, "MiB", {"after": [disk_mib(directory)], "before": [before]})


if __name__ == "__main__":
    main()
