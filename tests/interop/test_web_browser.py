"""Prometheus's own interface and a WebSocket application in Chromium, on the port that has gRPC and REST."""

import re
from types import SimpleNamespace

from playwright.sync_api import expect

from consoles import click, sign_in
from processes import eventually
from webs import application, backend, fetch, gateway, reconfigure, route, status


def prometheus(site, public, name, address=None):
    address = address or site.address()
    scrape = f"{{job_name: own, scrape_interval: 1s, static_configs: [{{targets: ['{address}']}}]}}"
    (site.directory / f"{name}.yml").write_text(f"scrape_configs: [{scrape}]")
    flags = [f"--config.file={name}.yml", f"--storage.tsdb.path={name}", f"--web.listen-address={address}"]
    return site.start(address, "prometheus", *flags, f"--web.external-url=http://{public}/prom", "--web.route-prefix=/")


def test_pages_work_through_a_reload_and_a_rolling_restart(site, page):
    public = site.address()
    chats = [application(site, name) for name in "ab"]
    monitors = [prometheus(site, public, name) for name in "ab"]
    config = backend(*chats) + backend(*monitors, name="prom", more="health.path = '/-/ready'")
    config += route("/chat/*") + route("/prom/*", "strip_prefix = '/prom'", to="prom")
    flags = ["--backend", site.backend().address]
    server = gateway(site, config, *flags, start=lambda *flags: site.serve("gateway", *flags, address=public))

    def until_all_serve():
        eventually("every replica", lambda: len(re.findall(r"\d +serving", status(site, server))) == 5)

    def use_everything(word):
        # A message that is sent while the page reconnects is lost, so it is sent until its echo shows.
        say = f"socket.readyState == 1 && socket.send('{word}'), reply.textContent.endsWith('{word}')"
        page.wait_for_function(say, polling=100)
        graph.goto(f"http://{public}/prom/classic/graph?g0.expr=vector({len(word)}000)&g0.tab=1")
        expect(graph.locator(".console_table")).to_contain_text(f"{len(word)}000")
        assert fetch(site, public, f"/v1/echo/{word}").json()["text"] == word
        assert (
            word
            in site.run(
                "grpcurl", "-plaintext", "-d", f'{{"text":"{word}"}}', public, "test.echo.v1.EchoService/Echo"
            ).stdout
        )

    until_all_serve()
    graph, failures = page.context.new_page(), []
    page.context.on("response", lambda response: response.status >= 500 and failures.append(response.url))
    page.goto(f"http://{public}/chat/index.html")
    use_everything("one")
    assert page.evaluate("[document.cookie, localStorage.visits]") == ["own=1", "1"]

    reconfigure(site, server, config + route("/new/*"))
    use_everything("reloaded")
    expect(page.locator("#opened")).to_have_text("1")

    for place, name in enumerate("ab"):
        for old in [chats[place], monitors[place]]:
            old.process.terminate()
            old.process.wait()
        use_everything(f"without{name * (place + 2)}")
        application(site, name, address=chats[place].address)
        prometheus(site, public, name, monitors[place].address)
        until_all_serve()
    use_everything("again")
    assert not failures and page.locator("#opened").inner_text() != "1"


def test_the_console_moves_to_an_origin_of_its_own(site, page):
    config = "[http]\npath_prefix = '/api'\n" + backend(application(site)) + route("/*")
    server = gateway(site, config, "--backend", site.backend().address)
    assert fetch(site, server.address, "/_tidegate/").status == 404
    assert "No listener has the console" in status(site, server) and "No listener has" in server.log.read_text()

    own = SimpleNamespace(address=site.address())
    reconfigure(
        site, server, f"{config}[[listeners]]\naddress = '{own.address}'\nserves = ['tidegate', 'http', 'reflection']"
    )
    assert f"The console is at http://{own.address}/_tidegate/" in status(site, server)
    assert fetch(site, own.address, "/index.html").status == 404
    sign_in(page, own, at="#/methods/grpc.health.v1.Health/Check")
    click(page, "Send")
    expect(page.get_by_text("SERVING")).to_be_visible()
