"""Calls every RPC that reflection lists and every route that the source has, as each kind of caller."""

import json
import re
from pathlib import Path

import ax
import grpc
import pytest
from conftest import PATIENCE, manifest, token, until
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

CRATES = Path(__file__).parents[4]
# They are served for one Task at a time, so reflection describes them without listing them.
GUEST_SERVICES = ["ateenv.v1alpha.ProcessService", "ateenv.v1alpha.FileSystemService"]
ROLES = ["viewer", "user", "admin"]
# What a method needs, by a pattern of its path. Any other needs the role user.
NEEDS = {
    r"/grpc\.health\.": "nothing",
    r"/grpc\.reflection\.|\.Ax/Hello$": "a name",
    r"\.Ax/(Get|List|Watch|Overview|Forks|Follow|SearchOutput|ReadFiles|Diff|Results|ReadCases|Export)$": "viewer",
    r"\.AX/(Get|List|Watch)": "viewer",
    r"\.Sandboxes/(Join|ListCommands)$|\.Builds/Save$": "viewer",
    r"\.Ax/(Collect|DiskUsage)$|\.AX/(Update|Delete)(Gateway|Model)$": "admin",
    r"\.Ax/(Stop|Backup|AskPeer)$": "owner",
    r"\.Ax/Workers$": "a role in all atespaces",
}
NAMING_FIELDS = [
    "run",
    "source",
    "from",
    "open",
    "target",
    "options",
    "metadata",
    "task",
    "gateway",
    "workspace",
    "model",
]
REFUSALS = ["UNAUTHENTICATED", "PERMISSION_DENIED"]


class Rpc:
    def __init__(self, server):
        self.channel = grpc.secure_channel(
            server.address, grpc.ssl_channel_credentials(server.authority.file.read_bytes())
        )

    def first_reply(self, caller, path, request, **metadata):
        metadata = [(key.replace("_", "-"), value) for key, value in metadata.items()]
        metadata += [("authorization", f"Bearer {token(caller)}")] if caller else []
        call = self.channel.stream_stream(path)(iter([request]), metadata=metadata, timeout=PATIENCE)
        try:
            return next(call, b"")
        finally:
            call.cancel()

    def outcome(self, *call, **metadata):
        try:
            self.first_reply(*call, **metadata)
        except grpc.RpcError as error:
            assert error.code().name not in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "INTERNAL"), (call, error)
            return error.code().name if error.code().name in REFUSALS else "admitted"
        return "admitted"

    def reflect(self, field, text, answer):
        """The fields of the `answer` to a ServerReflectionRequest."""
        request = bytes([field << 3 | 2, len(text)]) + text.encode()
        reply = self.first_reply("roleless", "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", request)
        return fields(fields(reply, answer)[0], 1)

    def methods(self):
        pool, known = descriptor_pool.DescriptorPool(), set()

        def load(field, name):
            file = descriptor_pb2.FileDescriptorProto.FromString(self.reflect(field, name, 4)[0])
            if file.name not in known:
                known.add(file.name)
                for dependency in file.dependency:
                    load(3, dependency)
                pool.Add(file)

        for name in [fields(service, 1)[0].decode() for service in self.reflect(7, "*", 6)] + GUEST_SERVICES:
            load(4, name)
            yield from ((f"/{name}/{method.name}", method) for method in pool.FindServiceByName(name).methods)


def fields(message, number):
    return [field.data for field in UnknownFieldSet(Empty.FromString(message)) if field.field_number == number]


def aimed(descriptor, atespace, name):
    """A message that names the Task `name` wherever it can name a run or a resource."""
    message, own = message_factory.GetMessageClass(descriptor)(), descriptor.fields_by_name
    values = {"atespace": atespace, "name": name, "conversation_id": name, "src_conversation_id": name}
    values |= {"kind": "task"} if "api_version" not in own else {}
    for field in descriptor.fields:
        if field.name == "manifests_json":
            message.manifests_json.append(json.dumps(manifest("Workspace", name, {}, atespace)))
        elif field.name in values and field.type == field.TYPE_STRING:
            setattr(message, field.name, values[field.name])
        elif field.name in NAMING_FIELDS and field.message_type and not field.is_repeated:
            getattr(message, field.name).CopyFrom(aimed(field.message_type, atespace, name))
    return message


def needs(path):
    return next((need for pattern, need in NEEDS.items() if re.search(pattern, path)), "user")


