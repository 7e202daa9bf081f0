"""The memory and disk of `tidegate up`, minute by minute, under a steady load of calls that are kept for one minute."""

from keyed_calls import Up, await_answer, calls_per_second
from measure import benchmark_site, memory_mib, parse_options

RATE = 1000
MINUTES = 15


def main() -> None:
    options = parse_options(__doc__)
    with benchmark_site() as site:
        config = site.directory / "tidegate.toml"
        address = site.backend("--no-record").address
        config.write_text(f'[backends.mirror]\naddresses = ["{address}"]\ndurable = {{ retention = "1m" }}\n')
        up, calls = Up(site, "--config", config), options.scaled(60 * RATE)
        await_answer(site, up.server)
        print("\nMinute  Calls/s  Resident MiB  Disk MiB")
        for minute in range(1, 2 if options.quick else MINUTES + 1):
            rate = calls_per_second(site, up.server, calls, first=minute * calls, rate=RATE)
            memory, disk = memory_mib(up.server.process.pid), up.disk_bytes() / 2**20
            print(f"{minute:>6}{rate:>9.0f}{memory:>14.0f}{disk:>10.0f}", flush=True)


if __name__ == "__main__":
    main()
