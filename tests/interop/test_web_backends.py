"""Web back ends: a real server, and one that misbehaves, behind real clients."""

import hashlib
import json
import os
import re
import select
import socketserver
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect as open_socket

import proxies
from processes import TOKEN, eventually
from webs import application, backend, connect, exchange, fetch, gateway, read_until, route, status

H2 = "--http2-prior-knowledge"


@contextmanager
def scripted(site, answer):
    """A server that gives each request's head to `answer`, and closes the connection if that returns nothing."""
    heads = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while head := b"".join(iter(lambda: self.rfile.readline().rstrip(b"\r\n"), b"")):
                heads.append(head.split(b" HTTP")[0].decode())
                if not (reply := answer(heads[-1])):
                    return
                self.wfile.write(reply)
                if b"broken" in head:
                    return

    address = site.address()
    with socketserver.ThreadingTCPServer((site.host, int(address.split(":")[1])), Handler) as server:
        server.daemon_threads, server.block_on_close = True, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(address=address, heads=heads)
        server.shutdown()


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("protocol", ["http", "http2"])
def test_bodies_headers_and_websockets_pass_both_ways(site, protocol, tls):
    site.run(site.tidegate, "certificate", "node", "--host", site.host)
    app = application(site, "app", *(["--certfile=tls/node.pem", "--keyfile=tls/node.key"] if tls else []))
    web = backend(app, protocol=protocol, more="tls.ca = 'tls/ca.pem'" if tls else "")
    server = gateway(site, web + route("/app/*", "strip_prefix = '/app'"))
    (site.directory / "upload").write_bytes(upload := os.urandom(5 << 20))

    for version in ["--http1.1", H2]:
        sent = ["-Hcookie: a=1", "-Hcookie: b=2", f"-Hauthorization: Bearer {TOKEN}", "-Hproxy: x"]
        sent += ["-Htidegate.caller: forged", "-Hx.forwarded.for: forged"]
        sent += ["-Hconnection: x-hop", "-Hx-hop: 1", "-Hupgrade: h2c"] if version != H2 else []
        page = fetch(site, server.address, "/app/a%20b?q=%2f", version, *sent)
        arrived = page.json()
        headers = arrived["headers"]
        assert (arrived["path"], arrived["query"]) == ("/a%20b", "q=%2f")
        assert arrived["version"] == {"http": "1.1", "http2": "2"}[protocol]
        assert headers["host"] == headers["x-forwarded-host"] == server.address
        assert (headers["x-forwarded-proto"], headers["x-forwarded-prefix"]) == ("http", "/app")
        assert not {"x-hop", "upgrade", "connection", "authorization", "proxy", "transfer-encoding"} & set(headers)
        assert "forged" not in headers.values()
        assert version != H2 or headers["cookie"] == "a=1; b=2"
        assert page.headers["set-cookie"] == "a=1|b=2" and "content-security-policy" not in page.headers

        for framing in [["--data-binary", "@upload"], ["-Tupload", "-Htransfer-encoding: chunked", "-XGET"]]:
            arrived = fetch(site, server.address, "/app/up", version, *framing).json()
            assert arrived["sha256"] == hashlib.sha256(upload).hexdigest()
        assert fetch(site, server.address, "/app/bytes?5000000", version).text == "x" * 5_000_000
        assert fetch(site, server.address, "/app/bytes?7", version, "--head").headers["content-length"] == "7"
        assert fetch(site, server.address, "/app", version).json()["path"] == "/"

    with open_socket(f"ws://{server.address}/app/socket", max_size=None, proxy=None) as socket:
        socket.send("hello")
        socket.send(upload)
        assert [socket.recv(), socket.recv()] == ["app: hello", upload]
    eventually("its place to be free", lambda: 'calls{backend="web"} 0' in metrics(site, server))


def metrics(site, server):
    return fetch(site, server.address, "/_tidegate/metrics", f"-Hauthorization: Bearer {TOKEN}").text


def test_neither_direction_waits_for_the_end_and_connections_are_kept(site):
    server = gateway(site, backend(application(site)) + route("/*"), "--threads", "1")
    with connect(server) as events, connect(server) as both:
        events.sendall(b"GET /events HTTP/1.1\r\nhost: a\r\n\r\n")
        read_until(events, b"data: first")
        both.sendall(b"POST /mirror HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n")
        for word in [b"ping", b"pong"]:
            both.sendall(b"4\r\n%s\r\n" % word)
            read_until(both, word)
    eventually("both to be given up", lambda: 'calls{backend="web"} 0' in metrics(site, server))
    assert len({fetch(site, server.address, "/").json()["port"] for _ in range(5)}) == 1


