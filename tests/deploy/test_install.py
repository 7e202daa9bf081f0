"""Both ways to install give a program that works, far from the checkout."""

import shutil
import tarfile

import pytest

from containers import WAIT_UNTIL_READY, compiled, run
from processes import ROOT, Site

pytestmark = pytest.mark.timeout(3600)


def install_and_use(directory, *source):
    # The debug profile, and a target directory that the two share, keep this to minutes.
    target = ROOT / "target/install"
    # Only other people's crates may be reused. Cargo would take ours as fresh, whatever commit they came from.
    for fingerprint in target.glob("debug/.fingerprint/tidegate-*"):
        shutil.rmtree(fingerprint)
    build = ["--locked", "--debug", "--target-dir", target]
    log = run("cargo", "install", *build, "--root", directory, *source, cwd=directory).stderr
    assert {"tidegate", "tidegate-gateway", "tidegate-proto"} <= compiled(log)
    assert [program.name for program in (directory / "bin").iterdir()] == ["tidegate"]
    with Site(directory, binaries=directory / "bin") as site:
        del site.environment["TIDEGATE_TOKEN"]
        site.environment["TIDEGATE_ENDPOINT"] = address = site.address()
        site.start(address, site.tidegate, "up", "--listen", address)
        site.run(*WAIT_UNTIL_READY, f"{address}/_tidegate/ready")
        assert site.run(site.tidegate, "run", "--", "echo", "hello").stdout == "hello\n"


def test_from_git(tmp_path):
    # A clone has a HEAD that cargo can fetch, whatever state the checkout is in.
    run("git", "clone", ROOT, tmp_path / "repository")
    install_and_use(tmp_path, "--git", (tmp_path / "repository").as_uri(), "tidegate")


def test_from_packages(tmp_path):
    # The install below builds what verification would.
    flags = ["--workspace", "--locked", "--no-verify", "--allow-dirty"]
    run("cargo", "package", *flags, "--target-dir", tmp_path, cwd=ROOT)
    for package in (tmp_path / "package").glob("*.crate"):
        with tarfile.open(package) as archive:
            archive.extractall(tmp_path / "crates", filter="data")
    crates = {
        path.name.rsplit("-", 1)[0]: path for path in (tmp_path / "crates").iterdir() if "-test-" not in path.name
    }
    for path in crates.values():
        assert (path / "LICENSE-MIT").is_file() and (path / "LICENSE-APACHE").is_file()

    # The other packages stand where a registry would have them. Only their entries in the lock file change.
    program = crates.pop("tidegate")
    patches = [f"--config=patch.crates-io.{name}.path='{path}'" for name, path in crates.items()]
    run("cargo", "update", "--workspace", *patches, cwd=program)
    install_and_use(tmp_path, "--path", program, *patches)
