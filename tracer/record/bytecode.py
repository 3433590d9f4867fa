"""Instructions, and the simple expressions that can be read off them, on every supported Python."""

from __future__ import annotations

import dis
import functools
import re
import sys
import types
from typing import Any, NamedTuple

_OP = dis.opmap
_CACHE, _EXTENDED_ARG = _OP["CACHE"], _OP["EXTENDED_ARG"]
_NAME_SHIFT = {"LOAD_GLOBAL": 1, "LOAD_ATTR": int(sys.version_info >= (3, 12)), "LOAD_SUPER_ATTR": 2}
HAS_NAME = frozenset(dis.hasname)
HAS_VARIABLE = frozenset(dis.haslocal + dis.hasfree)
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_WRITES = ("STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DEREF")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_RETURNS = frozenset(_OP[name] for name in ("RETURN_VALUE", "RETURN_CONST") if name in _OP)
_WORDS_IN_A_SENTENCE = 4


class Instruction(NamedTuple):
    offset: int
    name: str
    operand: Any
    opcode: int
    argument: int


class Chain(NamedTuple):
    """An expression such as `self.config.name`, or a constant."""

    # "constant"; "global", or "assigned" where one is set; for a local, "parameter" if never set, "once" or "variable".
    kind: str
    root: Any
    attributes: tuple[str, ...] = ()


@functools.lru_cache(maxsize=4096)
def call_arguments(code: types.CodeType, offset: int) -> tuple[Chain | None, ...]:
    """The arguments of the call of a global at `offset`: None for each that is not a chain; () if none can be told."""
    instructions = [item for item in decode(code) if item.offset <= offset]
    call = instructions.pop()
    if call.name == "CALL" and instructions[-1].name == "PRECALL":
        instructions.pop()
    elif call.name not in ("CALL", "PRECALL"):
        return ()
    chains: list[Chain | None] = []
    at = len(instructions) - 1
    for _ in range(call.argument):
        chains.append(chain_ending_at(instructions, at))
        pushed = 0
        while pushed < 1:
            if "JUMP" in instructions[at].name or at == 0:
                return ()
            pushed += _stack_effect(instructions[at])
            at -= 1
    return tuple(reversed(chains)) if instructions[at].name == "LOAD_GLOBAL" else ()


@functools.lru_cache(maxsize=4096)
def formats_a_sentence(code: types.CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` formats a field of an f-string that has several words of its own."""
    instructions = decode(code)
    start = max(at for at, item in enumerate(instructions) if item.offset <= offset)
    end = next((at for at in range(start, len(instructions)) if instructions[at].name == "BUILD_STRING"), None)
    if end is None or not instructions[start].name.startswith(("FORMAT_", "CONVERT_VALUE")):
        return False
    at, pushed, words = end, 0, 0
    while pushed < instructions[end].argument and at > 0 and "JUMP" not in instructions[at - 1].name:
        at -= 1
        pushed += _stack_effect(instructions[at])
        if instructions[at].name == "LOAD_CONST" and type(instructions[at].operand) is str:
            words += sum(word.isalpha() for word in instructions[at].operand.split())
    return at <= start and words >= _WORDS_IN_A_SENTENCE


def is_returning(frame: types.FrameType) -> bool:
    """Whether a frame that is being left returns, rather than raises."""
    return frame.f_code.co_code[frame.f_lasti] in _RETURNS


def decode(code: types.CodeType) -> list[Instruction]:
    """As `dis.get_instructions`, ten times sooner, and with fused instructions taken apart."""
    raw, names = code.co_code, code.co_names
    variables = (*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars)
    instructions = []
    high = 0
    for index, opcode in enumerate(raw[::2]):
        if opcode == _CACHE:
            continue
        argument, high = raw[2 * index + 1] | high, 0
        name = dis.opname[opcode]
        operand: Any = argument
        if opcode == _EXTENDED_ARG:
            high = argument << 8
            continue
        if opcode in HAS_NAME:
            operand = names[argument >> _NAME_SHIFT.get(name, 0)]
        elif name == "LOAD_CONST":
            operand = code.co_consts[argument]
        elif opcode in HAS_VARIABLE:
            if name.count("FAST") == 2:
                halves = re.findall("LOAD_FAST|STORE_FAST", name)
                for half, place in zip(halves, divmod(argument, 16), strict=True):
                    instructions.append(Instruction(2 * index, half, variables[place], _OP[half], place))
                continue
            operand = variables[argument]
        instructions.append(Instruction(2 * index, name, operand, opcode, argument))
    return instructions


def _stack_effect(instruction: Instruction) -> int:
    takes_argument = instruction.opcode >= dis.HAVE_ARGUMENT
    return dis.stack_effect(instruction.opcode, instruction.argument if takes_argument else None)


def chain_ending_at(instructions: list[Instruction], end: int) -> Chain | None:
    start = end
    while instructions[start].name == "LOAD_ATTR":
        start -= 1
    root, attributes = instructions[start], tuple(item.operand for item in instructions[start + 1 : end + 1])
    before = [item.name for item in instructions[max(start - 2, 0) : start] if item.name != "POP_TOP"]
    if before and before[-1].startswith("JUMP"):
        return None  # The last arm of `a if c else b`, or of `a or b`.
    if root.name.startswith("LOAD_FAST") or root.name == "LOAD_DEREF":
        return Chain(_kind_of_local(instructions, root.operand), root.operand, attributes)
    if root.name == "LOAD_GLOBAL":
        return Chain("global", root.operand, attributes)
    return Chain("constant", root.operand) if root.name in _CONSTANT_LOADS and not attributes else None


def _kind_of_local(instructions: list[Instruction], name: str) -> str:
    writes = [at for at, item in enumerate(instructions) if item.operand == name and item.name.startswith(_WRITES)]
    if len(writes) != 1:
        return "variable" if writes else "parameter"
    offset = instructions[writes[0]].offset
    jumps_back = (item for item in instructions[writes[0] :] if "BACKWARD" in item.name)
    is_in_loop = any(item.offset + 2 - 2 * item.argument <= offset for item in jumps_back)
    return "variable" if is_in_loop else "once"
