"""The console's graph of steps and its schedules, in a real browser."""

import json
import sys

import pytest
from playwright.sync_api import expect

from consoles import MARKUP, card, click, leaving, open_tab, sign_in, watched
from processes import ROOT, eventually

SHOP = ROOT / "examples/shop"
LARGE_OR_ENDLESS = "[ -e go ] || exec sleep 600; head -c 90000000 /dev/zero | tail | wc"


@pytest.fixture
def page(page):
    yield from watched(page)


@pytest.fixture
def gateway(site):
    shop = site.address()
    site.start(shop, sys.executable, SHOP / "server.py", shop)
    gateway = site.up("--backend", shop)
    site.environment["TIDEGATE_ENDPOINT"] = gateway.address
    eventually("the shop's schema", lambda: lock_till(site, gateway, False))
    return gateway


def lock_till(site, gateway, locked):
    url = f"{gateway.address}/shop.v1.Office/LockTill"
    return site.run("curl", "-sf", url, "-d", json.dumps({"locked": locked}), check=False).returncode == 0


def test_a_saga_is_drawn_with_its_messages_and_is_mended_from_its_page(site, gateway, page):
    assert lock_till(site, gateway, True)
    checkout = (SHOP / "checkout.toml").read_text().replace("kettles = 2", "kettles = 9")
    checkout = checkout.replace('"c-7"', f'"{MARKUP}"').replace('"confirm"', '"<b>confirm</b>"')
    site.run(site.tidegate, "job", "submit", "-", "--wait", stdin=checkout, check=False)
    site.run(site.tidegate, "run", "--", "true")
    sign_in(page, gateway, at="#/jobs")
    page.get_by_label("State").select_option(label="needs attention")
    expect(page.locator("tbody a")).to_have_text(["checkout"])
    page.locator("tbody a").click()

    expect(page.locator("main .problem:visible")).to_contain_text("the till is locked")
    steps = card(page, "Steps")
    states = ["not undone", "failed", "dependency failed", "succeeded · on failure"]
    expect(steps.locator("svg .state")).to_have_text(states)
    expect(steps.locator("svg .edge")).to_have_count(3)
    charge, reserve, confirm, apology = (box.bounding_box() for box in steps.locator("svg rect").all())
    assert charge["x"] < reserve["x"] < confirm["x"] == apology["x"] and confirm["y"] < apology["y"]
    first = steps.locator("tbody tr").first.locator("td")
    expect(first).to_contain_text(["charge", MARKUP, '"id":"pay-1"', '{"paymentId":"pay-1"}'])
    expect(page.locator("main img, main b")).to_have_count(0)
    steps.get_by_role("button", name="apologise").click()
    expect(card(page, "Attempts").locator(".command")).to_have_text("/shop.v1.Office/Mail")

    assert lock_till(site, gateway, False)
    click(page, "Retry")
    expect(page.get_by_role("status")).to_have_text("failedundone")
    expect(steps.locator("svg .state").first).to_have_text("undone")
    expect(page.locator("main .problem:visible")).to_have_count(0)

    job = page.url.rsplit("/", 1)[1]
    for again in [["job", "retry", "--no-restart"], ["call", "retry"]]:
        assert "has been undone" in site.run(site.tidegate, *again, job, check=False).stderr
    click(page, "Start anew")
    click(page, "Run it again")
    expect(first).to_contain_text(['"id":"pay-2"'])


def test_one_task_is_stopped_and_run_again_and_shows_what_it_took(site, gateway, page):
    run = ["run", "--detach", "--each", "-", "--", "sh", "-c", LARGE_OR_ENDLESS, "{/.}"]
    job = site.run(site.tidegate, *run, stdin="in/a.txt\n").stdout.strip()
    sign_in(page, gateway, at=f"#/jobs/{job}")
    attempts = card(page, "Attempts")
    expect(attempts.locator(".command")).to_have_text(f"sh -c '{LARGE_OR_ENDLESS}' a")
    click(attempts, "Stop this task")
    expect(page.get_by_role("status")).to_have_text("cancelled")
    (site.directory / "go").touch()
    click(attempts, "Rerun this task")
    expect(page.get_by_role("status")).to_have_text("succeeded")
    expect(attempts.locator("tbody tr").last.locator("td").last).to_contain_text("iB")
    expect(card(page, "Steps")).to_have_count(0)


def test_a_schedule_is_run_paused_and_deleted(site, gateway, page):
    when = ["--cron", "0 3 29 2 *", "--time-zone", "Europe/Berlin"]
    site.run(site.tidegate, "schedule", "set", "leap", SHOP / "nightly.toml", *when)
    sign_in(page, gateway)
    open_tab(page, "Schedules")
    expect(page.locator("tbody tr")).to_contain_text("0 3 29 2 * (Europe/Berlin)")
    with leaving(page):
        page.get_by_role("link", name="leap").click()
    expect(card(page, "Next times").locator("tbody tr")).to_contain_text(["Feb 29"] * 5)
    expect(card(page, "Its job")).to_contain_text("/shop.v1.Office/Count")

    click(page, "Pause")
    expect(page.get_by_role("status")).to_have_text("paused")
    click(page, "Run now")
    expect(card(page, "Last runs").locator("tbody td")).to_contain_text(["succeeded", "triggered"])
    card(page, "Last runs").get_by_role("link").click()
    expect(card(page, "Steps")).to_contain_text("0 cents taken, 3 left in stock")
    page.get_by_role("link", name="leap").click()
    click(page, "Resume")
    expect(page.get_by_role("status")).to_have_text("active")
    click(page, "Delete")
    click(page, "Delete schedule")
    expect(page.get_by_text("No schedules.")).to_be_visible()
