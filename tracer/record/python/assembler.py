"""Code objects taken apart into instructions and put together again."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

Position = tuple[Any, Any, Any, Any]  # Line, end line, column, end column.

_OPCODE = dis.opmap
_EXTENDED_ARG = _OPCODE["EXTENDED_ARG"]
_JUMPS = frozenset(dis.hasjrel)
_BACKWARD = ("JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "END_ASYNC_FOR")
_SIZES: Any = vars(dis)["_inline_cache_entries"]
_CACHES = [_SIZES.get(name, 0) for name in dis.opname] if hasattr(_SIZES, "get") else _SIZES


class UnknownCode(Exception):
    """The code uses an instruction, or is of a size, that cannot be instrumented."""


class Instruction(NamedTuple):
    """One instruction. Offsets count code units, of two bytes each."""

    name: str
    argument: int
    start: int  # The offset of its first prefix, which is where jumps land.
    target: int | None  # The offset that it jumps to.


class Handler(NamedTuple):
    """One entry of an exception table."""

    start: int
    end: int
    target: int
    depth_and_flag: int


class Block(NamedTuple):
    """What stands for one instruction in the new code, or for one of its halves."""

    start: int  # The offset of the old instruction.
    code: bytes
    jump: str = ""  # The name of a jump that follows `code`.
    target: int = 0  # The old offset that it jumps to.
    is_about_operand: bool = False  # Then it takes the columns of that, not those of a whole `if` or `for`.


def decode(code: types.CodeType) -> list[Instruction]:
    """As `dis.get_instructions`, several times sooner."""
    raw = code.co_code
    instructions = []
    offset = start = argument = 0
    while 2 * offset < len(raw):
        opcode = raw[2 * offset]
        argument |= raw[2 * offset + 1]
        offset += 1 + _CACHES[opcode]
        if opcode == _EXTENDED_ARG:
            argument <<= 8
            continue
        name, target = dis.opname[opcode], None
        if opcode in _JUMPS:
            target = offset - argument if name in _BACKWARD else offset + argument
        instructions.append(Instruction(name, argument, start, target))
        start, argument = offset, 0
    return instructions


def handlers_of(code: types.CodeType) -> list[Handler]:
    numbers, number = [], 0
    for byte in code.co_exceptiontable:
        number = number << 6 | byte & 63
        if not byte & 64:
            numbers.append(number)
            number = 0
    entries = (numbers[at : at + 4] for at in range(0, len(numbers), 4))
    return [Handler(start, start + size, target, depth) for start, size, target, depth in entries]


@functools.cache
def encode(name: str, argument: int = 0) -> bytes:
    opcode = _OPCODE[name]
    prefix = encode("EXTENDED_ARG", argument >> 8) if argument > 255 else b""
    return prefix + bytes((opcode, argument & 255)) + bytes(2 * _CACHES[opcode])


def assemble(code: types.CodeType, blocks: list[Block], constants: list[Any], more_stack: int) -> types.CodeType:
    """`code` with these blocks for its instructions. Each keeps the source position and handler of the one it was."""
    pieces, starts = _lay_out(blocks, len(code.co_code) // 2)
    positions = list(code.co_positions())
    for before, block in itertools.pairwise(blocks):
        if block.is_about_operand and positions[before.start][0] == positions[block.start][0]:
            positions[block.start] = positions[before.start]
    spans = ((positions[block.start], len(piece) // 2) for block, piece in zip(blocks, pieces, strict=True))
    return code.replace(
        co_code=b"".join(pieces),
        co_consts=tuple(constants),
        co_stacksize=code.co_stacksize + more_stack,
        co_linetable=_line_table(code.co_firstlineno, spans),
        co_exceptiontable=b"".join(_handler_entry(handler, starts) for handler in handlers_of(code)),
    )


def _lay_out(blocks: list[Block], old_end: int) -> tuple[list[bytes], dict[int, int]]:
    """The code of each block with its jump, and the new offset for each old one.

    A jump has a prefix only if its distance needs one, which Python's own JIT compiler relies on. So each starts
    without, and the distances are measured again until none grows.
    """
    pieces = [block.code + encode(block.jump) if block.jump else block.code for block in blocks]
    jumps = [(at, block) for at, block in enumerate(blocks) if block.jump]
    while True:
        offsets = [0, *itertools.accumulate(len(piece) // 2 for piece in pieces)]
        if offsets[-1] >= 1 << 16:
            raise UnknownCode("it is too long")
        starts = {old_end: offsets[-1]}
        for block, offset in zip(blocks, offsets, strict=False):
            starts.setdefault(block.start, offset)
        for at, block in jumps:
            pieces[at] = block.code + encode(block.jump, abs(starts[block.target] - offsets[at + 1]))
        if sum(map(len, pieces)) == 2 * offsets[-1]:
            return pieces, starts


def _handler_entry(handler: Handler, starts: dict[int, int]) -> bytes:
    start = starts[handler.start]
    entry = bytearray()
    for number in (start, starts[handler.end] - start, starts[handler.target], handler.depth_and_flag):
        entry += bytes(64 | number >> shift & 63 for shift in (18, 12, 6) if number >> shift)
        entry.append(number & 63)
    entry[0] |= 128
    return bytes(entry)


def _line_table(line: int, spans: Iterator[tuple[Position, int]]) -> bytes:
    """In the long form of CPython's location table, whose entries cover up to eight code units."""
    table = bytearray()
    for (first, last, column, end_column), size in spans:
        step = extent = b""
        if first is not None:
            step = _varint((line - first) << 1 | 1 if first < line else (first - line) << 1)
            columns = _varint(0) * 2 if None in (column, end_column) else _varint(column + 1) + _varint(end_column + 1)
            line, extent = first, _varint(max((last or first) - first, 0)) + columns
        while size > 0:
            table.append((0xF0 if extent else 0xF8) | min(size, 8) - 1)
            table += step + extent
            size, step = size - 8, step and b"\0"
    return bytes(table)


@functools.cache
def _varint(number: int) -> bytes:
    return bytes((number,)) if number < 64 else bytes((64 | number & 63,)) + _varint(number >> 6)
