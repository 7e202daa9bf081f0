"""The console, in a real browser."""

import json
import re

import pytest
from playwright.sync_api import expect

from consoles import MARKUP, card, open_tab, sign_in, watched
from processes import TOKEN, eventually


@pytest.fixture
def page(page):
    yield from watched(page)


def try_call(page, method, request, metadata="", durability="Ordinary call"):
    open_tab(page, "Methods")
    page.get_by_label("Filter").fill(method)
    page.locator(f'a[href="#/methods/{method}"]').click()
    expect(page.get_by_role("heading", name=method, exact=True)).to_be_visible()
    page.get_by_role("textbox", name="Request").fill(request)
    page.get_by_role("textbox", name="Metadata").fill(metadata)
    if durability != "Ordinary call":
        page.get_by_label("Durability").select_option(label=durability)
    page.get_by_role("button", name="Send").click()
    return page.get_by_role("status"), page.get_by_role("log", name="Reply")


def submit(site, gateway, *arguments, stdin=""):
    site.run(site.tidegate, "--endpoint", gateway.address, "run", "--detach", *arguments, stdin=stdin)


def test_signing_in_takes_the_right_token_and_lasts_until_signing_out(site, page):
    gateway = site.up("--backend", site.backend().address)
    sign_in(page, gateway, "not-the-token")
    expect(page.get_by_role("alert")).to_contain_text("token")
    expect(page.get_by_role("navigation")).to_be_hidden()

    sign_in(page, gateway)
    expect(card(page, "Back ends")).to_contain_text("healthy")
    expect(card(page, "Cluster")).to_contain_text("leader")
    page.reload()
    open_tab(page, "Cluster")
    expect(card(page, "Executors")).to_contain_text("active")

    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_call_can_be_tried_and_shows_in_the_traffic(site, page):
    sign_in(page, site.up("--backend", site.backend().address))
    echo = "test.echo.v1.EchoService"

    request = json.dumps({"text": MARKUP, "script": {"echoMetadata": True}})
    with page.expect_request(f"**/{echo}/Echo") as sent:
        status, reply = try_call(page, f"{echo}/Echo", request, "x-colour: teal")
    expect(status).to_contain_text("OK")
    answer = json.loads(reply.inner_text())
    assert (answer["text"], answer["metadata"]["x-colour"]) == (MARKUP, "teal")
    assert "authorization" not in sent.value.headers

    status, reply = try_call(
        page, f"{echo}/Expand", json.dumps({"script": {"replies": 3, "code": 5, "message": MARKUP}})
    )
    expect(status).to_contain_text("NOT_FOUND")
    expect(reply).to_contain_text('"index": 2')
    expect(reply).to_contain_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)

    status, reply = try_call(page, "tidegate.journal.v1.JournalService/CreateJournal", '{"journal": "orders"}')
    expect(status).to_contain_text("OK")

    status, _ = try_call(page, f"{echo}/Put", '{"text": "kept"}', durability="Durable: wait")
    status.get_by_role("link", name="Open its job").click()
    expect(page.get_by_role("status")).to_have_text("succeeded")
    expect(page.get_by_role("log", name="Output")).to_contain_text('"text": "kept"')

    open_tab(page, "Overview")
    expect(card(page, "Busiest methods")).to_contain_text("EchoService/Expand")
    expect(card(page, "Latency").locator("path.line").first).to_have_attribute("d", re.compile(r"^M\d"))


def test_a_back_end_gets_none_of_the_browsers_cookies(site, page):
    gateway = site.up("--backend", site.backend().address)
    page.context.add_cookies([{"name": "session", "value": "of-another-app", "url": f"http://{gateway.address}/"}])
    sign_in(page, gateway)
    status, reply = try_call(page, "test.echo.v1.EchoService/Echo", json.dumps({"script": {"echoMetadata": True}}))
    expect(status).to_contain_text("OK")
    metadata = json.loads(reply.inner_text())["metadata"]
    assert "user-agent" in metadata and "cookie" not in metadata


def test_each_routes_guard_is_shown_and_a_misspelt_one_is_a_problem(site, page):
    routes = "[[routes]]\nservice = 'test.echo.v1.EchoServcie'\nauth = ['token']"
    (site.directory / "gateway.toml").write_text(routes)
    sign_in(page, site.up("--backend", site.backend().address, "--config", "gateway.toml"))
    open_tab(page, "Back ends")
    expect(card(page, "Routes")).to_contain_text("auth token")
    expect(card(page, "Routes")).to_contain_text("A call that matches no route is refused")
    expect(page.locator("p.problem:visible")).to_contain_text("did you mean `test.echo.v1.EchoService`?")


