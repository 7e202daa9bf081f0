"""Traces the system calls of journal nodes: files and directories are synced before an acknowledgement."""

import re
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import grpc
import pytest

from processes import PATIENCE, TOKEN, eventually

# Every sync is held back, so an answer that did not wait for it would arrive first.
STRACE = ["strace", "-D", "-ff", "--seccomp-bpf", "-yTttt", "-s2000", "--inject=fsync,fdatasync:delay_enter=30ms"]
TRACED = "trace=openat,pwrite64,fsync,fdatasync,/^rename,/^unlink"
CALL = re.compile(r"([\d.]+) (\w+)\((.*)\) = \d.* <([\d.]+)>")


@dataclass
class Call:
    name: str
    arguments: str
    began: float
    ended: float

    @property
    def path(self):
        """The file of its descriptor, or else the first that it names."""
        return Path(re.search(r'^\d+<(.*?)>|"(.*?)"', self.arguments).expand(r"\1\2"))


class Trace:
    def __init__(self, directory, address):
        lines = (line for file in directory.glob(f"trace-{address}.*") for line in file.read_text().splitlines())
        found = filter(None, map(CALL.fullmatch, lines))
        calls = (Call(call[2], call[3], float(call[1]), float(call[1]) + float(call[4])) for call in found)
        self.calls = sorted(calls, key=lambda call: call.began)

    def find(self, name, text):
        return [call for call in self.calls if call.name.startswith(name) and text in call.arguments]

    def synced(self, path, after, before):
        syncs = self.find("fsync", f"<{path}>") + self.find("fdatasync", f"<{path}>")
        return any(after.ended <= sync.began and sync.ended <= before for sync in syncs)

    def is_durable(self, write, by):
        created = next(call for call in self.find("openat", "O_CREAT") if call.path == write.path)
        return self.synced(write.path, write, by) and self.synced(write.path.parent, created, by)


def append(channel, record):
    """Appends to `j`, with the record as its own request id, and says when it was acknowledged."""
    field = bytes([len(record)]) + record.encode()
    try:
        call = channel.unary_unary("/tidegate.journal.v1.JournalService/Append")
        call(b"\x0a\x01j\x1a" + field + b"\x22" + field, PATIENCE, [("authorization", f"Bearer {TOKEN}")])
    except grpc.RpcError:
        return None
    return time.time()


@pytest.mark.parametrize("size", [1, 3])
def test_a_majority_syncs_each_record_first_and_the_log_outlasts_its_checkpoint(site, size):
    addresses = [site.address() for _ in range(size)]
    for address in addresses:
        flags = ["--listen", address, "--data-dir", address, "--peers", ",".join(addresses)]
        site.start(address, *STRACE, "-e", TRACED, "-o", f"trace-{address}", site.tidegate, "serve", "journal", *flags)

    def command(*words):
        argv = [site.tidegate, "--endpoint", addresses[0], "journal", *words]
        eventually(f"{words}", lambda: site.run(*argv, check=False).returncode == 0)

    acknowledged, numbers = {}, count()

    def write(channel):
        record = f"record-{next(numbers)}-end"
        acknowledged[record] = eventually("an append", lambda: append(channel, record))

    def logs_have_rolled():
        # A deletion brings on a checkpoint. A file outlives one if it has a later entry.
        command("append", "brief", "--create", "x")
        command("delete", "brief")
        return not any(site.directory.glob("*/journal/log/*0001.log"))

    with grpc.insecure_channel(addresses[0]) as channel:
        command("append", "j", "--create", "first")
        for step in (["finalize", "j"], ["purge", "j", "--before", "3"]):
            write(channel)
            command(*step)
        eventually("new log files", lambda: write(channel) or logs_have_rolled())
        write(channel)

    traces = [Trace(site.directory, address) for address in addresses]
    for record, answered in acknowledged.items():
        logged = [(trace, call) for trace in traces for call in trace.find("pwrite64", record)]
        durable = {
            id(trace) for trace, call in logged if call.path.suffix == ".log" and trace.is_durable(call, answered)
        }
        assert 2 * len(durable) > size, record

    for trace in traces:
        saved, dropped = trace.find("rename", "checkpoint.new")[0], trace.find("unlink", ".log")[0]
        earlier = [call for call in trace.find("pwrite64", ".seg>") if call.ended < saved.began]
        assert earlier and all(trace.is_durable(call, saved.began) for call in earlier)
        assert trace.synced(saved.path, trace.find("pwrite64", "checkpoint.new")[0], saved.began)
        assert trace.synced(saved.path.parent, saved, dropped.began)
