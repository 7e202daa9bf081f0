"""Images for the tests. They are made from Debian's packages, so that no container registry is needed."""

import shutil
import uuid

import pytest

from containers import Docker, Project
from processes import BINARIES


@pytest.fixture(scope="session")
def docker(tmp_path_factory):
    docker = Docker(tmp_path_factory.mktemp("docker"), prefix=f"tidegate-test-{uuid.uuid4().hex[:8]}")
    yield docker
    docker.remove_images()


@pytest.fixture(scope="session")
def debian(docker):
    return docker.import_debian()


@pytest.fixture(scope="session")
def images(docker, debian, tmp_path_factory):
    """The variables that make Compose build on the local base, from the programs that are already built."""
    programs = tmp_path_factory.mktemp("programs")
    for name in ["tidegate", "tidegate-test-backend"]:
        shutil.copy(BINARIES / name, programs)
    return {
        "BINARIES": docker.build("binaries", "FROM scratch\nCOPY . /out", programs),
        "RUNTIME_IMAGE": debian,
        "RUST_IMAGE": debian,
        "TIDEGATE_IMAGE": docker.name("tidegate"),
    }


@pytest.fixture
def project(docker, images):
    project = Project(docker, images)
    yield project
    # pytest shows this only for a test that failed.
    print(project.compose("logs", "--tail=40", check=False))
    project.compose("--profile=monitoring", "down", "--volumes", "--timeout=0")
