"""What a code object can read, judged from its bytecode."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import re
import sys
import types
from typing import Any, NamedTuple

_OP = dis.opmap
_CACHE, _EXTENDED_ARG = _OP["CACHE"], _OP["EXTENDED_ARG"]
_NAME_SHIFT = {"LOAD_GLOBAL": 1, "LOAD_ATTR": int(sys.version_info >= (3, 12)), "LOAD_SUPER_ATTR": 2}
_HAS_NAME = frozenset(dis.hasname)
HAS_VARIABLE = frozenset(dis.haslocal + dis.hasfree)
_GLOBAL_OPS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_WRITES = ("STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DEREF")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_RETURNS = frozenset(_OP[name] for name in ("RETURN_VALUE", "RETURN_CONST") if name in _OP)
_EDITS = ("add", "append", "extend", "setdefault", "update")
_WORD = re.compile(r"[^\W\d]\w*")
_LONGEST_NAME = 120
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
        elif opcode in _HAS_NAME:
            attributes.append(operand)
            if operand == "__dict__" and not _reads_one_key(instructions, at):
                owner = _chain_ending_at(instructions, at - 1)
                if owner and owner.kind == "once" and owner.root in code.co_varnames[: _parameter_count(code)]:
                    owner = owner._replace(kind="variable")
                whole_dicts.append(owner)
        elif name == "LOAD_CONST":
            for text in operand if type(operand) in (tuple, frozenset) else (operand,):
                if type(text) is str:
                    attributes += words_in(text)
                    texts.update(words_in(text))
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
        chains.append(_chain_ending_at(instructions, at))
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


def _typed(code: types.CodeType, instructions: list[Instruction]) -> tuple[Chain | None, ...]:
    names_a_number = "int" in code.co_names or "float" in code.co_names
    found: list[Chain | None] = []
    for at, item in enumerate(instructions):
        if item.name == "LOAD_GLOBAL" and item.operand == "type" and item.argument & 1:  # It is about to be called.
            end = at + 1
            while instructions[end + 1].name == "LOAD_ATTR":
                end += 1
            chain = _chain_ending_at(instructions, end) if instructions[end + 1].name in ("PRECALL", "CALL") else None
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
            found += filter(None, [_chain_ending_at(instructions, end)])
        elif item.name == "STORE_ATTR" or (item.name in _ATTRIBUTE_LOADS and item.operand in _EDITS):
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
            if chain := _chain_ending_at(instructions, end):
                found.append(chain)
    return tuple(found)


def _split_by_use(instructions: list[Instruction]) -> tuple[set[str], set[str]]:
    appended_to: set[str] = set()
    otherwise_used: set[str] = set()
    for named, use in itertools.pairwise(instructions):
        if named.opcode in _HAS_NAME or named.name.endswith("DEREF"):
            appends = use.name in _ATTRIBUTE_LOADS and use.operand in ("append", "extend")
            (appended_to if appends else otherwise_used).add(named.operand)
    return appended_to, otherwise_used


def _parameter_count(code: types.CodeType) -> int:
    return code.co_argcount + code.co_kwonlyargcount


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
        if opcode in _HAS_NAME:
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


def _global_chain(instructions: list[Instruction], start: int) -> tuple[str, ...]:
    end = start + 1
    while instructions[end].name in _ATTRIBUTE_LOADS:
        end += 1
    is_probed = instructions[start - 1].operand in ("getattr", "hasattr") and instructions[end].name == "LOAD_CONST"
    return tuple(item.operand for item in instructions[start : end + is_probed])


def _chain_ending_at(instructions: list[Instruction], end: int) -> Chain | None:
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


def _reads_one_key(instructions: list[Instruction], at: int) -> bool:
    """Whether the `__dict__` loaded at `at` is used only as in `d["k"]`, `d.get("k")` or `"k" in d`."""
    following = [item.name for item in instructions[at + 1 : at + 3]]
    if following[0] == "CONTAINS_OP":
        return instructions[at - 2].name == "LOAD_CONST" and instructions[at - 1].name != "LOAD_ATTR"
    if following[0] in _ATTRIBUTE_LOADS:
        return instructions[at + 1].operand == "get" and following[1] == "LOAD_CONST"
    return following[0] == "LOAD_CONST" and following[1] in ("BINARY_SUBSCR", "STORE_SUBSCR", "BINARY_OP")
