"""Clusters of journal nodes and of etcd, behind the one interface that the journal's benchmarks need."""

import json
import re
import subprocess
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

from measure import cpu_seconds
from processes import TOKEN, Server, Site, eventually

RECORD = b"r" * 256


def field(number: int, value: bytes) -> bytes:
    """A protobuf field of bytes, text or a message."""
    length, prefix = len(value), bytearray([number << 3 | 2])
    while length > 127:
        prefix.append(length & 127 | 128)
        length >>= 7
    return bytes(prefix) + bytes([length]) + value


@dataclass(frozen=True)
class Call:
    method: str
    messages: list[bytes]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    received_bytes: int


class Log(ABC):
    """A started cluster."""

    metadata: tuple[tuple[str, str], ...] = ()

    def __init__(self, site: Site, nodes: list[Server]) -> None:
        self.site = site
        self.nodes = nodes

    @abstractmethod
    def find_leader(self) -> str | None:
        """Its address, if every node is up and has one."""

    @abstractmethod
    def written(self) -> int:
        """A count that rises by one with each record."""

    @abstractmethod
    def write(self) -> Call:
        """Adds one record."""

    @abstractmethod
    def read(self) -> Call:
        """Reads one record, linearizably."""

    def leader(self) -> Server:
        address = eventually("a leader", self.find_leader)
        return next(node for node in self.nodes if node.address == address)

    def restart(self, node: Server) -> Server:
        assert isinstance(node.process.args, tuple)
        node.kill()
        self.nodes[self.nodes.index(node)] = restarted = self.site.start(node.address, *node.process.args)
        return restarted

    def load(self, call: Call, count: int, in_flight: int, writes: int = 0) -> Cost:
        """Makes a call so many times at the leader, and checks that each added `writes` records."""
        body = self.site.directory / "body"
        body.write_bytes(b"".join(b"\0" + len(message).to_bytes(4) + message for message in call.messages))
        clients, pids = min(in_flight, 4, count), [node.process.pid for node in self.nodes]
        argv = ["h2load", f"-n{count}", f"-c{clients}", f"-m{in_flight // clients}", f"--data={body}"]
        argv += [
            "-Hcontent-type: application/grpc",
            "-Hte: trailers",
            *(f"-H{name}: {value}" for name, value in self.metadata),
        ]
        argv += [f"http://{self.leader().address}/{call.method}"]
        before, cpu, began = self.written(), cpu_seconds(*pids), time.perf_counter()
        output = subprocess.run(argv, env=self.site.environment, capture_output=True, text=True, check=True).stdout
        seconds, cpu = time.perf_counter() - began, cpu_seconds(*pids) - cpu
        # h2load ignores grpc-status.
        received = re.search(r"\((\d+)\) data", output)
        if not received or self.written() - before != count * writes:
            raise RuntimeError(f"some calls of {call.method} failed:\n{output}")
        return Cost(seconds, cpu, int(received[1]))


class Tidegate(Log):
    SERVICE = "tidegate.journal.v1.JournalService"
    metadata = (("authorization", f"Bearer {TOKEN}"),)

    def __init__(self, site: Site, size: int) -> None:
        addresses = [site.address() for _ in range(size)]
        flags = ["--peers", ",".join(addresses)]
        super().__init__(site, [site.serve("journal", "--data-dir", at, *flags, address=at) for at in addresses])
        self.leader()
        self.command("create", "j")

    def command(self, *words: str) -> str:
        endpoints = ",".join(node.address for node in self.nodes)
        return self.site.run(self.site.tidegate, "--endpoint", endpoints, "journal", *words).stdout

    def find_leader(self) -> str | None:
        nodes = [json.loads(line) for line in self.command("nodes", "--json").splitlines()]
        leaders = [str(node["address"]) for node in nodes if node["role"] == "NODE_ROLE_LEADER"]
        return leaders[0] if leaders and all(node["reachable"] for node in nodes) else None

    def written(self) -> int:
        return int(json.loads(self.command("get", "j", "--json"))["lastSequence"])

    def write(self, record: bytes = RECORD, records: int = 1) -> Call:
        return Call(f"{self.SERVICE}/Append", [field(1, b"j") + field(3, record) * records])

    def stream(self, appends: int, records: int) -> Call:
        return Call(f"{self.SERVICE}/AppendStream", self.write(records=records).messages * appends)

    def read(self) -> Call:
        limit_of_one = bytes([4 << 3, 1])
        return Call(f"{self.SERVICE}/Read", [field(1, b"j") + limit_of_one])

    def read_all(self) -> Call:
        return Call(f"{self.SERVICE}/Read", [field(1, b"j")])


class Etcd(Log):
    def __init__(self, site: Site, size: int) -> None:
        peers = {f"etcd-{number}": f"http://{site.address()}" for number in range(size)}
        super().__init__(site, [site.etcd(name, peers) for name in peers])

    def statuses(self) -> list[tuple[str, int, bool]]:
        endpoints = ",".join(node.address for node in self.nodes)
        done = self.site.run("etcdctl", "--endpoints", endpoints, "endpoint", "status", "-w", "json", check=False)
        return [
            (node["Endpoint"], header["revision"], node["Status"].get("leader") == header["member_id"])
            for node in (json.loads(done.stdout) if done.returncode == 0 else [])
            for header in [node["Status"]["header"]]
        ]

    def find_leader(self) -> str | None:
        return next((address for address, _, leads in self.statuses() if leads), None)

    def written(self) -> int:
        return max(revision for _, revision, _ in self.statuses())

    def write(self) -> Call:
        return Call("etcdserverpb.KV/Put", [field(1, b"j") + field(2, RECORD)])

    def read(self) -> Call:
        return Call("etcdserverpb.KV/Range", [field(1, b"j")])
