"""An authorization server on Envoy's own stubs. The header `x-who` says what it does."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from envoy.service.auth.v3 import external_auth_pb2, external_auth_pb2_grpc


def headers(**values):
    return [{"header": {"key": name.replace("_", "-"), "value": value}} for name, value in values.items()]


def denied(status, body="", **values):
    page = {"status": {"code": status}, "body": body, "headers": headers(**values)}
    return {"status": {"code": 7}, "denied_response": page}


class Authorization(external_auth_pb2_grpc.AuthorizationServicer):
    def Check(self, request, context):
        http = request.attributes.request.http
        who = http.headers.get("x-who", "")
        if who == "slow":
            time.sleep(5)
        if who == "crash":
            context.abort(grpc.StatusCode.INTERNAL, "a secret cause")
        source = request.attributes.source.address.socket_address.address
        asked = [http.method, http.path, http.headers[":path"], http.host, http.scheme, source]
        granted = {
            "headers": headers(x_user=who, x_asked=json.dumps(asked), x_bearer=http.headers.get("authorization", "-")),
            "headers_to_remove": ["x-who"],
            "response_headers_to_add": headers(x_checked="yes"),
            "query_parameters_to_remove": ["key"],
        }
        answers = {
            "": denied(401, "sign in", www_authenticate="Basic"),
            "mallory": {"status": {"code": 7}},
            "greedy": denied(429, "slow down", retry_after="7"),
            "visitor": denied(302, location="https://login.test/"),
        }
        return external_auth_pb2.CheckResponse(**answers.get(who, {"status": {"code": 0}, "ok_response": granted}))


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(16))
    external_auth_pb2_grpc.add_AuthorizationServicer_to_server(Authorization(), server)
    server.add_insecure_port(sys.argv[1])
    server.start()
    server.wait_for_termination()
