"""A stock grpcio server that takes 16 calls at once, and notes in files what arrives and what it charges.

Arguments: its address, and the directory with the generated code of its build.
"""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_reflection.v1alpha import reflection

sys.path.insert(0, sys.argv[2])
import payments_pb2  # noqa: E402
import payments_pb2_grpc  # noqa: E402


def note(file, line):
    with open(file, "a") as notes:
        notes.write(f"{line}\n")


class Arrivals(grpc.ServerInterceptor):
    """grpcio runs it before it refuses a call as busy, or as unknown."""

    def intercept_service(self, continuation, details):
        if details.method.endswith("/Charge"):
            note(f"{sys.argv[2]}/arrivals", "")
        return continuation(details)


class Payments(payments_pb2_grpc.PaymentsServicer):
    def Charge(self, request, context):
        time.sleep(0.05)
        note("charges", request.order)
        return request


server = grpc.server(ThreadPoolExecutor(16), interceptors=[Arrivals()], maximum_concurrent_rpcs=16)
payments_pb2_grpc.add_PaymentsServicer_to_server(Payments(), server)
reflection.enable_server_reflection([payments_pb2.DESCRIPTOR.services_by_name["Payments"].full_name], server)
server.add_insecure_port(sys.argv[1])
server.start()
signal.signal(signal.SIGTERM, lambda *_: server.stop(5))
server.wait_for_termination()
