"""Protobuf's own conformance runner judges the gateway's JSON."""

import re
import sys
from pathlib import Path

import pytest

from processes import TOOLS

RUNNER = TOOLS / "conformance/protoc"
MESSAGES = {
    "proto2": "proto2.TestAllTypesProto2",
    "proto3": "proto3.TestAllTypesProto3",
    "proto2_editions": "editions.proto2.TestAllTypesProto2",
    "proto3_editions": "editions.proto3.TestAllTypesProto3",
    "edition2023": "editions.TestAllTypesEdition2023",
}
MESSAGES = {file: f"protobuf_test_messages.{name}" for file, name in MESSAGES.items()}
# The short cut leaves a group to the general way.
CASES = """
message Held{n} {{ {name} held = 1 [features.message_encoding = DELIMITED]; }}
"""
METHODS = """
rpc Fast{n}({name}) returns ({name}) {{ option (google.api.http) = {{ post: "/fast/{name}" body: "*" }}; }}
rpc General{n}(Held{n}) returns (Held{n}) {{
  option (google.api.http) = {{ post: "/general/{name}" body: "held" response_body: "held" }};
}}
"""


def write_schema(site):
    def each(text):
        return "".join(text.format(n=n, name=name) for n, name in enumerate(MESSAGES.values()))

    imports = [f"conformance/messages/test_messages_{file}.proto" for file in MESSAGES]
    head = "".join(f'import "{file}";' for file in [*imports, "google/api/annotations.proto"])
    (site.directory / "cases.proto").write_text(
        f'edition = "2024"; {head} {each(CASES)} service Cases {{ {each(METHODS)} }}'
    )
    protoc = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        "-I.",
        f"-I{RUNNER}/include",
        f"-I{Path(__file__).parents[2]}/proto/imports",
    ]
    site.run(*protoc, "--include_imports", "-ocases.binpb", "cases.proto")
    site.run(*protoc, "--python_out=.", "conformance/conformance.proto")


@pytest.mark.parametrize("way", ["fast", "general"])
def test_every_required_and_recommended_json_case_passes(site, way):
    write_schema(site)
    testee, gateways = site.address(), []
    for lenient in ["false", "true"]:
        backend = f"[backends.a]\naddresses = ['{testee}']\nschema.descriptor_set = 'cases.binpb'"
        config = f"{backend}\n[[routes]]\nwait_for_ready = true\n[http]\nignore_unknown_fields = {lenient}"
        (site.directory / f"{lenient}.toml").write_text(config)
        gateways.append(site.serve("gateway", "--config", f"{lenient}.toml").address)
    site.environment["PYTHONPATH"] = str(site.directory)
    libraries = next((TOOLS / "glibc").glob("*/sysroot/lib64"))
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", f"{libraries}:{TOOLS}/glibc/lib"]
    runner = [*loader, RUNNER / "_bin/conformance_test_runner", "--enforce_recommended", "--maximum_edition", "2024"]
    done = site.run(
        *runner, sys.executable, Path(__file__).with_name("conformance_testee.py"), testee, *gateways, way, check=False
    )

    assert done.returncode == 0, done.stderr[-20_000:]
    assert int(re.findall(r"PASSED: (\d+) successes", done.stderr)[0]) > 2800
