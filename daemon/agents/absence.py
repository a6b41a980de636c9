"""Why a process cannot be traced exactly, and what to do about it."""

import contextlib
import os
import re

from stackreel.daemon import procfs
from stackreel.daemon.agents import wire
from stackreel.daemon.agents.peers import Peers
from stackreel.daemon.recorder import Watched

_THREADS_SEARCHED = 256


def version_of(python: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", python)[:2]))


def has_agent_thread(pid: int) -> bool:
    """The agent's is usually among the first threads, or the last if it was attached."""
    with contextlib.suppress(OSError):
        tids = os.listdir(f"/proc/{pid}/task")
        for tid in {*tids[:_THREADS_SEARCHED], *tids[-_THREADS_SEARCHED:]}:
            with contextlib.suppress(OSError):
                if procfs.read(f"/proc/{pid}/task/{tid}/comm").strip() == wire.THREAD_NAME.encode():
                    return True
    return False


def explain_absence(peers: Peers, watched: Watched) -> str:
    """Empty if the process has an agent that can be used. Reads on from "pid 12 "."""
    peer = peers.by_pid.get(watched.pid)
    if peer and peer.version and peer.speaks_for(watched):
        if peer.version == wire.VERSION:
            return ""
        return "has the agent of another version of Stackreel; restart it with this version's"
    if version_of(watched.python) < (3, 12):
        return (
            f"runs Python {watched.python}, and exact traces need 3.12 or later; without --calls and --locks,"
            " `stackreel slow` and `stackreel locks` answer from samples"
        )
    if peers.problem:
        return f"cannot be reached: {peers.problem}; set another daemon.socket"
    if has_agent_thread(watched.pid):
        daemons = peers.path.removesuffix(wire.SOCKET_SUFFIX)
        return (
            f"has an agent that has not connected; start it with STACKREEL_SOCKET={daemons},"
            " and in a container mount that folder"
        )
    restart = "start it with `stackreel run -- COMMAND`, or have it `import stackreel.agent`"
    if version_of(watched.python) >= (3, 14):
        return f"has no agent; add --attach to load one now, or {restart}"
    return f"has no agent; {restart}"
