"""CPU for a small HTTP/1.1 request to a web back end, and memory for an idle WebSocket, beside nginx and Envoy."""

import resource
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import proxies
from measure import benchmark_site, interleave, memory_mib, parse_options, report
from processes import PATIENCE, Server, Site
from proxy import compare_cpu

BODY = "x" * 64
CONNECTIONS = 64
UPGRADE = b"connection: upgrade\r\nupgrade: websocket\r\n\r\n"
# What Tidegate tells a back end by default.
NGINX = """; location / {
    proxy_pass http://backend; proxy_http_version 1.1; proxy_set_header Host $http_host;
    proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $http_connection;
    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for; proxy_set_header X-Real-IP $remote_addr;
    proxy_set_header X-Forwarded-Proto $scheme; proxy_set_header X-Forwarded-Host $http_host;
}"""


def tidegate(site: Site, backend: str) -> Server:
    file = site.directory / f"web-{backend}.toml"
    file.write_text(
        f"[backends.web]\nprotocol = 'http'\naddresses = ['{backend}']\n[[routes]]\npath = '/*'\nbackend = 'web'"
    )
    return site.serve("gateway", "--threads", "1", "--config", file)


PROXIES: dict[str, Callable[[Site, str], Server]] = {
    "Tidegate": tidegate,
    "nginx": partial(proxies.nginx_with, server=NGINX),
    "Envoy": partial(proxies.envoy, http1=True),
}


def get(site: Site, server: Server, count: int) -> int:
    count = max(count, CONNECTIONS)
    output = site.run("h2load", "--h1", f"-n{count}", f"-c{CONNECTIONS}", f"http://{server.address}/a/page").stdout
    if f"{count} 2xx" not in output or f"({count * len(BODY)}) data" not in output:
        raise RuntimeError(f"some requests failed:\n{output}")
    return count


def kib_for_each_socket(site: Site, start: Callable[[Site, str], Server], count: int) -> float:
    """Each has carried a message both ways."""
    address = site.address()
    with ExitStack() as stack:
        backend = stack.enter_context(socket.create_server((site.host, int(address.split(":")[1]))))
        backend.settimeout(PATIENCE)
        proxy = start(site, address)
        stack.callback(proxy.kill)

        def open_one() -> None:
            caller = stack.enter_context(
                socket.create_connection((site.host, int(proxy.address.split(":")[1])), PATIENCE)
            )
            caller.sendall(b"GET / HTTP/1.1\r\nhost: a\r\n" + UPGRADE)
            # A connection that carries nothing is a health check.
            while not (served := stack.enter_context(backend.accept()[0])).recv(4096):
                pass
            served.sendall(b"HTTP/1.1 101 Switching Protocols\r\n" + UPGRADE)
            if not caller.recv(4096).startswith(b"HTTP/1.1 101"):
                raise RuntimeError("the WebSocket was refused")
            for sender, receiver in [(caller, served), (served, caller)]:
                sender.sendall(b"message")
                if receiver.recv(4096) != b"message":
                    raise RuntimeError("a message was lost")

        open_one()
        before = memory_mib(proxy.process.pid)
        for _ in range(count):
            open_one()
        return (memory_mib(proxy.process.pid) - before) * 1024 / count


def main() -> None:
    options = parse_options(__doc__)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    with benchmark_site() as site:
        backend = proxies.nginx_with(site, "127.0.0.1:1", f"; return 200 {BODY};").address
        servers = {name: start(site, backend) for name, start in PROXIES.items()}
        compare_cpu(options, "GET of 64 B over HTTP/1.1", servers, partial(get, site), 60_000)
        # A proxy has two files for each.
        count = min(options.scaled(10_000), files // 2 - 200)
        sizes = {name: partial(kib_for_each_socket, site, start, count) for name, start in PROXIES.items()}
        report(f"{count:,} idle WebSockets", "KiB each", interleave(options, sizes))


if __name__ == "__main__":
    main()
