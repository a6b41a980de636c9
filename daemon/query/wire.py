"""What the worker's process writes to the daemon."""

import struct

# Its kind, then bytes done and in all for progress, or else the length of what follows.
HEADER = struct.Struct("<cQQ")
PROGRESS, ANSWER, ERROR = b"p", b"a", b"e"
SUMMARIZE = "summarize"
