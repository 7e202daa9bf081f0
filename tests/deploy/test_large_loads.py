"""Gigabytes of durable calls on `up`: nothing is refused or forgotten, and memory keeps to its budget."""

from collections import Counter
from pathlib import Path

import grpc
import pytest

from callers import Caller, each, ready, stop, swept_site
from measure import memory_mib

pytestmark = pytest.mark.timeout(900)

MEGABYTE = 1_000_000


@pytest.fixture
def site(tmp_path):
    with swept_site(tmp_path) as site:
        yield site


def submit(caller, calls, reply_bytes, to="echo", incompressible=False):
    """Returns the job ids of async calls whose requests are small."""

    def one(number):
        script = {"reply_bytes": reply_bytes, "incompressible": incompressible}
        return caller.call(f"{to}-{number}", "async", to, script=script).job

    return each(one, range(calls))


def test_calls_and_jobs_go_on_after_a_history_of_large_keyed_calls(site):
    with Caller(site) as caller:
        caller.start_backend()
        ready(caller.start_up())

        def load(first, calls):
            """How many calls were made, and how many of them were replayed."""
            flags = [f"--first={first}", f"--calls={calls}", f"--bytes={4 * MEGABYTE}", "--in-flight=4"]
            return site.run(site.binaries / "tidegate-test-load", caller.address, *flags).stdout.split()

        assert load(0, 137) == ["137", "0"]
        assert load(137, 10) == ["10", "0"]
        assert caller.call("small").reply.text == "small"
        caller.run_job("job")
        assert load(0, 10) == ["10", "10"]


def test_a_backlog_with_large_replies_is_delivered_and_another_back_end_is_served(site):
    with Caller(site, ["echo", "other"]) as caller:
        caller.start_backend("other")
        ready(caller.start_up())
        # With the back end away, all are accepted before the first reply takes any room.
        jobs = submit(caller, 2500, MEGABYTE)
        caller.start_backend()
        for number, job in enumerate(jobs):
            assert caller.ending(job) == "SUCCEEDED"
            if number % 100 == 99:
                assert not caller.call(f"other-{number}", to="other").replayed

        assert Counter(call.texts[0] for call in caller.deliveries()) == {f"echo-{it}": 1 for it in range(2500)}
        assert len(caller.deliveries("other")) == 25
        for number in (0, 2499):
            answer = caller.call(f"echo-{number}", to="echo", script={"reply_bytes": MEGABYTE})
            assert (answer.job, len(answer.reply.payload)) == (jobs[number], MEGABYTE)


def test_large_replies_push_out_no_unread_reply_failed_call_or_request_id(site):
    with Caller(site) as caller:
        caller.start_backend()
        up = ready(caller.start_up())
        failing = {"code": grpc.StatusCode.NOT_FOUND.value[0], "message": "no such order"}
        unread, failed = caller.call("unread", "async").job, caller.call("failed", "async", script=failing).job
        job = caller.run_job("once")
        assert [caller.ending(unread), caller.ending(failed)] == ["SUCCEEDED", "FAILED"]
        # They are no longer fresh when the load comes, but far from the end of their retention.
        stop(up)
        faketime = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
        later = ["env", f"LD_PRELOAD={faketime}", "FAKETIME=+1h", "FAKETIME_DONT_FAKE_MONOTONIC=1"]
        up = ready(caller.start_up(inside=later))
        assert set(each(caller.ending, submit(caller, 1100, MEGABYTE))) == {"SUCCEEDED"}

        for restart in (False, True):
            if restart:
                up.kill()
                ready(caller.start_up(inside=later))
            assert caller.api(f"calls/{unread}")["call"]["response"]["text"] == "unread"
            assert caller.command("job", "list", "--state", "failed", "--ids").stdout.split() == [failed]
            with pytest.raises(grpc.RpcError, match="no such order"):
                caller.call("failed", script=failing)
            assert (caller.run_job("once"), caller.runs()) == (job, ["once"])
            assert caller.api("cluster")["jobs"] == 1103
        assert len(caller.deliveries()) == 1102


def test_large_replies_from_many_back_ends_keep_to_the_memory_budget(site):
    names = ["a", "b", "c", "d"]
    with Caller(site, names) as caller:
        up = ready(caller.start_up("--job-memory", "64MiB"))
        jobs = [job for name in names for job in submit(caller, 64, 4 * MEGABYTE, name, incompressible=True)]
        each(caller.start_backend, names)
        assert {caller.ending(job) for job in jobs} == {"SUCCEEDED"}
        peak = memory_mib(up.process.pid, "VmHWM")
        print(f"the peak was {peak:.0f} MiB")
        assert peak < 384
