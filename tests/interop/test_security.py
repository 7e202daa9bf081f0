"""TLS and JWTs against other implementations, and commands that run as another user."""

import json
import os
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from processes import PATIENCE, TOKEN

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
