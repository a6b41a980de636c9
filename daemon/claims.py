"""Sole use of the store's folder and of the socket. The kernel ends each claim with its process."""

import contextlib
import errno
import fcntl
import os
import resource
import socket
import stat
from collections.abc import Iterator

from stackreel.config.errors import StackreelError, explain
from stackreel.daemon.store.closing import remove

_MAX_SOCKET_PATH = 107
_MAX_FILES = 1 << 16


@contextlib.contextmanager
def claim_directory(directory: str) -> Iterator[None]:
    try:
        os.makedirs(directory, 0o700, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise StackreelError(
            f"{explain(error)}; set storage.directory to a folder that you may write"
        ) from None
    try:
        if not _lock(descriptor):
            raise StackreelError(
                f"another daemon records to {directory}; stop it with `stackreel daemon stop`,"
                " or set another storage.directory"
            )
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def claim_socket(path: str) -> Iterator[socket.socket]:
    """Listens on `path`, and keeps the pid in a locked file beside it."""
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise StackreelError(f"{path} is over {_MAX_SOCKET_PATH} bytes long; set a shorter daemon.socket")
    pid_path = path.removesuffix(".sock") + ".pid"
    with contextlib.ExitStack() as undo:
        try:
            os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
            pid_file = os.open(pid_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            undo.callback(os.close, pid_file)
            if not _lock(pid_file):
                raise _in_use(path)
            undo.callback(_remove_if_possible, pid_path)
            _remove_dead_socket(path)
            listener = undo.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(path)
            undo.callback(_remove_if_possible, path)
            os.chmod(path, 0o666)  # peer credentials decide what each client may do
            listener.listen(socket.SOMAXCONN)
        except OSError as error:
            raise StackreelError(
                f"cannot listen on {path}: {error.strerror}; set another daemon.socket"
            ) from None
        with contextlib.suppress(OSError):  # a full disk must not keep history from being queried
            os.ftruncate(pid_file, 0)
            os.write(pid_file, b"%d\n" % os.getpid())
        yield listener


def raise_file_limit() -> None:
    """The sampler, which inherits the limit, keeps files of each target open."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MAX_FILES), hard))


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(descriptor).st_nlink > 0


def _in_use(path: str) -> StackreelError:
    return StackreelError(
        f"another daemon listens on {path}; stop it with `stackreel daemon stop`,"
        " or set another daemon.socket"
    )


def _remove_dead_socket(path: str) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise StackreelError(f"{path} exists and is not a socket; move it, or set another daemon.socket")
    # A socket that systemd holds has no lock beside it.
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise _in_use(path)
    remove(path)


def _remove_if_possible(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
