"""An OTLP receiver, built on OpenTelemetry's own stubs, gets the traces."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from processes import eventually

ECHO = "test.echo.v1.EchoService/Echo"
TRACE = "0123456789abcdef0123456789abcdef"
CALLER = "00000000000000aa"


@dataclass
class Span:
    trace: str
    id: str
    parent: str
    service: str
    name: str
    attributes: dict
    failed: bool


def values(attributes):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in attributes}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, address):
        self.address = address
        self.spans = []
        self.metadata = {}

    def Export(self, request, context):
        self.metadata.update(context.invocation_metadata())
        for resource in request.resource_spans:
            service = values(resource.resource.attributes)["service.name"]
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                assert 0 < span.start_time_unix_nano <= span.end_time_unix_nano
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                failed = span.status.code == Status.STATUS_CODE_ERROR
                self.spans.append(Span(*ids, service, span.name, values(span.attributes), failed))
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace):
        return {span.id: span for span in list(self.spans) if span.trace == trace}


@pytest.fixture
def receiver(site):
    receiver, server = Receiver(site.address()), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    server.add_insecure_port(receiver.address)
    server.start()
    site.environment |= {"TIDEGATE_OTLP_ENDPOINT": receiver.address, "TIDEGATE_OTLP_HEADER": "x-key=abc"}
    yield receiver
    server.stop(None)


def echo(site, gateway, *headers, **script):
    """The metadata that the back end saw."""
    flags = [part for header in ["content-type: application/json", *headers] for part in ("-H", header)]
    request = json.dumps({"text": str(script), "script": {"echoMetadata": True, **script}})
    return json.loads(site.run("curl", "-s", *flags, "-d", request, f"{gateway.address}/{ECHO}").stdout)["metadata"]


def ancestry(spans, span_id):
    """The service and method of a span and of each above it, and then the first id that is not among `spans`."""
    line = []
    while span := spans.get(span_id):
        line.append(f"{span.service} {span.name.split('/')[-1]}")
        span_id = span.parent
    return [*line, span_id]


@pytest.mark.parametrize("layout", ["separate_roles", "up"])
def test_a_durable_call_is_one_connected_trace(site, receiver, layout):
    gateway = getattr(site, layout)("--backend", site.backend().address)
    site.run(site.tidegate, "--endpoint", gateway.address, "run", "--", "true")
    headers = ["tidegate-durable: wait", f"traceparent: 00-{TRACE}-{CALLER}-01", "tracestate: a=b", "x-request-id: r1"]
    seen = echo(site, gateway, *headers, code=14, failTimes=1)
    _, trace, last_hop, flags = seen["traceparent"].split("-")
    assert (trace, flags, seen["tracestate"], seen["x-request-id"]) == (TRACE, "01", "a=b", "r1")

    root = ["tidegate-gateway Echo", CALLER]
    submission = ["tidegate-journal Append", "tidegate-resource-manager commit", "tidegate-resource-manager SubmitCall"]
    delivery = ["tidegate-gateway Deliver", "tidegate-task-executor attempt"]

    def whole_trace():
        spans = receiver.trace(TRACE)
        lines = [ancestry(spans, span) for span in spans]
        connected = all(line[-2:] == root for line in lines)
        return connected and submission + root in lines and lines.count(delivery + root) == 2 and spans

    spans = eventually("the whole trace", whole_trace)
    assert ancestry(spans, last_hop) == delivery + root
    attempts = {span.attributes["tidegate.attempt"]: span.failed for span in spans.values() if span.name == "attempt"}
    assert attempts == {1: True, 2: False}
    assert {span.attributes["tidegate.request_id"] for span in spans.values()} == {"r1"}
    assert receiver.metadata["x-key"] == "abc" and "authorization" not in receiver.metadata


def test_a_gateway_starts_a_trace_respects_a_callers_choice_and_sends_its_last_spans(site, receiver):
    gateway = site.serve("gateway", "--backend", site.backend().address)
    unsampled = f"00-{TRACE}-{CALLER}-00"
    assert echo(site, gateway, f"traceparent: {unsampled}")["traceparent"] == unsampled
    seen = echo(site, gateway, "traceparent: nonsense", "tracestate: a=b")
    assert "tracestate" not in seen
    gateway.process.terminate()
    assert gateway.process.wait() == 0

    [span] = receiver.spans
    assert seen["traceparent"] == f"00-{span.trace}-{span.id}-01"
    assert (span.name, span.parent, span.attributes["rpc.grpc.status_code"]) == (ECHO, "", 0)


def test_calls_go_on_while_the_collector_is_down(site):
    gateway = site.serve("gateway", "--backend", site.backend().address, "--otlp-endpoint", site.address())
    echo(site, gateway)
    eventually("a warning", lambda: "cannot export spans" in gateway.log.read_text())
    assert "traceparent" in echo(site, gateway)


def test_opentelemetrys_own_variables_and_a_private_authority_are_honoured(site, request):
    site.run(site.tidegate, "certificate", "collector", "--host", site.host)
    key, certificate = ((site.directory / f"tls/collector.{kind}").read_bytes() for kind in ["key", "pem"])
    receiver, server = Receiver(site.address()), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    server.add_secure_port(receiver.address, grpc.ssl_server_credentials([(key, certificate)]))
    server.start()
    request.addfinalizer(lambda: server.stop(None))
    site.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = receiver.address
    site.environment["OTEL_EXPORTER_OTLP_HEADERS"] = "authorization=Basic%20YQ==, x-team=a"
    echo(site, site.serve("gateway", "--backend", site.backend().address, "--tls-ca", "tls/ca.pem"))
    eventually("a span", lambda: receiver.spans)
    assert (receiver.metadata["authorization"], receiver.metadata["x-team"]) == ("Basic YQ==", "a")

    site.environment["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
    assert "sending no traces" in site.serve("gateway").log.read_text()
