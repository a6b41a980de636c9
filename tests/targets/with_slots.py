"""Checks the agent's slots of `with` statements against the depth of the stack, followed step by step."""

import dis
import importlib
import sys
import types

sys.path.append(sys.argv[1])
from stackreel.agent import bytecode, valuestack

ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


def depths(code):
    """Before each instruction."""
    steps = list(dis.get_instructions(code))
    index_of = {step.offset: index for index, step in enumerate(steps)}
    handlers = dis.Bytecode(code).exception_entries
    first_resume = next(step.offset for step in steps if step.opname == "RESUME")
    found, pending = (
        {},
        [(first_resume, 0), *((each.target, each.depth + 1 + each.lasti) for each in handlers)],
    )
    while pending:
        offset, depth = pending.pop()
        if offset not in found:
            found[offset], step = depth, steps[index_of[offset]]
            if step.opcode in dis.hasjrel and step.opname != "END_ASYNC_FOR":
                pending.append((step.argval, depth + dis.stack_effect(step.opcode, step.arg, jump=True)))
            if not step.opname.startswith(ENDS):
                following = steps[index_of[offset] + 1].offset
                pending.append((following, depth + dis.stack_effect(step.opcode, step.arg, jump=False)))
    return found


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


checked = 0
for name in (
    "threading",
    "tarfile",
    "zipfile",
    "subprocess",
    "shutil",
    "multiprocessing.managers",
    "asyncio.locks",
    "pydoc",
    "logging.handlers",
):
    with open(importlib.import_module(name).__file__) as file:
        module = compile(file.read(), name, "exec")
    for code in codes_in(module):
        sites, bottom = bytecode.Sites(code), valuestack.bottom(code)
        for slots, below in ((sites.enters, 1), (sites.exits, 4)):
            for offset, slot in slots.items():
                assert slot - bottom == depths(code)[offset] - below, (code, offset)
                checked += 1
print(checked)
