# Written by sdk/python/generate.py from proto/. Do not edit.
# mypy: ignore-errors
from typing import Any
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Ref(_message.Message):
    __slots__ = ("atespace", "kind", "name", "uid")
    atespace: str
    kind: str
    name: str
    uid: str
    def __init__(self, atespace: _Optional[str] = ..., kind: _Optional[str] = ..., name: _Optional[str] = ..., uid: _Optional[str] = ...) -> None: ...

class Resource(_message.Message):
    __slots__ = ("json", "last_seq")
    json: str
    last_seq: int
    def __init__(self, json: _Optional[str] = ..., last_seq: _Optional[int] = ...) -> None: ...

class Credentials(_message.Message):
    __slots__ = ("variables", "config_confirmed")
    class VariablesEntry(_message.Message):
        __slots__ = ("key", "value")
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    variables: _containers.ScalarMap[str, str]
    config_confirmed: bool
    def __init__(self, variables: _Optional[_Mapping[str, str]] = ..., config_confirmed: _Optional[bool] = ...) -> None: ...

class HelloRequest(_message.Message):
    __slots__ = ("credentials",)
    credentials: Credentials
    def __init__(self, credentials: _Optional[_Union[Credentials, _Mapping]] = ...) -> None: ...

class HelloResponse(_message.Message):
    __slots__ = ("version", "pid", "on_demand", "active_runs", "address")
    version: str
    pid: int
    on_demand: bool
    active_runs: int
    address: str
    def __init__(self, version: _Optional[str] = ..., pid: _Optional[int] = ..., on_demand: _Optional[bool] = ..., active_runs: _Optional[int] = ..., address: _Optional[str] = ...) -> None: ...

class StopRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StopResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkersRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkersResponse(_message.Message):
    __slots__ = ("items_json",)
    items_json: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, items_json: _Optional[_Iterable[str]] = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("atespace", "objects", "offered", "commit")
    atespace: str
    objects: _containers.RepeatedScalarFieldContainer[bytes]
    offered: _containers.RepeatedScalarFieldContainer[bytes]
    commit: bool
    def __init__(self, atespace: _Optional[str] = ..., objects: _Optional[_Iterable[bytes]] = ..., offered: _Optional[_Iterable[bytes]] = ..., commit: _Optional[bool] = ...) -> None: ...

class UploadResponse(_message.Message):
    __slots__ = ("missing",)
    missing: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, missing: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ApplyRequest(_message.Message):
    __slots__ = ("manifests_json", "dry_run", "credentials")
    manifests_json: _containers.RepeatedScalarFieldContainer[str]
    dry_run: bool
    credentials: Credentials
    def __init__(self, manifests_json: _Optional[_Iterable[str]] = ..., dry_run: _Optional[bool] = ..., credentials: _Optional[_Union[Credentials, _Mapping]] = ...) -> None: ...

class ApplyResponse(_message.Message):
    __slots__ = ("items",)
    items: _containers.RepeatedCompositeFieldContainer[Applied]
    def __init__(self, items: _Optional[_Iterable[_Union[Applied, _Mapping]]] = ...) -> None: ...

class Applied(_message.Message):
    __slots__ = ("ref", "action", "warnings")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTION_UNSPECIFIED: _ClassVar[Applied.Action]
        ACTION_CREATED: _ClassVar[Applied.Action]
        ACTION_CONFIGURED: _ClassVar[Applied.Action]
        ACTION_UNCHANGED: _ClassVar[Applied.Action]
    ACTION_UNSPECIFIED: Applied.Action
    ACTION_CREATED: Applied.Action
    ACTION_CONFIGURED: Applied.Action
    ACTION_UNCHANGED: Applied.Action
    ref: Ref
    action: Applied.Action
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ref: _Optional[_Union[Ref, _Mapping]] = ..., action: _Optional[_Union[Applied.Action, str]] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class Terminal(_message.Message):
    __slots__ = ("rows", "cols")
    rows: int
    cols: int
    def __init__(self, rows: _Optional[int] = ..., cols: _Optional[int] = ...) -> None: ...

class CreateTaskRequest(_message.Message):
    __slots__ = ("atespace", "name", "labels", "spec_json", "snapshot", "stdin", "terminal", "idempotency_key", "folder", "credentials", "replay")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    atespace: str
    name: str
    labels: _containers.ScalarMap[str, str]
    spec_json: str
    snapshot: str
    stdin: bool
    terminal: Terminal
    idempotency_key: str
    folder: str
    credentials: Credentials
    replay: Ref
    def __init__(self, atespace: _Optional[str] = ..., name: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., spec_json: _Optional[str] = ..., snapshot: _Optional[str] = ..., stdin: _Optional[bool] = ..., terminal: _Optional[_Union[Terminal, _Mapping]] = ..., idempotency_key: _Optional[str] = ..., folder: _Optional[str] = ..., credentials: _Optional[_Union[Credentials, _Mapping]] = ..., replay: _Optional[_Union[Ref, _Mapping]] = ...) -> None: ...

class StartBatchRequest(_message.Message):
    __slots__ = ("task", "inputs", "parallel", "cases", "attempts", "verifier")
    task: CreateTaskRequest
    inputs: _containers.RepeatedScalarFieldContainer[str]
    parallel: int
    cases: str
    attempts: int
    verifier: Verifier
    def __init__(self, task: _Optional[_Union[CreateTaskRequest, _Mapping]] = ..., inputs: _Optional[_Iterable[str]] = ..., parallel: _Optional[int] = ..., cases: _Optional[str] = ..., attempts: _Optional[int] = ..., verifier: _Optional[_Union[Verifier, _Mapping]] = ...) -> None: ...

class Verifier(_message.Message):
    __slots__ = ("command", "timeout")
    command: str
    timeout: str
    def __init__(self, command: _Optional[str] = ..., timeout: _Optional[str] = ...) -> None: ...

class VerifyBatchRequest(_message.Message):
    __slots__ = ("run", "verifier", "cases", "parallel")
    run: Ref
    verifier: Verifier
    cases: str
    parallel: int
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., verifier: _Optional[_Union[Verifier, _Mapping]] = ..., cases: _Optional[str] = ..., parallel: _Optional[int] = ...) -> None: ...

class ResultsRequest(_message.Message):
    __slots__ = ("run", "skip", "slots")
    run: Ref
    skip: int
    slots: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., skip: _Optional[int] = ..., slots: _Optional[_Iterable[int]] = ...) -> None: ...

