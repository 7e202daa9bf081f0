import pytest

from processes import Site


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site
        # pytest shows this only for a test that failed.
        for server in site.servers:
            print(f"--- {server.process.args}", *server.log.read_text(errors="replace").splitlines()[-30:], sep="\n")
