"""The real grpcurl, with no proto files, through the gateway's one port."""

import base64
import json

import pytest

from processes import TOKEN, eventually

JOURNAL = "tidegate.journal.v1.JournalService"
TASKS = "tidegate.tasks.v1.TaskService"
MANAGER = "tidegate.resource_manager.v1.ResourceManagerService"
EXECUTOR = "tidegate.task_executor.v1.TaskExecutorService"
HANDSHAKE = "tidegate.handshake.v1.HandshakeService"
HEALTH = "grpc.health.v1.Health"
ECHO = "test.echo.v1.EchoService"


@pytest.mark.parametrize("layout", ["up", "separate_roles"])
def test_every_service_is_listed_and_called(site, layout):
    gateway = getattr(site, layout)("--backend", site.etcd().address, "--backend", site.backend().address)

    def grpcurl(*arguments, flags=()):
        return site.run("grpcurl", "-plaintext", *flags, gateway.address, *arguments).stdout

    def call(method, headers=(f"authorization: Bearer {TOKEN}",), **request):
        return json.loads(grpcurl(method, flags=["-d", json.dumps(request), *(f"-H={line}" for line in headers)]))

    listed = eventually("the back end", lambda: ECHO in (names := grpcurl("list").split()) and names)
    assert {JOURNAL, TASKS, MANAGER, EXECUTOR, HANDSHAKE, HEALTH} <= set(listed)
    assert not [name for name in listed if name.startswith("tidegate.internal")]
    for service in listed:
        assert "rpc " in grpcurl("describe", service)

    assert call(f"{ECHO}/Echo", headers=(), text="hi")["text"] == "hi"
    assert call(f"{HANDSHAKE}/Handshake", headers=(), service=JOURNAL, min_version=1, max_version=3)["version"] == 1

    record = base64.b64encode(b"first").decode()
    call(f"{JOURNAL}/CreateJournal", journal="orders")
    assert call(f"{JOURNAL}/Append", journal="orders", records=[record])["lastSequence"] == "1"
    [read] = call(f"{JOURNAL}/Read", journal="orders")["records"]
    assert (read["sequence"], read["data"]) == ("1", record)

    job = call(f"{TASKS}/SubmitJob", tasks=[{"command": {"argv": ["true"]}}])["jobId"]
    assert call(f"{TASKS}/WaitJob", job_id=job)["job"]["state"] == "JOB_STATE_SUCCEEDED"

    [executor] = call(f"{MANAGER}/ListExecutors")["executors"]
    headers = (f"authorization: Bearer {TOKEN}", f"tidegate-executor: {executor['info']['executorId']}")
    assert call(f"{EXECUTOR}/GetInfo", headers=headers)["info"]["executorId"] == executor["info"]["executorId"]

    for service in ["", ECHO, JOURNAL, TASKS]:
        assert call(f"{HEALTH}/Check", headers=(), service=service) == {"status": "SERVING"}

    refused = site.run("grpcurl", "-plaintext", gateway.address, f"{TASKS}/ListJobs", check=False)
    assert "Unauthenticated" in refused.stderr


def test_the_lines_that_up_prints_work_when_pasted(site):
    del site.environment["TIDEGATE_TOKEN"]
    address = site.address()
    up = site.start(address, site.tidegate, "up", "--listen", address, "--data-dir", "it's my data")
    eventually("the lines", lambda: "grpcurl" in up.log.read_text())
    lines = [line.strip() for line in up.log.read_text().splitlines() if line.startswith("  ")]
    run, status, curl, grpcurl = (site.run("sh", "-c", f"cd / && {line}").stdout for line in lines)
    assert run == "hello\n"
    assert "executor" in status.lower()
    assert json.loads(curl)["jobs"][0]["state"] == "JOB_STATE_SUCCEEDED"
    assert JOURNAL in grpcurl
