"""A shop with three kettles to sell, on stock grpcio. It keeps everything in memory, and knows nothing of Tidegate."""

import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import grpc
from google.protobuf.empty_pb2 import Empty
from grpc_reflection.v1alpha import reflection

sys.dont_write_bytecode = True
messages, services = grpc.protos_and_services("shop.proto")
lock, replies = threading.Lock(), {}


def once(method):
    """A call may be delivered twice. The second has the same `idempotency-key`, and must get the first one's reply."""

    @functools.wraps(method)
    def handle(self, request, context):
        key = dict(context.invocation_metadata()).get("idempotency-key", object())
        with lock:
            if key not in replies:
                replies[key] = method(self, request, context)
            return replies[key]

    return handle


class Shop:
    def __init__(self):
        self.numbers = count(1)
        self.payments, self.reservations, self.letters = {}, {}, []
        self.is_locked = False

    def kettles_left(self):
        return 3 - sum(self.reservations.values())

    @once
    def Charge(self, request, context):
        payment = messages.Payment(id=f"pay-{next(self.numbers)}", cents=request.cents)
        self.payments[payment.id] = payment
        return payment

    @once
    def Refund(self, request, context):
        if self.is_locked:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the till is locked")
        return self.payments.pop(request.payment_id)

    @once
    def Reserve(self, request, context):
        if request.kettles > self.kettles_left():
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"only {self.kettles_left()} kettles are left")
        reservation = messages.Reservation(id=f"res-{next(self.numbers)}")
        self.reservations[reservation.id] = request.kettles
        return reservation

    @once
    def Release(self, request, context):
        del self.reservations[request.id]
        return Empty()

    @once
    def Mail(self, request, context):
        if "@" not in request.to:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "that is no address")
        self.letters.append(f"{request.to}: {request.text}")
        return Empty()

    def Count(self, request, context):
        with lock:
            cents = sum(payment.cents for payment in self.payments.values())
            return messages.Totals(cents=cents, kettles_left=self.kettles_left(), letters=self.letters)

    def LockTill(self, request, context):
        self.is_locked = request.locked
        return Empty()


def main():
    server, shop = grpc.server(ThreadPoolExecutor(16)), Shop()
    services.add_PaymentsServicer_to_server(shop, server)
    services.add_StockServicer_to_server(shop, server)
    services.add_OfficeServicer_to_server(shop, server)
    reflection.enable_server_reflection([it.full_name for it in messages.DESCRIPTOR.services_by_name.values()], server)
    server.add_insecure_port(sys.argv[1] if sys.argv[1:] else "127.0.0.1:50052")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    main()