def test_only_a_safe_request_is_repeated_and_a_broken_answer_never_looks_whole(site):
    def answer(line):
        if "broken" in line:
            return b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n"
        if "switch" in line:
            return b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n"
        if "lengths" in line:
            return b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n"
        return b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok" if flaky.heads.count(line) > 1 else None

    with scripted(site, answer) as flaky:
        server = gateway(site, backend(flaky) + route("/once/*", "idempotent = false") + route("/*"))
        assert fetch(site, server.address, "/a").text == "ok"
        for path, flags in [("/b", ["-XPOST"]), ("/c", ["-XPUT"]), ("/d", ["-XDELETE"]), ("/once", [])]:
            page = fetch(site, server.address, path, *flags)
            assert page.status == 502 and "may have run" in page.text and flaky.address not in page.text
        assert flaky.heads == ["GET /a", "GET /a", "POST /b", "PUT /c", "DELETE /d", "GET /once"]
        for version in ["--http1.0", "--http1.1", H2]:
            assert site.run("curl", version, f"{server.address}/broken", check=False).returncode != 0
            assert fetch(site, server.address, "/switch", version).status == 502
            assert fetch(site, server.address, "/lengths", version).text == "ok"


@pytest.fixture
def file_server(site):
    """Python's own, which reads no request's body."""
    (site.directory / "public").write_text("public")
    (site.directory / "secret").write_text("secret")
    address = site.address()
    return site.start(address, sys.executable, "-mhttp.server", "-pHTTP/1.1", "-b", *address.split(":"))


def test_a_body_that_the_server_ignores_never_becomes_a_request(site, file_server):
    routes = route("/secret", "allow = []") + route("/*", "open = true")
    server = gateway(site, backend(file_server) + routes, "--threads", "1")
    for method in ["-XGET", "-XDELETE", "-XPOST"]:
        for ending in ["x: ", "\r\n"]:
            fetch(site, server.address, "/public", method, "--data-binary", f"GET /secret HTTP/1.1\r\n{ending}")
            assert fetch(site, server.address, "/public").text == "public"
    assert "/secret" not in file_server.log.read_text()


def test_an_answer_that_comes_before_the_upload_has_ended_is_passed_on(site, file_server):
    server = gateway(site, backend(file_server) + route("/*"))
    (site.directory / "large").write_bytes(bytes(20 << 20))
    upload = ["curl", "-sHexpect:", "-Tlarge", "-oreply", "-w%{response_code}", f"{server.address}/a"]
    assert [site.run(*upload, check=False).stdout for _ in range(10)] == ["501"] * 10


def test_a_server_that_retires_its_http2_connections_costs_no_post(site):
    nginx = proxies.nginx_with(site, "127.0.0.1:1", "http2; keepalive_requests 50; return 200 ok;")
    server = gateway(site, backend(nginx, protocol="http2") + route("/*"))
    (site.directory / "body").write_bytes(bytes(3000))
    assert "3000 2xx" in site.run("h2load", "--h1", "-n3000", "-c16", "-dbody", f"http://{server.address}/").stdout
    assert 'retries_total{backend="web"} 0' not in metrics(site, server)


def test_replicas_are_checked_and_a_dead_one_costs_no_request(site):
    a, b = application(site, "a"), application(site, "b")
    more = "balance = 'round_robin'\nhealth = { path = '/health', interval = '50ms' }"
    server = gateway(site, backend(a, b, more=more) + route("/*"))

    def answering():
        return {fetch(site, server.address, "/", "-dx").json()["app"] for _ in range(6)}

    eventually("both", lambda: answering() == {"a", "b"})
    (site.directory / "a.sick").touch()
    eventually("the check", lambda: "answers 503" in status(site, server))
    assert answering() == {"b"}
    (site.directory / "a.sick").unlink()
    eventually("both again", lambda: answering() == {"a", "b"})
    b.kill()
    assert answering() == {"a"}
    a.kill()
    assert fetch(site, server.address, "/").status == 503
    application(site, "b", address=b.address)
    eventually("its return", lambda: fetch(site, server.address, "/").status == 200)


