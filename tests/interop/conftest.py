import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from processes import PATIENCE, Site


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site
        # pytest shows this only for a test that failed.
        for server in site.servers:
            print(f"--- {server.process.args}", *server.log.read_text(errors="replace").splitlines()[-30:], sep="\n")


@pytest.fixture(scope="session")
def browser():
    """Debian's Chromium."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium")


@pytest.fixture
def page(browser):
    expect.set_options(timeout=PATIENCE * 1000)
    with browser.new_context(viewport={"width": 1360, "height": 900}) as context:
        context.set_default_timeout(PATIENCE * 1000)
        yield context.new_page()
