"""TLS and JWTs against other implementations, and commands that run as another user."""

import json
import os
import signal
import ssl
import struct
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import grpc
import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from processes import PATIENCE, TOKEN, eventually

ECHO = "test.echo.v1.EchoService/Echo"
SHOW_METADATA = json.dumps({"script": {"echoMetadata": True}})
SERVED = ["--tls-cert", "tls/node.pem", "--tls-key", "tls/node.key"]
TRUST = ["-cacert", "tls/ca.pem"]


@pytest.fixture
def site(site):
    site.run(site.tidegate, "certificate", "node", "--host", site.host)
    return site


def gateway(site, config, *flags):
    (site.directory / "gateway.toml").write_text(config)
    return site.serve("gateway", "--config", "gateway.toml", *flags)


def grpcurl(site, server, *flags, check=True):
    return site.run("grpcurl", *flags, "-d", SHOW_METADATA, server.address, ECHO, check=check)


def caller(done):
    return json.loads(done.stdout)["metadata"].get("tidegate-caller")


def test_grpcurl_and_curl_work_over_tls(site):
    server = site.serve("gateway", "--backend", site.backend().address, *SERVED)
    assert "test.echo.v1.EchoService" in site.run("grpcurl", *TRUST, server.address, "list").stdout
    assert caller(grpcurl(site, server, *TRUST)) is None
    assert "this port speaks TLS" in grpcurl(site, server, "-plaintext", check=False).stderr
    for flags, version in [(["--http1.1"], "1.1"), (["--http2"], "2"), (["--tls-max", "1.2"], "2")]:
        url = f"https://{server.address}/v1/echo/hello"
        said = site.run("curl", "-sS", "--cacert", "tls/ca.pem", *flags, "-w", " %{http_version}", url).stdout
        assert "hello" in said and said.endswith(f" {version}")


def test_grpcurl_works_over_mutual_tls_with_certificates_from_openssl(site):
    def make(name, subject, *flags):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        site.run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", subject, *files, *flags)
        return ["-cert", f"{name}.pem", "-key", f"{name}.key"]

    make("staff", "/CN=Staff")
    leaf = ["-addext", "basicConstraints=CA:FALSE"]
    issued = ["-CA", "staff.pem", "-CAkey", "staff.key", *leaf]
    flags = ["--backend", site.backend().address, *SERVED, "--tls-client-ca", "staff.pem"]
    server = gateway(site, "[[routes]]\nauth = ['certificate']", *flags)

    erin = make("erin", "/O=Shop/CN=Erin E", *issued)
    assert "test.echo.v1.EchoService" in site.run("grpcurl", *TRUST, *erin, server.address, "list").stdout
    assert caller(grpcurl(site, server, *TRUST, *erin)) == "certificate:Erin%20E"
    workload = make("workload", "/CN=x", *issued, "-addext", "subjectAltName=DNS:a.test,URI:spiffe://shop/billing")
    assert caller(grpcurl(site, server, *TRUST, *workload)) == "certificate:spiffe://shop/billing"
    for untrusted in [[], make("self-made", "/CN=Staff", *leaf)]:
        assert grpcurl(site, server, *TRUST, *untrusted, "-connect-timeout", "3", check=False).returncode != 0


def test_the_gateway_calls_a_grpcio_server_by_mutual_tls(site):
    def who(_, context):
        return context.auth_context()["x509_common_name"][0]

    key, certificate, ca = ((site.directory / "tls" / name).read_bytes() for name in ["node.key", "node.pem", "ca.pem"])
    handler = grpc.method_handlers_generic_handler("a.S", {"Who": grpc.unary_unary_rpc_method_handler(who)})
    backend, address = grpc.server(ThreadPoolExecutor(2), [handler]), site.address()
    backend.add_secure_port(address, grpc.ssl_server_credentials([(key, certificate)], ca, require_client_auth=True))
    backend.start()
    try:
        site.run(site.tidegate, "certificate", "gateway", "--client")
        tls = "{ ca = 'tls/ca.pem', cert = 'tls/gateway.pem', key = 'tls/gateway.key' }"
        server = gateway(site, f"[backends.a]\naddresses = ['{address}']\ndefault = true\ntls = {tls}", *SERVED)
        with grpc.secure_channel(server.address, grpc.ssl_channel_credentials(ca)) as channel:
            assert channel.unary_unary("/a.S/Who")(b"", timeout=PATIENCE) == b"gateway"
    finally:
        backend.stop(None)


