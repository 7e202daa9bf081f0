"""`tidegate tap` and the console's page, beside real callers."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

import libraries
import webs
from consoles import MARKUP, click, sign_in, watched
from processes import PATIENCE, TOKEN, eventually

BOOK = {"title": MARKUP, "copies": "9007199254740993", "pin": "s3cret"}
SHOWN = BOOK | {"pin": "[hidden]"}


@pytest.fixture
def page(page):
    yield from watched(page)


def new_token(site, name, scope):
    site.environment["TIDEGATE_SCOPED_TOKENS_FILE"] = "tokens"
    return site.run(site.tidegate, "token", "add", "tokens", name, "--scope", scope).stdout.strip()


@contextmanager
def tapping(site, gateway, *flags, **env):
    argv, pipe = [site.tidegate, "tap", "--endpoint", gateway.address, *flags], subprocess.PIPE
    with subprocess.Popen(argv, env=site.environment | env, stdout=pipe, stderr=pipe, text=True) as tap:
        try:
            assert gateway.address in tap.stderr.readline()
            yield tap
        finally:
            tap.kill()


def create(site, gateway, *headers):
    flags = [f"-H{header}" for header in headers]
    site.run("curl", "-sSf", *flags, "--json", json.dumps(BOOK), f"{gateway.address}/v1/books")


def test_a_durable_call_and_its_delivery_are_shown_with_their_caller(site):
    key = site.run(site.tidegate, "token", "add", "keys", "acme").stdout.strip()
    route = "[[routes]]\nauth = ['partners']\nset_metadata = { x-ours = 's3cret' }"
    gateway = libraries.start(site, f"[auth.partners]\napi_keys = {{ file = 'keys', header = 'x-partner' }}\n{route}")
    with tapping(site, gateway, "--json") as tap, tapping(site, gateway, "--metadata") as plain:
        create(site, gateway, f"x-partner: {key}", "tidegate-durable: wait")
        calls, said = {}, ""
        while [bool(call["code"]) for call in calls.values()] != [True, True]:
            said += (line := tap.stdout.readline())
            part = json.loads(line)
            calls[part["protocol"]] = part | {
                "messages": calls.get(part["protocol"], {}).get("messages", []) + part["messages"]
            }
        assert any(line == f"  > {json.dumps(SHOWN, sort_keys=True, separators=(',', ':'))}\n" for line in plain.stdout)

    assert key not in said and "s3cret" not in said
    assert calls["delivery"]["replica"] and calls["delivery"]["jobId"] == calls["rest"]["jobId"] != ""
    for call in calls.values():
        assert (call["caller"], call["code"]) == ("partners:acme", "OK")
        assert [message["content"] for message in call["messages"]] == [SHOWN, SHOWN]


def test_a_tap_outlasts_a_pager_that_stops_reading(site):
    gateway = libraries.start(site, "[listener_defaults]\nkeepalive_interval = '100ms'\nkeepalive_timeout = '3s'")
    with tapping(site, gateway) as tap:
        for _ in range(4):
            site.run("curl", "-sSf", "--json", json.dumps({"title": "x" * 50_000}), f"{gateway.address}/v1/books")
        # The pipe is full, for longer than two callers last that answer no ping.
        for _ in range(2):
            with socket.create_connection(gateway.address.rsplit(":", 1), PATIENCE) as deaf:
                deaf.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))
                deaf.makefile("rb").read()
        site.run("curl", "-sSf", f"{gateway.address}/v1/shelves/1/books/2")
        assert any("GetBook" in line for line in tap.stdout)


def test_a_type_that_no_service_imports_is_hidden_until_the_back_end_has_described_it(site):
    (site.directory / "api.proto").write_text("""
        syntax = "proto3"; package p; import "google/protobuf/any.proto";
        message M { google.protobuf.Any any = 1; string id = 2; }
        service S { rpc Do(M) returns (M); }
    """)
    (site.directory / "late.proto").write_text('syntax = "proto3"; message Late { string a = 1; }')
    site.run(sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", "-oall", "api.proto", "late.proto")
    gateway = site.up("--backend", site.backend("--descriptors", "all").address)
    (site.directory / "request").write_bytes(b"\n\x0d\n\x06t/Late\x12\x03\n\x01b\x12\x01i")
    with tapping(site, gateway, "--json", "--code", "OK") as tap:

        def reply():
            flags = ["-Hcontent-type: application/proto", "--data-binary", "@request", "-oreply"]
            site.run("curl", "-sSf", *flags, f"{gateway.address}/p.S/Do")
            return json.loads(tap.stdout.readline())["messages"][1]["content"]

        assert reply() == {"any": {"@type": "t/Late", "value": "[hidden]"}, "id": "i"}
        eventually("its fields", lambda: reply() == {"any": {"@type": "t/Late", "a": "b"}, "id": "i"})


def test_a_tap_needs_admin_and_ends_with_its_token(site):
    reader = new_token(site, "reader", "read")
    only_reader, admin = (site.directory / "tokens").read_text(), new_token(site, "ops", "admin")
    gateway = libraries.start(site)
    refused = site.run(
        "env", f"TIDEGATE_TOKEN={reader}", site.tidegate, "tap", "--endpoint", gateway.address, check=False
    )
    assert "admin" in refused.stderr and refused.returncode == 1
    with tapping(site, gateway, TIDEGATE_TOKEN=admin) as tap:
        eventually("the log to name the token", lambda: 'a tap was opened token="ops"' in gateway.log.read_text())
        (site.directory / "tokens").write_text(only_reader)
        assert tap.wait(PATIENCE) == 1 and "UNAUTHENTICATED" in tap.stderr.read()


def test_a_reply_that_cannot_be_converted_is_shown_and_counted_as_its_caller_saw_it(site):
    (site.directory / "echo.proto").write_text("""
        syntax = "proto3"; package test.echo.v1;
        import "google/api/field_behavior.proto"; import "google/protobuf/timestamp.proto";
        message Text { string text = 1 [(google.api.field_behavior) = REQUIRED]; }
        message Time { google.protobuf.Timestamp text = 1; }
        service EchoService { rpc Echo(Text) returns (Time); }
    """)
    config = f"[backends.a]\naddresses = ['{site.backend().address}']\nschema.proto_files = ['echo.proto']"
    gateway = webs.gateway(site, config)
    misspelt = site.run(site.tidegate, "tap", "--endpoint", gateway.address, "--method", "Ecko", check=False)
    assert "did you mean `Echo`" in misspelt.stderr
    with tapping(site, gateway, "--json", "--code", "INTERNAL") as tap:
        page = webs.fetch(site, gateway.address, "/test.echo.v1.EchoService/Echo", "--json", '{"text":"~~~"}')
        assert page.status == 500 and json.loads(tap.stdout.readline())["code"] == "INTERNAL"
    metrics = webs.fetch(site, gateway.address, "/_tidegate/metrics", f"-Hauthorization: Bearer {TOKEN}").text
    assert 'method="Echo",code="INTERNAL"} 1' in metrics and 'method="Echo",code="OK"} 1' not in metrics


def test_the_console_shows_calls_as_they_come(site, page):
    gateway = libraries.start(site)
    sign_in(page, gateway, at="#/tap")
    page.get_by_label("Back end").fill("backend-2")
    click(page, "Start")
    expect(page.get_by_role("status")).to_contain_text("did you mean `backend-1`")
    page.get_by_label("Back end").fill("")
    page.get_by_label("Method").fill("Create*")
    click(page, "Start")
    expect(page.get_by_role("status")).to_contain_text(gateway.address)

    site.run("curl", "-sSf", f"{gateway.address}/v1/shelves/1/books/2")
    create(site, gateway)
    cells = ["library.v1.Library/CreateBookrest", "OK", "127.", "backend-1", f'"pin":"[hidden]","title":"{MARKUP}"']
    expect(page.locator("tbody td")).to_contain_text(cells)
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("main img, main b")).to_have_count(0)
    click(page, "Stop")
    expect(page.get_by_role("status")).to_have_text("Stopped.")
