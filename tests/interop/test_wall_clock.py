"""Leases, delays and time limits ignore the wall clock, which libfaketime steps for one process at a time."""

import json
from pathlib import Path

import pytest

from processes import eventually

ROLES = ["journal", "active", "standby", "executor"]


@pytest.mark.parametrize("stepped", ROLES)
def test_steps_of_one_wall_clock_change_nothing(site, stepped):
    offset = site.directory / "offset"
    faked = {
        "LD_PRELOAD": str(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))),
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }

    def step(to):
        offset.with_suffix(".new").write_text(to)
        offset.with_suffix(".new").replace(offset)

    def serve(name, role, *flags):
        address = site.address()
        env = faked if name == stepped else {}
        return site.start(address, site.tidegate, "serve", role, "--listen", address, *flags, env=env)

    def tidegate(*arguments):
        return site.run(site.tidegate, *arguments).stdout.strip()

    def task(job):
        return json.loads(tidegate("job", "tasks", job, "--json"))

    step("+0")
    journal = serve("journal", "journal", "--data-dir", "journal").address
    active = serve("active", "resource-manager", "--journal", journal)
    eventually("an active manager", lambda: "now the active manager" in active.log.read_text())
    standby = serve("standby", "resource-manager", "--journal", journal)
    managers = site.environment["TIDEGATE_ENDPOINT"] = f"{active.address},{standby.address}"
    serve("executor", "task-executor", "--data-dir", "executor", "--resource-manager", managers, "--slots", "2")

    ended = tidegate("run", "--detach", "--", "true")
    tidegate("job", "wait", ended)
    delayed = tidegate("run", "--detach", "--delay", "1h", "--", "true")
    running = tidegate("run", "--detach", "--timeout", "1h", "--", "sh", "-c", "until [ -e go ]; do sleep 0.1; done")
    eventually("the task to start", lambda: task(running)["state"] == "TASK_STATE_RUNNING")

    for to in ["-1h", "+2y"]:
        step(to)
        # A delay and a time limit that must both still come to an end, and take longer than the lease.
        limited = site.run(site.tidegate, "run", "--delay", "2s", "--timeout", "2s", "--", "sleep", "600", check=False)
        assert limited.returncode == 124, limited.stderr
    if stepped == "active":
        submitted = json.loads(tidegate("job", "list", "--json", "--limit", "1"))["submitTime"]
        assert int(submitted[:4]) > int(task(ended)["attempts"][0]["endTime"][:4]), "the clock was not stepped"
    assert "now the active manager" not in standby.log.read_text()

    active.kill()
    eventually("a takeover", lambda: "now the active manager" in standby.log.read_text())
    (site.directory / "go").touch()
    tidegate("job", "wait", running)
    assert len(task(running)["attempts"]) == 1
    assert (task(ended)["state"], task(delayed)["state"]) == ("TASK_STATE_SUCCEEDED", "TASK_STATE_WAITING")
