"""What a Sandbox reports of its files, and the requests that write them."""

import io
import os
import stat
import tempfile
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import IO, Self

from . import _proto
from .commands import PIECE, encoded
from .errors import Invalid
from .options import Path

Content = str | bytes | IO[bytes]
_Item = _proto.FileItem
_Copy = _proto.WriteFilesRequest
_Write = _proto.WriteFileRequest


@dataclass(frozen=True)
class FileInfo:
    name: str
    kind: str
    """`file`, `folder`, `link` or `other`."""
    size: int
    mode: int
    modified: datetime
    target: str
    """Where a link leads."""
    uid: int
    gid: int

    @classmethod
    def _of(cls, info: _proto.FileInfo) -> Self:
        kind = info.Kind.Name(info.kind).removeprefix("KIND_").lower()
        modified = datetime.fromtimestamp(info.mtime_ns / 1e9, UTC)
        name, target = os.fsdecode(info.name), os.fsdecode(info.target)
        return cls(name, kind, info.size, info.mode, modified, target, info.uid, info.gid)


@dataclass(frozen=True)
class FileChange:
    kind: str
    """`created`, `modified` or `removed`. It is `missed` after a broken connection, when anything may have changed."""
    path: str
    """Relative to the watched path, and empty for that itself."""


class Spool:
    """The requests of a stream, kept in a temporary file.

    A local file that cannot be read then fails before anything is sent, and each try of a call sends the same bytes.
    """

    def __init__(self, requests: Iterable[_Copy | _Write]) -> None:
        self._file, self._sizes = tempfile.SpooledTemporaryFile(4 * PIECE), []  # noqa: SIM115
        self._reading = threading.Lock()
        try:
            for request in requests:
                self._type = type(request)
                self._sizes.append(self._file.write(request.SerializeToString()))
        except BaseException:
            self.close()
            raise

    def requests(self) -> Iterator[_Copy | _Write]:
        position = 0
        for size in self._sizes:
            # The thread of a try that failed may still be reading.
            with self._reading:
                if self._file.closed:
                    return
                self._file.seek(position)
                data = self._file.read(size)
            position += size
            yield self._type.FromString(data)

    def close(self) -> None:
        with self._reading:
            self._file.close()


def file_requests(opening: "_proto.WriteFileRequest.Open", content: Content) -> Iterator[_Write]:
    source = io.BytesIO(encoded(content)) if isinstance(content, str | bytes | bytearray | memoryview) else content
    yield _Write(open=opening)
    while data := source.read(PIECE):
        yield _Write(data=encoded(data))
    yield _Write(end=True)


def copy_requests(target: "_proto.WriteFilesRequest.Target", source: Path) -> Iterator[_Copy]:
    real = os.path.realpath(os.fsencode(source))
    if not os.path.isdir(real) and not os.path.isfile(real):
        raise Invalid(f"{os.fspath(source)} is not a file or a folder")
    yield _Copy(target=target)
    yield from (_Copy(item=item) for item in _items(real, b""))


def _items(local: bytes, path: bytes) -> Iterator[_Item]:
    """A tree in the order that `FileItem` asks for. Sockets, pipes and devices are left out."""
    found = os.lstat(local)
    item = _Item(path=path, mode=stat.S_IMODE(found.st_mode), mtime_ns=found.st_mtime_ns)
    if stat.S_ISLNK(found.st_mode):
        item.kind, item.data = _Item.KIND_LINK, os.readlink(local)
        yield item
    elif stat.S_ISDIR(found.st_mode):
        item.kind = _Item.KIND_FOLDER
        yield item
        for name in sorted(os.listdir(local)):
            yield from _items(os.path.join(local, name), os.path.join(path, name))
    elif stat.S_ISREG(found.st_mode):
        item.kind, item.position = _Item.KIND_FILE, found.st_size
        yield item
        with open(local, "rb") as file:
            for start in range(0, found.st_size, PIECE):
                size = min(PIECE, found.st_size - start)
                if len(data := file.read(size)) < size:
                    raise Invalid(f"{os.fsdecode(local)} changed while it was read")
                yield _Item(kind=_Item.KIND_DATA, position=start, data=data)
