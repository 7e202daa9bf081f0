"""Starts real processes on loopback, for the interop tests and the benchmarks."""

import os
import random
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import Self, TypeVar

ROOT = Path(__file__).resolve().parents[2]
BINARIES = Path(os.environ.get("TIDEGATE_BINARIES", ROOT / "target/debug"))
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
TOOLS = Path(os.environ.get("TIDEGATE_TOOLS", CACHE / "tidegate-tools"))
TOKEN = "test-token"
PATIENCE = 90
FIRST_PORT = 21000

T = TypeVar("T")


def eventually(what: str, check: Callable[[], T | None]) -> T:
    """Repeats `check` until it gives something true."""
    give_up = time.monotonic() + PATIENCE
    while not (value := check()):
        if time.monotonic() > give_up:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)
    return value


class Server:
    """A process that listens on `address`."""

    def __init__(self, process: subprocess.Popen[bytes], address: str, log: Path) -> None:
        self.process = process
        self.address = address
        self.log = log

    def is_listening(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.process.args!r} ended:\n{self.log.read_text(errors='replace')}")
        host, port = self.address.rsplit(":", 1)
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Site:
    """A loopback IP address and a directory of one test's own. Leaving it ends every process that it started."""

    def __init__(self, directory: Path, binaries: Path = BINARIES) -> None:
        self.directory = directory
        self.binaries = binaries
        self.tidegate = binaries / "tidegate"
        self.host = f"127.{random.randint(1, 254)}.{random.randint(0, 255)}.{random.randint(1, 254)}"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(directory), "TIDEGATE_TOKEN": TOKEN}
        self.servers: list[Server] = []
        self._ports = count(FIRST_PORT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for server in reversed(self.servers):
            server.kill()

    def address(self) -> str:
        return f"{self.host}:{next(self._ports)}"

    def start(self, address: str, *argv: str | Path, env: Mapping[str, str] | None = None) -> Server:
        """Starts any server, and waits until it listens on `address`."""
        log = self.directory / f"{address}.log"
        with log.open("ab") as file:
            process = subprocess.Popen(
                argv,
                cwd=self.directory,
                env={**self.environment, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        server = Server(process, address, log)
        self.servers.append(server)
        eventually(f"{argv[0]} to listen on {address}", server.is_listening)
        return server

    def run(self, *argv: str | Path, stdin: str = "", check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs a program to its end."""
        done = subprocess.run(
            argv,
            cwd=self.directory,
            env=self.environment,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        if check and done.returncode != 0:
            raise RuntimeError(f"{argv} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    def disk_bytes(self, directory: str | Path) -> int:
        # A file that goes meanwhile makes `du` fail, but it still gives the sum.
        return int(self.run("du", "--summarize", "--block-size=1", directory, check=False).stdout.split()[0])

    def serve(self, role: str, *flags: str | Path, address: str | None = None) -> Server:
        address = address or self.address()
        return self.start(address, self.tidegate, "serve", role, "--listen", address, *flags)

    def up(self, *flags: str | Path) -> Server:
        address = self.address()
        return self.start(address, self.tidegate, "up", "--listen", address, "--data-dir", "up", *flags)

    def separate_roles(self, *gateway_flags: str | Path) -> Server:
        """Starts one process of each role, and returns the gateway."""
        gateway = self.address()
        journal = self.serve("journal", "--data-dir", "journal").address
        manager = self.serve("resource-manager", "--journal", journal).address
        self.serve("task-executor", "--data-dir", "executor", "--resource-manager", manager, "--gateway", gateway)
        return self.serve(
            "gateway", "--journal", journal, "--resource-manager", manager, *gateway_flags, address=gateway
        )

    def backend(self, *flags: str, address: str | None = None) -> Server:
        """Starts the echo back end."""
        address = address or self.address()
        return self.start(address, self.binaries / "tidegate-test-backend", "--listen", address, *flags)

    def etcd(self, name: str = "default", peers: Mapping[str, str] | None = None) -> Server:
        """Starts a single etcd, or the one with `name` among the URLs of `peers`."""
        peers = peers or {name: f"http://{self.address()}"}
        address, peer = self.address(), peers[name]
        return self.start(
            address,
            "etcd",
            f"--data-dir=etcd-{address}",
            f"--listen-client-urls=http://{address}",
            f"--advertise-client-urls=http://{address}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--name={name}",
            "--initial-cluster=" + ",".join(f"{name}={url}" for name, url in peers.items()),
        )
