"""A gRPC server and client, made of the grpcio library. Messages are plain bytes, so no stubs are needed.

usage: grpc_peer.py serve ADDRESS NAME PEM | call ADDRESS SERVER_NAME CA
"""

import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc


def serve(address, name, pem):
    methods = {
        "Name": grpc.unary_unary_rpc_method_handler(lambda _, __: name.encode()),
        "Echo": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
        "Fail": grpc.unary_unary_rpc_method_handler(lambda _, call: call.abort(grpc.StatusCode.NOT_FOUND, "no cart")),
    }
    server = grpc.server(ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("Test", methods)])
    server.add_secure_port(address, grpc.ssl_server_credentials([(pem, pem)]))
    server.start()
    server.wait_for_termination()


def call(address, name, authority):
    options = [("grpc.ssl_target_name_override", name), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(authority), options) as channel:
        print(*sorted({channel.unary_unary("/Test/Name")(b"", timeout=60).decode() for _ in range(4)}))

        # Each answer must arrive while the request's stream is still open.
        requests = queue.Queue()
        answers = channel.stream_stream("/Test/Echo")(iter(requests.get, None), timeout=60)
        for word in [b"one", b"two"]:
            requests.put(word)
            print(next(answers).decode())
        requests.put(None)
        print(answers.code().name)

        failure = channel.unary_unary("/Test/Fail").future(b"", timeout=60)
        print(failure.code().name, failure.details())


if __name__ == "__main__":
    {"serve": serve, "call": call}[sys.argv[1]](*sys.argv[2:4], Path(sys.argv[4]).read_bytes())
