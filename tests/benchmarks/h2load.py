"""Makes many unary calls with h2load."""

import re

from frames import envelope, message
from processes import Server, Site

METHOD = "test.mirror.v1.MirrorService/Plain"


def send(site: Site, url: str, body: bytes, calls: int, connections: int, streams: int, *headers: str) -> int:
    """Gives the size of all the answers together, since h2load ignores grpc-status."""
    (site.directory / "message").write_bytes(body)
    output = site.run(
        "h2load",
        f"--requests={calls}",
        f"--clients={connections}",
        f"--max-concurrent-streams={streams}",
        "--data=message",
        *(f"--header={header}" for header in ("content-type: application/grpc", "te: trailers", *headers)),
        url,
    ).stdout
    received = re.search(r"\((\d+)\) data", output)
    if f" {calls} succeeded" not in output or not received:
        raise RuntimeError(f"some calls to {url} failed:\n{output}")
    return int(received[1])


def post(
    site: Site, server: Server, method: str, request: bytes, calls: int, connections: int, streams: int, *headers: str
) -> None:
    """The caller must check what came of the calls."""
    send(site, f"http://{server.address}/{method}", envelope(request), calls, connections, streams, *headers)


def mirror(
    site: Site,
    server: Server,
    size: int,
    calls: int,
    connections: int,
    streams: int,
    *headers: str,
    scheme: str = "http",
) -> None:
    """Has the test back end send a message of `size` bytes back, and checks that it did every time."""
    url, body = f"{scheme}://{server.address}/{METHOD}", message(size)
    if send(site, url, body, calls, connections, streams, *headers) != calls * len(body):
        raise RuntimeError(f"some calls through {server.process.args!r} did not bring their message back")
