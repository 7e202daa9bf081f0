"""The OpenAPI document, against a validator and against what the gateway really answers."""

import json

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator, validate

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
    assert schemas["test.echo.v1.EchoRequest"]["properties"]["text"]["description"] == "Comes back unchanged."
    parameters = {(each["in"], each["name"]) for each in paths["/v1/echo/{text}"]["get"]["parameters"]}
    assert {("path", "text"), ("query", "script.delayMs")} <= parameters and ("query", "text") not in parameters
    assert paths["/tidegate.journal.v1.JournalService/Append"]["post"]["security"] == [{"token": []}]
    assert not [path for path in paths if "internal" in path]


@pytest.mark.parametrize("option", ["", "use_proto_names = true", "emit_default_values = true"])
def test_replies_and_errors_fit_their_schemas(site, option):
    (site.directory / "tidegate.toml").write_text(f"[http]\n{option}")
    gateway = site.serve("gateway", "--config", "tidegate.toml", "--backend", site.backend().address)
    document = curl(site, gateway, "/_tidegate/openapi.json")
    components = document["components"]
    for name in ["test.mirror.v1.Thing", "google.rpc.Status"]:
        components["schemas"][name]["additionalProperties"] = False

    def check(value, response):
        schema = response["content"]["application/json"]["schema"]
        Draft202012Validator({**schema, "components": components}).validate(value)

    reply = curl(site, gateway, "/v1/things", "--fail", "-d", json.dumps(THING))
    check(reply, document["paths"]["/v1/things"]["post"]["responses"]["200"])
    check(curl(site, gateway, "/v1/things", "-d", "{"), components["responses"]["Error"])
