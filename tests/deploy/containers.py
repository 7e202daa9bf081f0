"""Drives Docker and Compose. Everything that it makes has a name with one random prefix."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import urllib.error
import urllib.request
import uuid

from processes import ROOT, eventually

WAIT_UNTIL_READY = ["curl", "-fsS", "--retry", "60", "--retry-delay", "1", "--retry-all-errors"]


def run(*argv, check=True, stdin=None, **options):
    done = subprocess.run(argv, input=stdin or "", capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, f"{argv}:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done


def compiled(log):
    """The crates that cargo says it compiled."""
    return set(re.findall(r"Compiling (\S+)", log))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def fetch(url, body=None, headers=None, timeout=10):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json", **(headers or {})})
    with urllib.request.urlopen(request, timeout=timeout) as response:
        return response.headers, response.read()


def patiently(what, action):
    """Repeats `action` while it fails in a way that an outage explains."""

    def attempt():
        try:
            return action()
        except urllib.error.HTTPError as error:
            if error.code not in (503, 504):
                raise AssertionError(f"{what}: {error.code} {error.read()}") from None
        except (OSError, http.client.HTTPException):
            pass

    return eventually(what, attempt)


class Docker:
    def __init__(self, directory, prefix):
        self.directory = directory
        self.prefix = prefix
        (directory / "cli-plugins").mkdir()
        for plugin in ["docker-buildx", "docker-compose"]:
            (directory / "cli-plugins" / plugin).symlink_to(shutil.which(plugin))
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("TIDEGATE_")}
        self.environment["DOCKER_CONFIG"] = str(directory)

    def __call__(self, *arguments, env=None, **options):
        return run("docker", *arguments, env={**self.environment, **(env or {})}, **options)

    def name(self, image):
        return f"{self.prefix}-{image}"

    def import_debian(self):
        cache = ROOT / "target/debian-bookworm.tar"
        if not cache.exists():
            root = self.directory / "root"
            run("debootstrap", "--variant=minbase", "bookworm", root)
            run("tar", "--create", "--file", f"{cache}.new", "--exclude=*.deb", "--directory", root, ".")
            os.rename(f"{cache}.new", cache)
            shutil.rmtree(root)
        self("import", cache, self.name("debian"))
        return self.name("debian")

    def build(self, image, dockerfile, context):
        self("build", "--tag", self.name(image), "--file=-", context, stdin=dockerfile)
        return self.name(image)

    def remove_images(self):
        if names := self("images", "--format={{.Repository}}:{{.Tag}}", f"{self.prefix}-*").stdout.split():
            self("rmi", *names)


class Project:
    """The files in deploy/, under a project name and a published port of their own."""

    def __init__(self, docker, variables):
        self.docker = docker
        self.name = docker.name(uuid.uuid4().hex[:4])
        self.address = free_address()
        self.variables = {**variables, "COMPOSE_PROJECT_NAME": self.name, "TIDEGATE_PUBLISH": self.address}
        self.token = None

    def compose(self, *arguments, **options):
        return self.docker("compose", *arguments, env=self.variables, cwd=ROOT / "deploy", **options).stdout

    def run_commands(self, commands):
        """Runs a block of a page's commands, in a directory that may be written to."""
        variables = {**self.docker.environment, **self.variables, "COMPOSE_FILE": str(ROOT / "deploy/compose.yaml")}
        run("bash", "-euc", commands, env=variables, cwd=self.docker.directory)

    def up(self, *flags):
        self.compose("up", "--detach", "--wait", *flags)
        self.token = self.compose("exec", "gateway", "tidegate", "token").strip()

    def containers(self, *services):
        """What `docker inspect` says of the running containers."""
        return json.loads(self.docker("inspect", *self.compose("ps", "--quiet", *services).split()).stdout)

    def fetch(self, path, body=None, headers=None):
        """Outlasts an outage, so a write needs a request id."""
        headers = {"authorization": f"Bearer {self.token}", **(headers or {})}
        return patiently(path, lambda: fetch(f"http://{self.address}{path}", body, headers))

    def api(self, path, body=None):
        return json.loads(self.fetch(f"/tidegate/v1/{path}", body)[1])

    def stream(self, path):
        return [json.loads(line) for line in self.fetch(f"/tidegate/v1/{path}")[1].splitlines()]

    def active_executors(self):
        """Their ids, by the name of their host."""
        listed = self.api("executors").get("executors", [])
        active = [executor["info"] for executor in listed if executor["state"] == "EXECUTOR_STATE_ACTIVE"]
        return {host_of(info["address"]): info["executorId"] for info in active}


def host_of(address):
    return address.rsplit(":", 1)[0]
