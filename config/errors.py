"""The one exception that reaches people."""


class StackreelError(Exception):
    """A failure whose message is one line that names the cause and the remedy."""
