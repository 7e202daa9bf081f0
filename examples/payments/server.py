"""A payment service on stock grpcio, for docs/tutorial.md and docs/incident.md.

Each request adds a line of JSON to the ledger, with an `outcome`: charged, repeated, declined, crashed or notified.
"""

import argparse
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from google.protobuf.empty_pb2 import Empty
from grpc_reflection.v1alpha import reflection

# grpcio compiles payments.proto as the server starts, and looks for it and its imports on Python's path.
PROTO = Path(__file__).resolve().parents[2] / "proto"
sys.path += [str(PROTO), str(PROTO / "imports")]
sys.dont_write_bytecode = True
messages, services = grpc.protos_and_services("payments.proto")


class Ledger:
    """The service's database. It is read again at a start, so a key is still known after a deploy."""

    def __init__(self, path):
        self.lock = threading.Lock()
        self.file = path.open("a", buffering=1)
        entries = map(json.loads, path.read_text().splitlines())
        self.charges = {entry["key"]: entry["charge_id"] for entry in entries if entry["outcome"] == "charged"}

    def write(self, outcome, **details):
        self.file.write(json.dumps({"outcome": outcome, **details}) + "\n")


class Payments(services.PaymentsServicer):
    def __init__(self, ledger, bad_deploy):
        self.ledger = ledger
        self.bad_deploy = bad_deploy

    def Charge(self, request, context):
        with self.ledger.lock:
            charge_id = f"ch-{len(self.ledger.charges) + 1}"
            # A request with no key repeats no other.
            key = dict(context.invocation_metadata()).get("idempotency-key", charge_id)
            sent = {"key": key, **{field.name: getattr(request, field.name) for field in request.DESCRIPTOR.fields}}

            if key in self.ledger.charges:
                self.ledger.write("repeated", **sent)
            elif request.card.endswith("0002"):
                self.ledger.write("declined", **sent)
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the card was declined")
            elif self.bad_deploy and request.amount_cents % 100 != 0:
                self.ledger.write("crashed", **sent)
                context.abort(grpc.StatusCode.INTERNAL, "cannot round the amount")
            else:
                self.ledger.write("charged", **sent, charge_id=charge_id)
                self.ledger.charges[key] = charge_id
            return messages.ChargeResponse(charge_id=self.ledger.charges[key])


class Events(services.EventsServicer):
    def __init__(self, ledger):
        self.ledger = ledger

    def CallEnded(self, call, context):
        state = call.DESCRIPTOR.fields_by_name["state"].enum_type.values_by_number[call.state].name
        with self.ledger.lock:
            self.ledger.write("notified", key=call.idempotency_key, job_id=call.job_id, state=state)
        return Empty()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listen", default="127.0.0.1:50051", metavar="ADDRESS")
    parser.add_argument("--ledger", default="ledger.jsonl", type=Path, metavar="FILE")
    parser.add_argument("--bad-deploy", action="store_true", help="answer INTERNAL unless the amount is whole dollars")
    flags = parser.parse_args()

    ledger = Ledger(flags.ledger)
    # Without this option, a second server could share the port, and two builds would answer in turn.
    server = grpc.server(ThreadPoolExecutor(16), options=[("grpc.so_reuseport", 0)])
    services.add_PaymentsServicer_to_server(Payments(ledger, flags.bad_deploy), server)
    services.add_EventsServicer_to_server(Events(ledger), server)
    names = [service.full_name for service in messages.DESCRIPTOR.services_by_name.values()]
    reflection.enable_server_reflection(names, server)
    server.add_insecure_port(flags.listen)
    signal.signal(signal.SIGTERM, lambda *_: server.stop(grace=5))
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    main()
