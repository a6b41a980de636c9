"""The interpreter that was found in a process."""

from typing import Any, NamedTuple

from stackreel.sampler.cpython.layout import Layout, layout_of

# Every supported version exports these.
SYMBOLS = (
    "PyAsyncGen_Type",
    "PyBytes_Type",
    "PyCFunction_Type",
    "PyCell_Type",
    "PyCode_Type",
    "PyCoro_Type",
    "PyDict_Type",
    "PyFrame_Type",
    "PyFunction_Type",
    "PyGen_Type",
    "PyList_Type",
    "PyLong_Type",
    "PyMethodDescr_Type",
    "PyMethod_Type",
    "PyModule_Type",
    "PySet_Type",
    "PyTuple_Type",
    "PyType_Type",
    "PyUnicode_Type",
    "_Py_NoneStruct",
    "_Py_TrueStruct",
)


class Runtime(NamedTuple):
    address: int  # of _PyRuntime
    layout: Layout
    python: str  # such as 3.13.2 or 3.14.0t
    symbols: dict[str, int]  # the address of each of SYMBOLS

    def to_wire(self) -> list[Any]:
        layout = self.layout
        return [
            self.address,
            layout.version,
            layout.free_threaded,
            layout.overrides,
            self.python,
            self.symbols,
        ]

    @classmethod
    def from_wire(cls, wire: Any) -> "Runtime":
        address, (major, minor), free_threaded, overrides, python, symbols = wire
        return cls(
            address, layout_of((major, minor), free_threaded, tuple(map(tuple, overrides))), python, symbols
        )
