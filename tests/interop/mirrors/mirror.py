"""A grpcio server with its defaults, which sends back each message. Its argument is HOST:PORT."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

methods = {"Plain": grpc.stream_stream_rpc_method_handler(lambda messages, _: messages)}
server = grpc.server(
    ThreadPoolExecutor(64), [grpc.method_handlers_generic_handler("test.mirror.v1.MirrorService", methods)]
)
server.add_insecure_port(sys.argv[1])
server.start()
server.wait_for_termination()
