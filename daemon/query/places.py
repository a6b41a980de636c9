"""Whose code a frame is, and how to name it briefly."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stackreel.sampler.records import Frame

_PACKAGES = re.compile(r".*/(?:site|dist)-packages/(.+)")
_STANDARD = re.compile(r".*/(?:lib(?:64)?/python3\.?\d+t?(?:\.zip)?|[Cc]?[Pp]ython[^/]*/Lib)/(.+)")
_FROZEN = re.compile(r"<frozen (.+)>")
_AGENT = re.compile(r"(?:.*/stackreel/|<_stackreel_)(agent/\w+)(?:\.py|>)")
# What installers put in bin/ only calls a package's `main`.
_MOSTLY = 0.75
_LAUNCHER = re.compile(r".*/bin/([^/.]+)")


@functools.lru_cache(maxsize=1 << 14)
def library_path(file: str) -> str:
    """The path below the standard library or site-packages, such as `json/decoder.py`; else ""."""
    if frozen := _FROZEN.fullmatch(file):
        return frozen[1].replace(".", "/") + ".py"
    if agent := _AGENT.fullmatch(file):
        return f"stackreel/{agent[1]}.py"
    match = _PACKAGES.fullmatch(file) or _STANDARD.fullmatch(file)
    return match[1] if match else ""


def is_own(frame: Frame) -> bool:
    """Python code that is neither the standard library's nor an installed package's."""
    if not frame.file or library_path(frame.file):
        return False
    return frame.name != "<module>" or not (frame.file == "<string>" or _LAUNCHER.fullmatch(frame.file))


def short_path(file: str) -> str:
    if path := library_path(file):
        return path
    parts = file.split("/")
    return "/".join(parts[-2:]) if parts[-1].startswith("__") else parts[-1]


def package_of(frame: Frame) -> str:
    """The top-level name of a library, and for own code its folder."""
    if path := library_path(frame.file):
        return path.partition("/")[0].removesuffix(".py")
    return frame.file.split("/")[-2:][0] or frame.file or frame.name


def own_frame(frames: Sequence[Frame]) -> Frame:
    """The deepest frame of own code, or else the deepest of any Python code. `frames` is not empty."""
    python = [frame for frame in frames if frame.file] or frames
    return next(filter(is_own, reversed(python)), python[-1])


def remarks(found: Mapping[str, Any]) -> list[str]:
    """Words that go after the place of a delay: what it waited for, and whether it had other causes too."""
    waited = " ".join(filter(None, (found.get("kind"), found.get("lock"))))
    mixed = f"{found['cause']} for {found['cause_share']:.0%} of it" * (found["cause_share"] < _MOSTLY)
    return [*filter(None, (waited and f"waiting for {waited}", mixed))]


def describe(frames: Sequence[Frame]) -> dict[str, Any]:
    """A stack in an answer: the line to look at, the own function that called it, and all its frames."""
    if not frames:
        return {"function": "[no Python frames]", "file": "", "line": 0, "own": False, "via": "", "stack": []}
    frame = own_frame(frames)
    callers = [other.name for other in frames if is_own(other) and other.name not in (frame.name, "<module>")]
    return {
        "function": frame.name,
        "file": frame.file,
        "line": frame.line,
        "own": is_own(frame),
        "via": callers[-1] if callers else "",
        "stack": [list(each[:3]) for each in frames],
    }
