"""The OpenAPI document, against a validator and against what the gateway really answers."""

import json
import sys

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator, validate

import libraries
from processes import ROOT

THING = {
    "id": "i",
    "int32Value": -1,
    "uint64Value": 7,
    "floatValue": 2.5,
    "doubleValue": 0.5,
    "bytesValue": "AAE",
    "colour": 1,
    "colours": [2],
    "children": [{"numbers": [1]}],
    "counts": {"a": 1},
    "time": "2020-01-01T00:00:00Z",
    "duration": "-1.5s",
    "updateMask": "a.b",
    "wrappedInt": 1,
    "extra": {"a": [None]},
    "anything": None,
    "packed": {"@type": "type.googleapis.com/google.protobuf.Duration", "value": "1s"},
    "alias": "a",
}


def curl(site, gateway, path, *flags):
    return json.loads(site.run("curl", "-sS", *flags, f"http://{gateway.address}{path}").stdout)


def test_the_document_is_valid_and_has_every_method_with_its_comments(site):
    protos = f"addresses = ['{site.backend().address}']\nschema.proto_files = ['{ROOT}/tests/backend/proto']"
    (site.directory / "tidegate.toml").write_text(f"[backends.main]\n{protos}")
    document = curl(site, site.up("--config", "tidegate.toml"), "/_tidegate/openapi.json")
    validate(document, cls=OpenAPIV31SpecValidator)

    paths, schemas = document["paths"], document["components"]["schemas"]
    assert paths["/test.echo.v1.EchoService/Put"]["post"]["description"] == "One reply. Safe to repeat."
    assert schemas["EchoRequest"]["properties"]["text"]["description"] == "Comes back unchanged."
    parameters = {(each.get("in"), each.get("name")) for each in paths["/v1/echo/{text}"]["get"]["parameters"]}
    assert {("path", "text"), ("query", "script.delayMs")} <= parameters and ("query", "text") not in parameters
    assert paths["/tidegate.journal.v1.JournalService/Append"]["post"]["security"] == [{"token": []}]
    assert not [path for path in paths if "internal" in path]
    assert "/v1/owners/{child_name}/things/{id}" in paths
    file_name = Draft202012Validator(paths["/v1/files/{name}"]["get"]["parameters"][0]["schema"])
    assert [file_name.is_valid(name) for name in ["a b.txt", "a/b", "a@b"]] == [True, False, True]


@pytest.mark.parametrize("option", ["", "use_proto_names = true", "emit_default_values = true"])
def test_replies_and_errors_fit_their_schemas(site, option):
    (site.directory / "tidegate.toml").write_text(f"[http]\n{option}")
    gateway = site.serve("gateway", "--config", "tidegate.toml", "--backend", site.backend().address)
    document = curl(site, gateway, "/_tidegate/openapi.json")
    components = document["components"]
    for name in ["Thing", "Status"]:
        components["schemas"][name]["additionalProperties"] = False

    def check(value, response):
        schema = response["content"]["application/json"]["schema"]
        Draft202012Validator({**schema, "components": components}).validate(value)

    reply = curl(site, gateway, "/v1/things", "--fail", "-d", json.dumps(THING))
    check(reply, document["paths"]["/v1/things"]["post"]["responses"]["200"])
    check(curl(site, gateway, "/v1/things", "-d", "{"), components["responses"]["Error"])


