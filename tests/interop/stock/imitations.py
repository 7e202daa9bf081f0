"""The reflection of libraries that cannot be installed here, with their habits."""

from collections.abc import Iterator
from pathlib import Path

import extra_pb2
import notes_pb2
from google.protobuf import any_pb2, timestamp_pb2
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from grpc_reflection.v1alpha import reflection_pb2_grpc
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

NOT_FOUND = 5


def shorten(message: DescriptorProto) -> None:
    for field in message.field:
        field.ClearField("json_name")
        if field.type_name:
            field.type_name = field.type_name.lstrip(".").removeprefix("stock.").removeprefix("Note.")
    for nested in message.nested_type:
        shorten(nested)


def files_of(library: str) -> list[FileDescriptorProto]:
    modules = [notes_pb2, extra_pb2, any_pb2, timestamp_pb2]
    notes, extra, any_, timestamp = files = [
        FileDescriptorProto.FromString(it.DESCRIPTOR.serialized_pb) for it in modules
    ]
    if library == "node":
        # One file for each package, with no imports, and with type names that are relative.
        any_.message_type.extend(timestamp.message_type)
        notes.name, extra.name, any_.name = "stock.proto", "stock_more.proto", "google_protobuf.proto"
        del notes.dependency[:]
        for message in notes.message_type:
            shorten(message)
        notes.service[0].method[0].input_type = notes.service[0].method[0].output_type = "Note"
        return [notes, extra, any_]
    if library == "c#":
        # A file is named by its place in its project, which is not how another project imports it.
        lines = FileDescriptorProto(name="Protos/lines.proto", package="stock", syntax="proto3")
        lines.message_type.append(notes.message_type.pop())
        notes.dependency.append("lines.proto")
        return [*files, lines]
    # Later releases of grpc-go send this for a file of options that the program was built without.
    notes.dependency.append("gogoproto/gogo.proto")
    return [*files, FileDescriptorProto(name="gogoproto/gogo.proto", syntax="<unknown:0>")]


class Reflection(reflection_pb2_grpc.ServerReflectionServicer):
    def __init__(self, library: str) -> None:
        self.files = files_of(library)
        self.sends_all = library == "node"

    def ServerReflectionInfo(
        self, requests: Iterator[ServerReflectionRequest], _: object
    ) -> Iterator[ServerReflectionResponse]:
        for request in requests:
            if request.file_containing_symbol == "stock.more.Extra" and Path("failing").exists():
                raise RuntimeError("reflection fails for now")
            found = [file for file in self.files if self.is_asked_for(file, request)]
            if request.HasField("list_services"):
                yield ServerReflectionResponse(list_services_response={"service": [{"name": "stock.Notes"}]})
            elif found:
                sent = [file.SerializeToString() for file in (self.files if self.sends_all else found)]
                yield ServerReflectionResponse(file_descriptor_response={"file_descriptor_proto": sent})
            else:
                yield ServerReflectionResponse(error_response={"error_code": NOT_FOUND})

    @staticmethod
    def is_asked_for(file: FileDescriptorProto, request: ServerReflectionRequest) -> bool:
        symbols = [f"{file.package}.{it.name}" for it in [*file.message_type, *file.service]]
        return file.name == request.file_by_filename or request.file_containing_symbol in symbols
