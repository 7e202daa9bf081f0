"""Starts web applications with a gateway before them, and asks them for pages."""

import json
import socket
from dataclasses import dataclass
from pathlib import Path

from processes import PATIENCE, eventually

APP = f"{Path(__file__).with_name('web_app.py')}:app"


def application(site, name="app", *flags, address=None):
    address = address or site.address()
    argv = ["hypercorn", "--workers=0", "--graceful-timeout=1", f"--bind={address}", *flags, APP]
    return site.start(address, *argv, env={"APP_NAME": name})


def backend(*servers, name="web", protocol="http", more=""):
    return f"[backends.{name}]\nprotocol = '{protocol}'\naddresses = {[it.address for it in servers]}\n{more}\n"


def route(path, more="", to="web"):
    return f"[[routes]]\npath = '{path}'\nbackend = '{to}'\n{more}\n"


def gateway(site, config, *flags, start=None):
    (site.directory / "gateway.toml").write_text(config)
    return (start or (lambda *flags: site.serve("gateway", *flags)))("--config", "gateway.toml", *flags)


def status(site, server):
    return site.run(site.tidegate, "status", "--endpoint", server.address, check=False).stdout


def reconfigure(site, server, config):
    before = server.log.read_text().count("reloaded the configuration")
    (site.directory / "gateway.toml").write_text(config)
    eventually("the reload", lambda: server.log.read_text().count("reloaded the configuration") > before)


@dataclass
class Page:
    status: int
    headers: dict
    text: str

    def json(self):
        assert self.status == 200, self
        return json.loads(self.text)


def fetch(site, address, path, *flags):
    """By curl, which leaves the path as it is."""
    report = "%{stderr}%{response_code} %{header_json}"
    done = site.run("curl", "-sSg", "--path-as-is", "-w", report, *flags, f"{address}{path}")
    code, headers = done.stderr.split(" ", 1)
    return Page(int(code), {name: "|".join(values) for name, values in json.loads(headers).items()}, done.stdout)


def connect(server, source=None):
    host, port = server.address.split(":")
    return socket.create_connection((host, int(port)), PATIENCE, source and (source, 0))


def exchange(server, request, source=None):
    """All that the server sends before it closes the connection."""
    with connect(server, source) as connection:
        connection.sendall(request)
        try:
            return connection.makefile("rb").read()
        except ConnectionResetError:
            return b""


def read_until(connection, end):
    received = b""
    while end not in received:
        assert (more := connection.recv(65536)), received
        received += more
    return received
