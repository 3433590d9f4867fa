"""Which items of its arguments a function can reach, where it only ever writes `batch["key"][0]`."""

from __future__ import annotations

import functools
import types
from typing import Any

from tracer.record import bytecode
from tracer.record.seen import Arguments, Seen

# For each subscript, what is reached beyond it. None stands for everything.
Reach = dict[Any, Any] | None
_SHOW_LOCALS = frozenset(("locals", "vars"))


def reach_of_arguments(function: Any, arguments: Arguments) -> dict[int, Reach]:
    """By their place. A parameter that is never read counts whole, so that its changes are still explained."""
    skipped = int(type(function) is types.MethodType)
    function = function.__func__ if skipped else function
    if type(function) is not types.FunctionType:
        return {}
    code, (args, kwargs) = function.__code__, arguments.split()
    by_name = _reach_of_variables(code)
    by_keyword = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
    names = dict(enumerate(code.co_varnames[skipped : code.co_argcount][: len(args)]))
    names.update((place, name) for place, name in enumerate(kwargs, len(args)) if name in by_keyword)
    return {place: by_name.get(name) for place, name in names.items()}


def reached_items(seen: Seen, reach: Reach) -> dict[int, Reach] | None:
    """The places in the contents that the subscripts lead to; None if all the contents have to count."""
    cls, contents = type(seen.value), seen.contents or []
    if not reach or seen.is_shared:
        return None
    if cls is dict and all(type(key) in (str, int) for key in contents[::2]):
        places = {key: 2 * at + 1 for at, key in enumerate(contents[::2])}
    elif cls is list or cls is tuple:
        places = {index: index % len(contents) for index in range(-len(contents), len(contents))}
    else:
        return None
    if not places.keys() >= reach.keys():
        return None
    reached = {places[key]: beyond for key, beyond in reach.items()}
    return reached if len(reached) == len(reach) else None


@functools.lru_cache(maxsize=256)
def _reach_of_variables(code: types.CodeType) -> dict[str, Reach]:
    reach: dict[str, Reach] = {}
    if not _SHOW_LOCALS.isdisjoint(code.co_names):
        return reach
    instructions = bytecode.decode(code)
    for at, instruction in enumerate(instructions):
        if instruction.opcode in bytecode.HAS_VARIABLE:
            chain = [instruction.operand]
            while instruction.name.startswith("LOAD_FAST") and _is_constant_subscript(*instructions[at + 1 : at + 3]):
                chain.append(instructions[at + 1].operand)
                at += 2
            _add(reach, chain)
    return reach


def _is_constant_subscript(key: bytecode.Instruction, use: bytecode.Instruction | None = None) -> bool:
    return key.name == "LOAD_CONST" and type(key.operand) in (str, int) and bool(use and use.name == "BINARY_SUBSCR")


def _add(reach: Reach, chain: list[Any]) -> None:
    for key in chain[:-1]:
        reach = None if reach is None else reach.setdefault(key, {})
    if reach is not None:
        reach[chain[-1]] = None