class ResultsResponse(_message.Message):
    __slots__ = ("items_json", "summary_json")
    items_json: _containers.RepeatedScalarFieldContainer[str]
    summary_json: str
    def __init__(self, items_json: _Optional[_Iterable[str]] = ..., summary_json: _Optional[str] = ...) -> None: ...

class ReadCasesResponse(_message.Message):
    __slots__ = ("records",)
    records: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, records: _Optional[_Iterable[str]] = ...) -> None: ...

class PeerMessage(_message.Message):
    __slots__ = ("json",)
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class Message(_message.Message):
    __slots__ = ("text", "json")
    text: str
    json: str
    def __init__(self, text: _Optional[str] = ..., json: _Optional[str] = ...) -> None: ...

class NewConversation(_message.Message):
    __slots__ = ("labels", "spec_json", "snapshot", "folder")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    labels: _containers.ScalarMap[str, str]
    spec_json: str
    snapshot: str
    folder: str
    def __init__(self, labels: _Optional[_Mapping[str, str]] = ..., spec_json: _Optional[str] = ..., snapshot: _Optional[str] = ..., folder: _Optional[str] = ...) -> None: ...

class StartTurnRequest(_message.Message):
    __slots__ = ("atespace", "conversation", "inputs", "agent", "agent_config", "model", "approve_all", "create", "credentials", "idempotency_key")
    atespace: str
    conversation: str
    inputs: _containers.RepeatedCompositeFieldContainer[Message]
    agent: str
    agent_config: bytes
    model: str
    approve_all: bool
    create: NewConversation
    credentials: Credentials
    idempotency_key: str
    def __init__(self, atespace: _Optional[str] = ..., conversation: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Message, _Mapping]]] = ..., agent: _Optional[str] = ..., agent_config: _Optional[bytes] = ..., model: _Optional[str] = ..., approve_all: _Optional[bool] = ..., create: _Optional[_Union[NewConversation, _Mapping]] = ..., credentials: _Optional[_Union[Credentials, _Mapping]] = ..., idempotency_key: _Optional[str] = ...) -> None: ...

class StartTurnResponse(_message.Message):
    __slots__ = ("conversation", "seq")
    conversation: Resource
    seq: int
    def __init__(self, conversation: _Optional[_Union[Resource, _Mapping]] = ..., seq: _Optional[int] = ...) -> None: ...

class ForkRequest(_message.Message):
    __slots__ = ("source", "seq", "name", "agent", "model", "credentials", "idempotency_key", "command", "env", "budget_json", "labels", "copies_json", "live", "drop_pending")
    class EnvEntry(_message.Message):
        __slots__ = ("key", "value")
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    source: Ref
    seq: int
    name: str
    agent: str
    model: str
    credentials: Credentials
    idempotency_key: str
    command: _containers.RepeatedScalarFieldContainer[str]
    env: _containers.ScalarMap[str, str]
    budget_json: str
    labels: _containers.ScalarMap[str, str]
    copies_json: str
    live: bool
    drop_pending: bool
    def __init__(self, source: _Optional[_Union[Ref, _Mapping]] = ..., seq: _Optional[int] = ..., name: _Optional[str] = ..., agent: _Optional[str] = ..., model: _Optional[str] = ..., credentials: _Optional[_Union[Credentials, _Mapping]] = ..., idempotency_key: _Optional[str] = ..., command: _Optional[_Iterable[str]] = ..., env: _Optional[_Mapping[str, str]] = ..., budget_json: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., copies_json: _Optional[str] = ..., live: _Optional[bool] = ..., drop_pending: _Optional[bool] = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ("run", "transient", "memory")
    run: Ref
    transient: bool
    memory: bool
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., transient: _Optional[bool] = ..., memory: _Optional[bool] = ...) -> None: ...

class NameSnapshotRequest(_message.Message):
    __slots__ = ("run", "at", "name", "labels")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    run: Ref
    at: int
    name: str
    labels: _containers.ScalarMap[str, str]
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., at: _Optional[int] = ..., name: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ...) -> None: ...

