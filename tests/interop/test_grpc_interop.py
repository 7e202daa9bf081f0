"""Stock gRPC libraries through the gateway: the official interop suite, compression, and a replica that is killed."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import grpc
import pytest

from processes import PATIENCE, Site, eventually

# The other cases need credentials from the network, or a server that can tell whether a message was compressed.
CASES = [
    "cancel_after_begin",
    "cancel_after_first_response",
    "client_streaming",
    "custom_metadata",
    "empty_stream",
    "empty_unary",
    "large_unary",
    "ping_pong",
    "server_streaming",
    "status_code_and_message",
    "timeout_on_sleeping_server",
    "unimplemented_method",
    "unimplemented_service",
]

# The official server would listen on every interface.
SERVE_ON_LOOPBACK = """
require "grpc"
script, address = ARGV.shift(2)
GRPC::RpcServer.prepend(Module.new { define_method(:add_http2_port) { |_, credentials| super(address, credentials) } })
load script
"""


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    """Runs a case of the official client through a gateway to the official server."""
    files = subprocess.check_output(["dpkg", "--listfiles", "ruby-grpc"], text=True).split()
    client = next(Path(file) for file in files if file.endswith("pb/test/client.rb"))
    with Site(tmp_path_factory.mktemp("interop")) as site:
        server = site.address()
        site.start(server, "ruby", "-e", SERVE_ON_LOOPBACK, "--", client.with_name("server.rb"), server, "--port=0")
        host, port = site.serve("gateway", "--backend", server).address.split(":")
        yield lambda case: site.run(
            "ruby", client, f"--server_host={host}", f"--server_port={port}", f"--test_case={case}"
        )


@pytest.mark.parametrize("case", CASES)
def test_the_official_client_reaches_the_official_server(official, case):
    assert f"OK: {case}" in official(case).stdout


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_stock_client_compresses_through_it(site, compression):
    gateway = site.serve("gateway", "--backend", site.backend().address)
    message = b"tide" * 500_000
    with grpc.insecure_channel(gateway.address, compression=compression) as channel:
        assert channel.unary_unary("/test.mirror.v1.MirrorService/Plain")(message, timeout=PATIENCE) == message
    with grpc.insecure_channel(gateway.address) as channel:
        seen = channel.unary_unary("/test.echo.v1.EchoService/ListCalls")(b"")
    name = compression.name.lower().encode()
    assert b"grpc-encoding\x12" + bytes([len(name)]) + name in seen


def test_killing_a_replica_under_load_fails_no_idempotent_call(site):
    replicas = [site.backend("--no-record", "--name", name) for name in ["one", "two", "three"]]
    gateway = site.serve("gateway", "--backend", ",".join(replica.address for replica in replicas))
    replies, stop = [], Event()

    def call_until_stopped(put):
        while not stop.is_set():
            replies.append(put(b"", timeout=PATIENCE))

    def advance(callers):
        target = len(replies) + 300
        eventually("more calls", lambda: len(replies) > target or any(caller.done() for caller in callers))

    with (
        grpc.insecure_channel(gateway.address, [("grpc.enable_retries", 0)]) as channel,
        ThreadPoolExecutor(16) as pool,
    ):
        put = channel.unary_unary("/test.echo.v1.EchoService/Put")
        callers = [pool.submit(call_until_stopped, put) for _ in range(16)]
        try:
            for replica in replicas[:2]:
                advance(callers)
                replica.kill()
            advance(callers)
        finally:
            stop.set()
        for caller in callers:
            caller.result()
    assert len(set(replies)) == 3
    status = json.loads(site.run(site.tidegate, "status", "--json", "--endpoint", gateway.address).stdout)
    states = [replica["state"] for replica in status["gateway"]["backends"][0]["replicas"]]
    assert states.count("REPLICA_STATE_SERVING") == 1
