"""Editions' features, with Python's protobuf as the judge of both the bytes and the JSON."""

import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import urlopen

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha import reflection

from processes import eventually

SOURCE = """
edition = "{edition}";
package late;
{options}
service Notes {{ rpc Keep(Note) returns (Note); }}
enum Open {{ option features.enum_type = OPEN; NONE = 0; SOME = 1; }}
enum Closed {{ option features.enum_type = CLOSED; SEVEN = 7; ZERO = 0; }}
message Note {{
  int32 usual = 1;
  int32 implicit = 2 [features.field_presence = IMPLICIT];
  string explicit = 3 [features.field_presence = EXPLICIT];
  repeated sint64 list = 4;
  repeated sint64 expanded = 5 [features.repeated_field_encoding = EXPANDED];
  repeated Open packed = 6 [features.repeated_field_encoding = PACKED];
  Note child = 7;
  repeated Note delimited = 8 [features.message_encoding = DELIMITED];
  map<string, Note> by_name = 9;
  Closed closed = 10 [features.field_presence = EXPLICIT];
  oneof choice {{ bool left = 11; Note right = 12; }}
}}
"""
OTHER_DEFAULTS = """
option features.field_presence = IMPLICIT;
option features.repeated_field_encoding = EXPANDED;
option features.message_encoding = DELIMITED;
"""


def random_note(chance, depth=0):
    def numbers():
        return [chance.choice([0, -1, 2**62]) for _ in range(chance.randrange(3))]

    fields = {
        **{name: chance.choice([0, 5]) for name in ["usual", "implicit"]},
        **{"explicit": chance.choice(["", "é"]), "list": numbers(), "expanded": numbers(), "packed": [1, 0, 9]},
        **{"closed": chance.choice(["SEVEN", "ZERO"]), "left": False},
    }
    if depth < 2:
        fields |= {"child": random_note(chance, 2), "delimited": [random_note(chance, depth + 1), {}]}
        fields |= {"byName": {"a": random_note(chance, 2)}}
    return dict(chance.sample(sorted(fields.items()), 4))


class Notes(grpc.GenericRpcHandler):
    def keep(self, request, _):
        self.request = request
        return request

    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(self.keep) if details.method == "/late.Notes/Keep" else None


def post(gateway, note):
    try:
        return json.load(urlopen(f"http://{gateway.address}/late.Notes/Keep", json.dumps(note).encode()))
    except HTTPError as error:
        return json.load(error)


@pytest.mark.parametrize("source", ["reflection", "descriptor set"])
@pytest.mark.parametrize(
    "edition, options", [("2023", ""), ("2023", OTHER_DEFAULTS), ("2024", ""), ("2024", OTHER_DEFAULTS)]
)
def test_each_feature_is_honoured(site, request, source, edition, options):
    (site.directory / "late.proto").write_text(SOURCE.format(edition=edition, options=options))
    address, config = site.address(), site.directory / "tidegate.toml"
    config.write_text(f"[backends.late]\naddresses = ['{address}']\nschema.proto_files = ['late.proto']")
    command = re.search("running: protoc (.*)", site.run(site.tidegate, "check", config, check=False).stderr)[1]
    site.run(sys.executable, "-m", "grpc_tools.protoc", *command.split())
    given = "schema.descriptor_set = 'api.binpb'" if source == "descriptor set" else ""
    config.write_text(f"[backends.late]\naddresses = ['{address}']\n{given}")

    pool, notes = descriptor_pool.DescriptorPool(), Notes()
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString((site.directory / "api.binpb").read_bytes()).file[0])
    note_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("late.Note"))
    server = grpc.server(ThreadPoolExecutor(2), [notes])
    reflection.enable_server_reflection(["late.Notes"] if source == "reflection" else [], server, pool)
    server.add_insecure_port(address)
    server.start()
    request.addfinalizer(lambda: server.stop(None))
    gateway = site.serve("gateway", "--config", config)
    eventually("its schema", lambda: post(gateway, {}) == {})

    chance = random.Random(1)
    for sent in (random_note(chance) for _ in range(200)):
        note = json_format.ParseDict(sent, note_class())
        assert post(gateway, sent) == json_format.MessageToDict(note)
        assert notes.request == note.SerializeToString(), sent
    assert "late.Closed has no value" in post(gateway, {"closed": 1})["message"]
