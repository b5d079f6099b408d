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
# Each flavour has one of its own, written by hand.
OWN = {"__init__.py", "io.py"}
WITHOUT_ASYNC = [
    (r"\basync (def|with|for) ", r"\1 "),
    (r"\bawait ", ""),
    (r"\bAsync(?=[A-Z])", ""),
    (r"\basync(contextmanager)\b", r"\1"),
    (r"\ba(closing)\b", r"\1"),
    (r"__a(enter|exit)__", r"__\1__"),
]


def protocol() -> dict[Path, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--descriptor_set_out={folder}/set", "--include_imports", f"--pyi_out={folder}"]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=.", *outputs]
        subprocess.run([*protoc, "ax/ax.proto", "ax/v1/ax.proto"], cwd=HERE.parents[1] / "proto", check=True)
        lines = Path(folder, "ax/v1/ax_pb2.pyi").read_text().splitlines(keepends=True)
        stub = "".join(line for line in lines if "_FIELD_NUMBER" not in line)
        stub = f"{NOTICE.format('proto/')}# mypy: ignore-errors\nfrom typing import Any\n{stub}\nAgentMessage: Any\n"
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
