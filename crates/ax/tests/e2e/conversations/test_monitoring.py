"""Metrics, traces, the server's log and readiness, as an operator's tools see them."""

import json
import os
import socket
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server
from stage import plan
from wire import until

PROMTOOL = Path(__file__).parents[5] / ".cache/promtool/promtool"


def get(ax, path):
    connection = HTTPConnection(ax.address)
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read().decode()


class Receiver:
    """Takes OTLP over gRPC and over HTTP, with OpenTelemetry's own types. It is unavailable for its first request."""

    def __init__(self):
        self.spans, self.headers, self.warm = [], {}, False
        self.path, self.receipt = "/v1/traces", otlp.ExportTraceServiceResponse()
        self.grpc = grpc.server(ThreadPoolExecutor(1))
        add_TraceServiceServicer_to_server(self, self.grpc)
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = otlp.ExportTraceServiceRequest.FromString(
                    self.rfile.read(int(self.headers["Content-Length"]))
                )
                self.send_response(200 if self.path == receiver.path and receiver.take(request, self.headers) else 503)
                self.end_headers()
                self.wfile.write(receiver.receipt.SerializeToString())

        self.http = HTTPServer(("127.0.0.1", 0), Handler)
        self.ports = {"grpc": self.grpc.add_insecure_port("127.0.0.1:0"), "http/protobuf": self.http.server_port}
        self.grpc.start()
        threading.Thread(target=self.http.serve_forever, args=(0.05,), daemon=True).start()

    def Export(self, request, context):
        if not self.take(request, dict(context.invocation_metadata())):
            context.abort(grpc.StatusCode.UNAVAILABLE, "not yet")
        return self.receipt

    def take(self, request, headers):
        taken, self.warm, self.headers = self.warm, True, headers
        if taken:
            self.spans += request.resource_spans[0].scope_spans[0].spans
        return taken

    def named(self, name):
        return until(lambda: [span for span in self.spans if span.name == name])

    def close(self):
        self.grpc.stop(0)
        self.http.shutdown()


@pytest.fixture
def receiver():
    with closing(Receiver()) as receiver:
        yield receiver


def export_to(ax, receiver, protocol, **more):
    endpoint = f"127.0.0.1:{receiver.ports[protocol]}"
    ax.configure(telemetry={"otlp": {"enabled": True, "endpoint": endpoint, "protocol": protocol} | more})
    ax.env["OTEL_EXPORTER_OTLP_HEADERS"] = "x-key=a%20b"
    ax.restart()


def attributes(span):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}


def traceparent(span):
    return f"00-{span.trace_id.hex()}-{span.span_id.hex()}-01"


def test_a_turn_with_sub_agents_is_one_trace_even_across_a_crash(ax, agents, receiver):
    export_to(ax, receiver, "grpc")
    ax.turn("c", plan(("bash", "echo confidential"), ("original", "nest 1 confidential")), code=3)
    receiver.named("chat first")
    ax.restart()
    ax.run("approve", "conversation/c")
    [root] = receiver.named("invoke_agent __planner")

    by_id = {span.span_id: span for span in receiver.spans}
    assert len(by_id) == len(receiver.spans) and {span.trace_id for span in receiver.spans} == {root.trace_id}

    def path(span):
        return span.name if span is root else f"{path(by_id[span.parent_span_id])} > {span.name}"

    assert {path(span).removeprefix("invoke_agent __planner") for span in receiver.spans} >= {
        " > chat first",
        " > approval",
        " > execute_tool bash",
        " > invoke_agent original > invoke_agent original",
    }
    assert set(agents.noted("traceparent")) == {traceparent(span) for span in receiver.named("invoke_agent original")}
    chats = [attributes(span) for span in receiver.named("chat first")]
    assert sum(chat["gen_ai.usage.input_tokens"] for chat in chats) == ax.status("c")["usage"]["promptTokens"] > 0
    assert chats[0].items() >= {"gen_ai.provider.name": "openai", "gen_ai.conversation.id": "c"}.items()
    assert "confidential" not in str(receiver.spans)
    assert receiver.headers["x-key"] == "a b"


