"""Decoded code objects are kept while samples need them, and not for ever."""

import contextlib
from pathlib import Path

from support import on_versions, wait_until
from test_garbage import enrolled, stack_of

from stackreel.sampler.cpython.finder import find_runtime
from stackreel.sampler.cpython.walker import WAITING
from stackreel.sampler.linux.process import Process

# Waits on top of 600 different functions, and then in a new one.
CHAIN = """
import os
def wait():
    os.write(1, b"\\n")
    os.read(0, 1)
for n in range(600):
    exec(f"def link_{n}(): {f'link_{n + 1}' if n < 599 else 'wait'}()")
link_0()
exec("def later(): wait()")
later()
"""


@on_versions(["3.11", "3.13", "3.15"])
def test_code_is_forgotten_once_it_is_on_no_stack_and_in_no_sample(python, targets):
    target = targets.spawn(python, "-c", CHAIN)
    stat = Path(f"/proc/{target.pid}/stat")

    def await_rest():
        target.stdout.readline()
        wait_until(lambda: ") S " in stat.read_text())

    def names_after_sweeps(roster):
        for _ in range(3):
            stack = stack_of(roster.threads[target.pid], WAITING)
            roster.forget_unused_code()
        return [frame.name for frame in stack], {site.code.name for site in roster.codes.sites.values()}

    await_rest()
    process = Process(target.pid, int(stat.read_text().rpartition(")")[2].split()[19]))
    with (
        contextlib.closing(process),
        contextlib.closing(enrolled(process, find_runtime(target.pid))) as roster,
    ):
        stack, cached = names_after_sweeps(roster)
        assert len(stack) == 602 and cached == {*stack}
        print(file=target.stdin, flush=True)
        await_rest()
        stack, cached = names_after_sweeps(roster)
        assert stack == ["<module>", "later", "wait"] and cached == {*stack}
