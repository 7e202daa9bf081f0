"""What the storage benchmarks share: a load of keyed calls, and an `up` that can be restarted and measured."""

import os
import subprocess
import time
from pathlib import Path
from urllib.request import urlopen

from processes import Server, Site, eventually


def sizes(variable: str, default: list[int]) -> list[int]:
    """The numbers in an environment variable, which has commas between them."""
    return [int(size) for size in os.environ[variable].split(",")] if variable in os.environ else default


def load_command(site: Site, gateway: Server, **options: float | str) -> list[str | Path]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return [site.binaries / "tidegate-test-load", gateway.address, *flags]


def load(site: Site, gateway: Server, **options: float | str) -> int:
    """Makes calls, each of which must be answered rightly, and returns how many of the answers were stored ones."""
    done = subprocess.run(load_command(site, gateway, **options), stdout=subprocess.PIPE, text=True, check=True)
    return int(done.stdout.split()[1])


def calls_per_second(site: Site, gateway: Server, calls: int, **options: float | str) -> float:
    """The rate of calls that are all new."""
    began = time.perf_counter()
    if replayed := load(site, gateway, calls=calls, **options):
        raise RuntimeError(f"{replayed} new keys were taken for known ones")
    return calls / (time.perf_counter() - began)


def await_answer(site: Site, gateway: Server, **options: float | str) -> bool:
    """Repeats one call until it is answered, and says whether that answer was a stored one."""
    command = load_command(site, gateway, calls=1, **options)
    answer = eventually("a call to be answered", lambda: site.run(*command, check=False).stdout)
    return answer.split()[1] == "1"


class Up:
    """`tidegate up`, with a data directory of its own."""

    def __init__(self, site: Site, *flags: str | Path, program: Path | None = None) -> None:
        self.site = site
        self.address = site.address()
        self.directory = site.directory / f"up-{self.address}"
        self.argv = [program or site.tidegate, "up", "--listen", self.address, "--data-dir", self.directory, *flags]
        self.start()

    def start(self) -> None:
        self.server = self.site.start(self.address, *self.argv)

    def restart_seconds(self, **options: float | str) -> float:
        """From `kill -9` until a known key is answered as known."""
        began = time.perf_counter()
        self.server.kill()
        self.start()
        if not await_answer(self.site, self.server, **options):
            raise RuntimeError("a key was forgotten")
        return time.perf_counter() - began

    def command(self, *arguments: str) -> list[str | Path]:
        return [self.site.tidegate, *arguments, "--endpoint", self.address]

    def pause(self) -> None:
        self.site.run(*self.command("call", "pause", "--method", "Plain"))

    def resume_for(self, calls: int) -> None:
        """Ends the pause, and returns once so many more calls have been delivered."""
        goal = self.deliveries() + calls
        self.site.run(*self.command("call", "resume", "--method", "Plain"))
        while self.deliveries() < goal:
            time.sleep(0.05)

    def disk_bytes(self) -> int:
        return self.site.disk_bytes(self.directory)

    def pending_calls(self) -> int:
        return self._metric("tidegate_manager_pending_calls")

    def kept_calls(self) -> int:
        return self._metric("tidegate_manager_jobs")

    def succeeded_tasks(self) -> int:
        return self._metric('tidegate_manager_tasks{state="succeeded"}')

    def deliveries(self) -> int:
        """Since the last start. Unlike the manager's figures, this does not lag."""
        return self._metric("tidegate_gateway_deliveries_total")

    def _metric(self, name: str) -> int:
        with urlopen(f"http://{self.address}/_tidegate/metrics") as response:
            lines = response.read().decode().splitlines()
        return sum(int(line.split()[-1]) for line in lines if line.startswith((name + "{", name + " ")))
