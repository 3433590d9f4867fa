"""Code to test the bytecode layer on, and what `dis` says of it."""

import dis
import importlib
import inspect
import types

from tests.recorder.corpus import PROGRAMS
from tracer.frontend import split_hooks
from tracer.record import Instrumenter
from tracer.record.python import hooks

INSTRUMENTERS = {"full": Instrumenter(hooks, calls_only=False), "calls": Instrumenter(split_hooks, calls_only=True)}
MODULES = ("argparse", "asyncio.tasks", "contextlib", "dataclasses", "difflib", "fractions", "traceback")


def functions_in(code):
    """The code of each function inside `code`, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            if constant.co_flags & inspect.CO_OPTIMIZED:
                yield constant
            yield from functions_in(constant)


def compiled(module_name):
    module = importlib.import_module(module_name)
    return compile(inspect.getsource(module), module.__file__, "exec")


def codes_of(name):
    if name != "corpus":
        return list(functions_in(compiled(name)))
    return [code for each in PROGRAMS.values() for code in (each.__code__, *functions_in(each.__code__))]


def twin_code(instrumenter, code):
    closure = tuple(types.CellType() for _ in code.co_freevars)
    return instrumenter.twin(types.FunctionType(code, {}, closure=closure)).__code__


def listing(code):
    """For each instruction: its name, operand, position and handler. Places are counted in instructions."""
    instructions, place_of = [], {}
    for instruction in dis.get_instructions(code):
        place_of[instruction.offset] = len(instructions)
        if instruction.opname != "EXTENDED_ARG":
            instructions.append(instruction)
    handlers = {
        offset: (place_of[entry.target], entry.depth, entry.lasti)
        for entry in dis.Bytecode(code).exception_entries
        for offset in range(entry.start, entry.end, 2)
    }
    return [
        (
            each.opname,
            place_of[each.argval] if each.opcode in dis.hasjrel else each.arg,
            each.positions,
            handlers.get(each.offset),
        )
        for each in instructions
    ]