@pytest.fixture
def published(site):
    """A list of JWKs, and the https:// URL at which it is served."""
    keys = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.dumps({"keys": keys}).encode()
            self.send_response(200)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(site.directory / "tls/node.pem", site.directory / "tls/node.key")
    with HTTPServer((site.host, 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield keys, f"https://{site.host}:{server.server_port}/keys"
        server.shutdown()


def test_pyjwt_tokens_pass_in_every_algorithm(site, published):
    jwks, url = published
    keys = {
        **dict.fromkeys(["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"], rsa.generate_private_key(65537, 2048)),
        "ES256": ec.generate_private_key(ec.SECP256R1()),
        "ES384": ec.generate_private_key(ec.SECP384R1()),
        "EdDSA": ed25519.Ed25519PrivateKey.generate(),
    }
    pem, secret = b"", "s" * 64
    for name, key in keys.items():
        jwks.append({**jwt.get_algorithm_by_name(name).to_jwk(key.public_key(), as_dict=True), "kid": name})
        pem += key.public_key().public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
    (site.directory / "keys.pem").write_bytes(pem)
    (site.directory / "secret").write_text(secret)
    sources = {
        "url": (f"jwks_url = '{url}'\njwks_ca = 'tls/ca.pem'", keys),
        "pem": ("key_file = 'keys.pem'", keys),
        "shared": ("secret_file = 'secret'", dict.fromkeys(["HS256", "HS384", "HS512"], secret)),
    }
    tables = [f"[auth.{name}.jwt]\nissuer = '{name}'\naudiences = ['a']\n{at}\n" for name, (at, _) in sources.items()]
    server = gateway(site, f"{''.join(tables)}[[routes]]\nauth = {list(sources)}", "--backend", site.backend().address)

    for issuer, (_, signers) in sources.items():
        for algorithm, key in signers.items():
            claims = {"iss": issuer, "aud": ["a"], "sub": algorithm, "exp": time.time() + 3600}
            token = jwt.encode(claims, key, algorithm, {"kid": algorithm})
            done = grpcurl(site, server, "-plaintext", "-H", f"authorization: Bearer {token}")
            assert caller(done) == f"{issuer}:{algorithm}"


def test_a_command_of_another_user_cannot_read_the_secrets_of_its_executor(site):
    assert os.geteuid() == 0, "--run-as needs root"
    up = site.up("--run-as", "nobody")

    def run(*argv):
        return site.run(site.tidegate, "run", "--endpoint", up.address, "--cwd", "/", "--", *argv, check=False)

    assert run("id", "-un").stdout == "nobody\n"
    assert TOKEN not in run("env").stdout
    assert "Permission denied" in run("cat", f"/proc/{up.process.pid}/environ").stderr
    assert (site.directory / "up").stat().st_mode & 0o077 == 0


SECRET_FILES = {
    "keys": "[auth.partners.api_keys]\nfile = 'keys'",
    "shared": "[auth.users.jwt]\nissuer = 'a'\naudiences = ['a']\nsecret_file = 'shared'",
    "credential": "[backends.a]\naddresses = ['127.0.0.1:1']\ncredential.file = 'credential'",
    "client.key": "[backends.b]\naddresses = ['127.0.0.1:1']\ntls = { cert = 'node.pem', key = 'client.key' }",
    "default.key": "[listener_defaults]\ntls = { cert = 'node.pem', key = 'default.key' }",
    "served.key": "[[listeners]]\naddress = 'unix:served.sock'\ntls = { cert = 'node.pem', key = 'served.key' }",
    "gateway.toml": "[[routes]]\nset_metadata.x-key = 'secret'",
}
SECRET_VARIABLES = ["TIDEGATE_TOKEN_FILE", "TIDEGATE_CLUSTER_TOKEN_FILE", "TIDEGATE_SCOPED_TOKENS_FILE"]


@pytest.fixture
def shared(site):
    """A directory that any user can enter, with every kind of secret file, each private."""
    assert os.geteuid() == 0, "--run-as needs root"
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        directory = Path(name)
        directory.chmod(0o755)
        key, pem = ((site.directory / "tls" / name).read_text() for name in ["node.key", "node.pem"])
        contents = {
            **dict.fromkeys(["client.key", "default.key", "served.key", "flag.key"], key),
            **dict.fromkeys(["shared", "credential", *SECRET_VARIABLES[:2]], "s" * 64),
            **dict.fromkeys(["keys", SECRET_VARIABLES[2]], "alice secret-of-alice read"),
            "gateway.toml": "\n".join(SECRET_FILES.values()),
            "node.pem": pem,
        }
        for file, text in contents.items():
            (directory / file).write_text(text)
            (directory / file).chmod(0o600)
        yield directory


def test_run_as_refuses_to_start_while_its_user_can_read_any_secret_file(site, shared):
    site.environment.update({name: str(shared / name) for name in SECRET_VARIABLES})
    flags = ["--run-as", "nobody", "--tls-cert", shared / "node.pem", "--tls-key", shared / "flag.key"]
    up = ["up", "--config", shared / "gateway.toml"]
    executor = ["serve", "task-executor", "--resource-manager", site.address()]
    of_process = ["flag.key", *SECRET_VARIABLES]
    for role, files in [(up, [*SECRET_FILES, *of_process]), (executor, of_process)]:
        for file in files:
            (shared / file).chmod(0o644)
            done = site.run(site.tidegate, *role, "--listen", site.address(), "--data-dir", "data", *flags, check=False)
            assert done.returncode != 0 and f"--run-as can read {shared / file};" in done.stderr
            (shared / file).chmod(0o600)
    site.up("--config", shared / "gateway.toml", *flags)


def test_run_as_sees_a_grant_in_an_acl(site, shared):
    anyone = 0xFFFFFFFF
    entries = [(0x01, 6, anyone), (0x02, 4, 54321), (0x04, 0, anyone), (0x10, 4, anyone), (0x20, 0, anyone)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.setxattr(shared / "credential", "system.posix_acl_access", acl)
    flags = ["--config", shared / "gateway.toml", "--run-as"]
    up = [site.tidegate, "up", "--listen", site.address(), "--data-dir", "up"]
    assert "--run-as can read" in site.run(*up, *flags, "54321:54321", check=False).stderr
    site.up(*flags, "54322:54322")


def test_a_reload_that_adds_a_secret_file_that_commands_can_read_is_refused(site, shared):
    config = shared / "gateway.toml"
    config.write_text("routes = []")
    up = site.up("--config", config, "--run-as", "nobody")
    (shared / "credential").chmod(0o644)
    config.write_text(SECRET_FILES["credential"])
    refusal = "backends.a.credential.file: the user of --run-as can read"
    eventually("the refusal", lambda: refusal in up.log.read_text())
    assert "No back ends" in site.run(site.tidegate, "status", "--endpoint", up.address).stdout

    (shared / "credential").chmod(0o600)
    up.process.send_signal(signal.SIGHUP)
    eventually("the reload", lambda: "reloaded the configuration" in up.log.read_text())

    (shared / "credential").chmod(0o644)
    eventually("the problem", lambda: refusal in site.run(site.tidegate, "status", "--endpoint", up.address).stdout)


def test_a_gateway_with_no_token_gives_no_status_through_a_relay_that_adds_no_header(site):
    assert os.geteuid() == 0, "nginx needs root to run its workers as another user"
    del site.environment["TIDEGATE_TOKEN"]
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        socket, by_tcp, by_socket = Path(name) / "gateway.sock", site.address(), site.address()
        server = gateway(site, f"[[listeners]]\naddress = 'unix:{socket}'")
        eventually("the socket", socket.exists)
        socket.chmod(0o666)
        relays = "".join(
            f"server {{ listen {address} http2; location / {{ grpc_pass {target}; }} }}"
            for address, target in [(by_tcp, server.address), (by_socket, f"unix:{socket}")]
        )
        config = f"daemon off; user nobody nogroup; pid nginx.pid; events {{}} http {{ access_log off; {relays} }}"
        (site.directory / "nginx.conf").write_text(config)
        nginx = site.start(by_socket, "nginx", "-p", site.directory, "-e", "stderr", "-c", "nginx.conf")
        try:
            for direct, relayed in [(server.address, by_tcp), (f"unix:{socket}", by_socket)]:
                assert "No back ends" in site.run(site.tidegate, "status", "--endpoint", direct).stdout
                refused = site.run(site.tidegate, "status", "--endpoint", relayed, check=False)
                assert refused.returncode != 0 and "only to its own user and root" in refused.stderr
        finally:
            # Its workers would outlive a kill.
            nginx.process.terminate()
            nginx.process.wait()
