"""The console's pages on durable calls, in a real browser."""

import json
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect

from consoles import MARKUP, card, click, open_address, open_tab, search, sign_in, watched
from processes import TOKEN, eventually

NOT_FOUND, DATA_LOSS = 5, 15


@pytest.fixture
def page(browser, page):
    """In a time zone that is not the machine's."""
    with browser.new_context(viewport=page.viewport_size, timezone_id="Asia/Tokyo", locale="en-US") as context:
        yield from watched(context.new_page())


@pytest.fixture
def gateway(site):
    backend = f'[backends.echo_one]\naddresses = ["{site.backend().address}"]\n'
    (site.directory / "gateway.toml").write_text(f"[http]\nuse_proto_names = true\n{backend}")
    return site.up("--config", "gateway.toml")


def send(gateway, text="", code=0, headers=None):
    """Makes an async call, and gives its id."""
    body = json.dumps({"text": text, "script": {"code": code, "message": text}}).encode()
    headers = {"content-type": "application/json", "tidegate-durable": "async", **(headers or {})}
    with urlopen(Request(f"http://{gateway.address}/test.echo.v1.EchoService/Put", body, headers)) as response:
        return response.headers["tidegate-job"]


def read(gateway, path):
    request = Request(f"http://{gateway.address}/tidegate/v1/{path}", headers={"authorization": f"Bearer {TOKEN}"})
    with urlopen(request) as response:
        return json.load(response)


def until_there_are(gateway, number, state):
    path = f"calls?filter.states=TASK_STATE_{state}"
    eventually(f"{number} {state} calls", lambda: len(read(gateway, path).get("calls", [])) == number)


def attempts(gateway, call):
    return len(read(gateway, f"calls/{call}/details").get("attempts", []))


def test_a_search_is_kept_in_the_address_and_a_call_shows_its_messages_as_text(gateway, page):
    send(gateway, "other", NOT_FOUND)
    send(gateway, MARKUP, headers={"idempotency-key": "a/b?c&d"})
    send(gateway, MARKUP, NOT_FOUND, {"idempotency-key": MARKUP, "tidegate-order-key": MARKUP, "x-note": MARKUP})
    until_there_are(gateway, 2, "FAILED")
    sign_in(page, gateway, at="#/calls")

    rows = search(page, {"Method": "Put", "failed": True, "Where": f"text={MARKUP}", "Since": "1h 30m"})
    page.reload()
    expect(page.get_by_label("Where")).to_have_value(f"text={MARKUP}")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("GMT+9")
    expect(rows.get_by_text(MARKUP)).to_have_count(3)
    expect(page.locator("main img, main b")).to_have_count(0)
    rows.get_by_role("link").click()
    assert json.loads(page.get_by_label("Reply").inner_text()) == {"code": "NOT_FOUND", "message": MARKUP}
    expect(page.get_by_label("Metadata")).to_contain_text(MARKUP)
    expect(card(page, "Attempts").locator("tbody tr")).to_contain_text(f"NOT_FOUND: {MARKUP}")
    expect(page.locator("main img, main b")).to_have_count(0)
    click(page, "Retry")
    expect(card(page, "Attempts").locator("tbody tr")).to_have_count(2)

    page.go_back()
    search(page, {"Idempotency key": "a/b?c&d"}).get_by_role("link").click()
    expect(page.get_by_role("status")).to_have_text("succeeded")
    for message in ["Request", "Reply"]:
        assert json.loads(page.get_by_label(message).inner_text())["text"] == MARKUP


def test_a_filter_with_a_mistake_names_it_and_acts_on_nothing(gateway, page):
    send(gateway, code=NOT_FOUND)
    sign_in(page, gateway)
    for query, complaint in [
        ("cod=INTERNAL", '"cod" is no filter'),
        ("code=", "code has no value"),
        ("key=a&key=b", "key is given twice"),
        ("state=broken", '"broken" is no state'),
        ("since=2031-05-04T09:00:00", "a time with its zone"),
        ("since=2031-02-30T09:00:00Z", "is no time"),
        ("until=5ms", '"5ms" is no time'),
        ("code=INTERNL", "INTERNL"),
        ("backend=echo_on", "echo_one"),
        ("where=txet%3Da", "txet"),
    ]:
        open_address(page, gateway, f"#/calls?{query}")
        expect(card(page, "Matching calls").locator(".problem")).to_contain_text(complaint)
        click(page, "Retry all that match…")
        expect(page.get_by_role("dialog").locator(".problem")).to_contain_text(complaint)
        expect(page.get_by_role("dialog").get_by_role("button")).to_have_text(["Close"])


