"""Who is asking. The kernel says so, and it is decided once for each connection."""

import array
import grp
import os
import socket
import struct
from typing import NamedTuple

from stackreel.sampler.protocol import ADMINS

_SO_PEERGROUPS = 59


class Caller(NamedTuple):
    uid: int
    admin: bool
    pid: int = 0

    def sees(self, owner: int) -> bool:
        return self.admin or owner == self.uid


DAEMON = Caller(ADMINS, admin=True)


def group_id(name: str) -> int | None:
    try:
        return grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        return None


def identify_caller(connection: socket.socket, admin_gid: int | None) -> Caller:
    """The daemon's own user counts as an admin, since it can read the store's files anyway."""
    pid, uid, gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    try:
        groups = [gid, *array.array("I", connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024))]
    except OSError:  # over 256 groups, which is all that Python's buffer holds
        groups = [gid]
    return Caller(uid, uid in (0, os.geteuid()) or admin_gid in groups, pid)
