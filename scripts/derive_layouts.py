"""Derives sampler/cpython/layouts/*.json from the headers of the given interpreters.

Usage: derive_layouts.py PYTHON...

It needs a C compiler. The table of a free-threaded build comes from the same headers, with
Py_GIL_DISABLED defined. Give it the newest patch release of each version.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from layout_fields import FIELDS, PUBLISHED

LAYOUTS = Path(__file__).resolve().parent.parent / "sampler" / "cpython" / "layouts"

ASK = """
import dis, json, opcode, sys, sysconfig
numbers = {n: o for n, o in getattr(dis, "_all_opmap", opcode.opmap).items() if o < 256}
bases = {s: base for base, family in getattr(opcode, "_specializations", {}).items() for s in family}
bases.update({n: n[13:] for n in numbers if n.startswith("INSTRUMENTED_") and n[13:] in numbers})
caches = getattr(opcode, "_inline_cache_entries", {})
if isinstance(caches, list):
    caches = {name: caches[number] for name, number in numbers.items()}
effects, jumps = {}, {}
for name, number in opcode.opmap.items() if sys.version_info >= (3, 11) else ():
    if number < 256 and not name.startswith("INSTRUMENTED_"):
        has_argument = number in dis.hasarg if hasattr(dis, "hasarg") else number >= dis.HAVE_ARGUMENT
        arguments = range(32) if has_argument else [None] * 32
        effect = [dis.stack_effect(number, argument, jump=False) for argument in arguments]
        repeats = lambda n: len({b - a for a, b in zip(effect, effect[n:])}) == 1
        period = next(filter(repeats, (1, 2)), 16)
        effects[name] = [effect[period] - effect[0], *effect[:period]]
        if number in dis.hasjrel:
            jumps[name] = dis.stack_effect(number, 1, jump=True)
print(json.dumps({
    "effects": effects,
    "jumps": jumps,
    "minor": sys.version_info[1],
    "include": sysconfig.get_path("include"),
    "opcodes": numbers,
    "bases": {name: base for name, base in bases.items() if name in numbers},
    "caches": {name: units for name, units in caches.items() if units and name in numbers},
}))
"""

PROBE = """
#define Py_BUILD_CORE 1
#define NDEBUG 1
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
%(includes)s
#define lowest_bit(field) ({ PyASCIIObject s; memset(&s, 0, sizeof s); s.state.field = 1; \\
    unsigned bits; memcpy(&bits, &s.state, sizeof bits); __builtin_ctz(bits); })
int main(void) {
%(lines)s
}
"""
HEADERS = "pystate runtime interp tstate frame interpframe_structs genobject dict object"


def expression(field, minor, free_threaded):
    if isinstance(field, str):
        return field
    chosen = None
    for since, candidate in field.items():
        if (since <= minor) if isinstance(since, int) else (free_threaded and int(since[1:]) <= minor):
            chosen = candidate
    return chosen


def evaluate(expressions, include, free_threaded):
    """The value of each C expression, by compiling and running a program that prints them."""
    headers = [Path(include, "internal", f"pycore_{name}.h") for name in HEADERS.split()]
    constants = ["offsetof({}, {})".format(*e.split(":")) if ":" in e else e for e in expressions]
    source = PROBE % {
        "includes": "\n".join(f'#include "{header}"' for header in headers if header.exists()),
        "lines": "\n".join(f'printf("%ld\\n", (long)({constant}));' for constant in constants),
    }
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "probe")
        flags = [f"-I{include}", f"-I{include}/internal", f"-I{include}/internal/mimalloc"]
        flags += ["-DPy_GIL_DISABLED=1"] * free_threaded
        subprocess.run(["cc", "-w", *flags, "-o", program, "-xc", "-"], input=source, text=True, check=True)
        return dict(zip(expressions, map(int, subprocess.check_output(program).split()), strict=True))


def derive(python, free_threaded=False):
    facts = json.loads(subprocess.check_output([python, "-I", "-c", ASK]))
    minor, include = facts.pop("minor"), facts.pop("include")
    fields = {name: e for name, field in FIELDS.items() if (e := expression(field, minor, free_threaded))}
    published = {
        name: [f"_Py_DebugOffsets:{member}" for member in members.split(" + ")]
        for name, field in PUBLISHED.items()
        if minor >= 13 and name in fields and (members := expression(field, minor, free_threaded))
    }
    wanted = {*fields.values(), *(member for members in published.values() for member in members)}
    values = evaluate(sorted(wanted), include, free_threaded)
    return {
        "version": [3, minor],
        "free_threaded": free_threaded,
        "fields": {name: values[e] for name, e in fields.items()},
        "published": {name: [values[member] for member in members] for name, members in published.items()},
        **facts,
    }


def write(table):
    name = "{}.{}".format(*table["version"]) + "t" * table["free_threaded"]
    lines = (f"{json.dumps(key)}: {json.dumps(value, sort_keys=True)}" for key, value in table.items())
    (LAYOUTS / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    for python in sys.argv[1:] or sys.exit(__doc__):
        write(table := derive(python))
        if table["version"] >= [3, 13]:
            write(derive(python, free_threaded=True))
