import json
import subprocess
from bisect import bisect_right

from hypothesis import given
from hypothesis import strategies as st
from support import TARGETS, VERSIONS, on_versions

from stackreel.sampler.cpython.exceptions import decode_handlers, enclosing
from stackreel.sampler.cpython.linetable import decode_lines


@on_versions([version for version in VERSIONS if not version.endswith("t")])
def test_tables_decode_as_the_interpreter_does(python, request):
    version = (3, int(request.node.callspec.params["python"][2:]))
    codes = json.loads(subprocess.check_output([python, TARGETS / "code_tables.py"]))
    assert len(codes) > 100
    for code in codes:
        starts, lines = decode_lines(bytes.fromhex(code["line_table"]), code["first_line"], version)
        true_starts, true_lines = zip(*code["lines"], strict=True)
        units = range(code["units"])
        assert [lines[bisect_right(starts, unit) - 1] for unit in units] == [
            true_lines[bisect_right(true_starts, unit) - 1] for unit in units
        ]
        assert decode_handlers(bytes.fromhex(code["exception_table"])) == [
            (start // 2, end // 2, target // 2, *rest) for start, end, target, *rest in code["handlers"]
        ]


@given(st.binary(max_size=200), st.integers(-(2**31), 2**31 - 1), st.sampled_from([8, 10, 11]))
def test_a_garbage_line_table_can_still_be_searched(table, first_line, minor):
    starts, lines = decode_lines(table, first_line, (3, minor))
    assert len(starts) == len(lines)
    assert starts[0] == 0
    assert list(starts) == sorted(starts)
    assert min(lines) >= 0


@given(st.binary(max_size=200), st.integers(0, 64))
def test_garbage_handlers_do_not_loop(table, unit):
    chain = enclosing(decode_handlers(table), unit)
    assert len(set(chain)) == len(chain)
