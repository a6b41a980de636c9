"""Importing this package starts the agent, which sleeps until a trace asks for exact calls or locks.

The agent uses the standard library alone. Its imports are relative because `stackreel run` and
`stackreel attach` load it under a private name, into programs that may have no Stackreel or another one.
"""

import sys

_PRIVATE_NAME = "_stackreel_agent"

if (
    sys.version_info >= (3, 12)
    and sys.platform == "linux"
    and sys.byteorder == "little"
    # One agent to a process, in whichever way it was loaded first.
    and sys.modules.setdefault(_PRIVATE_NAME, sys.modules[__name__]) is sys.modules[__name__]
):
    from .lifecycle import install

    install()
