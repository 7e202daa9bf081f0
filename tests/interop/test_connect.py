"""Connect and gRPC-Web, by the clients of the Connect project: Python's connectrpc, and Go's inside `buf curl`."""

import importlib
import json
import queue
import subprocess
import sys

import pytest
from connectrpc.client import ResponseMetadata
from connectrpc.code import Code
from connectrpc.compat import google_protobuf_binary_codec, google_protobuf_json_codec
from connectrpc.errors import ConnectError
from connectrpc.protocol import ProtocolType
from google.rpc.error_details_pb2 import ErrorInfo
from pyqwest import HTTPVersion, SyncClient, SyncHTTPTransport

from processes import ROOT, Site

CLIENTS = {
    "connect-proto": {"protocol": ProtocolType.CONNECT, "codec": google_protobuf_binary_codec()},
    "connect-json": {"protocol": ProtocolType.CONNECT, "codec": google_protobuf_json_codec()},
    # gRPC-Web's messages reach the back end as they are, and this one takes no gzip.
    "grpc-web": {"protocol": ProtocolType.GRPC_WEB, "send_compression": None},
}
FAILURE = {"code": 9, "message": "100% é\n", "reason": "TOO_SOON", "trailers": {"x-tail": "t"}}


@pytest.fixture(scope="module")
def stubs(tmp_path_factory):
    package = tmp_path_factory.mktemp("stubs") / "echo_stubs"
    package.mkdir()
    includes = [f"-I{ROOT}/tests/backend/proto/test/echo/v1", f"-I{ROOT}/proto/imports"]
    outputs = [f"--python_out={package}", f"--connectrpc_out=protobuf=google:{package}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *includes, *outputs, "echo.proto"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(package.parent)
        return importlib.import_module("echo_stubs.echo_connect")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("connect")) as site:
        yield f"http://{site.serve('gateway', '--backend', site.backend().address).address}"


@pytest.fixture(params=[HTTPVersion.HTTP1, HTTPVersion.HTTP2], ids=["http1", "http2"])
def http(request):
    with SyncHTTPTransport(http_version=request.param) as transport:
        yield SyncClient(transport)


@pytest.fixture(params=CLIENTS)
def client(request, stubs, url, http):
    return stubs.EchoServiceClientSync(url, http_client=http, **CLIENTS[request.param])


def assert_failure(error):
    assert (error.code, error.message) == (Code.FAILED_PRECONDITION, FAILURE["message"])
    [detail] = error.details
    assert (detail.type_name, ErrorInfo.FromString(detail.message_bytes).reason) == ("google.rpc.ErrorInfo", "TOO_SOON")


def test_a_unary_call_carries_metadata_both_ways(stubs, client):
    script = {"echo_metadata": True, "headers": {"x-head": "h"}, "trailers": {"x-tail": "t"}}
    request = stubs.EchoRequest(text="é", payload=bytes(range(256)) * 1000, script=script)
    with ResponseMetadata() as metadata:
        reply = client.echo(request, headers={"x-user": "u"})
    assert (reply.text, reply.payload, reply.metadata["x-user"]) == ("é", request.payload, "u")
    assert (metadata.headers["x-head"], metadata.trailers["x-tail"]) == ("h", "t")


@pytest.mark.parametrize("kind", ["connect-proto", "connect-json"])
@pytest.mark.parametrize("compression", [{}, {"send_compression": None}], ids=["gzip", "identity"])
def test_a_call_without_side_effects_may_be_a_get(stubs, url, kind, compression):
    client = stubs.EchoServiceClientSync(url, **CLIENTS[kind], **compression)
    assert client.get(stubs.EchoRequest(text="a+b &é/?"), use_get=True).text == "a+b &é/?"


def test_an_error_keeps_its_details_and_trailers(stubs, client):
    with ResponseMetadata() as metadata, pytest.raises(ConnectError) as raised:
        client.echo(stubs.EchoRequest(script=FAILURE))
    assert_failure(raised.value)
    assert metadata.trailers["x-tail"] == "t"


def test_a_timeout_reaches_the_back_end(stubs, client):
    reply = client.echo(stubs.EchoRequest(script={"echo_metadata": True}), timeout_ms=80_000)
    assert "grpc-timeout" in reply.metadata


def test_a_server_stream_gives_its_replies_and_then_its_error(stubs, client):
    assert [reply.index for reply in client.expand(stubs.EchoRequest(script={"replies": 50}))] == list(range(50))
    for count in [0, 3]:
        replies = []
        with pytest.raises(ConnectError) as raised:
            replies.extend(client.expand(stubs.EchoRequest(script={**FAILURE, "replies": count})))
        assert len(replies) == count
        assert_failure(raised.value)


def test_a_client_stream_is_whole(stubs, client):
    assert client.collect(stubs.EchoRequest(text=letter * 2000) for letter in "abc").text[::2000] == "abc"


def test_both_directions_flow_at_once(stubs, client):
    texts = queue.Queue()
    texts.put("first")
    replies = client.chat(stubs.EchoRequest(text=text) for text in iter(texts.get, None))
    assert next(replies).text == "first"
    texts.put("second")
    assert next(replies).text == "second"
    texts.put(None)
    assert list(replies) == []


@pytest.mark.parametrize("protocol", ["connect", "grpcweb"])
def test_buf_curl_learns_the_schema_and_calls(site, url, protocol):
    def call(method, request, check=True):
        flags = ["--protocol", protocol, "--http2-prior-knowledge", "--data", json.dumps(request)]
        return site.run("buf", "curl", *flags, f"{url}/test.echo.v1.EchoService/{method}", check=check)

    assert json.loads(call("Echo", {"text": "a"}).stdout) == {"text": "a"}
    failed = call("Expand", {"text": "a", "script": {**FAILURE, "replies": 1}}, check=False)
    error = json.loads(failed.stderr)
    assert json.loads(failed.stdout) == {"text": "a"}
    assert (error["code"], error["message"]) == ("failed_precondition", FAILURE["message"])
    assert error["details"][0]["type"] == "google.rpc.ErrorInfo"
