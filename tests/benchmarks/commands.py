"""Short commands through `tidegate run`, beside xargs and a bare spawn."""

import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from measure import Options, benchmark_site, interleave, parse_options, report
from processes import Server, Site

SLOTS = "2"


def timed(site: Site, expected: int, *argv: str | Path) -> float:
    """The seconds that a program takes, which must succeed and print so many lines."""
    began = time.perf_counter()
    done = subprocess.run(argv, cwd=site.directory, env=site.environment, stdout=subprocess.PIPE, check=True)
    took = time.perf_counter() - began
    if (lines := done.stdout.count(b"\n")) != expected:
        raise RuntimeError(f"{argv} printed {lines} lines, not {expected}")
    return took


def many(options: Options, site: Site, program: str, prints: bool) -> None:
    count = options.scaled(2000)
    (site.directory / "list").write_text("input\n" * count)

    def rate(*argv: str | Path) -> Callable[[], float]:
        return lambda: count / timed(site, count if prints else 0, *argv, program)

    contenders = {
        "tidegate": rate(site.tidegate, "run", "--each", "list", "--"),
        "xargs": rate("xargs", "-a", "list", "-P", SLOTS, "-n1"),
    }
    if shutil.which("parallel"):
        contenders["parallel"] = rate("parallel", "--will-cite", "-a", "list", "-j", SLOTS)
    else:
        print("GNU parallel is not installed, so it is left out")
    report(f"{count} runs of `{program}` on {SLOTS} slots", "commands/s", interleave(options, contenders))


def one(options: Options, site: Site) -> None:
    def latency(*argv: str | Path) -> Callable[[], float]:
        return lambda: 1000 * median(timed(site, 0, *argv) for _ in range(options.scaled(100)))

    contenders = {"tidegate": latency(site.tidegate, "run", "--", "true"), "bare spawn": latency("true")}
    report("One run of `true`, with the start of the `tidegate` command", "ms", interleave(options, contenders))


def warm_up(site: Site, up: Server) -> None:
    site.environment["TIDEGATE_ENDPOINT"] = up.address
    site.run(site.tidegate, "run", "--each", "-", "--", "true", stdin="x\n" * 20)


def main() -> None:
    options = parse_options(__doc__)
    with benchmark_site() as site:
        warm_up(site, site.up("--slots", SLOTS))
        (site.directory / "input").write_text("some text\n")
        many(options, site, "true", prints=False)
        many(options, site, "sha256sum", prints=True)
        one(options, site)


if __name__ == "__main__":
    main()
