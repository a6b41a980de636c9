"""Prints the tables of real code objects, and what the interpreter itself makes of them."""

import argparse
import asyncio.tasks
import dis
import inspect
import json
import sys


def walk(code):
    yield code
    for constant in code.co_consts:
        if hasattr(constant, "co_code"):
            yield from walk(constant)


def describe(code):
    if sys.version_info >= (3, 10):
        table, lines = code.co_linetable, [(start // 2, line or 0) for start, end, line in code.co_lines()]
    else:
        table, lines = code.co_lnotab, [(start // 2, line) for start, line in dis.findlinestarts(code)]
    return {
        "first_line": code.co_firstlineno,
        "units": len(code.co_code) // 2,
        "line_table": table.hex(),
        "lines": lines,
        "exception_table": getattr(code, "co_exceptiontable", b"").hex(),
        "handlers": getattr(dis.Bytecode(code), "exception_entries", []),
    }


sources = [inspect.getsource(module) for module in (argparse, asyncio.tasks)]
sources.append("f(a," + "\n" * 5000 + "b)\nx = [" + "y, " * 400 + "]\nz")
print(json.dumps([describe(code) for source in sources for code in walk(compile(source, "", "exec"))]))
