"""Rules on a JWT's claims, and one authorization server behind both Envoy and Tidegate."""

import json
import sys
import time
from pathlib import Path

import grpc
import jwt
import pytest

import proxies
from processes import PATIENCE, TOKEN, TOOLS, eventually
from webs import application, backend, fetch, gateway, route, status

ECHO = "/test.echo.v1.EchoService/Echo"
SHOW = ["--json", '{"script":{"echoMetadata":true}}']
SECRET = "0123456789abcdef" * 2
WHO = ["alice", "", "mallory", "greedy", "visitor"]


@pytest.fixture
def authorizer(site):
    address, script = site.address(), Path(__file__).with_name("authorization_server.py")
    return site.start(address, sys.executable, script, address, env={"PYTHONPATH": str(TOOLS / "envoy-stubs")})


def external(authorizer, more="timeout = '60s'"):
    return f"[auth.policy.external]\naddress = '{authorizer.address}'\n{more}\n[[routes]]\nauth = ['policy']\n"


def envoy(site, authorizer, to):
    service = {"google_grpc": {"target_uri": authorizer.address, "stat_prefix": "policy"}, "timeout": "60s"}
    check = proxies.typed("filters.http.ext_authz.v3.ExtAuthz", transport_api_version="V3", grpc_service=service)
    return proxies.envoy(site, to.address, {"name": "policy", "typed_config": check})


def test_grpc_calls_get_the_same_decisions_as_behind_envoy(site, authorizer):
    echo = site.backend()

    def outcome(server, who):
        with grpc.insecure_channel(server.address, [("grpc.default_authority", "shop.test")]) as channel:
            metadata = [("x-who", who), ("x-user", "forged")]
            try:
                _, call = channel.unary_unary(ECHO).with_call(b"", PATIENCE, metadata)
            except grpc.RpcError as error:
                told = dict(error.initial_metadata() + error.trailing_metadata())
                page = [told.get(name) for name in ["www-authenticate", "retry-after", "location"]]
                return error.code(), who in ["", "greedy"] and error.details(), page
        calls = site.run("grpcurl", "-plaintext", echo.address, "test.echo.v1.EchoService/ListCalls").stdout
        told = [it for it in json.loads(calls)["calls"] if it["path"] == ECHO][-1]["metadata"]
        return dict(call.initial_metadata())["x-checked"], [told.get(name) for name in ["x-user", "x-who", "x-asked"]]

    ours, theirs = gateway(site, external(authorizer), "--backend", echo.address), envoy(site, authorizer, echo)
    outcomes = [outcome(ours, who) for who in WHO]
    assert outcomes == [outcome(theirs, who) for who in WHO]
    assert outcomes[0][1][:2] == ["alice", None] and outcomes[1][:2] == (grpc.StatusCode.UNAUTHENTICATED, "sign in")


def test_web_requests_get_the_same_decisions_as_behind_envoy(site, authorizer):
    app = application(site)

    def outcome(server, who):
        page = fetch(site, server.address, "/a?key=1&b=2", "-Hhost: shop.test", f"-Hx-who: {who}", "-Hx-user: forged")
        said = [page.headers.get(name) for name in ["www-authenticate", "retry-after", "location", "x-checked"]]
        if page.status != 200:
            return page.status, said, page.text
        return (
            200,
            said,
            page.json()["query"],
            [page.json()["headers"].get(it) for it in ["x-user", "x-who", "x-asked"]],
        )

    ours = gateway(site, backend(app) + external(authorizer) + route("/*", "auth = ['policy']"))
    theirs = envoy(site, authorizer, app)
    outcomes = [outcome(ours, who) for who in WHO]
    assert outcomes == [outcome(theirs, who) for who in WHO]
    assert [outcome[0] for outcome in outcomes] == [200, 401, 403, 429, 302]


