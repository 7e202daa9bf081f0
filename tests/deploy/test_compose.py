"""What the two Compose files promise."""

import json
import shutil
import urllib.error
from collections import Counter

import pytest

from containers import fetch, free_address, patiently
from processes import ROOT, eventually


def service_of(container):
    return container["Config"]["Labels"]["com.docker.compose.service"]


def task(project, script):
    return project.compose("exec", "gateway", "tidegate", "run", "--", "sh", "-c", script)


def test_the_cluster_is_confined_and_scales(project):
    project.up()
    containers = project.containers()
    single = ["backend", "gateway", "journal-1", "journal-2", "journal-3", "manager-1", "manager-2"]
    assert Counter(map(service_of, containers)) == Counter([*single, "executor", "executor"])
    for container in containers:
        service, host = service_of(container), container["HostConfig"]
        assert container["State"]["Health"]["Status"] == "healthy"
        assert container["Path"] == "tini"
        assert container["Config"]["User"] == ("root" if service == "executor" else "10001:10001")
        assert host["RestartPolicy"]["Name"] == "unless-stopped"
        assert bool(host["PortBindings"]) == (service == "gateway")
        assert project.token not in json.dumps(container)
    assert project.token not in project.compose("logs")

    assert task(project, "id -un; touch file; cat /run/tidegate/token || echo refused") == "tidegate-task\nrefused\n"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch(f"http://{project.address}/tidegate/v1/jobs")

    for count in [4, 1]:
        project.up("--scale", f"executor={count}")
        eventually(f"{count} executors", lambda: len(set(project.active_executors().values())) == count)  # noqa: B023
        assert task(project, "echo hello") == "hello\n"


def test_the_token_is_new_for_each_cluster_unless_it_is_given(project):
    project.compose("up", "token")
    first = project.compose("run", "--rm", "--entrypoint=tidegate", "token", "token")
    project.compose("down", "--volumes")
    project.up()
    assert len(project.token) >= 32 and project.token != first.strip()

    project.variables["TIDEGATE_TOKEN"] = given = "given-by-the-user"
    project.up()
    assert project.token == given
    hello = ["exec", "gateway", "tidegate", "run", "--", "echo", "hello"]
    eventually("the running roles to take the new token", lambda: project.compose(*hello, check=False) == "hello\n")


def test_the_image_becomes_healthy_with_mutual_tls(project, docker, images):
    project.compose("build")
    name, flags = docker.name("tls"), "--tls-cert tls/node.pem --tls-key tls/node.key --tls-client-ca tls/ca.pem"
    start = f"cd /tmp && tidegate certificate node --host localhost && exec tidegate up --no-commands {flags}"
    docker(
        "run", "--detach", "--network=none", "--name", name, "--entrypoint=sh", images["TIDEGATE_IMAGE"], "-c", start
    )
    try:
        eventually("health", lambda: docker("inspect", "--format={{.State.Health.Status}}", name).stdout == "healthy\n")
        assert "TLS" in docker("exec", name, "curl", "-sS", "http://127.0.0.1:7400/_tidegate/metrics").stdout
    finally:
        docker("rm", "--force", "--volumes", name)


def test_prometheus_scrapes_every_role_and_alerts(project, docker, debian, tmp_path):
    shutil.copy(shutil.which("prometheus"), tmp_path)
    # Debian's build, laid out as the public image is.
    dockerfile = f"""
        FROM {debian}
        COPY prometheus /bin/
        RUN install -d -o nobody /prometheus
        USER nobody
        CMD ["prometheus", "--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]
    """
    address = free_address()
    project.variables |= {
        "COMPOSE_PROFILES": "monitoring",
        "PROMETHEUS_IMAGE": docker.build("prometheus", dockerfile, tmp_path),
        "PROMETHEUS_PUBLISH": address,
    }
    project.up()

    def ask(path):
        return json.loads(fetch(f"http://{address}/api/v1/{path}")[1])["data"]

    def scraped():
        return Counter(
            target["labels"]["job"] for target in ask("targets")["activeTargets"] if target["health"] == "up"
        )

    patiently("every role", lambda: scraped() == {"gateway": 1, "journal": 3, "manager": 2, "executor": 2})

    def alerts():
        """Those that fire, or will once their condition has lasted."""
        return {alert["labels"]["alertname"].removeprefix("Tidegate") for alert in ask("alerts")["alerts"]}

    outages = {"RoleDown", "JournalHasNoLeader", "NoActiveManager", "NoExecutor", "BackendDown"}
    project.compose("kill", "journal-1", "journal-2", "journal-3", "backend", "executor")
    patiently("the alerts", lambda: outages <= alerts())
    # `--wait` would give up at once on the roles that the outage has left unhealthy.
    project.compose("up", "--detach")
    patiently("the alerts to end", lambda: not outages & alerts())


def test_the_gateway_alone_serves_a_users_service(project, images):
    project.compose("build")
    project.variables["COMPOSE_FILE"] = str(ROOT / "deploy/compose.gateway.yaml")
    project.variables["SERVICE_IMAGE"] = images["TIDEGATE_IMAGE"] + "-example-backend"
    project.compose("up", "--detach", "--wait")
    _, reply = patiently("the service", lambda: fetch(f"http://{project.address}/v1/echo/hello"))
    assert json.loads(reply)["text"] == "hello"