PUBLISHED = """
[http.openapi]
title = "Library"
version = "2.1"
servers = ["https://api.example.com/"]

[[listeners]]
address = "{public}"
serves = ["backends", "http", "reflection"]

[auth.partners]
api_keys = {{ file = "keys" }}

[[routes]]
method = "Burn"
allow = []

[[routes]]
method = "Get*"
open = true
durable = "off"

[[routes]]
auth = ["partners"]
"""
CLIENT = """
import sys
from library_client import AuthenticatedClient
from library_client.api.library import library_create_book, library_get_book, library_update_book
from library_client.models import Book, TidegateDurability

client = AuthenticatedClient(sys.argv[1], sys.argv[2], prefix="", auth_header_name="x-api-key")
book = Book(title="Tides", copies="9007199254740993")
assert library_create_book.sync(client=client, body=book) == book
assert library_get_book.sync("a b", "a+b@c:d", client=client).name == "shelves/a b/books/a+b@c:d"
assert library_update_book.sync("1", "2", client=client, body=Book(isbn="3")).update_mask == "isbn"
accepted = library_create_book.sync_detailed(client=client, body=book, tidegate_durable=TidegateDurability.ASYNC)
print(accepted.status_code.value, accepted.headers["location"])
"""


@pytest.fixture
def published(site):
    """The address of a public listener, and a key for it."""
    public, key = site.address(), site.run(site.tidegate, "token", "add", "keys", "acme").stdout.strip()
    libraries.start(site, PUBLISHED.format(public=public))
    return public, key


def test_a_listener_describes_what_its_callers_may_call_and_how(site, published):
    def fetch(query=""):
        return json.loads(site.run("curl", "-sS", f"{published[0]}/_tidegate/openapi.json{query}").stdout)

    services = {"Library", "Staff", "CallService", "HandshakeService", "Health"}
    assert {tag["name"] for tag in fetch()["tags"] if "Reflection" not in tag["name"]} == services
    assert "did you mean `library.v1.Staff`" in fetch("?service=library.v1.Staf")["message"]
    document = fetch("?service=library.*.Library")
    validate(document, cls=OpenAPIV31SpecValidator)
    assert (document["info"], document["servers"]) == (
        {"title": "Library", "version": "2.1"},
        [{"url": "https://api.example.com"}],
    )
    operations = {it["operationId"]: it for path in document["paths"].values() for it in path.values()}
    with_rules = [f"Library_{verb}Book{way}" for verb in ["Get", "Create", "Update"] for way in ["", "Rpc"]]
    assert set(operations) == {*with_rules, "Library_Lend"}

    get, create = operations["Library_GetBook"], operations["Library_CreateBook"]
    assert "security" not in get and "202" not in get["responses"] and "202" in create["responses"]
    assert create["security"] == [{"partners": []}] and operations["Library_Lend"]["deprecated"]
    assert document["components"]["securitySchemes"] == {
        "partners": {"type": "apiKey", "in": "header", "name": "x-api-key"}
    }
    schemas = document["components"]["schemas"]
    # A reply or a PATCH may lack the title.
    assert create["requestBody"]["content"]["application/json"]["schema"]["required"] == ["title"]
    assert "required" not in schemas["Book"] and schemas["LendRequest"]["required"] == ["name"]
    book = schemas["Book"]["properties"]
    assert book["added"]["readOnly"] and book["isbn"]["deprecated"] and book["copies"]["pattern"] == "^-?[0-9]{1,19}$"


def test_a_generated_client_calls_the_service(site, published):
    url = f"http://{published[0]}"
    generate = ["openapi-python-client", "generate", "--meta", "none", "--fail-on-warning"]
    site.run(*generate, "--url", f"{url}/_tidegate/openapi.json?service=library.*,tidegate.calls.*")
    assert site.run(sys.executable, "-c", CLIENT, url, published[1]).stdout.startswith("202 /tidegate/v1/calls/")


def test_schemathesis_gets_no_server_error_and_no_answer_outside_the_document(site, published):
    url = f"http://{published[0]}"
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    flags = [
        "--url",
        url,
        "--checks",
        checks,
        "--seed",
        "1",
        "--max-examples",
        "40",
        "--header",
        f"x-api-key: {published[1]}",
    ]
    said = site.run("schemathesis", "run", f"{url}/_tidegate/openapi.json?service=library.*", *flags).stdout
    assert "Tested: 8" in said, said
