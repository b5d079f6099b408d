"""Runs as root. `make FOLDER…` puts one of all that a snapshot keeps into each, and `show FOLDER…` prints it."""

import os
import stat
import struct
import sys
from pathlib import Path

NET_BIND_SERVICE = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)
ACL_ENTRIES = [(0x01, 7, -1), (0x02, 5, 33), (0x04, 5, -1), (0x10, 5, -1), (0x20, 0, -1)]


def make(folder: Path) -> None:
    (folder / "db").mkdir(parents=True)
    for name in "db/data", "tool", "server":
        (folder / name).write_text(name)
    os.link(folder / "db/data", folder / "same")
    os.mkfifo(folder / "pipe", 0o620)
    os.symlink("db/data", folder / "link")
    for name, uid, gid in (".", 7, 8), ("db", 70, 71), ("db/data", 70, 0), ("pipe", 1000, 5), ("link", 9, 9):
        os.lchown(folder / name, uid, gid)
    for name, mode in (".", 0o775), ("db", 0o2750), ("tool", 0o4755):
        (folder / name).chmod(mode)
    os.setxattr(folder / "same", "user.origin", b"\0\xff")
    # With a single id, there is no other user to name or to give a capability to.
    if (folder / "db").stat().st_uid == 70:
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ACL_ENTRIES)
        os.setxattr(folder / "db", "system.posix_acl_default", acl)
        os.setxattr(folder / "server", "security.capability", NET_BIND_SERVICE)


def show(folder: Path) -> None:
    for name in ".", "db", "db/data", "same", "tool", "server", "pipe", "link":
        path = folder / name
        found = path.lstat()
        xattrs = (
            [] if path.is_symlink() else [(key, os.getxattr(path, key).hex()) for key in sorted(os.listxattr(path))]
        )
        links = 1 if path.is_dir() else found.st_nlink
        print(path, stat.filemode(found.st_mode), f"{found.st_uid}:{found.st_gid}", links, *xattrs)


for argument in sys.argv[2:]:
    {"make": make, "show": show}[sys.argv[1]](Path(argument))
