"""The worker that looks for CPython in one binary, within limits of time and memory.

Its standard input is the binary. For a deleted one it is the process's memory instead, and the
argument lists the binary's mappings. It prints the fields of a `finder.Binary` as JSON.
"""

import contextlib
import io
import json
import os
import re
import resource
import sys
from typing import Any

from stackreel.sampler.cpython.runtime import SYMBOLS
from stackreel.sampler.linux.elf import Elf, LoadedFile
from stackreel.sampler.linux.maps import Mapping
from stackreel.sampler.linux.privileges import drop_capabilities, lower_limit

CPU_SECONDS = 5
MEMORY = 512 << 20
NOBODY = 65534

# Py_Version came with 3.11. Earlier versions are told by a function that each was the first to have.
_FIRST_WITH = {"PyIter_Send": "3.10", "PyCMethod_New": "3.9", "PyCode_NewWithPosOnlyArgs": "3.8"}
_NAMES = {*SYMBOLS, *_FIRST_WITH, "_PyRuntime", "Py_Version", "Py_GetVersion"}


def examine(elf: Elf) -> dict[str, Any]:
    symbols = elf.exported(_NAMES)
    if "Py_GetVersion" not in symbols:
        symbols |= elf.internal(_NAMES, required="Py_GetVersion")
    if "Py_GetVersion" not in symbols and "_PyRuntime" not in symbols:
        hidden = elf.num_sections() and elf.has_section(".PyRuntime")
        return {"symbols": symbols, "problem": "it has no symbols at all" if hidden else ""}
    if elf.elfclass != 64:
        return {"symbols": {}, "problem": "it is a 32-bit build"}
    if "Py_Version" in symbols or "Py_GetVersion" not in symbols:
        return {"symbols": symbols}
    minor = next((version for name, version in _FIRST_WITH.items() if name in symbols), None)
    if not minor:
        return {"symbols": {}, "problem": "it is older than 3.8"}
    pattern = re.compile(re.escape(minor).encode() + rb"\.\d\d?(?=\+?\0)")
    found = next(filter(None, map(pattern.search, elf.constants())), None)
    return {"symbols": symbols, "version": found[0].decode() if found else minor}


def main() -> None:
    lower_limit(resource.RLIMIT_CPU, CPU_SECONDS)
    lower_limit(resource.RLIMIT_AS, MEMORY)
    lower_limit(resource.RLIMIT_CORE, 0)
    with contextlib.suppress(OSError):  # only root can, and only root needs to
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    drop_capabilities()
    mappings = [Mapping(*fields) for fields in json.loads(sys.argv[1])]
    print(flush=True)  # whatever goes wrong from here on is the binary's doing
    if mappings:
        elf = Elf(io.BufferedReader(LoadedFile(0, mappings)), loaded_at=mappings[0].start)
    else:
        elf = Elf(sys.stdin.buffer)
    print(json.dumps(examine(elf)))


if __name__ == "__main__":
    main()
