"""Drives every RPC of ax.v1alpha1.AX at the address in argv, with stubs generated from generation_a.proto."""

import sys
import time

import generation_a_pb2 as pb
import generation_a_pb2_grpc as rpc
import grpc

channel = grpc.insecure_channel(sys.argv[1])
stub = rpc.AXStub(channel)
called = set()


def call(method, **fields):
    called.add(method)
    return getattr(stub, method)(getattr(pb, f"{method}Request")(**fields), timeout=100)


def refusal(method, **fields):
    try:
        call(method, **fields)
    except grpc.RpcError as error:
        return error.code(), error.details()
    return None


def until(holds):
    deadline = time.monotonic() + 100
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def phase(name):
    return call("GetTask", name=name).status.phase


# The Task comes before what it names, as in AX's own example.
watch = call("WatchTask", name="agent")
spec = pb.TaskSpec(
    command=["sh", "-c", "test $WHO = me && sleep 1000"],
    env=[{"name": "WHO", "value": "me"}],
    resources={"requests": {"cpu": "100m", "memory": "16Mi"}},
    workspaces=[{"name": "it", "path": "/workspace"}],
    gateway={"name": "it"},
    debug=True,
)
made = call("UpdateTask", task={"metadata": {"name": "agent"}, "spec": spec})
assert (made.api_version, made.kind, made.metadata.atespace) == ("ax.io/v1alpha1", "Task", "default"), made
assert (made.spec, made.status.phase, made.status.actor) == (spec, "Pending", "agent"), made
assert next(watch).task.status.phase == "Pending"

model = pb.ModelSpec(provider="anthropic", model="claude", secret_key={"name": "keys", "key": "KEY"})
model.parameters.update({"temperature": 0.5, "stop": ["x"]})
specs = {
    "Workspace": pb.WorkspaceSpec(mcp={"servers": [{"name": "s", "command": "c", "args": ["a"]}]}),
    "Gateway": pb.GatewaySpec(
        listeners=[{"name": "http", "port": 8080, "protocol": "HTTP"}],
        egress={"allowlist": {"hosts": [{"host": "a.site.test", "port": 443}]}},
    ),
    "Model": model,
}
for kind, sent in specs.items():
    key = kind.lower()
    saved = call(f"Update{kind}", **{key: {"metadata": {"name": "it"}, "spec": sent}})
    assert saved.spec == sent and saved.metadata.creation_timestamp.seconds > 0, saved
    assert call(f"Get{kind}", name="it") == saved == call(f"Update{kind}", **{key: saved})
    call(f"Update{kind}", **{key: {"metadata": {"name": "far", "atespace": "other"}}})
    for atespace, names in [("", ["far", "it"]), ("*", ["far", "it"]), ("default", ["it"])]:
        assert [one.metadata.name for one in getattr(call(f"List{kind}s", atespace=atespace), f"{key}s")] == names
    assert refusal(f"Update{kind}")[0] == grpc.StatusCode.INVALID_ARGUMENT

last = list(watch)[-1]
conditions = {one.type: one.status for one in last.task.status.conditions}
assert (last.action, last.task.status.phase) == ("MODIFIED", "Running"), last
assert [conditions[name] for name in ("Ready", "WorkspaceReady", "GatewayReady")] == ["True"] * 3, conditions

assert call("SuspendTask", name="agent").spec.suspend
until(lambda: phase("agent") == "Suspended")
watch = call("WatchTask", name="agent")
assert next(watch).action == "INITIAL"
assert not call("ResumeTask", name="agent").spec.suspend
assert list(watch)[-1].task.status.phase == "Running"
assert call("UpdateTask", task=call("GetTask", name="agent")).status.phase == "Running"

spec.command[:] = ["true"]
code, why = refusal("UpdateTask", task={"metadata": {"name": "agent"}, "spec": spec})
assert code == grpc.StatusCode.FAILED_PRECONDITION and "spec.command" in why, why
code, why = refusal("UpdateTask", task={"metadata": {"name": "bad"}, "spec": {"workspaces": [{"name": "a"}] * 2}})
assert code == grpc.StatusCode.INVALID_ARGUMENT and why.startswith("spec.workspaces[1]: "), why

# A field that ax does not have is refused, as an unknown key in YAML is. Number 9 once held a Task's policies.
for kind, sent in {"Task": spec, **specs}.items():
    newer = type(sent).FromString(sent.SerializeToString() + b"\x4a\x02\x08\x01")
    code, why = refusal(f"Update{kind}", **{kind.lower(): {"metadata": {"name": "newer"}, "spec": newer}})
    assert code == grpc.StatusCode.INVALID_ARGUMENT and f"field 9 in Update{kind}Request.{kind.lower()}.spec" in why
    assert refusal(f"Get{kind}", name="newer")[0] == grpc.StatusCode.NOT_FOUND
made.status.MergeFromString(b"\x4a\x00")
assert call("UpdateTask", task=made).metadata.name == "agent"

for number in range(52):
    call("UpdateTask", task={"metadata": {"name": f"t{number}", "atespace": "many"}, "spec": {"suspend": True}})
assert len(call("ListTasks").tasks) == 50
assert [one.metadata.name for one in call("ListTasks", atespace="many", limit=5, offset=50).tasks] == ["t1", "t0"]

call("DeleteTask", name="agent")
until(lambda: refusal("GetTask", name="agent"))
assert refusal("DeleteTask", name="agent") == (
    grpc.StatusCode.NOT_FOUND,
    'task "agent" not found in atespace "default"',
)
for kind in specs:
    call(f"Delete{kind}", name="it")
    call(f"Delete{kind}", name="it")
    assert refusal(f"Get{kind}", name="it")[0] == grpc.StatusCode.NOT_FOUND

assert called == {method.name for method in pb.DESCRIPTOR.services_by_name["AX"].methods}
print(len(called))
