"""Who a client is, behind a real HAProxy and with none."""

import json
from types import SimpleNamespace

import pytest

from processes import TOKEN, eventually
from webs import application, backend, exchange, fetch, gateway, route, status

BALANCER, ALICE, BOB = "127.9.9.9", "127.8.0.1", "127.8.0.2"
SHOW = ["--json", '{"script":{"echoMetadata":true}}']
FORGED = [
    f"-H{name}: 10.1.1.1"
    for name in ["x-forwarded-for", "x_forwarded_for", "tidegate-client-address", "x-real-ip", "forwarded"]
]


def haproxy(site, server, how):
    address, mode = site.address(), "mode http\n option forwardfor" if how == "x-forwarded-for" else "mode tcp"
    header = "" if how == "x-forwarded-for" else how
    (site.directory / "haproxy.cfg").write_text(
        "defaults\n timeout connect 60s\n timeout client 60s\n timeout server 60s\n"
        f"listen front\n bind {address}\n {mode}\n server gateway {server.address} source {BALANCER} {header}\n"
    )
    return site.start(address, "haproxy", "-db", "-f", "haproxy.cfg")


def trusting(proxy_protocol):
    return f"[listener_defaults]\ntrusted_proxies = ['{BALANCER}']\nproxy_protocol = {json.dumps(proxy_protocol)}\n"


@pytest.mark.parametrize("how", ["send-proxy", "send-proxy-v2", "x-forwarded-for"])
def test_each_client_behind_haproxy_has_its_own_limit_and_cannot_choose_its_address(site, how):
    limit = "caller_rate_limit = { calls = 2, per = '1h' }"
    config = (
        trusting(how != "x-forwarded-for") + backend(application(site)) + route("/app", limit) + f"[[routes]]\n{limit}"
    )
    server = gateway(site, config, "--backend", site.backend().address)
    front = haproxy(site, server, how)
    for client, way in [(ALICE, front), (BOB, front), ("127.8.0.3", server)]:
        for path, flags, field in [("/v1/echo", SHOW, "metadata"), ("/app", [], "headers")]:
            pages = [fetch(site, way.address, path, "--interface", client, *flags, *FORGED) for _ in range(3)]
            assert [page.status for page in pages] == [200, 200, 429]
            told = pages[0].json()[field]
            assert told["tidegate-client-address"] == client
            if how == "x-forwarded-for" and way is front:
                assert told["x-forwarded-for"] == f"10.1.1.1, {client}, {BALANCER}" and "x_forwarded_for" not in told
            else:
                assert told["x-forwarded-for"] == client and "10.1.1.1" not in json.dumps(told)


def test_a_proxy_header_counts_only_from_a_trusted_peer_and_only_if_it_is_sound(site):
    site.run(site.tidegate, "certificate", "node", "--host", site.host)
    secure = SimpleNamespace(address=site.address())
    tls = f"[[listeners]]\naddress = '{secure.address}'\ntls = {{ cert = 'tls/node.pem', key = 'tls/node.key' }}\n"
    server = gateway(site, trusting(True) + tls + backend(application(site)) + route("/*"))
    request, header = b"GET /a HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n", b"PROXY TCP6 2001:db8::1 ::1 5 6\r\n"
    assert exchange(server, header + request, ALICE).startswith(b"HTTP/1.1 400")
    for start in [b"", b"PROXY TCP4 nonsense\r\n", b"PROXY " + b"1" * 200, b"\r\n\r\n\0\r\nQUIT\n\xff\xff\0\0"]:
        assert exchange(server, start + request, BALANCER) == b""
    assert fetch(site, server.address, "/seen").json() == [] and "PROXY header" in server.log.read_text()
    assert b'"tidegate-client-address": "2001:db8::1"' in exchange(server, header + request, BALANCER)

    front = haproxy(site, secure, "send-proxy-v2")
    told = fetch(site, f"https://{front.address}", "/", "--interface", ALICE, "--cacert", "tls/ca.pem").json()[
        "headers"
    ]
    assert (told["tidegate-client-address"], told["x-forwarded-proto"]) == (ALICE, "https")


def test_rules_the_log_and_deliveries_have_the_clients_address(site):
    rules = f"[[routes]]\nallow = [{{ address = '127.8.0.0/24' }}]\ndeny = [{{ address = '{BOB}' }}]"
    config = "[observability]\naccess_log = 'access.log'\n" + trusting(False) + rules
    server = gateway(site, config, "--backend", site.backend().address, start=site.up)
    assert "allow * from 127.8.0.0/24" in status(site, server)

    def call(client, *flags, path="/v1/echo"):
        return fetch(site, server.address, path, "--interface", BALANCER, f"-Hx-forwarded-for: {client}", *flags)

    assert [call(client, *SHOW).status for client in [ALICE, BOB, "10.0.0.1"]] == [200, 403, 403]
    assert fetch(site, server.address, "/v1/echo", f"-Hx-forwarded-for: {ALICE}", *SHOW).status == 403
    durable = call(ALICE, *SHOW, "-Htidegate-durable: wait")
    assert durable.json()["metadata"]["tidegate-client-address"] == ALICE
    result = f"/tidegate/v1/calls/{durable.headers['tidegate-job']}"
    assert [call(client, path=result).status for client in [ALICE, BOB]] == [200, 403]
    eventually("the log", lambda: f'"client":"{BOB}"' in (site.directory / "access.log").read_text())

    step = {"call": {"method": "/test.echo.v1.EchoService/Echo", "jsonBody": "{}"}}
    job = ["--json", json.dumps({"tasks": [step]}), f"-Hauthorization: Bearer {TOKEN}"]
    assert [call(client, *job, path="/tidegate/v1/jobs").status for client in [ALICE, BOB]] == [200, 403]
