"""Small disks that fill, and are freed by Tidegate's own commands. It needs root."""

import base64
import os
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import grpc
import pytest

from callers import Caller, each, ready, stop, swept_site
from mounts import private_mounts
from processes import eventually

MIB = 1 << 20
MEGABYTE = 1_000_000
DISK_BYTES = 256 * MIB


@pytest.fixture
def site(tmp_path):
    with swept_site(tmp_path) as site:
        yield site


@pytest.fixture
def caller(site):
    with Caller(site) as caller:
        yield caller


class Disk:
    """A tmpfs at `disk`, and the least free space that it was seen to have."""

    def __init__(self, mounts, size):
        mounts.shell(f"mkdir disk; mount -t tmpfs -o size={size} tmpfs disk")
        self.enter, self.path, self.size, self.least_free = mounts.enter, mounts.directory / "disk", size, size

    def free(self):
        usage = os.statvfs(self.path)
        return usage.f_bavail * usage.f_frsize

    def watch(self, done):
        while not done.wait(0.005):
            self.least_free = min(self.least_free, self.free())


@pytest.fixture
def mounts(site):
    with private_mounts(site) as mounts:
        yield mounts


@pytest.fixture
def disk(mounts):
    disk, done = Disk(mounts, DISK_BYTES), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(disk.watch, done)
        yield disk
        done.set()
        watcher.result()
    print(f"the least free space was {disk.least_free / MIB:.1f} MiB")
    assert disk.least_free > MIB


def start_up(caller, disk):
    return ready(caller.start_up(data="disk/up", inside=disk.enter))


def noise(seed):
    """It does not compress."""
    return random.Random(seed).randbytes(MEGABYTE)


def offer(caller, key, mode="wait"):
    """The answer to a large call, or its refusal."""
    try:
        return caller.call(key, mode, payload=noise(key))
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED, error
        return error


def fill(caller, mode):
    """Offers calls until they have half of the disk and are refused. Returns the accepted ones' job ids by key."""
    accepted, refusals, numbers = {}, set(), count()

    def is_full():
        keys = [f"call-{next(numbers)}" for _ in range(64)]
        answers = dict(zip(keys, each(lambda key: offer(caller, key, mode), keys), strict=True))
        refused = {answers.pop(key).details() for key in keys if isinstance(answers[key], grpc.RpcError)}
        accepted.update((key, answer.job) for key, answer in answers.items())
        refusals.update(refused)
        # The log holds copies for a moment, so the first refusals do not last. A reply is as large as its request.
        return refused and len(accepted) * MEGABYTE * (2 if mode == "wait" else 1) >= DISK_BYTES / 2

    try:
        eventually("calls to fill the disk", is_full)
    finally:
        print(f"{len(accepted)} calls were accepted", *refusals, sep="\n")
    assert all("`tidegate call delete" in refusal for refusal in refusals)
    return accepted


def have_their_results(caller, accepted):
    def check(key):
        answer = caller.call(key, payload=noise(key))
        assert (answer.job, answer.replayed, answer.reply.payload == noise(key)) == (accepted[key], True, True)

    each(check, accepted)


def gets_its_space_back(disk):
    eventually("the space to come back", lambda: disk.free() > disk.size * 0.8)


def takes_calls_again(caller):
    for number in range(20):
        key = f"again-{number}"
        eventually("room for a call", lambda key=key: not isinstance(offer(caller, key), grpc.RpcError))


def status(caller):
    return caller.command("status", check=False).stdout


def listed(caller, *flags):
    return set(caller.command("job", "list", "--ids", *flags).stdout.split())


def test_large_calls_are_refused_in_time_and_the_advice_makes_room(caller, disk):
    caller.start_backend()
    up = start_up(caller, disk)
    accepted = fill(caller, "wait")
    assert re.search("Problem: .*`tidegate call delete", status(caller))
    assert listed(caller) == set(accepted.values())

    up.kill()
    start_up(caller, disk)
    have_their_results(caller, accepted)
    assert listed(caller) == set(accepted.values())
    assert len(caller.deliveries()) == len(accepted)

    caller.command("call", "delete", "--backend", "echo")
    gets_its_space_back(disk)
    takes_calls_again(caller)


@pytest.mark.parametrize("mode", ["wait", "async"])
def test_jobs_run_while_calls_are_refused(caller, disk, mode):
    if mode == "wait":
        caller.start_backend()
    start_up(caller, disk)
    with ThreadPoolExecutor(1) as pool:
        filling, names = pool.submit(fill, caller, mode), map(str, count())
        while not filling.done():
            caller.run_job(next(names))
        filling.result()
    caller.run_job("last")


