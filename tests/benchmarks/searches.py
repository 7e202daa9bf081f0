"""The history that `history.py` measures: how it is filled, and how fast its calls are found."""

import json
import math
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlencode

from keyed_calls import Up, await_answer, calls_per_second
from measure import Options, interleave, memory_mib, report
from processes import TOKEN, eventually

Call = dict[str, Any]

# The fill repeats one mix of calls, so that each kind is spread over the whole history.
CALLS_IN_A_MIX = 100_000
FAILED_PRECONDITION, INTERNAL = 9, 13
# An order key comes back in every tenth mix.
ORDER_KEYS = 10 * CALLS_IN_A_MIX
LOOK_UPS = 200
PAGE = 100
# Only the second oldest call has this, and a list begins with the newest.
SCAN = ("call", "list", "--ids", "--method", "Plain", "--where", "fixed64_value=1")


class History:
    """Ended calls. One in ten has an order key, and one in a thousand has failed, a tenth of those as INTERNAL."""

    def __init__(self, up: Up, options: Options) -> None:
        self.up = up
        self.look_ups = options.scaled(LOOK_UPS)
        await_answer(up.site, up.server)
        self.filled = 1
        self.internal_errors = 0
        self.ordered: list[range] = []

    def fill(self, size: int) -> float:
        """Makes calls until it has made `size` in all, and returns their rate."""
        began, before = time.perf_counter(), self.filled
        while mix := min(CALLS_IN_A_MIX, size - self.filled):
            ordered, declined, broken = mix // 10, mix * 9 // 10_000, max(mix // 10_000, 1)
            self._make(mix - ordered - declined - broken)
            self.ordered.append(self._make(ordered, order_keys=ORDER_KEYS))
            self._make(declined, fail_with=FAILED_PRECONDITION)
            self.internal_errors += len(self._make(broken, fail_with=INTERNAL))
        return (size - before) / (time.perf_counter() - began)

    def _make(self, calls: int, **options: int) -> range:
        first, self.filled = self.filled, self.filled + calls
        calls_per_second(self.up.site, self.up.server, calls, first=first, **options)
        return range(first, self.filled)

    def some_order_keys(self, count: int) -> list[str]:
        numbers = random.sample([number for numbers in self.ordered for number in numbers], count)
        return [str(number % ORDER_KEYS) for number in numbers]

    def some_calls(self) -> list[Call]:
        """Calls of every age, enough for two kinds of look-up to share none."""
        with closing(Api(self.up.address)) as api:
            return [random.choice(api.first_page(order_key=key)) for key in self.some_order_keys(2 * self.look_ups)]


class Api(HTTPConnection):
    """`CallAdminService` by REST, on one connection."""

    def get(self, path: str) -> Any:
        self.request("GET", f"/tidegate/v1/{path}", headers={"authorization": f"Bearer {TOKEN}"})
        response = self.getresponse()
        body = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} was answered {response.status}: {body!r}")
        return json.loads(body)

    def first_page(self, **conditions: str) -> list[Call]:
        """Asks until the page is full or the search has ended, since an answer can be short."""
        query = {f"filter.{name}": value for name, value in conditions.items()}
        calls: list[Call] = []
        while True:
            page = self.get("calls?" + urlencode({**query, "page_size": PAGE - len(calls)}))
            calls += page.get("calls", [])
            query["page_token"] = page.get("nextPageToken", "")
            if len(calls) == PAGE or not query["page_token"]:
                return calls


def milliseconds(is_found: Callable[[Any], bool], subjects: list[Any]) -> list[float]:
    samples = []
    for subject in subjects:
        began = time.perf_counter()
        if not is_found(subject):
            raise RuntimeError(f"the search for {subject} had a wrong result")
        samples.append(1000 * (time.perf_counter() - began))
    return samples


def report_times(title: str, samples: Mapping[str, list[float]]) -> None:
    print(f"\n{title} (ms: median, 99th percentile, slowest)")
    for name, times in samples.items():
        high = sorted(times)[math.ceil(0.99 * len(times)) - 1]
        print(f"  {name:<32}{statistics.median(times):>8.1f}{high:>8.1f}{max(times):>8.1f}", flush=True)


def report_look_ups(history: History, known: list[Call]) -> None:
    count = history.look_ups
    with closing(Api(history.up.address)) as api:

        def by_id(call: Call) -> bool:
            return bool(api.get(f"calls/{call['jobId']}/details")["call"] == call)

        def by_key(call: Call) -> bool:
            return api.first_page(idempotency_key=call["idempotencyKey"]) == [call]

        def by_order_key(key: str) -> bool:
            return {call["orderKey"] for call in api.first_page(order_key=key)} == {key}

        def failed(code: str) -> bool:
            calls = api.first_page(states="TASK_STATE_FAILED", method="Echo", codes=code)
            expected = min(history.internal_errors, PAGE) if code == "INTERNAL" else 0
            return [call["code"] for call in calls] == [code] * expected

        pages = max(count // 10, 1)
        samples = {
            "By id": milliseconds(by_id, known[:count]),
            "By idempotency key": milliseconds(by_key, known[count:]),
            "By order key": milliseconds(by_order_key, history.some_order_keys(count)),
            "Failed, by method and code": milliseconds(failed, ["INTERNAL"] * pages),
            "The same, for a code of none": milliseconds(failed, ["DATA_LOSS"] * pages),
        }
    report_times(f"Searches among {history.up.kept_calls():,} calls", samples)


@contextmanager
def scanning(up: Up) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(up.command(*SCAN), env=up.site.environment, stdout=subprocess.PIPE, text=True) as scan:
        try:
            yield scan
        finally:
            scan.kill()


def report_scans(up: Up, options: Options, rate: Callable[..., float], calls: int) -> None:
    """Scans the whole history once, and then takes the `rate` of new calls with a scan beside them and without."""
    kept = eventually("the number of calls", up.kept_calls)
    began, memory = time.perf_counter(), [memory_mib(up.server.process.pid)]
    with scanning(up) as scan:
        while scan.poll() is None:
            memory.append(memory_mib(up.server.process.pid))
            time.sleep(0.02)
        if len(scan.communicate()[0].split()) != 1 or scan.returncode != 0:
            raise RuntimeError("the scan did not find its one call")
    seconds = time.perf_counter() - began
    print(f"\nA --where scan of {kept:,} calls: {seconds:.1f} s, {kept / seconds:,.0f} calls a second,")
    print(f"{memory[0]:.0f} MiB resident before, {max(memory):.0f} MiB at the peak")

    def beside_a_scan(measure: Callable[[], float]) -> float:
        with scanning(up) as scan:
            figure = measure()
            if scan.poll() is not None and not options.quick:
                print("The scan ended before the round did, so the next figures need a longer history")
        return figure

    def compare(title: str, unit: str, measure: Callable[[], float]) -> None:
        report(title, unit, interleave(options, {"Beside a scan": partial(beside_a_scan, measure), "Alone": measure}))

    compare("New keyed calls, 256 in flight", "calls/s", partial(rate, calls))
    # Full load leaves no core free, so only this shows whether a call waits for the scan.
    compare("A new keyed call, one at a time", "µs", lambda: 1e6 / rate(options.scaled(2000), in_flight=1))
