"""Where the bytecode of Python 3.12, 3.14 and 3.15 differs in more than the names of its instructions."""

from __future__ import annotations

import dis
import sys
import types

from tracer.record.python.assembler import Instruction, decode, encode

_IS_312, _IS_315 = sys.version_info < (3, 13), sys.version_info >= (3, 15)

ADD_NULL = encode("PUSH_NULL") + encode("SWAP", 2) * _IS_312  # Makes a value ready to be called.
AFTER_ITERATOR = encode("PUSH_NULL") * _IS_315  # A loop over a list or tuple keeps its index there.
AFTER_ENTER = b"" if _IS_312 else encode("PUSH_NULL") + encode("SWAP", 2)  # `__exit__` has a place for its `self`.
LOAD_CELL = "LOAD_CLOSURE" if _IS_312 else "LOAD_FAST"
# How many bits of flags lie under the number of a name.
NAME_SHIFTS = {"LOAD_GLOBAL": 1, "LOAD_ATTR": 1, "LOAD_SUPER_ATTR": 2, "IMPORT_NAME": 2 * _IS_315}

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS", "JUMP_FORWARD", "JUMP_BACKWARD")
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_START_OF_WITH = [("COPY", 1), ("LOAD_SPECIAL", 1), ("SWAP", 2), ("SWAP", 3), ("LOAD_SPECIAL", 0), ("CALL", 0)]


def simple_instructions(code: types.CodeType) -> list[Instruction]:
    """The instructions of `code`, each about one variable at most, and none of which borrows a reference.

    The compiler proved each borrowing safe for the code that it wrote, and hooks change that code.
    """
    simple = []
    for instruction in decode(code):
        name, argument, start, _ = instruction
        if name in _PAIRS:
            simple += [Instruction(*half, start, None) for half in zip(_PAIRS[name], divmod(argument, 16), strict=True)]
        else:
            simple.append(instruction._replace(name="LOAD_FAST") if name == "LOAD_FAST_BORROW" else instruction)
    return simple


def with_whole_entries(instructions: list[Instruction]) -> list[Instruction]:
    """The same, with one BEFORE_WITH, as Python 3.12 has it, for the instructions that enter a `with` block."""
    size, joined = len(_START_OF_WITH), []
    for instruction in instructions:
        joined.append(instruction)
        if instruction.name == "CALL" and [each[:2] for each in joined[-size:]] == _START_OF_WITH:
            joined[-size:] = [Instruction("BEFORE_WITH", 0, joined[-size].start, None)]
    return joined


def starts_a_loop(instruction: Instruction) -> bool:
    """From 3.15 GET_ITER also starts a `yield from`, and then has an argument."""
    return instruction.name == "GET_ITER" and not (_IS_315 and instruction.argument)


def comparison_of(instruction: Instruction) -> tuple[str, bool]:
    """The sign of a COMPARE_OP, and whether it turns its result into a bool."""
    argument = instruction.argument
    return (dis.cmp_op[argument >> 4], False) if _IS_312 else (dis.cmp_op[argument >> 5], argument & 16 > 0)


def loads_a_method(instruction: Instruction) -> bool:
    return instruction.name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and instruction.argument & 1 > 0


def pushes_null(instruction: Instruction) -> bool:
    name = instruction.name
    return (
        name == "PUSH_NULL" or (name == "LOAD_GLOBAL" and instruction.argument & 1 > 0) or loads_a_method(instruction)
    )


def count_operands(call: Instruction) -> int:
    """How many values a call takes besides its callee and the place for `self`."""
    if call.name == "CALL_FUNCTION_EX":
        return 1 + (call.argument & 1) if _IS_312 else 2
    return call.argument + (call.name == "CALL_KW")


def callee_depths(instructions: list[Instruction]) -> dict[int, int]:
    """For the first instruction of each call, by its place in the list, how deep in the stack the callee lies."""
    on_null = _calls_on_null(instructions) if _IS_312 else ()
    depths = {}
    for at, instruction in enumerate(instructions):
        before = instructions[at - 1].name
        # Entering a `with` block is no call that the program spells.
        if instruction.name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") and before != "LOAD_SPECIAL":
            depths[at - (before == "KW_NAMES")] = count_operands(instruction) + (1 if at in on_null else 2)
    return depths


def _calls_on_null(instructions: list[Instruction]) -> set[int]:
    """The calls in which Python 3.12 has a NULL under the callee. It follows the NULLs, in a bit mask."""
    calls = set()
    start = 8, 0  # Only differences of depth matter.
    state = start
    at_target: dict[int, tuple[int, int]] = {}
    for at, instruction in enumerate(instructions):
        name, argument, offset, target = instruction
        depth, nulls = at_target.get(offset, state)
        opcode = dis.opmap[name]
        given = argument if opcode >= dis.HAVE_ARGUMENT else None
        if target is not None:
            at_target.setdefault(target, (depth + dis.stack_effect(opcode, given, jump=True), nulls))
        depth = max(depth + dis.stack_effect(opcode, given, jump=False), 2)
        if name in ("CALL", "CALL_FUNCTION_EX"):
            if nulls >> depth & 1:
                calls.add(at)
            nulls &= (1 << depth) - 1
        elif pushes_null(instruction):
            nulls |= 1 << (depth if name == "PUSH_NULL" else depth - 1)
        state = start if name in _ENDS else (depth, nulls)
    return calls