def expectations(need, atespace):
    """For nobody, for a caller with no role, for each role in the atespace, and for the admin of another."""
    stranger = "admin-a" if atespace == "default" else "admin-default"
    unknown = "admitted" if need == "nothing" else "UNAUTHENTICATED"
    outsider = "admitted" if need in ("nothing", "a name") else "PERMISSION_DENIED"
    enough = ROLES[ROLES.index(need) :] if need in ROLES else []
    insiders = {f"{role}-{atespace}": "admitted" if role in enough else outsider for role in ROLES}
    return {None: unknown, "forged": unknown, "roleless": outsider, stranger: outsider} | insiders


@pytest.fixture
def victim(server):
    """The Task `t` in atespace a, which no refused call may change."""
    server.by("user-a", "run", "--name", "t", "--debug", "--", "echo", "confidential")
    before = server.log("t")
    yield
    assert server.log("t") == before


def test_every_rpc(server, victim):
    rpc, wrong = Rpc(server), []
    methods = dict(rpc.methods())
    assert len(methods) >= 60 and "/ax.v1.Ax/Shell" in methods
    for path, method in methods.items():
        # The executor's protocol has no atespaces.
        atespace = "default" if method.containing_service.file.package == "ax" else "a"
        for caller, expected in expectations(needs(path), atespace).items():
            name = "spare" if expected == "admitted" and needs(path) != "viewer" else "t"
            metadata = {"ate_target_actor": f"a/absent-{name}"} if "ateenv" in path else {}
            request = aimed(method.input_type, atespace, name).SerializeToString()
            if (outcome := rpc.outcome(caller, path, request, **metadata)) != expected:
                wrong.append((path, caller, outcome))
    assert wrong == []


def test_every_call_of_the_pages(server, victim):
    served, wrong = 0, []
    for path, method in Rpc(server).methods():
        for caller, expected in expectations(needs(path), "a").items() if path.startswith("/ax.v1.") else ():
            name = "absent" if expected == "admitted" and needs(path) != "viewer" else "t"
            request = json_format.MessageToJson(aimed(method.input_type, "a", name))
            _, body = server.http(caller, "POST", f"/ui/api/{method.name}", request)
            code = json.loads(body.splitlines()[-1]).get("error", {}).get("code")
            outcome = dict(zip(["Unauthenticated", "PermissionDenied"], REFUSALS, strict=True)).get(code, "admitted")
            served += code != "Unimplemented"
            if code != "Unimplemented" and outcome != expected:
                wrong.append((path, caller, body))
    assert served >= 80 and wrong == []


def test_every_route_of_e2bs_api(server):
    source = (
        (CRATES / "ax-server/src/api/e2b/mod.rs").read_text().split("fn api_routes")[1].split("fn upload_routes")[0]
    )
    routes = re.findall(r'\.route\(\s*"(/[^"]*)"', source)
    assert "/v2/sandboxes" in routes
    for route in [re.sub(r"\{\*?\w+\}", "t--a", route) for route in routes]:
        for method in ["GET", "POST", "PUT", "DELETE"]:
            refused = {None: 401, "roleless": 403, "admin-default": 403} | (
                {} if method == "GET" else {"viewer-a": 403}
            )
            for caller, expected in refused.items():
                headers = {"ax-atespace": "a"} | ({"X-API-Key": token(caller)} if caller else {})
                assert (route, caller, server.http(None, method, route, headers=headers)[0]) == (
                    route,
                    caller,
                    expected,
                )


def test_every_route(server, victim):
    sources = [*(CRATES / "ax-server/src").rglob("*.rs"), *(CRATES / "ax-web/src").glob("*.rs")]
    found = re.findall(
        r'(?:\.route\(\s*|&str = (?="/\.))"(/[^"]*)"',
        "".join(path.read_text() for path in sources if "e2b" not in path.relative_to(CRATES).parts),
    )
    routes = {re.sub(r"\{\*?\w+\}", "t", route) for route in found if not route.startswith(("/ui/", "/ax.v1."))}
    routes |= {"/ui/main.js", "/no/such/route"}
    public = {"/", "/ui/main.js", "/healthz", "/readyz"} | {route for route in routes if "well-known" in route}
    assert len(public) == 7 and {"/metrics", "/v1/children/t/stdout", "/v1/identity/jwt"} <= routes
    for route in routes:
        method = "POST" if route.endswith("/cancel") else "GET"
        for caller in [None, "forged", "viewer-a", "admin-a"]:
            is_known = caller in ("viewer-a", "admin-a") and not route.startswith("/v1/children")
            expected = 200 if route in public else 403 if is_known else 401
            assert (route, caller, server.http(caller, method, route)[0]) == (route, caller, expected)
        # With this header, any path is the Task's.
        for caller, expected in {None: 401, "viewer-a": 403, "admin-default": 403}.items():
            assert server.http(caller, method, route, headers={"ate-target-actor": "a/t"})[0] == expected
    assert server.http("viewer-all", "GET", "/metrics")[0] == 200


