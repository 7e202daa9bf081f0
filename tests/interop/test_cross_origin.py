"""A page in Chromium calls a gateway on another origin."""

import json
import sys

import pytest
from playwright.sync_api import Error

ECHO = "/test.echo.v1.EchoService"
FAILURE = {"code": 5, "message": "gone", "trailers": {"x-tail": "t"}}
PAGE = """<!doctype html><title>A caller</title><script>
async function call(url, headers, body) {
  const response = await fetch(url, { method: "POST", credentials: "include", headers, body });
  const text = String.fromCharCode(...new Uint8Array(await response.arrayBuffer()));
  return { status: response.status, headers: Object.fromEntries(response.headers), body: text };
}

async function firstLines(url, count) {
  const reader = (await fetch(url)).body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  while (text.split("\\n").length <= count) text += (await reader.read()).value;
  await reader.cancel();
  return text.trim().split("\\n").map((line) => JSON.parse(line));
}

function eventsUntilClosed(url) {
  const source = new EventSource(url);
  const seen = [];
  return new Promise((resolve) => {
    source.onmessage = source.onerror = (event) => {
      if (event.data) seen.push([event.type, JSON.parse(event.data)]);
      if (source.readyState === EventSource.CLOSED) resolve(seen);
    };
  });
}
</script>"""


class Caller:
    def __init__(self, site, page, allowed):
        (site.directory / "index.html").write_text(PAGE)
        origin = site.address()
        host, port = origin.split(":")
        site.start(origin, sys.executable, "-m", "http.server", "--bind", host, port)
        origins = [f"http://{origin}"] if allowed else []
        (site.directory / "tidegate.toml").write_text(f"[http]\ncors_origins = {origins}")
        gateway = site.serve("gateway", "--config", "tidegate.toml", "--backend", site.backend().address)
        self.site, self.page, self.url = site, page, f"http://{gateway.address}"
        page.goto(f"http://{origin}")

    def run(self, function, path, *arguments):
        return self.page.evaluate(f"(all) => {function}(...all)", [self.url + path, *arguments])

    def json(self, path, message, **headers):
        reply = self.run("call", path, {"content-type": "application/json", **headers}, json.dumps(message))
        return reply["status"], reply["headers"], json.loads(reply["body"])

    def grpc_web(self, method, message):
        """`message` is in protobuf's wire format."""
        body = list(b"\0" + len(message).to_bytes(4) + message)
        headers = {"content-type": "application/grpc-web+proto", "x-grpc-web": "1", "grpc-timeout": "80S"}
        script = "([url, headers, body]) => call(url, headers, new Uint8Array(body))"
        return self.page.evaluate(script, [f"{self.url}{ECHO}/{method}", headers, body])

    def backend_calls(self):
        return json.loads(self.site.run("curl", "-sSd", "", f"{self.url}{ECHO}/ListCalls").stdout).get("calls", [])


@pytest.fixture
def caller(site, page):
    return Caller(site, page, allowed=True)


def test_a_page_makes_a_unary_call_with_its_cookies(caller):
    caller.page.evaluate("document.cookie = 'visitor=v'")
    message = {"text": "a", "script": {"echoMetadata": True, "headers": {"x-head": "h"}}}
    status, headers, reply = caller.json("/v1/echo", message, **{"x-user": "u"})
    assert (status, headers["x-head"], reply["text"]) == (200, "h", "a")
    assert (reply["metadata"]["x-user"], reply["metadata"]["cookie"]) == ("u", "visitor=v")


def test_a_page_reads_a_stream_while_it_runs(caller):
    lines = caller.run("firstLines", "/v1/echo/a:expand?script.replies=2&script.hang=true", 2)
    assert lines == [{"text": "a"}, {"text": "a", "index": 1}]


def test_an_event_source_gets_each_reply_once_and_stops(caller):
    events = caller.run("eventsUntilClosed", "/v1/echo/a:expand?script.replies=1&script.code=5&script.message=gone")
    assert events == [["message", {"text": "a"}], ["error", {"code": 5, "message": "gone"}]]
    assert len(caller.backend_calls()) == 1


def test_a_page_sees_the_status_and_trailers_of_an_error(caller):
    status, headers, error = caller.json("/v1/echo", {"script": FAILURE})
    assert (status, headers["x-tail"], error) == (404, "t", {"code": 5, "message": "gone"})
    status, headers, error = caller.json(f"{ECHO}/Echo", {"script": FAILURE}, **{"connect-protocol-version": "1"})
    assert (status, headers["trailer-x-tail"], error) == (404, "t", {"code": "not_found", "message": "gone"})

    failure = b"\x10\x05\x1a\x04gone\x3a\x0b\x0a\x06x-tail\x12\x01t"
    early = caller.grpc_web("Echo", b"\x1a\x15" + failure)["headers"]
    assert (early["grpc-status"], early["grpc-message"], early["x-tail"]) == ("5", "gone", "t")
    one_reply = b"\x40\x01"
    late = caller.grpc_web("Expand", b"\x1a\x17" + failure + one_reply)["body"]
    assert late.startswith("\0\0\0\0\0\x80")
    assert sorted(late[10:].splitlines()) == ["grpc-message: gone", "grpc-status: 5", "x-tail: t"]


def test_a_page_of_an_origin_that_is_not_listed_runs_nothing(site, page):
    caller = Caller(site, page, allowed=False)
    for content_type in ["application/json", "application/grpc-web", "text/plain", "application/x-www-form-urlencoded"]:
        with pytest.raises(Error, match="Failed to fetch"):
            caller.run("call", f"{ECHO}/Echo", {"content-type": content_type}, "{}")
    assert caller.backend_calls() == []
