"""Before stock servers, nothing that one caller sends fails the calls that share its connection."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

import grpc
import pytest

from processes import PATIENCE, Site

MIRRORS = Path(__file__).with_name("mirrors")
METHOD = "/test.mirror.v1.MirrorService/Plain"
JARS = [
    *(f"grpc-{part}" for part in ["api", "context", "core", "netty", "stub"]),
    *(f"netty-{part}" for part in ["buffer", "codec", "codec-http", "codec-http2", "common", "handler", "transport"]),
    "netty-resolver",
    "guava",
    "perfmark-api",
]
ODD_METADATA = {
    "a large cookie": "cookie: " + "X" * 14_000,
    "a huge cookie": "cookie: " + "X" * 60_000,
    "text that HPACK lengthens": "x-text: " + "é" * 3000,
    "binary that is not base64": "x-data-bin: !",
    "binary of an impossible length": "x-data-bin: A",
    "binary values joined with a space": "x-data-bin: AA, AA",
    "a name that gRPC forbids": "x-ab!test: 1",
}


def start_mirror(site, library):
    address = site.address()
    if library == "grpc-java":
        class_path = ":".join(f"/usr/share/java/{jar}.jar" for jar in JARS)
        return site.start(address, "java", "--class-path", class_path, MIRRORS / "Mirror.java", address)
    if library == "grpc-go":
        environment = {**os.environ, "GO111MODULE": "off", "GOPATH": "/usr/share/gocode"}
        program = site.directory / "mirror"
        subprocess.run(["go", "build", "-o", program, MIRRORS / "mirror.go"], env=environment, check=True)
        return site.start(address, program, address)
    if library == "grpcio":
        return site.start(address, sys.executable, MIRRORS / "mirror.py", address)
    return site.backend(address=address)


class Scene:
    """A gateway with one thread, so that all callers share its connections to one server."""

    def __init__(self, site, library):
        self.site = site
        self.address = site.serve("gateway", "--threads", "1", "--backend", start_mirror(site, library).address).address

    @contextmanager
    def bystander(self):
        """Holds a stream open, and checks that it still works at the end."""
        with grpc.insecure_channel(self.address) as channel:
            requests = SimpleQueue()
            replies = channel.stream_stream(METHOD)(iter(requests.get, None), timeout=PATIENCE)
            requests.put(b"\x08\x01")
            assert next(replies) == b"\x08\x01"
            yield
            requests.put(b"\x08\x02")
            assert next(replies) == b"\x08\x02"
            requests.put(None)

    def call_with(self, header):
        """Returns the headers and trailers of the answer. It uses curl, since gRPC libraries refuse to send these."""
        # With no body, since curl can drop an answer that ends the stream while it is still sending.
        flags = ["--silent", "--http2-prior-knowledge", "--request", "POST", "--dump-header", "-"]
        headers = ["--header", "content-type: application/grpc", "--header", header]
        return self.site.run("curl", *flags, *headers, f"http://{self.address}{METHOD}", check=False).stdout


@pytest.fixture(scope="module")
def scene(request, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("shared")) as site:
        yield Scene(site, request.param)


every_library = pytest.mark.parametrize("scene", ["grpc-java", "grpc-go", "grpcio", "tonic"], indirect=True)


@every_library
@pytest.mark.parametrize("kind", ODD_METADATA)
def test_odd_metadata_fails_no_other_call(scene, kind):
    with scene.bystander():
        assert "grpc-status" in scene.call_with(ODD_METADATA[kind])


@every_library
def test_a_flood_of_cancellations_fails_no_other_call(scene):
    with scene.bystander(), grpc.insecure_channel(scene.address) as channel:
        for _ in range(30):
            requests = SimpleQueue()
            calls = [channel.stream_stream(METHOD)(iter(requests.get, None)) for _ in range(40)]
            for call in calls:
                requests.put(b"")
                call.cancel()
            for _ in calls:
                requests.put(None)


@pytest.mark.parametrize("scene", ["grpc-java"], indirect=True)
def test_a_call_that_grpc_java_cannot_take_is_told_why(scene):
    assert "tidegate-error: METADATA_TOO_LARGE" in scene.call_with(ODD_METADATA["a large cookie"])
    assert "tidegate-error: METADATA_REJECTED" in scene.call_with(ODD_METADATA["binary that is not base64"])
    assert "grpc-status: 0" in scene.call_with("cookie: " + "X" * 7000)
