"""The daemon's log. It is always standard error, which the sampler and the workers share."""

import contextlib
import logging
import os

from stackreel.config.errors import printable

MAX_LOG = 1 << 20
_PRIORITIES = {logging.ERROR: 3, logging.WARNING: 4}  # of syslog


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if "JOURNAL_STREAM" in os.environ and not os.isatty(2):
            return f"<{_PRIORITIES.get(record.levelno, 6)}>{printable(record.message)}"
        return f"{self.formatTime(record, '%Y-%m-%dT%H:%M:%S%z')} {printable(record.message)}"


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.raiseExceptions = False  # the log's disk may be the one that is full


def log_to_file(path: str) -> None:
    """Keeps the file small by moving its text to `path`.1, so that children need not reopen it."""

    def rotate(record: logging.LogRecord) -> bool:
        with contextlib.suppress(OSError):
            if os.fstat(2).st_size > MAX_LOG:
                with open(os.open(f"{path}.1", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as old:
                    text = os.pread(2, MAX_LOG, os.fstat(2).st_size - MAX_LOG)
                    os.ftruncate(2, 0)
                    old.write(text)
        return True

    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
    os.dup2(file, 2)
    os.close(file)
    os.environ.pop("JOURNAL_STREAM", None)
    logging.root.handlers[0].addFilter(rotate)
