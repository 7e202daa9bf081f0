"""A user of one gateway: durable calls to the test back end, the REST API and the command line."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple

import grpc
from google.protobuf import descriptor_pb2, message_factory

from processes import PATIENCE, TOKEN, Site, eventually

SERVICE = "/test.echo.v1.EchoService"
OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 200)]


@contextmanager
def swept_site(directory):
    """A site whose data is too large to be kept for later."""
    with Site(directory) as site:
        yield site
        # pytest shows this only for a test that failed.
        for log, argv in {server.log: server.process.args for server in site.servers}.items():
            print(f"--- {argv}", *log.read_text(errors="replace").splitlines()[-30:], sep="\n")
    shutil.rmtree(directory)


def fetch(address, path, body=None):
    """The status and the body. The status is 503 also if there is no answer."""
    headers = {"authorization": f"Bearer {TOKEN}", "content-type": "application/json"}
    with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
        try:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()
        except (ConnectionError, HTTPException):
            return 503, b""


def ready(server):
    eventually(
        f"{server.address} to be ready",
        lambda: server.is_listening() and fetch(server.address, "/_tidegate/ready")[0] == 200,
    )
    return server


def stop(server):
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0


def each(action, items, at_once=8):
    pool = ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(action, items))
    finally:
        pool.shutdown(cancel_futures=True)


class Answer(NamedTuple):
    job: str
    reply: object
    replayed: bool


class Caller(ExitStack):
    """Its back ends are in `tidegate.toml`, and are not running yet. The first gets the calls that name none."""

    def __init__(self, site, backends=("echo",)):
        super().__init__()
        self.site, self.address = site, site.address()
        self.program = [site.tidegate, "--endpoint", self.address]
        self.backends = {name: site.address() for name in backends}
        self.config = site.directory / "tidegate.toml"
        with self.config.open("w") as config:
            for name, address in self.backends.items():
                services = "test.*" if name == backends[0] else f"{name}.*"
                config.write(f"[backends.{name}]\naddresses = ['{address}']\nservices = ['{services}']\n")
                config.write(f"[[routes]]\nmetadata = {{ x-to = '{name}' }}\nbackend = '{name}'\n")

        site.backend("--write-descriptors", "echo.pb").kill()
        files = descriptor_pb2.FileDescriptorSet.FromString((site.directory / "echo.pb").read_bytes()).file
        self._types = message_factory.GetMessages(files)
        self._echo = self._method(self.address, "Echo", "Echo")

    def _method(self, address, name, types):
        request, response = (self._types[f"test.echo.v1.{types}{end}"] for end in ("Request", "Response"))
        channel = self.enter_context(grpc.insecure_channel(address, OPTIONS))
        return channel.unary_unary(
            f"{SERVICE}/{name}", lambda fields: request(**fields).SerializeToString(), response.FromString
        )

    def start_backend(self, name="echo"):
        return self.site.backend(address=self.backends[name])

    def start_up(self, *flags, data="up", program=None, inside=()):
        argv = [program or self.site.tidegate, "up", "--listen", self.address, "--data-dir", data]
        return self.site.start(self.address, *inside, *argv, "--config", self.config, *flags)

    def call(self, key, mode="wait", to=None, **fields):
        """The call's text is its key. It outlasts an outage, and raises any other error."""
        metadata = [("tidegate-durable", mode), ("idempotency-key", key), *([("x-to", to)] if to else [])]

        def attempt():
            try:
                reply, call = self._echo.with_call({"text": key, **fields}, PATIENCE, metadata, wait_for_ready=True)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise
                return None
            headers = dict(call.initial_metadata())
            return Answer(headers["tidegate-job"], reply, "tidegate-replayed" in headers)

        return eventually(f"an answer to {key}", attempt)

    def deliveries(self, backend="echo"):
        """What the back end has seen, oldest first."""
        calls = self._method(self.backends[backend], "ListCalls", "ListCalls")({}, PATIENCE).calls
        return [call for call in calls if call.path == f"{SERVICE}/Echo"]

    def api(self, path, body=None):
        """Outlasts an outage, so a write needs a request id."""

        def attempt():
            status, answer = fetch(self.address, f"/tidegate/v1/{path}", body)
            assert status in (200, 503, 504), (path, status, answer)
            return status == 200 and answer

        return json.loads(eventually(path, attempt))

    def submit_job(self, name):
        """Each run adds the name to `runs()`."""
        argv = ["sh", "-c", 'echo "$0" >>"$1"', name, str(self.site.directory / "runs")]
        return self.api("jobs", {"requestId": name, "tasks": [{"command": {"argv": argv}}]})["jobId"]

    def runs(self):
        return (self.site.directory / "runs").read_text().split()

    def ending(self, job):
        """The state in which a job or a call ends."""
        return self.api(f"jobs/{job}/wait")["job"]["state"].removeprefix("JOB_STATE_")

    def run_job(self, name):
        job = self.submit_job(name)
        assert self.ending(job) == "SUCCEEDED"
        return job

    def command(self, *words, check=True):
        return self.site.run(*self.program, *words, check=check)