def test_a_backlog_whose_replies_do_not_fit_waits_and_goes_on_as_results_are_deleted(caller, disk):
    start_up(caller, disk)
    waiting = fill(caller, "async")
    calls = len(waiting)
    caller.start_backend()
    eventually("deliveries to be held", lambda: "Problem: deliveries wait for room" in status(caller))

    def collect():
        succeeded = listed(caller, "--state", "succeeded")
        done = {key: waiting.pop(key) for key in list(waiting) if waiting[key] in succeeded}
        have_their_results(caller, done)
        if done:
            caller.command("call", "delete", *done.values())
        return done

    while waiting:
        eventually(f"one of {len(waiting)} calls to be delivered", collect)
    assert len(caller.deliveries()) == calls
    gets_its_space_back(disk)


def test_a_backlog_that_fills_the_disk_can_be_cancelled_and_deleted(caller, disk):
    up = start_up(caller, disk)
    accepted = fill(caller, "async")
    stop(up)
    start_up(caller, disk)
    for verb in ("cancel", "delete"):
        assert caller.command("call", verb, "--backend", "echo").stdout.startswith(f"{len(accepted)} calls")
    gets_its_space_back(disk)
    caller.start_backend()
    takes_calls_again(caller)


def test_output_is_cut_before_it_stops_anything_else_and_leaves_with_its_job(caller, disk):
    caller.start_backend()
    up = start_up(caller, disk)
    argv = ["head", "-c", str(300 * MEGABYTE), "/dev/urandom"]
    job = caller.api("jobs", {"requestId": "loud", "tasks": [{"command": {"argv": argv}}]})["jobId"]
    assert caller.ending(job) == "SUCCEEDED"
    assert disk.free() < disk.size / 2
    logs = caller.site.run("sh", "-c", '"$@" >/dev/null', "sh", *caller.program, "job", "logs", job, check=False)
    assert re.search("its output was cut: .*`tidegate job delete`", logs.stderr)

    caller.run_job("before-the-restart")
    up.kill()
    start_up(caller, disk)
    caller.run_job("after-the-restart")
    assert caller.call("beside-the-output", payload=noise(0)).reply.payload == noise(0)

    caller.command("job", "delete", job)
    gets_its_space_back(disk)
    assert caller.command("run", "--", "echo", "heard").stdout == "heard\n"


def test_a_full_node_gets_its_space_back_when_the_large_journal_is_deleted(site, mounts):
    disk, addresses = Disk(mounts, 64 * MIB), [site.address() for _ in range(3)]

    def start(address, data):
        flags = ["--listen", address, "--data-dir", data, "--peers", ",".join(addresses)]
        return site.start(address, *disk.enter, site.tidegate, "serve", "journal", *flags)

    nodes = each(ready, list(map(start, addresses, ["a", "b", "disk/c"])))
    # Only a follower goes on into its reserve, and a leader that is stopped hands the lead over.
    stop(nodes[2])
    each(ready, nodes[:2])
    ready(start(addresses[2], "disk/c"))
    with Caller(site) as caller:
        ready(site.serve("gateway", "--journal", ",".join(addresses), address=caller.address))
        caller.command("journal", "append", "kept", "--create", "before")
        caller.api("journals", {"journal": "large", "requestId": "create"})
        for number in range(130):
            body = {"records": [base64.b64encode(noise(number)).decode()], "requestId": str(number)}
            caller.api("journals/large/records", body)
        # It stops at the first batch that does not fit, and half of the journal cannot.
        eventually("the small disk to fill", lambda: disk.free() < disk.size / 3)

        caller.command("journal", "delete", "large")
        caller.command("journal", "append", "kept", "after")
        for data in "ab":
            eventually(f"the space of {data}", lambda data=data: site.disk_bytes(data) < 32 * MIB)
        eventually("the small disk's space", lambda: disk.free() > disk.size / 2)
        read = [site.tidegate, "--endpoint", addresses[2], "journal", "read", "kept", "--allow-stale"]
        eventually("the node to catch up", lambda: site.run(*read, check=False).stdout == "before\nafter\n")

        # From now on no write succeeds without it.
        nodes[0].kill()
        caller.api("journals/kept/records", {"records": [base64.b64encode(b"last").decode()], "requestId": "last"})
        assert caller.command("journal", "read", "kept").stdout.split() == ["before", "after", "last"]
