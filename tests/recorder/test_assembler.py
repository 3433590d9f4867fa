"""The assembler, held against `dis`."""

import dis

import pytest

from tests.recorder.kit import MODULES, codes_of, listing
from tracer.record.python.assembler import Block, UnknownCode, assemble, decode, encode, handlers_of

every_source = pytest.mark.parametrize("source", ["corpus", *MODULES])


def reassembled(code, padding=b""):
    blocks = [
        Block(start, padding + encode(name, argument)) if target is None else Block(start, padding, name, target)
        for name, argument, start, target in decode(code)
    ]
    return assemble(code, blocks, list(code.co_consts), more_stack=0)


@every_source
def test_handlers_are_read_as_dis_reads_them(source):
    for code in codes_of(source):
        found = [(2 * start, 2 * end, 2 * target, *divmod(rest, 2)) for start, end, target, rest in handlers_of(code)]
        assert found == [tuple(entry) for entry in dis.Bytecode(code).exception_entries], code


@every_source
def test_a_round_trip_keeps_operands_jumps_positions_and_handlers(source):
    for code in codes_of(source):
        assert listing(reassembled(code)) == listing(code), code


@every_source
def test_a_round_trip_adds_no_prefix(source):
    for code in codes_of(source):
        assert reassembled(code).co_code == code.co_code, code


def test_padding_moves_jumps_and_handlers_and_takes_the_position_of_its_instruction():
    width = 11  # More than one entry of the location table covers.
    for code in (each for each in codes_of("corpus") if len(each.co_code) < 4000):
        padded, original = listing(reassembled(code, encode("NOP") * (width - 1))), listing(code)
        assert len(padded) == width * len(original)
        for at, (name, operand, position, handler) in enumerate(original):
            handler = handler and (handler[0] * width, *handler[1:])
            operand = operand * width if dis.opmap[name] in dis.hasjrel else operand
            expected = [("NOP", None, position, handler)] * (width - 1) + [(name, operand, position, handler)]
            assert padded[at * width : (at + 1) * width] == expected, code


def test_code_too_long_for_its_jumps_is_refused():
    with pytest.raises(UnknownCode, match="too long"):
        reassembled(listing.__code__, encode("NOP") * 4096)
