"""Loads an x86-64 ELF object that holds one function.

LLVM could do that too, but it takes 70 MB and 30 ms to start, which a process with a warm cache is spared.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

_SYMBOL_TABLE, _RELOCATIONS, _UNWIND = 2, 4, 0x70000001  # Types of section.
_ALLOCATED = 2  # A flag of a section.
_RELATIVE = (2, 4)  # R_X86_64_PC32 and R_X86_64_PLT32, the only relocations that position-independent code needs here.
_FUNCTION = 2
_JUMP = b"\xff\x25\0\0\0\0"  # To the address that follows it.


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    def contents(self, code: bytes) -> bytes:
        return code[self.offset : self.offset + self.size]


def link(code: bytes, address_of: Callable[[str], int]) -> tuple[bytes, int]:
    """The object's code and constants as one image that runs at any address, and where in it the function starts."""
    (table,), (count,) = struct.unpack_from("<Q", code, 0x28), struct.unpack_from("<H", code, 0x3C)
    sections = [*map(_Section._make, struct.iter_unpack("<IIQQQQIIQQ", code[table : table + 64 * count]))]
    image, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & _ALLOCATED and section.type != _UNWIND:
            image += bytes(-len(image) % max(1, section.alignment))
            starts[number] = len(image)
            image += section.contents(code)
    symbols = next(section for section in sections if section.type == _SYMBOL_TABLE)
    names, places, entry = sections[symbols.link].contents(code), [], 0
    for name, kind, _, home, value, _ in struct.iter_unpack("<IBBHQQ", symbols.contents(code)):
        places.append(starts.get(home, 0) + value if home else len(image))
        if name and not home:
            image += _JUMP + struct.pack("<Q", address_of(names[name : names.index(0, name)].decode()))
        elif kind & 0xF == _FUNCTION:
            entry = places[-1]
    for section in sections:
        if section.type == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", section.contents(code)):
                if kind not in _RELATIVE:
                    raise NotImplementedError(f"ELF relocation {kind}")
                place = starts[section.info] + offset
                struct.pack_into("<i", image, place, places[symbol] + addend - place)
    return bytes(image), entry


_loaded: list[mmap.mmap] = []


def make_executable(image: bytes) -> int:
    """The address of a copy of `image` that can be run and not written. It stays for as long as the process does."""
    memory = mmap.mmap(-1, len(image), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.write(image)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    if protect(ctypes.c_void_p(address), ctypes.c_size_t(len(image)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _loaded.append(memory)
    return address
