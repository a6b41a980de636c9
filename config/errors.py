"""The one exception that reaches people."""


class StackreelError(Exception):
    """A failure whose message is one line that names the cause and the remedy."""


def explain(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)


def printable(text: str) -> str:
    """Names from a target must not reach a terminal or a log as escapes or line ends."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
