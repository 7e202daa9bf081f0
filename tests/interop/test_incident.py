"""A bad deploy fails 500 charges among declined ones, and an operator puts it right: by the CLI, and in the console."""

import json
import re
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect

from consoles import card, click, open_tab, search, sign_in, watched
from processes import ROOT, eventually
from prometheus import RULES, Prometheus

ALERT = "TidegateDeliveriesFailing"
CONFIG = """
[backends.payments]
addresses = ["{address}"]

[[routes]]
service = "payments.v1.Payments"
durable = {{ mode = "async", order_by = "customer_id", group_by = "tenant" }}
"""


@dataclass(frozen=True)
class Charge:
    key: str
    customer: str
    cents: int
    card: str

    def request(self):
        return {"customerId": self.customer, "tenant": "shop", "amountCents": self.cents, "card": self.card}


def charges(name, number, cents, card="tok_4242"):
    return [Charge(f"{name}-{n}", f"c-{n % 50}", cents + 100 * n, card) for n in range(number)]


# The bad deploy fails an amount that is not whole dollars.
COMPLAINT = Charge("complaint", "c-ada", 1999, "tok_4242")
BROKEN = [*charges("broken", 499, 150), COMPLAINT]
DECLINED = charges("declined", 60, 150, "tok_0002")
SPARED = charges("spared", 40, 100)
DURING_PAUSE = charges("late", 30, 150)


def send(gateway, calls):
    """Each customer's calls go one after another."""
    by_customer = defaultdict(list)
    for call in calls:
        by_customer[call.customer].append(call)

    def send_each(calls):
        for call in calls:
            headers = {"content-type": "application/json", "idempotency-key": call.key}
            url = f"http://{gateway.address}/payments.v1.Payments/Charge"
            urlopen(Request(url, json.dumps(call.request()).encode(), headers)).close()

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(send_each, by_customer.values()))


def start_prometheus(site, gateway):
    """Runs the shipped rules, with seconds for their minutes."""
    rules = RULES.read_text()
    rules = re.sub(r"(\[|offset )\d+m\b", r"\g<1>60s", re.sub(r"\bfor: \d+m\b", "for: 1s", rules))
    (site.directory / "alerts.yml").write_text(rules)
    return Prometheus(site, [gateway.address], site.directory / "alerts.yml")


def firing(prometheus):
    alerts = prometheus.alerts()
    return [it["labels"] for it in alerts if it["labels"]["alertname"] == ALERT and it["state"] == "firing"]


class Terminal:
    """An operator with the CLI."""

    def __init__(self, site, gateway):
        self.call = lambda *words: site.run(site.tidegate, "--endpoint", gateway.address, "call", *words).stdout

    def list(self, *filters):
        return [json.loads(line) for line in self.call("list", "--json", *filters).splitlines()]

    def pause(self, backend):
        assert "Paused" in self.call("pause", "--backend", backend)

    def find(self, customer):
        """The request of the customer's only call, and the error that it got."""
        [found] = self.list("--where", f"customer_id={customer}")
        shown = json.loads(self.call("show", found["jobId"], "--json"))
        return shown["request"], {"code": shown["call"]["code"], "message": shown["call"]["detail"]}

    def replay(self, method, code, expected):
        filters = ["--method", method, "--code", code, "--since", "1h"]
        assert self.call("retry", *filters, "--dry-run") == f"{expected} calls would be retried\n"
        assert self.call("retry", *filters) == f"{expected} calls retried\n"

    def resume(self, backend):
        assert self.call("resume", "--backend", backend) == "Resumed\n"