def test_a_denial_comes_in_the_callers_protocol_and_a_named_caller_owns_its_durable_call(site, authorizer):
    config = external(authorizer, "timeout = '60s'\ncaller_header = 'x-user'") + "deny = [{ caller = 'policy:eve' }]"
    server = gateway(site, config, "--backend", site.backend().address, start=site.up)

    def call(who, *flags, path=ECHO):
        return fetch(site, server.address, path, f"-Hx-who: {who}", *flags)

    assert [call(who, *SHOW).status for who in [*WHO, "eve"]] == [200, 401, 403, 429, 302, 403]
    assert call("visitor", *SHOW).headers["location"] == "https://login.test/"
    connect = call("", *SHOW, "-Hconnect-protocol-version: 1")
    assert (connect.status, json.loads(connect.text)["code"]) == (401, "unauthenticated")
    web = call("mallory", "-Hcontent-type: application/grpc-web", "-d", "", "-oreply")
    assert web.headers.get("grpc-status") == "7" or b"grpc-status: 7" in (site.directory / "reply").read_bytes()

    durable = call("alice", *SHOW, "-Htidegate-durable: wait", f"-Hauthorization: Bearer {TOKEN}")
    told = durable.json()["metadata"]
    assert (told["tidegate-caller"], told["x-user"], told["x-bearer"]) == ("policy:alice", "alice", "-")
    result = f"/tidegate/v1/calls/{durable.headers['tidegate-job']}"
    assert [call(who, path=result).status for who in ["alice", "bob", ""]] == [200, 403, 401]


def test_no_answer_is_a_refusal(site, authorizer):
    server = gateway(
        site, backend(app := application(site)) + external(authorizer, "") + route("/*", "auth = ['policy']")
    )
    for who in ["slow", "crash"]:
        page = fetch(site, server.address, "/", f"-Hx-who: {who}")
        assert (page.status, page.headers["tidegate-error"]) == (503, "AUTHORIZATION_UNAVAILABLE")
        assert "secret" not in page.text
    assert "a secret cause" in status(site, server)
    authorizer.kill()
    assert fetch(site, server.address, "/", "-Hx-who: alice").status == 503
    assert fetch(site, app.address, "/seen").json() == []


def test_claims_are_judged_and_passed_on_and_cannot_be_forged(site):
    (site.directory / "secret").write_text(SECRET)
    config = f"""
[auth.users.jwt]
issuer = 'i'
audiences = ['a']
secret_file = 'secret'
claims_to_metadata = {{ tenant = 'x-tenant', 'realm.roles' = 'x-roles' }}
[[routes]]
method = 'Put'
open = true
[[routes]]
auth = ['users']
allow = [{{ claims = {{ scope = 'orders.write' }} }}]
deny = [{{ claims = {{ 'realm.roles' = 'banned' }} }}]
{backend(application(site))}{route("/app", "auth = ['users']")}"""
    server = gateway(site, config, "--backend", site.backend().address, start=site.up)
    eventually("its schema", lambda: "EchoService" in status(site, server))

    def call(*flags, path=ECHO, **claims):
        token = jwt.encode({"iss": "i", "aud": "a", "sub": "s", "exp": time.time() + 600} | claims, SECRET)
        forged = ["-Hx-tenant: forged", "-Hx_tenant: forged", "-Hx.tenant: forged", "-Hx-roles: forged"]
        return fetch(site, server.address, path, f"-Hauthorization: Bearer {token}", *forged, *SHOW, *flags)

    writer = {"scope": "orders.read orders.write"}
    refused = [{}, {"scope": "orders.writer"}, writer | {"realm": {"roles": ["a", "banned"]}}]
    assert [call(**claims).status for claims in refused] == [403] * 3
    for flags in [[], ["-Htidegate-durable: wait"]]:
        told = call(*flags, **writer, tenant="acme").json()["metadata"]
        assert told["x-tenant"] == "acme" and "forged" not in json.dumps(told)
    keyed = ["-Htidegate-durable: wait", "-Hidempotency-key: k"]
    assert [call(*keyed, **writer, tenant=tenant).status for tenant in "aba"] == [200, 403, 200]
    assert "forged" not in call(path=ECHO.replace("/Echo", "/Put")).text
    told = call(path="/app", realm={"roles": ["a", "b"]}).json()["headers"]
    assert (told["x-roles"], told["tidegate-caller"]) == ("a,b", "users:s") and "forged" not in json.dumps(told)
