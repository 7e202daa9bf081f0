"""Several certificates on one listener, as Python's TLS client sees them."""

import shutil
import ssl

from processes import eventually
from webs import connect, gateway


def test_the_name_chooses_the_certificate_and_each_is_followed_as_it_changes(site):
    def make(file, name):
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
        site.run(*command, "-addext", f"subjectAltName=DNS:{name}", "-keyout", f"{file}.key", "-out", f"{file}.pem")
        return ssl.PEM_cert_to_DER_cert((site.directory / f"{file}.pem").read_text())

    def shown(name):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with context.wrap_socket(connect(server), server_hostname=name) as connection:
            return connection.getpeercert(binary_form=True)

    first, wild, exact = make("first", "first.test"), make("wild", "*.shop.test"), make("exact", "API.shop.test")
    listed = ", ".join(f"{{ cert = '{file}.pem', key = '{file}.key' }}" for file in ["first", "wild", "exact"])
    server = gateway(site, f"[listener_defaults]\ntls.certificates = [{listed}]")
    assert shown("api.shop.test") == shown("Api.Shop.Test") == exact
    assert shown("www.shop.test") == wild
    assert {shown(name) for name in [None, "first.test", "shop.test", "a.b.shop.test", "other.test"]} == {first}

    renewed = make("renewed", "new.test")
    for suffix in ["key", "pem"]:
        shutil.move(site.directory / f"renewed.{suffix}", site.directory / f"exact.{suffix}")
    eventually("the new certificate", lambda: shown("new.test") == renewed)
    assert shown("api.shop.test") == wild