def test_every_wait_has_its_limit(site):
    limits = "response_timeout = '2s'\nidle_timeout = '1s'"
    routes = route("/short/*", "timeout = '200ms'") + route("/*")
    server = gateway(site, "[limits]\nbody_timeout = '500ms'\n" + backend(application(site), more=limits) + routes)
    for path, limit in [("/hang", "response_timeout of 2s"), ("/short/hang", "route's timeout")]:
        page = fetch(site, server.address, path)
        assert page.status == 504 and limit in page.text
    assert b" 408 " in exchange(server, b"POST /up HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\nx")
    with connect(server) as trickle:
        trickle.sendall(b"POST /up HTTP/1.1\r\nhost: a\r\ncontent-length: 200\r\n\r\n")
        while not select.select([trickle], [], [], 0.1)[0]:
            trickle.sendall(b"x")
        assert b" 408 " in trickle.recv(100)
    assert exchange(server, b"GET /events HTTP/1.1\r\nhost: a\r\n\r\n").endswith(b"data: first\n\n\r\n")
    with (
        open_socket(f"ws://{server.address}/", ping_interval=None, proxy=None) as socket,
        pytest.raises(ConnectionClosed),
    ):
        socket.recv()
    assert fetch(site, server.address, "/seen").json() == []


def test_no_spelling_reaches_a_closed_path_and_no_odd_request_a_back_end(site):
    closed = route("/app/admin/*", "allow = []") + route("/app/secret", "allow = []")
    reading = route("/docs/*", "allow = [{ method = 'GET' }]")
    server = gateway(site, backend(application(site)) + closed + reading + route("/*", "open = true"))
    for path in [
        *["/app/admin", "//app//admin/x", "/app/./admin/", "/x/../app/admin", "/app/%61dmin", "/x/%2e%2E/app/admin"],
        *["/APP/Admin/x", "/app;a/admin;b/x", "/app/secret/", "/app/secret;x", "/app/admin%3Bx"],
    ]:
        assert fetch(site, server.address, path).status == 403, path
    for path in [
        *["/app%2Fadmin", "/app%5cadmin/x", "/app\\admin", "/x/..%2fapp/admin", "/x/..;/app/admin", "/app/admin%00"],
        *["/app/admin%2F..%2Fx", "/x;a%2Fb/..%2Fapp/admin", "/app/;/admin", "/%zz", "/" + "a" * 9000],
    ]:
        assert fetch(site, server.address, path).status == 400, path
    assert fetch(site, server.address, "/docs/a", "-XDELETE").status == 403
    with pytest.raises(InvalidStatus, match="403"):
        open_socket(f"ws://{server.address}/app/admin", proxy=None)
    for header in ["tidegate-durable: async", "tidegate-delay: 1s", "tidegate_durable: wait", "tidegate-durabel: 1"]:
        assert fetch(site, server.address, "/pay", "-dx", f"-H{header}").status == 400, header
    for head in [
        b"host: a\r\ncontent-length: 1\r\ncontent-length: 2",
        b"host: a\r\ntransfer-encoding: gzip, chunked",
        b"host: a\r\ntransfer-encoding : chunked",
        b"host: a\r\nhost: b",
        b"host: a@b",
    ]:
        assert exchange(server, b"POST /odd HTTP/1.1\r\n%s\r\n\r\n0\r\n\r\n" % head).startswith(b"HTTP/1.1 400"), head
    assert fetch(site, server.address, "/seen").json() == []

    both = b"POST /both HTTP/1.1\r\nhost: a\r\ncontent-length: 40\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n"
    assert exchange(server, both + b"GET /hidden HTTP/1.1\r\nhost: a\r\n\r\n").count(b"HTTP/1.1 ") == 1
    for path, normal in [("//a/./b/../%63", "/a/c"), ("/files/a%2fb;v=1", "/files/a%2Fb;v=1")]:
        assert fetch(site, server.address, path).json()["path"] == normal
    assert fetch(site, server.address, "/seen").json() == ["/both", "/a/c", "/files/a%2Fb;v=1"]


def test_a_catch_all_gets_only_what_no_method_claims(site):
    absent, app = site.address(), application(site)
    server = gateway(site, backend(app) + route("/v1/echo/page") + route("/*"), "--backend", absent)
    assert fetch(site, server.address, "/v1/echo/a").json()["app"] == "app"
    assert fetch(site, server.address, "/v1/echo", "--json", "{}").status == 503
    site.backend(address=absent)
    eventually("its schema", lambda: "EchoService" in status(site, server))

    assert fetch(site, server.address, "/v1/echo/a").json()["text"] == "a"
    assert fetch(site, server.address, "/test.echo.v1.EchoService/Echo", "--json", '{"text":"b"}').json()["text"] == "b"
    for path, flags in [
        ("/v1/echo/page", []),
        ("/tidegate.css", []),
        ("/v1/echo", []),
        ("/form", ["-dx"]),
        ("/a.B/c", ["--json", "{}"]),
    ]:
        assert fetch(site, server.address, path, *flags).json()["path"] == path
    for own in ["/_tidegate/x", "//_tidegate/x", "/tidegate/v1/x", "/tidegate.x.v1.S/M", "/grpc.health.v1.Health/X"]:
        assert fetch(site, server.address, own).status == 404, own
    call = ["-Hcontent-type: application/grpc", "-d", "", H2]
    assert fetch(site, server.address, "/a.B/c", *call).headers["grpc-status"] == "12"


