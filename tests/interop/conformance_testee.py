"""Puts each JSON case of protobuf's conformance runner to a gateway, and is that gateway's back end too.

Its arguments are its own address, those of a strict gateway and a lenient one, and the first segment of the paths.
"""

import http.client
import json
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from conformance.conformance_pb2 import JSON, JSON_IGNORE_UNKNOWN_PARSING_TEST, PROTOBUF, ConformanceRequest
from conformance.conformance_pb2 import ConformanceResponse as Response

own, strict, lenient, way = sys.argv[1:]
# On the general way the message is field 1 of another, as a group.
START, END = (b"\x0b", b"\x0c") if way == "general" else (b"", b"")


class Backend(grpc.GenericRpcHandler):
    """Keeps each request, and answers with `reply`, or else with the request."""

    request = b""
    reply: bytes | None = None

    def answer(self, request: bytes, _: object) -> bytes:
        self.request = request[len(START) : len(request) - len(END)]
        return request if self.reply is None else START + self.reply + END

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        return grpc.unary_unary_rpc_method_handler(self.answer) if details.method.startswith("/Cases/") else None


def judge(case: ConformanceRequest) -> Response:
    source, target = case.WhichOneof("payload"), case.requested_output_format
    if case.message_type == "conformance.FailureSet":
        return Response(protobuf_payload=b"")
    if (source, target) not in [("json_payload", JSON), ("json_payload", PROTOBUF), ("protobuf_payload", JSON)]:
        return Response(skipped="it has no JSON")
    if "edition_unstable" in case.message_type:
        return Response(skipped="it is in no released edition")
    backend.reply = case.protobuf_payload if source == "protobuf_payload" else None if target == JSON else b""
    gateway = http.client.HTTPConnection(lenient if case.test_category == JSON_IGNORE_UNKNOWN_PARSING_TEST else strict)
    body = case.json_payload if source == "json_payload" else "{}"
    body = body if isinstance(body, bytes) else body.encode()
    gateway.request("POST", f"/{way}/{case.message_type}", body, {"content-type": "application/json"})
    answer = gateway.getresponse()
    text = answer.read().decode()
    match answer.getheader("tidegate-error"):
        case None if answer.status == 200:
            return Response(json_payload=text) if target == JSON else Response(protobuf_payload=backend.request)
        case "JSON_INVALID" | "REPLY_MALFORMED":
            return Response(parse_error=json.loads(text)["message"])
        case "REPLY_NOT_JSON":
            return Response(serialize_error=json.loads(text)["message"])
    return Response(runtime_error=text)


backend = Backend()
server = grpc.server(ThreadPoolExecutor(1), [backend])
server.add_insecure_port(own)
server.start()
while prefix := sys.stdin.buffer.read(4):
    said = judge(ConformanceRequest.FromString(sys.stdin.buffer.read(*struct.unpack("<I", prefix)))).SerializeToString()
    sys.stdout.buffer.write(struct.pack("<I", len(said)) + said)
    sys.stdout.buffer.flush()