def test_paging_goes_through_empty_and_short_pages(gateway, page):
    calls = [send(gateway)[:8] for _ in range(30)][::-1]

    def in_small_pages(route):
        """A long scan gives such pages. Here every other one is empty."""
        url = re.sub(r"page_size=(\d+)", lambda size: f"page_size={min(7, int(size[1]))}", route.request.url)
        if "page_token=empty" in url:
            return route.fulfill(response=route.fetch(url=url.replace("page_token=empty", "page_token=")))
        token = re.search(r"page_token=([^&]*)|$", url)[1] or ""
        route.fulfill(json={"nextPageToken": f"empty{unquote(token)}"})

    page.route("**/v1/calls?*", in_small_pages)
    sign_in(page, gateway, at="#/calls")
    listed = card(page, "Matching calls").locator("tbody a")
    expect(listed).to_have_text(calls[:25])
    click(page, "Next")
    expect(listed).to_have_text(calls[25:])
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    click(page, "Previous")
    expect(listed).to_have_text(calls[:25])
    page.unroute_all(behavior="ignoreErrors")


def test_a_retry_of_all_takes_only_the_calls_that_were_counted(gateway, page):
    counted = [send(gateway, code=DATA_LOSS) for _ in range(3)]
    once = send(gateway, code=DATA_LOSS, headers={"tidegate-attempts": "1"})
    other = send(gateway, code=NOT_FOUND)
    until_there_are(gateway, 5, "FAILED")
    page.clock.set_system_time(datetime.now(UTC) + timedelta(hours=1))
    sign_in(page, gateway, at="#/calls")

    page.get_by_label("Code").fill("DATA_LOSS")
    expect(page.get_by_role("button", name="Retry all")).to_be_disabled()
    click(page, "Search")
    click(page, "Retry all that match…")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("3 calls would be retried")
    later = send(gateway, code=DATA_LOSS)
    until_there_are(gateway, 6, "FAILED")
    assert [attempts(gateway, call) for call in counted] == [1, 1, 1]

    click(dialog, "Retry 3 calls")
    expect(dialog).to_contain_text("3 calls retried.")
    expect(dialog).to_contain_text("1 more left alone: for at most one delivery")
    until_there_are(gateway, 6, "FAILED")
    assert [attempts(gateway, call) for call in [*counted, once, other, later]] == [2, 2, 2, 1, 1, 1]

    open_address(page, gateway, f"#/calls/{once}")
    click(page, "Retry")
    click(dialog, "Send again")
    expect(card(page, "Attempts").locator("tbody tr")).to_have_count(2)


def test_a_count_that_has_grown_is_shown_again(site, gateway, page):
    cli = [site.tidegate, "--endpoint", gateway.address, "call"]
    first = send(gateway, code=NOT_FOUND)
    until_there_are(gateway, 1, "FAILED")
    site.run(*cli, "pause", "--method", "Put")
    send(gateway, code=NOT_FOUND)
    sign_in(page, gateway, at="#/calls")
    click(page, "Retry all that match…")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("No filter is set")
    expect(dialog).to_contain_text("1 call would be retried")

    site.run(*cli, "resume", "--method", "Put")
    until_there_are(gateway, 2, "FAILED")
    click(dialog, "Retry 1 call")
    expect(dialog.get_by_role("button", name="Retry 2 calls")).to_be_visible()
    expect(dialog).to_contain_text("none was retried")
    assert attempts(gateway, first) == 1


