"""Reaches service.js through the router at the first argument, with real gRPC, WebSocket and streaming clients."""

import queue
import sys

import grpc
import httpx
from websockets.sync.client import connect

address, target = sys.argv[1], {"ate-target-actor": "default/web"}

with httpx.stream("GET", f"http://{address}/events", headers=target) as events:
    lines = (line for line in events.iter_lines() if line)
    assert next(lines) == "data: first"
    httpx.get(f"http://{address}/finish", headers=target)
    assert list(lines) == ["data: last"]

with connect(f"ws://{address}/chat", additional_headers=target, compression=None) as socket:
    for word in ["one", "two"]:
        socket.send(word)
        assert socket.recv() == word

with grpc.insecure_channel(address) as channel:
    echo, unsent = channel.stream_stream("/test.Echo/Echo"), queue.Queue()
    call = echo(iter(unsent.get, None), metadata=[*target.items(), ("ax-target-port", "rpc")])
    for word in [b"one", b"two"]:
        unsent.put(word)
        assert next(call) == word
    unsent.put(None)
    assert list(call) == []
    assert (call.code(), dict(call.trailing_metadata())["x-te"]) == (grpc.StatusCode.OK, "trailers")
    assert echo(iter([]), metadata=[("ate-target-actor", "default/absent")]).code() == grpc.StatusCode.NOT_FOUND
