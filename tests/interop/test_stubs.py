"""Stubs from each language's standard plugin, and the examples that use them."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from google.rpc import error_details_pb2

from processes import ROOT, TOKEN

TOUR = """\
handshake: version 1
record 1: first
record 2: second
job: JOB_STATE_SUCCEEDED
output: hello
durable call: kept
error: code 5, JOB_UNKNOWN from tidegate
"""


def run(directory, *argv, **env):
    done = subprocess.run(argv, cwd=directory, env={**os.environ, **env}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in ["proto", "examples"]:
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name)
    # Debian gives this plugin another name than its makers do.
    (tmp_path / "protoc-gen-grpc-java").symlink_to(shutil.which("grpc_java_plugin"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path / "checkout"


def build_python(example):
    run(example, "./generate")
    return lambda **env: run(example, "python", "main.py", **env)


def build_go(example):
    run(example, "buf", "generate")
    assert run(example, "gofmt", "-d", "main.go") == ""
    # Debian's libraries are laid out for GOPATH mode, in which a module's path is its directory.
    workspace = example.parent / "gopath"
    module = re.match(r"module (\S+)", (example / "go.mod").read_text())[1]
    shutil.copytree(example, workspace / "src" / module)
    gopath = {"GO111MODULE": "off", "GOPATH": f"{workspace}:/usr/share/gocode"}
    run(example, "go", "build", f"{module}/gen/...", **gopath)
    run(example, "go", "build", "-o", "tour", module, **gopath)
    return lambda **env: run(example, "./tour", **env)


def build_java(example):
    run(example, "buf", "generate")
    # Debian's proto-google-common-protos is older than ErrorInfo, which the release in pom.xml has.
    googleapis = Path(error_details_pb2.__file__).parents[2]
    run(example, "protoc", "-I", googleapis, "--java_out=src/main/java", "google/rpc/error_details.proto")
    run(example, "cp", "--recursive", "--symbolic-link", "/usr/share/maven-repo", "repository")
    versions = [f"-D{library}.version=debian" for library in ["protobuf", "grpc", "common-protos"]]
    maven = ["mvn", "--quiet", "--batch-mode", "--offline", "-Dmaven.repo.local=repository", *versions]
    quick_start = {"MAVEN_OPTS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"}
    # Debian's Maven writes resets of colour even in batch mode.
    return lambda **env: run(example, *maven, "compile", "exec:java", **quick_start, **env).replace("\x1b[0m", "")


@pytest.mark.parametrize("language", ["python", "go", "java"])
def test_the_example_makes_its_tour(site, checkout, language):
    tour = {"python": build_python, "go": build_go, "java": build_java}[language](checkout / "examples" / language)
    gateway = site.up("--backend", site.backend().address)
    assert tour(TIDEGATE_ENDPOINT=gateway.address, TIDEGATE_TOKEN=TOKEN) == TOUR

    listed = site.run("curl", "-fsSH", f"authorization: Bearer {TOKEN}", f"{gateway.address}/tidegate/v1/jobs")
    assert [job["kind"] for job in json.loads(listed.stdout)["jobs"]] == ["JOB_KIND_DURABLE_CALL", "JOB_KIND_SUBMITTED"]


def test_stubs_hold_the_public_api_and_nothing_of_googleapis(checkout):
    run(checkout / "proto", "buf", "generate")
    public = {path.name for path in (ROOT / "proto/tidegate").iterdir()} - {"internal"}
    for language in ["go", "java", "python"]:
        [top] = (checkout / "proto/gen" / language).iterdir()
        assert top.name == "tidegate"
        assert {path.name.replace("_", "") for path in top.iterdir()} == {name.replace("_", "") for name in public}


def test_every_public_file_sets_its_language_options():
    image = json.loads(run(ROOT / "proto", "buf", "build", "--output", "-#format=json"))
    public = [file for file in image["file"] if re.match(r"tidegate/(?!internal/)", file["name"])]
    assert public
    for file in public:
        options = file.get("options", {})
        assert options.get("goPackage", "").startswith(os.path.dirname(file["name"]) + ";"), file["name"]
        assert options["javaPackage"] == file["package"].replace("_", "")
        assert options["javaMultipleFiles"] and options["javaOuterClassname"].endswith("Proto")
