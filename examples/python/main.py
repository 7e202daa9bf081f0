"""A tour of Tidegate's API. Run ./generate first, and set TIDEGATE_TOKEN."""

import os
import uuid

import grpc
from echo.v1 import echo_pb2, echo_pb2_grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status
from tidegate.handshake.v1 import handshake_pb2, handshake_pb2_grpc
from tidegate.journal.v1 import journal_pb2, journal_pb2_grpc
from tidegate.tasks.v1 import job_pb2, task_service_pb2, task_service_pb2_grpc

AUTH = [("authorization", f"Bearer {os.environ['TIDEGATE_TOKEN']}")]


def handshake(channel):
    request = handshake_pb2.HandshakeRequest(service="tidegate.journal.v1.JournalService", min_version=1, max_version=1)
    agreed = handshake_pb2_grpc.HandshakeServiceStub(channel).Handshake(request)
    print(f"handshake: version {agreed.version}")


def append_and_follow(channel):
    journals = journal_pb2_grpc.JournalServiceStub(channel)
    name = f"example-{uuid.uuid4()}"
    journals.CreateJournal(journal_pb2.CreateJournalRequest(journal=name), metadata=AUTH)

    follower = journals.Read(journal_pb2.ReadRequest(journal=name, follow=True), metadata=AUTH)
    for data in (b"first", b"second"):
        # With a request id, sending an append again never stores it twice.
        append = journal_pb2.AppendRequest(journal=name, records=[data], request_id=str(uuid.uuid4()))
        journals.Append(append, metadata=AUTH)
        for record in next(follower).records:
            print(f"record {record.sequence}: {record.data.decode()}")
    follower.cancel()


def run_job(channel):
    tasks = task_service_pb2_grpc.TaskServiceStub(channel)
    task = job_pb2.TaskSpec(command=job_pb2.Command(argv=["echo", "hello"]))
    submit = task_service_pb2.SubmitJobRequest(request_id=str(uuid.uuid4()), tasks=[task])
    job_id = tasks.SubmitJob(submit, metadata=AUTH).job_id

    job = tasks.WaitJob(task_service_pb2.WaitJobRequest(job_id=job_id), metadata=AUTH).job
    print(f"job: {job_pb2.JobState.Name(job.state)}")
    parts = tasks.ReadOutput(task_service_pb2.ReadOutputRequest(job_id=job_id), metadata=AUTH)
    output = b"".join(chunk.data for part in parts for chunk in part.chunks)
    print(f"output: {output.decode()}", end="")


def durable_call(channel):
    # An ordinary stub of your own service. Only the metadata is new.
    echo = echo_pb2_grpc.EchoServiceStub(channel)
    durable = [("tidegate-durable", "wait"), ("idempotency-key", str(uuid.uuid4()))]
    reply = echo.Echo(echo_pb2.EchoRequest(text="kept"), metadata=durable)
    print(f"durable call: {reply.text}")


def read_error(channel):
    tasks = task_service_pb2_grpc.TaskServiceStub(channel)
    try:
        tasks.GetJob(task_service_pb2.GetJobRequest(job_id="0" * 32), metadata=AUTH)
    except grpc.RpcError as error:
        status = rpc_status.from_call(error)
        for detail in status.details:
            info = error_details_pb2.ErrorInfo()
            if detail.Unpack(info):
                print(f"error: code {status.code}, {info.reason} from {info.domain}")


if __name__ == "__main__":
    with grpc.insecure_channel(os.environ.get("TIDEGATE_ENDPOINT", "127.0.0.1:7400")) as channel:
        handshake(channel)
        append_and_follow(channel)
        run_job(channel)
        durable_call(channel)
        read_error(channel)
