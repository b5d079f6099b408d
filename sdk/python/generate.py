#!/usr/bin/env python3
"""Writes the SDK's generated files: the protocol from proto/, and `_sync` from `_async`. A test checks them."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGE = HERE / "src" / "ax"
NOTICE = "# Written by sdk/python/generate.py from {}. Do not edit.\n"
PROTOS = ["ax/v1/ax", "ax/v1/sandboxes"]
# Each flavour has one of its own, written by hand.
OWN = {"__init__.py", "io.py"}
BY_HAND = "\nAgentMessage: Any\nMETHODS: dict[str, Any]\n"
WITHOUT_ASYNC = [
    (r"\basync (def|with|for) ", r"\1 "),
    (r"\bawait ", ""),
    (r"\bAsync(?=[A-Z])", ""),
    (r"\basync(contextmanager)\b", r"\1"),
    (r"\ba(closing|next)\b", r"\1"),
    (r"__a(enter|exit)__", r"__\1__"),
]


def protocol() -> dict[Path, bytes]:
    protos = HERE.parents[1] / "proto"
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--descriptor_set_out={folder}/set", "--include_imports", f"--pyi_out={folder}"]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=.", *outputs]
        subprocess.run([*protoc, "ax/ax.proto", *(f"{name}.proto" for name in PROTOS)], cwd=protos, check=True)
        # The messages of all these files are in one module.
        text = "".join(Path(folder, f"{name}_pb2.pyi").read_text() for name in PROTOS).replace("_ax_pb2.", "")
        stub = "".join(line for line in text.splitlines(keepends=True) if not re.search("_FIELD_NUMBER|_ax_pb2", line))
        stub = f"{NOTICE.format('proto/')}# mypy: ignore-errors\nfrom typing import Any\n{stub}{BY_HAND}"
        return {PACKAGE / "_proto.binpb": Path(folder, "set").read_bytes(), PACKAGE / "_proto.pyi": stub.encode()}


def synchronous(source: Path) -> bytes:
    text = source.read_text()
    for pattern, replacement in WITHOUT_ASYNC:
        text = re.sub(pattern, replacement, text)
    return (NOTICE.format(f"_async/{source.name}") + text).encode()


def generated() -> dict[Path, bytes]:
    sources = [path for path in (PACKAGE / "_async").glob("*.py") if path.name not in OWN]
    return protocol() | {PACKAGE / "_sync" / source.name: synchronous(source) for source in sources}


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_bytes(content)
