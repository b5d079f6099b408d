"""Forks and suspends the processes of the Sandbox `box`, with a client that grpcio-tools generates."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

folder, protos, config_flag, scenario, *arguments = sys.argv[1:]
generated = tempfile.TemporaryDirectory()
outputs = [f"--{kind}_out={generated.name}" for kind in ("python", "grpc_python")]
sources = ["ax/v1/ax.proto", "ax/v1/sandboxes.proto"]
subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}", *outputs, *sources], check=True)
# This makes the generated package win over an installed SDK.
Path(generated.name, "ax/__init__.py").touch()
sys.path.insert(0, generated.name)
grpc = importlib.import_module("grpc")
a, a_grpc, s, s_grpc = (
    importlib.import_module(f"ax.v1.{name}_pb2{end}") for name in ("ax", "sandboxes") for end in ("", "_grpc")
)

# Adds up its input, in memory and in a file that it holds open.
ADDER = """import os, sys
total, held, ballast = 0, open('sums', 'w'), os.urandom(int(sys.argv[1]))
while True:
    total += int(input()); print(total, file=held, flush=True); print(f'={total};', flush=True)"""
BALLAST = 16 << 20


def channel() -> Any:
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost")]
    return grpc.insecure_channel(f"unix:{folder}/ax.sock", options)


def runs() -> Any:
    return a_grpc.AxStub(channel())


def boxes() -> Any:
    return s_grpc.SandboxesStub(channel())


def ax(*words: str) -> str:
    return subprocess.check_output([os.environ["AX"], *config_flag.split(), *words], text=True)


def ref(name: str) -> Any:
    return a.Ref(kind="sandbox", name=name)


def until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def start(name: str, command: str, **more: Any) -> None:
    list(boxes().Exec(s.ExecRequest(run=ref(name), id=command, background=True, **more)))


def start_adder(command: str, ballast: int = 0, **more: Any) -> None:
    start("box", command, argv=["python3", "-c", ADDER, str(ballast)], open_input=True, **more)


def sh(name: str, script: str) -> str:
    *updates, last = boxes().Exec(s.ExecRequest(run=ref(name), id=uuid.uuid4().hex, script=script))
    assert last.result.exit_code == 0, (updates, last)
    return b"".join(update.stdout for update in updates).decode().strip()


def control(name: str, command: str, **action: Any) -> None:
    boxes().Control(s.ControlRequest(run=ref(name), command=command, id=uuid.uuid4().hex, **action))


def join(name: str, command: str) -> Any:
    return boxes().Join(s.JoinRequest(run=ref(name), id=command), timeout=30)


def add(name: str, command: str, number: int, total: int) -> None:
    control(name, command, input=s.ControlRequest.Input(data=b"%d\n" % number))
    printed = b""
    for update in join(name, command):
        printed += update.stdout
        if b"=%d;" % total in printed:
            return
    raise AssertionError(printed)


def result(name: str, command: str) -> Any:
    return list(join(name, command))[-1].result


def listed(name: str) -> list[str]:
    return [command.id for command in boxes().ListCommands(ref(name)).commands]


def events(name: str, kind: str) -> list[Any]:
    log = map(json.loads, ax("events", f"sandbox/{name}", "-o", "json").splitlines())
    return [event for event in log if event["type"] == kind]


def save() -> int:
    return int(runs().Snapshot(a.SnapshotRequest(run=ref("box"), memory=True)).seq)


def fork(name: str, seq: int = 0, live: bool = True) -> None:
    runs().Fork(a.ForkRequest(source=ref("box"), name=name, seq=seq, live=live))


def refusal(call: Callable[[], object]) -> str:
    try:
        call()
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.FAILED_PRECONDITION, error
        return str(error.details())
    raise AssertionError("it was not refused")


def crash() -> None:
    pid = json.loads(ax("daemon", "status", "-o", "json"))["pid"]
    os.kill(pid, signal.SIGKILL)
    until(lambda: not os.path.exists(f"/proc/{pid}/exe"))
    ax("get", "sandbox/box")


def is_ballast_stored() -> bool:
    ax("gc", "--older-than", "1h")
    return sum(path.stat().st_size for path in Path(folder, "snapshots/packs").rglob("*")) > BALLAST


def refused() -> None:
    start_adder("adder")
    for call in (save, lambda: fork("copy")):
        assert "--runtime gvisor" in refusal(call)
    assert "only under gVisor" in refusal(lambda: fork("copy", seq=1))
    add("box", "adder", 1, 1)
    fork("copy", live=False)


def forks(host: str) -> None:
    start_adder("adder")
    start_adder("terminal", cwd="/tmp", terminal=a.Terminal(rows=24, cols=80))
    start("box", "counter", script="i=0; until [ -e stop ]; do echo $((i += 1)); sleep 0.02; done")
    fetch = f"curl -fsS https://{host}/; curl -fsS $AX_METADATA_URL/healthz"
    start("box", "caller", script=f"read -r; {fetch}; curl -fsS --noproxy '*' https://{host}/", open_input=True)
    for command in ("adder", "terminal"):
        add("box", command, 100, 100)
    seq = save()
    add("box", "adder", 100, 200)
    fork("one", seq)
    fork("two", seq)
    fork("now")
    fork("files", seq, live=False)
    assert "no processes saved" in refusal(lambda: fork("early", seq - 1))
    assert listed("files") == [] and result("files", "adder").end == s.CommandResult.END_INTERRUPTED
    # A live fork needs no call to start.
    until(lambda: json.loads(ax("get", "sandbox/one", "-o", "json"))["status"]["phase"] == "Running")

    for number, (name, sums) in enumerate(
        {"box": [100, 200], "one": [100], "two": [100], "now": [100, 200]}.items(), 1
    ):
        assert listed(name) == ["adder", "terminal", "counter", "caller"]
        add(name, "adder", number, sums[-1] + number)
        add(name, "terminal", number, 100 + number)
        assert sh(name, "touch stop; uname -n; cat sums").split() == [name, *map(str, [*sums, sums[-1] + number])]
        counted = b"".join(update.stdout for update in join(name, "counter")).split()
        assert counted == [b"%d" % (index + 1) for index in range(len(counted))], counted
        control(name, "caller", input=s.ControlRequest.Input(close=True))
        *updates, last = join(name, "caller")
        fetched = b"".join(update.stdout for update in updates).decode()
        assert (last.result.exit_code, "".join(fetched.split())) == (0, "hellookhello"), updates
        assert events(name, "egress")[-1]["seq"] > seq
        control(name, "adder", signal=signal.SIGTERM)
        ended = result(name, "adder")
        assert (ended.exit_code, ended.processes_lost_at) == (128 + signal.SIGTERM, 0), ended


def stored() -> None:
    start_adder("adder", BALLAST)
    add("box", "adder", 1, 1)
    ax("suspend", "sandbox/box")
    assert is_ballast_stored()
    crash()
    add("box", "adder", 1, 2)
    assert not is_ballast_stored()

    seq = save()
    assert is_ballast_stored()
    crash()
    fork("copy", seq)
    ax("delete", "sandbox/box")
    add("copy", "adder", 1, 3)
    assert not is_ballast_stored()


def suspended() -> None:
    start_adder("adder")
    sh("box", "(until [ -e go ]; do sleep 0.05; done; echo noise && touch went) &")
    add("box", "adder", 1, 1)
    start("box", "timed", argv=["sleep", "1000"], timeout_milliseconds=3000)
    ax("suspend", "sandbox/box")
    assert listed("box")[0] == "adder" and len(events("box", "memory_kept")) == 1
    add("box", "adder", 1, 2)
    sh("box", "touch go; until [ -e went ]; do sleep 0.05; done")
    assert result("box", "timed").end == s.CommandResult.END_TIMED_OUT
    assert events("box", "processes_lost") == []

    sh("box", "rm sums")
    assert "holds a deleted file open" in refusal(save)
    add("box", "adder", 1, 3)
    ax("suspend", "sandbox/box")
    ended = result("box", "adder")
    assert ended.end == s.CommandResult.END_INTERRUPTED and ended.processes_lost_at > 0, ended
    assert "holds a deleted file open" in events("box", "memory_lost")[0]["message"]
    assert sh("box", "ls went") == "went"


globals()[scenario](*arguments)
