"""The last release's clusters, data directories and backups, taken over by this one.

TIDEGATE_OLD_BINARIES names a directory with that release's `tidegate`. Otherwise it is built from git's history.
"""

import os
import random
import shutil
import subprocess
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from callers import Caller, each, ready, stop, swept_site
from containers import run
from processes import ROOT, eventually

pytestmark = pytest.mark.timeout(3600)

LAST_RELEASE = "e74fe1a"
# The reply then names its delivery, so that a second run cannot pass for the first.
TELLING = {"echo_metadata": True}
FAILING = {"code": grpc.StatusCode.NOT_FOUND.value[0], "message": "no such order"}


@pytest.fixture(scope="session")
def old():
    """The last release's program."""
    if directory := os.environ.get("TIDEGATE_OLD_BINARIES"):
        return Path(directory).resolve() / "tidegate"
    cache = ROOT / "target/releases" / LAST_RELEASE
    if not (cache / "tidegate").exists():
        source, target = cache / "source", ROOT / "target/install"
        shutil.rmtree(source, ignore_errors=True)
        source.mkdir(parents=True)
        run("git", "archive", "--output", cache / "source.tar", LAST_RELEASE, cwd=ROOT)
        run("tar", "--extract", "--file", cache / "source.tar", cwd=source)
        # Other people's crates are shared with the tests of installing. Cargo could take ours as fresh.
        for fingerprint in target.glob("debug/.fingerprint/tidegate-*"):
            shutil.rmtree(fingerprint)
        run("cargo", "build", "--locked", "--bins", "--package", "tidegate", "--target-dir", target, cwd=source)
        shutil.copy(target / "debug/tidegate", cache / "partial").replace(cache / "tidegate")
    return cache / "tidegate"


@pytest.fixture
def caller(tmp_path):
    with swept_site(tmp_path) as site, Caller(site, ["echo", "away"]) as caller:
        caller.start_backend()
        yield caller


class Ledger:
    """Does work, and remembers what was acknowledged."""

    def __init__(self, caller, payload_bytes=100):
        self.caller, self.payload_bytes = caller, payload_bytes
        self.answered, self.accepted, self.failed, self.jobs = {}, {}, {}, {}

    def _call(self, key, mode="wait", to=None):
        payload = random.Random(key).randbytes(self.payload_bytes)
        answer = self.caller.call(key, mode, to, payload=payload, script=TELLING)
        assert mode == "async" or (answer.reply.text, answer.reply.payload) == (key, payload)
        return answer

    def wait(self, key):
        self.answered[key] = self._call(key)

    def submit(self, key, to="echo"):
        self.accepted[key] = (self._call(key, "async", to).job, to)

    def fail(self, key):
        self.failed[key] = self.caller.call(key, "async", script=FAILING).job
        assert self.caller.ending(self.failed[key]) == "FAILED"

    def job(self, name):
        self.jobs[name] = self.caller.run_job(name)

    def make_history(self, name, ended, pending):
        each(self.wait, [f"{name}-ended-{number}" for number in range(ended)], 32)
        each(lambda number: self.submit(f"{name}-pending-{number}", "away"), range(pending), 32)
        for number in range(5):
            self.fail(f"{name}-failed-{number}")
            self.job(f"{name}-job-{number}")

    def check_all_are_listed(self):
        caller = self.caller
        ids = [*(it.job for it in self.answered.values()), *(job for job, _ in self.accepted.values())]
        ids += [*self.failed.values(), *self.jobs.values()]
        assert sorted(caller.command("job", "list", "--ids").stdout.split()) == sorted(ids)
        failed = caller.command("job", "list", "--state", "failed", "--ids").stdout.split()
        assert sorted(failed) == sorted(self.failed.values())
        assert caller.api("cluster")["jobs"] == len(ids)

    def check_answers_are_replayed(self):
        def check(key):
            assert self._call(key) == self.answered[key]._replace(replayed=True)

        each(check, self.answered, 32)

    def check_each_has_one_result(self):
        caller = self.caller
        self.check_all_are_listed()
        self.check_answers_are_replayed()

        def join(key):
            job, to = self.accepted[key]
            answer = self._call(key, to=to)
            assert (answer.job, answer.replayed) == (job, True), key
            return key, answer

        answers = self.answered | dict(each(join, self.accepted, 32))
        for key in self.failed:
            with pytest.raises(grpc.RpcError, match=FAILING["message"]):
                caller.call(key, script=FAILING)
        for name, job in self.jobs.items():
            assert caller.run_job(name) == job
        assert sorted(caller.runs()) == sorted(self.jobs)

        deliveries = defaultdict(list)
        for call in (call for backend in caller.backends for call in caller.deliveries(backend) if call.texts):
            deliveries[call.texts[0]].append((call.metadata["tidegate-job"], call.metadata["tidegate-attempt"]))
        # Delivery is at least once, but none may follow the one whose reply is the result.
        for key, (job, reply, _) in answers.items():
            answered = (job, reply.metadata["tidegate-attempt"])
            assert deliveries[key].index(answered) == len(deliveries[key]) - 1, (key, deliveries[key])
            assert {seen for seen, _ in deliveries[key]} == {job}, (key, deliveries[key])


