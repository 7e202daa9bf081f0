"""The Dockerfile's stages that build from source."""

import os
import shutil
from pathlib import Path

import pytest

from containers import WAIT_UNTIL_READY, compiled, run
from processes import ROOT


@pytest.fixture
def rust(docker, debian, tmp_path):
    """Stands in for the public Rust image: this machine's toolchain, and the crates of Cargo.lock."""
    context = tmp_path / "rust"
    toolchain = Path(run("rustc", "--print=sysroot").stdout.strip())
    for part in ["bin", "lib"]:
        shutil.copytree(toolchain / part, context / "usr/local" / part)
    run("cargo", "vendor", "--locked", context / "vendor", cwd=ROOT)
    (context / ".cargo").mkdir()
    (context / ".cargo/config.toml").write_text("source.crates-io.replace-with = 'v'\nsource.v.directory = '/vendor'\n")
    compiler = "apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev"
    yield docker.build("rust", f"FROM {debian}\nRUN {compiler}\nCOPY . /", context)
    shutil.rmtree(context)


@pytest.mark.timeout(3600)
def test_a_change_of_source_keeps_the_dependencies_and_reaches_the_image(docker, debian, rust, tmp_path):
    checkout, image = tmp_path / "checkout", docker.name("from-source")
    run("git", "clone", ROOT, checkout)
    profile = os.environ.get("TIDEGATE_IMAGE_PROFILE", "dev")
    arguments = [
        f"--build-arg={value}" for value in [f"RUST_IMAGE={rust}", f"RUNTIME_IMAGE={debian}", f"PROFILE={profile}"]
    ]

    def build(tag):
        log = docker("build", "--progress=plain", *arguments, "-f", "deploy/Dockerfile", "-t", tag, ".", cwd=checkout)
        return compiled(log.stderr)

    build(f"{image}:before")
    main = checkout / "services/cli/src/main.rs"
    main.write_text(main.read_text().replace("/// Run one role", "/// Changed for a test"))
    crates = build(image)
    assert "tidegate" in crates and all(name.startswith("tidegate") for name in crates)
    assert "Changed for a test" in docker("run", "--rm", image, "--help").stdout

    container = docker("run", "--detach", "--network=none", image).stdout.strip()
    try:
        docker("exec", container, *WAIT_UNTIL_READY, "127.0.0.1:7400/_tidegate/ready")
        assert docker("exec", container, "tidegate", "run", "--", "echo", "hello").stdout == "hello\n"
    finally:
        docker("rm", "--force", container)