def test_a_pause_makes_a_backlog_that_can_be_found_and_cancelled(gateway, page):
    sign_in(page, gateway, at="#/calls")
    click(page, "Pause…")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Back end").fill("echo_on")
    click(dialog, "Pause")
    expect(dialog.get_by_role("alert")).to_contain_text("there is no back end")
    dialog.get_by_label("Back end").fill("echo_one")
    click(dialog, "Pause")
    expect(page.locator(".notice")).to_contain_text("Deliveries to echo_one have been paused")

    for key in ["small", MARKUP, MARKUP]:
        send(gateway, headers={"tidegate-order-key": key})
    open_tab(page, "Overview")
    expect(card(page, "Durable calls")).to_contain_text("paused")
    card(page, "Durable calls").get_by_role("link", name="3").click()
    keys = card(page, "Keys with a backlog")
    expect(keys.locator("td:first-child")).to_have_text([MARKUP, "small"])
    expect(card(page, "Groups with a backlog").locator("td:nth-child(2)")).to_have_text("3")
    keys.get_by_role("combobox").select_option(label="Oldest first")
    expect(keys.locator("td:first-child")).to_have_text(["small", MARKUP])

    keys.get_by_role("link", name=MARKUP).click()
    rows = card(page, "Matching calls").locator("tbody tr")
    expect(rows).to_have_count(2)
    rows.last.get_by_role("link").click()
    expect(page.locator("dl").filter(has_text="Why it waits")).to_contain_text("pause")
    page.go_back()
    click(page, "Cancel all that match…")
    expect(page.locator("main img, main b, dialog img, dialog b")).to_have_count(0)
    click(dialog, "Cancel 2 calls")
    expect(dialog).to_contain_text("2 calls cancelled.")
    click(dialog, "Close")

    click(page, "Resume")
    expect(page.locator(".notice")).to_have_count(0)
    until_there_are(gateway, 1, "SUCCEEDED")
    until_there_are(gateway, 2, "CANCELLED")


def test_a_call_inside_a_job_is_found_and_left_to_its_job(site, gateway, page):
    tasks = [{"call": {"method": "/test.echo.v1.EchoService/Put"}, "delay": delay} for delay in ["0s", "3600s"]]
    headers = ["-H", f"authorization: Bearer {TOKEN}", "-H", "content-type: application/json"]
    site.run("curl", "-sf", *headers, f"{gateway.address}/tidegate/v1/jobs", "-d", json.dumps({"tasks": tasks}))
    until_there_are(gateway, 1, "SUCCEEDED")
    sign_in(page, gateway, at="#/calls?state=waiting")
    click(page, "Cancel all that match…")
    expect(page.get_by_role("status")).to_contain_text("0 calls would be cancelled.1 more left alone: inside jobs")
    page.keyboard.press("Escape")
    card(page, "Matching calls").get_by_role("link").click()
    expect(page.get_by_role("status")).to_have_text("waiting")
    page.get_by_role("link", name="Task 1 of a job").click()
    expect(card(page, "Tasks").locator("tbody tr")).to_have_count(2)


def test_the_overview_shows_no_figure_before_it_has_one(gateway, page):
    held = []
    page.route("**/_tidegate/metrics", lambda request: held.append(request))
    send(gateway, code=NOT_FOUND)
    sign_in(page, gateway)
    expect(card(page, "Back ends").locator("td.number")).to_have_text(["–", "–", "–"])
    expect(card(page, "Busiest methods")).not_to_contain_text("No call has gone")


def test_the_overview_opens_with_the_deliveries_that_failed_before(gateway, page):
    for _ in range(4):
        send(gateway, code=NOT_FOUND)

    def failures():
        return sum(
            int(it["deliveries"].get("errors", 0)) for it in read(gateway, "gateway/traffic").get("intervals", [])
        )

    eventually("the failures to be in the history", lambda: failures() == 4)
    sign_in(page, gateway)
    expect(card(page, "Errors").locator(".readout")).to_have_text(["0%calls", "100%deliveries"])
    expect(card(page, "Errors")).to_contain_text("15 min ago")
    expect(card(page, "Errors").locator("path.line.bad")).to_have_attribute("d", re.compile(r"^M[\d.]+,0\.00L"))
    expect(card(page, "Back ends")).to_contain_text("echo_one")
    send(gateway, code=NOT_FOUND)
    expect(card(page, "Back ends")).to_contain_text("100% of deliveries")
    card(page, "Durable calls").get_by_role("link", name="5").click()
    expect(card(page, "Matching calls").locator("tbody tr")).to_have_count(5)
