"""Steady writes of three kinds through a gateway, and a record of what it acknowledged."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor

from processes import eventually

# Each writer stops by itself after this many writes.
MOST_WRITES = 20_000


class Load:
    def __init__(self, project):
        self.project = project
        self.records, self.jobs, self.calls = [], [], []
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(3)

    def __enter__(self):
        self.project.api("journals", {"journal": "load", "requestId": "create"})
        writers = [(self._append, self.records, 0.02), (self._submit, self.jobs, 0.4), (self._call, self.calls, 0.1)]
        self._writers = [self._pool.submit(self._repeat, *writer) for writer in writers]
        return self

    def __exit__(self, *_):
        self._stop.set()
        for writer in self._writers:
            writer.result()

    def _repeat(self, write, acknowledged, pause):
        for number in range(MOST_WRITES):
            acknowledged.append(write(str(number)))
            if self._stop.wait(pause):
                return

    def _append(self, text):
        body = {"records": [base64.b64encode(text.encode()).decode()], "requestId": text}
        return self.project.api("journals/load/records", body)["firstSequence"]

    def _submit(self, text):
        # It lasts longer than the pause, so that every fault meets a running task.
        task = {"command": {"argv": ["sh", "-c", f"sleep 0.5; echo {text}"]}}
        return self.project.api("jobs", {"requestId": text, "tasks": [task]})["jobId"]

    def _call(self, text):
        headers = {"tidegate-durable": "async", "idempotency-key": text}
        return self.project.fetch("/v1/echo", {"text": text}, headers)[0]["tidegate-job"]

    def goes_on(self):
        """Waits until more writes of each kind are acknowledged, and a new job and a new call have been carried out."""
        marks = [(kind, len(kind) + 2) for kind in (self.records, self.jobs, self.calls)]

        def advanced():
            for writer in self._writers:
                assert not writer.done(), writer.result()
            return all(len(kind) >= mark for kind, mark in marks)

        eventually("more acknowledged writes", advanced)
        self._check_job(len(self.jobs) - 1)
        self._check_call(len(self.calls) - 1)

    def _check_job(self, number):
        job = self.project.api(f"jobs/{self.jobs[number]}/wait")["job"]
        assert job["state"] == "JOB_STATE_SUCCEEDED", job

    def _check_call(self, number):
        def ended():
            call = self.project.api(f"calls/{self.calls[number]}?wait=5s")["call"]
            return "response" in call and call

        call = eventually("a call's end", ended)
        assert (call["state"], call["response"]["text"]) == ("TASK_STATE_SUCCEEDED", str(number))

    def check_nothing_is_lost(self, other_jobs):
        parts = self.project.stream("journals/load/records")
        stored = [
            (record["sequence"], base64.b64decode(record["data"])) for part in parts for record in part["records"]
        ]
        assert stored == [(sequence, b"%d" % number) for number, sequence in enumerate(self.records)]
        for number in range(len(self.calls)):
            self._check_call(number)
        for number, job in enumerate(self.jobs):
            self._check_job(number)
            parts = self.project.stream(f"jobs/{job}/tasks/0/output")
            output = b"".join(base64.b64decode(chunk["data"]) for part in parts for chunk in part.get("chunks", []))
            assert output == b"%d\n" % number, json.dumps(parts)
        # A repeated submission made no second job.
        assert self.project.api("cluster")["jobs"] == len(self.jobs) + len(self.calls) + other_jobs
