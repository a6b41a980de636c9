"""Symbols of an ELF file. The file is untrusted, so only a limited worker process may import this."""

import io
import os
from collections.abc import Collection, Iterator
from typing import Any

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashTable, GNUHashTable
from elftools.elf.sections import SymbolTableSection

from stackreel.sampler.linux.maps import Mapping


class LoadedFile(io.RawIOBase):
    """What is left of a deleted file: the parts that a process has mapped, read from its `mem`."""

    def __init__(self, memory: int, mappings: list[Mapping]) -> None:
        self._memory = memory
        self._mappings = mappings
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        size = max(mapping.offset + mapping.end - mapping.start for mapping in self._mappings)
        self._position = offset + (0, self._position, size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        # Where two segments share a page of the file, the later one has been relocated.
        for start, end, offset, _, _ in reversed(self._mappings):
            if 0 <= (skip := self._position - offset) < end - start:
                data = bytearray(os.pread(self._memory, min(len(buffer), end - start - skip), start + skip))
                if self._position == 0 and len(data) >= 64:
                    data[40:48], data[60:64] = (
                        bytes(8),
                        bytes(4),
                    )  # sections are not loaded: say there are none
                buffer[: len(data)] = data
                self._position += len(data)
                return len(data)
        return 0


class Elf(ELFFile):
    def __init__(self, stream: Any, loaded_at: int = 0) -> None:
        super().__init__(stream)
        self._loaded_at = loaded_at
        self._lowest: int = min(segment["p_vaddr"] - segment["p_offset"] for segment in self._loads())

    def address_offsets(self, start: int, size: int = 1) -> Iterator[int]:
        # glibc rewrites the addresses in a loaded dynamic section, and musl does not.
        if self._loaded_at and start >= self._loaded_at:
            start += self._lowest - self._loaded_at
        return super().address_offsets(start, size)

    def exported(self, names: Collection[str]) -> dict[str, int]:
        """How far from the file's first mapping each of `names` is, for those that it exports."""
        for dynamic in self.iter_segments("PT_DYNAMIC"):
            assert isinstance(dynamic, DynamicSegment)
            table: GNUHashTable | ELFHashTable
            if (offset := dynamic.get_table_offset("DT_GNU_HASH")[1]) is not None:
                table = GNUHashTable(self, offset, dynamic)
            elif (offset := dynamic.get_table_offset("DT_HASH")[1]) is not None:
                table = ELFHashTable(self, offset, None, dynamic)
            else:
                continue
            return self._defined(filter(None, map(table.get_symbol, names)))
        return {}

    def internal(self, names: Collection[str], required: str) -> dict[str, int]:
        """The same from the full symbol table, which is slow to scan and so is skipped without `required`."""
        for table in self.iter_sections("SHT_SYMTAB"):
            assert isinstance(table, SymbolTableSection)
            if required.encode() + b"\0" in table.stringtable.data():
                return self._defined(symbol for symbol in table.iter_symbols() if symbol.name in names)
        return {}

    def constants(self) -> Iterator[bytes]:
        return (segment.data() for segment in self._loads() if not segment["p_flags"] & 2)

    def _loads(self) -> Iterator[Any]:
        return self.iter_segments("PT_LOAD")

    def _defined(self, symbols: Iterator[Any]) -> dict[str, int]:
        return {s.name: s["st_value"] - self._lowest for s in symbols if s["st_shndx"] != "SHN_UNDEF"}
