"""Reflection, JSON and durable calls before the servers that people run."""

import json
import os
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

import grpc
import pytest

from processes import PATIENCE, TOOLS, eventually

STOCK = Path(__file__).with_name("stock")
KEEP = "stock.Notes/Keep"
JARS = [
    *(f"grpc-{part}" for part in ["api", "context", "core", "netty", "protobuf", "protobuf-lite", "stub"]),
    *(f"netty-{part}" for part in ["buffer", "codec", "codec-http", "codec-http2", "common", "handler", "transport"]),
    *["netty-resolver", "guava", "perfmark-api", "protobuf", "jsr305", "geronimo-annotation-1.3-spec"],
]
CLASS_PATH = ":".join(f"/usr/share/java/{jar}.jar" for jar in JARS)
# Long enough that a server finds it worth compressing.
NOTE = {"title": "a" * 2000, "time": "2030-01-01T00:00:00Z", "lines": {"x": {"count": "9007199254740993"}}}
EXTRA = {"@type": "type.googleapis.com/stock.more.Extra", "remark": "late"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    out = tmp_path_factory.mktemp("stock")
    (out / "src").mkdir()

    def run(*argv, **env):
        subprocess.run(argv, cwd=out, env={**os.environ, **env}, check=True)

    protos, services = [f"-I{STOCK}", "notes.proto", "extra.proto"], TOOLS / "grpc-java/services/src/main"
    run(sys.executable, "-m", "grpc_tools.protoc", *protos, "--python_out=.", "--grpc_python_out=.")
    run("protoc", *protos, "--go_out=src", "--go-grpc_out=src")
    run("go", "build", "-o", "go", STOCK / "server.go", GO111MODULE="off", GOPATH=f"{out}:/usr/share/gocode")
    java = ["--java_out=.", "--plugin=protoc-gen-grpc=/usr/bin/grpc_java_plugin", "--grpc_out=."]
    run("protoc", *protos, f"-I{services}/proto", "grpc/reflection/v1alpha/reflection.proto", *java)
    sources = [*out.rglob("*.java"), *services.rglob("ProtoReflectionService.java"), STOCK / "Server.java"]
    run("javac", "-nowarn", "--class-path", CLASS_PATH, "-d", "classes", *sources)
    return out


def start(site, built, library, compression="none"):
    """A gateway before one server."""
    address = site.address()
    programs = {"go": [built / "go"], "java": ["java", "--class-path", f"{CLASS_PATH}:{built}/classes", "Server"]}
    program = programs.get(library, [sys.executable, STOCK / "server.py"])
    site.start(address, *program, address, compression, library, env={"PYTHONPATH": str(built)})
    gateway = site.up("--backend", address)
    eventually("its schema", lambda: post(site, gateway, {}) == {})
    return gateway


def post(site, gateway, note, *flags):
    return json.loads(site.run("curl", "-sS", *flags, "--json", json.dumps(note), f"{gateway.address}/{KEEP}").stdout)


def grpcurl(site, gateway, note):
    return json.loads(site.run("grpcurl", "-plaintext", "-d", json.dumps(note), gateway.address, KEEP).stdout)


@pytest.mark.parametrize(
    "library, compression",
    [
        *((library, compression) for library in ["go", "java", "python"] for compression in ["none", "gzip"]),
        *[("python", "deflate"), ("node", "none"), ("c#", "gzip"), ("later go", "none")],
    ],
)
def test_every_kind_of_call_works(site, built, library, compression):
    gateway = start(site, built, library, compression)
    assert post(site, gateway, NOTE) == NOTE
    # grpcurl cannot read deflate, which passes through as it is.
    assert compression == "deflate" or grpcurl(site, gateway, NOTE) == NOTE
    assert post(site, gateway, NOTE, "-H", "tidegate-durable: wait") == NOTE
    assert (
        json.loads(site.run(site.tidegate, "status", "--endpoint", gateway.address, "--json").stdout)["gateway"][
            "problems"
        ]
        == []
    )

    note = b"\x0a\xd0\x0f" + b"a" * 2000
    for sent_as in [grpc.Compression.Gzip, grpc.Compression.Deflate]:
        with grpc.insecure_channel(gateway.address, compression=sent_as) as channel:
            assert channel.unary_unary(f"/{KEEP}")(note, PATIENCE, [("tidegate-durable", "wait")]) == note


@pytest.mark.parametrize("library", ["go", "python", "c#"])
@pytest.mark.parametrize("way", ["reply", "request", "grpcurl"])
def test_a_type_that_no_service_imports_is_asked_for(site, built, library, way):
    gateway = start(site, built, library)
    note = {"attachment": EXTRA} if way == "request" else {"title": "extra"}
    assert (grpcurl if way == "grpcurl" else post)(site, gateway, note)["attachment"] == EXTRA
    unknown = post(site, gateway, {"attachment": {"@type": "type.googleapis.com/stock.Gone"}})
    assert "message 'stock.Gone' not found" in unknown["message"]


def test_json_prompts_few_questions_at_a_python_server(site, built):
    # With one connection all calls go by one thread of the gateway, and so over one connection to the server.
    client = HTTPConnection(start(site, built, "python").address, timeout=PATIENCE)

    def questions_after_calls(seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            client.request("POST", f"/{KEEP}", "{}", {"content-type": "application/json"})
            assert client.getresponse().read() == b"{}"
        return site.servers[0].log.read_text().count("v1alpha.ServerReflection")

    before = questions_after_calls(1)
    # A regular fetch may come too. Any other server would be asked about twenty times.
    assert 1 <= questions_after_calls(4) - before <= 5


def test_a_question_that_fails_is_not_taken_for_a_no(site, built):
    gateway = start(site, built, "c#")
    (site.directory / "failing").touch()
    assert post(site, gateway, {"attachment": EXTRA})["code"] == grpc.StatusCode.UNAVAILABLE.value[0]
    (site.directory / "failing").unlink()
    assert post(site, gateway, {"attachment": EXTRA})["attachment"] == EXTRA


def test_the_type_of_an_errors_detail_is_asked_for(site, built):
    assert post(site, start(site, built, "python"), {"title": "fail"})["details"] == [EXTRA]


def test_grpcio_calls_a_unix_listener(site):
    socket, address = site.directory / "a.sock", site.address()
    (site.directory / "a.toml").write_text(f"[[listeners]]\naddress = 'unix:{socket}'")
    site.serve("gateway", "--config", "a.toml", "--backend", site.backend().address, address=address)
    with grpc.insecure_channel(f"unix://{socket}") as channel:
        mirror = channel.unary_unary("/test.mirror.v1.MirrorService/Plain")
        assert [mirror(b"\x0a\x01a", PATIENCE, wait_for_ready=True) for _ in range(3)] == [b"\x0a\x01a"] * 3


def test_curl_gets_its_refusal_over_http2(site):
    gateway = site.serve("gateway")
    for _ in range(30):
        said = site.run("curl", "-sS", "--http2-prior-knowledge", "-d", "{}", f"{gateway.address}/nowhere").stdout
        assert "PATH_UNKNOWN" in said
