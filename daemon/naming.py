"""What a person calls a process. Of a command line, only the program's name ever leaves this module."""

import os
import re
from fnmatch import fnmatchcase

from msgspec.structs import replace

from stackreel.config.loading import user_id
from stackreel.config.settings import Target
from stackreel.daemon.procfs import Description, Stat

_MAX_NAME = 80
_INTERPRETER = re.compile(
    r"(platform-)?(python|pypy)[\d.]*[a-z]{0,2}(-(dbg|debug|nogil|pie|nopie|freethreading))?"
)
_CONTAINER = re.compile(r"(?:^|[/:-])([0-9a-f]{12})[0-9a-f]{52}(?:\.scope)?(?:/|$)")
_SYSTEM_CONTAINER = re.compile(r"/(?:lxc\.payload\.|lxc/|machine-)([^/]+?)(?:\.scope)?(?:/|$)")
# Units and Python programs whose children are unrelated to them and to each other.
_LAUNCHERS = re.compile(
    r"(user|ssh|sshd|getty|serial-getty|app-.*)@.*|ssh|sshd|cron|crond|cronie|anacron|atd|rc-local|runit"
    r"|containerd|docker|kubelet|supervisor|supervisord|circus|circusd|honcho|xonsh|terminator|.*-terminal.*"
)


def program_name(arguments: list[str]) -> str:
    """The script or module that an interpreter runs, or else the executable."""
    executable = os.path.basename(arguments[0])
    if not _INTERPRETER.fullmatch(executable):
        # A process that sets its title may put anything after the first word.
        words = arguments[0].split()
        return os.path.basename(words[0]).strip("[]:-")[:_MAX_NAME] if words else ""
    rest = iter(arguments[1:])
    for argument in rest:
        if argument == "-":
            break
        if not argument.startswith("-"):
            script = os.path.normpath(argument).removesuffix("/__main__.py")
            return os.path.basename(script)[:_MAX_NAME]
        if argument == "--check-hash-based-pycs":
            next(rest, "")
        elif option := re.fullmatch(r"-[a-zA-Z]*?([cmWX])(.*)", argument, re.DOTALL):
            value = option[2] or next(rest, "")
            if option[1] == "m":
                return value[:_MAX_NAME]
            if option[1] == "c":
                break
    return executable


def looks_like_python(arguments: list[str]) -> bool:
    """A guess, for processes whose memory is not to be read."""
    executable = os.path.basename(arguments[0])
    return bool(_INTERPRETER.fullmatch(executable)) or executable.startswith(("uwsgi", "gunicorn"))


def is_stackreel(program: str) -> bool:
    return program.partition(".")[0] == "stackreel" and not program.endswith(".py")


def unit_of(cgroup: str) -> str:
    units = [part for part in cgroup.split("/") if part.endswith((".service", ".scope"))]
    return units[-1] if units else ""


def service_of_cgroup(cgroup: str) -> str:
    """The systemd service or the container, if it says what the process is."""
    unit = unit_of(cgroup)
    if unit.endswith(".service") and not _LAUNCHERS.fullmatch(name := unit.removesuffix(".service")):
        return _unescaped(name)
    if container := _CONTAINER.search(cgroup) or _SYSTEM_CONTAINER.search(cgroup):
        return _unescaped(container[1])
    return ""


def service_of_program(program: str) -> str:
    return program.removesuffix(".py") or "python"


def passes_on(service: str) -> bool:
    return not _LAUNCHERS.fullmatch(service)


def matches(target: Target, stat: Stat, description: Description) -> bool:
    unit = unit_of(description.cgroup)
    cgroup = "/" + (target.cgroup or "").strip("/")
    return (
        target.pid in (None, stat.pid)
        and target.parent in (None, stat.parent)
        and (target.command is None or fnmatchcase(" ".join(description.arguments).rstrip(), target.command))
        and (target.unit is None or any(fnmatchcase(unit, target.unit + end) for end in ("", ".service")))
        and (cgroup == "/" or fnmatchcase(description.cgroup + "/", cgroup + "/*"))
        and (target.user is None or target.user == description.user)
    )


def with_user_id(target: Target) -> Target:
    """Looks the user's name up once, so that `matches` never waits for a directory server."""
    user = None if target.user is None else user_id(target.user)
    return target if user is None else replace(target, user=user)


def _unescaped(name: str) -> str:
    return name.replace("\\x2d", "-")[:_MAX_NAME]
