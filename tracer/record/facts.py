"""What a code object can read, judged from its bytecode."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import types
from typing import NamedTuple

from tracer.record.bytecode import ATTRIBUTE_LOADS, HAS_NAME, Chain, Instruction, chain_ending_at, decode

_GLOBAL_OPS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_EDITS = ("add", "append", "extend", "setdefault", "update")
_WORD = re.compile(r"[^\W\d]\w*")
_LONGEST_NAME = 120


class CodeFacts(NamedTuple):
    attributes: tuple[str, ...]  # Names that it may look up on any object.
    globals: tuple[tuple[str, ...], ...]  # Each global that it names, with the attributes read straight off it.
    tested_sets: tuple[str, ...]  # Globals that it only adds to or looks for members in.
    imports: tuple[str, ...]  # Relative ones start with dots.
    whole_dicts: tuple[Chain | None, ...]  # Objects whose `__dict__` it uses as a whole; None for an unknown one.
    appended_to: frozenset[str]  # Attributes, globals and cells that it names as in `name.append(...)`.
    otherwise_used: frozenset[str]
    typed: tuple[Chain | None, ...]  # What it asks the exact type of. None: perhaps a number that cannot be found.
    assigns: tuple[Chain, ...]  # Objects that it may edit, and globals that it may set.
    uses_is: bool  # With anything but a constant.
    compares_identity: bool  # With `is` or `in`.
    catches_attribute_errors: bool


def words_in(text: str) -> list[str]:
    """The attribute names that a string may be used as, such as in `getattr`, `attrgetter` or a format."""
    if text.isidentifier():
        return [text]
    return _WORD.findall(text) if len(text) <= _LONGEST_NAME and "." in text.rstrip(".") else []


@functools.lru_cache(maxsize=4096)
def facts_of(code: types.CodeType) -> CodeFacts:
    instructions = decode(code)
    attributes: list[str] = []
    chains, tested_sets, imports, whole_dicts = [], [], [], []
    texts: set[str] = set()
    uses_is = uses_in = False
    for at, (_, name, operand, opcode, _) in enumerate(instructions):
        if name in _GLOBAL_OPS:
            chain = _global_chain(instructions, at)
            if instructions[at + 1].name == "CONTAINS_OP" or chain[1:] == ("add",):
                tested_sets.append(operand)
            else:
                chains.append(chain)
        elif name == "IMPORT_NAME":
            imports.append("." * instructions[at - 2].operand + operand)
        elif opcode in HAS_NAME:
            attributes.append(operand)
            if operand == "__dict__" and not _reads_one_key(instructions, at):
                owner = chain_ending_at(instructions, at - 1)
                if owner and owner.kind == "once" and owner.root in code.co_varnames[: _parameter_count(code)]:
                    owner = owner._replace(kind="variable")
                whole_dicts.append(owner)
        elif name == "LOAD_CONST":
            for text in operand if type(operand) in (tuple, frozenset) else (operand,):
                if type(text) is str:
                    words = words_in(text)
                    attributes += words
                    texts.update(words)
        uses_in |= name == "CONTAINS_OP"
        uses_is |= name == "IS_OP" and instructions[at - 1].name != "LOAD_CONST"
    appended_to, otherwise_used = _split_by_use(instructions)
    return CodeFacts(
        tuple(dict.fromkeys(attributes)),
        tuple(dict.fromkeys(chains)),
        tuple(tested_sets),
        tuple(imports),
        tuple(whole_dicts),
        frozenset(appended_to),
        frozenset(otherwise_used | texts),
        (None,) if "SymInt" in code.co_names else _typed(code, instructions) if "type" in code.co_names else (),
        _assigned(instructions),
        uses_is,
        uses_is or uses_in,
        bool(code.co_exceptiontable),
    )


def _typed(code: types.CodeType, instructions: list[Instruction]) -> tuple[Chain | None, ...]:
    names_a_number = "int" in code.co_names or "float" in code.co_names
    found: list[Chain | None] = []
    for at, item in enumerate(instructions):
        if item.name == "LOAD_GLOBAL" and item.operand == "type" and item.argument & 1:  # It is about to be called.
            end = at + 1
            while instructions[end + 1].name == "LOAD_ATTR":
                end += 1
            chain = chain_ending_at(instructions, end) if instructions[end + 1].name in ("PRECALL", "CALL") else None
            found += [chain] * bool(chain)
            is_size = any(later.operand in ("shape", "size", "numel") for later in instructions[at + 1 : end + 2])
            if (names_a_number or is_size) and not (
                chain and (chain.kind != "variable" or code.co_flags & inspect.CO_GENERATOR)
            ):
                found.append(None)
    return tuple(found)


def _assigned(instructions: list[Instruction]) -> tuple[Chain, ...]:
    found = []
    for at, item in enumerate(instructions):
        if item.name == "STORE_GLOBAL":
            found.append(Chain("assigned", item.operand))
        elif item.name == "STORE_SUBSCR":
            # The key is one instruction here. For `a[k] += 1` both were loaded, and copied, before the sum.
            end = at - 2
            if instructions[at - 1].name == "SWAP":
                end = max(
                    (k - 3 for k in range(3, at) if instructions[k - 1].name == instructions[k].name == "COPY"),
                    default=end,
                )
            found += filter(None, [chain_ending_at(instructions, end)])
        elif item.name == "STORE_ATTR" or (item.name in ATTRIBUTE_LOADS and item.operand in _EDITS):
            # For `a.b += 1` the owner was loaded, and copied, before the sum.
            end = at - 1
            if instructions[end].name == "SWAP":
                end = max(
                    (
                        k - 1
                        for k in range(at)
                        if instructions[k].name == "COPY" and instructions[k + 1][1:3] == ("LOAD_ATTR", item.operand)
                    ),
                    default=end,
                )
            if chain := chain_ending_at(instructions, end):
                found.append(chain)
    return tuple(found)


def _split_by_use(instructions: list[Instruction]) -> tuple[set[str], set[str]]:
    appended_to: set[str] = set()
    otherwise_used: set[str] = set()
    for named, use in itertools.pairwise(instructions):
        if named.opcode in HAS_NAME or named.name.endswith("DEREF"):
            appends = use.name in ATTRIBUTE_LOADS and use.operand in ("append", "extend")
            (appended_to if appends else otherwise_used).add(named.operand)
    return appended_to, otherwise_used


def _parameter_count(code: types.CodeType) -> int:
    return code.co_argcount + code.co_kwonlyargcount


def _global_chain(instructions: list[Instruction], start: int) -> tuple[str, ...]:
    end = start + 1
    while instructions[end].name in ATTRIBUTE_LOADS:
        end += 1
    is_probed = instructions[start - 1].operand in ("getattr", "hasattr") and instructions[end].name == "LOAD_CONST"
    return tuple(item.operand for item in instructions[start : end + is_probed])


def _reads_one_key(instructions: list[Instruction], at: int) -> bool:
    """Whether the `__dict__` loaded at `at` is used only as in `d["k"]`, `d.get("k")` or `"k" in d`."""
    following = [item.name for item in instructions[at + 1 : at + 3]]
    if following[0] == "CONTAINS_OP":
        return instructions[at - 2].name == "LOAD_CONST" and instructions[at - 1].name != "LOAD_ATTR"
    if following[0] in ATTRIBUTE_LOADS:
        return instructions[at + 1].operand == "get" and following[1] == "LOAD_CONST"
    return following[0] == "LOAD_CONST" and following[1] in ("BINARY_SUBSCR", "STORE_SUBSCR", "BINARY_OP")
