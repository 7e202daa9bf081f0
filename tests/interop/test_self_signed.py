"""Certificates as `openssl req -x509` makes them, which marks each as an authority."""

import time

import jwt
import pytest

from processes import eventually


def self_signed(site, name, *flags, program=("openssl",)):
    files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
    site.run(*program, "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}", *files, *flags)


def gateway(site, config, *flags):
    (site.directory / "gateway.toml").write_text(config)
    return site.serve("gateway", "--config", "gateway.toml", *flags)


@pytest.mark.parametrize(
    "pinned, name, year, said",
    [
        ("own", "IP:{host}", None, '"text":"a"'),
        ("own", None, None, '"text":"a"'),
        ("own", "DNS:other.test", None, "not valid for name"),
        ("own", "IP:{host}", 2020, "expired"),
        ("other", "IP:{host}", None, "not from a trusted authority"),
    ],
)
def test_a_back_end_is_trusted_by_its_own_certificate(site, pinned, name, year, said):
    names = ["-addext", f"subjectAltName={name.format(host=site.host)}"] if name else []
    self_signed(site, "own", *names, program=("faketime", f"{year}-01-01", "openssl") if year else ("openssl",))
    self_signed(site, "other")
    inner = site.serve("gateway", "--backend", site.backend().address, "--tls-cert", "own.pem", "--tls-key", "own.key")
    outer = gateway(site, f"[backends.a]\naddresses = ['{inner.address}']\ntls.ca = '{pinned}.pem'")
    eventually(
        said, lambda: said in site.run("curl", "-s", f"{outer.address}/v1/echo/a").stdout + outer.log.read_text()
    )


def test_an_issuers_certificate_gives_its_key_and_that_of_its_authority_is_not_taken(site):
    self_signed(site, "authority")
    self_signed(site, "issuer", "-CA", "authority.pem", "-CAkey", "authority.key")
    pems = [(site.directory / f"{name}.pem").read_text() for name in ["issuer", "authority"]]
    (site.directory / "chain.pem").write_text("".join(pems))
    provider = "[auth.a.jwt]\nissuer = 'i'\naudiences = ['app']\nkey_file = 'chain.pem'"
    server = gateway(site, f"{provider}\n[[routes]]\nauth = ['a']", "--backend", site.backend().address)
    for signer, said in [("issuer", '"text":"a"'), ("authority", "JWT_SIGNATURE_WRONG")]:
        claims = {"iss": "i", "client_id": "app", "sub": "s", "exp": time.time() + 600}
        token = jwt.encode(claims, (site.directory / f"{signer}.key").read_text(), "RS256")
        assert said in site.run("curl", "-s", "--oauth2-bearer", token, f"{server.address}/v1/echo/a").stdout
