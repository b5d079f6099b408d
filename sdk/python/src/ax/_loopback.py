"""Asks Linux which user is at the other end of a TCP connection on loopback."""

import ipaddress
import os
import socket
import struct
from urllib.parse import unquote

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST = 1
_ANY = 0xFFFFFFFF


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_own_user(peer: str, host: str, port: int) -> bool:
    """Whether this user or root has the socket that gRPC calls `peer`, which is connected to `host` and `port`."""
    address, _, peer_port = unquote(peer).partition(":")[2].rpartition(":")
    theirs = ipaddress.ip_address(address.strip("[]"))
    family, usual = (socket.AF_INET, "127.0.0.1") if theirs.version == 4 else (socket.AF_INET6, "::1")
    ours = ipaddress.ip_address(usual if host == "localhost" else host)
    ends = struct.pack("!HH16s16s", int(peer_port), port, theirs.packed, ours.packed)
    query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY) + ends + struct.pack("=III", 0, _ANY, _ANY)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(struct.pack("=IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0) + query)
        reply = kernel.recv(1024)
    # Without that connection, the kernel answers with an error or describes a listener on the peer's port.
    if struct.unpack_from("=H", reply, 4)[0] != _SOCK_DIAG_BY_FAMILY or reply[20:24] != ends[:4]:
        return False
    # A socket that its program has closed has no inode, and is reported as root's.
    user, inode = struct.unpack_from("=II", reply, 80)
    return bool(inode) and user in (0, os.geteuid())
