"""Reading Python objects in another process. Garbage raises Unreadable, in bounded time."""

import builtins
import struct
from collections.abc import Sequence
from typing import NamedTuple

from stackreel.sampler.cpython.runtime import Runtime
from stackreel.sampler.linux.memory import Memory, Unreadable

MAX_TEXT = 1024
MAX_ITEMS = 1 << 16
_MAX_CACHED = 512
_MAX_BASES = 16
_PAGE = 4096
# One read takes a string's header and this much of its text, which is all of most names.
_SHORT_TEXT = 64
_HEAP_TYPE, _STR_SUBCLASS, _DICT_SUBCLASS = 1 << 9, 1 << 28, 1 << 29
_MEMBER = struct.Struct("Qi4xq16x")  # PyMemberDef: name, type, offset
_REMOVED = (1 << 64) - 1  # the hash that marks a set's slot as vacated
_OBJECT_MEMBERS = (6, 16)  # T_OBJECT, T_OBJECT_EX

_word = struct.Struct("Q").unpack_from


def word_at(data: bytes, offset: int) -> int:
    value: int = _word(data, offset)[0]
    return value


class Type(NamedTuple):
    address: int
    name: str  # tp_name: with the module for a type written in C, and without for a class
    flags: int
    size: int
    dict_offset: int
    base: int

    @property
    def is_class(self) -> bool:
        return bool(self.flags & _HEAP_TYPE)


class Entries(NamedTuple):
    """A dict's entries in parallel. One that was deleted has the value 0."""

    hashes: Sequence[int]  # empty if the dict does not store them
    keys: Sequence[int]
    values: Sequence[int]
    first_value: int  # where the value of the first entry is kept
    stride: int  # from one value's place to the next


