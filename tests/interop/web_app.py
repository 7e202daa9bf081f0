"""A small web application, as ASGI. Any path that it has no page for tells what arrived."""

import asyncio
import hashlib
import json
import os

NAME = os.environ.get("APP_NAME", "app")
CHAT = b"""<!doctype html><title>Chat</title><p id="reply"></p><p id="opened">0</p><script>
document.cookie = "own=1"; localStorage.visits = +(localStorage.visits ?? 0) + 1;
let socket;
(function connect() {
  socket = new WebSocket(`${location.origin.replace("http", "ws")}/chat/socket`);
  socket.onopen = () => opened.textContent++;
  socket.onmessage = ({ data }) => (reply.textContent = data);
  socket.onclose = () => setTimeout(connect, 50);
})();
</script>"""
seen = []


async def app(scope, receive, send):
    if scope["type"] == "websocket":
        return await echo_socket(receive, send)
    if scope["type"] != "http":
        return

    async def begin(status=200, kind=b"application/json", *headers):
        await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", kind), *headers]})

    async def write(body, more=False):
        await send({"type": "http.response.body", "body": body, "more_body": more})

    async def chunks():
        while (message := await receive())["type"] == "http.request":
            yield message["body"]
            if not message.get("more_body"):
                return
        raise ConnectionError("the request broke off")

    page, query = scope["path"].rsplit("/", 1)[-1], scope["query_string"].decode()
    if page == "index.html":
        await begin(200, b"text/html")
        await write(CHAT)
    elif page == "seen":
        await begin()
        await write(json.dumps(seen).encode())
    elif page == "health":
        await begin(503 if os.path.exists(f"{NAME}.sick") else 200)
        await write(b"")
    elif page == "events":
        await begin(200, b"text/event-stream")
        await write(b"data: first\n\n", more=True)
        while (await receive())["type"] != "http.disconnect":
            pass
    elif page == "hang":
        await asyncio.sleep(3600)
    elif page == "mirror":
        await begin(200, b"application/octet-stream")
        async for chunk in chunks():
            await write(chunk, more=True)
        await write(b"")
    elif page == "bytes":
        await begin(200, b"application/octet-stream", (b"content-length", query.encode()))
        await write(b"x" * int(query))
    else:
        digest = hashlib.sha256()
        async for chunk in chunks():
            digest.update(chunk)
        headers = {}
        for name, value in scope["headers"]:
            headers.setdefault(name.decode(), []).append(value.decode("latin-1"))
        seen.append(scope["raw_path"].decode())
        arrived = {
            "app": NAME,
            "method": scope["method"],
            "path": scope["raw_path"].decode(),
            "query": query,
            "version": scope["http_version"],
            "port": scope["client"][1],
            "headers": {name: "|".join(values) for name, values in headers.items()},
            "sha256": digest.hexdigest(),
        }
        await begin(200, b"application/json", (b"set-cookie", b"a=1"), (b"set-cookie", b"b=2"))
        await write(json.dumps(arrived).encode())


async def echo_socket(receive, send):
    await receive()
    await send({"type": "websocket.accept"})
    while (message := await receive())["type"] == "websocket.receive":
        text = message.get("text")
        await send({"type": "websocket.send", "text": text and f"{NAME}: {text}", "bytes": message.get("bytes")})