def test_content_is_sent_when_asked_for_and_a_task_gets_its_context(ax, receiver):
    export_to(ax, receiver, "http/protobuf", capture_content=True)
    ax.turn("c", plan(("bash", "echo $((6 * 7))")), "--yes")
    assert "42" in attributes(receiver.named("execute_tool bash")[0])["gen_ai.tool.call.result"]
    [said] = json.loads(attributes(receiver.named("invoke_agent __planner")[0])["gen_ai.input.messages"])
    assert "6 * 7" in said["parts"][0]["content"]

    told = ax.run("run", "--name", "job", "--", "sh", "-c", "echo $TRACEPARENT >&2; exit 1", code=1)
    # A server that leaves sends what it still has.
    ax.run("daemon", "stop")
    [job] = [span for span in receiver.spans if span.name == "invoke_agent job"]
    assert traceparent(job) in told and attributes(job)["error.type"] == "Error"


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_the_variables_choose_the_collector_and_what_it_rejects_is_counted(ax, receiver, protocol):
    receiver.path, receiver.receipt.partial_success.rejected_spans = "/own/path", 1
    ax.configure(telemetry={"otlp": {"enabled": True}})
    path = "" if protocol == "grpc" else receiver.path
    ax.env["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol
    ax.env["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"http://127.0.0.1:{receiver.ports[protocol]}{path}"
    ax.env["OTEL_EXPORTER_OTLP_TRACES_HEADERS"] = "x-key=traces"
    ax.restart()
    ax.run("run", "--name", "job", "--", "true")
    receiver.named("invoke_agent job")
    assert receiver.headers["x-key"] == "traces"
    until(lambda: "\nax_spans_dropped_total 1\n" in get(ax, "/metrics")[1])


def test_a_found_configuration_sends_no_traces_off_the_machine(ax):
    # Only 127.0.0.1 and ::1 count as this machine.
    with socket.create_server(("127.0.0.2", 0)) as elsewhere:
        settings = {"enabled": True, "endpoint": f"127.0.0.2:{elsewhere.getsockname()[1]}"}
        (ax.work / "ax.yaml").write_text(json.dumps({"telemetry": {"otlp": settings}}))
        refusal = subprocess.run([os.environ["AX"], "get"], cwd=ax.work, env=ax.env, capture_output=True, text=True)
    assert refusal.returncode == 1 and "--config" in refusal.stderr


def test_promtool_accepts_the_metrics_and_they_name_no_run(ax, receiver):
    ax.turn("private-name", plan(("bash", "true")), code=3)
    ax.run("deny", "conversation/private-name")
    allowed, denied = (f"host.ax.internal:{port}" for port in receiver.ports.values())
    ax.run("run", "--allow", allowed, "--", "sh", "-c", f"curl -s http://{denied}; true")
    cores = str(len(os.sched_getaffinity(0)))
    for name in ["large", "queued"]:
        ax.run("run", "-d", "--name", name, "--cpu", cores, "--", "sleep", "1000")
    until(lambda: "ax_queue_wait_seconds_count 2" in get(ax, "/metrics")[1])
    text = get(ax, "/metrics")[1]
    checked = subprocess.run([PROMTOOL, "check", "metrics"], input=text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")

    values = {name: float(value) for name, value in (line.split() for line in text.splitlines() if line[0] != "#")}
    assert (
        values['ax_tokens_total{provider="openai",type="input"}'] == ax.status("private-name")["usage"]["promptTokens"]
    )
    ones = [
        'denials_total{by="approval"}',
        'denials_total{by="egress"}',
        'log_events_total{type="turn_ended"}',
        "queue_depth",
    ]
    assert [values[f"ax_{name}"] for name in ones] == [1] * len(ones)
    assert all(
        values[f"ax_{name}"] > 0 for name in ["log_size_bytes", "log_write_seconds_sum", "sandbox_start_seconds_sum"]
    )
    assert "private-name" not in text


def test_readiness_follows_the_store(ax):
    ax.configure(eventlog={"sqlite": {"filename": "log.db"}})
    ax.restart()
    assert get(ax, "/readyz") == (200, "ok\n")
    with closing(sqlite3.connect(ax.folder / "log.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert (get(ax, "/readyz")[0], get(ax, "/healthz")[0], get(ax, "/metrics")[0]) == (503, 200, 200)
    until(lambda: get(ax, "/readyz")[0] == 200)


def test_the_servers_log_is_json_with_a_field_for_the_run(ax):
    ax.env |= {"AX_LOG_FORMAT": "json", "AX_LOG_LEVEL": "debug"}
    ax.restart()
    ax.run("run", "--name", "job", "--", "false", code=1)
    lines = [json.loads(line) for line in ax.messages.read_text().splitlines()]
    told = [(line["level"], line["message"], line.get("reason")) for line in lines if line.get("run") == "task/job"]
    assert told == [("DEBUG", "started", None), ("INFO", "failed", "Error")]