class Objects:
    def __init__(self, memory: Memory, runtime: Runtime) -> None:
        self.memory = memory
        self.layout = runtime.layout
        self.symbols = runtime.symbols
        self._types: dict[int, Type] = {}
        self._lineages: dict[int, list[Type]] = {}
        self._members: dict[int, dict[str, int]] = {}
        self._shared_names: dict[tuple[int, ...], list[str]] = {}

    def forget(self) -> None:
        """Drops what is known of classes, since a class can be freed and its address reused."""
        self._types.clear()
        self._lineages.clear()
        self._members.clear()
        self._shared_names.clear()

    def words(self, address: int, count: int) -> Sequence[int]:
        return memoryview(self.memory.read(address, 8 * count)).cast("Q")

    def text(self, address: int) -> str:
        """A str, cut at MAX_TEXT. Lone surrogates, as in undecodable file names, come back escaped."""
        return self._text(address, self.memory.read(*self._text_range(address)))

    def texts(self, addresses: Sequence[int]) -> list[str]:
        """Many strs in one read, with "" for whatever is not one."""
        texts = []
        for address, head in zip(
            addresses, self.memory.gather([*map(self._text_range, addresses)]), strict=True
        ):
            try:
                texts.append(self._text(address, head) if head else "")
            except Unreadable:
                texts.append("")
        return texts

    def _text_range(self, address: int) -> tuple[int, int]:
        header = self.layout.str_ascii_data
        return address, max(header, min(header + _SHORT_TEXT, -address % _PAGE))

    def _text(self, address: int, head: builtins.bytes) -> str:
        layout = self.layout
        kind = word_at(head, layout.object_type)
        if kind != self.symbols["PyUnicode_Type"] and not self.type(kind).flags & _STR_SUBCLASS:
            raise Unreadable(f"no str at {address:#x}")
        state = word_at(head, layout.str_state)
        width = state >> layout.str_kind_shift & 7
        if width not in (1, 2, 4):
            raise Unreadable(f"no str at {address:#x}")
        size = min(word_at(head, layout.str_length), MAX_TEXT) * width
        if not state >> layout.str_compact_shift & 1:
            start = self.memory.word(address + layout.str_compact_data) - address
        else:
            start = layout.str_ascii_data if state >> layout.str_ascii_shift & 1 else layout.str_compact_data
        data = (
            head[start : start + size]
            if 0 <= start <= len(head) - size
            else self.memory.read(address + start, size)
        )
        if width == 1:
            return data.decode("latin-1")
        try:
            text = data.decode("utf-16-le" if width == 2 else "utf-32-le", "surrogatepass")
        except UnicodeDecodeError:
            raise Unreadable(f"no text at {address:#x}") from None
        return text.encode(errors="backslashreplace").decode()

    def c_text(self, address: int) -> str:
        """A C string, of which only the first 128 bytes count."""
        data = self.memory.read(address, min(128, _PAGE - address % _PAGE))
        if b"\0" not in data:
            data = self.memory.read(address, 128)
        return data.partition(b"\0")[0].decode(errors="backslashreplace")

    def bytes(self, address: int) -> builtins.bytes:
        size = word_at(self._head(address, "PyBytes_Type", self.layout.bytes_data), self.layout.object_size)
        return self.memory.read(address + self.layout.bytes_data, size)

    def integer(self, address: int) -> int:
        """The magnitude of an int of up to 90 bits."""
        layout = self.layout
        size = word_at(self._head(address, "PyLong_Type", layout.int_digits), layout.object_size)
        count = size >> 3 if layout.version >= (3, 12) else min(size, (1 << 64) - size)
        if count > 3:
            raise Unreadable(f"the int at {address:#x} is too large")
        digits = memoryview(self.memory.read(address + layout.int_digits, 4 * count)).cast("I")
        return sum(digit << 30 * place for place, digit in enumerate(digits))

    def items(self, address: int) -> Sequence[int]:
        """Those of a tuple or a list."""
        layout = self.layout
        size = self.memory.word(address + layout.object_size)
        kind = self.type_address(address)
        if size <= MAX_ITEMS and kind == self.symbols["PyTuple_Type"]:
            return self.words(address + layout.tuple_items, size)
        if size <= MAX_ITEMS and kind == self.symbols["PyList_Type"]:
            return self.words(self.memory.word(address + layout.list_items), size)
        raise Unreadable(f"no tuple or list at {address:#x}")

    def members(self, address: int) -> list[int]:
        """Those of a set."""
        head = self._head(address, "PySet_Type", self.layout.set_table + 8)
        if (size := word_at(head, self.layout.set_mask) + 1) > MAX_ITEMS:
            raise Unreadable(f"the set at {address:#x} is too large")
        slots = self.words(word_at(head, self.layout.set_table), 2 * size)
        return [
            key for key, hashed in zip(slots[::2], slots[1::2], strict=True) if key and hashed != _REMOVED
        ]

    def _head(self, address: int, symbol: str, size: int) -> builtins.bytes:
        head = self.memory.read(address, size)
        if word_at(head, self.layout.object_type) != self.symbols[symbol]:
            raise Unreadable(f"no instance of {symbol} at {address:#x}")
        return head

    def type_address(self, address: int) -> int:
        return self.memory.word(address + self.layout.object_type)

    def type_of(self, address: int) -> Type:
        return self.type(self.type_address(address))

    def type(self, address: int) -> Type:
        if known := self._types.get(address):
            return known
        layout = self.layout
        head = self.memory.read(address, layout.type_dictoffset + 8)
        # Whatever the metaclass is, its own type is `type`, or in rare cases one more metaclass.
        meta, root = word_at(head, layout.object_type), self.symbols["PyType_Type"]
        if meta != root and (meta := self.type_address(meta)) != root and self.type_address(meta) != root:
            raise Unreadable(f"no type at {address:#x}")
        if len(self._types) >= _MAX_CACHED:
            self.forget()
        self._types[address] = found = Type(
            address,
            self.c_text(word_at(head, layout.type_name)),
            word_at(head, layout.type_flags),
            word_at(head, layout.type_basicsize),
            word_at(head, layout.type_dictoffset),
            word_at(head, layout.type_base),
        )
        return found

    def lineage(self, kind: Type) -> list[Type]:
        """A type and its primary bases."""
        if (lineage := self._lineages.get(kind.address)) is None:
            lineage = [kind]
            while lineage[-1].base and len(lineage) < _MAX_BASES:
                lineage.append(self.type(lineage[-1].base))
            self._lineages[kind.address] = lineage
        return lineage

    def entries(self, address: int) -> Entries:
        layout = self.layout
        head = self.memory.read(address, layout.dict_values + 8)
        if not self.type(word_at(head, layout.object_type)).flags & _DICT_SUBCLASS:
            raise Unreadable(f"no dict at {address:#x}")
        return self._entries(word_at(head, layout.dict_keys), word_at(head, layout.dict_values))

    def _entries(self, keys: int, values: int) -> Entries:
        layout = self.layout
        head = self.memory.read(keys, layout.keys_indices)
        count = word_at(head, layout.keys_entries)
        if count > MAX_ITEMS:
            raise Unreadable(f"the dict keys at {keys:#x} are too many")
        if layout.version >= (3, 11):
            index_bytes, width = 1 << head[layout.keys_log2_index_bytes], 2 if head[layout.keys_kind] else 3
        else:
            size = word_at(head, layout.keys_size)
            index_bytes, width = size * (1 if size <= 0xFF else 2 if size <= 0xFFFF else 4), 3
        start = keys + layout.keys_indices + index_bytes
        table = self.words(start, count * width)
        hashes, key_column = table[::3] if width == 3 else (), table[width - 2 :: width]
        if not values:
            return Entries(hashes, key_column, table[width - 1 :: width], start + 8 * (width - 1), 8 * width)
        if layout.values_valid >= 0:
            count = min(count, self.memory.read(values, 1)[0])  # the array's capacity
        first = values + layout.values_items
        return Entries(hashes[:count], key_column[:count], self.words(first, count), first, 8)

    def lookup(self, address: int, key: str) -> int:
        """The value of a str key in a dict, or 0."""
        entries = self.entries(address)
        wanted = key.encode()
        # The terminating zero is compared too. Only a match is then read in full.
        ranges = [(at + self.layout.str_ascii_data, len(wanted) + 1) for at in entries.keys if at]
        present = (pair for pair in zip(entries.keys, entries.values, strict=True) if pair[0])
        for (at, value), data in zip(present, self.memory.gather(ranges), strict=True):
            if data == wanted + b"\0" and self.texts([at]) == [key]:
                return value
        return 0

    def named_values(self, address: int) -> dict[str, int]:
        """The first entries of a dict whose keys are names, such as a module's globals."""
        entries = self.entries(address)
        return {
            name: value
            for name, value in zip(self._names(entries), entries.values, strict=False)
            if name and value
        }

    def _names(self, entries: Entries) -> list[str]:
        keys = tuple(entries.keys[:_MAX_CACHED])
        if (names := self._shared_names.get(keys)) is None:
            if len(self._shared_names) >= _MAX_CACHED // 8:
                self._shared_names.clear()
            names = self._shared_names[keys] = self.texts(keys)
        return names

    def module(self, interpreter: int, name: str) -> int:
        """The globals of an imported module, or 0."""
        module = self.lookup(self.memory.word(interpreter + self.layout.interp_modules), name)
        return module and self.memory.word(module + self.layout.object_header)

    def attribute(self, address: int, name: str) -> int:
        """An instance's own attribute, or 0."""
        place = self.places(address).get(name)
        return self.memory.word(place) if place else 0

    def attributes(self, address: int) -> dict[str, int]:
        places = self.places(address)
        values = self.memory.gather([(place, 8) for place in places.values()])
        found = {name: word_at(value, 0) for name, value in zip(places, values, strict=True) if value}
        return {name: value for name, value in found.items() if value}

    def is_module(self, address: int) -> bool:
        return self._is_a(address, "PyModule_Type")

    def _is_a(self, address: int, symbol: str) -> bool:
        return any(base.address == self.symbols[symbol] for base in self.lineage(self.type_of(address)))

    def namespaces(self, address: int) -> list[tuple[str, dict[str, int]]]:
        """An object's own attributes and then its classes', each under the class's name; "" for a module."""
        if self.is_module(address):
            return [("", self.named_values(self.memory.word(address + self.layout.object_header)))]
        is_class = self._is_a(address, "PyType_Type")
        kind = self.type(address) if is_class else self.type_of(address)
        found = [] if is_class else [(kind.name, self.attributes(address))]
        for owner in self.lineage(kind):
            if owner.is_class:
                found.append(
                    (owner.name, self.named_values(self.memory.word(owner.address + self.layout.type_dict)))
                )
        return found

    def places(self, address: int) -> dict[str, int]:
        """Where an instance keeps each of its attributes, be it in a dict, a bare array or __slots__."""
        kind = self.type_of(address)
        places = {name: address + offset for name, offset in self._slots(kind).items()}
        if entries := self._instance_entries(address, kind):
            names = self._names(entries)
            places |= {name: entries.first_value + n * entries.stride for n, name in enumerate(names) if name}
        return places

    def _instance_entries(self, address: int, kind: Type) -> Entries | None:
        layout, word = self.layout, self.memory.word
        values = mapping = 0
        if layout.version >= (3, 11) and kind.flags & layout.flag_managed_dict:
            mapping = word(address - layout.managed_dict_before)
            if layout.version == (3, 11):
                values = word(address - layout.managed_dict_before - 8)
            elif layout.version == (3, 12):
                values = mapping + 1 if mapping & 1 else 0
            elif kind.flags & layout.flag_inline_values:
                inline = address + (kind.size if layout.version >= (3, 14) else layout.object_header)
                values = inline if self.memory.read(inline + layout.values_valid, 1)[0] else 0
        elif 0 < kind.dict_offset < kind.size:
            mapping = word(address + kind.dict_offset)
        if values:
            return self._entries(word(kind.address + layout.type_cached_keys), values)
        return self.entries(mapping) if mapping else None

    def _slots(self, kind: Type) -> dict[str, int]:
        if (slots := self._members.get(kind.address)) is None:
            slots = {}
            for owner in self.lineage(kind):
                # A class counts its __slots__ in its size.
                count = self.memory.word(owner.address + self.layout.object_size)
                if owner.is_class and 0 < count <= 64:
                    table = self.memory.word(owner.address + self.layout.type_members)
                    for name, member, offset in _MEMBER.iter_unpack(
                        self.memory.read(table, count * _MEMBER.size)
                    ):
                        if member in _OBJECT_MEMBERS:
                            slots[self.c_text(name)] = offset
            self._members[kind.address] = slots
        return slots
