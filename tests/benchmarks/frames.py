"""Just enough of an HTTP/2 client for what h2load cannot do: changing headers, streams, and idle connections.

It calls a method that sends its messages back. It keeps so little in flight that it can ignore the server's windows.
"""

import socket
import struct
from collections.abc import Iterable

from processes import PATIENCE

METHOD = "/test.mirror.v1.MirrorService/Many"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
INITIAL_WINDOW_SIZE = 4
WINDOW = 1 << 30

Metadata = Iterable[tuple[str, str]]


def envelope(encoded: bytes) -> bytes:
    return b"\0" + len(encoded).to_bytes(4) + encoded


def message(size: int) -> bytes:
    return envelope(bytes(size))


def field(number: int, value: bytes) -> bytes:
    """A protobuf string or message of under 16 KiB, with a number under 16."""
    size = [len(value)] if len(value) < 128 else [len(value) & 127 | 128, len(value) >> 7]
    return bytes([number << 3 | 2, *size]) + value


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def hpack_string(text: str) -> bytes:
    if len(text) < 127:
        return bytes([len(text)]) + text.encode()
    prefix, rest = [127], len(text) - 127
    while rest > 127:
        prefix.append(rest & 127 | 128)
        rest >>= 7
    return bytes([*prefix, rest]) + text.encode()


class Connection:
    def __init__(self, address: str) -> None:
        host, port = address.split(":")
        self.socket = socket.create_connection((host, int(port)), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unread = b""
        self.next_stream = 1
        self.unsent = [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
            frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, WINDOW)),
            frame(WINDOW_UPDATE, 0, 0, WINDOW.to_bytes(4)),
        ]
        # As gRPC clients do, it sends the headers that never change once, and then their places in HPACK's table.
        fixed = {":path": METHOD, ":authority": address, "content-type": "application/grpc", "te": "trailers"}
        self.fixed = b"".join(b"\x40" + hpack_string(name) + hpack_string(value) for name, value in fixed.items())
        self.indexed = bytes(128 + 62 + place for place in reversed(range(len(fixed))))

    def open(self, metadata: Metadata = ()) -> int:
        stream, self.next_stream = self.next_stream, self.next_stream + 2
        post_over_http = b"\x83\x86"
        changing = b"".join(b"\0" + hpack_string(name) + hpack_string(value) for name, value in metadata)
        block = post_over_http + (self.fixed if stream == 1 else self.indexed) + changing
        self.unsent.append(frame(HEADERS, END_HEADERS, stream, block))
        return stream

    def write(self, stream: int, data: bytes, last: bool = False) -> None:
        self.unsent.append(frame(DATA, END_STREAM if last else 0, stream, data))

    def flush(self) -> None:
        self.socket.sendall(b"".join(self.unsent))
        self.unsent.clear()

    def expect(self, size: int, endings: int = 0) -> None:
        """Reads until so many bytes have come back, and so many calls have ended. A failed call brings no bytes."""
        while size > 0 or endings > 0:
            if self.unsent:
                self.flush()
            if not (received := self.socket.recv(1 << 16)):
                raise ConnectionError("the proxy hung up")
            unread, at = self.unread + received, 0
            while len(unread) - at >= 9 + (length := int.from_bytes(unread[at : at + 3])):
                kind, flags, payload = unread[at + 3], unread[at + 4], unread[at + 9 : at + 9 + length]
                at += 9 + length
                if kind == DATA:
                    size -= length
                elif kind == HEADERS and flags & END_STREAM:
                    endings -= 1
                    if endings < 0 or (endings == 0 and size != 0):
                        raise RuntimeError(f"a call failed: {payload!r}")
                elif kind in (SETTINGS, PING) and not flags & ACK:
                    self.unsent.append(frame(kind, ACK, 0, payload if kind == PING else b""))
                elif kind == GOAWAY or (kind == RST_STREAM and any(payload)):
                    raise ConnectionError(f"the proxy sent frame {kind}: {payload!r}")
            self.unread = unread[at:]

    def call(self, data: bytes) -> None:
        self.write(self.open(), data, last=True)
        self.expect(len(data), endings=1)

    def close(self) -> None:
        self.socket.close()