class Console:
    """The same operator with a browser."""

    def __init__(self, page, gateway):
        self.page, self.dialog = page, page.get_by_role("dialog")
        sign_in(page, gateway)

    def pause(self, backend):
        open_tab(self.page, "Overview")
        failed = card(self.page, "Durable calls").get_by_role("row").filter(has_text=backend)
        failed.get_by_role("link", name=str(len(BROKEN + DECLINED))).click()
        click(self.page, "Pause…")
        expect(self.dialog.get_by_label("Back end")).to_have_value(backend)
        click(self.dialog, "Pause")
        expect(self.page.locator(".notice")).to_contain_text(f"Deliveries to {backend} have been paused")

    def find(self, customer):
        rows = search(self.page, {"Where": f"customer_id={customer}"})
        expect(rows).to_have_count(1)
        rows.get_by_role("link").click()
        return tuple(json.loads(self.page.get_by_label(label).inner_text()) for label in ["Request", "Reply"])

    def replay(self, method, code, expected):
        open_tab(self.page, "Calls")
        search(self.page, {"Method": method, "Code": code, "Since": "1h"})
        click(self.page, "Retry all that match…")
        click(self.dialog, f"Retry {expected} calls")
        expect(self.dialog.get_by_role("status")).to_have_text(f"{expected} calls retried.")
        click(self.dialog, "Close")

    def resume(self, backend):
        click(self.page.locator(".notice").filter(has_text=backend), "Resume")
        expect(self.page.locator(".notice")).to_have_count(0)


@pytest.fixture(params=["cli", "console"])
def new_operator(request, site):
    if request.param == "cli":
        yield lambda gateway: Terminal(site, gateway)
    else:
        for page in watched(request.getfixturevalue("page")):
            yield lambda gateway, page=page: Console(page, gateway)


def test_only_the_bugs_failures_are_replayed(site, new_operator):
    address, ledger_file = site.address(), site.directory / "ledger.jsonl"

    def deploy(*flags):
        server = ROOT / "examples/payments/server.py"
        return site.start(address, sys.executable, server, "--listen", address, "--ledger", ledger_file, *flags)

    def ledger():
        return [json.loads(line) for line in ledger_file.read_text().splitlines()]

    bad_deploy = deploy("--bad-deploy")
    (site.directory / "gateway.toml").write_text(CONFIG.format(address=address))
    gateway = site.up("--config", "gateway.toml")
    prometheus = start_prometheus(site, gateway)
    operator, witness = new_operator(gateway), Terminal(site, gateway)

    def until_none_is_pending():
        eventually("every call to end", lambda: not witness.list("--state", "waiting,running", "--limit", "1"))

    # A customer's declined and spared calls fall between the broken ones.
    send(gateway, [*BROKEN[:250], *DECLINED, *SPARED, *BROKEN[250:]])
    until_none_is_pending()
    [alert] = eventually(ALERT, lambda: firing(prometheus))
    assert (alert["backend"], alert["method"]) == ("payments", "Charge")

    operator.pause(alert["backend"])
    before_pause = ledger()
    send(gateway, DURING_PAUSE)
    error = {"code": "INTERNAL", "message": "cannot round the amount"}
    assert operator.find(COMPLAINT.customer) == (COMPLAINT.request(), error)

    bad_deploy.kill()
    deploy()
    operator.replay(alert["method"], error["code"], expected=500)
    assert len(witness.list("--state", "waiting")) == len(BROKEN + DURING_PAUSE)
    assert ledger() == before_pause
    operator.resume(alert["backend"])
    until_none_is_pending()

    outcomes = defaultdict(list)
    for entry in ledger():
        outcomes[entry["key"]].append(entry["outcome"])
    assert outcomes == {
        **{call.key: ["crashed", "charged"] for call in BROKEN},
        **{call.key: ["declined"] for call in DECLINED},
        **{call.key: ["charged"] for call in SPARED + DURING_PAUSE},
    }
    assert Counter((call["state"], call["code"]) for call in witness.list()) == {
        ("TASK_STATE_SUCCEEDED", "OK"): len(BROKEN + SPARED + DURING_PAUSE),
        ("TASK_STATE_FAILED", "FAILED_PRECONDITION"): len(DECLINED),
    }

    def in_order_for_each_customer(outcome):
        entries = [it for it in ledger() if it["outcome"] == outcome and outcomes[it["key"]][0] == "crashed"]
        return [it["key"] for it in sorted(entries, key=lambda it: it["customer_id"])]

    assert in_order_for_each_customer("charged") == in_order_for_each_customer("crashed")