class SnapshotResponse(_message.Message):
    __slots__ = ("seq", "files")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    seq: int
    files: _containers.ScalarMap[str, str]
    def __init__(self, seq: _Optional[int] = ..., files: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ForwardRequest(_message.Message):
    __slots__ = ("open", "data")
    class Open(_message.Message):
        __slots__ = ("run", "port", "dry_run")
        run: Ref
        port: str
        dry_run: bool
        def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., port: _Optional[str] = ..., dry_run: _Optional[bool] = ...) -> None: ...
    open: ForwardRequest.Open
    data: bytes
    def __init__(self, open: _Optional[_Union[ForwardRequest.Open, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class CollectRequest(_message.Message):
    __slots__ = ("atespace", "selector", "older_than", "files", "dry_run", "keep_history", "uids", "prune_archives")
    atespace: str
    selector: str
    older_than: str
    files: bool
    dry_run: bool
    keep_history: str
    uids: _containers.RepeatedScalarFieldContainer[str]
    prune_archives: bool
    def __init__(self, atespace: _Optional[str] = ..., selector: _Optional[str] = ..., older_than: _Optional[str] = ..., files: _Optional[bool] = ..., dry_run: _Optional[bool] = ..., keep_history: _Optional[str] = ..., uids: _Optional[_Iterable[str]] = ..., prune_archives: _Optional[bool] = ...) -> None: ...

class CollectResponse(_message.Message):
    __slots__ = ("runs", "archive", "freed_bytes", "thinned", "failures", "pruned_bytes")
    class Thinned(_message.Message):
        __slots__ = ("run", "steps")
        run: Ref
        steps: int
        def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., steps: _Optional[int] = ...) -> None: ...
    runs: _containers.RepeatedCompositeFieldContainer[Ref]
    archive: str
    freed_bytes: int
    thinned: _containers.RepeatedCompositeFieldContainer[CollectResponse.Thinned]
    failures: _containers.RepeatedScalarFieldContainer[str]
    pruned_bytes: int
    def __init__(self, runs: _Optional[_Iterable[_Union[Ref, _Mapping]]] = ..., archive: _Optional[str] = ..., freed_bytes: _Optional[int] = ..., thinned: _Optional[_Iterable[_Union[CollectResponse.Thinned, _Mapping]]] = ..., failures: _Optional[_Iterable[str]] = ..., pruned_bytes: _Optional[int] = ...) -> None: ...

class DiskUsageRequest(_message.Message):
    __slots__ = ("atespace", "top")
    atespace: str
    top: int
    def __init__(self, atespace: _Optional[str] = ..., top: _Optional[int] = ...) -> None: ...

class DiskUsageResponse(_message.Message):
    __slots__ = ("json",)
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class BackupRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class BackupPiece(_message.Message):
    __slots__ = ("path", "data")
    path: str
    data: bytes
    def __init__(self, path: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("atespace", "kind", "selector", "parent_uid", "page_size", "page_token")
    atespace: str
    kind: str
    selector: str
    parent_uid: str
    page_size: int
    page_token: str
    def __init__(self, atespace: _Optional[str] = ..., kind: _Optional[str] = ..., selector: _Optional[str] = ..., parent_uid: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListResponse(_message.Message):
    __slots__ = ("items", "next_page_token")
    items: _containers.RepeatedCompositeFieldContainer[Resource]
    next_page_token: str
    def __init__(self, items: _Optional[_Iterable[_Union[Resource, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("action", "resource")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTION_UNSPECIFIED: _ClassVar[Change.Action]
        ACTION_INITIAL: _ClassVar[Change.Action]
        ACTION_SYNCED: _ClassVar[Change.Action]
        ACTION_MODIFIED: _ClassVar[Change.Action]
        ACTION_DELETED: _ClassVar[Change.Action]
    ACTION_UNSPECIFIED: Change.Action
    ACTION_INITIAL: Change.Action
    ACTION_SYNCED: Change.Action
    ACTION_MODIFIED: Change.Action
    ACTION_DELETED: Change.Action
    action: Change.Action
    resource: Resource
    def __init__(self, action: _Optional[_Union[Change.Action, str]] = ..., resource: _Optional[_Union[Resource, _Mapping]] = ...) -> None: ...

class OverviewRequest(_message.Message):
    __slots__ = ("atespace", "kind", "selector", "name_contains", "phase", "reason", "only_approvals", "page_size", "page_token")
    atespace: str
    kind: str
    selector: str
    name_contains: str
    phase: str
    reason: str
    only_approvals: bool
    page_size: int
    page_token: str
    def __init__(self, atespace: _Optional[str] = ..., kind: _Optional[str] = ..., selector: _Optional[str] = ..., name_contains: _Optional[str] = ..., phase: _Optional[str] = ..., reason: _Optional[str] = ..., only_approvals: _Optional[bool] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class OverviewResponse(_message.Message):
    __slots__ = ("groups", "prompt_tokens", "completion_tokens", "model_calls", "cost_usd", "items", "next_page_token", "listed", "atespaces", "approvals")
    class Group(_message.Message):
        __slots__ = ("phase", "reason", "runs")
        phase: str
        reason: str
        runs: int
        def __init__(self, phase: _Optional[str] = ..., reason: _Optional[str] = ..., runs: _Optional[int] = ...) -> None: ...
    groups: _containers.RepeatedCompositeFieldContainer[OverviewResponse.Group]
    prompt_tokens: int
    completion_tokens: int
    model_calls: int
    cost_usd: float
    items: _containers.RepeatedCompositeFieldContainer[Resource]
    next_page_token: str
    listed: int
    atespaces: _containers.RepeatedScalarFieldContainer[str]
    approvals: int
    def __init__(self, groups: _Optional[_Iterable[_Union[OverviewResponse.Group, _Mapping]]] = ..., prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ..., model_calls: _Optional[int] = ..., cost_usd: _Optional[float] = ..., items: _Optional[_Iterable[_Union[Resource, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., listed: _Optional[int] = ..., atespaces: _Optional[_Iterable[str]] = ..., approvals: _Optional[int] = ...) -> None: ...

class ForksResponse(_message.Message):
    __slots__ = ("items", "total", "sources")
    class SourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    items: _containers.RepeatedCompositeFieldContainer[Resource]
    total: int
    sources: _containers.ScalarMap[str, str]
    def __init__(self, items: _Optional[_Iterable[_Union[Resource, _Mapping]]] = ..., total: _Optional[int] = ..., sources: _Optional[_Mapping[str, str]] = ...) -> None: ...

class FollowRequest(_message.Message):
    __slots__ = ("run", "after", "until", "deltas", "fetch_output_after", "through")
    class Until(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNTIL_NOW: _ClassVar[FollowRequest.Until]
        UNTIL_SETTLED: _ClassVar[FollowRequest.Until]
        UNTIL_ENDED: _ClassVar[FollowRequest.Until]
    UNTIL_NOW: FollowRequest.Until
    UNTIL_SETTLED: FollowRequest.Until
    UNTIL_ENDED: FollowRequest.Until
    run: Ref
    after: int
    until: FollowRequest.Until
    deltas: bool
    fetch_output_after: int
    through: int
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., after: _Optional[int] = ..., until: _Optional[_Union[FollowRequest.Until, str]] = ..., deltas: _Optional[bool] = ..., fetch_output_after: _Optional[int] = ..., through: _Optional[int] = ...) -> None: ...

class SearchOutputRequest(_message.Message):
    __slots__ = ("run", "text", "call", "first_in_event")
    run: Ref
    text: str
    call: str
    first_in_event: bool
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., text: _Optional[str] = ..., call: _Optional[str] = ..., first_in_event: _Optional[bool] = ...) -> None: ...

class OutputMatch(_message.Message):
    __slots__ = ("seq", "call", "line", "excerpt")
    seq: int
    call: str
    line: int
    excerpt: str
    def __init__(self, seq: _Optional[int] = ..., call: _Optional[str] = ..., line: _Optional[int] = ..., excerpt: _Optional[str] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("seq", "json")
    seq: int
    json: str
    def __init__(self, seq: _Optional[int] = ..., json: _Optional[str] = ...) -> None: ...

class Delta(_message.Message):
    __slots__ = ("kind", "data")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Delta.Kind]
        KIND_TEXT: _ClassVar[Delta.Kind]
        KIND_THOUGHT: _ClassVar[Delta.Kind]
        KIND_PROGRESS: _ClassVar[Delta.Kind]
    KIND_UNSPECIFIED: Delta.Kind
    KIND_TEXT: Delta.Kind
    KIND_THOUGHT: Delta.Kind
    KIND_PROGRESS: Delta.Kind
    kind: Delta.Kind
    data: bytes
    def __init__(self, kind: _Optional[_Union[Delta.Kind, str]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("event", "delta", "end")
    event: Event
    delta: Delta
    end: Resource
    def __init__(self, event: _Optional[_Union[Event, _Mapping]] = ..., delta: _Optional[_Union[Delta, _Mapping]] = ..., end: _Optional[_Union[Resource, _Mapping]] = ...) -> None: ...

class AttachRequest(_message.Message):
    __slots__ = ("open", "stdin", "close_stdin", "resize")
    open: FollowRequest
    stdin: bytes
    close_stdin: bool
    resize: Terminal
    def __init__(self, open: _Optional[_Union[FollowRequest, _Mapping]] = ..., stdin: _Optional[bytes] = ..., close_stdin: _Optional[bool] = ..., resize: _Optional[_Union[Terminal, _Mapping]] = ...) -> None: ...

class ShellRequest(_message.Message):
    __slots__ = ("open", "input", "signal")
    class Open(_message.Message):
        __slots__ = ("run", "command", "env", "stdin", "terminal", "at", "timeout_milliseconds", "user")
        class EnvEntry(_message.Message):
            __slots__ = ("key", "value")
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        run: Ref
        command: _containers.RepeatedScalarFieldContainer[str]
        env: _containers.ScalarMap[str, str]
        stdin: bool
        terminal: Terminal
        at: int
        timeout_milliseconds: int
        user: str
        def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., command: _Optional[_Iterable[str]] = ..., env: _Optional[_Mapping[str, str]] = ..., stdin: _Optional[bool] = ..., terminal: _Optional[_Union[Terminal, _Mapping]] = ..., at: _Optional[int] = ..., timeout_milliseconds: _Optional[int] = ..., user: _Optional[str] = ...) -> None: ...
    open: ShellRequest.Open
    input: AttachRequest
    signal: int
    def __init__(self, open: _Optional[_Union[ShellRequest.Open, _Mapping]] = ..., input: _Optional[_Union[AttachRequest, _Mapping]] = ..., signal: _Optional[int] = ...) -> None: ...

class ShellReply(_message.Message):
    __slots__ = ("stdout", "stderr", "stdin_taken", "exit_code")
    stdout: bytes
    stderr: bytes
    stdin_taken: bool
    exit_code: int
    def __init__(self, stdout: _Optional[bytes] = ..., stderr: _Optional[bytes] = ..., stdin_taken: _Optional[bool] = ..., exit_code: _Optional[int] = ...) -> None: ...

class ResumeRequest(_message.Message):
    __slots__ = ("run", "credentials", "budget_json")
    run: Ref
    credentials: Credentials
    budget_json: str
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., credentials: _Optional[_Union[Credentials, _Mapping]] = ..., budget_json: _Optional[str] = ...) -> None: ...

class DecideRequest(_message.Message):
    __slots__ = ("run", "id", "approved", "comment", "credentials", "always", "requested_at")
    run: Ref
    id: str
    approved: bool
    comment: str
    credentials: Credentials
    always: bool
    requested_at: str
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., id: _Optional[str] = ..., approved: _Optional[bool] = ..., comment: _Optional[str] = ..., credentials: _Optional[_Union[Credentials, _Mapping]] = ..., always: _Optional[bool] = ..., requested_at: _Optional[str] = ...) -> None: ...

class DecideResponse(_message.Message):
    __slots__ = ("run", "question")
    run: Resource
    question: str
    def __init__(self, run: _Optional[_Union[Resource, _Mapping]] = ..., question: _Optional[str] = ...) -> None: ...

class DeleteResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadFilesRequest(_message.Message):
    __slots__ = ("run", "path", "at", "listing")
    run: Ref
    path: bytes
    at: int
    listing: bool
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., path: _Optional[bytes] = ..., at: _Optional[int] = ..., listing: _Optional[bool] = ...) -> None: ...

class FileItem(_message.Message):
    __slots__ = ("kind", "path", "mode", "mtime_ns", "position", "data")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[FileItem.Kind]
        KIND_FOLDER: _ClassVar[FileItem.Kind]
        KIND_FILE: _ClassVar[FileItem.Kind]
        KIND_DATA: _ClassVar[FileItem.Kind]
        KIND_LINK: _ClassVar[FileItem.Kind]
    KIND_UNSPECIFIED: FileItem.Kind
    KIND_FOLDER: FileItem.Kind
    KIND_FILE: FileItem.Kind
    KIND_DATA: FileItem.Kind
    KIND_LINK: FileItem.Kind
    kind: FileItem.Kind
    path: bytes
    mode: int
    mtime_ns: int
    position: int
    data: bytes
    def __init__(self, kind: _Optional[_Union[FileItem.Kind, str]] = ..., path: _Optional[bytes] = ..., mode: _Optional[int] = ..., mtime_ns: _Optional[int] = ..., position: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class WriteFilesRequest(_message.Message):
    __slots__ = ("target", "item")
    class Target(_message.Message):
        __slots__ = ("run", "path", "name", "id", "user")
        run: Ref
        path: bytes
        name: bytes
        id: str
        user: str
        def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., path: _Optional[bytes] = ..., name: _Optional[bytes] = ..., id: _Optional[str] = ..., user: _Optional[str] = ...) -> None: ...
    target: WriteFilesRequest.Target
    item: FileItem
    def __init__(self, target: _Optional[_Union[WriteFilesRequest.Target, _Mapping]] = ..., item: _Optional[_Union[FileItem, _Mapping]] = ...) -> None: ...

class WriteFilesResponse(_message.Message):
    __slots__ = ("seq",)
    seq: int
    def __init__(self, seq: _Optional[int] = ...) -> None: ...

class FileVersion(_message.Message):
    __slots__ = ("executable", "size", "digest", "target")
    executable: bool
    size: int
    digest: bytes
    target: bytes
    def __init__(self, executable: _Optional[bool] = ..., size: _Optional[int] = ..., digest: _Optional[bytes] = ..., target: _Optional[bytes] = ...) -> None: ...

class FileChange(_message.Message):
    __slots__ = ("path", "old", "new")
    path: bytes
    old: FileVersion
    new: FileVersion
    def __init__(self, path: _Optional[bytes] = ..., old: _Optional[_Union[FileVersion, _Mapping]] = ..., new: _Optional[_Union[FileVersion, _Mapping]] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("id", "workspace", "history", "all_but", "paths", "within")
    id: str
    workspace: str
    history: _containers.RepeatedScalarFieldContainer[int]
    all_but: bool
    paths: _containers.RepeatedScalarFieldContainer[bytes]
    within: bytes
    def __init__(self, id: _Optional[str] = ..., workspace: _Optional[str] = ..., history: _Optional[_Iterable[int]] = ..., all_but: _Optional[bool] = ..., paths: _Optional[_Iterable[bytes]] = ..., within: _Optional[bytes] = ...) -> None: ...

class DiffRequest(_message.Message):
    __slots__ = ("run", "at", "from_at", "workspace", "folder", "names_only", "receipts", "paths", "everything")
    run: Ref
    at: int
    from_at: int
    workspace: str
    folder: str
    names_only: bool
    receipts: _containers.RepeatedCompositeFieldContainer[Receipt]
    paths: _containers.RepeatedScalarFieldContainer[bytes]
    everything: bool
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., at: _Optional[int] = ..., from_at: _Optional[int] = ..., workspace: _Optional[str] = ..., folder: _Optional[str] = ..., names_only: _Optional[bool] = ..., receipts: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ..., paths: _Optional[_Iterable[bytes]] = ..., everything: _Optional[bool] = ..., **kwargs) -> None: ...

class DiffResponse(_message.Message):
    __slots__ = ("change", "patch", "too_large", "folder", "ignored", "old_mode", "new_mode", "summary")
    class Summary(_message.Message):
        __slots__ = ("workspace", "files", "repositories")
        workspace: str
        files: int
        repositories: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, workspace: _Optional[str] = ..., files: _Optional[int] = ..., repositories: _Optional[_Iterable[bytes]] = ...) -> None: ...
    change: FileChange
    patch: bytes
    too_large: bool
    folder: str
    ignored: bool
    old_mode: int
    new_mode: int
    summary: DiffResponse.Summary
    def __init__(self, change: _Optional[_Union[FileChange, _Mapping]] = ..., patch: _Optional[bytes] = ..., too_large: _Optional[bool] = ..., folder: _Optional[str] = ..., ignored: _Optional[bool] = ..., old_mode: _Optional[int] = ..., new_mode: _Optional[int] = ..., summary: _Optional[_Union[DiffResponse.Summary, _Mapping]] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("run", "folder", "workspace", "scope", "receipts", "paths", "repository")
    class Scope(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        SCOPE_FILES: _ClassVar[PullRequest.Scope]
        SCOPE_NEW_GIT_OBJECTS: _ClassVar[PullRequest.Scope]
        SCOPE_ALL_GIT_OBJECTS: _ClassVar[PullRequest.Scope]
        SCOPE_NEW_LFS_OBJECTS: _ClassVar[PullRequest.Scope]
    SCOPE_FILES: PullRequest.Scope
    SCOPE_NEW_GIT_OBJECTS: PullRequest.Scope
    SCOPE_ALL_GIT_OBJECTS: PullRequest.Scope
    SCOPE_NEW_LFS_OBJECTS: PullRequest.Scope
    run: Ref
    folder: str
    workspace: str
    scope: PullRequest.Scope
    receipts: _containers.RepeatedCompositeFieldContainer[Receipt]
    paths: _containers.RepeatedScalarFieldContainer[bytes]
    repository: bytes
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., folder: _Optional[str] = ..., workspace: _Optional[str] = ..., scope: _Optional[_Union[PullRequest.Scope, str]] = ..., receipts: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ..., paths: _Optional[_Iterable[bytes]] = ..., repository: _Optional[bytes] = ...) -> None: ...

class GitRef(_message.Message):
    __slots__ = ("repository", "name", "id")
    repository: bytes
    name: str
    id: str
    def __init__(self, repository: _Optional[bytes] = ..., name: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class PullResponse(_message.Message):
    __slots__ = ("start", "file", "data")
    class Start(_message.Message):
        __slots__ = ("snapshot", "foreign", "names", "commit", "workspace", "history", "refs", "newly_ignored")
        snapshot: str
        foreign: bool
        names: _containers.RepeatedScalarFieldContainer[bytes]
        commit: str
        workspace: str
        history: _containers.RepeatedScalarFieldContainer[int]
        refs: _containers.RepeatedCompositeFieldContainer[GitRef]
        newly_ignored: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, snapshot: _Optional[str] = ..., foreign: _Optional[bool] = ..., names: _Optional[_Iterable[bytes]] = ..., commit: _Optional[str] = ..., workspace: _Optional[str] = ..., history: _Optional[_Iterable[int]] = ..., refs: _Optional[_Iterable[_Union[GitRef, _Mapping]]] = ..., newly_ignored: _Optional[_Iterable[bytes]] = ...) -> None: ...
    class File(_message.Message):
        __slots__ = ("change", "base", "withheld_modes", "reverts_edit", "database")
        change: FileChange
        base: bytes
        withheld_modes: _containers.RepeatedScalarFieldContainer[int]
        reverts_edit: bool
        database: _containers.RepeatedCompositeFieldContainer[FileChange]
        def __init__(self, change: _Optional[_Union[FileChange, _Mapping]] = ..., base: _Optional[bytes] = ..., withheld_modes: _Optional[_Iterable[int]] = ..., reverts_edit: _Optional[bool] = ..., database: _Optional[_Iterable[_Union[FileChange, _Mapping]]] = ...) -> None: ...
    class Data(_message.Message):
        __slots__ = ("offset", "bytes")
        offset: int
        bytes: bytes
        def __init__(self, offset: _Optional[int] = ..., bytes: _Optional[bytes] = ...) -> None: ...
    start: PullResponse.Start
    file: PullResponse.File
    data: PullResponse.Data
    def __init__(self, start: _Optional[_Union[PullResponse.Start, _Mapping]] = ..., file: _Optional[_Union[PullResponse.File, _Mapping]] = ..., data: _Optional[_Union[PullResponse.Data, _Mapping]] = ...) -> None: ...

class SettleRequest(_message.Message):
    __slots__ = ("run", "folder", "workspace", "snapshot", "left_out", "receipts", "paths", "receipt")
    run: Ref
    folder: str
    workspace: str
    snapshot: str
    left_out: _containers.RepeatedScalarFieldContainer[bytes]
    receipts: _containers.RepeatedCompositeFieldContainer[Receipt]
    paths: _containers.RepeatedScalarFieldContainer[bytes]
    receipt: str
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., folder: _Optional[str] = ..., workspace: _Optional[str] = ..., snapshot: _Optional[str] = ..., left_out: _Optional[_Iterable[bytes]] = ..., receipts: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ..., paths: _Optional[_Iterable[bytes]] = ..., receipt: _Optional[str] = ...) -> None: ...

class SettleResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PushRequest(_message.Message):
    __slots__ = ("run", "folder", "snapshot", "deletions_checked", "kept", "receipts", "withheld", "known_commits")
    run: Ref
    folder: str
    snapshot: str
    deletions_checked: bool
    kept: _containers.RepeatedScalarFieldContainer[bytes]
    receipts: _containers.RepeatedCompositeFieldContainer[Receipt]
    withheld: _containers.RepeatedScalarFieldContainer[bytes]
    known_commits: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., folder: _Optional[str] = ..., snapshot: _Optional[str] = ..., deletions_checked: _Optional[bool] = ..., kept: _Optional[_Iterable[bytes]] = ..., receipts: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ..., withheld: _Optional[_Iterable[bytes]] = ..., known_commits: _Optional[_Iterable[str]] = ...) -> None: ...

class PushResponse(_message.Message):
    __slots__ = ("linked", "missing", "taken", "conflicts", "never_sent", "refs", "moved", "diverged")
    linked: bool
    missing: _containers.RepeatedScalarFieldContainer[bytes]
    taken: _containers.RepeatedScalarFieldContainer[bytes]
    conflicts: _containers.RepeatedScalarFieldContainer[bytes]
    never_sent: _containers.RepeatedScalarFieldContainer[bytes]
    refs: _containers.RepeatedCompositeFieldContainer[GitRef]
    moved: _containers.RepeatedCompositeFieldContainer[GitRef]
    diverged: _containers.RepeatedCompositeFieldContainer[GitRef]
    def __init__(self, linked: _Optional[bool] = ..., missing: _Optional[_Iterable[bytes]] = ..., taken: _Optional[_Iterable[bytes]] = ..., conflicts: _Optional[_Iterable[bytes]] = ..., never_sent: _Optional[_Iterable[bytes]] = ..., refs: _Optional[_Iterable[_Union[GitRef, _Mapping]]] = ..., moved: _Optional[_Iterable[_Union[GitRef, _Mapping]]] = ..., diverged: _Optional[_Iterable[_Union[GitRef, _Mapping]]] = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("run", "files")
    run: Ref
    files: bool
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., files: _Optional[bool] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("data",)
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class ImportRequest(_message.Message):
    __slots__ = ("options", "data")
    class Options(_message.Message):
        __slots__ = ("atespace", "name")
        atespace: str
        name: str
        def __init__(self, atespace: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...
    options: ImportRequest.Options
    data: bytes
    def __init__(self, options: _Optional[_Union[ImportRequest.Options, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ("open", "begin", "record", "sleep", "approve", "call", "join", "emit", "finish", "command", "block")
    class Open(_message.Message):
        __slots__ = ("token", "atespace", "conversation", "idempotency_key", "create", "turn", "skip", "skip_emitted", "attempt")
        token: str
        atespace: str
        conversation: str
        idempotency_key: str
        create: NewConversation
        turn: int
        skip: int
        skip_emitted: bool
        attempt: int
        def __init__(self, token: _Optional[str] = ..., atespace: _Optional[str] = ..., conversation: _Optional[str] = ..., idempotency_key: _Optional[str] = ..., create: _Optional[_Union[NewConversation, _Mapping]] = ..., turn: _Optional[int] = ..., skip: _Optional[int] = ..., skip_emitted: _Optional[bool] = ..., attempt: _Optional[int] = ...) -> None: ...
    class Begin(_message.Message):
        __slots__ = ("name", "idempotent")
        name: str
        idempotent: bool
        def __init__(self, name: _Optional[str] = ..., idempotent: _Optional[bool] = ...) -> None: ...
    class Record(_message.Message):
        __slots__ = ("name", "result")
        name: str
        result: bytes
        def __init__(self, name: _Optional[str] = ..., result: _Optional[bytes] = ...) -> None: ...
    class Sleep(_message.Message):
        __slots__ = ("name", "milliseconds")
        name: str
        milliseconds: int
        def __init__(self, name: _Optional[str] = ..., milliseconds: _Optional[int] = ...) -> None: ...
    class Approve(_message.Message):
        __slots__ = ("name", "question")
        name: str
        question: str
        def __init__(self, name: _Optional[str] = ..., question: _Optional[str] = ...) -> None: ...
    class Call(_message.Message):
        __slots__ = ("name", "agent", "inputs", "agent_config")
        name: str
        agent: str
        inputs: _containers.RepeatedCompositeFieldContainer[Message]
        agent_config: bytes
        def __init__(self, name: _Optional[str] = ..., agent: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Message, _Mapping]]] = ..., agent_config: _Optional[bytes] = ...) -> None: ...
    class Join(_message.Message):
        __slots__ = ("call",)
        call: str
        def __init__(self, call: _Optional[str] = ...) -> None: ...
    class Emit(_message.Message):
        __slots__ = ("name", "messages")
        name: str
        messages: _containers.RepeatedCompositeFieldContainer[Message]
        def __init__(self, name: _Optional[str] = ..., messages: _Optional[_Iterable[_Union[Message, _Mapping]]] = ...) -> None: ...
    class Command(_message.Message):
        __slots__ = ("name", "argv", "stdin", "timeout_milliseconds", "idempotent")
        name: str
        argv: _containers.RepeatedScalarFieldContainer[str]
        stdin: bytes
        timeout_milliseconds: int
        idempotent: bool
        def __init__(self, name: _Optional[str] = ..., argv: _Optional[_Iterable[str]] = ..., stdin: _Optional[bytes] = ..., timeout_milliseconds: _Optional[int] = ..., idempotent: _Optional[bool] = ...) -> None: ...
    class Finish(_message.Message):
        __slots__ = ("error",)
        error: str
        def __init__(self, error: _Optional[str] = ...) -> None: ...
    open: StepRequest.Open
    begin: StepRequest.Begin
    record: StepRequest.Record
    sleep: StepRequest.Sleep
    approve: StepRequest.Approve
    call: StepRequest.Call
    join: StepRequest.Join
    emit: StepRequest.Emit
    finish: StepRequest.Finish
    command: StepRequest.Command
    block: bool
    def __init__(self, open: _Optional[_Union[StepRequest.Open, _Mapping]] = ..., begin: _Optional[_Union[StepRequest.Begin, _Mapping]] = ..., record: _Optional[_Union[StepRequest.Record, _Mapping]] = ..., sleep: _Optional[_Union[StepRequest.Sleep, _Mapping]] = ..., approve: _Optional[_Union[StepRequest.Approve, _Mapping]] = ..., call: _Optional[_Union[StepRequest.Call, _Mapping]] = ..., join: _Optional[_Union[StepRequest.Join, _Mapping]] = ..., emit: _Optional[_Union[StepRequest.Emit, _Mapping]] = ..., finish: _Optional[_Union[StepRequest.Finish, _Mapping]] = ..., command: _Optional[_Union[StepRequest.Command, _Mapping]] = ..., block: _Optional[bool] = ...) -> None: ...

class StepReply(_message.Message):
    __slots__ = ("opened", "result", "run", "unknown", "done", "waiting", "decision", "child", "joined")
    class Empty(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Opened(_message.Message):
        __slots__ = ("conversation", "recorded", "turn", "skipped", "inputs", "said", "attempt")
        conversation: str
        recorded: int
        turn: int
        skipped: int
        inputs: int
        said: int
        attempt: int
        def __init__(self, conversation: _Optional[str] = ..., recorded: _Optional[int] = ..., turn: _Optional[int] = ..., skipped: _Optional[int] = ..., inputs: _Optional[int] = ..., said: _Optional[int] = ..., attempt: _Optional[int] = ...) -> None: ...
    class Decision(_message.Message):
        __slots__ = ("approved", "comment")
        approved: bool
        comment: str
        def __init__(self, approved: _Optional[bool] = ..., comment: _Optional[str] = ...) -> None: ...
    class Child(_message.Message):
        __slots__ = ("call", "conversation")
        call: str
        conversation: str
        def __init__(self, call: _Optional[str] = ..., conversation: _Optional[str] = ...) -> None: ...
    class Joined(_message.Message):
        __slots__ = ("succeeded", "output")
        succeeded: bool
        output: str
        def __init__(self, succeeded: _Optional[bool] = ..., output: _Optional[str] = ...) -> None: ...
    opened: StepReply.Opened
    result: bytes
    run: StepReply.Empty
    unknown: StepReply.Empty
    done: StepReply.Empty
    waiting: StepReply.Empty
    decision: StepReply.Decision
    child: StepReply.Child
    joined: StepReply.Joined
    def __init__(self, opened: _Optional[_Union[StepReply.Opened, _Mapping]] = ..., result: _Optional[bytes] = ..., run: _Optional[_Union[StepReply.Empty, _Mapping]] = ..., unknown: _Optional[_Union[StepReply.Empty, _Mapping]] = ..., done: _Optional[_Union[StepReply.Empty, _Mapping]] = ..., waiting: _Optional[_Union[StepReply.Empty, _Mapping]] = ..., decision: _Optional[_Union[StepReply.Decision, _Mapping]] = ..., child: _Optional[_Union[StepReply.Child, _Mapping]] = ..., joined: _Optional[_Union[StepReply.Joined, _Mapping]] = ...) -> None: ...
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Done(_message.Message):
    __slots__ = ("seq", "processes_lost_at")
    seq: int
    processes_lost_at: int
    def __init__(self, seq: _Optional[int] = ..., processes_lost_at: _Optional[int] = ...) -> None: ...

class ExtendRequest(_message.Message):
    __slots__ = ("run", "ttl")
    run: Ref
    ttl: str
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., ttl: _Optional[str] = ...) -> None: ...

class RewindRequest(_message.Message):
    __slots__ = ("run", "id", "to")
    run: Ref
    id: str
    to: int
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., id: _Optional[str] = ..., to: _Optional[int] = ...) -> None: ...

class ExecRequest(_message.Message):
    __slots__ = ("run", "id", "argv", "script", "session", "cwd", "env", "input", "open_input", "timeout_milliseconds", "terminal", "background", "after", "user")
    class EnvEntry(_message.Message):
        __slots__ = ("key", "value")
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    run: Ref
    id: str
    argv: _containers.RepeatedScalarFieldContainer[str]
    script: str
    session: str
    cwd: str
    env: _containers.ScalarMap[str, str]
    input: bytes
    open_input: bool
    timeout_milliseconds: int
    terminal: Terminal
    background: bool
    after: int
    user: str
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., id: _Optional[str] = ..., argv: _Optional[_Iterable[str]] = ..., script: _Optional[str] = ..., session: _Optional[str] = ..., cwd: _Optional[str] = ..., env: _Optional[_Mapping[str, str]] = ..., input: _Optional[bytes] = ..., open_input: _Optional[bool] = ..., timeout_milliseconds: _Optional[int] = ..., terminal: _Optional[_Union[Terminal, _Mapping]] = ..., background: _Optional[bool] = ..., after: _Optional[int] = ..., user: _Optional[str] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("run", "id", "after")
    run: Ref
    id: str
    after: int
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., id: _Optional[str] = ..., after: _Optional[int] = ...) -> None: ...

class CommandUpdate(_message.Message):
    __slots__ = ("seq", "started", "stdout", "stderr", "dropped", "result")
    seq: int
    started: Command
    stdout: bytes
    stderr: bytes
    dropped: int
    result: CommandResult
    def __init__(self, seq: _Optional[int] = ..., started: _Optional[_Union[Command, _Mapping]] = ..., stdout: _Optional[bytes] = ..., stderr: _Optional[bytes] = ..., dropped: _Optional[int] = ..., result: _Optional[_Union[CommandResult, _Mapping]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("id", "argv", "script", "session", "background", "terminal", "started_at", "processes_lost_at")
    id: str
    argv: _containers.RepeatedScalarFieldContainer[str]
    script: str
    session: str
    background: bool
    terminal: bool
    started_at: str
    processes_lost_at: int
    def __init__(self, id: _Optional[str] = ..., argv: _Optional[_Iterable[str]] = ..., script: _Optional[str] = ..., session: _Optional[str] = ..., background: _Optional[bool] = ..., terminal: _Optional[bool] = ..., started_at: _Optional[str] = ..., processes_lost_at: _Optional[int] = ...) -> None: ...

class CommandResult(_message.Message):
    __slots__ = ("end", "exit_code", "message", "unsaved", "processes_lost_at")
    class End(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        END_UNSPECIFIED: _ClassVar[CommandResult.End]
        END_EXITED: _ClassVar[CommandResult.End]
        END_TIMED_OUT: _ClassVar[CommandResult.End]
        END_NOT_STARTED: _ClassVar[CommandResult.End]
        END_INTERRUPTED: _ClassVar[CommandResult.End]
    END_UNSPECIFIED: CommandResult.End
    END_EXITED: CommandResult.End
    END_TIMED_OUT: CommandResult.End
    END_NOT_STARTED: CommandResult.End
    END_INTERRUPTED: CommandResult.End
    end: CommandResult.End
    exit_code: int
    message: str
    unsaved: str
    processes_lost_at: int
    def __init__(self, end: _Optional[_Union[CommandResult.End, str]] = ..., exit_code: _Optional[int] = ..., message: _Optional[str] = ..., unsaved: _Optional[str] = ..., processes_lost_at: _Optional[int] = ...) -> None: ...

class ListCommandsResponse(_message.Message):
    __slots__ = ("commands",)
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ...) -> None: ...

class ControlRequest(_message.Message):
    __slots__ = ("run", "command", "id", "input", "signal", "resize")
    class Input(_message.Message):
        __slots__ = ("data", "close")
        data: bytes
        close: bool
        def __init__(self, data: _Optional[bytes] = ..., close: _Optional[bool] = ...) -> None: ...
    run: Ref
    command: str
    id: str
    input: ControlRequest.Input
    signal: int
    resize: Terminal
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., command: _Optional[str] = ..., id: _Optional[str] = ..., input: _Optional[_Union[ControlRequest.Input, _Mapping]] = ..., signal: _Optional[int] = ..., resize: _Optional[_Union[Terminal, _Mapping]] = ...) -> None: ...

class ControlResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PathRequest(_message.Message):
    __slots__ = ("run", "path", "at", "user")
    run: Ref
    path: bytes
    at: int
    user: str
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., path: _Optional[bytes] = ..., at: _Optional[int] = ..., user: _Optional[str] = ...) -> None: ...

class StatRequest(_message.Message):
    __slots__ = ("run", "path", "at", "list", "user")
    run: Ref
    path: bytes
    at: int
    list: bool
    user: str
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., path: _Optional[bytes] = ..., at: _Optional[int] = ..., list: _Optional[bool] = ..., user: _Optional[str] = ...) -> None: ...

class FileInfo(_message.Message):
    __slots__ = ("name", "kind", "size", "mode", "mtime_ns", "target", "uid", "gid")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[FileInfo.Kind]
        KIND_FILE: _ClassVar[FileInfo.Kind]
        KIND_FOLDER: _ClassVar[FileInfo.Kind]
        KIND_LINK: _ClassVar[FileInfo.Kind]
        KIND_OTHER: _ClassVar[FileInfo.Kind]
    KIND_UNSPECIFIED: FileInfo.Kind
    KIND_FILE: FileInfo.Kind
    KIND_FOLDER: FileInfo.Kind
    KIND_LINK: FileInfo.Kind
    KIND_OTHER: FileInfo.Kind
    name: bytes
    kind: FileInfo.Kind
    size: int
    mode: int
    mtime_ns: int
    target: bytes
    uid: int
    gid: int
    def __init__(self, name: _Optional[bytes] = ..., kind: _Optional[_Union[FileInfo.Kind, str]] = ..., size: _Optional[int] = ..., mode: _Optional[int] = ..., mtime_ns: _Optional[int] = ..., target: _Optional[bytes] = ..., uid: _Optional[int] = ..., gid: _Optional[int] = ...) -> None: ...

class StatResponse(_message.Message):
    __slots__ = ("files",)
    files: _containers.RepeatedCompositeFieldContainer[FileInfo]
    def __init__(self, files: _Optional[_Iterable[_Union[FileInfo, _Mapping]]] = ...) -> None: ...

class WriteFileRequest(_message.Message):
    __slots__ = ("open", "data", "end")
    class Open(_message.Message):
        __slots__ = ("run", "id", "path", "mode", "user")
        run: Ref
        id: str
        path: bytes
        mode: int
        user: str
        def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., id: _Optional[str] = ..., path: _Optional[bytes] = ..., mode: _Optional[int] = ..., user: _Optional[str] = ...) -> None: ...
    open: WriteFileRequest.Open
    data: bytes
    end: bool
    def __init__(self, open: _Optional[_Union[WriteFileRequest.Open, _Mapping]] = ..., data: _Optional[bytes] = ..., end: _Optional[bool] = ...) -> None: ...

class EditFilesRequest(_message.Message):
    __slots__ = ("run", "id", "path", "move_to", "remove", "make_folder", "user")
    class Remove(_message.Message):
        __slots__ = ("recursive",)
        recursive: bool
        def __init__(self, recursive: _Optional[bool] = ...) -> None: ...
    class MakeFolder(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    run: Ref
    id: str
    path: bytes
    move_to: bytes
    remove: EditFilesRequest.Remove
    make_folder: EditFilesRequest.MakeFolder
    user: str
    def __init__(self, run: _Optional[_Union[Ref, _Mapping]] = ..., id: _Optional[str] = ..., path: _Optional[bytes] = ..., move_to: _Optional[bytes] = ..., remove: _Optional[_Union[EditFilesRequest.Remove, _Mapping]] = ..., make_folder: _Optional[_Union[EditFilesRequest.MakeFolder, _Mapping]] = ..., user: _Optional[str] = ...) -> None: ...

class FileChanges(_message.Message):
    __slots__ = ("changes",)
    class Change(_message.Message):
        __slots__ = ("kind", "path")
        class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            KIND_UNSPECIFIED: _ClassVar[FileChanges.Change.Kind]
            KIND_CREATED: _ClassVar[FileChanges.Change.Kind]
            KIND_MODIFIED: _ClassVar[FileChanges.Change.Kind]
            KIND_REMOVED: _ClassVar[FileChanges.Change.Kind]
        KIND_UNSPECIFIED: FileChanges.Change.Kind
        KIND_CREATED: FileChanges.Change.Kind
        KIND_MODIFIED: FileChanges.Change.Kind
        KIND_REMOVED: FileChanges.Change.Kind
        kind: FileChanges.Change.Kind
        path: bytes
        def __init__(self, kind: _Optional[_Union[FileChanges.Change.Kind, str]] = ..., path: _Optional[bytes] = ...) -> None: ...
    changes: _containers.RepeatedCompositeFieldContainer[FileChanges.Change]
    def __init__(self, changes: _Optional[_Iterable[_Union[FileChanges.Change, _Mapping]]] = ...) -> None: ...

AgentMessage: Any
METHODS: dict[str, Any]
