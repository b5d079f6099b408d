"""Drives every RPC of ateenv.v1alpha in the Task `t`, with a client that grpcio-tools generates."""

import importlib
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

address, protos = sys.argv[1:]
sources = [f"ateenv/v1alpha/{name}.proto" for name in ("process", "filesystem")]
protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}", "--python_out=.", "--grpc_python_out=."]
subprocess.run([*protoc, *sources], check=True)
sys.path.insert(0, os.getcwd())
grpc = importlib.import_module("grpc")
p, p_grpc, f, f_grpc = (
    importlib.import_module(f"ateenv.v1alpha.{name}_pb2{end}")
    for name in ("process", "filesystem")
    for end in ("", "_grpc")
)
channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
processes, files = p_grpc.ProcessServiceStub(channel), f_grpc.FileSystemServiceStub(channel)
TASK = [("ate-target-actor", "default/t")]


def start(script: str, **more: Any) -> str:
    request = p.StartProcessRequest(command=["sh", "-c", script], **more)
    return str(processes.StartProcess(request, metadata=TASK).process_id)


def output(process: str, **more: Any) -> tuple[bytes, bytes, list[int]]:
    request = p.StreamProcessOutputRequest(process_id=process, **more)
    parts = list(processes.StreamProcessOutput(request, metadata=TASK))
    codes = [part.exit.exit_code for part in parts if part.HasField("exit")]
    return b"".join(part.stdout for part in parts), b"".join(part.stderr for part in parts), codes


def feed(process: str) -> int:
    first, last = p.WriteProcessInputRequest(process_id=process, data=b"ab"), p.WriteProcessInputRequest(close=True)
    return int(processes.WriteProcessInput(iter([first, last]), metadata=TASK).bytes_written)


def read(path: str, mode: int = 0) -> bytes:
    return b"".join(part.chunk for part in files.ReadFile(f.ReadFileRequest(path=path, mode=mode), metadata=TASK))


def write(path: str, *chunks: bytes, **more: int) -> int:
    requests = [f.WriteFileRequest(path=path, **more), *(f.WriteFileRequest(chunk=chunk) for chunk in chunks)]
    return int(files.WriteFile(iter(requests), metadata=TASK).bytes_written)


def refusal(call: Callable[[], object]) -> str:
    try:
        call()
    except grpc.RpcError as error:
        return str(error.code().name)
    return "OK"


cat = start("cat; echo $A $B $(pwd) >&2; exit 4", stdin=True, env={"B": "added"}, cwd="/tmp")
assert feed(cat) == 2
assert output(cat, follow=True) == (b"ab", b"task added /tmp\n", [4])
assert output(cat, stdout_offset=1, stderr_offset=11) == (b"b", b"/tmp\n", [4])
ended = processes.GetProcess(p.GetProcessRequest(process_id=cat), metadata=TASK)
assert ended.state == p.PROCESS_STATE_EXITED and ended.finished_at.ToNanoseconds() > ended.started_at.ToNanoseconds()

sleeper = start("sleep 1000")
assert output(sleeper) == (b"", b"", [])
assert refusal(lambda: feed(sleeper)) == "FAILED_PRECONDITION"
processes.SignalProcess(p.SignalProcessRequest(process_id=sleeper, signal=p.SIGNAL_TERM), metadata=TASK)
assert output(sleeper, follow=True)[2] == [143]
assert output(start("sleep 1000", timeout={"nanos": 50_000_000}), follow=True)[2] == [137]
assert len(output(start("head -c 1000000 /dev/zero"), follow=True)[0]) == 1_000_000
assert refusal(lambda: output("unknown")) == "NOT_FOUND"

assert write("deep/er/file", b"a longer ", b"text", mode=0o750) == 13
write("/workspace/deep/er/file", b"hello")
write("deep/er/file", b"LL", seek_offset=2)
assert read("deep/er/file") == b"heLLo"
assert output(start("stat -c '%a %U' deep/er/file"), follow=True)[0] == b"750 agent\n"
assert refusal(lambda: read("new/file")) == "NOT_FOUND"
assert read("new/file", 0o600) == read("new/file") == b""
assert refusal(lambda: write("/usr/file", b"")) == "PERMISSION_DENIED"
assert refusal(lambda: read("deep")) == refusal(lambda: read("/proc/version")) == "INVALID_ARGUMENT"

request = p.StartProcessRequest(command=["true"])
assert refusal(lambda: processes.StartProcess(request)) == "INVALID_ARGUMENT"
closed = [("ate-target-actor", "default/closed")]
assert refusal(lambda: processes.StartProcess(request, metadata=closed)) == "FAILED_PRECONDITION"