def test_requests_are_limited_counted_and_logged(site):
    config = "[observability]\naccess_log = 'access.log'\n" + backend(application(site))
    server = gateway(site, config + route("/a/*", "caller_rate_limit = { calls = 2, per = '1h' }"))
    pages = [fetch(site, server.address, f"/a/{number}?secret=1") for number in range(3)]
    assert [page.status for page in pages] == [200, 200, 429] and int(pages[2].headers["retry-after"]) > 1000

    log = site.directory / "access.log"
    lines = eventually("the log", lambda: (lines := log.read_text().splitlines())[2:] and lines)
    entries = sorted((it["method"], it["http_method"], it["http_status"], it["code"]) for it in map(json.loads, lines))
    assert entries[1:] == [("/a/1", "GET", 200, "OK"), ("/a/2", "GET", 429, "RESOURCE_EXHAUSTED")]
    counted = re.findall(
        r'calls_total{backend="web",service="\(web\)",method="/a/\*",code="(\w+)"} (\d+)', metrics(site, server)
    )
    assert {code: count for code, count in counted if count != "0"} == {"OK": "2", "RESOURCE_EXHAUSTED": "1"}


def test_a_path_prefix_moves_the_methods_their_document_and_location(site):
    config = "[http]\npath_prefix = '/api/'\n" + backend(application(site)) + route("/*")
    server = gateway(site, config, "--backend", site.backend().address, start=site.up)
    eventually("its schema", lambda: "EchoService" in status(site, server))
    assert fetch(site, server.address, "/api/v1/echo/a").json()["text"] == "a"
    for outside in ["/v1/echo/a", "/apiv1/echo/a"]:
        assert fetch(site, server.address, outside).json()["path"] == outside
    method = "/api/test.echo.v1.EchoService/Echo"
    assert fetch(site, server.address, method, "-Hconnect-protocol-version: 1", "--json", '{"text":"b"}').json()["text"]
    (site.directory / "empty").write_bytes(bytes(5))
    web = ["-Hcontent-type: application/grpc-web", "--data-binary", "@empty", "-oreply"]
    fetch(site, server.address, method, *web)
    assert re.search(rb"grpc-status: ?0", (site.directory / "reply").read_bytes())

    paths = fetch(site, server.address, "/_tidegate/openapi.json").json()["paths"]
    assert method in paths and all(path.startswith("/api/") for path in paths)
    accepted = fetch(site, server.address, "/api/v1/echo", "-Htidegate-durable: async", "--json", '{"text":"c"}')
    location = accepted.headers["location"]
    assert location.startswith("/api/tidegate/v1/calls/")
    assert '"c"' in fetch(site, server.address, f"{location}?wait=60s").text


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        (route("/a/*", to="rpc"), 'add protocol = "http" to rpc'),
        ("[[routes]]\nbackend = 'web'", "needs a `path`"),
        ("[[routes]]\npath = '/a'", "add `backend`"),
        (route("a/*"), "does not start with a slash"),
        (route("/_tidegate/*"), "answers"),
        (route("/users/{id}"), "wildcard other than *"),
        (route("/users/:id"), "wildcard other than *"),
        (route("/app*", "strip_prefix = '/app'"), "must begin with this"),
        (route("/a", "durable = 'async'"), "this is for gRPC"),
        (route("/a", "retry = {}"), "never ran or is safe"),
        (route("/a", "allow = [{ method = 'get' }]"), "HTTP method"),
        (route("/a/*", "open = true") + route("/a", "allow = []"), "would never run"),
        (route("/a") + "[[listeners]]\naddress = '127.0.0.1:1'\nserves = ['http']", "no listener"),
        ("[listener_defaults]\nproxy_protocol = true", "add trusted_proxies"),
        ("[listener_defaults]\ntrusted_proxies = ['10.0.0.1/8']", '"10.0.0.0/8" or "10.0.0.1"'),
        ("[[routes]]\nallow = [{ claims = { scope = 'a' } }]", "only a JWT has claims"),
    ],
)
def test_a_mistake_is_named(site, config, advice):
    backends = backend(SimpleNamespace(address="127.0.0.1:1")) + "[backends.rpc]\naddresses = ['127.0.0.1:2']\n"
    (site.directory / "a.toml").write_text(backends + config)
    done = site.run(site.tidegate, "check", "a.toml", check=False)
    assert done.returncode != 0 and advice in done.stderr
