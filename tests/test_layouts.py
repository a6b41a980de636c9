import json
import shutil
import struct
import sys

import pytest
from support import ROOT, VERSIONS, on_versions, require

from stackreel.sampler.cpython.fields import Fields
from stackreel.sampler.cpython.layout import DEBUG_OFFSETS_SIZE, UnknownLayout, layout_of, published_layout

sys.path.append(str(ROOT / "scripts"))
import derive_layouts


def stored(version):
    return json.loads((derive_layouts.LAYOUTS / f"{version}.json").read_text())


def debug_offsets(version, **moved):
    table = stored(f"3.{version}")
    data = bytearray(DEBUG_OFFSETS_SIZE)
    struct.pack_into("QQ", data, 8, 3 << 24 | table["version"][1] << 16, table["free_threaded"])
    for name, places in table["published"].items():
        struct.pack_into("Q", data, places[0], table["fields"][name] + moved.get(name, 0))
    return bytes(data)


def test_every_derived_field_is_declared():
    assert list(derive_layouts.FIELDS) == list(Fields.__annotations__)


@on_versions(VERSIONS)
def test_the_layout_in_use_agrees_with_the_headers(python, request):
    require(shutil.which("cc"), "a C compiler")
    name = request.node.callspec.params["python"]
    derived, table = derive_layouts.derive(python, name.endswith("t")), stored(name)
    fields = derived.pop("fields")
    assert derived == {key: value for key, value in table.items() if key != "fields"}

    # This patch release may be another than the table's; what it publishes must make up for that.
    moved = {field: fields[field] - table["fields"][field] for field in table["published"]}
    version = tuple(table["version"])
    layout = (
        published_layout(version, debug_offsets(name[2:], **moved)) if moved else layout_of(version, False)
    )
    if layout.interp_next_func_version == -1:
        fields.pop("interp_next_func_version", None)
    assert {field: getattr(layout, field) for field in fields} == fields


def test_unpublished_fields_move_with_their_neighbour():
    usual = layout_of((3, 13), False)
    layout = published_layout((3, 13), debug_offsets("13", thread_datastack_chunk=16, interp_size=8))
    assert layout.thread_context_ver == usual.thread_context_ver + 16
    assert layout.thread_id == usual.thread_id
    assert layout.interp_next_func_version == -1


def test_unknown_layouts_are_refused():
    with pytest.raises(UnknownLayout, match="no layout"):
        layout_of((3, 99), False)
    with pytest.raises(UnknownLayout, match="frame_owner"):
        published_layout((3, 14), debug_offsets("14", frame_owner=4))
    with pytest.raises(UnknownLayout, match="does not publish"):
        published_layout((3, 14), bytes(DEBUG_OFFSETS_SIZE))
