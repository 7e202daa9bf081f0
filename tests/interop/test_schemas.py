"""Schemas from reflection and from `.proto` files, as grpcurl and curl see them."""

import base64
import json
import sys

import pytest

from processes import TOOLS, eventually

TYPES = "syntax = 'proto3'; package {package}; message Note {{ string {field} = 1; }}"
API = "syntax = 'proto3'; package {package}; import 'types.proto'; service Notes {{ rpc Keep(Note) returns (Note); }}"
REFLECTION = "grpc.reflection.{}.ServerReflection/ServerReflectionInfo"


def notes_backend(site, package, field, *flags, address=None):
    """A mirror whose files have the same names as those of every other."""
    (site.directory / package).mkdir(exist_ok=True)
    for name, text in [("types.proto", TYPES), ("api.proto", API)]:
        (site.directory / package / name).write_text(text.format(package=package, field=field))
    output = ["--include_imports", f"--descriptor_set_out={package}.binpb"]
    site.run(sys.executable, "-m", "grpc_tools.protoc", f"-I{package}", *output, "api.proto")
    return site.backend("--descriptors", f"{package}.binpb", *flags, address=address)


def grpcurl(site, gateway, *arguments, data=None):
    flags = [] if data is None else ["-d", json.dumps(data)]
    return site.run("grpcurl", "-plaintext", *flags, gateway.address, *arguments).stdout


def post(site, gateway, path, message):
    return json.loads(site.run("curl", "-sS", "-d", json.dumps(message), f"http://{gateway.address}{path}").stdout)


def test_back_ends_with_either_reflection_are_listed_together_and_one_may_stop(site):
    new = notes_backend(site, "new", "title", "--reflection", "v1")
    old = notes_backend(site, "old", "body", "--reflection", "v1alpha")
    gateway = site.serve("gateway", "--backend", new.address, "--backend", old.address)
    eventually("both services", lambda: {"new.Notes", "old.Notes"} <= set(grpcurl(site, gateway, "list").split()))
    for version in ["v1", "v1alpha"]:
        answer = json.loads(grpcurl(site, gateway, REFLECTION.format(version), data={"list_services": ""}))
        assert {"new.Notes", "old.Notes"} <= {each["name"] for each in answer["listServicesResponse"]["service"]}
    everything = grpcurl(site, gateway, "describe")
    assert "rpc Keep ( .new.Note )" in everything and "rpc Keep ( .old.Note )" in everything

    new.kill()
    assert "old.Notes" in grpcurl(site, gateway, "list").split()
    assert json.loads(grpcurl(site, gateway, "old.Notes/Keep", data={"body": "b"})) == {"body": "b"}
    assert post(site, gateway, "/new.Notes/Keep", {"title": "t"})["code"] == 14


def test_different_files_under_one_name_are_both_described_and_called(site):
    fields = {"first": "title", "second": "body"}
    backends = [notes_backend(site, package, field).address for package, field in fields.items()]
    gateway = site.serve("gateway", "--backend", backends[0], "--backend", backends[1])
    eventually("both services", lambda: grpcurl(site, gateway, "list").count(".Notes") == 2)
    assert grpcurl(site, gateway, "describe").count("rpc Keep") == 2
    for package, field in fields.items():
        assert f"string {field} = 1;" in grpcurl(site, gateway, "describe", f"{package}.Note")
        assert json.loads(grpcurl(site, gateway, f"{package}.Notes/Keep", data={field: "x"})) == {field: "x"}
        assert post(site, gateway, f"/{package}.Notes/Keep", {field: "x"}) == {field: "x"}


def test_json_stops_at_a_release_behind_haproxy_that_reuses_a_number(site):
    old, front = notes_backend(site, "notes", "title"), site.address()
    (site.directory / "haproxy.cfg").write_text(
        "defaults\n mode http\n timeout connect 60s\n timeout client 10m\n timeout server 10m\n"
        f"listen front\n bind {front} proto h2\n server notes {old.address} proto h2\n"
    )
    site.start(front, "haproxy", "-db", "-f", "haproxy.cfg")
    # No regular fetch comes while the test waits.
    (site.directory / "a.toml").write_text(f"[backends.notes]\naddresses = ['{front}']\nschema.interval = '3m'")
    gateway, note = site.serve("gateway", "--config", "a.toml"), {"title": "t"}
    eventually("its schema", lambda: post(site, gateway, "/notes.Notes/Keep", note) == note)

    old.kill()
    notes_backend(site, "notes", "body", address=old.address)
    eventually("a refusal", lambda: "schemas that disagree" in str(post(site, gateway, "/notes.Notes/Keep", note)))


@pytest.fixture
def etcd_gateway(site):
    sources = TOOLS / "etcd-sources"
    (site.directory / "tidegate.toml").write_text(f"""
[backends.etcd]
addresses = ["{site.etcd().address}"]
schema.proto_files = ["{sources}/go.etcd.io/etcd/etcdserver/etcdserverpb/rpc.proto"]
schema.import_paths = ["{sources}/go.etcd.io", "{sources}/github.com/gogo/protobuf"]
""")
    gateway = site.serve("gateway", "--config", "tidegate.toml")
    eventually("etcd to answer", lambda: "header" in post(site, gateway, "/v3/kv/range", {"key": "AA=="}))
    return gateway


def test_etcd_answers_json_given_its_proto_files(site, etcd_gateway):
    key, value = (base64.b64encode(text).decode() for text in [b"colour", b"blue"])
    revision = post(site, etcd_gateway, "/v3/kv/put", {"key": key, "value": value})["header"]["revision"]
    pair = {"key": key, "value": value, "version": "1", "createRevision": revision, "modRevision": revision}
    assert post(site, etcd_gateway, "/etcdserverpb.KV/Range", {"key": key, "sort_order": "ASCEND"})["kvs"] == [pair]
    assert json.loads(grpcurl(site, etcd_gateway, "etcdserverpb.KV/Range", data={"key": key}))["count"] == "1"

    unchanged = {"key": key, "target": "VALUE", "value": value}
    transaction = {"compare": [unchanged], "success": [{"requestDeleteRange": {"key": key}}]}
    outcome = post(site, etcd_gateway, "/v3/kv/txn", transaction)
    assert outcome["succeeded"] and outcome["responses"][0]["responseDeleteRange"]["deleted"] == "1"
    error = post(site, etcd_gateway, "/v3/kv/put", {})
    assert error == {"code": 3, "message": "etcdserver: key is not provided"}
