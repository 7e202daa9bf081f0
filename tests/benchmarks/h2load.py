"""Makes many unary calls with h2load."""

import re

from frames import message
from processes import Server, Site

METHOD = "test.mirror.v1.MirrorService/Plain"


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
    body = site.directory / "message"
    framed = body.write_bytes(message(size))
    output = site.run(
        "h2load",
        f"--requests={calls}",
        f"--clients={connections}",
        f"--max-concurrent-streams={streams}",
        f"--data={body}",
        *(f"--header={header}" for header in ("content-type: application/grpc", "te: trailers", *headers)),
        f"{scheme}://{server.address}/{METHOD}",
    ).stdout
    # h2load ignores grpc-status, but a call that failed does not bring its message back.
    received = re.search(r"\((\d+)\) data", output)
    if f" {calls} succeeded" not in output or not received or int(received[1]) != calls * framed:
        raise RuntimeError(f"some calls through {server.process.args!r} failed:\n{output}")
