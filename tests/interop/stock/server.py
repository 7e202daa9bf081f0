"""A grpcio server. Its arguments are HOST:PORT, a compression or "none", and whose reflection to have or to imitate."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import extra_pb2
import grpc
import imitations
import notes_pb2
import notes_pb2_grpc
from google.rpc import status_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc
from grpc_status import rpc_status


class Keeper(notes_pb2_grpc.NotesServicer):
    def Keep(self, note: notes_pb2.Note, context: grpc.ServicerContext) -> notes_pb2.Note:
        if note.title in ("extra", "fail"):
            note.attachment.Pack(extra_pb2.Extra(remark="late"))
        if note.title == "fail":
            context.abort_with_status(rpc_status.to_status(status_pb2.Status(code=9, details=[note.attachment])))
        return note


class Log(grpc.ServerInterceptor):
    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], "grpc.RpcMethodHandler[Any, Any] | None"],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "grpc.RpcMethodHandler[Any, Any] | None":
        print(handler_call_details.method, flush=True)
        return continuation(handler_call_details)


address, compression, library = sys.argv[1:]
compressions = {"none": None, "gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
server = grpc.server(ThreadPoolExecutor(8), interceptors=[Log()], compression=compressions[compression])
notes_pb2_grpc.add_NotesServicer_to_server(Keeper(), server)
if library == "python":
    reflection.enable_server_reflection(["stock.Notes"], server)
else:
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(imitations.Reflection(library), server)
server.add_insecure_port(address)
server.start()
server.wait_for_termination()
