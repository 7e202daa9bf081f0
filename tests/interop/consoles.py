"""Drives the console in a browser."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect

from processes import TOKEN

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def watched(page):
    """For a fixture. Fails a test whose page threw, broke its own policy, or asked another origin for anything."""
    faults, origins = [], set()
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda line: re.search("Content Security|Trusted", line.text) and faults.append(line.text))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    assert not faults
    assert len(origins) == 1


def sign_in(page, gateway, token=TOKEN, at=""):
    page.goto(f"http://{gateway.address}/_tidegate/{at}")
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


@contextmanager
def leaving(page):
    """Waits until a new address has replaced the view. What is typed or clicked before then goes to the old one."""
    old, address = page.locator("main > :visible").first.element_handle(), page.evaluate("location.hash")
    yield
    if page.evaluate("location.hash") != address:
        old.wait_for_element_state("hidden")


def open_tab(page, name):
    with leaving(page):
        page.get_by_role("navigation").get_by_role("link", name=name).click()


def open_address(page, gateway, at):
    with leaving(page):
        page.goto(f"http://{gateway.address}/_tidegate/{at}")


def card(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title, exact=True))


def click(place, button):
    place.get_by_role("button", name=button, exact=True).click()


def search(page, conditions):
    """Fills the Calls page's form, by its labels, and gives the rows that it finds."""
    expect(page.get_by_role("search")).to_be_visible()
    for button, values in [("Clear", {}), ("Search", conditions)]:
        form = page.get_by_role("search")
        for label, value in values.items():
            field = form.get_by_label(label, exact=True)
            field.check() if value is True else field.fill(value)
        # Each search makes the page anew.
        old = form.element_handle()
        click(form, button)
        old.wait_for_element_state("hidden")
    return card(page, "Matching calls").locator("tbody tr")
