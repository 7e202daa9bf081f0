"""A real Prometheus scrapes every role, and runs the alert rules and the dashboard's queries."""

import json
import re
import sys
from urllib.request import urlopen

import yaml

from processes import ROOT, eventually
from prometheus import RULES, Prometheus

CASES = ROOT / "tests/interop/alert_cases.yml"
DASHBOARD = ROOT / "deploy/grafana/tidegate.json"


def scrape(server):
    with urlopen(f"http://{server.address}/_tidegate/metrics") as response:
        return response.read().decode()


def work(site, gateway):
    """One call that succeeds, one that fails, a durable one, and a command that fails."""
    echo = ["curl", "-s", "-H", "content-type: application/json", f"{gateway.address}/v1/echo", "-d"]
    site.run(site.tidegate, "--endpoint", gateway.address, "run", "--", "false", check=False)
    site.run(*echo, "{}")
    site.run(*echo, '{"script": {"code": 5}}')
    site.run(*echo, "{}", "-H", "tidegate-durable: wait")


def test_prometheus_scrapes_every_role(site):
    backend = site.backend()
    gateway = site.separate_roles("--backend", backend.address)
    roles = [server for server in site.servers if server is not backend]
    query = Prometheus(site, [role.address for role in roles]).query
    work(site, gateway)

    echo = 'service="test.echo.v1.EchoService",method="Echo"'
    for expression in [
        "count(up == 1) == 4",
        "count(tidegate_build_info) == 4",
        f'sum(tidegate_gateway_calls_total{{{echo},code="OK"}}) == 2',
        f'tidegate_gateway_calls_total{{{echo},code="NOT_FOUND"}} == 1',
        f"histogram_quantile(0.5, tidegate_gateway_call_duration_seconds_bucket{{{echo}}}) > 0",
        "tidegate_gateway_healthy_replicas == 1",
        "tidegate_journal_is_leader == 1 and tidegate_journal_term > 0",
        "tidegate_journal_sync_duration_seconds_count > 0",
        'tidegate_server_calls_total{role="journal",method="Append",code="OK"} > 0',
        "tidegate_manager_active == 1",
        'tidegate_manager_tasks{state="failed"} == 1',
        'tidegate_manager_tasks{state="succeeded"} == 1',
        'tidegate_server_queue_calls{role="resource-manager",class="control"} >= 1',
        "tidegate_executor_slots == on() tidegate_manager_slots",
    ]:
        eventually(expression, lambda: query(expression))  # noqa: B023
    for role in roles:
        site.run("promtool", "check", "metrics", stdin=scrape(role))


def documented():
    """The labels of each metric in the manual's tables."""
    rows = re.findall(r"^\| `((?:tidegate|process)_\w+)` \|(.*?)\|", (ROOT / "docs/observability.md").read_text(), re.M)
    return {name: re.findall(r"`(\w+)`", labels) for name, labels in rows}


def served(page):
    """The labels of each metric that has a sample."""
    samples = re.findall(r"^(\w+?)(?:_bucket|_sum|_count)?(\{.*\})? \S+$", page, re.M)
    return {name: [label for label in re.findall(r'(\w+)="', labels) if label != "le"] for name, labels in samples}


def test_the_manual_lists_exactly_what_is_served_and_the_alerts_use_nothing_else(site):
    gateway = site.up("--backend", site.backend().address, "--otlp-endpoint", site.address(), "--slots", "1")
    work(site, gateway)
    site.run(site.tidegate, "--endpoint", gateway.address, "run", "--detach", "--", "sleep", "600")
    site.run("curl", "-sf", "-H", "tidegate-durable: async", "-H", "tidegate-delay: 1h", f"{gateway.address}/v1/echo/a")
    failing = ["-H", "tidegate-durable: wait", "-d", '{"script": {"code": 5}}']
    site.run("curl", "-s", "-H", "content-type: application/json", *failing, f"{gateway.address}/v1/echo")
    site.run(site.tidegate, "--endpoint", gateway.address, "call", "pause", "--method", "Echo")
    job = '[[tasks]]\ncall = { method = "/test.echo.v1.EchoService/Put", body.script.code = 5 }'
    site.run(site.tidegate, "--endpoint", gateway.address, "schedule", "set", "s", "-", "--every", "1s", stdin=job)
    peers = [site.address() for _ in range(3)]
    nodes = [site.serve("journal", "--data-dir", peer, "--peers", ",".join(peers), address=peer) for peer in peers]

    def everything():
        metrics = served("".join(map(scrape, [gateway, *nodes])))
        return metrics.keys() >= documented().keys() and metrics

    assert eventually("every metric in the manual", everything) == documented()
    for server in [gateway, *nodes]:
        site.run("promtool", "check", "metrics", stdin=scrape(server))
    site.run("promtool", "check", "rules", RULES)
    assert set(re.findall(r"(tidegate_\w+?)(?:_bucket)?\b", RULES.read_text())) <= documented().keys()


def test_the_alerts_pass_their_cases(site):
    site.run("promtool", "test", "rules", CASES)


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    alerts = [rule["alert"] for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    covered = {(check["alertname"], bool(check.get("exp_alerts"))) for check in checks}
    assert covered == {(alert, fires) for alert in alerts for fires in [True, False]}


def dashboard_queries():
    """Each query as Grafana sends it, with one back end chosen."""
    dashboard = json.loads(DASHBOARD.read_text())
    targets = [target for panel in dashboard["panels"] if panel["type"] != "row" for target in panel["targets"]]
    for target in targets:
        expression = target["expr"].replace("$backend", "payments").replace("$__rate_interval", "1m")
        yield expression, re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            yield metric, [label]


def test_every_query_of_the_dashboard_finds_data_with_the_labels_of_its_legend(site):
    backend = site.address()
    site.start(backend, sys.executable, ROOT / "examples/payments/server.py", "--listen", backend, "--bad-deploy")
    (site.directory / "tidegate.toml").write_text(f'backends.payments.addresses = ["{backend}"]')
    gateway = site.up("--config", "tidegate.toml")
    query = Prometheus(site, [gateway.address]).query
    url = f"{gateway.address}/payments.v1.Payments/Charge"

    def has_a_failed_call():
        site.run("curl", "-s", "-H", "tidegate-durable: wait", "-d", '{"amount_cents": 1}', url)
        return "tidegate_manager_failed_calls" in served(scrape(gateway))

    eventually("a failed call", has_a_failed_call)
    site.run(site.tidegate, "--endpoint", gateway.address, "call", "pause", "--backend=payments", "--method=Charge")
    site.run("curl", "-sf", "-H", "tidegate-durable: async", "-d", "{}", url)

    for expression, legend in dashboard_queries():
        # The manager's gauges follow its state by a moment.
        names = set(re.findall(r"(tidegate_\w+?)(?:_bucket)?\b", expression))
        eventually(f"the metrics {names}", lambda: names <= served(scrape(gateway)).keys())  # noqa: B023
        # Prometheus answers 400 to a query that is not valid, and `query` raises that.
        found = eventually(expression, lambda: query(expression))  # noqa: B023
        assert any(series["metric"].keys() >= set(legend) for series in found), expression