class Flow:
    """Keeps work of each kind going."""

    def __init__(self, ledger):
        self._kinds = [ledger.wait, ledger.wait, ledger.submit, ledger.submit, ledger.fail, ledger.job]
        self._done = [0] * len(self._kinds)
        self._stop = threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(len(self._kinds))
        self._writers = [self._pool.submit(self._repeat, writer) for writer in range(len(self._kinds))]
        return self

    def __exit__(self, *_):
        self._stop.set()
        for writer in self._writers:
            writer.result()

    def _repeat(self, writer):
        while not self._stop.wait(0.01):
            self._kinds[writer](f"flow-{writer}-{self._done[writer]}")
            self._done[writer] += 1

    def goes_on(self):
        marks = [done + 5 for done in self._done]

        def advanced():
            for writer in self._writers:
                assert not writer.done(), writer.result()
            return all(done >= mark for done, mark in zip(self._done, marks, strict=True))

        eventually("more work of each kind", advanced)


def test_a_cluster_is_upgraded_under_load_in_the_documented_order(caller, old):
    site = caller.site
    journals, managers = [site.address() for _ in range(3)], [site.address() for _ in range(2)]
    executor, gateway = site.address(), caller.address
    to_journal, to_manager = ["--journal", ",".join(journals)], ["--resource-manager", ",".join(managers)]
    # In the order of the upgrade.
    roles = {
        **{it: ["journal", "--data-dir", f"journal-{it}", "--peers", ",".join(journals)] for it in journals},
        **{it: ["resource-manager", *to_journal] for it in managers},
        executor: ["task-executor", "--data-dir", "executor", *to_manager, "--gateway", gateway],
        gateway: ["gateway", "--config", caller.config, *to_journal, *to_manager],
    }

    def start(program, address):
        return site.start(address, program, "serve", *roles[address], "--listen", address)

    servers = {address: start(old, address) for address in roles}
    each(ready, servers.values())
    ledger = Ledger(caller)
    ledger.make_history("before", ended=500, pending=500)
    with Flow(ledger) as flow:
        flow.goes_on()
        for address in roles:
            if address == executor:
                [executor_id] = [it["info"]["executorId"] for it in caller.api("executors")["executors"]]
                caller.command("executor", "drain", executor_id, "--wait")
            stop(servers[address])
            servers[address] = ready(start(site.tidegate, address))
            if address == executor:
                caller.command("executor", "resume", executor_id)
            flow.goes_on()
        caller.start_backend("away")
        flow.goes_on()
    ledger.check_each_has_one_result()

    # What was migrated must be on disk too.
    for server in servers.values():
        server.kill()
    each(ready, [start(site.tidegate, address) for address in roles])
    ledger.check_each_has_one_result()


@pytest.mark.parametrize("makers", [["old"], ["new"], ["old", "new"]], ids="-then-".join)
def test_a_restored_backup_keeps_history_and_keys(caller, old, makers):
    site, ledger = caller.site, Ledger(caller)
    for maker in makers:
        program = old if maker == "old" else site.tidegate
        up = ready(caller.start_up(program=program))
        ledger.make_history(maker, ended=300, pending=300)
        site.run(program, "--endpoint", caller.address, "journal", "backup", f"{maker}.backup")
        up.kill()
        shutil.rmtree(site.directory / "up")
        site.run(site.tidegate, "journal", "verify", f"{maker}.backup")
        print(site.run(site.tidegate, "journal", "restore", f"{maker}.backup", "--data-dir", "up").stdout)

    ready(caller.start_up())
    caller.start_backend("away")
    ledger.make_history("after", ended=10, pending=10)
    ledger.check_each_has_one_result()


def bytes_written(process):
    """By all of its threads, to files and sockets."""
    counts = dict(line.split(": ") for line in Path(f"/proc/{process.pid}/io").read_text().splitlines())
    return int(counts["wchar"])


def test_kills_during_the_first_start_on_an_old_directory_lose_nothing(caller, old):
    # Enough for the move to disk to take several rounds.
    ended, payload_bytes = 3000, 4000
    site, ledger = caller.site, Ledger(caller, payload_bytes)
    up = ready(caller.start_up(program=old, data="old"))
    ledger.make_history("before", ended, pending=2000)
    stop(up)

    def fresh_copy():
        shutil.rmtree(site.directory / "up", ignore_errors=True)
        shutil.copytree(site.directory / "old", site.directory / "up")

    def history_has_moved():
        quotas = caller.api("cluster").get("quotas", [])
        return any(it["name"] == "disk" and int(it.get("used", 0)) >= ended * payload_bytes for it in quotas)

    def start_and_kill(after_bytes):
        argv = [site.tidegate, "up", "--listen", caller.address, "--data-dir", "up", "--config", caller.config]
        with subprocess.Popen(argv, cwd=site.directory, env=site.environment) as process:
            try:
                # Without a pause, since a step may take less than a millisecond.
                while bytes_written(process) < after_bytes:
                    assert process.poll() is None
            finally:
                process.kill()

    def start_and_check():
        up = ready(caller.start_up())
        eventually("the history to move", history_has_moved)
        ledger.check_all_are_listed()
        return up

    # What a whole migration writes places the kills within it, however fast the machine is.
    fresh_copy()
    up = ready(caller.start_up())
    eventually("the history to move", history_has_moved)
    whole = bytes_written(up.process)
    up.kill()
    start_and_check().kill()

    for kills in [[0.001], [0.1], [0.3], [0.5], [0.7], [0.001, 0.05, 0.1, 0.1, 0.1]]:
        fresh_copy()
        for part in kills:
            start_and_kill(part * whole)
        up = start_and_check()
        ledger.check_answers_are_replayed()
        up.kill()

    ready(caller.start_up())
    caller.start_backend("away")
    ledger.check_each_has_one_result()
