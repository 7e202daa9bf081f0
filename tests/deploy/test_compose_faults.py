"""deploy/compose.yaml loses nothing that it acknowledged, whatever happens to its containers."""

import pytest

from containers import host_of
from load import Load
from pages import blocks
from processes import eventually


def journal_leader(project):
    nodes = project.api("journal-nodes")["nodes"]
    return next((host_of(node["address"]) for node in nodes if node["role"] == "NODE_ROLE_LEADER"), None)


def active_manager(project):
    return host_of(project.api("cluster")["activeManager"])


def is_healthy(container):
    return container["State"]["Health"]["Status"] == "healthy"


def kill_the_leader(project, load, leader):
    killed = eventually("a leader", lambda: leader(project))
    project.compose("kill", killed)
    load.goes_on()
    assert eventually("a new leader", lambda: leader(project)) != killed
    project.up()


def cut_off_an_executor(project, load):
    executor = project.containers("executor")[0]
    host, [network] = executor["Config"]["Hostname"], executor["NetworkSettings"]["Networks"]
    # Long tasks for every slot, so that this executor surely holds some.
    task = {"command": {"argv": ["sh", "-c", "sleep 3", "{}"]}, "array": {"count": project.api("cluster")["slots"]}}
    job = project.api("jobs", {"requestId": "long", "tasks": [task], "priority": 1})["jobId"]
    identity = project.active_executors()[host]

    def attempts():
        return [attempt for task in project.api(f"jobs/{job}/tasks")["tasks"] for attempt in task.get("attempts", [])]

    eventually("a task to start there", lambda: any(attempt["executorId"] == identity for attempt in attempts()))
    project.docker("network", "disconnect", network, executor["Id"])
    assert project.api(f"jobs/{job}/wait")["job"]["state"] == "JOB_STATE_SUCCEEDED"
    lost = [attempt for attempt in attempts() if attempt["outcome"].get("interruption") == "INTERRUPTION_LOST"]
    assert {attempt["executorId"] for attempt in lost} == {identity}
    load.goes_on()
    project.docker("network", "connect", network, executor["Id"])
    eventually("the executor to return", lambda: project.active_executors().get(host) == identity)
    # Docker learns of that only at its next check, and until then `up --wait` would fail.
    eventually("Docker to find it healthy", lambda: all(map(is_healthy, project.containers("executor"))))


def upgrade(project, load):
    project.variables["TIDEGATE_IMAGE"] = image = project.docker.name("next")
    [(commands, _)] = blocks("docs/upgrades.md")
    project.run_commands(commands)
    assert [container["Config"]["Image"] for container in project.containers()].count(image) == 8
    load.goes_on()


@pytest.mark.timeout(1200)
def test_nothing_acknowledged_is_lost(project):
    project.up()
    token, executors = project.token, set(project.active_executors().values())
    assert len(executors) == 2

    with Load(project) as load:
        load.goes_on()
        kill_the_leader(project, load, journal_leader)
        kill_the_leader(project, load, active_manager)
        cut_off_an_executor(project, load)

        for container in project.containers():
            project.docker("restart", container["Id"])
            project.up()
            load.goes_on()

        upgrade(project, load)
        project.compose("down")
        project.up()
        load.goes_on()

    assert (project.token, set(project.active_executors().values())) == (token, executors)
    load.check_nothing_is_lost(other_jobs=1)
    print(f"kept {len(load.records)} records, {len(load.jobs)} jobs and {len(load.calls)} durable calls")


@pytest.mark.timeout(600)
def test_a_backup_brings_back_what_it_held(project):
    (back_up, _), (restore, _) = blocks("docs/backup.md")
    project.up()
    with Load(project) as load:
        load.goes_on()
    project.run_commands(back_up)

    # The executors meet a later epoch than the backup has, and a job that it does not have.
    for _ in range(2):
        project.compose("restart", active_manager(project))
        project.up()
    project.compose("exec", "gateway", "tidegate", "run", "--", "true")
    project.api("journals/load/records", {"requestId": "later", "records": ["bGF0ZXI="]})

    project.run_commands(restore)
    roles = sorted(node["role"] for node in project.api("journal-nodes")["nodes"])
    assert roles == ["NODE_ROLE_FOLLOWER", "NODE_ROLE_FOLLOWER", "NODE_ROLE_LEADER"]
    project.compose("kill", "journal-1")
    assert project.compose("exec", "gateway", "tidegate", "run", "--", "echo", "hello") == "hello\n"
    load.check_nothing_is_lost(other_jobs=1)
