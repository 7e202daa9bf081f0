"""httpwg's suite for RFC 9113. Each case that fails is listed with its reason."""

import re
import sys

from processes import ROOT, TOOLS, eventually

# The suite wants 200 and a body for any request to `/`, and some cases need an answer that waits for the request's end.
SCHEMA = """
syntax = "proto3";
package root;
import "google/api/annotations.proto";
import "google/api/httpbody.proto";
service Root {
  rpc Any(Page) returns (Page) {
    option (google.api.http) = { custom: { kind: "*" path: "/" } body: "raw" };
  }
}
message Page { google.api.HttpBody raw = 1; }
"""
# All of these are decided inside the h2 library, before the gateway sees anything.
# Some pass at times, as when a stream has already ended by the time that its next frame comes.
FAILING = {
    "h2 ends the connection with PROTOCOL_ERROR, which RFC 9113 (5.4) allows in place of a more exact code": [
        "closed sends headers frame",
        "closed sends headers frame after rst stream",
        "half closed remote sends data frame",
        "half closed remote sends headers frame",
        "invalid header block fragment",
        "sends data frame on invalid stream state",
        "sends ping frame with invalid length",
        "sends priority frame with invalid length",
        "sends rst stream frame with invalid length",
        "sends settings frame with ack and payload",
        "sends settings frame with invalid length",
        "sends settings initial window size with exceeded max window size value",
        "sends settings initial window size with invalid value",
        "sends window update frame with invalid length",
    ],
    "h2 drops the pseudo-header without a word, so it reaches no back end": [
        "sends headers frame with pseudo header in trailer",
    ],
    "h2 closes an idle connection at GOAWAY, at times before the suite's PING has come": [
        "sends goaway frame with unknown error code",
    ],
}
# The suite takes silence for a closed connection, and so for a pass, unless some frame comes while it waits.
PINGS = "[listener_defaults]\nkeepalive_interval = '5s'\nkeepalive_timeout = '1h'"


def test_only_the_listed_cases_fail(site):
    (site.directory / "root.proto").write_text(SCHEMA)
    imports = [f"-I{ROOT}/proto/imports", f"-I{ROOT}/tests/backend/proto"]
    site.run(
        sys.executable, "-m", "grpc_tools.protoc", "-I.", *imports, "--include_imports", "-oroot.binpb", "root.proto"
    )
    (site.directory / "tidegate.toml").write_text(PINGS)
    backend = site.backend("--descriptors", "root.binpb")
    gateway = site.serve("gateway", "--config", "tidegate.toml", "--backend", backend.address)
    eventually("its schema", lambda: site.run("curl", "-sf", gateway.address, check=False).returncode == 0)

    suite = [TOOLS / "cargo/bin/httpwg", "--verbose", "--connect-timeout", "10000", "--frame-timeout", "10000"]
    said = site.run(*suite, "--address", gateway.address, check=False).stderr
    ran, passed = ({*re.findall(rf"{word}: .* :: (.*)", said)} for word in ["Running test", "Test passed"])
    assert len(ran) > 100
    assert ran - passed <= {case for cases in FAILING.values() for case in cases}, said
