"""Durable calls between stock grpcio clients and servers."""

import json
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import grpc
import pytest

from processes import ROOT, TOKEN, eventually

PROTO = """
syntax = "proto3";
package shop.v1;
message Order {{ string order = 1; map<string, string> labels = 2; }}
service Payments {{ rpc Refund(Order) returns (Order); {more} }}
"""
CHARGE = "/shop.v1.Payments/Charge"
KEYED_CALL = """
import sys, grpc
sys.path.insert(0, "whole")
from payments_pb2 import Order
body = Order(order="1", labels={name: name for name in "abcdef"}).SerializeToString()
charge = grpc.insecure_channel(sys.argv[1]).unary_unary("/shop.v1.Payments/Charge")
_, call = charge.with_call(body, metadata=[("tidegate-durable", "wait"), ("idempotency-key", "k")])
print(body.hex(), dict(call.initial_metadata())["tidegate-job"])
"""


@pytest.fixture
def payments(site):
    """Starts one of two builds of the server, always at `payments.address`."""
    for build, more in [("whole", "rpc Charge(Order) returns (Order);"), ("without_charge", "")]:
        (site.directory / build).mkdir()
        (site.directory / build / "arrivals").touch()
        (site.directory / build / "payments.proto").write_text(PROTO.format(more=more))
        outputs = [f"--python_out={build}", f"--grpc_python_out={build}"]
        site.run(sys.executable, "-m", "grpc_tools.protoc", f"-I{build}", *outputs, "payments.proto")
    (site.directory / "charges").touch()

    def start(build="whole"):
        return site.start(
            start.address, sys.executable, ROOT / "tests/interop/payments_server.py", start.address, build
        )

    start.address = site.address()
    return start


def get(server, path):
    connection = HTTPConnection(server.address)
    connection.request("GET", path, headers={"authorization": f"Bearer {TOKEN}"})
    return connection.getresponse().read().decode()


def in_front_of(site, payments):
    """`up` with default settings, once it knows the server, and that server."""
    server, up = payments(), site.up("--backend", payments.address)
    eventually("the schema", lambda: CHARGE in get(up, "/_tidegate/openapi.json"))
    return up, server


def charged(site):
    return (site.directory / "charges").read_text().split()


def order(number):
    return b"\n" + bytes([len(str(number))]) + str(number).encode()


def test_a_backlog_outlasts_a_busy_server_its_restarts_and_a_build_without_the_method(site, payments):
    up, server = in_front_of(site, payments)
    server.kill()
    with grpc.insecure_channel(up.address) as channel, ThreadPoolExecutor(32) as pool:

        def submit(number):
            _, call = channel.unary_unary(CHARGE).with_call(order(number), metadata=[("tidegate-durable", "async")])
            return dict(call.initial_metadata())["tidegate-job"]

        jobs = list(pool.map(submit, range(5000)))

    def arrivals(build):
        return (site.directory / build / "arrivals").stat().st_size

    for charges, stop in [(1000, "kill"), (2000, "terminate"), (3000, "terminate")]:
        server = payments()
        eventually(f"{charges} charges", lambda charges=charges: len(charged(site)) >= charges)
        getattr(server.process, stop)()
        server.process.wait()
    server = payments("without_charge")
    eventually("the missing method to be met", lambda: arrivals("without_charge") >= 3000)
    server.kill()
    payments()

    calls = [json.loads(get(up, f"/tidegate/v1/calls/{job}?wait=90s"))["call"] for job in jobs]
    assert Counter(call["state"] for call in calls) == {"TASK_STATE_SUCCEEDED": 5000}
    assert set(charged(site)) == set(map(str, range(5000)))
    # The few that a kill cut short count as refused, and those that met the other build do not count at all.
    refused = arrivals("whole") - len(charged(site))
    print(f"{refused} of {arrivals('whole')} deliveries were refused as busy")
    assert 0 < refused <= arrivals("whole") / 5


def test_a_repeat_from_another_process_joins_though_its_map_has_another_order(site, payments):
    up, _ = in_front_of(site, payments)
    bodies, jobs = set(), set()

    def repeat():
        body, job = site.run(sys.executable, "-c", KEYED_CALL, up.address).stdout.split()
        bodies.add(body)
        jobs.add(job)
        return len(bodies) >= 3

    eventually("three orders of the map", repeat)
    assert (len(jobs), charged(site)) == (1, ["1"])


def test_a_caller_whose_deadline_passes_has_the_job_id(site, payments):
    up, server = in_front_of(site, payments)
    with grpc.insecure_channel(up.address) as channel:
        charge, waiting = channel.unary_unary(CHARGE), [("tidegate-durable", "wait")]
        charge(order(0), metadata=waiting)
        server.kill()
        calls = [charge.future(order(number), timeout=2 + number / 20, metadata=waiting) for number in range(30)]
        for call in calls:
            assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            assert "tidegate-job" in dict(call.trailing_metadata())
    refused = site.run(
        "grpcurl", "-plaintext", "-max-time", "3", "-H", "tidegate-durable: wait", up.address, CHARGE[1:], check=False
    )
    assert re.search("job [0-9a-f]{32}, which goes on", refused.stderr), refused.stderr
