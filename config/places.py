"""Default paths: the system's for root, the XDG folders for everyone else."""

import os

SYSTEM_SOCKET = "/run/stackreel/stackreel.sock"


def _xdg(variable: str, fallback: str) -> str:
    folder = os.environ.get(variable, "")
    return os.path.join(folder if os.path.isabs(folder) else os.path.expanduser(fallback), "stackreel")


def default_settings_file() -> str:
    folder = "/etc/stackreel" if os.geteuid() == 0 else _xdg("XDG_CONFIG_HOME", "~/.config")
    return f"{folder}/stackreel.toml"


def default_directory() -> str:
    return "/var/lib/stackreel" if os.geteuid() == 0 else _xdg("XDG_STATE_HOME", "~/.local/state")


def default_socket() -> str:
    """Where a daemon of this user listens."""
    if os.geteuid() == 0:
        return os.environ.get("STACKREEL_SOCKET") or SYSTEM_SOCKET
    return os.environ.get("STACKREEL_SOCKET") or _xdg("XDG_RUNTIME_DIR", "~/.cache") + "/stackreel.sock"


def find_socket() -> str:
    """Where a client looks: this user's own daemon if there is one, or else the system's."""
    own = default_socket()
    if os.environ.get("STACKREEL_SOCKET") or os.path.exists(own) or not os.path.exists(SYSTEM_SOCKET):
        return own
    return SYSTEM_SOCKET