def test_a_jobs_output_is_followed_and_the_job_is_cancelled_and_retried(site, page):
    gateway = site.separate_roles()
    sign_in(page, gateway)
    wait = "until [ -e go ]; do sleep 0.05; done"
    # The euro sign's bytes are printed on both sides of the wait.
    script = f"echo '{MARKUP}'; printf '\\342\\202'; {wait}; printf '\\254 paid'; echo oh >&2; sleep 600"
    submit(site, gateway, "--", "sh", "-c", script)

    open_tab(page, "Jobs")
    page.locator("main").get_by_role("link").click()
    output, state = page.get_by_role("log", name="Output"), page.get_by_role("status")
    expect(output).to_have_text(MARKUP)
    expect(state).to_have_text("running")
    (site.directory / "go").touch()
    expect(output).to_contain_text("€ paid")
    expect(output.locator(".stderr")).to_have_text("oh")
    expect(page.locator("main img, main b")).to_have_count(0)

    page.get_by_role("button", name="Cancel").click()
    expect(state).to_have_text("cancelled")
    jobs = json.loads(
        site.run("curl", "-sH", f"authorization: Bearer {TOKEN}", f"{gateway.address}/tidegate/v1/jobs").stdout
    )
    assert [job["state"] for job in jobs["jobs"]] == ["JOB_STATE_CANCELLED"]

    page.get_by_role("button", name="Retry").click()
    expect(state).to_have_text("running")
    expect(card(page, "Attempts").locator("tbody tr")).to_have_count(2)
    page.get_by_role("button", name="Cancel").click()
    expect(state).to_have_text("cancelled")


@pytest.mark.parametrize("failing", ["2", "17"])
def test_a_failed_job_opens_at_its_failed_task(site, page, failing):
    gateway = site.up()
    script = f'echo "item $0"; [ "$0" != {failing} ]'
    items = "\n".join(map(str, range(20)))
    command = ["run", "--each", "-", "--", "sh", "-c", script]
    site.run(site.tidegate, "--endpoint", gateway.address, *command, stdin=items, check=False)
    sign_in(page, gateway, at="#/jobs")
    page.locator("main").get_by_role("link").click()
    expect(page.get_by_role("log", name="Output")).to_have_text(f"item {failing}")
    expect(card(page, "Tasks").get_by_role("button", pressed=True)).to_have_text(failing)


def test_names_comments_and_errors_stay_text_on_every_page(site, page):
    (site.directory / "shop.proto").write_text(
        f'syntax = "proto3";\npackage shop;\nservice Shop {{\n// {MARKUP}\nrpc Buy(Item) returns (Item);\n}}\n'
        f"message Item {{\n// {MARKUP}\nstring name = 1;\n}}\n"
    )
    config = site.directory / "tidegate.toml"
    backend = f'[backends.shop]\naddresses = ["{site.address()}"]\nschema.proto_files = ["shop.proto"]\n'
    config.write_text(f'{backend}[[routes]]\nauthority = "{MARKUP}"\n')
    gateway = site.up("--config", config, "--label", f"rack={MARKUP}")
    submit(site, gateway, "--name", MARKUP, "--each", "-", "--", "no-such-{}", stdin=MARKUP)
    config.write_text(f'"{MARKUP}" = 1')
    sign_in(page, gateway)

    def shows_it(*places):
        for place in places:
            expect(place).to_contain_text(MARKUP)
        expect(page.locator("main img, main b")).to_have_count(0)

    shows_it(card(page, "Back ends").locator(".problem"), card(page, "Recent jobs"))
    card(page, "Recent jobs").get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("status")).to_have_text("failed")
    shows_it(page.locator("main h1"), card(page, "Tasks"), page.locator("pre.command"))
    open_tab(page, "Back ends")
    shows_it(card(page, "Routes"))
    open_tab(page, "Methods")
    expect(page.get_by_text("Choose a method")).to_be_visible()
    expect(page.get_by_role("button", name="Send")).to_have_count(0)
    page.get_by_role("link", name="Buy").click()
    shows_it(card(page, "shop.Shop/Buy"), card(page, "Request fields"))
    open_tab(page, "Cluster")
    shows_it(card(page, "Executors"))


def test_a_gateway_with_only_back_ends_shows_their_health(site, page):
    del site.environment["TIDEGATE_TOKEN"]
    backend = site.backend()
    config = site.directory / "tidegate.toml"
    config.write_text(f'[http]\nuse_proto_names = true\n[backends.shop]\naddresses = ["{backend.address}"]\n')
    gateway = site.serve("gateway", "--config", config)
    eventually("the gateway", lambda: site.run("curl", "-sf", f"{gateway.address}/_tidegate/ready", check=False).stdout)
    page.goto(f"http://{gateway.address}/_tidegate")
    expect(card(page, "Back ends")).to_contain_text("healthy")
    backend.kill()
    expect(card(page, "Back ends")).to_contain_text("down")
    expect(card(page, "Durable calls")).to_have_count(0)
    expect(page.locator(".problem:visible")).to_have_count(0)
