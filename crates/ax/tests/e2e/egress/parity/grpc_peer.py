"""A gRPC server that prints its ports with and without TLS or, given those as HOST:PORT, a client of it."""

import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc


def echo_key(request, context):
    key = dict(context.invocation_metadata()).get("x-key", "none")
    context.set_trailing_metadata([("seen", key)])
    return request + key.encode()


def serve():
    methods = {
        "Key": grpc.unary_unary_rpc_method_handler(echo_key),
        "Fail": grpc.unary_unary_rpc_method_handler(lambda _, context: context.abort(grpc.StatusCode.NOT_FOUND, "no")),
        "Chat": grpc.stream_stream_rpc_method_handler(lambda requests, _: (one.upper() for one in requests)),
    }
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("t.T", methods)])
    identity = grpc.ssl_server_credentials([(Path("server.key").read_bytes(), Path("server.pem").read_bytes())])
    print(server.add_secure_port("127.0.0.1:0", identity), server.add_insecure_port("127.0.0.1:0"), flush=True)
    server.start()
    server.wait_for_termination()


def call(channel):
    words = queue.Queue()
    chat = channel.stream_stream("/t.T/Chat")(iter(words.get, None))
    words.put(b"one")
    print(next(chat).decode())
    # These share the connection with the stream, which is still open.
    reply, done = channel.unary_unary("/t.T/Key").with_call(b"key=")
    print(reply.decode(), dict(done.trailing_metadata())["seen"])
    for path in ["/t.T/Fail", "/other.T/Key"]:
        print(channel.unary_unary(path).future(b"").code().name)
    words.put(b"two")
    words.put(None)
    print(b"".join(chat).decode())


def hold(channel):
    """Keeps a stream open, makes a call beside it, and tells how the stream ends."""
    words = queue.Queue()
    words.put(b"one")
    chat = channel.stream_stream("/t.T/Chat")(iter(words.get, None))
    print(next(chat).decode(), channel.unary_unary("/t.T/Key")(b"").decode(), flush=True)
    print(chat.code().name)


if sys.argv[2:] == ["hold"]:
    hold(grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials()))
elif sys.argv[1:]:
    call(grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials()))
    call(grpc.insecure_channel(sys.argv[2]))
else:
    serve()