def test_what_spans_atespaces_shows_a_tenant_only_its_own(server, victim):
    server.by("user-default", "run", "--name", "own", "--", "true", atespace="default")
    overview = server.http("user-default", "POST", "/ui/api/Overview", '{"atespace": "*", "pageSize": 9}')[1]
    overview = json.loads(overview.splitlines()[0])["result"]
    assert (overview["atespaces"], overview["listed"], len(overview["items"])) == (["default"], 1, 1)
    assert "viewer in all atespaces" in server.ax(
        "get", "-A", code=1, AX_SERVER=server.url, AX_CA_FILE=server.authority.file, AX_TOKEN=token("admin-a")
    )

    rpc = Rpc(server)
    methods = dict(rpc.methods())

    def outcome(path, **fields):
        request = message_factory.GetMessageClass(methods[path].input_type)(**fields)
        return rpc.outcome("admin-default", path, request.SerializeToString())

    own, theirs = {"kind": "task", "name": "own"}, {"atespace": "a", "kind": "task", "name": "t"}
    both = [json.dumps(manifest("Workspace", "w", {}, atespace)) for atespace in ["default", "a"]]
    assert outcome("/ax.v1.Ax/Diff", run=own, **{"from": theirs}) == "PERMISSION_DENIED"
    assert outcome("/ax.v1.Ax/Apply", manifests_json=both) == "PERMISSION_DENIED"
    assert outcome("/ax.v1alpha1.AX/ListTasks") == "PERMISSION_DENIED"
    assert outcome("/ax.v1.Ax/Steps", open={"token": "made up"}) == "PERMISSION_DENIED"


def test_a_snapshot_cannot_be_named_from_another_atespace(server):
    (server.work / "plans").write_text("confidential")
    server.by("user-a", "run", "--name", "t", "--dir", ".", "--", "true")
    snapshot = ax.Snapshot(server.log("t")[0]["files"]["/workspace"])
    assert server.client("user-a").run("cat plans", dir=snapshot).stdout == "confidential"
    with pytest.raises(ax.Conflict, match="does not have snapshot"):
        server.client("admin-default", "default").run("cat plans", dir=snapshot)


def test_only_admins_direct_credentials_and_only_the_owner_names_the_host(server):
    header = {"name": "Authorization", "secretKeyRef": {"name": "s", "key": "k"}}
    mcp = {"servers": [{"name": "m", "endpoint": server.url, "headers": [header]}]}
    for kind, spec in [
        ("Secret", {"k": "v4lue"}),
        ("Gateway", {}),
        ("Model", {"provider": "openai"}),
        ("Workspace", {"mcp": mcp}),
    ]:
        assert "needs the role admin" in server.apply("user-a", manifest(kind, "s", spec), code=1)
        server.apply("admin-a", manifest(kind, "s", spec))
    assert "needs the role admin" in server.by("user-a", "delete", "secret/s", code=1)
    assert "v4lue" not in server.by("admin-a", "get", "secret/s", "-o", "json")

    mounting = ["run", "--name", "t", "--mount", server.work, "--", "true"]
    assert "only the server's owner" in server.by("admin-a", *mounting, code=125)
    server.by("admin-all", *mounting)
    assert "only the server's owner" in server.by("admin-a", "logs", "t", code=1)


def test_the_router_keeps_the_callers_token_from_the_task(server):
    echo = """import http.server as h
class Echo(h.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200); self.end_headers(); self.wfile.write(bytes(self.headers))
h.HTTPServer(("", 8080), Echo).serve_forever()"""
    gateway = manifest("Gateway", "g", {"listeners": [{"name": "http", "port": 8080, "protocol": "HTTP"}]})
    server.apply(
        "admin-a", gateway, manifest("Task", "t", {"command": ["python3", "-c", echo], "gateway": {"name": "g"}})
    )
    target = {"ate-target-actor": "a/t"}
    until(lambda: server.http("user-a", "GET", "/", headers=target)[0] == 200)
    assert "secret-of" not in server.http("user-a", "GET", "/", headers=target)[1]
    apart = {"ax-authorization": f"Bearer {token('user-a')}", "Authorization": "Bearer for-the-task"}
    status, heard = server.http(None, "GET", "/", headers=target | apart)
    assert status == 200 and "for-the-task" in heard and "secret-of" not in heard
